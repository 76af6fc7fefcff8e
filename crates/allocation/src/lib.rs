//! Which CPUs, memory and devices each container on a node has.
//!
//! [`Allocation`] owns the assignments of CPUs and memory, and aligns them with the devices that [`Devices`] owns. A
//! pod gets all of them in one step that waits for nothing, and keeps them until it is released. The record is kept in
//! the stock kubelet's files, and what runs makes up for what they lack. With no policy in force, nothing is written.

mod checkpoint;
mod claim;
mod metrics;
mod request;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use ferrolet_backend::{
    Notifier, PodExt, PodUid, Result,
    api::{Container, Pod},
};
use ferrolet_devices::{DeviceSettings, Devices, Edits, MemoryBlock, Pinned};
use ferrolet_storage::{FileError, blocking};
use ferrolet_topology::{Assignments, Block, Bytes, CpuSet, Grant, NumaMask, Policies};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The owner of a node's assignments.
pub struct Allocation {
    root: PathBuf,
    policies: Policies,
    devices: Arc<Devices>,
    state: Mutex<State>,
    saving: Arc<tokio::sync::Mutex<()>>,
    cpus_changed: Notify,
    notifier: OnceLock<Notifier>,
}

#[derive(Default)]
struct State {
    assignments: Assignments,
    /// The holders that may be about to go: those that are stopping, and those not heard of since the agent started.
    in_doubt: BTreeSet<PodUid>,
    /// Whether a pod waits for one of them.
    awaited: bool,
    /// Whether the files are behind.
    unsaved: bool,
    tallies: metrics::Tallies,
}

/// Where a container is to run, and what its devices add to it.
#[derive(Default)]
pub struct Equipment {
    /// Its CPUs; none for any.
    pub cpus: CpuSet,
    /// The NUMA nodes of its memory; none for any.
    pub memory_nodes: NumaMask,
    /// What its devices need.
    pub edits: Edits,
}

/// What the runtime says of a running container.
#[derive(Debug, Default)]
pub struct Running {
    /// Its pod.
    pub pod: PodUid,
    /// Its name.
    pub container: String,
    /// The CPUs that it is held to, if any.
    pub cpus: CpuSet,
    /// Its CPU weight, of which one CPU is 1024.
    pub cpu_shares: i64,
    /// The NUMA nodes that its memory is held to, if any.
    pub memory_nodes: NumaMask,
    /// Its limits on memory and huge pages.
    pub memory: Bytes,
}

impl Allocation {
    /// Reads the state files in `root`, and sets aside any that would keep the stock kubelet from starting. It blocks.
    pub fn open(root: &Path, policies: Policies, devices: Arc<Devices>) -> Result<Arc<Self>, FileError> {
        let state = State { assignments: checkpoint::read(root, &policies)?, unsaved: true, ..State::default() };
        let allocation = Self {
            root: root.into(),
            policies,
            devices,
            state: state.into(),
            saving: Arc::default(),
            cpus_changed: Notify::new(),
            notifier: OnceLock::new(),
        };
        let holders = allocation.holders(&allocation.state.lock());
        allocation.state.lock().in_doubt = holders;
        Ok(Arc::new(allocation))
    }

    /// As [`open`](Self::open), for a node that is no kubelet: it has no policy, and knows nothing outside `root`.
    pub fn plain(root: &Path) -> Result<Arc<Self>, FileError> {
        let (root_dir, plugin_dir) = (root.to_owned(), root.join("device-plugins"));
        let devices = Devices::open(DeviceSettings { root_dir, plugin_dir, node_name: String::new() }, None)?;
        Self::open(root, Policies::default(), devices)
    }

    /// The node's devices.
    pub fn devices(&self) -> &Arc<Devices> {
        &self.devices
    }

    /// Gives the line on which waiting pods are woken.
    pub fn connect(&self, notifier: Notifier) {
        self.devices.connect(self.notifier.get_or_init(|| notifier).clone());
    }

    /// Whether the static CPU policy is in force.
    pub fn pins_cpus(&self) -> bool {
        self.policies.cpu.is_some()
    }

    /// Whether the static CPU or memory policy is in force.
    pub fn pins(&self) -> bool {
        self.pins_cpus() || self.policies.memory.is_some()
    }

    /// Records what running containers have and the files lack. It must come before any pod is prepared.
    pub async fn recover(self: &Arc<Self>, running: Vec<Running>) {
        for Running { pod, container, cpus, cpu_shares, memory_nodes: nodes, memory } in running {
            // The runtime does not know a pod's class. A wrong guess is put right when the pod is prepared.
            let looks_exclusive = usize::try_from(cpu_shares) == Ok(cpus.len() * 1024) && !memory.is_empty();
            let found = Grant {
                cpus: if looks_exclusive { cpus } else { CpuSet::default() },
                memory: memory.into_iter().map(|(resource, bytes)| Block { nodes, resource, bytes }).collect(),
            };
            let mut state = self.state.lock();
            self.policies.restore(&mut state.assignments, &pod, &container, &found);
            if state.assignments.get(&pod, &container).is_some() {
                state.in_doubt.insert(pod);
            }
        }
        self.cpus_changed.notify_one();
        self.save().await;
    }

