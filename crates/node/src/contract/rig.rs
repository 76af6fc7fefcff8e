//! A node over the backend under test, and ways to ask both the API server and the backend about a pod.

use std::{sync::Arc, time::Duration};

use ferrolet_api::{fake::FakeApi, path};
use ferrolet_backend::{ContainerState, Error, Observed, PodExt, SubmittedPod, api::Pod};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{Contract, Workload};
use crate::{Backend, Node, NodeSettings};

pub(super) const NODE: &str = "contract";
const NAMESPACE: &str = "default";
const LOOK_PERIOD: Duration = Duration::from_millis(50);

pub(super) type Outcome<T = ()> = Result<T, String>;

pub(super) struct Rig<'a> {
    pub api: FakeApi,
    contract: Contract<'a>,
    agent: Option<(Backend, AbortOnDropHandle<()>)>,
}

impl<'a> Rig<'a> {
    pub async fn new(contract: Contract<'a>) -> Self {
        let mut rig = Self { api: FakeApi::new(), contract, agent: None };
        rig.start().await;
        rig
    }

    pub async fn start(&mut self) {
        let backend = (self.contract.connect)().await;
        let settings = NodeSettings {
            // No safety net, so that a change which a notifying backend keeps to itself is missed.
            resync_period: Duration::from_hours(24),
            poll_period: Some(Duration::from_millis(500)),
            ..NodeSettings::new(NODE)
        };
        let node = Node::new(backend.clone(), Some(self.api.client()), None, settings);
        self.agent = Some((backend, AbortOnDropHandle::new(tokio::spawn(node.run()))));
    }

    pub async fn stop(&mut self) {
        self.agent = None;
        // The node's tasks, which hold the backend, go when the runtime next gets to them.
        sleep(Duration::from_millis(500)).await;
    }

    pub fn backend(&self) -> Outcome<&Backend> {
        self.agent.as_ref().map(|(backend, _)| backend).ok_or_else(|| "the node is stopped".to_owned())
    }

    pub fn container(&self, name: &str, workload: Workload) -> Value {
        let mut container = json!((self.contract.container)(workload));
        container["name"] = name.into();
        container
    }

    /// A pod that the API server does not have, with a UID that no earlier run of the tests has used.
    pub fn draft(&self, name: &str, restart_policy: &str, workload: Workload) -> Value {
        let uid = format!("{:08x}-0000-4000-8000-{:012x}", fastrand::u32(..), fastrand::u64(..1 << 48));
        let spec = json!({
            "nodeName": NODE,
            "restartPolicy": restart_policy,
            "terminationGracePeriodSeconds": 2,
            "containers": [self.container("main", workload)],
        });
        json!({"metadata": {"name": name, "namespace": NAMESPACE, "uid": uid}, "spec": spec, "status": {"phase": "Pending"}})
    }

    /// Creates a pod, and waits for a phase.
    pub async fn run(&self, draft: Value, phase: &str) -> Outcome<Arc<Pod>> {
        let pod = self.submit(draft)?;
        self.wait(&pod, &format!("be {phase}"), |pod| pod["status"]["phase"] == phase).await
    }

    pub fn submit(&self, draft: Value) -> Outcome<Arc<Pod>> {
        let path = path_of(&*typed(draft.clone())?);
        typed(self.api.put(&path, draft))
    }

    pub async fn wait(&self, pod: &Pod, what: &str, holds: impl Fn(&Value) -> bool) -> Outcome<Arc<Pod>> {
        let look = async || {
            let now = self.api.get(&path_of(pod)).unwrap_or_default();
            if holds(&now) { typed(now) } else { Err(format!("its status is {:#}", now["status"])) }
        };
        self.eventually(&format!("pod {} to {what}", pod.name()), look).await
    }

    pub fn delete(&self, pod: &Pod, grace: Option<i64>) {
        // It may have gone already.
        let _ = self.api.delete(&path_of(pod), grace);
    }

    /// Waits until neither the API server nor the backend has anything of any pod.
    pub async fn delete_all(&self) -> Outcome {
        let collection = path::core_collection("pods", Some(NAMESPACE));
        let pods = self.api.list(&collection).into_iter().map(typed).collect::<Outcome<Vec<_>>>()?;
        pods.iter().for_each(|pod| self.delete(pod, None));
        for pod in &pods {
            self.wait_released(pod).await?;
        }
        let gone = async || ensure(self.api.list(&collection).is_empty(), "a pod is still terminating");
        self.eventually("the deleted pods to leave the API", gone).await
    }

    pub async fn wait_released(&self, pod: &Arc<Pod>) -> Outcome {
        let released = async || {
            let running = self.states(pod).await?.iter().any(|state| matches!(state, ContainerState::Running { .. }));
            ensure(!running, "the backend still shows it running")?;
            ensure(self.is_listed(pod).await? != Some(true), "the backend still lists it")
        };
        self.eventually(&format!("the deleted pod {} to go", pod.name()), released).await
    }

    /// What the backend says about a pod's containers. A provider is not given its handle, as after a lost answer.
    pub async fn states(&self, pod: &Arc<Pod>) -> Outcome<Vec<ContainerState>> {
        match self.backend()? {
            Backend::Containers(runtime) => {
                let facts = runtime.observe(&pod.to_ref()).await.map_err(failed("observe"))?;
                Ok(facts.containers.into_iter().map(|run| run.state).collect())
            }
            Backend::Pods(provider) => {
                let asked = [SubmittedPod { pod: Arc::clone(pod), handle: None }];
                let answers = provider.status(&asked).await.map_err(failed("status"))?;
                let containers = answers.into_iter().flat_map(|answer| match answer {
                    (uid, Observed::Present(present)) if *uid == *pod.uid() => present.containers,
                    _ => Vec::new(),
                });
                Ok(containers.map(|container| container.state).collect())
            }
        }
    }

    /// None if the backend cannot list its pods.
    pub async fn is_listed(&self, pod: &Pod) -> Outcome<Option<bool>> {
        let listed = match self.backend()? {
            Backend::Containers(runtime) => {
                runtime.pods().await.map(|held| held.into_iter().map(|it| it.pod).collect())
            }
            Backend::Pods(provider) => provider.pods().await,
        };
        match listed {
            Err(Error::Unsupported) => Ok(None),
            listed => Ok(Some(listed.map_err(failed("pods"))?.iter().any(|held| *held.uid == *pod.uid()))),
        }
    }

    pub async fn eventually<T>(&self, what: &str, attempt: impl AsyncFn() -> Outcome<T>) -> Outcome<T> {
        let patience = self.contract.patience;
        let deadline = Instant::now() + patience;
        loop {
            match tokio::time::timeout(patience, attempt()).await.unwrap_or_else(|_| Err("a call hangs".to_owned())) {
                Ok(value) => return Ok(value),
                Err(why) if Instant::now() >= deadline => {
                    return Err(format!("waited {patience:?} for {what}, but {why}"));
                }
                Err(_) => sleep(LOOK_PERIOD).await,
            }
        }
    }
}

pub(super) fn typed(pod: Value) -> Outcome<Arc<Pod>> {
    let watched = ferrolet_api::decode_pod(pod.to_string().as_bytes()).map_err(|error| error.to_string())?;
    Ok(Arc::new(watched.pod))
}

pub(super) fn ensure(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}

pub(super) fn failed(call: &str) -> impl Fn(Error) -> String {
    move |error| format!("`{call}` failed: {error}")
}

fn path_of(pod: &Pod) -> String {
    path::core("pods", Some(NAMESPACE), pod.name())
}
