use std::fs;

use ferrolet_topology::checksum::GoValue;

use super::*;

#[test]
fn lists_are_read_and_printed_as_the_kernel_does() {
    for (text, printed) in [("", ""), ("3", "3"), ("0-3,8,64-65", "0-3,8,64-65"), ("2,1,1-1,63,64", "1-2,63-64")] {
        assert_eq!(set(text).to_string(), printed);
    }
    for text in [",", "1,", "3-1", "-1", "1-2-3", "a", "1 ", "0-4000000000"] {
        assert!(text.parse::<CpuSet>().is_err(), "{text}");
    }
}

#[test]
fn go_values_are_dumped_as_for_a_checksum() {
    let map = GoValue::map([("k", GoValue::structure(&[("N", "[]int", GoValue::slice([1, 2]))]).pointer())]);
    let value = GoValue::structure(&[("A", "T", map), ("B", "[]uint8", GoValue::nil())]);
    assert_eq!(value.to_string(), "{A:(T)map[k:<*>{N:([]int)[1 2]}] B:([]uint8)<nil>}");
}

#[test]
fn a_machine_is_read_back_from_its_files() {
    let (machine, root) = (machine(2, 4, 16, 2), tempfile::tempdir().unwrap());
    let write = |path: String, text: String| {
        fs::create_dir_all(root.path().join(&path).parent().unwrap()).unwrap();
        fs::write(root.path().join(path), text + "\n").unwrap();
    };
    write("cpu/online".into(), "0-31".into());
    for cpu in 0..32 {
        let place = |groups: &[CpuSet]| groups.iter().position(|group| group.contains(cpu)).unwrap();
        let group = |groups: &[CpuSet]| groups[place(groups)].to_string();
        write(format!("cpu/cpu{cpu}/topology/physical_package_id"), place(&machine.sockets).to_string());
        write(format!("cpu/cpu{cpu}/topology/thread_siblings_list"), group(&machine.cores));
        write(format!("cpu/cpu{cpu}/cache/index3/shared_cpu_list"), group(&machine.caches));
    }
    let without_numa = Machine::read(root.path()).unwrap();
    assert_eq!((without_numa.mask(), without_numa.cpus()), (NumaMask::of(0), machine.cpus()));

    write("node/online".into(), "0-3".into());
    for NumaNode { id, cpus, distances, .. } in &machine.nodes {
        write(format!("node/node{id}/cpulist"), cpus.to_string());
        write(format!("node/node{id}/distance"), distances.iter().map(|far| format!("{far} ")).collect());
        write(format!("node/node{id}/meminfo"), format!("Node {id} MemTotal:  10485760 kB\nNode {id} MemFree: 1 kB"));
        write(format!("node/node{id}/hugepages/hugepages-1048576kB/nr_hugepages"), "2".into());
    }
    assert_eq!(Machine::read(root.path()).unwrap(), machine);

    write("node/node2/cpulist".into(), "many".into());
    assert!(Machine::read(root.path()).unwrap_err().to_string().contains("node2/cpulist"));
}
