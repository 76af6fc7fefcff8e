//! A node over a provider that does as the test says. Like a batch system, it makes a new job for every create.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

pub use ferrolet_api::fake::FakeApi;
pub use ferrolet_node::*;
use parking_lot::{Mutex, MutexGuard};
pub use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Ping,
    Reserve,
    Create,
    Status,
    Update,
    Delete,
    List,
}

#[derive(Debug, Clone)]
pub enum Fault {
    Serve,
    Fail(Error),
    /// The call takes effect, and its answer is lost.
    LoseReply,
    /// The call takes effect after this many seconds.
    Slow(u64),
    HangBefore,
    HangAfter,
    Panic,
}

pub fn down() -> Fault {
    Fault::Fail(Error::Unavailable("connection refused".into()))
}

/// It is given the names of the pods that a call is about.
type Faults = Box<dyn FnMut(Op, &[&str]) -> Fault + Send>;

#[derive(Default)]
pub struct World {
    pub jobs: BTreeMap<PodUid, (PodRef, ProvidedPod)>,
    /// Every job that was made.
    pub created: Vec<ResolvedPod>,
    pub updates: Vec<ResolvedPod>,
    pub deletes: Vec<(String, Duration)>,
    pub calls: Vec<(Op, usize)>,
    /// New jobs wait in a queue.
    pub queue: bool,
    /// It cannot tell that it lacks a pod.
    pub unsure: bool,
    /// A deleted job is still shown, as having exited with this code.
    pub code_on_delete: Option<i32>,
    pub reserved: Vec<IpAddr>,
    pub capabilities: Capabilities,
    notifier: Option<Notifier>,
    faults: Option<Faults>,
}

#[derive(Clone, Default)]
pub struct Scripted(Arc<Mutex<World>>);

impl Scripted {
    async fn call<T>(&self, op: Op, pods: &[&str], effect: impl FnOnce(&mut World) -> T) -> Result<T> {
        let fault = {
            let mut world = self.0.lock();
            world.calls.push((op, pods.len()));
            world.faults.as_mut().map_or(Fault::Serve, |faults| faults(op, pods))
        };
        match &fault {
            Fault::Fail(error) => return Err(error.clone()),
            Fault::Slow(seconds) => pass(*seconds).await,
            Fault::HangBefore => std::future::pending().await,
            Fault::Panic => panic!("as scripted"),
            _ => {}
        }
        let answer = effect(&mut self.0.lock());
        match fault {
            Fault::LoseReply => Err(Error::Unavailable("connection reset".into())),
            Fault::HangAfter => std::future::pending().await,
            _ => Ok(answer),
        }
    }
}

#[async_trait]
impl NodeBackend for Scripted {
    async fn describe(&self) -> Result<NodeDescription> {
        Ok(NodeDescription::sized("100", "1Ti", 2000))
    }

    fn capabilities(&self) -> Capabilities {
        self.0.lock().capabilities.clone()
    }

    fn connect(&self, notifier: Notifier) {
        self.0.lock().notifier = Some(notifier);
    }

    async fn ping(&self) -> Result<Health> {
        self.call(Op::Ping, &[], |_| Health::default()).await
    }
}

#[async_trait]
impl PodProvider for Scripted {
    async fn create(&self, resolved: &ResolvedPod) -> Result<Option<String>> {
        let pod = &resolved.pod;
        self.call(Op::Create, &[pod.name()], |world| {
            let state = if world.queue { ContainerState::Created } else { running() };
            let containers =
                pod.containers().iter().map(|it| ProvidedContainer::new(&it.name, state.clone())).collect();
            world.jobs.insert(pod.uid().into(), (pod.to_ref(), ProvidedPod { containers, ips: Vec::new() }));
            world.created.push(resolved.clone());
            Some(format!("job-{}", world.created.len()))
        })
        .await
    }

    async fn delete(&self, SubmittedPod { pod, .. }: &SubmittedPod, grace: Duration) -> Result<()> {
        self.0.lock().deletes.push((pod.uid().into(), grace));
        self.call(Op::Delete, &[pod.name()], |world| match world.code_on_delete.zip(world.jobs.get_mut(pod.uid())) {
            Some((code, (_, job))) => job.containers.iter_mut().for_each(|it| it.state = exited(code)),
            None => drop(world.jobs.remove(pod.uid())),
        })
        .await
    }

    async fn status(&self, pods: &[SubmittedPod]) -> Result<Vec<(PodUid, Observed)>> {
        let names: Vec<_> = pods.iter().map(|submitted| submitted.pod.name()).collect();
        self.call(Op::Status, &names, |world| {
            let observe = |SubmittedPod { pod, .. }: &SubmittedPod| match world.jobs.get(pod.uid()) {
                Some((id, job)) => Some((id.uid.clone(), Observed::Present(job.clone()))),
                None => (!world.unsure).then(|| (pod.uid().into(), Observed::Gone)),
            };
            pods.iter().filter_map(observe).collect()
        })
        .await
    }

