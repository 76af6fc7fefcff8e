//! The resources that containers were last given, kept in the stock kubelet's files.
//!
//! The runtime cannot tell a request back, and the stock kubelet takes a missing entry for a resize. Pods without CPU
//! or memory values cannot be resized and have no entry, so they cost no write.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use ferrolet_backend::{
    OrEmpty, PodExt, PodUid,
    api::{Container, Pod, ResourceRequirements},
};
use ferrolet_formats::fnv1a32;
use ferrolet_rules::{resize::sizes_differ, resources::Qos};
use ferrolet_storage::{During, Result, blocking, read_or_set_aside, replace_file};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const ACTUATED: &str = "actuated_pods_state";
const ALLOCATED: &str = "allocated_pods_state";

pub struct Actuated {
    root: PathBuf,
    state: Mutex<State>,
    /// The change up to which the files are current.
    saved: AtomicU64,
    saving: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    entries: BTreeMap<PodUid, Entry>,
    #[serde(skip)]
    changes: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    #[serde(rename = "ContainerResources", default)]
    containers: BTreeMap<String, ResourceRequirements>,
    #[serde(skip)]
    last_change: u64,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    data: String,
    checksum: u32,
}

impl Actuated {
    /// Reads the record, and sets aside each state file that would keep the stock kubelet from starting. It blocks.
    pub fn load(root: &Path) -> Result<Arc<Self>> {
        read_or_set_aside(&root.join(ALLOCATED), decode)?;
        let state = read_or_set_aside(&root.join(ACTUATED), decode)?.unwrap_or_default();
        Ok(Arc::new(Self { root: root.into(), state: state.into(), saved: 0.into(), saving: Arc::default() }))
    }

    pub fn get(&self, pod: &str, container: &str) -> Option<ResourceRequirements> {
        self.state.lock().entries.get(pod)?.containers.get(container).cloned()
    }

    pub fn pods(&self) -> Vec<PodUid> {
        self.state.lock().entries.keys().cloned().collect()
    }

    /// Whether a container's CPU or memory is not what it declares.
    pub fn differs(&self, pod: &Pod, container: &Container) -> bool {
        self.get(pod.uid(), &container.name)
            .is_some_and(|given| sizes_differ(Some(&given), container.resources.as_ref()))
    }

    /// Gives an entry to each container that lacks one, and saves in the background, so that no start waits for the
    /// disk. If the record was lost, the status that was last published says what a running container has.
    pub fn adopt(self: &Arc<Self>, pod: &Pod) {
        let statuses = pod
            .status
            .iter()
            .flat_map(|all| [all.container_statuses.or_empty(), all.init_container_statuses.or_empty()]);
        let running =
            statuses.flatten().filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
        for container in pod.declared_containers().filter(|container| self.get(pod.uid(), &container.name).is_none()) {
            let published = running
                .clone()
                .find(|status| status.name == container.name)
                .and_then(|status| status.resources.as_ref());
            self.set(pod, &container.name, published.or(container.resources.as_ref()));
        }
        self.save_soon();
    }

    /// Records that a container has the resources that it declares, and waits for the pod's entry to be on disk.
    pub async fn record(self: &Arc<Self>, pod: &Pod, container: &Container) {
        let change = self.set(pod, &container.name, container.resources.as_ref());
        self.clone().save(change).await;
    }

    pub fn forget(self: &Arc<Self>, pod: &str) {
        let mut state = self.state.lock();
        state.changes += u64::from(state.entries.remove(pod).is_some());
        drop(state);
        self.save_soon();
    }

    /// Gives the pod's latest change.
    fn set(&self, pod: &Pod, container: &str, resources: Option<&ResourceRequirements>) -> u64 {
        if Qos::of(pod) == Qos::BestEffort {
            return 0;
        }
        let (State { entries, changes }, resources) = (&mut *self.state.lock(), resources.cloned().unwrap_or_default());
        let entry = entries.entry(pod.uid().into()).or_default();
        if entry.containers.get(container) != Some(&resources) {
            entry.containers.insert(container.into(), resources);
            *changes += 1;
            entry.last_change = *changes;
        }
        entry.last_change
    }

