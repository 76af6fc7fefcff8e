//! What is known of each sandbox and run, and the watch on each that is running.
//!
//! The runtime's lists are the truth. A status is only read again when the list shows another state.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, OnceLock},
};

use ferrolet_backend::{
    ContainerFacts, ContainerState, HeldPod, Notifier, PodFacts, PodRef, PodUid, SOURCE_ANNOTATION, SandboxFacts,
    Timestamp,
};
use ferrolet_stats::{Meter, Role, Run, Tracked};
use ferrolet_storage::{FileError, element};
use futures_util::future::{try_join, try_join_all};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use crate::{
    Whereabouts,
    api::{self, ContainerFilter, ListContainersRequest, ListPodSandboxRequest, PodSandboxFilter, PodSandboxState},
    client::{CallError, Client},
    exits::{self, Kind},
    labels::{self, Labels},
    log_files::LogFiles,
    status,
};

pub struct Observer {
    client: Arc<Client>,
    meter: Arc<Meter>,
    logs: Arc<LogFiles>,
    pub notifier: OnceLock<Notifier>,
    /// By the id of the sandbox or container.
    known: Mutex<HashMap<String, Known>>,
}

struct Known {
    pod: PodUid,
    facts: Facts,
    /// Whether this agent has asked for its end.
    stopped: bool,
    watch: Option<AbortOnDropHandle<()>>,
    /// Its place in the stats, once the watch has found its process.
    tracked: Arc<OnceLock<Tracked>>,
}

type Tracker = Box<dyn FnOnce(Whereabouts) -> Result<(), FileError> + Send>;

#[derive(Clone)]
enum Facts {
    /// With the time it was made.
    Sandbox(SandboxFacts, Timestamp),
    Container(Box<ContainerFacts>),
}

impl Observer {
    pub fn new(client: Arc<Client>, meter: Arc<Meter>, logs: Arc<LogFiles>) -> Self {
        Self { client, meter, logs, notifier: OnceLock::new(), known: Mutex::default() }
    }

    /// One pod's facts. From now on the end of anything in it that runs is reported.
    pub async fn observe(&self, pod: &PodRef) -> Result<PodFacts, CallError> {
        let (sandboxes, containers) = self.list(labels::selector(&pod.uid)).await?;
        let listed: HashSet<_> =
            sandboxes.iter().map(|one| &one.id).chain(containers.iter().map(|one| &one.id)).collect();
        self.known.lock().retain(|id, known| known.pod != pod.uid || listed.contains(id));

        let (sandboxes, containers) = try_join(
            try_join_all(sandboxes.iter().map(|listed| async { self.keep(pod, self.sandbox(listed).await) })),
            try_join_all(containers.iter().map(|listed| async { self.keep(pod, self.container(listed).await) })),
        )
        .await?;
        let mut all = PodFacts::default();
        for facts in sandboxes.into_iter().chain(containers).flatten() {
            match facts {
                Facts::Sandbox(sandbox, _) => all.sandboxes.push(sandbox),
                Facts::Container(container) => all.containers.push(*container),
            }
        }
        Ok(all)
    }

    /// Every pod that has a sandbox or a container.
    pub async fn pods(&self) -> Result<BTreeMap<PodUid, HeldPod>, CallError> {
        let (sandboxes, containers) = self.list(Labels::new()).await?;
        Ok(held_pods(sandboxes, &containers))
    }

    /// A pod's ready sandbox, as last observed.
    pub fn sandbox_of(&self, pod: &str) -> Option<String> {
        let ready =
            |known: &Known| *known.pod == *pod && matches!(&known.facts, Facts::Sandbox(sandbox, _) if sandbox.ready);
        self.known.lock().iter().find(|(_, known)| ready(known)).map(|(id, _)| id.clone())
    }

    /// The names of a pod's running containers, as last observed.
    pub fn running(&self, pod: &str) -> Vec<String> {
        let name = |known: &Known| match &known.facts {
            Facts::Container(run) if *known.pod == *pod && run.is_running() && !known.stopped => Some(run.name.clone()),
            _ => None,
        };
        self.known.lock().values().filter_map(name).collect()
    }

    /// The call that stops something returns when it has ended, so until the next look a watch would only add calls.
    pub fn stopping(&self, id: &str) {
        if let Some(known) = self.known.lock().get_mut(id) {
            (known.stopped, known.watch) = (true, None);
        }
    }

    pub fn forget(&self, id: &str) {
        self.known.lock().remove(id);
    }

    pub fn forget_pod(&self, pod: &PodUid) {
        self.known.lock().retain(|_, known| known.pod != *pod);
    }

    async fn list(&self, label_selector: Labels) -> Result<(Vec<api::PodSandbox>, Vec<api::Container>), CallError> {
        let sandboxes =
            ListPodSandboxRequest { filter: Some(PodSandboxFilter { label_selector: label_selector.clone() }) };
        let containers = ListContainersRequest { filter: Some(ContainerFilter { label_selector }) };
        let (sandboxes, containers) = try_join(self.client.call(sandboxes), self.client.call(containers)).await?;
        Ok((sandboxes.items, containers.containers))
    }

