//! The node as the rest of the agent sees it.

use std::{collections::BTreeMap, net::IpAddr};

use ferrolet_backend::{
    Pressure, ResourceList, Timestamp,
    api::{Node, NodeAddress, Taint},
};

use crate::{
    HeartbeatSettings,
    rules::{Facts, node},
};

/// What admission and pods need to know about their node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    /// The Node's name.
    pub name: String,
    /// The Node's UID. None until the server is known to have the Node; the labels and taints are then the configured ones.
    pub uid: Option<String>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its taints.
    pub taints: Vec<Taint>,
    /// What it has, with the extended resources that others gave it.
    pub capacity: ResourceList,
    /// What pods may request.
    pub allocatable: ResourceList,
    /// Its primary address, then one of the other family if it has one.
    pub ips: Vec<IpAddr>,
    /// What it is short of.
    pub pressure: Pressure,
    /// Why pods cannot get a network of their own.
    pub network_problem: Option<String>,
    /// Why the backend is not known to work.
    pub runtime_problem: Option<String>,
    /// Whether `supplementalGroupsPolicy: Strict` is enforced.
    pub supplemental_groups_policy: bool,
}

impl NodeView {
    /// None until the backend has described itself.
    pub(crate) fn of(settings: &HeartbeatSettings, facts: &Facts, on_server: Option<&Node>) -> Option<Self> {
        let description = facts.description.value.as_deref()?;
        let wanted = |current: &Node| node::wanted(current, settings, facts, Some(description), Timestamp::UNIX_EPOCH);
        let node = on_server.map_or_else(|| wanted(&node::new(settings, description)), wanted);
        let status = node.status.unwrap_or_default();
        let ips = host_ips(&status.addresses.unwrap_or_default());
        Some(Self {
            name: settings.name.clone(),
            uid: node.metadata.uid,
            labels: node.metadata.labels.unwrap_or_default(),
            taints: node.spec.and_then(|spec| spec.taints).unwrap_or_default(),
            capacity: status.capacity.unwrap_or_default(),
            allocatable: status.allocatable.unwrap_or_default(),
            ips: if ips.is_empty() { settings.ips.clone() } else { ips },
            pressure: facts.pressure(),
            network_problem: facts.network_problem(),
            runtime_problem: facts.runtime_problem(),
            supplemental_groups_policy: description.supplemental_groups_policy,
        })
    }
}

/// As `GetNodeHostIPs`: internal addresses come before external ones.
fn host_ips(addresses: &[NodeAddress]) -> Vec<IpAddr> {
    let in_order =
        ["InternalIP", "ExternalIP"].into_iter().flat_map(|kind| addresses.iter().filter(move |a| a.type_ == kind));
    let mut ips = in_order.filter_map(|address| address.address.parse::<IpAddr>().ok());
    let Some(primary) = ips.next() else { return Vec::new() };
    [primary].into_iter().chain(ips.find(|ip| ip.is_ipv4() != primary.is_ipv4())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_one_address_of_each_family() {
        for (addresses, expected) in [
            ("Hostname=n", ""),
            ("ExternalIP=10.9.9.9 InternalIP=10.0.0.1 InternalIP=10.0.0.2", "10.0.0.1"),
            ("InternalIP=fd00::1 InternalIP=fd00::2 ExternalIP=10.9.9.9", "fd00::1 10.9.9.9"),
        ] {
            let pairs = addresses.split(' ').map(|pair| pair.split_once('=').unwrap());
            let addresses: Vec<_> = pairs.map(|(t, a)| NodeAddress { type_: t.into(), address: a.into() }).collect();
            assert_eq!(host_ips(&addresses).iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" "), expected);
        }
    }
}
