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
    known: Mutex<HashMap<PodUid, Vec<Known>>>,
}

struct Known {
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

impl Facts {
    fn id(&self) -> &str {
        match self {
            Self::Sandbox(sandbox, _) => &sandbox.id,
            Self::Container(container) => &container.id,
        }
    }

    fn is_running(&self) -> bool {
        match self {
            Self::Sandbox(sandbox, _) => sandbox.ready,
            Self::Container(container) => container.is_running(),
        }
    }

    /// Whether these still hold for something that is listed in this state.
    fn hold_for(&self, listed: Listed) -> bool {
        match self {
            Self::Sandbox(..) => self.is_running() == (listed == Listed::Running),
            Self::Container(container) => matches!(
                (&container.state, listed),
                (ContainerState::Running { .. }, Listed::Running) | (ContainerState::Exited(_), Listed::Ended)
            ),
        }
    }
}

/// The state of a sandbox or a run in the runtime's lists.
#[derive(Clone, Copy, PartialEq)]
enum Listed {
    Running,
    Ended,
    Unsettled,
}

impl Listed {
    fn sandbox(listed: &api::PodSandbox) -> Self {
        if listed.state() == PodSandboxState::SandboxReady { Self::Running } else { Self::Ended }
    }

    fn container(listed: &api::Container) -> Self {
        match listed.state() {
            api::ContainerState::ContainerRunning => Self::Running,
            api::ContainerState::ContainerExited => Self::Ended,
            _ => Self::Unsettled,
        }
    }
}

impl Observer {
    pub fn new(client: Arc<Client>, meter: Arc<Meter>, logs: Arc<LogFiles>) -> Self {
        Self { client, meter, logs, notifier: OnceLock::new(), known: Mutex::default() }
    }

