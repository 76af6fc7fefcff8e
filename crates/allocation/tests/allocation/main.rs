//! A node's assignments on a made-up machine, with real state files.
#![expect(clippy::unwrap_used, reason = "these are tests")]

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use ferrolet_allocation::{Allocation, Running};
use ferrolet_backend::{Error, Listener, Notifier, PodExt, api::Pod};
use ferrolet_devices::{DeviceSettings, Devices};
use ferrolet_formats::prometheus::Page;
use ferrolet_topology::*;
use serde_json::{Value, json};
use tempfile::TempDir;

const FILES: [&str; 2] = ["cpu_manager_state", "memory_manager_state"];

/// Two nodes, with CPUs 0-3 and 4-7 and 4 KiB each. CPU 0 and 1 KiB of node 0 are reserved.
fn policies() -> Policies {
    let halves: Vec<CpuSet> = vec![(0..4).collect(), (4..8).collect()];
    let node = |(id, cpus)| NumaNode { id, cpus, memory: [(MEMORY.into(), 4096)].into(), distances: vec![] };
    let machine = Machine {
        nodes: (0..).zip(halves.clone()).map(node).collect(),
        sockets: halves.clone(),
        caches: halves,
        cores: (0..8).map(|cpu| CpuSet::from_iter([cpu])).collect(),
    };
    let settings = Settings {
        cpu: Some(CpuSettings { reserved: ReservedCpus::Count(1), options: CpuOptions::default() }),
        memory: Some([(0, [(MEMORY.into(), 1024)].into())].into()),
        alignment: Some(Alignment {
            strictness: Strictness::SingleNode,
            scope: Scope::Container,
            prefer_closest: false,
            max_nodes: 8,
        }),
    };
    Policies::new(machine, &settings).unwrap()
}

fn open(root: &TempDir, policies: Policies) -> Arc<Allocation> {
    let root_dir = root.path().to_owned();
    let settings = DeviceSettings { plugin_dir: root_dir.join("device-plugins"), root_dir, node_name: "node".into() };
    Allocation::open(root.path(), policies, Devices::open(settings, None).unwrap()).unwrap()
}

/// A guaranteed pod, whose containers `c0` onwards each have so many CPUs and 1 KiB.
fn pod(uid: &str, cpus: &[&str]) -> Pod {
    let container = |(index, cpu)| {
        let size = json!({"cpu": cpu, "memory": "1Ki"});
        json!({"name": format!("c{index}"), "resources": {"requests": size, "limits": size}})
    };
    let containers: Value = cpus.iter().enumerate().map(container).collect();
    serde_json::from_value(json!({"metadata": {"uid": uid}, "spec": {"containers": containers}})).unwrap()
}

/// The CPUs and memory nodes of a pod's first container.
async fn place(allocation: &Arc<Allocation>, pod: &Pod) -> Result<[String; 2], Error> {
    allocation.prepare(pod).await?;
    let equipment = allocation.equipment(pod, &pod.containers()[0]);
    Ok([equipment.cpus.to_string(), equipment.memory_nodes.to_string()])
}

