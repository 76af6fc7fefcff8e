//! What a ferrolet node asks of whatever runs its pods.
//!
//! There are two levels. A [`ContainerRuntime`] starts and stops containers, and the node does the rest: init order,
//! probes, hooks, restarts and status. A [`PodProvider`] takes whole pods and says what became of them. Both build on
//! [`NodeBackend`], which describes the node and serves logs, exec and stats.
//!
//! Every call is keyed by pod UID and may be repeated, also after a restart of the agent. A call that gets no answer
//! is never taken for a failure: the node looks again before it tries again.

mod access;
mod error;
mod facts;
mod ids;
mod node;
mod notifier;
mod pod;
mod provider;
mod runtime;
mod spec;
pub mod stats;
mod storage;

pub use access::*;
pub use async_trait::async_trait;
pub use error::*;
pub use facts::*;
pub use ids::*;
pub use jiff::Timestamp;
pub use k8s_openapi::api::core::v1 as api;
pub use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;
pub use node::*;
pub use notifier::*;
pub use pod::*;
pub use provider::*;
pub use runtime::*;
pub use spec::*;
pub use storage::*;

/// Quantities by resource name.
pub type ResourceList = std::collections::BTreeMap<String, ApiQuantity>;
