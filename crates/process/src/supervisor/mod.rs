//! The supervisor: one small process for the node that holds its containers' output, terminals and exit codes, so
//! that the agent can be restarted or upgraded under them.
//!
//! It knows nothing of pods or of how a container is made: it runs the launcher that it is given, and inherits the
//! process that the launcher leaves behind. It is started when it is first needed, and exits when it holds nothing.
//!
//! Containers outlive it. Their output goes to FIFOs that they hold open for reading too, so a write never raises
//! `SIGPIPE`, and the next supervisor picks them up from their directories. Only their exit codes are lost then.

mod children;
mod client;
mod held;
mod launch;
mod protocol;
mod server;

pub(crate) use client::Supervisor;
pub(crate) use protocol::{Created, Ended, Input, Outcome, Start, Status, Streams};
pub(crate) use server::main;
