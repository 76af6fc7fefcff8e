//! Holding containers to the CPUs that they are allotted, as the shared pool shrinks and grows.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use ferrolet_allocation::{Allocation, Running};
use ferrolet_backend::PodUid;
use ferrolet_rules::{resources::MEMORY, time::Backoff};
use ferrolet_topology::CpuSet;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell};
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use crate::{
    CallError, Client,
    api::{ContainerState, LinuxContainerResources, ListContainersRequest, UpdateContainerResourcesRequest},
    health::PATIENCE,
    labels, status,
};

/// So many containers are moved at a time. Each move runs a program.
const MOVES: usize = 4;

pub struct Pinning {
    mover: Arc<Mover>,
    /// Set once what runs has been recorded. Only the static CPU policy has a task.
    task: OnceCell<Option<AbortOnDropHandle<()>>>,
}

struct Mover {
    client: Arc<Client>,
    allocation: Arc<Allocation>,
    /// The CPUs that each container, by its id, is known to run on.
    applied: Mutex<HashMap<String, CpuSet>>,
    /// A container has started on CPUs that may be out of date.
    latecomer: Notify,
}

struct Run {
    id: String,
    pod: PodUid,
    name: String,
}

impl Pinning {
    pub fn new(client: Arc<Client>, allocation: Arc<Allocation>) -> Self {
        let mover = Mover { client, allocation, applied: Mutex::default(), latecomer: Notify::new() };
        Self { mover: mover.into(), task: OnceCell::new() }
    }

    /// The first time, tells the allocation what runs, and begins to keep it in place.
    pub async fn begin(&self) -> Result<(), CallError> {
        let allocation = &self.mover.allocation;
        let begin = async || {
            allocation.recover(self.mover.survey().await?).await;
            Ok(allocation.pins_cpus().then(|| AbortOnDropHandle::new(tokio::spawn(self.mover.clone().run()))))
        };
        if allocation.pins() { self.task.get_or_try_init(begin).await.map(drop) } else { Ok(()) }
    }

    /// Notes that a container has started, with the CPUs that it was made with if they are known.
    pub fn started(&self, id: &str, pod: &str, container: &str, cpus: Option<CpuSet>) {
        let Mover { allocation, applied, latecomer, .. } = &*self.mover;
        if !allocation.pins_cpus() {
            return;
        }
        match cpus.filter(|cpus| *cpus == allocation.cpus(pod, container)) {
            Some(cpus) => drop(applied.lock().entry(id.into()).or_insert(cpus)),
            None => latecomer.notify_one(),
        }
    }

    pub fn forget(&self, id: &str) {
        self.mover.applied.lock().remove(id);
    }
}

impl Mover {
    async fn run(self: Arc<Self>) {
        let mut failures = 0;
        loop {
            tokio::select! {
                () = self.allocation.cpus_changed() => {}
                () = self.latecomer.notified() => {}
                () = tokio::time::sleep(Backoff::STEP.after(failures)), if failures > 0 => {}
            }
            failures = if self.move_all(failures == 1).await { 0 } else { failures.saturating_add(1) };
        }
    }

    /// Says whether all are in place. A first failure is usually a container that has just ended, so only the second
    /// is worth `reporting`.
    async fn move_all(&self, reporting: bool) -> bool {
        // The Node shows an outage.
        let Ok(runs) = self.runs().await else { return false };
        let all_moved = AtomicBool::new(true);
        let move_one = async |run: Run| {
            if let Err(error) = self.place(&run).await {
                all_moved.store(false, Ordering::Relaxed);
                if reporting {
                    tracing::warn!(%error, pod = %run.pod, container = run.name, "cannot move a container to its CPUs");
                }
            }
        };
        stream::iter(runs).for_each_concurrent(MOVES, move_one).await;
        all_moved.into_inner()
    }

    async fn place(&self, run: &Run) -> Result<(), CallError> {
        let cpus = self.allocation.cpus(&run.pod, &run.name);
        if self.applied.lock().get(&run.id) == Some(&cpus) {
            return Ok(());
        }
        // Until the runtime answers, the container may be on either set.
        self.applied.lock().insert(run.id.clone(), CpuSet::default());
        let linux = Some(LinuxContainerResources { cpuset_cpus: cpus.to_string(), ..Default::default() });
        self.client
            .call_within(UpdateContainerResourcesRequest { container_id: run.id.clone(), linux }, PATIENCE)
            .await?;
        if let Some(applied) = self.applied.lock().get_mut(&run.id) {
            *applied = cpus;
        }
        Ok(())
    }

    /// One that is still starting is left out: the runtime would record its move without making it.
    async fn runs(&self) -> Result<Vec<Run>, CallError> {
        let listed = self.client.call(ListContainersRequest { filter: None }).await?.containers;
        let running = listed.into_iter().filter(|container| container.state() == ContainerState::ContainerRunning);
        let runs = running.filter_map(|container| {
            Some(Run { pod: labels::owner(&container.labels)?.uid, name: container.metadata?.name, id: container.id })
        });
        Ok(runs.collect())
    }

    async fn survey(&self) -> Result<Vec<Running>, CallError> {
        let mut found = Vec::new();
        for run in self.runs().await? {
            let resources = match status::of_container(&self.client, &run.id).await {
                Err(error) if error.is(Code::NotFound) => continue,
                status => status?.resources.and_then(|resources| resources.linux).unwrap_or_default(),
            };
            let [cpus, nodes] =
                [&resources.cpuset_cpus, &resources.cpuset_mems].map(|list| list.parse::<CpuSet>().unwrap_or_default());
            if self.allocation.pins_cpus() {
                self.applied.lock().insert(run.id, cpus.clone());
            }
            // The kernel's `2MB` is the API's `2Mi`.
            let pages = resources.hugepage_limits.iter();
            let pages = pages.map(|pages| (format!("hugepages-{}", pages.page_size.replace('B', "i")), pages.limit));
            let plain = (MEMORY.to_owned(), u64::try_from(resources.memory_limit_in_bytes).unwrap_or(0));
            found.push(Running {
                pod: run.pod,
                container: run.name,
                cpus,
                cpu_shares: resources.cpu_shares,
                memory_nodes: nodes.iter().collect(),
                memory: pages.chain([plain]).filter(|(_, bytes)| *bytes > 0).collect(),
            });
        }
        Ok(found)
    }
}
