//! The tree, on a directory that stands in for the cgroup file system.

use std::{fs, path::PathBuf};

use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::{
    machine::{HugePages, Size},
    spec::{ResourcePolicy, ResourceSettings},
    testing::{pod, sized},
};

struct Tree {
    root: TempDir,
    cgroups: PodCgroups,
    policy: ResourcePolicy,
}

impl Tree {
    fn new(unified: bool) -> Self {
        let root = tempfile::tempdir().unwrap();
        if unified {
            fs::write(root.path().join("cgroup.controllers"), "cpuset cpu memory hugetlb pids rdma\n").unwrap();
        } else {
            for hierarchy in ["cpu,cpuacct", "memory", "pids", "systemd"] {
                fs::create_dir(root.path().join(hierarchy)).unwrap();
                fs::write(root.path().join(hierarchy).join("cgroup.procs"), "").unwrap();
            }
            std::os::unix::fs::symlink("cpu,cpuacct", root.path().join("cpu")).unwrap();
        }
        let huge_pages = vec![HugePages { page_size: 2 << 20, bytes: 8 << 20 }];
        let size = Size { cpus: 4, memory: 8000, pids: 1000, swap: 0, huge_pages };
        let settings = ResourceSettings { pod_pids_limit: Some(64), ..ResourceSettings::default() };
        let policy = ResourcePolicy { settings, size, unified, limits_swap: false };
        let reserved =
            [("cpu", 1000), ("memory", 500), ("pid", 100)].map(|(name, amount)| (name.into(), amount)).into();
        let mount = CgroupMount::open(root.path()).unwrap();
        let cgroups = PodCgroups::set_up(mount, CgroupDriver::Cgroupfs, "", &policy.node(&reserved)).unwrap();
        Self { root, cgroups, policy }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.root.path().join(file)
    }

    #[track_caller]
    fn holds(&self, files: &[(&str, &str)]) {
        for (file, value) in files {
            assert_eq!(fs::read_to_string(self.path(file)).unwrap(), *value, "{file}");
        }
    }

    fn ensure(&self, pod: &Pod) {
        self.cgroups.ensure(pod, &self.policy.pod(pod), false).unwrap();
    }

    fn set_usage(&self, directory: &str, bytes: &str) {
        fs::write(self.path(directory).join("memory.current"), bytes).unwrap();
        fs::write(self.path(directory).join("memory.stat"), "inactive_file 10\n").unwrap();
    }
}

fn burstable(cpu: &str, memory: &str) -> Pod {
    pod(json!({"containers": [sized(json!({"cpu": "250m"}), json!({"cpu": cpu, "memory": memory}))]}))
}

#[test]
fn version_one_gets_its_files_in_every_hierarchy() {
    let tree = Tree::new(false);
    tree.ensure(&burstable("500m", "1000"));
    tree.holds(&[
        ("cpu/kubepods/cpu.shares", "3072"),
        ("memory/kubepods/memory.limit_in_bytes", "7500"),
        ("pids/kubepods/pids.max", "900"),
        ("cpu/kubepods/besteffort/cpu.shares", "2"),
        ("cpu/kubepods/burstable/cpu.shares", "256"),
        ("cpu/kubepods/burstable/poduid/cpu.shares", "256"),
        ("cpu/kubepods/burstable/poduid/cpu.cfs_quota_us", "50000"),
        ("cpu/kubepods/burstable/poduid/cpu.cfs_period_us", "100000"),
        ("memory/kubepods/burstable/poduid/memory.limit_in_bytes", "1000"),
        ("pids/kubepods/burstable/poduid/pids.max", "64"),
    ]);
    assert!(tree.path("systemd/kubepods/burstable/poduid").is_dir());
}

