//! A pod's namespaces, and its network through CNI plugins.
//!
//! [`Namespaces`] are held by bind mounts, so a pod needs no process to keep them. [`Network`] calls the plugins, and
//! [`connect`] reaches a port from inside. All that an undo needs is on disk before the step that it undoes.

mod attachment;
mod capabilities;
mod config;
mod namespaces;
mod network;
mod plugin;
mod socket;
mod sys;
#[cfg(test)]
mod tests;

use ferrolet_storage::FileError;

pub use crate::{config::Settings, namespaces::Namespaces, network::Network, socket::connect};

/// The result of work on a pod's network.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a pod's namespaces or network could not be set up or taken down.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The node has no usable network configuration.
    #[error("{0}")]
    NotReady(String),
    /// A plugin failed, or could not be run.
    #[error("CNI plugin {plugin:?} failed ({command}): {cause}")]
    Plugin {
        /// Its type.
        plugin: String,
        /// `ADD` or `DEL`.
        command: &'static str,
        /// What it said.
        cause: String,
        /// It gave no answer in time, or asked to be called again later.
        passing: bool,
    },
    /// The pod asks for something impossible, or the system refused.
    #[error(transparent)]
    File(#[from] FileError),
}
