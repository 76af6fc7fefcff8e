//! A Kubernetes node over any backend.
//!
//! A [`Node`] is a value built from a client, a [`Backend`] and [`NodeSettings`]; nothing is global. When it runs:
//!
//! - the *heartbeat* keeps the Node object and its lease;
//! - the *manager* follows the pod sources, and keeps one task for each pod;
//! - a pod's task admits the pod, drives it on the backend, and writes its status;
//! - the *server* answers kubectl and scrapers.

mod clock;
mod containers;
mod control;
mod metrics;
mod node;
mod pod;
mod pods;
mod provider;
mod settings;
mod shared;

pub use clock::Clock;
pub use control::{NodeControl, PodSnapshot};
pub use ferrolet_api::{Client, ClientOptions, Recorder, RecorderOptions, Subject};
pub use ferrolet_backend::*;
pub use ferrolet_heartbeat::{HeartbeatSettings, NodeHandle, NodeView, Reservation, TaintError};
pub use ferrolet_resolve::ResolverSettings;
pub use ferrolet_rules::stop::Failure;
pub use ferrolet_server::{Server, ServerSettings, ServingCertificate};
pub use ferrolet_storage as storage;
pub use node::{Backend, Node};
pub use settings::{NodeSettings, PullSettings, StaticSource};
