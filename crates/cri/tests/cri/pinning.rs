//! Containers follow the shared pool.

use std::{path::Path, sync::Arc, time::Duration};

use ferrolet_allocation::Allocation;
use ferrolet_backend::{ContainerRuntime, PodExt, api::Pod};
use ferrolet_cri::api::*;
use ferrolet_topology::{CpuOptions, CpuSet, CpuSettings, Machine, NumaNode, Policies, ReservedCpus, Settings};
use serde_json::json;
use tokio::sync::mpsc;
use tonic::Status;

use crate::{fake::Node, run_of, status};

fn four_cpus(root: &Path) -> Arc<Allocation> {
    let cpus: CpuSet = (0..4).collect();
    let machine = Machine {
        cores: cpus.iter().map(|cpu| CpuSet::from_iter([cpu])).collect(),
        sockets: vec![cpus.clone()],
        caches: vec![cpus.clone()],
        nodes: vec![NumaNode { cpus, ..NumaNode::default() }],
    };
    let cpu = Some(CpuSettings { reserved: ReservedCpus::Count(1), options: CpuOptions::default() });
    let policies = Policies::new(machine, &Settings { cpu, ..Settings::default() }).unwrap();
    Allocation::open(root, policies, Allocation::plain(root).unwrap().devices().clone()).unwrap()
}

#[tokio::test]
async fn a_shared_container_is_moved_off_exclusive_cpus_and_back_though_the_runtime_fails() {
    let node = Node::allocating(Duration::from_secs(60), four_cpus);
    node.listen();
    let ((sender, mut moves), mut refusals) = (mpsc::unbounded_channel(), 0..1);
    node.on(move |request: UpdateContainerResourcesRequest| {
        refusals.next().map_or(Ok(()), |_| Err(Status::internal("busy")))?;
        sender.send(request.linux.unwrap().cpuset_cpus).unwrap();
        Ok(Empty {})
    });
    let mut next_move = async || tokio::time::timeout(Duration::from_secs(60), moves.recv()).await.unwrap().unwrap();
    node.runtime.pods().await.unwrap();
    node.runtime.start(&run_of(json!({}))).await.unwrap();
    let made = node.sent::<CreateContainerRequest>().remove(0).config.unwrap();
    assert_eq!(made.linux.unwrap().resources.unwrap().cpuset_cpus, "0-3");
    *node.container.lock() = Some(status(ContainerState::ContainerRunning));

    let size = json!({"cpu": "2", "memory": "1Mi"});
    let spec = json!({"containers": [{"name": "main", "resources": {"requests": size, "limits": size}}]});
    let pinned: Arc<Pod> = serde_json::from_value(json!({"metadata": {"uid": "u-2"}, "spec": spec})).unwrap();
    node.runtime.prepare(&pinned).await.unwrap();
    assert_eq!(next_move().await, "0,3");
    // The cgroup here is a plain directory, which cannot be removed with its files in it.
    node.runtime.release(&pinned.to_ref()).await.ok();
    assert_eq!(next_move().await, "0-3");
}
