//! `ferrolet run`: pods from files, on a node that exists only while they run.
//!
//! The node is the kubelet's own, on the built-in runtime, with no API server. All that it has on the machine is named
//! after its [`Slot`], so it meets neither a kubelet nor another run, and a later run can remove what a killed one left.

mod console;
mod firewall;
mod machine;
mod network;
mod slot;
mod watch;

use std::{
    ffi::OsString, future::poll_fn, path::PathBuf, pin::pin, process::ExitCode, sync::Arc, task::Poll, time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use ferrolet_backend::{PodExt, api::Pod};
use ferrolet_formats::document::Document;
use ferrolet_manifests::LocalObjects;
use ferrolet_node::{Failure, NodeControl};
use ferrolet_resolve::GivenObjects;
use futures_util::{
    FutureExt,
    future::{join, join_all},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::timeout,
};
use tracing::Level;

pub use self::slot::root_dirs;
use self::{
    console::Console,
    machine::{Assembled, Machine},
    network::HeldPorts,
    slot::Slot,
    watch::Watcher,
};
use crate::{logging, process};

const START_TIME: Duration = Duration::from_secs(60);
/// How long a call that creates something gets to finish before everything is removed.
const QUIESCE_TIME: Duration = Duration::from_secs(10);

#[derive(Parser)]
#[command(name = "ferrolet run", no_binary_name = true, long_about = None)]
#[command(about = "Runs pods on this machine, with no cluster, until they end or Ctrl-C stops them")]
#[command(after_help = "The exit code is 0 if every pod succeeds, and otherwise that of a container that failed.")]
struct Arguments {
    /// YAML or JSON with Pods, and the ConfigMaps and Secrets that they use; - is standard input.
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print only the containers' output, warnings and errors.
    #[arg(short, long)]
    quiet: bool,
}

pub fn main(arguments: &[OsString]) -> Result<ExitCode> {
    let Arguments { files, quiet } = Arguments::parse_from(arguments);
    let console = Arc::new(Console::new(quiet));
    let LocalObjects { pods, config_maps, secrets, .. } = read(&files, &console)?;
    let (pods, given) = (Vec::from_iter(pods.into_iter().map(bind)), GivenObjects::new(config_maps, secrets));
    ensure!(rustix::process::geteuid().is_root(), "running pods needs root, for their mounts and cgroups; use sudo");
    logging::start_at(logging::Format::Text, Level::WARN)?;
    process::allow_most_open_files()?;
    // sudo keeps a stricter mask, which would shut a user namespace's root out of its own bundle.
    rustix::process::umask(0o022.into());
    let mut code = 0;
    process::block_on(async {
        let mut signals = Signals::listen()?;
        network::check_programs(&pods)?;
        for abandoned in Slot::abandoned()? {
            if let Err(error) = async { Machine::open(abandoned).await?.clear().await }.await {
                console.warn(&format!("cannot remove what an earlier run left: {error:#}"));
            }
        }
        let _ports = HeldPorts::of(&pods)?;
        let machine = Machine::open(Slot::claim()?).await?;
        let outcome = run(&machine, &pods, given, &console, &mut signals).await;
        let cleared = machine.clear().await.context("cannot remove everything; the next run will try again");
        if let (Err(_), Err(error)) = (&outcome, &cleared) {
            console.warn(&format!("{error:#}"));
        }
        code = outcome?;
        cleared
    })?;
    Ok(code.into())
}

fn read(files: &[PathBuf], console: &Console) -> Result<LocalObjects> {
    let mut objects = LocalObjects::default();
    for file in files {
        let name = file.display();
        let documents = Document::read_all(if file == "-" { "/dev/stdin".as_ref() } else { file });
        for document in documents.map_err(|error| anyhow!("{name}: {error}"))? {
            let warnings = objects.add(document).map_err(|error| anyhow!("{name}: {error}"))?;
            warnings.iter().for_each(|warning| console.warn(&format!("{name}: {warning}")));
        }
    }
    ensure!(!objects.pods.is_empty(), "the files hold no Pod");
    Ok(objects)
}

/// Gives a pod what an API server and a scheduler would.
fn bind(mut pod: Pod) -> Arc<Pod> {
    let mut uid = format!("{:032x}", fastrand::u128(..));
    [20, 16, 12, 8].into_iter().for_each(|place| uid.insert(place, '-'));
    pod.metadata.uid = Some(uid);
    let spec = pod.spec.get_or_insert_default();
    spec.node_name = Some(ferrolet_linux::machine::host_name());
    if spec.dns_policy.as_deref() != Some("None") {
        spec.dns_policy = Some("Default".into());
    }
    Arc::new(pod)
}

/// Gives the exit code. Whatever still runs when this returns is to be killed.
async fn run(
    machine: &Machine,
    pods: &[Arc<Pod>],
    given: GivenObjects,
    console: &Arc<Console>,
    signals: &mut Signals,
) -> Result<u8> {
    let watcher = Watcher::new(console.clone(), pods);
    let Assembled { node, runtime, has_pods } = machine.assemble(pods, given, watcher.recorder(), console).await?;
    let control = node.control();
    let mut ended = pin!(async {
        timeout(START_TIME, has_pods.clone().wait_for(|has| *has)).await.context("the node does not start")??;
        Ok(watcher.until_all_end(&control, runtime, pods).await)
    });
    let attend = async {
        let outcome = tokio::select! {
            biased;
            number = signals.next() => {
                console.note("Stopping. Press Ctrl-C again to kill.");
                Ok(128 + number)
            }
            error = watcher.failure() => Err(error),
            code = &mut ended => return watcher.failure().now_or_never().map_or(code, Err),
        };
        watcher.begin_stopping();
        if *has_pods.borrow() {
            tokio::select! {
                _ = join(ended, stop(&control, pods)) => {}
                _ = signals.next() => console.note("Killing."),
            }
        }
        outcome
    };
    tokio::select! {
        (outcome, _) = async { (attend.await, timeout(QUIESCE_TIME, control.quiesce()).await) } => outcome,
        () = node.run() => Err(anyhow!("the node has stopped")),
    }
}

/// Stops each pod as its deletion would, but keeps its status and its logs.
async fn stop(control: &NodeControl, pods: &[Arc<Pod>]) {
    let failure = Failure { reason: "Stopped".into(), message: "The run was stopped.".into(), disruption: false };
    join_all(pods.iter().map(|pod| control.evict(pod.uid(), failure.clone(), Duration::MAX))).await;
}

/// Ctrl-C, a service manager's stop, and the loss of the terminal.
struct Signals([(u8, Signal); 3]);

impl Signals {
    fn listen() -> Result<Self> {
        let listen = |number: i32| anyhow::Ok((number.try_into()?, signal(SignalKind::from_raw(number))?));
        Ok(Self([listen(libc::SIGINT)?, listen(libc::SIGTERM)?, listen(libc::SIGHUP)?]))
    }

    async fn next(&mut self) -> u8 {
        poll_fn(|context| {
            let mut heard = self.0.iter_mut().map(|(number, signals)| signals.poll_recv(context).map(|_| *number));
            heard.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await
    }
}
