//! What the supervisor says to agents and launchers, and what it keeps on disk.
//!
//! An agent may meet an older or newer supervisor. Fields with defaults can be added freely; any other change needs a
//! new [`VERSION`].
//!
//! **With an agent.** The supervisor greets each connection with its version, and then serves one [`Request`].
//!
//! **With a launcher**, whose input is a socket:
//! 1. The supervisor sends [`Start::plan`], with the container's input, output and errors.
//! 2. The launcher makes the container's process and exits. One of the two answers with `Result<Created, String>`.
//! 3. The supervisor records the process, and sends `()`. A process that gets no such word must exit, so that nothing
//!    runs unrecorded.
//! 4. The process starts the container's command, and answers with `Result<(), String>`.

use std::path::PathBuf;

use ferrolet_backend::Timestamp;
use serde::{Deserialize, Serialize};

pub(super) const VERSION: u32 = 1;

/// A container goes by the path of its directory, which the agent makes and removes.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Brings the launcher's executable. Answered with `()` when the start has succeeded or failed.
    Start(Start),
    /// Answered with each [`Status`] up to the last. It may bring the container's terminal, for a supervisor that has
    /// to take the container over.
    Watch(PathBuf),
    /// Answered with whether the container is held.
    Signal(PathBuf, i32),
    /// Answered with whether it is held. If so the answer brings output, errors and, if there is any, input.
    /// Input of the kind [`Input::Once`] ends when a client that `types` hangs up.
    Attach { dir: PathBuf, types: bool },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Start {
    pub(crate) dir: PathBuf,
    /// The launcher's argument.
    pub(crate) subcommand: String,
    /// For the launcher alone. It may hold secrets, and is never stored.
    pub(crate) plan: String,
    pub(crate) streams: Streams,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Streams {
    pub(crate) input: Input,
    pub(crate) log: PathBuf,
    pub(crate) log_file_bytes: u64,
    pub(crate) log_files: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Input {
    Empty,
    Endless,
    /// It ends with that of the first client.
    Once,
}

/// Brings the master side of the container's terminal, if it has one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Created {
    pub(crate) pid: i32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Status {
    /// Nothing was ever started in this directory.
    Absent,
    Running(Started),
    Ended(Ended),
}

/// The file `started`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Started {
    pub(crate) time: Timestamp,
    pub(crate) pid: i32,
    pub(super) born: u64,
    pub(super) boot_id: String,
    pub(super) streams: Streams,
}

/// The file `ended`. It is written once all output is in the log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Ended {
    pub(crate) started: Option<Timestamp>,
    pub(crate) time: Timestamp,
    pub(crate) outcome: Outcome,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Exited(i32),
    FailedToStart(String),
    /// The supervisor that was its parent has gone.
    Lost,
}
