//! Waiting for a container or sandbox to end, with no polling while it runs.

use std::{collections::BTreeMap, time::Duration};

use ferrolet_linux::ExitWatch;
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use tonic::Code;

use crate::{
    Whereabouts,
    api::{ContainerState, ContainerStatusRequest, PodSandboxState, PodSandboxStatusRequest},
    client::{CallError, Client},
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What an id names.
#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Sandbox,
    Container,
}

enum Life {
    /// With its process, if that was asked for and is known.
    Running(Option<Process>),
    Over,
}

/// The rest of the verbose information holds the environment, and must go nowhere.
#[derive(Deserialize)]
struct Process {
    pid: i32,
    /// Only a sandbox has it here.
    #[serde(default)]
    image: String,
}

/// A pause between looks that grows with the time waited, so that an answer is never more than a tenth late.
pub async fn pause_since(start: Instant) {
    sleep((start.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
}

/// Returns once the runtime has recorded the end. If what runs can be seen from here, `found` is told where.
pub async fn ended(client: &Client, kind: Kind, id: &str, found: impl FnOnce(Whereabouts)) {
    if let Some(engine) = client.engine() {
        engine.whereabouts(id).map(found);
        return engine.ended(id).await;
    }
    let process = loop {
        match look(client, kind, id, true).await {
            Ok(Life::Running(process)) => break process,
            Ok(Life::Over) => return,
            Err(CallError::Refused { .. }) => break None,
            Err(CallError::NoAnswer(_)) => sleep(LONGEST_PAUSE).await,
        }
    };
    // With no watch, either the process has just gone or it cannot be seen from here. The loop below suits both.
    if let Some(process) = process
        && let Some(watch) = ExitWatch::open(process.pid, id).await
    {
        found(Whereabouts { pid: Some(process.pid), cgroup: watch.cgroup().into(), image: process.image });
        watch.exited().await;
    }
    let start = Instant::now();
    loop {
        pause_since(start).await;
        if let Ok(Life::Over) = look(client, kind, id, false).await {
            return;
        }
    }
}

async fn look(client: &Client, kind: Kind, id: &str, verbose: bool) -> Result<Life, CallError> {
    let answer = match kind {
        Kind::Sandbox => {
            client.call(PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose }).await.map(|answer| {
                (answer.status.is_some_and(|status| status.state() == PodSandboxState::SandboxReady), answer.info)
            })
        }
        Kind::Container => {
            client.call(ContainerStatusRequest { container_id: id.into(), verbose }).await.map(|answer| {
                (answer.status.is_some_and(|status| status.state() == ContainerState::ContainerRunning), answer.info)
            })
        }
    };
    match answer {
        Ok((true, info)) => Ok(Life::Running(process(&info))),
        Err(error) if !error.is(Code::NotFound) => Err(error),
        _ => Ok(Life::Over),
    }
}

fn process(info: &BTreeMap<String, String>) -> Option<Process> {
    serde_json::from_slice(info.get("info")?.as_bytes()).ok()
}
