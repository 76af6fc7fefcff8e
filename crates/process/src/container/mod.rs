//! One container: the launcher that confines it, and the small init process that stays with it.
//!
//! Init runs with no more rights than the container's command. It passes `SIGTERM` on, reaps orphans, starts the
//! commands of exec and probes, and takes every process of the container along when it ends.

mod confine;
mod control;
mod init;
mod spawn;
mod view;

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    process::ExitCode,
};

use ferrolet_supervisor::{Created, helper, wire};
use rustix::process::{WaitOptions, waitpid};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    confine::Confinement,
    control::{execute, terminal},
    init::KILL_ALL,
    view::{Bind, Layer, View},
};
use self::{
    init::Init,
    spawn::{Environment, Terminal},
};
use crate::helper::TRY_CONFINEMENT;

/// All that the launcher is told. The command and environment may hold secrets.
#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    /// Where init's socket goes.
    pub(crate) dir: PathBuf,
    pub(crate) confinement: Confinement,
    pub(crate) command: Vec<String>,
    pub(crate) env: Vec<(String, Vec<u8>)>,
    pub(crate) working_dir: PathBuf,
    pub(crate) terminal: bool,
}

/// The launcher, which speaks with the supervisor through its input.
pub(crate) fn main() -> io::Result<ExitCode> {
    let supervisor = rustix::stdio::stdin();
    let (plan, stdio) = wire::receive_blocking::<String>(supervisor)?;
    let (created, init) = match create(serde_json::from_str(&plan)?, wire::exactly(stdio)?) {
        Ok(None) => return Ok(ExitCode::SUCCESS),
        Ok(Some((created, init))) => (Ok(created), Some(init)),
        Err(error) => (Err(error.to_string()), None),
    };
    drop(plan);
    let terminal = init.as_ref().and_then(|init| init.terminal.as_ref()).map(|terminal| terminal.master.as_fd());
    wire::send_blocking(supervisor, &created, terminal.as_slice())?;
    let Some(init) = init else { return Ok(ExitCode::FAILURE) };
    wire::receive_blocking::<()>(supervisor)?;
    helper::runtime()?.block_on(init.run(supervisor))
}

/// Gives `None` in the launcher, and init in its confined child.
fn create(plan: Plan, stdio: [OwnedFd; 3]) -> io::Result<Option<(Created, Init)>> {
    let listener = wire::listen(&plan.dir, control::SOCKET)?;
    if plan.confinement.fork()?.is_some() {
        return Ok(None);
    }
    // Until the container has its own `/proc`, this link shows the id that the supervisor sees.
    let pid = fs::read_link("/proc/self")?.to_string_lossy().parse().map_err(io::Error::other)?;
    // The helpers' log is none of the container's business.
    rustix::stdio::dup2_stderr(&stdio[2])?;
    plan.confinement.enter(&plan.working_dir)?;
    let terminal = plan.terminal.then(Terminal::open).transpose()?;
    let environment = Environment { variables: plan.env, working_dir: plan.working_dir };
    Ok(Some((Created { pid }, Init { command: plan.command, environment, stdio, terminal, listener })))
}

/// Finds out whether this host allows a confinement, by entering it in a process that then exits.
pub(crate) async fn try_confinement(confinement: &Confinement) -> io::Result<()> {
    let (socket, theirs) = wire::pair()?;
    let mut command = tokio::process::Command::from(helper::command(helper::OWN_PROGRAM, TRY_CONFINEMENT));
    let mut child = command.stdin(theirs).kill_on_drop(true).spawn()?;
    drop(command);
    wire::send(&socket, confinement, &[]).await?;
    let verdict = wire::receive::<Result<(), String>>(&socket).await;
    child.wait().await?;
    let silent = |error| io::Error::other(format!("{error}; does the program's main call helper_main?"));
    verdict.map_err(silent)?.0.map_err(io::Error::other)
}

pub(crate) fn try_confinement_main() -> io::Result<ExitCode> {
    let agent = rustix::stdio::stdin();
    let (confinement, _) = wire::receive_blocking::<Confinement>(agent)?;
    match confinement.fork() {
        Ok(Some(child)) => drop(waitpid(Some(child), WaitOptions::empty())?),
        forked => {
            let verdict = forked.and_then(|_| confinement.enter("/".as_ref()));
            wire::send_blocking(agent, &verdict.map_err(|error| error.to_string()), &[])?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Says in an error what was being done.
fn doing<T>(action: &str, result: Result<T, impl Into<io::Error>>) -> io::Result<T> {
    result.map_err(Into::into).map_err(|error| io::Error::new(error.kind(), format!("cannot {action}: {error}")))
}
