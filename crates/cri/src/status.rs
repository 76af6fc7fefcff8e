//! The runtime's statuses, read as facts.

use std::{path::Path, time::Duration};

use ferrolet_backend::{self as backend, ContainerFacts, ContainerState, Exit, SandboxFacts, Timestamp};
use ferrolet_storage::{blocking, termination_message};

use crate::{
    api::{self, ContainerStatus, ContainerStatusRequest, PodSandboxStatusRequest},
    client::{CallError, Client},
    labels,
};

const KILLED: i32 = 137;
/// containerd hears of an exit and of its cause by separate paths, and the cause can come second.
const OOM_NOTICE_WAIT: Duration = Duration::from_millis(10);
const OOM_NOTICE_TRIES: u32 = 10;

pub async fn of_container(client: &Client, id: &str) -> Result<ContainerStatus, CallError> {
    let answer = client.call(ContainerStatusRequest { container_id: id.into(), verbose: false }).await?;
    answer.status.ok_or_else(|| missing(id))
}

pub async fn sandbox_facts(client: &Client, id: &str) -> Result<SandboxFacts, CallError> {
    let answer = client.call(PodSandboxStatusRequest { pod_sandbox_id: id.into(), verbose: false }).await?;
    let status = answer.status.ok_or_else(|| missing(id))?;
    let ready = status.state() == api::PodSandboxState::SandboxReady;
    let network = status.network.unwrap_or_default();
    let ips = [network.ip].into_iter().chain(network.additional_ips.into_iter().map(|extra| extra.ip));
    let ips = ips.filter_map(|ip| ip.parse().ok()).collect();
    Ok(SandboxFacts { id: id.into(), attempt: status.metadata.unwrap_or_default().attempt, ready, ips })
}

/// `stopped` says that this agent asked for the container's end, which explains a kill, or has given it up.
pub async fn container_facts(
    client: &Client,
    listed: &api::Container,
    stopped: bool,
) -> Result<ContainerFacts, CallError> {
    let mut status = of_container(client, &listed.id).await?;
    // An engine gives an exit and its cause together.
    for _ in (0..OOM_NOTICE_TRIES).filter(|_| client.engine().is_none()) {
        let age = Timestamp::now().duration_since(time(status.finished_at)).try_into().unwrap_or(Duration::ZERO);
        if stopped || status.exit_code != KILLED || status.reason != "Error" || age > OOM_NOTICE_WAIT * OOM_NOTICE_TRIES
        {
            break;
        }
        tokio::time::sleep(OOM_NOTICE_WAIT).await;
        status = of_container(client, &listed.id).await?;
    }
    let state = match status.state() {
        api::ContainerState::ContainerCreated => ContainerState::Created,
        api::ContainerState::ContainerRunning => ContainerState::Running { started: time(status.started_at) },
        api::ContainerState::ContainerExited if status.was_abandoned() && !stopped => ContainerState::Created,
        api::ContainerState::ContainerExited => ContainerState::Exited(exit(&status).await),
        api::ContainerState::ContainerUnknown => ContainerState::Unknown,
    };
    let (hash, metadata) = (status.hash(), status.metadata.unwrap_or_default());
    Ok(ContainerFacts {
        id: listed.id.as_str().into(),
        sandbox: listed.pod_sandbox_id.as_str().into(),
        name: metadata.name,
        attempt: metadata.attempt,
        state,
        hash,
        image: status.image.unwrap_or_default().image,
        image_id: status.image_ref,
        resources: None,
        recursive_read_only: status.mounts.iter().any(|mount| mount.recursive_read_only),
        user: status.user.and_then(|user| user.linux).map(|user| backend::api::LinuxContainerUser {
            uid: user.uid,
            gid: user.gid,
            supplemental_groups: Some(user.supplemental_groups).filter(|groups| !groups.is_empty()),
        }),
    })
}

async fn exit(status: &ContainerStatus) -> Exit {
    let policy = status.annotations.get(labels::MESSAGE_POLICY);
    let from_log = policy.is_some_and(|policy| policy == "FallbackToLogsOnError")
        && status.exit_code != 0
        && status.started_at != 0;
    let (file, log) = (status.message_file().map(Path::to_owned), from_log.then(|| status.log_path.clone()));
    let own = blocking(move || termination_message(file.as_deref(), log.as_deref().map(Path::new))).await;
    let separator = if own.is_empty() || status.message.is_empty() { "" } else { ": " };
    Exit {
        code: status.exit_code,
        reason: status.reason.clone(),
        message: format!("{}{separator}{own}", status.message),
        started: (status.started_at != 0).then(|| time(status.started_at)),
        finished: time(status.finished_at),
    }
}

impl ContainerStatus {
    /// The hash of the spec that it was started with.
    pub(crate) fn hash(&self) -> Option<u32> {
        self.annotations.get(labels::HASH).and_then(|hash| u32::from_str_radix(hash, 16).ok())
    }

    /// Whether the start failed only because its caller went away, before the program could run. containerd first
    /// creates a task and then starts it. A call that was cut during the second step may have run the program, so that
    /// stays a failure: no program runs twice.
    pub(crate) fn was_abandoned(&self) -> bool {
        let Some(cause) = self.message.strip_prefix("failed to create containerd task") else { return false };
        // Cancelling also kills the program that launches the shim.
        let launcher_killed = cause.contains("failed to start shim") && cause.contains("signal: killed");
        self.reason == "StartError" && (cause.contains("context canceled") || launcher_killed)
    }

    /// Where on the node the container writes its termination message.
    pub(crate) fn message_file(&self) -> Option<&Path> {
        let inside = Path::new("/").join(self.annotations.get(labels::MESSAGE_PATH).filter(|path| !path.is_empty())?);
        let mount = self.mounts.iter().rfind(|mount| Path::new(&mount.container_path) == inside)?;
        Some(Path::new(&mount.host_path))
    }
}

pub fn time(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default()
}

fn missing(id: &str) -> CallError {
    CallError::NoAnswer(format!("the runtime's answer has no status of {id}"))
}
