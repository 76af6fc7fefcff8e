//! A node's certificates: getting the first from the cluster, and the next before that one ends.
//!
//! - [`connect`] gives a client at once, whether or not there is a certificate yet, and the [`Renewal`] that keeps it in one.
//! - [`renew_serving`] does the same for the file that the node's HTTPS port is served with.
//!
//! The files are the kubelet's own, so either agent can take over from the other.

mod client;
mod error;
mod identity;
mod keeper;
mod kubeconfig;
mod metrics;
mod request;
mod serving;
mod store;
#[cfg(test)]
mod tests;

pub use self::{
    client::{ClientSettings, Credential, connect, inspect},
    error::Error,
    metrics::RenewalMetrics,
    serving::{renew_serving, serving_file},
};

/// The upkeep of one certificate.
pub struct Renewal {
    /// Requests certificates as they fall due. Failures are logged and retried. Drop it to stop.
    pub work: futures_util::future::BoxFuture<'static, ()>,
    /// How that is going.
    pub metrics: RenewalMetrics,
}

impl Renewal {
    fn none() -> Self {
        Self { work: Box::pin(async {}), metrics: RenewalMetrics::default() }
    }
}
