//! A private one-node Kubernetes cluster, for the end-to-end tests, the benchmark and the demo.
//!
//! [`Cluster::up`] starts a real etcd, API server, scheduler, controller manager, two registries and containerd in
//! namespaces with no route out. The calling process stays outside and reaches in: [`Cluster::path`] for files,
//! [`Cluster::run`] for commands, [`Cluster::api`] for the API server. The cluster ends when the value is dropped or
//! the process dies, however it dies.
//!
//! The crate knows nothing of ferrolet's code, so any kubelet can be the node's [`Agent`].

mod agent;
mod client;
mod cluster;
mod control_plane;
pub mod csi;
mod digest;
mod guest;
pub mod images;
mod large_image;
pub mod object;
mod pki;
mod process;
mod runtime;
mod sandbox;
mod service;
mod tools;
mod wait;

pub use agent::Agent;
pub use client::{Api, Change, Client, Response, Watch};
pub use cluster::Cluster;
pub use control_plane::API_PORT;
pub use guest::{GUEST_IP, GUEST_PACKAGE};
pub use large_image::LargeImage;
pub use process::{Output, Process};
pub use runtime::Runtime;
pub use sandbox::{ADMIN_KUBECONFIG, require_root};
pub use service::{AGENT, API_SERVER, CONTAINERD, CONTROL_PLANE, Service};
pub use tools::prometheus;
pub use wait::{PATIENCE, eventually, until, until_within};

/// The name of the cluster's node.
pub const NODE: &str = "node1";
/// The node's address, which exists only in its network namespace.
pub const NODE_IP: &str = "10.99.0.1";
/// The node's path on the API server.
pub const NODE_PATH: &str = "/api/v1/nodes/node1";
/// The agent's HTTPS port.
pub const AGENT_PORT: u16 = 10250;
/// The agent's configuration file, on the node.
pub const AGENT_CONFIG: &str = "/var/lib/kubelet/config.yaml";
/// The directory of static pod manifests, on the node.
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
/// The cluster's certificate authority, on the node.
pub const CA_FILE: &str = "/etc/kubernetes/pki/ca.crt";
/// The pod network's configuration, on the node.
pub const CNI_CONFIG: &str = "/etc/cni/net.d/10-testbed.conflist";
