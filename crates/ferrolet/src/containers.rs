//! `ferrolet containers`: the built-in runtime's containers. It reads the runtime's files, with or without a running agent.

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use clap::{Parser, Subcommand};
use ferrolet_backend::{LogOptions, Timestamp};
use ferrolet_builtin::{Builtin, BuiltinSettings, Inventory, ListedContainer};
use ferrolet_cri::api::ContainerState;
use futures_util::StreamExt;
use serde::Serialize;

use crate::{
    listing::{self, Flags},
    logging, output, process,
};

/// How often a followed log's container is checked for its end.
const END_LOOKS: Duration = Duration::from_secs(1);

#[derive(Parser)]
#[command(name = "ferrolet containers", no_binary_name = true, long_about = None)]
#[command(about = "Shows the containers of the built-in runtime")]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// List the containers, those that have exited too. This is the default.
    #[command(visible_alias = "ls")]
    List,
    /// Print a container's state, process, cgroup and mounts as JSON.
    Inspect {
        /// Its id, or the start of it.
        container: String,
    },
    /// Print a container's output.
    Logs {
        /// Its id, or the start of it.
        container: String,
        /// Go on until it exits.
        #[arg(short, long)]
        follow: bool,
        /// Begin this many lines before the end.
        #[arg(long, value_name = "LINES")]
        tail: Option<u64>,
    },
    /// Kill and remove every pod, and keep the images. The agent must be stopped.
    Clear,
}

/// All that is shown of a container.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct View {
    namespace: String,
    pod: String,
    name: String,
    attempt: u32,
    id: String,
    sandbox: String,
    image: String,
    state: &'static str,
    pid: Option<i32>,
    started: Option<Timestamp>,
    finished: Option<Timestamp>,
    exit_code: Option<i32>,
    reason: String,
    message: String,
    cgroup: String,
    bundle: Option<PathBuf>,
    log: String,
    /// The node's paths, by the container's.
    mounts: BTreeMap<String, String>,
}

pub fn main(arguments: &[OsString]) -> Result<()> {
    let Arguments { command, flags: Flags { root_dir, json } } = Arguments::parse_from(arguments);
    ensure!(rustix::process::geteuid().is_root(), "the runtime's files need root");
    let settings =
        BuiltinSettings { supervisor_apart: false, ..BuiltinSettings::under(&std::path::absolute(root_dir)?) };
    let state = settings.state_dir.display();
    ensure!(settings.state_dir.exists(), "the built-in runtime has no state at {state}: is --root-dir the node's?");
    logging::start(logging::Format::Text, 0)?;
    process::allow_most_open_files()?;
    process::block_on(run(command.unwrap_or(Command::List), settings, json))
}

async fn run(command: Command, settings: BuiltinSettings, json: bool) -> Result<()> {
    let text = match command {
        Command::List if json => serde_json::to_string_pretty(&list(&settings)?)?,
        Command::List => table(&list(&settings)?),
        Command::Inspect { container } => serde_json::to_string_pretty(&view(find(&settings, &container)?))?,
        Command::Logs { container, follow, tail } => {
            let container = find(&settings, &container)?;
            let log = container.status.log_path.clone();
            let exited = async move {
                while container.still_runs() {
                    tokio::time::sleep(END_LOOKS).await;
                }
            };
            let options = LogOptions { follow, tail_lines: tail, ..LogOptions::default() };
            let mut chunks = ferrolet_storage::logs::read(log, &options, exited);
            while let Some(chunk) = chunks.next().await {
                if !output::print_part(&chunk?)? {
                    break;
                }
            }
            return Ok(());
        }
        Command::Clear => {
            let (runtime, pods) = (Builtin::open(settings.clone()).await?, Inventory::read(&settings)?.sandboxes.len());
            runtime.clear().await?;
            format!("Pods removed: {pods}")
        }
    };
    output::print(&text)
}

fn list(settings: &BuiltinSettings) -> Result<Vec<View>> {
    let mut views: Vec<_> = Inventory::read(settings)?.containers.into_iter().map(view).collect();
    views.sort_by_cached_key(|view| (view.namespace.clone(), view.pod.clone(), view.name.clone(), view.attempt));
    Ok(views)
}

/// It also takes an id as a pod's status has it.
fn find(settings: &BuiltinSettings, id: &str) -> Result<ListedContainer> {
    let (start, mut containers) = (id.rsplit("://").next().unwrap_or(id), Inventory::read(settings)?.containers);
    containers.retain(|container| container.status.id.starts_with(start));
    match <[_; 1]>::try_from(containers) {
        Ok([container]) => Ok(container),
        Err(containers) => bail!("{} containers have an id that begins with {start:?}", containers.len()),
    }
}

fn view(container: ListedContainer) -> View {
    let ListedContainer { status, sandbox, pid, cgroup, bundle, .. } = container;
    let label = |key: &str| status.labels.get(key).cloned().unwrap_or_default();
    let time = |nanoseconds: i64| Timestamp::from_nanosecond(nanoseconds.into()).ok().filter(|_| nanoseconds != 0);
    let (state, run) = (status.state(), status.metadata.clone().unwrap_or_default());
    View {
        namespace: label("io.kubernetes.pod.namespace"),
        pod: label("io.kubernetes.pod.name"),
        name: run.name,
        attempt: run.attempt,
        id: status.id,
        sandbox,
        image: status.image.unwrap_or_default().image,
        state: match state {
            ContainerState::ContainerCreated | ContainerState::ContainerUnknown => "Created",
            ContainerState::ContainerRunning => "Running",
            ContainerState::ContainerExited => "Exited",
        },
        pid,
        started: time(status.started_at),
        finished: time(status.finished_at),
        exit_code: (state == ContainerState::ContainerExited).then_some(status.exit_code),
        reason: status.reason,
        message: status.message,
        cgroup,
        bundle: pid.map(|_| bundle),
        log: status.log_path,
        mounts: status.mounts.into_iter().map(|mount| (mount.container_path, mount.host_path)).collect(),
    }
}

fn table(views: &[View]) -> String {
    let row = |view: &View| {
        let state = view.exit_code.map_or(view.state.into(), |code| format!("{} ({code})", view.reason));
        let (id, pod) = (view.id.chars().take(12).collect(), format!("{}/{}", view.namespace, view.pod));
        [id, pod, view.name.clone(), view.attempt.to_string(), state, view.image.clone()]
    };
    listing::table(["ID", "POD", "CONTAINER", "ATTEMPT", "STATE", "IMAGE"], views.iter().map(row))
}
