//! `ferrolet explain`: what a pod is waiting for, and where its start-up time went.
//!
//! [`Evidence`] comes from the API server ([`Cluster`]) or from the agent on this machine ([`agent`]). All that follows
//! is a pure function of it and the time: an [`Explanation`], and its text or JSON. The agent itself runs only
//! [`agent::serve`].

pub mod agent;
mod cluster;
mod estimate;
mod explanation;
#[cfg(test)]
mod testing;
mod text;
mod waits;

use std::{io, path::PathBuf};

use ferrolet_backend::api::Pod;
use ferrolet_rules::timeline::Account;
use serde::Serialize;

pub use self::{cluster::Cluster, explanation::Explanation, text::printable};

/// All that is known of one pod.
#[derive(Debug)]
pub struct Evidence {
    source: Source,
    pod: Pod,
    /// From the API server, its remarks are all of the pod's events.
    account: Account,
    /// What could not be read, as sentences.
    gaps: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Source {
    Agent,
    Api,
}

/// Why there is no evidence.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An agent's socket cannot be made, or gives no answer that can be read.
    #[error("{}", path.display())]
    Socket {
        /// The socket.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// Nothing says where the API server is.
    #[error("there is no kubeconfig: give --kubeconfig, set KUBECONFIG or write ~/.kube/config")]
    NoKubeconfig,
    /// The kubeconfig cannot be used, or the API server does not give the pod.
    #[error(transparent)]
    Api(#[from] ferrolet_api::Error),
}