    async fn sandbox(&self, listed: &api::PodSandbox) -> Result<Facts, CallError> {
        let ready = listed.state() == PodSandboxState::SandboxReady;
        let facts = match self.recall(&listed.id) {
            Some((Facts::Sandbox(facts, _), _)) if facts.ready == ready => facts,
            _ => status::sandbox_facts(&self.client, &listed.id).await?,
        };
        Ok(Facts::Sandbox(facts, status::time(listed.created_at)))
    }

    async fn container(&self, listed: &api::Container) -> Result<Facts, CallError> {
        let known = self.recall(&listed.id);
        let stopped = known.as_ref().is_some_and(|(_, stopped)| *stopped);
        let unchanged = |facts: &ContainerFacts| match facts.state {
            ContainerState::Running { .. } => listed.state() == api::ContainerState::ContainerRunning,
            ContainerState::Exited(_) => listed.state() == api::ContainerState::ContainerExited,
            ContainerState::Created | ContainerState::Unknown => false,
        };
        Ok(Facts::Container(match known {
            Some((Facts::Container(facts), _)) if unchanged(&facts) => facts,
            _ => status::container_facts(&self.client, listed, stopped).await?.into(),
        }))
    }

    fn recall(&self, id: &str) -> Option<(Facts, bool)> {
        self.known.lock().get(id).map(|known| (known.facts.clone(), known.stopped))
    }

    /// Remembers what was read, and watches it if it runs. What was removed since it was listed is left out.
    fn keep(&self, pod: &PodRef, read: Result<Facts, CallError>) -> Result<Option<Facts>, CallError> {
        let facts = match read {
            Err(error) if error.is(Code::NotFound) => return Ok(None),
            other => other?,
        };
        let (kind, id, running) = match &facts {
            Facts::Sandbox(sandbox, _) => (Kind::Sandbox, sandbox.id.to_string(), sandbox.ready),
            Facts::Container(container) => (Kind::Container, container.id.to_string(), container.is_running()),
        };
        let mut known = self.known.lock();
        let (stopped, watch, tracked) =
            known.remove(&id).map(|old| (old.stopped, old.watch, old.tracked)).unwrap_or_default();
        let tracked = if running { tracked } else { Arc::default() };
        let watch = watch
            .filter(|watch| !watch.is_finished())
            .or_else(|| running.then(|| self.watch(pod, kind, &id, self.tracker(pod, &id, &facts, &tracked)))?);
        known.insert(id, Known { pod: pod.uid.clone(), facts: facts.clone(), stopped, watch, tracked });
        Ok(Some(facts))
    }

    /// What enters a run in the stats when its process is found.
    fn tracker(&self, pod: &PodRef, id: &str, facts: &Facts, tracked: &Arc<OnceLock<Tracked>>) -> Tracker {
        let (meter, logs, tracked) = (self.meter.clone(), self.logs.clone(), Arc::downgrade(tracked));
        let (pod, id, facts) = (pod.clone(), id.to_owned(), facts.clone());
        Box::new(move |Whereabouts { pid, cgroup, image }| {
            let Some(tracked) = tracked.upgrade().filter(|tracked| tracked.get().is_none()) else { return Ok(()) };
            let (role, image, started) = match facts {
                Facts::Sandbox(_, made) => (Role::Sandbox, image, made),
                Facts::Container(run) => {
                    let ContainerState::Running { started } = run.state else { return Ok(()) };
                    let logs = logs.directory(&pod)?.join(element(&run.name)?);
                    (Role::Container { name: run.name, logs }, run.image, started)
                }
            };
            let entry = meter.track(&pod, Run { id, role, image, started, cgroup, pid })?;
            tracked.get_or_init(|| entry);
            Ok(())
        })
    }

    fn watch(&self, pod: &PodRef, kind: Kind, id: &str, track: Tracker) -> Option<AbortOnDropHandle<()>> {
        let (client, notifier, pod, id) =
            (self.client.clone(), self.notifier.get()?.clone(), pod.uid.clone(), id.to_owned());
        Some(AbortOnDropHandle::new(tokio::spawn(async move {
            let found = |whereabouts| {
                if let Err(error) = track(whereabouts) {
                    tracing::warn!(%error, %pod, id, "a container will have no stats");
                }
            };
            exits::ended(&client, kind, &id, found).await;
            notifier.pod_changed(&pod);
        })))
    }
}

/// The pods that these sandboxes and containers belong to.
pub fn held_pods(mut sandboxes: Vec<api::PodSandbox>, containers: &[api::Container]) -> BTreeMap<PodUid, HeldPod> {
    sandboxes.sort_by_key(|sandbox| sandbox.metadata.as_ref().map(|metadata| metadata.attempt));
    let mut pods = BTreeMap::<PodUid, HeldPod>::new();
    let mut note = |labels: &Labels, running: bool, annotations: Option<&Labels>| {
        let Some(pod) = labels::owner(labels) else { return };
        let held = pods.entry(pod.uid.clone()).or_insert(HeldPod { pod, ..HeldPod::default() });
        held.running |= running;
        if let Some(annotations) =
            annotations.filter(|all| all.get(SOURCE_ANNOTATION).is_some_and(|source| source != "api"))
        {
            held.annotations = annotations.clone();
        }
    };
    for sandbox in &sandboxes {
        note(&sandbox.labels, sandbox.state() == PodSandboxState::SandboxReady, Some(&sandbox.annotations));
    }
    for container in containers {
        note(&container.labels, container.state() != api::ContainerState::ContainerExited, None);
    }
    pods
}