fn file(root: &TempDir, name: &str) -> Value {
    serde_json::from_slice(&fs::read(root.path().join(name)).unwrap()).unwrap()
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Listener for Wakes {
    fn pod_changed(&self, _: &str) {}
    fn all_pods_changed(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
    fn node_changed(&self) {}
    fn warn(&self, _: &str, _: &str, _: String) {}
}

#[tokio::test]
async fn assignments_are_written_as_the_kubelets_and_survive_a_restart() {
    let root = TempDir::new().unwrap();
    let (before, wide) = (open(&root, policies()), pod("wide", &["4"]));
    assert_eq!(place(&before, &wide).await.unwrap(), ["4-7", "1"]);
    assert_eq!(place(&before, &pod("shared", &["1500m"])).await.unwrap(), ["0-3", "0"]);
    let [cpu, memory] = FILES.map(|name| file(&root, name));
    assert_eq!((&cpu["defaultCpuSet"], &cpu["entries"]), (&json!("0-3"), &json!({"wide": {"c0": "4-7"}})));
    assert_eq!(memory["entries"]["wide"]["c0"], json!([{"numaAffinity": [1], "type": "memory", "size": 1024}]));
    let table = json!({"total": 4096, "systemReserved": 1024, "allocatable": 3072, "reserved": 1024, "free": 2048});
    assert_eq!(
        memory["machineState"]["0"],
        json!({"numberOfAssignments": 1, "memoryMap": {"memory": table}, "cells": [0]})
    );

    let after = open(&root, policies());
    assert_eq!(after.pods(), ["shared".into(), "wide".into()].into());
    assert_eq!(place(&after, &wide).await.unwrap(), ["4-7", "1"]);
    after.release("wide").await.unwrap();
    assert_eq!((after.cpus("shared", "c0").to_string(), file(&root, FILES[0]).get("entries")), ("0-7".into(), None));
}

#[tokio::test]
async fn a_refused_pod_holds_nothing() {
    let root = TempDir::new().unwrap();
    let allocation = open(&root, policies());
    let refusal = place(&allocation, &pod("greedy", &["4", "4"])).await.unwrap_err();
    assert!(matches!(refusal, Error::Rejected { reason, .. } if reason == "TopologyAffinityError"));
    assert!(allocation.pods().is_empty());

    let mut page = Page::default();
    allocation.write_metrics(&mut page);
    let page = page.finish();
    for line in ["topology_manager_admission_errors_total 1\n", "cpu_manager_shared_pool_size_millicores 7000\n"] {
        assert!(page.contains(line), "{page}");
    }
}

#[tokio::test]
async fn a_pod_waits_for_a_holder_that_is_stopping_or_not_yet_heard_of() {
    let (root, wakes) = (TempDir::new().unwrap(), Arc::new(Wakes::default()));
    let (old, new) = (pod("old", &["4"]), pod("new", &["4"]));
    place(&open(&root, policies()), &old).await.unwrap();
    let allocation = open(&root, policies());
    allocation.connect(Notifier::new(wakes.clone()));

    assert!(matches!(place(&allocation, &new).await, Err(Error::Failed { .. })));
    place(&allocation, &old).await.unwrap();
    assert_eq!(wakes.0.swap(0, Ordering::Relaxed), 1);
    assert!(matches!(place(&allocation, &new).await, Err(Error::Rejected { .. })));

    allocation.leaving(&old.uid().into());
    assert!(matches!(place(&allocation, &new).await, Err(Error::Failed { .. })));
    allocation.release("old").await.unwrap();
    assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
    assert_eq!(place(&allocation, &new).await.unwrap(), ["4-7", "1"]);
}

#[tokio::test]
async fn no_pod_waits_for_one_that_only_its_dra_driver_holds_up() {
    let root = TempDir::new().unwrap();
    let claims = r#"{"kind":"DRACheckpoint","apiVersion":"checkpoint.dra.kubelet.k8s.io/v1","ClaimInfoStateList":[{"ClaimUID":"u","ClaimName":"c","Namespace":"n","PodUIDs":{"user":{}},"DriverState":{"away.io":{}}}]}"#;
    let record = json!({"Data": claims, "Checksum": 3643394402_u32});
    fs::write(root.path().join("dra_manager_state"), record.to_string()).unwrap();
    let allocation = open(&root, policies());
    place(&allocation, &pod("user", &["1"])).await.unwrap();

    allocation.leaving(&"user".into());
    allocation.release("user").await.unwrap_err();
    allocation.leaving(&"user".into());
    assert_eq!(allocation.pods(), ["user".into()].into());
    assert!(matches!(place(&allocation, &pod("greedy", &["5"])).await, Err(Error::Rejected { .. })));
}

#[tokio::test]
async fn damaged_files_are_set_aside_and_rebuilt_from_what_runs() {
    let root = TempDir::new().unwrap();
    place(&open(&root, policies()), &pod("gone", &["1"])).await.unwrap();
    for name in FILES {
        fs::write(root.path().join(name), file(&root, name).to_string().replace("gone", "else")).unwrap();
    }
    let allocation = open(&root, policies());
    assert!(FILES.iter().all(|name| root.path().join(name).with_extension("damaged").exists()));

    let running = |pod: &str, cpus: &str, cpu_shares| Running {
        pod: pod.into(),
        container: "c0".into(),
        cpus: cpus.parse().unwrap(),
        cpu_shares,
        memory_nodes: NumaMask::of(1),
        memory: [(MEMORY.into(), 1024)].into(),
    };
    allocation
        .recover(vec![running("own", "6-7", 2048), running("shared", "0-5", 6144), running("odd", "5", 1024)])
        .await;
    assert_eq!(file(&root, FILES[0])["entries"], json!({"own": {"c0": "6-7"}, "odd": {"c0": "5"}}));
    assert_eq!(place(&allocation, &pod("own", &["2"])).await.unwrap(), ["6-7", "1"]);
    assert_eq!(place(&allocation, &pod("odd", &["1001m"])).await.unwrap(), ["0-5", "1"]);
}

#[tokio::test]
async fn without_a_policy_only_files_that_would_stop_the_kubelet_are_touched() {
    let root = TempDir::new().unwrap();
    let defaults = [
        json!({"policyName": "none", "defaultCpuSet": "", "checksum": 1353318690}),
        json!({"policyName": "None", "machineState": {}, "checksum": 4236770233_u32}),
    ];
    for (name, content) in FILES.iter().zip(&defaults) {
        fs::write(root.path().join(name), content.to_string()).unwrap();
    }
    assert_eq!(place(&open(&root, Policies::default()), &pod("a", &["1"])).await.unwrap(), ["", ""]);
    assert_eq!(FILES.map(|name| file(&root, name)), defaults);

    place(&open(&root, policies()), &pod("a", &["1"])).await.unwrap();
    assert!(open(&root, Policies::default()).pods().is_empty());
    assert!(FILES.iter().all(|name| !root.path().join(name).exists()));
}

#[tokio::test]
async fn a_disk_that_cannot_be_written_stops_no_pod() {
    let root = TempDir::new().unwrap();
    let (allocation, obstacle) = (open(&root, policies()), root.path().join(FILES[0]));
    fs::create_dir(&obstacle).unwrap();
    assert_eq!(place(&allocation, &pod("a", &["1"])).await.unwrap(), ["1", "0"]);
    fs::remove_dir(obstacle).unwrap();
    place(&allocation, &pod("a", &["1"])).await.unwrap();
    assert_eq!(file(&root, FILES[0])["defaultCpuSet"], "0,2-7");
}

#[test]
fn a_guaranteed_pod_keeps_its_size_only_under_a_static_policy() {
    let (root, small, large) = (TempDir::new().unwrap(), pod("a", &["1"]), pod("a", &["2"]));
    assert!(open(&root, policies()).resize_obstacle(&small, &large).unwrap().ends_with(r#"policy "static""#));
    assert_eq!(open(&root, policies()).resize_obstacle(&small, &small), None);
    assert_eq!(open(&root, Policies::default()).resize_obstacle(&small, &large), None);
}
