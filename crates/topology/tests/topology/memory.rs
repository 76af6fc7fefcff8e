use super::*;

/// Node 0 has 7 GiB to give, and the others 8.
fn node(nodes: u32) -> Node {
    let memory = Some([(0, [(MEMORY.into(), GI)].into())].into());
    Node::new(machine(1, nodes, 4, 1), &Settings { memory, ..Settings::default() })
}

fn nodes_for(node: &mut Node, request: Request) -> String {
    node.admit(&[request]).map_or_else(|refusal| refusal.reason().into(), |grants| grants[0].memory_nodes().to_string())
}

#[test]
fn sets_of_nodes_in_use_are_the_same_or_apart() {
    let mut node = node(3);
    for (gibibytes, expected) in [(4, "0"), (10, "1-2"), (3, "0"), (2, "1-2"), (5, "UnexpectedAdmissionError")] {
        assert_eq!(nodes_for(&mut node, app(0, gibibytes)), expected, "{gibibytes} GiB");
    }
    node.assignments.release("1");
    node.assignments.release("3");
    assert_eq!(nodes_for(&mut node, app(0, 5)), "1");
}

#[test]
fn huge_pages_come_from_the_same_nodes_as_memory() {
    let mut node = node(4);
    let with_pages =
        |pages: u64| Request { memory: [(MEMORY.into(), GI), (HUGE.into(), pages * GI)].into(), ..app(0, 0) };
    assert_eq!([2, 1, 3].map(|pages| nodes_for(&mut node, with_pages(pages))), ["0", "1", "2-3"]);
}

#[test]
fn an_init_containers_memory_passes_to_its_heirs() {
    let mut node = node(1);
    let grants = node.admit(&[init(0, 6), app(0, 2), app(0, 3)]).unwrap();
    assert_eq!(Vec::from_iter(grants.iter().map(|grant| grant.memory[0].bytes / GI)), [1, 2, 3]);

    // The stock kubelet drops the init container's record, and another pod takes the room.
    node.assignments.edit("0", "0", &mut |grant| grant.memory.clear());
    node.admit(&[app(0, 2)]).unwrap();
    node.policies.grant(&mut node.assignments, &node.pods[0], 0, None).unwrap();
    assert_eq!(node.assignments.get("0", "0").unwrap().memory_nodes(), NumaMask::of(0));
}
