use super::*;

#[test]
fn each_option_shapes_a_series_of_grants() {
    let none = CpuOptions::default();
    let (whole_cores, across_nodes) =
        (CpuOptions { whole_cores: true, ..none }, CpuOptions { across_nodes: true, ..none });
    // Two sockets: CPUs 0-3 and 8-11, then 4-7 and 12-15. Each cache has two cores.
    let table: &[(CpuOptions, &[(usize, &str)])] = &[
        (none, &[(1, "8"), (2, "1,9"), (3, "2-3,10"), (8, "4-7,12-15"), (2, "UnexpectedAdmissionError"), (1, "11")]),
        (none, &[(10, "1,4-7,9,12-15")]),
        (whole_cores, &[(1, "SMTAlignmentError"), (2, "1,9"), (12, "2-7,10-15"), (2, "SMTAlignmentError")]),
        (across_nodes, &[(10, "1-2,4-6,8-10,12-13")]),
        (across_nodes, &[(4, "4-5,12-13")]),
        (CpuOptions { whole_cores: true, ..across_nodes }, &[(10, "1-2,4-6,9-10,12-14")]),
        (CpuOptions { across_cores: true, ..none }, &[(3, "1-3"), (2, "8-9")]),
        (none, &[(4, "1-2,9-10")]),
        (CpuOptions { by_cache: true, ..none }, &[(4, "2-3,10-11"), (3, "1,8-9"), (6, "4-6,12-14")]),
    ];
    for (options, series) in table {
        let mut node = Node::new(machine(2, 2, 8, 2), &cpu_policy("0", *options));
        for (count, expected) in *series {
            assert_eq!(node.cpus(*count), *expected, "{count} of {series:?} with {options:?}");
        }
    }
}

#[test]
fn a_reservation_by_amount_takes_the_lowest_cores() {
    let cpu = Some(CpuSettings { reserved: ReservedCpus::Count(3), options: CpuOptions::default() });
    let policies = Policies::new(machine(2, 2, 8, 2), &Settings { cpu, ..Settings::default() }).unwrap();
    assert_eq!(*policies.cpu.unwrap().reserved(), set("0-1,8"));
}

#[test]
fn the_shared_pool_is_what_nobody_has_and_is_never_everything() {
    for (strict_reservation, pools) in [(false, ["0-3", "0,3", "0"]), (true, ["1-3", "3", "0"])] {
        let options = CpuOptions { strict_reservation, ..CpuOptions::default() };
        let mut node = Node::new(machine(1, 1, 4, 1), &cpu_policy("0", options));
        for (count, pool) in [0, 2, 1].into_iter().zip(pools) {
            node.cpus(count);
            assert_eq!(node.policies.cpus(&node.assignments, "other", "c"), Some(set(pool)));
        }
    }
}

#[test]
fn containers_take_over_from_init_containers_but_not_from_sidecars() {
    let mut node = Node::new(machine(1, 1, 8, 1), &cpu_policy("0", CpuOptions::default()));
    let grants = node.admit(&[init(3, 0), app(1, 0), init(3, 0), app(1, 0), app(1, 0)]).unwrap();
    assert_eq!(Vec::from_iter(grants.iter().map(|grant| grant.cpus.to_string())), ["1-3", "1", "2-4", "2", "3"]);
}

#[test]
fn only_cpus_that_could_have_been_granted_are_restored() {
    let mut node = Node::new(machine(1, 1, 4, 1), &cpu_policy("0", CpuOptions::default()));
    let table = [("a", "1-2", true), ("b", "2-3", false), ("c", "0", false), ("d", "4", false), ("e", "3", true)];
    for (pod, cpus, kept) in table {
        node.policies.restore(&mut node.assignments, pod, "c", &Grant { cpus: set(cpus), memory: vec![] });
        assert_eq!(node.assignments.get(pod, "c").is_some(), kept, "{cpus}");
    }
}

#[test]
fn settings_that_do_not_suit_the_machine_are_refused() {
    let memory = |node, bytes| Settings {
        memory: Some([(node, [(MEMORY.into(), bytes)].into())].into()),
        ..Settings::default()
    };
    let alignment = aligned(Strictness::BestEffort, Scope::Pod).map(|it| Alignment { max_nodes: 8, ..it });
    let table = [
        (machine(1, 1, 4, 1), cpu_policy("3-4", CpuOptions::default()), "not a subset of the online CPUs, 0-3"),
        (machine(2, 1, 4, 1), cpu_policy("0", CpuOptions { by_socket: true, ..CpuOptions::default() }), "more sockets"),
        (machine(1, 1, 4, 1), memory(1, GI), "no NUMA node 1"),
        (machine(1, 1, 4, 1), memory(0, 9 * GI), "less memory than is reserved"),
        (machine(1, 9, 9, 1), Settings { alignment, ..Settings::default() }, "has 9 NUMA nodes"),
    ];
    for (machine, settings, expected) in table {
        let error = Policies::new(machine, &settings).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
