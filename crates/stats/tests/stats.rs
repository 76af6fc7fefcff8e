//! The meter on directories that stand in for both versions of the cgroup file system.

#![cfg(test)]

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use ferrolet_backend::{
    PodExt, Result, Timestamp, VolumeContent,
    api::Pod,
    async_trait,
    stats::{Detail, Summary},
};
use ferrolet_formats::prometheus::Page;
use ferrolet_linux::{Host, HostSettings};
use ferrolet_stats::{DiskUsage, Meter, MeterSettings, Role, Run, RuntimeDisks, RuntimeUsage, Store, Tracked};
use ferrolet_storage::{Directories, Owners};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tempfile::TempDir;

const V1: &[(&str, &str)] = &[
    ("cpuacct/cpuacct.usage", "1500000000\n"),
    ("cpu/cpu.stat", "nr_periods 10\nnr_throttled 4\nthrottled_time 250000000\n"),
    ("cpu/cpu.shares", "1024\n"),
    ("cpu/cpu.cfs_quota_us", "50000\n"),
    ("cpu/cpu.cfs_period_us", "100000\n"),
    ("cpu/cgroup.procs", "7\n8\n"),
    ("memory/memory.usage_in_bytes", "900\n"),
    ("memory/memory.limit_in_bytes", "1000\n"),
    ("memory/memory.memsw.limit_in_bytes", "1100\n"),
    ("memory/memory.failcnt", "3\n"),
    ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n"),
    (
        "memory/memory.stat",
        "rss 1\npgfault 30\npgmajfault 2\nhierarchical_memory_limit 1000\nhierarchical_memsw_limit 1100\n\
         total_cache 400\ntotal_rss 500\ntotal_swap 20\ntotal_inactive_file 300\n",
    ),
    ("pids/pids.current", "5\n"),
    ("blkio/blkio.throttle.io_serviced_recursive", "999:0 Read 1\n999:0 Write 2\n999:0 Total 3\nTotal 3\n"),
    ("blkio/blkio.throttle.io_service_bytes_recursive", "999:0 Read 512\n999:0 Write 8192\nTotal 8704\n"),
];

const PRESSURE: &str = "some avg10=1.50 avg60=0.25 avg300=0.00 total=2000000\nfull avg10=0 avg60=0 avg300=0 total=7\n";
const V2: &[(&str, &str)] = &[
    ("/cgroup.controllers", "cpu memory\n"),
    ("/cpu.stat", "usage_usec 1500000\nnr_periods 10\nnr_throttled 4\nthrottled_usec 250000\n"),
    ("/cpu.weight", "40\n"),
    ("/cpu.max", "50000 100000\n"),
    ("/cgroup.procs", "7\n8\n"),
    ("/memory.current", "900\n"),
    ("/memory.max", "1000\n"),
    ("/memory.swap.current", "20\n"),
    ("/memory.swap.max", "100\n"),
    ("/memory.events", "low 0\nhigh 0\nmax 3\noom 2\noom_kill 1\n"),
    ("/memory.stat", "anon 500\nfile 400\ninactive_file 300\npgfault 30\npgmajfault 2\n"),
    ("/pids.current", "5\n"),
    ("/io.stat", "999:0 rbytes=512 wbytes=8192 rios=1 wios=2 dbytes=0 dios=0\n"),
    ("/cpu.pressure", PRESSURE),
    ("/memory.pressure", PRESSURE),
    ("/io.pressure", PRESSURE),
];

/// Gives every layer a size of 100 bytes, or never answers.
struct Runtime {
    hangs: bool,
}

#[async_trait]
impl RuntimeDisks for Runtime {
    async fn usage(&self, containers: &[String]) -> Result<RuntimeUsage> {
        if self.hangs {
            std::future::pending::<()>().await;
        }
        let usage = DiskUsage { time: Timestamp::now(), bytes: 100, inodes: 1 };
        let layers = containers.iter().map(|id| (id.clone(), usage)).collect();
        Ok(RuntimeUsage { images: Some(Store { directory: "/".into(), usage }), containers: None, layers })
    }
}

struct Node {
    meter: Meter,
    files: &'static [(&'static str, &'static str)],
    directory: TempDir,
}