    /// One pod's facts. From now on the end of anything in it that runs is reported.
    pub async fn observe(&self, pod: &PodRef) -> Result<PodFacts, CallError> {
        let (sandboxes, containers) = self.list(labels::selector(&pod.uid)).await?;
        let listed: HashSet<_> =
            sandboxes.iter().map(|one| &*one.id).chain(containers.iter().map(|one| &*one.id)).collect();
        if let Some(known) = self.known.lock().get_mut(&pod.uid) {
            known.retain(|known| listed.contains(known.facts.id()));
        }

        let (sandboxes, containers) = try_join(
            try_join_all(sandboxes.iter().map(|listed| async { self.keep(pod, self.sandbox(pod, listed).await) })),
            try_join_all(containers.iter().map(|listed| async { self.keep(pod, self.container(pod, listed).await) })),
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

    /// Every pod that has a sandbox or a container. Those that are not as last observed are reported as changed.
    pub async fn pods(&self) -> Result<BTreeMap<PodUid, HeldPod>, CallError> {
        let (sandboxes, containers) = self.list(Labels::new()).await?;
        if let Some(notifier) = self.notifier.get() {
            self.outdated(&sandboxes, &containers).iter().for_each(|pod| notifier.pod_changed(pod));
        }
        Ok(held_pods(sandboxes, &containers))
    }

    /// The pods with something that has come, gone or changed unseen, or that runs with no watch on it.
    fn outdated(&self, sandboxes: &[api::PodSandbox], containers: &[api::Container]) -> Vec<PodUid> {
        let sandboxes = sandboxes.iter().map(|one| (&*one.id, (Listed::sandbox(one), &one.labels)));
        let containers = containers.iter().map(|one| (&*one.id, (Listed::container(one), &one.labels)));
        let mut unmatched: HashMap<_, _> = sandboxes.chain(containers).collect();
        let mut outdated = Vec::new();
        for (pod, all) in self.known.lock().iter() {
            for Known { facts, watch, .. } in all {
                let holds = unmatched.remove(facts.id()).is_some_and(|(listed, _)| facts.hold_for(listed));
                if !holds || (facts.is_running() && watch.as_ref().is_none_or(AbortOnDropHandle::is_finished)) {
                    outdated.push(pod.clone());
                }
            }
        }
        outdated.extend(unmatched.into_values().filter_map(|(_, labels)| Some(labels::owner(labels)?.uid)));
        outdated
    }

    /// A pod's ready sandbox, as last observed.
    pub fn sandbox_of(&self, pod: &str) -> Option<String> {
        let ready = |known: &&Known| matches!(&known.facts, Facts::Sandbox(sandbox, _) if sandbox.ready);
        self.known.lock().get(pod)?.iter().find(ready).map(|known| known.facts.id().to_owned())
    }

    /// The names of a pod's running containers, as last observed.
    pub fn running(&self, pod: &str) -> Vec<String> {
        let name = |known: &Known| match &known.facts {
            Facts::Container(run) if run.is_running() && !known.stopped => Some(run.name.clone()),
            _ => None,
        };
        self.known.lock().get(pod).into_iter().flatten().filter_map(name).collect()
    }

    /// The call that stops something returns when it has ended, so until the next look a watch would only add calls.
    pub fn stopping(&self, id: &str) {
        if let Some(known) = self.known.lock().values_mut().flatten().find(|known| known.facts.id() == id) {
            (known.stopped, known.watch) = (true, None);
        }
    }

    pub fn forget(&self, id: &str) {
        self.known.lock().values_mut().for_each(|all| all.retain(|known| known.facts.id() != id));
    }

    pub fn forget_pod(&self, pod: &PodUid) {
        self.known.lock().remove(pod);
    }

    async fn list(&self, label_selector: Labels) -> Result<(Vec<api::PodSandbox>, Vec<api::Container>), CallError> {
        let sandboxes =
            ListPodSandboxRequest { filter: Some(PodSandboxFilter { label_selector: label_selector.clone() }) };
        let containers = ListContainersRequest { filter: Some(ContainerFilter { label_selector }) };
        let (sandboxes, containers) = try_join(self.client.call(sandboxes), self.client.call(containers)).await?;
        Ok((sandboxes.items, containers.containers))
    }

    async fn sandbox(&self, pod: &PodRef, listed: &api::PodSandbox) -> Result<Facts, CallError> {
        match self.recall(pod, &listed.id) {
            Some((facts, _)) if facts.hold_for(Listed::sandbox(listed)) => Ok(facts),
            _ => Ok(Facts::Sandbox(
                status::sandbox_facts(&self.client, &listed.id).await?,
                status::time(listed.created_at),
            )),
        }
    }

    async fn container(&self, pod: &PodRef, listed: &api::Container) -> Result<Facts, CallError> {
        match self.recall(pod, &listed.id) {
            Some((facts, _)) if facts.hold_for(Listed::container(listed)) => Ok(facts),
            known => {
                let stopped = known.is_some_and(|(_, stopped)| stopped);
                Ok(Facts::Container(status::container_facts(&self.client, listed, stopped).await?.into()))
            }
        }
    }

    fn recall(&self, pod: &PodRef, id: &str) -> Option<(Facts, bool)> {
        let known = self.known.lock();
        known.get(&pod.uid)?.iter().find(|known| known.facts.id() == id).map(|it| (it.facts.clone(), it.stopped))
    }

    /// Remembers what was read, and watches it if it runs. What was removed since it was listed is left out.
    fn keep(&self, pod: &PodRef, read: Result<Facts, CallError>) -> Result<Option<Facts>, CallError> {
        let facts = match read {
            Err(error) if error.is(Code::NotFound) => return Ok(None),
            other => other?,
        };
        let (id, running) = (facts.id(), facts.is_running());
        let kind = if matches!(facts, Facts::Sandbox(..)) { Kind::Sandbox } else { Kind::Container };
        let mut known = self.known.lock();
        let known = known.entry(pod.uid.clone()).or_default();
        let old = known.iter().position(|known| known.facts.id() == id).map(|at| known.swap_remove(at));
        let (stopped, watch, tracked) = old.map(|old| (old.stopped, old.watch, old.tracked)).unwrap_or_default();
        let tracked = if running { tracked } else { Arc::default() };
        let watch = watch
            .filter(|watch| !watch.is_finished())
            .or_else(|| running.then(|| self.watch(pod, kind, id, self.tracker(pod, id, &facts, &tracked)))?);
        known.reserve_exact(1);
        known.push(Known { facts: facts.clone(), stopped, watch, tracked });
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
