use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};

use super::*;

fn machines() -> impl Strategy<Value = Machine> {
    let shapes = select(&[(1, 1), (2, 1), (1, 2), (2, 2), (2, 4), (4, 4), (2, 8)][..]);
    (shapes, 1..=4_u32, select(&[1, 2, 4][..]))
        .prop_map(|((sockets, nodes), each, threads)| machine(sockets, nodes, each * u32::max(sockets, nodes), threads))
}

fn settings() -> impl Strategy<Value = Settings> {
    let options =
        any::<[bool; 6]>().prop_map(|[whole_cores, across_nodes, by_socket, cores, strict_reservation, cache]| {
            let (across_cores, by_cache) = (cores && !whole_cores && !across_nodes, cache && !cores && !across_nodes);
            CpuOptions { whole_cores, across_nodes, by_socket, across_cores, strict_reservation, by_cache }
        });
    let strictness = select(&[Strictness::BestEffort, Strictness::Restricted, Strictness::SingleNode][..]);
    let alignment = proptest::option::of((strictness, select(&[Scope::Container, Scope::Pod][..]), any::<bool>()));
    (options, alignment).prop_map(|(options, alignment)| Settings {
        memory: Some([(0, [(MEMORY.into(), GI)].into())].into()),
        alignment: alignment.map(|(strictness, scope, prefer_closest)| Alignment {
            strictness,
            scope,
            prefer_closest,
            max_nodes: 8,
        }),
        ..cpu_policy("0", options)
    })
}

fn pods() -> impl Strategy<Value = Vec<Request>> {
    let container = (select(&[0, 1, 2, 3, 4, 4, 8][..]), select(&[1, 1, 2, 3, 9][..]), any::<bool>());
    vec(container.prop_map(|(cpus, memory, lasting)| Request { lasting, ..app(cpus, memory) }), 1..4)
}

fn check_pod(node: &Node, pod: &[Request], grants: &[Grant], settings: &Settings) {
    let machine = &node.policies.machine;
    let (mut busy, mut peak) = (CpuSet::default(), 0);
    for (request, grant) in pod.iter().zip(grants) {
        assert_eq!((grant.cpus.len(), grant.cpus.overlap(&busy)), (request.cpus, 0));
        peak = peak.max(busy.len() + request.cpus);
        if request.lasting {
            busy = &busy | &grant.cpus;
            assert_eq!(grant.memory[0].bytes, request.memory[MEMORY]);
        }
        if settings.cpu.as_ref().unwrap().options.whole_cores {
            assert!(machine.cores.iter().all(|core| core.overlap(&grant.cpus) % core.len() == 0));
        }
        if settings.alignment.is_some_and(|alignment| alignment.strictness == Strictness::SingleNode) {
            assert_eq!((machine.nodes_of(&grant.cpus) | grant.memory_nodes()).len(), 1);
        }
    }
    assert_eq!(grants.iter().map(|grant| &grant.cpus).collect::<CpuSet>().len(), peak);
}

