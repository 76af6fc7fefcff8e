//! A pod's host name, hosts file and ports.

use std::net::IpAddr;

use ferrolet_backend::{ContainerSpec, OrEmpty, PodExt, api::Pod};

/// Where the node and a container keep their hosts file.
pub const HOSTS_PATH: &str = "/etc/hosts";

const LONGEST_LABEL: usize = 63;
const LONGEST_KERNEL_NAME: usize = 64;
const LOOPBACK_NAMES: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    fe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

/// What a pod calls itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostName {
    short: String,
    full: Option<String>,
    prefers_full: bool,
}

impl HostName {
    /// `GeneratePodHostNameAndDomain`.
    pub fn of(pod: &Pod, cluster_domain: &str) -> Self {
        let spec = pod.spec();
        let name = spec.hostname.as_deref().filter(|name| !name.is_empty()).unwrap_or(pod.name());
        let short = name[..name.floor_char_boundary(LONGEST_LABEL)].trim_end_matches(['-', '.']).to_owned();
        let subdomain = spec.subdomain.as_deref().filter(|subdomain| !subdomain.is_empty());
        let full = subdomain.map(|subdomain| format!("{short}.{subdomain}.{}.svc.{cluster_domain}", pod.namespace()));
        Self { short, full, prefers_full: spec.set_hostname_as_fqdn == Some(true) }
    }

    /// The name that the kernel is given, or why it cannot hold it.
    pub fn for_kernel(&self) -> Result<&str, String> {
        match self.full.as_deref().filter(|_| self.prefers_full) {
            Some(full) if full.len() > LONGEST_KERNEL_NAME => Err(format!(
                "failed to construct FQDN from pod hostname and cluster domain, FQDN {full} is too long \
                 ({LONGEST_KERNEL_NAME} characters is the max, {} characters requested)",
                full.len()
            )),
            full => Ok(full.unwrap_or(&self.short)),
        }
    }
}

/// Whether the container gets the pod's hosts file.
pub fn needs_hosts_file(spec: &ContainerSpec) -> bool {
    (spec.sandbox.pod.host_network() || !spec.pod_ips.is_empty())
        && spec.container.volume_mounts.or_empty().iter().all(|mount| mount.mount_path != HOSTS_PATH)
}

/// A pod's hosts file. `node_file` is the node's own, for a pod on its network.
pub fn hosts_file(pod: &Pod, name: &HostName, ips: &[IpAddr], node_file: Option<&str>) -> String {
    let mut text = match node_file {
        Some(node_file) => format!("# Kubernetes-managed hosts file (host network).\n{node_file}"),
        None => {
            let full = name.full.as_ref().map(|full| format!("{full}\t")).unwrap_or_default();
            let own: String = ips.iter().map(|ip| format!("{ip}\t{full}{}\n", name.short)).collect();
            format!("# Kubernetes-managed hosts file.\n{LOOPBACK_NAMES}{own}")
        }
    };
    let aliases = pod.spec().host_aliases.or_empty();
    if !aliases.is_empty() {
        text += "\n# Entries added by HostAliases.\n";
        text.extend(aliases.iter().map(|alias| format!("{}\t{}\n", alias.ip, alias.hostnames.or_empty().join("\t"))));
    }
    text
}

/// A port of a pod, and the node's port that leads to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PortMapping<'a> {
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: &'a str,
    /// The pod's port.
    pub container_port: i32,
    /// The node's port; 0 for none.
    pub host_port: i32,
    /// The node's address; empty for all.
    pub host_ip: &'a str,
}

/// The ports of a pod's regular containers, each once.
pub fn port_mappings(pod: &Pod) -> Vec<PortMapping<'_>> {
    let mut seen = std::collections::HashSet::new();
    let ports = pod.containers().iter().flat_map(|container| container.ports.or_empty());
    ports
        .map(|port| PortMapping {
            protocol: port.protocol.as_deref().unwrap_or("TCP"),
            container_port: port.container_port,
            host_port: port.host_port.unwrap_or(0),
            host_ip: port.host_ip.as_deref().unwrap_or_default(),
        })
        .filter(|port| seen.insert((port.protocol, port.container_port, port.host_port, port.host_ip)))
        .collect()
}
