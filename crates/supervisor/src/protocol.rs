//! What the supervisor says to agents and launchers, and what it keeps on disk.
//!
//! An agent may meet an older or newer supervisor. Fields with defaults can be added freely, and so can requests, at
//! which an older supervisor hangs up. Any other change needs a new [`VERSION`].
//!
//! **With an agent.** The supervisor greets each connection with its version, and then serves one [`Request`].
//!
//! **With a helper as the launcher**, whose input is a socket:
//! 1. The supervisor sends [`Start::plan`], with the container's input, output and errors.
//! 2. The launcher makes the container's process and exits. One of the two answers with `Result<Created, String>`.
//! 3. The supervisor records the process, and sends `()`. A process that gets no such word must exit, so that nothing
//!    runs unrecorded.
//! 4. The process starts the container's command, and answers with `Result<(), String>`.

use std::{fs, path::PathBuf, time::Duration};

use ferrolet_backend::Timestamp;
use ferrolet_storage::logs::Limits;
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;
/// A launcher may hang on a dead file server.
pub(crate) const LAUNCH_TIME: Duration = Duration::from_secs(60);
/// The file that describes a command to an OCI runtime, in [`Invocation::dir`].
pub const PROCESS_FILE: &str = "process.json";

/// A container goes by the path of its directory, which the agent makes and removes.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Brings the launcher's executable. Answered with `()` when the start has succeeded or failed.
    Start(Start),
    /// Answered with each [`Status`] up to the last. It may bring the container's terminal, for a supervisor that has
    /// to take the container over. [`Status::Running`] brings the terminal too.
    Watch(PathBuf),
    /// Answered with whether the container is held.
    Signal(PathBuf, i32),
    /// Answered with whether it is held. If so the answer brings output, errors and, if there is any, input.
    /// Input of the kind [`Input::Once`] ends when a client that `types` hangs up.
    Attach { dir: PathBuf, types: bool },
    /// Answered as `Start` is. Asking twice starts nothing more.
    Run(Run),
    /// Answered with `Result<(), String>`, which brings the command's input, output and errors; under a terminal, the
    /// master side twice. The exit code follows. Hanging up kills the command.
    Exec(Invocation),
    /// Answered with whether the container is held and writes to a new file at its log's path.
    Reopen(PathBuf),
}

/// A container that an OCI runtime starts.
#[derive(Serialize, Deserialize)]
pub struct Run {
    /// The container's directory.
    pub dir: PathBuf,
    /// The runtime, in the bundle.
    pub invocation: Invocation,
    /// Its input and log.
    pub streams: Streams,
    /// Cgroup files with an `oom_kill` line. The first that still exists at the exit tells whether memory ran out.
    pub oom_files: Vec<PathBuf>,
}

/// One call of an OCI runtime that leaves a process behind.
#[derive(Serialize, Deserialize)]
pub struct Invocation {
    /// The runtime.
    pub program: PathBuf,
    /// What comes before its subcommand.
    pub options: Vec<String>,
    /// The container's id, which is part of its cgroup's name.
    pub id: String,
    /// Where the runtime runs, and leaves a few small files.
    pub dir: PathBuf,
    /// Whether the process has a terminal.
    pub terminal: bool,
}

/// A container that a helper starts.
#[derive(Serialize, Deserialize)]
pub struct Start {
    /// The container's directory.
    pub dir: PathBuf,
    /// The launcher's argument.
    pub subcommand: String,
    /// For the launcher alone. It may hold secrets, and is never stored.
    pub plan: String,
    /// Its input and log.
    pub streams: Streams,
}

/// Where a container's input comes from, and its output goes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Streams {
    /// Its input.
    pub input: Input,
    /// Its log.
    pub log: PathBuf,
    /// The size at which the supervisor rotates the log.
    pub log_file_bytes: u64,
    /// How many files it then keeps.
    pub log_files: usize,
}

impl Streams {
    pub(crate) fn limits(&self) -> Limits {
        Limits { file_bytes: self.log_file_bytes, files: self.log_files }
    }
}

/// A container's input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    /// There is none.
    Empty,
    /// It outlasts each client.
    Endless,
    /// It ends with that of the first client.
    Once,
}

impl Input {
    /// For a container with these fields. A terminal has no end.
    pub fn of(stdin: bool, stdin_once: bool, terminal: bool) -> Self {
        match (stdin, stdin_once && !terminal) {
            (false, _) => Self::Empty,
            (true, false) => Self::Endless,
            (true, true) => Self::Once,
        }
    }
}

/// Brings the master side of the container's terminal, if it has one.
#[derive(Serialize, Deserialize)]
pub struct Created {
    /// The container's process.
    pub pid: i32,
}

/// What has become of a container.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Status {
    /// Nothing was ever started in this directory.
    Absent,
    /// It runs.
    Running(Started),
    /// It is over.
    Ended(Ended),
}

/// The file `started`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Started {
    /// When.
    pub time: Timestamp,
    /// Its first process.
    pub pid: i32,
    pub(crate) born: u64,
    pub(crate) boot_id: String,
    pub(crate) streams: Streams,
    /// Whether its records may be lost in a power cut, because the agent has one of its own.
    #[serde(default)]
    pub(crate) unsynced: bool,
    #[serde(default)]
    pub(crate) oom_counts: Vec<OomCount>,
}

/// A cgroup's count of kills for want of memory, as it stood before a container started.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct OomCount {
    file: PathBuf,
    before: u64,
}

impl OomCount {
    pub(crate) fn begin(file: PathBuf) -> Self {
        let count = Self { file, before: 0 };
        Self { before: count.read().unwrap_or(0), ..count }
    }

    /// Nothing if the cgroup has gone.
    pub(crate) fn has_grown(&self) -> Option<bool> {
        Some(self.read()? > self.before)
    }

    fn read(&self) -> Option<u64> {
        fs::read_to_string(&self.file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }
}

/// The file `ended`. It is written once all output is in the log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ended {
    /// When it started, if it did.
    pub started: Option<Timestamp>,
    /// When its end was seen.
    pub time: Timestamp,
    /// How it ended.
    pub outcome: Outcome,
    /// Whether the kernel killed any of its processes for want of memory.
    #[serde(default)]
    pub out_of_memory: bool,
}

impl Ended {
    /// An end that is seen at this moment.
    pub fn now(started: Option<Timestamp>, outcome: Outcome) -> Self {
        Self { started, time: Timestamp::now(), outcome, out_of_memory: false }
    }
}

/// How a container ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Outcome {
    /// With this code, as a shell gives it.
    Exited(i32),
    /// Its command never began, for this reason.
    FailedToStart(String),
    /// The supervisor that was its parent has gone.
    Lost,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_records_of_the_first_release_are_read() {
        let started = r#"{"time":"2026-01-02T03:04:05Z","pid":7,"born":9,"boot_id":"b",
            "streams":{"input":"Once","log":"/l","log_file_bytes":1,"log_files":2}}"#;
        let started: Started = serde_json::from_str(started).unwrap();
        assert_eq!((started.pid, started.unsynced, started.streams.input), (7, false, Input::Once));
        let ended = r#"{"started":null,"time":"2026-01-02T03:04:05Z","outcome":{"Exited":3}}"#;
        let ended: Ended = serde_json::from_str(ended).unwrap();
        assert!(matches!(ended, Ended { outcome: Outcome::Exited(3), out_of_memory: false, .. }));
    }
}