fn check_node(node: &Node) {
    let (cpu, memory) = (node.policies.cpu.as_ref().unwrap(), node.policies.memory.as_ref().unwrap());
    let mut taken = &cpu.shared_pool(&node.assignments) | cpu.reserved();
    for pod in node.assignments.pods() {
        let cpus: CpuSet = node.assignments.of_pod(pod).map(|(_, grant)| &grant.cpus).collect();
        assert_eq!(cpus.overlap(&taken), 0);
        taken = &taken | &cpus;
    }
    assert_eq!(taken, node.policies.machine.cpus());

    let blocks = Vec::from_iter(node.assignments.grants().flat_map(|grant| &grant.memory));
    let table = memory.usage(&Assignments::default());
    for nodes in blocks.iter().map(|block| block.nodes) {
        let rivals = blocks.iter().filter(|block| block.nodes.intersects(nodes));
        let room = table.iter().filter(|usage| usage.resource == MEMORY && nodes.contains(usage.node));
        assert!(rivals.clone().all(|block| block.nodes == nodes));
        assert!(rivals.map(|block| block.bytes).sum::<u64>() <= room.map(|usage| usage.allocatable).sum());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn nothing_is_granted_twice_and_everything_is_given_back(
        machine in machines(),
        mut settings in settings(),
        steps in vec((pods(), proptest::option::of(any::<Index>())), 1..12),
    ) {
        let single = settings.alignment.is_some_and(|alignment| alignment.strictness == Strictness::SingleNode);
        settings.cpu.as_mut().unwrap().options.by_socket &= !single && machine.sockets.len() <= machine.nodes.len();
        let mut node = Node::new(machine, &settings);
        let first = node.admit(&steps[0].0);
        for (pod, leaving) in &steps {
            if let Ok(grants) = node.admit(pod) {
                check_pod(&node, pod, &grants, &settings);
            }
            check_node(&node);
            if let Some(leaving) = leaving {
                node.assignments.release(&leaving.get(&node.pods).uid);
            }
        }
        for pod in &node.pods {
            node.assignments.release(&pod.uid);
        }
        prop_assert_eq!(&node.assignments, &Assignments::default());
        prop_assert_eq!(node.admit(&steps[0].0), first);
    }

    #[test]
    fn the_search_agrees_with_a_trial_of_every_set(
        resources in vec((1..6_u64, vec((1..64_u32, 0..3_u64), 1..8)), 1..4),
        prefer_closest in any::<bool>(),
    ) {
        let mask = |bits: u32| NumaMask::from_iter((0..6).filter(|node| bits >> node & 1 == 1));
        let hint = |(wanted, supplies): &(u64, Vec<(u32, u64)>)| {
            // Mostly on one node, sometimes on two.
            let nodes = |bits: u32| NumaMask::of(bits % 6) | NumaMask::of(bits / 2);
            let supply = |&(bits, free): &(u32, u64)| Supply { nodes: nodes(bits) & mask(63), total: 2, free, reused: false };
            Hint { wanted: *wanted, supplies: supplies.iter().map(supply).collect() }
        };
        let (machine, hints) = (machine(3, 6, 6, 1), Vec::from_iter(resources.iter().map(hint)));
        let has = |hint: &Hint, nodes: NumaMask, amount: fn(&Supply) -> u64| {
            hint.supplies.iter().filter(|supply| supply.nodes.intersects(nodes)).map(amount).sum::<u64>() >= hint.wanted
        };
        let sets = (1..64).map(mask);
        let fewest = |hint| sets.clone().filter(|nodes| has(hint, *nodes, |it| it.total)).map(NumaMask::len).min();
        let spread = |nodes: NumaMask| -> u32 {
            let row = |from: u32| nodes.iter().map(|to| machine.nodes[from as usize].distances[to as usize]).sum::<u32>();
            nodes.iter().map(row).sum()
        };
        let best = sets.clone()
            .filter(|nodes| hints.iter().all(|hint| has(hint, *nodes, |it| it.free)))
            .min_by_key(|nodes| (nodes.len(), prefer_closest.then(|| spread(*nodes)), *nodes));
        let preferred = best.filter(|nodes| hints.iter().all(|hint| fewest(hint) == Some(nodes.len())));

        let expected = [(Strictness::BestEffort, Ok(best)), (Strictness::Restricted, preferred.map(Some).ok_or(Refusal::Affinity))];
        for (strictness, expected) in expected {
            let alignment = aligned(strictness, Scope::Pod).map(|it| Alignment { prefer_closest, ..it });
            let policies = Policies::new(machine.clone(), &Settings { alignment, ..Settings::default() }).unwrap();
            let found = policies.affinity(&Assignments::default(), &PodRequest::default(), None, hints.clone());
            prop_assert_eq!(found, expected);
        }
    }
}