impl Node {
    fn new(files: &'static [(&str, &str)], runtime: Runtime) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        make_cgroup(path("cgroup"), "", files);
        make_cgroup(path("cgroup"), "daemon", files);
        let host =
            Host::new(HostSettings { root_dir: path("root"), cgroup_mount: path("cgroup"), ..Default::default() });
        let settings = MeterSettings { runtime_cgroup: Some("/daemon".into()), ..Default::default() };
        let meter = Meter::new(settings, &host.unwrap(), path("logs"), Box::new(runtime)).unwrap();
        Self { meter, files, directory }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Starts the container `name`, or with no name the sandbox.
    fn run(&self, pod: &Pod, name: &str, second: i64) -> Tracked {
        let id = format!("{}-{name}-{second}", pod.uid());
        make_cgroup(self.path("cgroup"), &id, self.files);
        let role = match name {
            "" => Role::Sandbox,
            _ => Role::Container { name: name.into(), logs: self.path("logs").join(name) },
        };
        let (started, pid) = (Timestamp::from_second(second).unwrap(), std::process::id().try_into().unwrap());
        let run = Run { cgroup: format!("/{id}"), id, role, image: "image".into(), started, pid: Some(pid) };
        self.meter.track(&pod.to_ref(), run).unwrap()
    }

    async fn summary(&self, pods: &[Arc<Pod>]) -> Summary {
        self.meter.summary(pods, None, Detail::Full).await.unwrap()
    }

    async fn series(&self, pods: &[Arc<Pod>]) -> String {
        let chunks: Vec<_> = self.meter.container_metrics(pods, None).await.unwrap().try_collect().await.unwrap();
        String::from_utf8(chunks.concat()).unwrap()
    }
}

fn make_cgroup(mount: PathBuf, cgroup: &str, files: &[(&str, &str)]) {
    for (file, content) in files {
        let (hierarchy, name) = file.split_once('/').unwrap();
        let directory = mount.join(hierarchy).join(cgroup);
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join(name), content).unwrap();
    }
}

fn pod(uid: &str, volumes: Value) -> Arc<Pod> {
    let metadata = json!({"name": "web", "namespace": "default", "uid": uid});
    serde_json::from_value(json!({"metadata": metadata, "spec": {"containers": [], "volumes": volumes}})).unwrap()
}

