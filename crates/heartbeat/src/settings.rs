//! What the operator says about a node.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use ferrolet_backend::api::Taint;
use ferrolet_formats::Quantity;

/// How a node registers and reports. [`new`](Self::new) gives the kubelet's defaults.
#[derive(Clone, Debug)]
pub struct HeartbeatSettings {
    /// The Node's name.
    pub name: String,
    /// Whether to create the Node when there is none, at start or after it is deleted.
    pub register: bool,
    /// Whether a Node that turns out to exist when this one registers is used at once. If not, only the watch can bring it.
    pub take_over: bool,
    /// Labels that the Node is created with. They win over the backend's.
    pub labels: BTreeMap<String, String>,
    /// Taints that the Node is created with, beside the backend's.
    pub taints: Vec<Taint>,
    /// The provider ID that the Node is created with.
    pub provider_id: Option<String>,
    /// A cloud controller initializes the Node and owns its addresses.
    pub external_cloud_provider: bool,
    /// The controller manager attaches volumes to this node.
    pub controller_attach_detach: bool,
    /// The node's addresses, unless the backend gives its own.
    pub ips: Vec<IpAddr>,
    /// `--node-ip` as it was given, for the cloud controller.
    pub provided_node_ip: Option<String>,
    /// The port of the node's HTTPS server.
    pub port: u16,
    /// The version that the node reports as its kubelet's.
    pub kubelet_version: String,
    /// What is taken from the capacity to give the allocatable, by resource name. A name may be repeated.
    pub reserved: Vec<(String, Reservation)>,
    /// How many of the largest images the status lists. None lists all.
    pub max_images: Option<usize>,
    /// The pods' address ranges, until the Node has some.
    pub pod_cidrs: Vec<String>,
    /// How often the backend is pinged and described. Without a lease, the status is written this often too.
    pub ping_interval: Duration,
    /// How often a status that has not changed is written, when there is a lease.
    pub report_interval: Duration,
    /// How long the lease lasts. It is renewed four times as often. With none, the status is the heartbeat.
    pub lease_duration: Option<Duration>,
    /// How long the backend may take to answer.
    pub backend_timeout: Duration,
    /// How long after its last good answer a failing backend makes the node NotReady. That takes every pod out of its
    /// Services, which a quick restart of the runtime should not do.
    pub backend_grace: Duration,
}

/// A share of a resource that pods may not use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reservation {
    /// A fixed amount.
    Amount(Quantity),
    /// A part of the capacity, from 0 to 1.
    Fraction(f64),
}

impl HeartbeatSettings {
    /// The defaults, for a node of this name.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            register: true,
            take_over: true,
            labels: BTreeMap::new(),
            taints: Vec::new(),
            provider_id: None,
            external_cloud_provider: false,
            controller_attach_detach: true,
            ips: Vec::new(),
            provided_node_ip: None,
            port: 10250,
            kubelet_version: concat!("v1.34.3+ferrolet.", env!("CARGO_PKG_VERSION")).to_owned(),
            reserved: Vec::new(),
            max_images: Some(50),
            pod_cidrs: Vec::new(),
            ping_interval: Duration::from_secs(10),
            report_interval: Duration::from_secs(300),
            lease_duration: Some(Duration::from_secs(40)),
            backend_timeout: Duration::from_secs(10),
            backend_grace: Duration::from_secs(30),
        }
    }
}
