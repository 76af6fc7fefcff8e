//! The choice of the node's IP addresses.

use std::{
    io,
    net::{IpAddr, ToSocketAddrs},
};

use crate::{files, sys};

/// Why the node has no address.
#[derive(Debug, thiserror::Error)]
pub enum AddressError {
    /// The interfaces could not be listed.
    #[error("cannot list the network interfaces: {0}")]
    Interfaces(#[from] io::Error),
    /// No other machine could reach it.
    #[error("node IP {0} is a loopback, link-local, multicast or all-zeros address")]
    Unreachable(IpAddr),
    /// No interface has it.
    #[error("node IP {0} is not found in the host's network interfaces")]
    Foreign(IpAddr),
    /// There was nothing to choose by.
    #[error(
        "cannot choose a node IP, as the node's name does not resolve to this host and it has no default route: set --node-ip"
    )]
    NoChoice,
}

/// The node's addresses: those of `--node-ip`, which must be its own; else its name, or what that resolves to; else
/// that of the default route's interface. `0.0.0.0` or `::` only says which family to prefer. It blocks.
pub fn node_ips(requested: &[IpAddr], node_name: &str) -> Result<Vec<IpAddr>, AddressError> {
    let routes = |path| files::read(path).unwrap_or_default();
    let host = Host {
        addresses: sys::interface_addresses()?,
        routes: default_routes(&routes("/proc/net/route"), &routes("/proc/net/ipv6_route")),
    };
    let resolve = || (node_name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect();
    host.choose(requested, node_name, resolve)
}

struct Host {
    addresses: Vec<(String, IpAddr)>,
    routes: Vec<DefaultRoute>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct DefaultRoute {
    metric: u32,
    interface: String,
    ipv6: bool,
}

impl Host {
    fn choose(
        &self,
        requested: &[IpAddr],
        name: &str,
        resolve: impl FnOnce() -> Vec<IpAddr>,
    ) -> Result<Vec<IpAddr>, AddressError> {
        if requested.iter().any(|ip| !ip.is_unspecified()) {
            return requested.iter().map(|ip| self.check(*ip)).collect();
        }
        if let Ok(ip) = name.parse() {
            return Ok(vec![ip]);
        }
        let prefers_ipv6 = requested.first().is_some_and(IpAddr::is_ipv6);
        let best = |candidates: Vec<IpAddr>| {
            candidates.into_iter().filter(|ip| self.check(*ip).is_ok()).min_by_key(|ip| ip.is_ipv6() != prefers_ipv6)
        };
        let routed = self.routes.iter().flat_map(|route| {
            self.addresses.iter().filter(|(interface, ip)| *interface == route.interface && ip.is_ipv6() == route.ipv6)
        });
        let chosen = best(resolve()).or_else(|| best(routed.map(|(_, ip)| *ip).collect()));
        chosen.map(|ip| vec![ip]).ok_or(AddressError::NoChoice)
    }

    fn check(&self, ip: IpAddr) -> Result<IpAddr, AddressError> {
        let link_local = match ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        if link_local || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified() {
            return Err(AddressError::Unreachable(ip));
        }
        self.addresses.iter().any(|(_, own)| *own == ip).then_some(ip).ok_or(AddressError::Foreign(ip))
    }
}

/// The default routes in the kernel's two tables, the best first.
fn default_routes(ipv4: &str, ipv6: &str) -> Vec<DefaultRoute> {
    let route = |line: &str| {
        let (interface, metric, ipv6) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [interface, _, _, _, _, _, metric, "00000000", _, _, _] => (interface, metric.parse(), false),
            [_, "00", _, _, _, metric, _, _, _, interface] if interface != "lo" => {
                (interface, u32::from_str_radix(metric, 16), true)
            }
            _ => return None,
        };
        Some(DefaultRoute { metric: metric.ok()?, interface: interface.into(), ipv6 })
    };
    let mut routes: Vec<_> = ipv4.lines().chain(ipv6.lines()).filter_map(route).collect();
    routes.sort();
    routes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ips(list: &str) -> Vec<IpAddr> {
        list.split_whitespace().map(|ip| ip.parse().unwrap()).collect()
    }

    #[test]
    fn addresses_are_chosen_as_the_kubelet_does() {
        let ipv4 = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n\
            wlan0 00000000 0101000A 0003 0 0 600 00000000 0 0 0\n\
            docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0\n\
            eth0 00000000 0100000A 0003 0 0 100 00000000 0 0 0\n";
        let ipv6 = "0 00 0 00 1 00000400 1 0 3 eth0\n0 00 0 00 0 ffffffff 1 0 200200 lo\n";
        let interfaces = ["lo", "wlan0", "eth0", "eth0", "eth0"].map(String::from);
        let addresses = interfaces.into_iter().zip(ips("127.0.0.1 10.0.1.5 10.0.0.5 fe80::5 fd00::5")).collect();
        let host = Host { addresses, routes: default_routes(ipv4, ipv6) };
        for (requested, name, resolved, expected) in [
            ("10.0.1.5 fd00::5", "n", "", Ok("10.0.1.5 fd00::5")),
            ("10.9.9.9", "n", "", Err("not found")),
            ("127.0.0.1", "n", "", Err("loopback")),
            ("", "10.7.7.7", "", Ok("10.7.7.7")),
            ("", "n", "127.0.0.1 fd00::5 10.0.1.5", Ok("10.0.1.5")),
            ("", "n", "127.0.0.1 10.9.9.9", Ok("10.0.0.5")),
            ("::", "n", "", Ok("fd00::5")),
        ] {
            match (host.choose(&ips(requested), name, || ips(resolved)), expected) {
                (Ok(chosen), Ok(expected)) => assert_eq!(chosen, ips(expected)),
                (Err(error), Err(expected)) => assert!(error.to_string().contains(expected), "{error}"),
                other => panic!("{requested} {name}: {other:?}"),
            }
        }
        let unrouted = Host { routes: Vec::new(), ..host };
        assert!(matches!(unrouted.choose(&[], "n", Vec::new), Err(AddressError::NoChoice)));
    }

    #[test]
    fn the_loopback_interface_is_listed() {
        assert!(sys::interface_addresses().unwrap().contains(&("lo".into(), [127, 0, 0, 1].into())));
    }
}