    async fn pods(&self) -> Result<Vec<PodRef>> {
        self.call(Op::List, &[], |world| world.jobs.values().map(|(id, _)| id.clone()).collect()).await
    }

    async fn reserve(&self, pod: &api::Pod) -> Result<Vec<IpAddr>> {
        self.call(Op::Reserve, &[pod.name()], |world| world.reserved.clone()).await
    }

    async fn update(&self, resolved: &ResolvedPod) -> Result<()> {
        self.call(Op::Update, &[resolved.pod.name()], |world| world.updates.push(resolved.clone())).await
    }
}

pub struct Rig {
    pub api: FakeApi,
    provider: Scripted,
    clock: Clock,
    agent: Option<AbortOnDropHandle<()>>,
}

impl Rig {
    pub async fn new(arrange: impl FnOnce(&mut World)) -> Self {
        let clock = Clock::Anchored(Timestamp::now(), Instant::now());
        let mut rig = Self { api: FakeApi::new(), provider: Scripted::default(), clock, agent: None };
        arrange(&mut rig.world());
        rig.start();
        pass(1).await;
        rig
    }

    pub fn start(&mut self) {
        let mut settings = NodeSettings { clock: self.clock, ..NodeSettings::new("n") };
        settings.heartbeat.ips = vec![[10, 0, 0, 1].into()];
        let node = Node::new(Backend::pods(self.provider.clone()), Some(self.api.client()), None, settings);
        self.agent = Some(AbortOnDropHandle::new(tokio::spawn(node.run())));
    }

    pub async fn kill(&mut self) {
        self.agent = None;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.provider.0.lock()
    }

    pub fn faults(&self, faults: impl FnMut(Op, &[&str]) -> Fault + Send + 'static) {
        self.world().faults = Some(Box::new(faults));
    }

    pub fn fault(&self, wanted: Op, fault: Fault) {
        self.faults(move |op, _| if op == wanted { fault.clone() } else { Fault::Serve });
    }

    pub fn heal(&self) {
        self.world().faults = None;
    }

    pub fn count(&self, wanted: Op) -> usize {
        self.world().calls.iter().filter(|(op, _)| *op == wanted).count()
    }

    /// Creates a pod with these fields in its spec, and gives its UID.
    pub fn add(&self, name: &str, fields: Value) -> String {
        let mut spec =
            json!({"nodeName": "n", "restartPolicy": "Never", "containers": [{"name": "main", "image": "i"}]});
        spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let pod = self.api.put(&path(name), json!({"spec": spec, "status": {"phase": "Pending"}}));
        pod["metadata"]["uid"].as_str().unwrap().into()
    }

    pub async fn run(&self, name: &str, fields: Value) -> String {
        let uid = self.add(name, fields);
        self.wait(name, "Running").await;
        uid
    }

    /// The pod's status, once it has this phase.
    pub async fn wait(&self, name: &str, phase: &str) -> Value {
        self.api.wait_for(&path(name), |pod| pod["status"]["phase"] == phase).await["status"].take()
    }

    pub async fn wait_gone(&self, name: &str) {
        self.api.wait_for(&path(name), Value::is_null).await;
    }

    pub fn status(&self, name: &str) -> Value {
        self.api.get(&path(name)).unwrap()["status"].take()
    }

    /// Changes a job, and tells the node if the provider is one that does.
    pub fn change(&self, uid: &str, change: impl FnOnce(&mut ProvidedPod)) {
        let mut world = self.world();
        change(&mut world.jobs.get_mut(uid).unwrap().1);
        world.notifier.iter().filter(|_| world.capabilities.notifies).for_each(|notifier| notifier.pod_changed(uid));
    }

    pub fn set(&self, uid: &str, state: ContainerState) {
        self.change(uid, |job| job.containers[0].state = state);
    }

    pub fn warnings(&self) -> Vec<String> {
        let events = self.api.list("/api/v1/namespaces/default/events").into_iter();
        events
            .filter(|event| event["type"] == "Warning")
            .map(|event| event["reason"].as_str().unwrap().into())
            .collect()
    }
}

pub fn path(name: &str) -> String {
    format!("/api/v1/namespaces/default/pods/{name}")
}

pub async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

pub fn running() -> ContainerState {
    ContainerState::Running { started: Timestamp::now() }
}

pub fn exited(code: i32) -> ContainerState {
    ContainerState::Exited(Exit { code, finished: Timestamp::now(), ..Exit::default() })
}

pub fn main_of(status: &Value) -> &Value {
    &status["containerStatuses"][0]
}
