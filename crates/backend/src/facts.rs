//! What a backend reports about a pod. Phases, conditions and readiness are derived from these by the node.

use std::{collections::BTreeMap, net::IpAddr};

use crate::{
    ContainerId, ContainerSpec, PodRef, SandboxId, Timestamp,
    api::{LinuxContainerUser, ResourceRequirements},
};

/// All that a runtime holds of one pod, ended runs included, in any order.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PodFacts {
    /// The sandboxes, if the runtime has such a thing.
    pub sandboxes: Vec<SandboxFacts>,
    /// Each run of each container.
    pub containers: Vec<ContainerFacts>,
}

impl From<Vec<ContainerFacts>> for PodFacts {
    fn from(containers: Vec<ContainerFacts>) -> Self {
        Self { sandboxes: Vec::new(), containers }
    }
}

/// One sandbox: the namespaces and addresses that a pod's containers share.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SandboxFacts {
    /// Its identity.
    pub id: SandboxId,
    /// Counts the pod's sandboxes from 0.
    pub attempt: u32,
    /// Whether containers can run in it.
    pub ready: bool,
    /// Its addresses. None on the host's network.
    pub ips: Vec<IpAddr>,
}

/// One run of one container.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ContainerFacts {
    /// Its identity.
    pub id: ContainerId,
    /// The sandbox that it runs in, if the runtime has sandboxes.
    pub sandbox: SandboxId,
    /// The container's name in the pod.
    pub name: String,
    /// Counts this container's runs from 0, and is shown as its restart count.
    pub attempt: u32,
    /// How it is doing.
    pub state: ContainerState,
    /// [`ContainerSpec::hash`] as it was at the start. The container is replaced when the pod's differs.
    pub hash: Option<u32>,
    /// The image's name.
    pub image: String,
    /// The image's digest.
    pub image_id: String,
    /// The resources in force, for a runtime that can resize.
    pub resources: Option<Box<ResourceRequirements>>,
    /// Who the first process runs as.
    pub user: Option<LinuxContainerUser>,
    /// Whether its mounts that ask to be read-only recursively are so.
    pub recursive_read_only: bool,
}

impl ContainerFacts {
    /// A container that was just started from `spec`.
    pub fn started(spec: &ContainerSpec, id: impl Into<ContainerId>) -> Self {
        Self {
            id: id.into(),
            sandbox: spec.sandbox_id.clone(),
            name: spec.container.name.clone(),
            attempt: spec.attempt,
            state: ContainerState::Running { started: Timestamp::now() },
            hash: Some(spec.hash),
            image: spec.container.image.clone().unwrap_or_default(),
            image_id: spec.image.id.clone(),
            resources: None,
            user: None,
            recursive_read_only: false,
        }
    }

    /// Records that the container exited just now, unless an exit is on record.
    pub fn exit(&mut self, code: i32) {
        let started = match self.state {
            ContainerState::Exited(_) => return,
            ContainerState::Running { started } => Some(started),
            ContainerState::Created | ContainerState::Unknown => None,
        };
        self.state = ContainerState::Exited(Exit { code, started, finished: Timestamp::now(), ..Exit::default() });
    }

    /// Whether it runs.
    pub fn is_running(&self) -> bool {
        matches!(self.state, ContainerState::Running { .. })
    }

    /// How it ended, if it has.
    pub fn ended(&self) -> Option<&Exit> {
        match &self.state {
            ContainerState::Exited(exit) => Some(exit),
            _ => None,
        }
    }
}

/// The state of one run.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ContainerState {
    /// Made or queued, and not running yet.
    #[default]
    Created,
    /// Running.
    Running {
        /// Since when.
        started: Timestamp,
    },
    /// Over.
    Exited(Exit),
    /// The backend has lost track of it, so it may still run.
    Unknown,
}

/// How a run ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Exit {
    /// The exit code; 128 plus the signal's number if it was killed.
    pub code: i32,
    /// Such as `OOMKilled`. Empty means `Completed` or `Error`, by the code.
    pub reason: String,
    /// The termination message.
    pub message: String,
    /// When it began, if it ever did.
    pub started: Option<Timestamp>,
    /// When it ended.
    pub finished: Timestamp,
}

impl Exit {
    /// The reason of a run whose end nobody saw.
    pub const UNKNOWN_REASON: &str = "ContainerStatusUnknown";

    /// The end of a run whose exit code is lost.
    pub fn unknown(message: &str, started: Option<Timestamp>, finished: Timestamp) -> Self {
        Self { code: 137, reason: Self::UNKNOWN_REASON.into(), message: message.into(), started, finished }
    }
}

/// A pod of which a backend holds something.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HeldPod {
    /// Which pod. Only the UID need be known.
    pub pod: PodRef,
    /// Whether any of it may be running.
    pub running: bool,
    /// The annotations that its newest sandbox was made with, if it is a static pod.
    pub annotations: BTreeMap<String, String>,
}

impl From<PodRef> for HeldPod {
    fn from(pod: PodRef) -> Self {
        Self { pod, running: true, annotations: BTreeMap::new() }
    }
}
