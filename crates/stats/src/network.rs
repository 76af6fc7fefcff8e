//! The traffic of a network namespace, as `/proc/<pid>/net/dev` gives it.

/// Those that cAdvisor leaves out: the loopback, and the node's ends of pods' links.
const IGNORED_PREFIXES: [&str; 4] = ["lo", "veth", "docker", "nerdctl"];

#[derive(Debug, PartialEq)]
pub(crate) struct Interface {
    pub name: String,
    pub received: Flow,
    pub sent: Flow,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Flow {
    pub bytes: u64,
    pub packets: u64,
    pub errors: u64,
    pub dropped: u64,
}

pub(crate) fn interfaces(text: &str) -> Vec<Interface> {
    text.lines().filter_map(interface).collect()
}

fn interface(line: &str) -> Option<Interface> {
    let (name, counts) = line.trim_start().split_once(':')?;
    if IGNORED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        return None;
    }
    let mut counts = counts.split_ascii_whitespace();
    let mut flow = |skipped| {
        let mut count = |skipped| counts.nth(skipped)?.parse().ok();
        Some(Flow { bytes: count(skipped)?, packets: count(0)?, errors: count(0)?, dropped: count(0)? })
    };
    Some(Interface { name: name.into(), received: flow(0)?, sent: flow(4)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headings_and_local_links_are_left_out() {
        let text = "Inter-|   Receive |  Transmit
 face |bytes packets errs drop fifo frame compressed multicast|bytes packets errs drop fifo colls carrier compressed
    lo: 9 9 0 0 0 0 0 0 9 9 0 0 0 0 0 0
  eth0:12345678901 2 3 4 5 6 7 8 11 12 13 14 15 16 17 18
veth12: 9 9 0 0 0 0 0 0 9 9 0 0 0 0 0 0
 short: 1 2 3
";
        let received = Flow { bytes: 12_345_678_901, packets: 2, errors: 3, dropped: 4 };
        let sent = Flow { bytes: 11, packets: 12, errors: 13, dropped: 14 };
        assert_eq!(interfaces(text), [Interface { name: "eth0".into(), received, sent }]);
    }
}
