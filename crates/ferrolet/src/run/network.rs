//! A run's pod network. Each pod has a routed link to the machine, so there is no bridge to make or to remove.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::OwnedFd,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use ferrolet_backend::{PodExt, api::Pod};
use ferrolet_linux::spec::{PortMapping, port_mappings};
use ferrolet_node::storage::{During, make_dirs};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt::set_socket_reuseaddr};
use serde_json::json;

use super::{firewall, slot::Slot};

const PLUGINS: [&str; 3] = ["ptp", "host-local", "portmap"];
/// A run takes its number's /24 in the first of these /16 networks in which the machine has no route to it.
const NETWORKS: [[u8; 2]; 3] = [[10, 213], [172, 29], [198, 19]];
/// The later ones name the servers behind a resolver on the loopback interface.
const RESOLVER_FILES: [&str; 4] = [
    "/etc/resolv.conf",
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
];

pub fn is_needed(pods: &[Arc<Pod>]) -> bool {
    pods.iter().any(|pod| !pod.host_network())
}

/// Names all the packages that are missing.
pub fn check_programs(pods: &[Arc<Pod>]) -> Result<()> {
    let has_plugins = || PLUGINS.iter().all(|plugin| ferrolet_cni::Settings::default().find(plugin).is_ok());
    let needs = [
        ("crun", ferrolet_builtin::has_oci_runtime()),
        ("containernetworking-plugins", !is_needed(pods) || has_plugins()),
        ("iptables", !is_needed(pods) || firewall::is_installed()),
    ];
    let missing: Vec<_> = needs.into_iter().filter(|(_, present)| !present).map(|(package, _)| package).collect();
    ensure!(missing.is_empty(), "programs are missing; on Debian or Ubuntu: apt-get install {}", missing.join(" "));
    Ok(())
}

/// Writes the network's configuration, and opens the firewall for it.
pub fn set_up(slot: &Slot, directory: &Path, pods: &[Arc<Pod>]) -> Result<()> {
    let routes = fs::read_to_string("/proc/net/route").during("read", Path::new("/proc/net/route"))?;
    let subnet =
        free_subnet(slot.number, &routes).context("the machine has routes to every range that pods could use")?;
    let subnet = format!("{subnet}/24");
    let addresses = json!({
        "type": "host-local",
        "ranges": [[{"subnet": subnet}]],
        "routes": [{"dst": "0.0.0.0/0"}],
        "dataDir": directory.join("leases"),
    });
    let plugins =
        json!([{"type": "ptp", "ipam": addresses}, {"type": "portmap", "capabilities": {"portMappings": true}}]);
    let (path, list) =
        (directory.join("pods.conflist"), json!({"cniVersion": "0.4.0", "name": slot.name(), "plugins": plugins}));
    make_dirs(directory)?;
    fs::write(&path, list.to_string()).during("write", &path)?;
    firewall::open(slot, &subnet, host_ports(pods).next().is_some())
}

/// `routes` is the kernel's table. The halves of a default route, which VPNs add, claim no range in particular.
fn free_subnet(number: u8, routes: &str) -> Option<Ipv4Addr> {
    let address = |hex: &str| u32::from_str_radix(hex, 16).ok().map(u32::from_be);
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        Some((address(fields.get(1)?)?, address(fields.get(7)?)?)).filter(|(_, mask)| mask.count_ones() >= 8)
    };
    let taken: Vec<_> = routes.lines().filter_map(parse).collect();
    let mut candidates = NETWORKS.into_iter().map(|[first, second]| Ipv4Addr::new(first, second, number, 0));
    candidates.find(|subnet| taken.iter().all(|(route, mask)| (subnet.to_bits() ^ route) & mask & 0xffff_ff00 != 0))
}

/// The machine's resolver configuration, with only the servers that a pod can reach. `None` if there is none.
pub fn resolver() -> Option<String> {
    RESOLVER_FILES.iter().find_map(|path| reachable(&String::from_utf8_lossy(&fs::read(path).ok()?)))
}

