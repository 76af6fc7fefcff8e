//! The crate with plugins on real sockets, for what takes too long on a cluster or cannot be seen there.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod claims;
mod plugins;

use std::{path::PathBuf, sync::Arc, time::Duration};

use ferrolet_api::fake::FakeApi;
use ferrolet_backend::{PodExt, Result, Timestamp, api::Pod};
use ferrolet_devices::{DeviceSettings, Devices, Edits, MemoryBlock, NodeState, Pinned};
use ferrolet_plugins::Registry;
use ferrolet_topology::NumaMask;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{advance, pause, resume, sleep, timeout};

/// A machine, on which agents can be started one after the other.
struct Machine {
    directory: TempDir,
    api: FakeApi,
    cluster: Arc<Cluster>,
}

#[derive(Default)]
struct Cluster {
    pods: Mutex<Vec<Arc<Pod>>>,
    node_created: Mutex<Option<Timestamp>>,
}

impl NodeState for Cluster {
    fn active_pods(&self, chosen: &dyn Fn(&Pod) -> bool) -> Vec<Arc<Pod>> {
        self.pods.lock().iter().filter(|pod| chosen(pod)).cloned().collect()
    }

    fn created(&self) -> Option<Timestamp> {
        *self.node_created.lock()
    }

    fn pinned(&self, _pod: &str, _container: &str) -> Pinned {
        let memory = vec![MemoryBlock { resource: "memory".into(), bytes: 4096, nodes: NumaMask::of(1) }];
        Pinned { cpus: "2-3".parse().unwrap(), memory }
    }

    fn pinnable(&self) -> Pinned {
        Pinned { cpus: "1-3".parse().unwrap(), memory: Vec::new() }
    }
}

impl Machine {
    fn new() -> Self {
        Self { directory: TempDir::new().unwrap(), api: FakeApi::new(), cluster: Arc::default() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// What an agent knows before it serves anything.
    fn open(&self) -> Arc<Devices> {
        let (root_dir, plugin_dir) = (self.path(""), self.path("device-plugins"));
        Devices::open(DeviceSettings { root_dir, node_name: "node".into(), plugin_dir }, Some(self.api.client()))
            .unwrap()
    }

    fn start(&self) -> Arc<Devices> {
        let (devices, mut registry) = (self.open(), Registry::default());
        devices.serve(self.cluster.clone(), &mut registry).unwrap();
        tokio::spawn(registry.watch(self.directory.path()).unwrap());
        devices
    }

    /// Shows the pod as running since before any agent.
    fn run(&self, pod: &Pod) {
        let state = json!({"running": {"startedAt": "2001-01-01T00:00:00Z"}});
        let status = serde_json::from_value(json!({"containerStatuses": [{"name": "main", "state": state}]})).unwrap();
        self.cluster.pods.lock().push(Arc::new(Pod { status, ..pod.clone() }));
    }
}

fn pod(name: &str, resources: Value, claims: Value) -> Pod {
    let spec = json!({"containers": [{"name": "main", "resources": resources}], "resourceClaims": claims});
    serde_json::from_value(json!({"metadata": {"name": name, "namespace": "ns", "uid": name}, "spec": spec})).unwrap()
}

/// All that comes before the pod's container is created.
async fn launch(devices: &Devices, pod: &Pod) -> Result<Edits> {
    devices.reserve(pod, &pod.containers()[0], None)?;
    devices.prepare(pod).await?;
    devices.before_start(pod, &pod.containers()[0]).await?;
    Ok(devices.edits(pod, &pod.containers()[0]))
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, part: &str) {
    let message = outcome.err().unwrap().to_string();
    assert!(message.contains(part), "{part:?} is not in {message:?}");
}

async fn until(holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(60), wait).await.unwrap();
}

/// The clock runs in between, since a paused one would time out calls on real sockets.
async fn skip(seconds: u64) {
    tokio::task::yield_now().await;
    pause();
    advance(Duration::from_secs(seconds)).await;
    resume();
}
