//! The addresses of sandboxes.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

/// Hands out the addresses of one range in turn, so that a freed one is not reused at once.
pub(crate) struct Addresses {
    first: u32,
    count: u32,
    next: u32,
    taken: BTreeSet<IpAddr>,
}

impl Default for Addresses {
    fn default() -> Self {
        let mut addresses = Self { first: 0, count: 0, next: 0, taken: BTreeSet::new() };
        addresses.use_range("10.244.0.0/16");
        addresses
    }
}

impl Addresses {
    /// Nothing happens unless `cidr` is an IPv4 range with room for a pod.
    pub(crate) fn use_range(&mut self, cidr: &str) -> Option<()> {
        let (network, prefix) = cidr.split_once('/')?;
        let (network, prefix): (Ipv4Addr, u32) = (network.parse().ok()?, prefix.parse().ok()?);
        let hosts = u32::MAX.checked_shr(prefix).filter(|hosts| *hosts > 2)?;
        // The network, its gateway and its broadcast address are not for pods.
        (self.first, self.count) = ((network.to_bits() & !hosts) + 2, hosts - 2);
        Some(())
    }

    pub(crate) fn take(&mut self) -> Option<IpAddr> {
        (0..self.count).find_map(|_| {
            let offset = self.next % self.count;
            self.next = offset + 1;
            let address = Ipv4Addr::from_bits(self.first + offset).into();
            self.taken.insert(address).then_some(address)
        })
    }

    pub(crate) fn free(&mut self, address: IpAddr) {
        self.taken.remove(&address);
    }
}