fn reachable(resolver: &str) -> Option<String> {
    let reaches = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["nameserver", server, ..] => {
            Some(server.parse().is_ok_and(|ip: Ipv4Addr| !ip.is_loopback() && !ip.is_unspecified()))
        }
        _ => None,
    };
    let kept = resolver.lines().filter(|line| reaches(line) != Some(false)).map(|line| format!("{line}\n"));
    resolver.lines().any(|line| reaches(line) == Some(true)).then(|| kept.collect())
}

fn host_ports(pods: &[Arc<Pod>]) -> impl Iterator<Item = (&Pod, PortMapping<'_>)> {
    let ports = pods
        .iter()
        .filter(|pod| !pod.host_network())
        .flat_map(|pod| port_mappings(pod).into_iter().map(move |port| (&**pod, port)));
    ports.filter(|(_, port)| port.host_port > 0)
}

/// The pods' host ports, bound and not listened on. The firewall would otherwise take a port from its owner in silence.
pub struct HeldPorts {
    _sockets: Vec<OwnedFd>,
}

impl HeldPorts {
    pub fn of(pods: &[Arc<Pod>]) -> Result<Self> {
        let held = host_ports(pods).filter(|(_, port)| port.protocol != "SCTP").map(|(pod, port)| {
            hold(port).with_context(|| {
                format!("{} cannot have the host port {}/{}", pod.name(), port.host_port, port.protocol)
            })
        });
        Ok(Self { _sockets: held.collect::<Result<_>>()? })
    }
}

fn hold(port: PortMapping<'_>) -> Result<OwnedFd> {
    let ip = if port.host_ip.is_empty() { Ok(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) } else { port.host_ip.parse() };
    let address =
        SocketAddr::new(ip.ok().filter(IpAddr::is_ipv4).context("hostIP must be IPv4")?, port.host_port.try_into()?);
    let is_tcp = port.protocol == "TCP";
    let kind = if is_tcp { SocketType::STREAM } else { SocketType::DGRAM };
    let socket = net::socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC, None)?;
    // Connections that have just closed are no obstacle, and afterwards no one may share the port.
    set_socket_reuseaddr(&socket, is_tcp)?;
    net::bind(&socket, &address)?;
    set_socket_reuseaddr(&socket, false)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_subnet_avoids_the_machines_routes() {
        for (routes, expected) in [
            (&[("0.0.0.0", 0), ("0.0.0.0", 1), ("10.213.0.2", 32)][..], Some("10.213.1.0")),
            (&[("10.213.1.9", 32)], Some("172.29.1.0")),
            (&[("10.0.0.0", 8), ("172.16.0.0", 12)], Some("198.19.1.0")),
            (&[("10.0.0.0", 8), ("172.16.0.0", 12), ("198.18.0.0", 15)], None),
        ] {
            let row = |(route, length): &(&str, u32)| {
                let (route, mask) = (route.parse::<Ipv4Addr>().unwrap().to_bits(), !u32::MAX.unbounded_shr(*length));
                format!("eth0\t{:08X}\t00000000\t0001\t0\t0\t0\t{:08X}\t0\t0\t0\n", route.to_be(), mask.to_be())
            };
            let table = "Iface\tDestination\n".to_owned() + &routes.iter().map(row).collect::<String>();
            assert_eq!(free_subnet(1, &table).map(|subnet| subnet.to_string()).as_deref(), expected);
        }
    }

    #[test]
    fn servers_that_a_pod_cannot_reach_are_left_out() {
        assert_eq!(reachable("nameserver 127.0.0.53\nsearch lan\n"), None);
        let mixed = "nameserver ::1\n nameserver\t10.0.0.1 # office\nnameserver 127.0.0.1\nsearch lan";
        assert_eq!(reachable(mixed).as_deref(), Some(" nameserver\t10.0.0.1 # office\nsearch lan\n"));
    }
}