    fn save_soon(self: &Arc<Self>) {
        let change = self.state.lock().changes;
        if !self.is_saved(change) {
            tokio::spawn(self.clone().save(change));
        }
    }

    fn is_saved(&self, change: u64) -> bool {
        self.saved.load(Ordering::Acquire) >= change
    }

    /// One write serves all who waited for the one before. A full disk stops no pod: the next change tries again.
    async fn save(self: Arc<Self>, change: u64) {
        if self.is_saved(change) {
            return;
        }
        let turn = self.saving.clone().lock_owned().await;
        if self.is_saved(change) {
            return;
        }
        blocking(move || {
            if let Err(error) = self.write() {
                tracing::warn!(%error, "the record of containers' resources is out of date");
            }
            drop(turn);
        })
        .await;
    }

    fn write(&self) -> Result<()> {
        let state = self.state.lock();
        let (content, change) = (encode(&state).during("write", &self.root.join(ACTUATED))?, state.changes);
        drop(state);
        [ACTUATED, ALLOCATED]
            .iter()
            .try_for_each(|name| replace_file(&self.root.join(name), content.as_bytes(), 0o600))?;
        self.saved.store(change, Ordering::Release);
        Ok(())
    }
}

/// The kubelet hashes Go's debugging form of the string.
fn checksum(data: &str) -> u32 {
    fnv1a32(format!("(string){data}").as_bytes())
}

fn encode(state: &State) -> serde_json::Result<String> {
    let data = serde_json::to_string(state)?;
    serde_json::to_string(&Envelope { checksum: checksum(&data), data })
}

fn decode(bytes: &[u8]) -> Option<State> {
    let envelope =
        serde_json::from_slice::<Envelope>(bytes).ok().filter(|file| file.checksum == checksum(&file.data))?;
    serde_json::from_slice(envelope.data.as_bytes()).ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    fn pod(status: serde_json::Value) -> Pod {
        let container = json!({"name": "container1", "resources": {"requests": {"cpu": "1Ki", "memory": "1Ki"}}});
        serde_json::from_value(
            json!({"metadata": {"uid": "pod1"}, "spec": {"containers": [container]}, "status": status}),
        )
        .unwrap()
    }

    #[tokio::test]
    async fn the_files_are_the_kubelets_and_are_read_back() {
        let (root, pod) = (tempfile::tempdir().unwrap(), pod(json!({})));
        Actuated::load(root.path()).unwrap().record(&pod, &pod.containers()[0]).await;
        for name in [ACTUATED, ALLOCATED] {
            assert!(fs::read_to_string(root.path().join(name)).unwrap().ends_with(r#","checksum":1178570812}"#));
        }
        assert_eq!(Actuated::load(root.path()).unwrap().get("pod1", "container1"), pod.containers()[0].resources);
    }

    #[tokio::test]
    async fn damaged_files_are_set_aside_and_the_record_is_rebuilt_from_the_status() {
        let root = tempfile::tempdir().unwrap();
        let files = [(ACTUATED, r#"{"data":"{}","checksum":1}"#), (ALLOCATED, "")];
        files.iter().for_each(|(name, content)| fs::write(root.path().join(name), content).unwrap());
        let actuated = Actuated::load(root.path()).unwrap();
        for (name, _) in files {
            let path = root.path().join(name);
            assert_eq!((path.exists(), path.with_extension("damaged").exists()), (false, true), "{name}");
        }

        let published =
            json!({"name": "container1", "state": {"running": {}}, "resources": {"requests": {"cpu": "1"}}});
        let resizing = pod(json!({"containerStatuses": [published]}));
        actuated.adopt(&resizing);
        assert!(actuated.differs(&resizing, &resizing.containers()[0]));
    }
}
