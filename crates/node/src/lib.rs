//! Put anything behind a Kubernetes node: a batch system, a serverless service, a device.
//!
//! You write a backend that runs things. This crate is the rest of the node: registration and heartbeat, admission, the
//! environment and files that pods refer to, status, retries, and an authenticated server for `kubectl logs` and `exec`.
//! It and `tokio` are the only dependencies that you need.
//!
//! # Two levels of backend
//!
//! | Implement | If the thing behind the node | The node adds |
//! |---|---|---|
//! | [`PodProvider`] | takes whole pods | one submission for each pod, polling, phases and conditions |
//! | [`ContainerRuntime`] | starts and stops single containers | init order, sidecars, probes, hooks and restarts |
//!
//! Both build on [`NodeBackend`], which describes the node and may serve logs, exec and stats. What a backend leaves out
//! is refused where the user sees it: with an event on the pod, or with HTTP 501.
//!
//! # A whole provider
//!
//! This one accepts every pod and calls it running.
//!
//! ```no_run
//! use std::{collections::HashMap, process::ExitCode, time::Duration};
//!
//! use ferrolet_node::*;
//!
//! #[derive(Default)]
//! struct Pretend(tokio::sync::Mutex<HashMap<PodUid, ProvidedPod>>);
//!
//! #[async_trait]
//! impl NodeBackend for Pretend {
//!     async fn describe(&self) -> Result<NodeDescription> {
//!         Ok(NodeDescription::sized("100", "1Ti", 1000))
//!     }
//! }
//!
//! #[async_trait]
//! impl PodProvider for Pretend {
//!     async fn create(&self, pod: &ResolvedPod) -> Result<Option<String>> {
//!         let running = |name| ProvidedContainer::new(name, ContainerState::Running { started: Timestamp::now() });
//!         let job = ProvidedPod { containers: pod.processes.keys().map(running).collect(), ips: Vec::new() };
//!         self.0.lock().await.insert(pod.pod.uid().into(), job);
//!         Ok(None)
//!     }
//!
//!     async fn delete(&self, pod: &SubmittedPod, _grace: Duration) -> Result<()> {
//!         self.0.lock().await.remove(pod.pod.uid());
//!         Ok(())
//!     }
//!
//!     async fn status(&self, pods: &[SubmittedPod]) -> Result<Vec<(PodUid, Observed)>> {
//!         let jobs = self.0.lock().await;
//!         let observe = |uid: &str| (uid.into(), jobs.get(uid).cloned().map_or(Observed::Gone, Observed::Present));
//!         Ok(pods.iter().map(|submitted| observe(submitted.pod.uid())).collect())
//!     }
//! }
//!
//! #[tokio::main(flavor = "current_thread")]
//! async fn main() -> ExitCode {
//!     VirtualNode::main("pretend", Backend::pods(Pretend::default())).await
//! }
//! ```
//!
//! Run it with `--nodename=NAME --kubeconfig=FILE`; [`VirtualNode`] has the other flags. The crate's `examples` directory
//! holds one backend of each level. The feature `contract` adds the module `contract`: tests to run on yours.
//!
//! # Inside
//!
//! A [`Node`] is a value built from a client, a [`Backend`] and [`NodeSettings`]; nothing is global. When it runs:
//!
//! - the *heartbeat* keeps the Node object and its lease;
//! - the *manager* follows the pod sources, and keeps one task for each pod;
//! - a pod's task admits the pod, drives it on the backend, and writes its status;
//! - the *server* answers kubectl and scrapers.

mod clock;
mod containers;
#[cfg(feature = "contract")]
pub mod contract;
mod control;
mod exit;
pub mod logging;
mod metrics;
mod node;
mod pod;
mod pods;
mod provider;
mod settings;
mod shared;
mod trace;
mod virtual_node;

pub use clap;
pub use clock::Clock;
pub use control::{NodeControl, PodSnapshot};
pub use exit::exit_signal;
pub use ferrolet_api::{Client, ClientOptions, Recorder, RecorderOptions, Subject};
pub use ferrolet_backend::*;
pub use ferrolet_heartbeat::{HeartbeatSettings, NodeHandle, NodeView, Reservation, TaintError};
pub use ferrolet_resolve::ResolverSettings;
pub use ferrolet_rules::stop::Failure;
pub use ferrolet_server::{Server, ServerSettings, ServingCertificate};
pub use ferrolet_storage as storage;
pub use node::{Backend, Node};
pub use settings::{NodeSettings, PullSettings, StaticSource};
#[doc(hidden)]
pub use virtual_node::identity::{parse_label, parse_taint};
pub use virtual_node::{StartError, VirtualNode};
