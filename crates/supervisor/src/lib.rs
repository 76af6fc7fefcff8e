//! The supervisor: one small process for the node that holds its containers' output, terminals and exit codes, so
//! that the agent can be restarted or upgraded under them.
//!
//! It knows nothing of pods or of how a container is made: it runs the launcher that it is given, which is a
//! [`helper`] or an OCI runtime, and inherits the process that the launcher leaves behind. It is started when it is
//! first needed, and exits when it holds nothing.
//!
//! Containers outlive it. Their output goes to FIFOs that they hold open for reading too, so a write never raises
//! `SIGPIPE`, and the next supervisor picks them up from their directories. Only their exit codes are lost then.

mod client;
mod follow;
pub mod helper;
mod pipe;
pub mod procfs;
mod protocol;
pub mod records;
mod server;
pub mod streams;
pub mod sys;
pub mod wire;

pub use client::{Lodging, Supervisor};
pub use follow::{Following, unreachable};
pub use pipe::resize;
pub use protocol::{Created, Ended, Input, Invocation, Outcome, PROCESS_FILE, Run, Start, Started, Status, Streams};
