use Strictness::*;

use super::*;

const REFUSED: &str = "TopologyAffinityError";

fn node(machine: Machine, alignment: Option<Alignment>, options: CpuOptions) -> Node {
    Node::new(machine, &Settings { alignment, ..cpu_policy("0", options) })
}

/// One device on each of these nodes.
fn devices(wanted: u64, nodes: &[u32]) -> Hint {
    let supply = |node: &u32| Supply { nodes: NumaMask::of(*node), total: 1, free: 1, reused: false };
    Hint { wanted, supplies: nodes.iter().map(supply).collect() }
}

fn affinity(node: &Node, cpus: usize, hints: Vec<Hint>) -> String {
    let pod = PodRequest { uid: "new".into(), containers: vec![app(cpus, 0)] };
    let nodes = node.policies.affinity(&node.assignments, &pod, Some(0), hints);
    nodes.map_or_else(|refusal| refusal.reason().into(), |nodes| nodes.unwrap_or_default().to_string())
}

#[test]
fn policies_differ_in_what_they_refuse() {
    // Two nodes, with three and four CPUs to give.
    let table = [
        (0, vec![], ["", "", ""]),
        (3, vec![], ["0", "0", "0"]),
        (4, vec![], ["1", "1", "1"]),
        (5, vec![], ["0-1", "0-1", REFUSED]),
        (1, vec![devices(1, &[1])], ["1", "1", "1"]),
        (4, vec![devices(1, &[0])], ["0-1", REFUSED, REFUSED]),
        (1, vec![devices(2, &[0, 1])], ["0-1", REFUSED, REFUSED]),
        (0, vec![devices(1, &[0]), devices(1, &[1])], ["0-1", REFUSED, REFUSED]),
        (8, vec![], ["", REFUSED, REFUSED]),
    ];
    for (cpus, hints, expected) in table {
        for (strictness, expected) in [BestEffort, Restricted, SingleNode].into_iter().zip(expected) {
            let node = node(machine(2, 2, 8, 1), aligned(strictness, Scope::Container), CpuOptions::default());
            assert_eq!(affinity(&node, cpus, hints.clone()), expected, "{strictness:?}: {cpus} CPUs and {hints:?}");
        }
    }
}

#[test]
fn the_pod_scope_keeps_containers_together() {
    for (scope, expected) in [(Scope::Container, ["1-2", "4-5"]), (Scope::Pod, ["4-5", "6-7"])] {
        let mut node = node(machine(2, 2, 8, 1), aligned(SingleNode, scope), CpuOptions::default());
        let grants = node.admit(&[app(2, 0), app(2, 0)]).unwrap();
        assert_eq!([&grants[0].cpus, &grants[1].cpus].map(ToString::to_string), expected);
    }
}

#[test]
fn reused_devices_hold_the_next_container_to_their_node() {
    let node = node(machine(2, 2, 8, 1), aligned(Restricted, Scope::Container), CpuOptions::default());
    let mut hint = devices(1, &[0, 1]);
    hint.supplies[1].reused = true;
    assert_eq!(affinity(&node, 1, vec![hint]), "1");
}

#[test]
fn closer_nodes_win_only_when_asked_for() {
    for (prefer_closest, expected) in [(false, "1-2"), (true, "2-3")] {
        let alignment = aligned(Restricted, Scope::Container).map(|it| Alignment { prefer_closest, ..it });
        assert_eq!(affinity(&node(machine(2, 4, 16, 1), alignment, CpuOptions::default()), 8, vec![]), expected);
    }
}

#[test]
fn a_socket_counts_as_aligned_only_when_asked_for() {
    for (by_socket, within_socket) in [(false, REFUSED), (true, "2-3")] {
        let options = CpuOptions { by_socket, ..CpuOptions::default() };
        let node = node(machine(2, 4, 16, 1), aligned(Restricted, Scope::Container), options);
        assert_eq!(affinity(&node, 2, vec![devices(2, &[2, 3])]), within_socket);
        assert_eq!(affinity(&node, 2, vec![devices(2, &[1, 2])]), REFUSED);
    }
}

/// A listing of the sets would never end.
#[test]
fn sixty_four_nodes_are_searched() {
    for prefer_closest in [false, true] {
        let alignment = aligned(Restricted, Scope::Container).map(|it| Alignment { prefer_closest, ..it });
        let node = node(machine(8, 64, 256, 1), alignment, CpuOptions::default());
        assert_eq!(affinity(&node, 128, vec![devices(32, &Vec::from_iter(32..64))]), "32-63");
        let (even, odd): (Vec<u32>, Vec<u32>) = (0..64).partition(|node| node % 2 == 0);
        assert_eq!(affinity(&node, 0, vec![devices(20, &even), devices(20, &odd)]), REFUSED);
        assert_ne!(affinity(&node, 64, vec![]), REFUSED);
    }
}
