//! One run of one container: its directory, its record, and its state as the supervisor last gave it.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use ferrolet_backend::{
    ContainerFacts, ContainerId, ContainerSpec, ContainerState, Exit, PodExt, PodRef, Timestamp,
    api::LinuxContainerUser, async_trait,
};
use ferrolet_storage::{During, FileError, if_present, remove_tree, replace_file, termination_message};
use ferrolet_supervisor::{
    Ended, Input, Outcome,
    streams::{Exec, Execution, Executor},
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{OpenError, container};

/// The reason of a run whose command never began.
pub(crate) const START_ERROR: &str = "StartError";
const RECORD: &str = "run.json";
/// Raised when an older agent would misread a state directory.
const FORMAT: u32 = 1;

/// What the agent must know of a run after a restart. It holds no secret.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    format: u32,
    pub(crate) pod: PodRef,
    pub(crate) container: String,
    attempt: u32,
    hash: u32,
    image: String,
    /// The user and group.
    user: (u32, u32),
    pub(crate) terminal: bool,
    stdin: bool,
    stdin_once: bool,
    falls_back_to_logs: bool,
}

impl Record {
    pub(crate) fn new(spec: &ContainerSpec, user: Option<u32>) -> Self {
        let container = &spec.container;
        let agent = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        Self {
            format: FORMAT,
            pod: spec.sandbox.pod.to_ref(),
            container: container.name.clone(),
            attempt: spec.attempt,
            hash: spec.hash,
            image: container.image.clone().unwrap_or_default(),
            user: user.map_or(agent, |id| (id, id)),
            terminal: container.tty == Some(true),
            stdin: container.stdin == Some(true),
            stdin_once: container.stdin_once == Some(true),
            falls_back_to_logs: container.termination_message_policy.as_deref() == Some("FallbackToLogsOnError"),
        }
    }

    pub(crate) fn input(&self) -> Input {
        Input::of(self.stdin, self.stdin_once, self.terminal)
    }
}

#[derive(Debug, Clone)]
pub(crate) enum State {
    /// The supervisor has not said yet.
    Unsettled,
    Running {
        pid: i32,
        started: Timestamp,
    },
    Ended(Exit),
    /// It never started, and has been forgotten.
    Absent,
}

pub(crate) struct Run {
    pub(crate) id: ContainerId,
    pub(crate) dir: PathBuf,
    pub(crate) record: Record,
    pub(crate) state: watch::Sender<State>,
}

impl Run {
    pub(crate) fn new(runs: &Path, id: &str, record: Record) -> Self {
        Self { id: id.into(), dir: runs.join(id), record, state: watch::Sender::new(State::Unsettled) }
    }

    /// A run without a readable record is given to a pod that nobody wants, so that it is stopped and removed.
    pub(crate) fn load(runs: &Path, id: &str) -> Result<Self, OpenError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = runs.join(id).join(RECORD);
        let content = if_present(fs::read(&path)).during("read", &path)?.unwrap_or_default();
        if let Ok(Versioned { format }) = serde_json::from_slice(&content)
            && format > FORMAT
        {
            return Err(OpenError::NewerState { path, version: format });
        }
        let record = serde_json::from_slice(&content).unwrap_or_else(|error| {
            tracing::warn!(path = %path.display(), %error, "a container's record is damaged; it will be removed");
            Record { pod: PodRef { uid: id.into(), ..PodRef::default() }, ..Record::default() }
        });
        Ok(Self::new(runs, id, record))
    }

    pub(crate) fn store(&self) -> Result<(), FileError> {
        let path = self.dir.join(RECORD);
        replace_file(&path, &serde_json::to_vec(&self.record).during("encode", &path)?, 0o600)
    }

    /// The record goes first, so that a run that is half removed is never taken for its pod's.
    pub(crate) fn erase(&self) -> Result<(), FileError> {
        remove_tree(&self.dir.join(RECORD))?;
        remove_tree(&self.dir)
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.dir.join("output.log")
    }

    pub(crate) fn message_file(&self) -> PathBuf {
        self.dir.join("message")
    }

    /// This blocks.
    pub(crate) fn exit(&self, ended: Ended) -> Exit {
        let Ended { started, time: finished, outcome, .. } = ended;
        match outcome {
            Outcome::Exited(code) => {
                let log = (self.record.falls_back_to_logs && code != 0).then(|| self.log());
                let message = termination_message(Some(&self.message_file()), log.as_deref());
                Exit { code, reason: String::new(), message, started, finished }
            }
            Outcome::FailedToStart(message) => {
                Exit { code: 128, reason: START_ERROR.into(), message, started, finished }
            }
            Outcome::Lost => Exit::unknown("The exit code was lost with the container's supervisor", started, finished),
        }
    }

    /// Waits for a state that passes `test`.
    pub(crate) async fn until(&self, test: fn(&State) -> bool) -> State {
        self.state.subscribe().wait_for(test).await.map_or(State::Absent, |state| state.clone())
    }

    pub(crate) fn facts(&self) -> ContainerFacts {
        let Record { container, attempt, hash, image, user: (uid, gid), .. } = &self.record;
        ContainerFacts {
            id: self.id.clone(),
            name: container.clone(),
            attempt: *attempt,
            state: match &*self.state.borrow() {
                State::Unsettled | State::Absent => ContainerState::Created,
                State::Running { started, .. } => ContainerState::Running { started: *started },
                State::Ended(exit) => ContainerState::Exited(exit.clone()),
            },
            hash: Some(*hash),
            image: image.clone(),
            user: Some(LinuxContainerUser { uid: (*uid).into(), gid: (*gid).into(), supplemental_groups: None }),
            ..ContainerFacts::default()
        }
    }
}

#[async_trait]
impl Executor for Run {
    async fn start(&self, exec: Exec) -> io::Result<Execution> {
        container::execute(&self.dir, exec).await
    }
}

impl State {
    pub(crate) fn is_settled(&self) -> bool {
        !matches!(self, Self::Unsettled)
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Absent)
    }
}