#[test]
fn version_two_gets_its_controllers_and_files() {
    let tree = Tree::new(true);
    tree.ensure(&burstable("500m", "1000"));
    let controllers = "+cpu +cpuset +memory +hugetlb +pids";
    tree.holds(&[
        ("cgroup.subtree_control", controllers),
        ("kubepods/cgroup.subtree_control", controllers),
        ("kubepods/burstable/cgroup.subtree_control", controllers),
        ("kubepods/cpu.weight", "118"),
        ("kubepods/cpu.max", "max 100000"),
        ("kubepods/hugetlb.2MB.max", "8388608"),
        ("kubepods/besteffort/cpu.weight", "1"),
        ("kubepods/burstable/poduid/cpu.weight", "10"),
        ("kubepods/burstable/poduid/cpu.max", "50000 100000"),
        ("kubepods/burstable/poduid/memory.max", "1000"),
        ("kubepods/burstable/poduid/hugetlb.2MB.max", "0"),
    ]);
}

#[test]
fn a_resize_grows_first_and_shrinks_last_but_never_below_the_usage() {
    let (tree, directory) = (Tree::new(true), "kubepods/burstable/poduid");
    let limits = |cpu, memory| {
        tree.holds(&[(&format!("{directory}/cpu.max"), cpu), (&format!("{directory}/memory.max"), memory)])
    };
    tree.ensure(&burstable("500m", "1000"));
    fs::create_dir(tree.path(directory).join("container")).unwrap();

    let resized = burstable("1", "400");
    let wanted = tree.policy.pod(&resized);
    tree.cgroups.ensure(&resized, &wanted, true).unwrap();
    limits("50000 100000", "1000");
    tree.cgroups.grow(&resized, &wanted).unwrap();
    limits("100000 100000", "1000");

    tree.set_usage(directory, "410");
    assert!(tree.cgroups.fit(&resized, &wanted).unwrap_err().to_string().contains("below current usage (400)"));
    limits("100000 100000", "1000");
    tree.set_usage(directory, "409");
    tree.cgroups.fit(&resized, &wanted).unwrap();
    limits("100000 100000", "400");
}

#[test]
fn pods_are_listed_and_removed_by_uid_and_the_shares_follow() {
    let tree = Tree::new(false);
    let mut second = burstable("1", "1000");
    second.metadata.uid = Some("second".into());
    for pod in [&burstable("1", "1000"), &second, &second] {
        tree.ensure(pod);
    }
    tree.holds(&[("cpu/kubepods/burstable/cpu.shares", "512")]);
    fs::create_dir(tree.path("systemd/kubepods/podhalf-made")).unwrap();
    assert_eq!(tree.cgroups.pods().unwrap(), ["half-made", "second", "uid"].map(PodUid::from).into());

    // Unlike the kernel's files, these keep a directory from being removed.
    for hierarchy in ["cpu", "memory", "pids"] {
        let files = fs::read_dir(tree.path(hierarchy).join("kubepods/burstable/podsecond")).unwrap();
        files.for_each(|file| fs::remove_file(file.unwrap().path()).unwrap());
    }
    for uid in ["second", "half-made", "unknown"] {
        tree.cgroups.remove(uid).unwrap();
    }
    assert_eq!(tree.cgroups.pods().unwrap(), ["uid".into()].into());
    tree.holds(&[("cpu/kubepods/burstable/cpu.shares", "256")]);
}

#[test]
fn the_working_set_leaves_out_the_inactive_cache() {
    let one = Tree::new(false);
    fs::write(one.path("memory/memory.usage_in_bytes"), "900\n").unwrap();
    fs::write(one.path("memory/memory.stat"), "inactive_file 1\ntotal_inactive_file 200\n").unwrap();
    assert_eq!(one.cgroups.mount.working_set("/").unwrap(), 700);

    let two = Tree::new(true);
    fs::write(two.path("memory.stat"), "anon 500\nfile 400\nfile_mapped 7\ninactive_file 300\n").unwrap();
    assert_eq!(two.cgroups.mount.working_set("/").unwrap(), 600);
}

#[test]
fn a_missing_controller_is_named() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("cgroup.controllers"), "cpu pids\n").unwrap();
    assert!(CgroupMount::open(root.path()).unwrap_err().to_string().ends_with("has no memory controller"));
}