    /// The pods that hold anything.
    pub fn pods(&self) -> BTreeSet<PodUid> {
        self.holders(&self.state.lock()).into_iter().chain(self.devices.claim_users()).collect()
    }

    /// Gives a pod what it does not have yet. Only [`Rejected`](ferrolet_backend::Error::Rejected) is final.
    pub async fn prepare(self: &Arc<Self>, pod: &Pod) -> Result<()> {
        let claimed = self.claim(pod);
        self.save().await;
        claimed?;
        self.devices.prepare(pod).await
    }

    /// What a container is to be made with, after [`Devices::before_start`].
    pub fn equipment(&self, pod: &Pod, container: &Container) -> Equipment {
        let memory_nodes = self.state.lock().assignments.get(pod.uid(), &container.name).map(Grant::memory_nodes);
        Equipment {
            cpus: self.cpus(pod.uid(), &container.name),
            memory_nodes: memory_nodes.unwrap_or_default(),
            edits: self.devices.edits(pod, container),
        }
    }

    /// The CPUs that a container should run on now; none for any.
    pub fn cpus(&self, pod: &str, container: &str) -> CpuSet {
        self.policies.cpus(&self.state.lock().assignments, pod, container).unwrap_or_default()
    }

    /// Resolves, for one listener, when [`cpus`](Self::cpus) may have another answer than at the last time it did.
    pub async fn cpus_changed(&self) {
        self.cpus_changed.notified().await;
    }

    /// Notes that a pod has begun to stop, so that a new pod waits for what it holds instead of being refused.
    pub fn leaving(&self, pod: &PodUid) {
        let mut state = self.state.lock();
        if self.holders(&state).contains(pod) {
            state.in_doubt.insert(pod.clone());
        }
    }

    /// Takes back all that a pod holds.
    pub async fn release(self: &Arc<Self>, pod: &str) -> Result<()> {
        if self.take_back(pod) {
            self.save().await;
        }
        self.devices.release(pod).await;
        self.settle(&mut self.state.lock(), pod);
        // Last, so that a driver which hangs keeps nothing but its claims.
        self.devices.unprepare(pod).await
    }

    /// Says why a running pod cannot be resized so (`canResizePod`).
    pub fn resize_obstacle(&self, granted: &Pod, desired: &Pod) -> Option<String> {
        request::resize_obstacle(&self.policies, granted, desired)
    }

    /// The CPUs and memory that a container has for itself.
    pub fn pinned(&self, pod: &str, container: &str) -> Pinned {
        let Grant { cpus, memory } = self.state.lock().assignments.get(pod, container).cloned().unwrap_or_default();
        let block = |Block { nodes, resource, bytes }| MemoryBlock { resource, bytes, nodes };
        Pinned { cpus, memory: memory.into_iter().map(block).collect() }
    }

    /// The CPUs and memory that containers may have for themselves.
    pub fn pinnable(&self) -> Pinned {
        let table = self.policies.memory.iter().flat_map(|memory| memory.usage(&Assignments::default()));
        let memory = table.filter(|usage| usage.allocatable > 0).map(|usage| MemoryBlock {
            resource: usage.resource,
            bytes: usage.allocatable,
            nodes: NumaMask::of(usage.node),
        });
        Pinned {
            cpus: self.policies.cpu.as_ref().map(|cpu| cpu.allocatable()).unwrap_or_default(),
            memory: memory.collect(),
        }
    }

    /// The pods that hold what another could be refused for. Claims are the scheduler's to share out.
    fn holders(&self, state: &State) -> BTreeSet<PodUid> {
        state.assignments.pods().map(PodUid::from).chain(self.devices.holders()).collect()
    }

    /// Notes that a pod has either gone or come to stay.
    fn settle(&self, state: &mut State, pod: &str) {
        if state.in_doubt.remove(pod) {
            self.wake_waiters(state);
        }
    }

    fn take_back(&self, pod: &str) -> bool {
        let mut state = self.state.lock();
        let held = state.assignments.release(pod);
        if held {
            self.note_change(&mut state);
            self.wake_waiters(&mut state);
        }
        held
    }

    fn note_change(&self, state: &mut State) {
        state.unsaved = true;
        self.cpus_changed.notify_one();
    }

    fn wake_waiters(&self, state: &mut State) {
        if let Some(notifier) = self.notifier.get().filter(|_| std::mem::take(&mut state.awaited)) {
            notifier.all_pods_changed();
        }
    }

    /// One write serves all who waited for the one before. A full disk stops no pod: the next call tries again.
    async fn save(self: &Arc<Self>) {
        if !self.pins() || !self.state.lock().unsaved {
            return;
        }
        let (turn, this) = (self.saving.clone().lock_owned().await, self.clone());
        if !self.state.lock().unsaved {
            return;
        }
        blocking(move || {
            let assignments = this.state.lock().assignments.clone();
            match checkpoint::write(&this.root, &this.policies, &assignments) {
                Ok(()) => {
                    let mut state = this.state.lock();
                    state.unsaved = state.assignments != assignments;
                }
                Err(error) => tracing::warn!(%error, "the record of containers' CPUs and memory is out of date"),
            }
            drop(turn);
        })
        .await;
    }
}
