//! The backend that runs each container as a process of the host. The image is only a label.
//!
//! ```text
//! agent ── start, watch, signal, attach ──► supervisor ── output, exit code ── init ── the container's command
//!   └───────────────────────── exec ──────────────────────────────────────────►└────── probes, hooks, exec
//! ```
//!
//! The supervisor (one for the node) and init (one for each container) are this same executable under hidden
//! subcommands, so a program that uses [`ProcessRuntime`] must begin with [`helper_main`]. Both outlive the agent. The
//! state directory is the only record, and a new agent finds everything there.

mod admission;
mod container;
mod helper;
mod host;
mod isolation;
mod prepare;
mod run;
mod runs;
mod runtime;
mod settings;
mod volumes;

pub use ferrolet_storage::logs::Limits as LogLimits;
pub use helper::helper_main;
pub use isolation::Isolation;
pub use runtime::ProcessRuntime;
pub use settings::{OpenError, ProcessSettings};