#[tokio::test]
async fn both_versions_give_the_same_figures() {
    for (files, unified) in [(V1, false), (V2, true)] {
        let (node, pods) = (Node::new(files, Runtime { hangs: false }), [pod("a", json!([]))]);
        let _run = node.run(&pods[0], "main", 100);

        let summary = node.summary(&pods).await;
        let container = &summary.pods[0].containers[0];
        let (cpu, memory, swap) = (container.cpu.unwrap(), container.memory.unwrap(), container.swap.unwrap());
        assert_eq!(cpu.usage_core_nano_seconds, Some(1_500_000_000));
        assert_eq!(cpu.psi.map(|psi| (psi.some.avg10, psi.full.total)), unified.then_some((1.5, 7)));
        let figures = [memory.usage_bytes, memory.working_set_bytes, memory.available_bytes, memory.rss_bytes];
        assert_eq!(figures, [900, 600, 400, 500].map(Some));
        assert_eq!((memory.page_faults, memory.major_page_faults), (Some(30), Some(2)));
        assert_eq!((swap.swap_usage_bytes, swap.swap_available_bytes), (Some(20), Some(80)));
        assert_eq!(summary.pods[0].processes.unwrap().process_count, Some(2));
        assert!(summary.node.system_containers.iter().any(|it| it.name == "runtime" && it.memory.is_some()));

        let text = node.series(&pods).await;
        let own = r#"{container="main",id="/a-main-100",image="image",name="a-main-100",namespace="default",pod="web""#;
        for (name, rest) in [
            ("cpu_usage_seconds_total", r#",cpu="total"} 1.5 "#),
            ("cpu_cfs_throttled_periods_total", "} 4 "),
            ("cpu_cfs_throttled_seconds_total", "} 0.25 "),
            ("fs_writes_total", r#",device="999:0"} 2 "#),
            ("fs_reads_bytes_total", r#",device="999:0"} 512 "#),
            ("memory_cache", "} 400 "),
            ("memory_failcnt", "} 3 "),
            ("oom_events_total", "} 1 "),
            ("threads", "} 5 "),
            ("spec_cpu_shares", "} 1024\n"),
            ("spec_cpu_quota", "} 50000\n"),
            ("spec_cpu_period", "} 100000\n"),
            ("spec_memory_limit_bytes", "} 1000\n"),
        ] {
            assert!(text.contains(&format!("\ncontainer_{name}{own}{rest}")), "{name} in {text}");
        }
        assert_eq!(text.contains(&format!("container_pressure_io_waiting_seconds_total{own}}} 2 ")), unified);
        assert!(text.contains("\ncontainer_scrape_error 0\n"));
    }
}

#[tokio::test]
async fn no_memory_is_available_without_a_limit() {
    for (files, file, unlimited) in [
        (V1, "cgroup/memory/a-main-1/memory.limit_in_bytes", "9223372036854771712\n"),
        (V2, "cgroup/a-main-1/memory.max", "max\n"),
    ] {
        let (node, pods) = (Node::new(files, Runtime { hangs: false }), [pod("a", json!([]))]);
        let _run = node.run(&pods[0], "main", 1);
        fs::write(node.path(file), unlimited).unwrap();
        assert_eq!(node.summary(&pods).await.pods[0].containers[0].memory.unwrap().available_bytes, None);
    }
}

#[tokio::test]
async fn the_root_of_version_2_needs_no_counter() {
    let node = Node::new(V2, Runtime { hangs: false });
    fs::remove_file(node.path("cgroup/memory.current")).unwrap();
    assert_eq!(node.summary(&[]).await.node.memory.unwrap().working_set_bytes, Some(600));
    fs::remove_file(node.path("cgroup/memory.stat")).unwrap();
    assert!(node.meter.summary(&[], None, Detail::Full).await.is_err());
}

#[tokio::test]
async fn a_pod_has_its_newest_runs_and_its_sandboxs_start() {
    let (node, pods) = (Node::new(V2, Runtime { hangs: false }), [pod("a", json!([])), pod("b", json!([]))]);
    let runs = [("main", 30), ("", 20), ("main", 40), ("side", 10)].map(|(name, at)| node.run(&pods[0], name, at));
    let _namesake = node.run(&pods[1], "main", 50);
    let told = async |pods| {
        let summary = node.summary(pods).await;
        let each = summary.pods.iter().map(|pod| {
            let runs: Vec<_> = pod.containers.iter().map(|it| (&it.name, it.start_time.as_second())).collect();
            let memory = pod.memory.unwrap().working_set_bytes.unwrap();
            format!("{} since {}: {runs:?}, {memory}", pod.pod_ref.uid, pod.start_time.as_second())
        });
        each.collect::<Vec<_>>()
    };
    let [a, b] = [r#"a since 20: [("main", 40), ("side", 10)], 1200"#, r#"b since 50: [("main", 50)], 600"#];
    assert_eq!(told(&pods).await, [a, b]);
    assert_eq!(told(&pods[..1]).await, [a]);

    fs::remove_dir_all(node.path("cgroup/a-side-10")).unwrap();
    assert_eq!(told(&pods[..1]).await, [r#"a since 20: [("main", 40)], 600"#]);
    drop(runs);
    assert_eq!(told(&pods).await, [b]);
}

#[tokio::test]
async fn disks_are_measured_on_request_and_forgotten_with_their_pod() {
    let volumes = json!([{"name": "disk", "emptyDir": {}}, {"name": "secret", "secret": {"secretName": "it"}}]);
    let (node, pods) = (Node::new(V2, Runtime { hangs: false }), [pod("a", volumes)]);
    let storage = node.meter.watch_storage(Arc::new(Directories::new(node.path("root"), Owners::Agent)));
    for (volume, content) in pods[0].volumes().iter().zip([VolumeContent::Declared, VolumeContent::Files(vec![])]) {
        storage.set_up(&pods[0], volume, content).await.unwrap();
    }
    let _run = node.run(&pods[0], "main", 1);
    fs::create_dir_all(node.path("logs/main")).unwrap();
    fs::write(node.path("logs/main/0.log"), "line\n").unwrap();
    let volume_metrics = || {
        let mut page = Page::default();
        node.meter.write_volume_metrics(&mut page);
        page.finish()
    };

    for files in 1..3 {
        fs::write(node.path(&format!("root/pods/a/volumes/kubernetes.io~empty-dir/disk/{files}")), "data").unwrap();
        node.meter.measure_disks(&["a".into()]).await;
        let pod = node.summary(&pods).await.pods.remove(0);
        let (rootfs, logs) = (pod.containers[0].rootfs.unwrap(), pod.containers[0].logs.unwrap());
        assert_eq!((rootfs.used_bytes, logs.inodes_used), (Some(100), Some(1)));
        let [disk, secret] = &pod.volumes[..] else { panic!("{pod:?}") };
        assert_eq!((&*disk.name, disk.fs.inodes_used, &*secret.name), ("disk", Some(1 + files), "secret"));
        let ephemeral = pod.ephemeral_storage.unwrap();
        assert_eq!(ephemeral.used_bytes, [rootfs, logs, disk.fs].iter().map(|part| part.used_bytes).sum());
    }
    assert!(volume_metrics().contains(r#"{plugin_name="kubernetes.io/secret",state="actual_state_of_world"} 1"#));

    storage.tear_down(&"a".into()).await.unwrap();
    assert!(node.summary(&pods).await.pods[0].volumes.is_empty());
    assert!(!volume_metrics().contains("volume_manager_total_volumes"));
}

#[tokio::test(start_paused = true)]
async fn disks_are_measured_unasked_once_a_period() {
    let (node, pods) = (Node::new(V2, Runtime { hangs: false }), [pod("a", json!([]))]);
    tokio::time::sleep(Duration::from_secs(1)).await;
    let _run = node.run(&pods[0], "main", 1);
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert!(node.summary(&pods).await.pods[0].containers[0].rootfs.is_some());
}

#[tokio::test]
async fn a_hung_runtime_delays_no_answer() {
    let (node, pods) = (Node::new(V2, Runtime { hangs: true }), [pod("a", json!([]))]);
    let _run = node.run(&pods[0], "main", 1);
    for _ in 0..2 {
        let container = node.summary(&pods).await.pods.remove(0).containers.remove(0);
        assert!(container.memory.is_some() && container.rootfs.is_none());
    }
}
