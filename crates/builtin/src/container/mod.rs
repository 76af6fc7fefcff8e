//! A container: its record, and its state as the supervisor last gave it.

mod commands;
mod create;
mod life;
mod resources;
mod rootfs;
mod signal;

use std::{path::PathBuf, time::Duration};

use ferrolet_backend::{Exit, Timestamp};
use ferrolet_cri::api::{self, ContainerState, ContainerStatus};
use ferrolet_storage::FileError;
use ferrolet_supervisor::{Ended, Input, Outcome, Status};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::layout::{Home, Kind, Layout};

/// How long the supervisor may take to speak of a container, and a killed process to go.
pub const SETTLING_TIME: Duration = Duration::from_secs(30);

/// What the agent must know of a container after a restart. It holds no secret, and is written before the start.
#[derive(Clone, prost::Message)]
#[prost(skip_debug)]
pub struct Record {
    /// All of its status but its state.
    #[prost(message, required, tag = 1)]
    pub status: ContainerStatus,
    #[prost(string, tag = 2)]
    pub sandbox: String,
    #[prost(string, tag = 3)]
    image_id: String,
    /// Its OCI runtime.
    #[prost(string, tag = 4)]
    program: String,
    #[prost(string, tag = 5)]
    pub cgroup: String,
    #[prost(int32, tag = 6)]
    stop_signal: i32,
    #[prost(bool, tag = 7)]
    stdin: bool,
    #[prost(bool, tag = 8)]
    stdin_once: bool,
    #[prost(bool, tag = 9)]
    terminal: bool,
    /// Whether its other processes can outlive its first.
    #[prost(bool, tag = 10)]
    shares_processes: bool,
    #[prost(string, tag = 11)]
    boot_id: String,
}

#[derive(Clone)]
pub enum State {
    /// The supervisor has not said yet.
    Unsettled,
    Created,
    Running {
        pid: i32,
        started: Timestamp,
    },
    Ended(Ended),
}

pub struct Container {
    pub home: Home,
    pub record: Mutex<Record>,
    state: watch::Sender<State>,
    /// Held while its bundle is used or changed.
    turn: tokio::sync::Mutex<()>,
}

impl Container {
    fn new(home: Home, record: Record, state: State) -> Self {
        Self { home, record: record.into(), state: watch::Sender::new(state), turn: Default::default() }
    }

    /// It blocks.
    pub fn load_all(layout: &Layout) -> Result<Vec<Self>, FileError> {
        let load = |home: Home| home.load().map(|record| Self::new(home, record, State::Unsettled));
        layout.homes(Kind::Container)?.into_iter().map(load).collect()
    }

    fn config_file(&self) -> PathBuf {
        self.home.run.join("config.json")
    }

    pub fn is_nameless(&self) -> bool {
        self.record.lock().boot_id.is_empty()
    }

    pub fn input_and_terminal(&self) -> (Input, bool) {
        let record = self.record.lock();
        (Input::of(record.stdin, record.stdin_once, record.terminal), record.terminal)
    }

    pub fn pid(&self) -> Option<i32> {
        match *self.state.borrow() {
            State::Running { pid, .. } => Some(pid),
            _ => None,
        }
    }

    /// Takes in the supervisor's word.
    pub fn note(&self, status: Status, boot_id: &str) {
        self.state.send_replace(match status {
            Status::Running(started) => State::Running { pid: started.pid, started: started.time },
            Status::Ended(ended) => State::Ended(ended),
            Status::Absent if self.record.lock().boot_id == boot_id => State::Created,
            // A power cut may have taken the record of its start.
            Status::Absent => State::Ended(Ended::now(None, Outcome::Lost)),
        });
    }

    /// Waits for a state that passes `test`.
    pub async fn until(&self, test: fn(&State) -> bool) -> State {
        self.state.subscribe().wait_for(test).await.map_or(State::Unsettled, |state| state.clone())
    }

    pub fn listed(&self) -> api::Container {
        let record = self.record.lock();
        api::Container {
            id: self.home.id.clone(),
            pod_sandbox_id: record.sandbox.clone(),
            metadata: record.status.metadata.clone(),
            image_ref: record.image_id.clone(),
            state: self.state.borrow().in_protocol().into(),
            labels: record.status.labels.clone(),
            image_id: record.image_id.clone(),
        }
    }

    pub fn status(&self) -> ContainerStatus {
        let (mut status, state) = (self.record.lock().status.clone(), self.state.borrow().clone());
        (status.id, status.state) = (self.home.id.clone(), state.in_protocol().into());
        match state {
            State::Unsettled | State::Created => {}
            State::Running { started, .. } => status.started_at = nanoseconds(started),
            State::Ended(ended) => {
                let Exit { code, reason, message, started, finished } = exit(ended);
                (status.exit_code, status.reason, status.message) = (code, reason, message);
                (status.started_at, status.finished_at) = (started.map_or(0, nanoseconds), nanoseconds(finished));
            }
        }
        status
    }
}

impl State {
    fn in_protocol(&self) -> ContainerState {
        match self {
            Self::Unsettled | Self::Created => ContainerState::ContainerCreated,
            Self::Running { .. } => ContainerState::ContainerRunning,
            Self::Ended(_) => ContainerState::ContainerExited,
        }
    }
}

fn exit(ended: Ended) -> Exit {
    let Ended { started, time: finished, outcome, out_of_memory } = ended;
    let (code, reason, message) = match outcome {
        Outcome::Exited(0) => (0, "Completed", String::new()),
        Outcome::Exited(code) => (code, if out_of_memory { "OOMKilled" } else { "Error" }, String::new()),
        Outcome::FailedToStart(message) => (128, "StartError", message),
        Outcome::Lost => {
            return Exit::unknown("The exit code was lost with the supervisor, or in a reboot", started, finished);
        }
    };
    Exit { code, reason: reason.into(), message, started, finished }
}

/// A time as the protocol has it.
pub fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().try_into().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exit_code_is_never_guessed() {
        let ended = |outcome, out_of_memory| Status::Ended(Ended { out_of_memory, ..Ended::now(None, outcome) });
        for (status, boot_id, expected) in [
            (Status::Absent, "this", (ContainerState::ContainerCreated, 0, "")),
            (Status::Absent, "next", (ContainerState::ContainerExited, 137, "ContainerStatusUnknown")),
            (ended(Outcome::Lost, true), "this", (ContainerState::ContainerExited, 137, "ContainerStatusUnknown")),
            (ended(Outcome::Exited(0), true), "next", (ContainerState::ContainerExited, 0, "Completed")),
            (ended(Outcome::Exited(137), true), "this", (ContainerState::ContainerExited, 137, "OOMKilled")),
            (ended(Outcome::Exited(137), false), "this", (ContainerState::ContainerExited, 137, "Error")),
        ] {
            let home = Home { id: "id".into(), state: PathBuf::new(), run: PathBuf::new() };
            let container =
                Container::new(home, Record { boot_id: "this".into(), ..Record::default() }, State::Unsettled);
            container.note(status, boot_id);
            let status = container.status();
            assert!((status.state(), status.exit_code, &*status.reason) == expected, "{}", status.reason);
        }
    }
}
