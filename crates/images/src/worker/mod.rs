//! The child process that does one pull or import, and how it is asked.
//!
//! Both ends are the same program, so the protocol has no version: one line of JSON with the [`Order`], then lines of
//! [`Report`], over a socket that is the child's standard output. The child gives up when the socket closes.

mod child;
mod install;
mod jobs;

use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    process::Stdio,
};

use ferrolet_backend::RegistryCredentials;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::Command,
};
use tracing::warn;

pub use self::child::helper_main;
use crate::{Image, Progress, PullSettings};

const SUBCOMMAND: &str = "__images";

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub store: PathBuf,
    pub job: Job,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    Pull {
        name: String,
        login: Login,
        settings: PullSettings,
    },
    /// The archive is the child's standard input.
    Import {
        name: Option<String>,
    },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Login {
    pub username: String,
    pub password: String,
    pub identity_token: String,
    pub registry_token: String,
}

impl From<RegistryCredentials> for Login {
    fn from(RegistryCredentials { username, password, identity_token, registry_token }: RegistryCredentials) -> Self {
        Self { username, password, identity_token, registry_token }
    }
}

#[derive(Serialize, Deserialize)]
enum Report {
    Progress(Progress),
    Warning(String),
    Done(Result<Vec<Image>, String>),
}

/// Has a child carry out the order.
pub(crate) async fn run(
    order: &Order,
    input: Option<File>,
    observer: &(dyn Fn(Progress) + Sync),
) -> Result<Vec<Image>, String> {
    converse(order, input, observer).await.unwrap_or_else(|error| Err(format!("the helper process failed: {error}")))
}

async fn converse(
    order: &Order,
    input: Option<File>,
    observer: &(dyn Fn(Progress) + Sync),
) -> io::Result<Result<Vec<Image>, String>> {
    let (ours, theirs) = UnixStream::pair()?;
    // In a process group of its own it outlives Ctrl-C long enough to clean up. Tokio reaps it.
    let mut child = Command::new("/proc/self/exe")
        .arg0("ferrolet")
        .arg(SUBCOMMAND)
        .process_group(0)
        .stdin(input.map_or_else(Stdio::null, Stdio::from))
        .stdout(OwnedFd::from(theirs))
        .spawn()?;
    ours.set_nonblocking(true)?;
    let mut socket = tokio::net::UnixStream::from_std(ours)?;
    socket.write_all(&line(serde_json::to_vec(order))?).await?;
    let mut reports = BufReader::new(socket).lines();
    while let Some(report) = reports.next_line().await? {
        match serde_json::from_slice(report.as_bytes())? {
            Report::Progress(progress) => observer(progress),
            Report::Warning(message) => match &order.job {
                Job::Pull { name, .. } => warn!(image = name, "{message}"),
                Job::Import { .. } => warn!("{message}"),
            },
            Report::Done(outcome) => return Ok(outcome),
        }
    }
    Err(io::Error::other(child.wait().await?.to_string()))
}

fn line(json: serde_json::Result<Vec<u8>>) -> io::Result<Vec<u8>> {
    let mut line = json?;
    line.push(b'\n');
    Ok(line)
}
