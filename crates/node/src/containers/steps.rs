//! Carrying out one step of a plan. A step that creates something runs to its end once it has called the runtime,
//! because a cancelled call leaves an outcome that nobody knows. Any other can be cut at any point.

use std::{net::IpAddr, sync::Arc, time::Duration};

use ferrolet_api::{Subject, path};
use ferrolet_backend::{
    ContainerId, ContainerRuntime, ContainerSpec, Error, Feature, PodExt, PodRef, ProbeKind, Result, SandboxSpec,
    api::{Container, LifecycleHandler, Pod},
};
use ferrolet_probe::Target;
use ferrolet_resolve::Placement;
use ferrolet_rules::{
    lifecycle::{Action, Done, Lifecycle, Slot},
    status::pod_addresses,
};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{probes, pull, volumes};
use crate::shared::Shared;

/// However little of the grace period is left, a container gets this long between the signal and the kill.
const LEAST_GRACE: Duration = Duration::from_secs(2);

pub(super) type Step = BoxFuture<'static, Progress>;

/// How far a step got.
pub(super) enum Progress {
    Over(Result<Done>),
    /// The files of the volume at this place are at hand, and the rest of the step writes them.
    VolumeFound(usize, Step),
    /// The volume at this place is set up, and the rest of the step keeps it current.
    VolumeReady(usize, Step),
}

/// What the steps of one pod work with.
pub(super) struct Site {
    pub shared: Arc<Shared>,
    pub runtime: Arc<dyn ContainerRuntime>,
    pub pod: watch::Receiver<Arc<Pod>>,
    /// What earlier steps looked up for the sandbox.
    pub found: Mutex<Found>,
    pub passing: probes::Passing,
}

#[derive(Default)]
pub(super) struct Found {
    runtime_handler: String,
    pub volume_groups: Vec<i64>,
}

/// One run of one container, for its hooks and probes.
pub(super) struct RunSite {
    pub site: Arc<Site>,
    pub subject: Subject,
    id: ContainerId,
    name: String,
    pod_ip: Option<IpAddr>,
}

impl RunSite {
    /// Finds the container in `pod`, which is passed in so that a long step pins no old version of it.
    pub fn target<'a>(&'a self, pod: &'a Pod) -> Option<Target<'a>> {
        Some(Target {
            runtime: &*self.site.runtime,
            id: &self.id,
            container: pod.declared_containers().find(|container| container.name == self.name)?,
            pod_ip: self.pod_ip,
            delegated: self.site.shared.capabilities().probes,
        })
    }

    /// Counts a probe for `/metrics/probes`, and notes how it went.
    pub fn count_probe(&self, kind: ProbeKind, passed: Option<bool>, begun: Instant) {
        let shared = &self.site.shared;
        if shared.capabilities().probes {
            self.site.passing.note(&self.id, kind, passed == Some(true));
        }
        if let Some(cell) = shared.pods.get(self.site.pod().uid()) {
            shared.metrics.probed(&cell, &self.name, kind, passed, begun);
        }
    }

    async fn hook(self, choose: fn(&Container) -> Option<&LifecycleHandler>) -> Result<()> {
        let pod = self.site.pod();
        let Some(target) = self.target(&pod) else { return Ok(()) };
        let Some(handler) = choose(target.container) else { return Ok(()) };
        ferrolet_probe::hook(&target, handler).await
    }
}

/// A step that ends at once when it is cancelled.
pub(super) fn cuttable(cancel: CancellationToken, work: impl Future<Output = Result<Done>> + Send + 'static) -> Step {
    // Boxed apart, or the step would hold room for it twice: before and after it has begun.
    cancel
        .run_until_cancelled_owned(Box::pin(work))
        .map(|outcome| Progress::Over(outcome.unwrap_or(Ok(Done::Cancelled))))
        .boxed()
}

fn plain(cancel: CancellationToken, work: BoxFuture<'static, Result<()>>) -> Step {
    cuttable(cancel, work.map(|outcome| outcome.map(|()| Done::Nothing)))
}

fn whole(work: BoxFuture<'static, Result<()>>) -> Step {
    work.map(|outcome| Progress::Over(outcome.map(|()| Done::Nothing))).boxed()
}

impl Site {
    pub fn new(shared: Arc<Shared>, runtime: Arc<dyn ContainerRuntime>, pod: watch::Receiver<Arc<Pod>>) -> Self {
        Self { shared, runtime, pod, found: Mutex::default(), passing: Default::default() }
    }

    pub fn pod(&self) -> Arc<Pod> {
        Arc::clone(&self.pod.borrow())
    }

    /// The work that `action` stands for.
    pub fn step(self: &Arc<Self>, action: &Action, life: &Lifecycle, cancel: CancellationToken) -> Step {
        let (site, runtime) = (Arc::clone(self), Arc::clone(&self.runtime));
        match action.clone() {
            Action::Prepare => Box::pin(async move { Progress::Over(site.prepare(&cancel).await) }),
            Action::Volume(index) => Box::pin(volumes::set_up(site, index, cancel)),
            Action::CreateSandbox { attempt } => {
                let spec = self.sandbox_spec(life, attempt);
                whole(Box::pin(async move { site.uncut(runtime.create_sandbox(&spec)).await }))
            }
            Action::StopSandbox(id) => whole(Box::pin(async move { runtime.stop_sandbox(&id).await })),
            Action::RemoveSandbox(id) => whole(Box::pin(async move { runtime.remove_sandbox(&id).await })),
            Action::Pull { slot, .. } => {
                let (sandbox, subject) = (self.sandbox_spec(life, life.sandbox_attempt()), subject(life, slot));
                cuttable(cancel, pull::fetch(site, sandbox, life.container(slot).clone(), subject))
            }
            Action::Start { slot, attempt, hash } => {
                let spec = Box::new(self.container_spec(life, slot, hash));
                Box::pin(async move { Progress::Over(site.start(spec, attempt, &cancel).await) })
            }
            Action::Resume { id, .. } => whole(Box::pin(async move { site.uncut(runtime.resume(&id)).await })),
            Action::PostStart { slot, id } => {
                let hook =
                    self.run_site(life, slot, id).hook(|container| container.lifecycle.as_ref()?.post_start.as_ref());
                plain(cancel, hook.boxed())
            }
            Action::PreStop { slot, id } => {
                let hook =
                    self.run_site(life, slot, id).hook(|container| container.lifecycle.as_ref()?.pre_stop.as_ref());
                plain(cancel, hook.boxed())
            }
            Action::Probe { slot, id, kind, since, verdict } => {
                cuttable(cancel, probes::until_change(self.run_site(life, slot, id), kind, since, verdict))
            }
            Action::Resize(containers) => {
                whole(Box::pin(async move { runtime.resize(&site.pod(), &containers).await }))
            }
            Action::Stop { id, deadline, .. } => {
                // Runtimes count in whole seconds, and a container is owed all of its time.
                let left = deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(999);
                let grace = Duration::from_secs(left.as_secs()).max(LEAST_GRACE);
                plain(cancel, Box::pin(async move { runtime.stop(&id, grace).await }))
            }
            Action::Remove { id, .. } => whole(Box::pin(async move { runtime.remove(&id).await })),
            Action::Release => whole(Box::pin(site.release(life.pod().to_ref()))),
            Action::Forget => whole(Box::pin(site.forget(life.pod().to_ref()))),
        }
    }

    async fn uncut(&self, call: impl Future<Output = Result<()>>) -> Result<()> {
        let _agent_stays = self.shared.creating.read().await;
        call.await
    }

    async fn prepare(&self, cancel: &CancellationToken) -> Result<Done> {
        let pod = self.pod();
        let Some(handler) = cancel.run_until_cancelled(self.runtime_handler(&pod)).await else {
            return Ok(Done::Cancelled);
        };
        self.found.lock().runtime_handler = handler?;
        self.runtime.prepare(&pod).await.map(|()| Done::Nothing)
    }

    async fn runtime_handler(&self, pod: &Pod) -> Result<String> {
        #[derive(Deserialize)]
        struct RuntimeClass {
            handler: String,
        }
        let Some(class) = pod.spec().runtime_class_name.as_deref().filter(|class| !class.is_empty()) else {
            return Ok(String::new());
        };
        let failed =
            |cause: String| Error::waiting("FailedCreatePodSandBox", format!("Failed to create pod sandbox: {cause}"));
        let client = self.shared.client.as_ref().ok_or_else(|| failed("a RuntimeClass needs an API server".into()))?;
        match client.get::<RuntimeClass>(&path::grouped("node.k8s.io/v1", "runtimeclasses", None, class)).await {
            Ok(class) => Ok(class.handler),
            Err(error) if error.is_not_found() => Err(failed(format!("runtimeclass.node.k8s.io {class:?} not found"))),
            Err(error) => Err(failed(error.to_string())),
        }
    }

    async fn start(
        &self,
        mut spec: Box<ContainerSpec>,
        attempt: Option<u32>,
        cancel: &CancellationToken,
    ) -> Result<Done> {
        let Some(resolved) = cancel.run_until_cancelled(self.resolve(&mut spec, attempt)).await else {
            return Ok(Done::Cancelled);
        };
        resolved?;
        self.uncut(self.runtime.start(&spec)).await.map(|()| Done::Nothing)
    }

    /// Fills in what has to be looked up for a start.
    async fn resolve(&self, spec: &mut ContainerSpec, attempt: Option<u32>) -> Result<()> {
        let (pod, node) = (&spec.sandbox.pod, self.shared.view());
        let declared = pod.declared_containers().any(|container| container.name == spec.container.name);
        if !declared && !self.shared.capabilities().features.contains(&Feature::EphemeralContainers) {
            return Err(Error::waiting(
                "CreateContainerConfigError",
                "this node does not support ephemeral containers",
            ));
        }
        let placement = Placement {
            pod_ips: spec.pod_ips.clone(),
            host_ips: node.ips.clone(),
            allocatable: node.allocatable.clone(),
        };
        let devices = self.runtime.equip(pod, &spec.container).await?;
        spec.process = self.shared.resolver.process(pod, &spec.container, &placement, &devices).await?;
        if let Some(storage) = self.runtime.storage() {
            spec.mounts = storage.mounts(pod, &spec.container, &spec.process.sub_paths).await?;
            spec.block_devices = storage.devices(pod, &spec.container)?;
        }
        spec.attempt = match attempt {
            Some(attempt) => attempt,
            None => self.runtime.first_attempt(&pod.to_ref(), &spec.container.name).await,
        };
        Ok(())
    }

    async fn release(self: Arc<Self>, pod: PodRef) -> Result<()> {
        // The cgroup goes last: the pages of a memory-backed volume are charged to it.
        if let Some(storage) = self.runtime.storage() {
            storage.tear_down(&pod.uid).await?;
        }
        self.runtime.release(&pod).await
    }

    async fn forget(self: Arc<Self>, pod: PodRef) -> Result<()> {
        self.runtime.forget(&pod).await?;
        match self.runtime.storage() {
            Some(storage) => storage.remove(&pod.uid).await,
            None => Ok(()),
        }
    }

    fn sandbox_spec(&self, life: &Lifecycle, attempt: u32) -> SandboxSpec {
        let found = self.found.lock();
        let (runtime_handler, volume_groups) = (found.runtime_handler.clone(), found.volume_groups.clone());
        SandboxSpec { pod: Arc::clone(life.pod()), attempt, runtime_handler, volume_groups }
    }

    fn container_spec(&self, life: &Lifecycle, slot: Slot, hash: u32) -> ContainerSpec {
        ContainerSpec {
            sandbox: self.sandbox_spec(life, life.sandbox_attempt()),
            sandbox_id: life.usable_sandbox().unwrap_or_default(),
            pod_ips: self.pod_ips(life),
            container: life.container(slot).clone(),
            target: life.debug_target(slot),
            hash,
            image: life.image(slot).cloned().unwrap_or_default(),
            ..ContainerSpec::default()
        }
    }

    fn run_site(self: &Arc<Self>, life: &Lifecycle, slot: Slot, id: ContainerId) -> RunSite {
        let (name, pod_ip) = (life.container(slot).name.clone(), self.pod_ips(life).first().copied());
        RunSite { site: Arc::clone(self), subject: subject(life, slot), id, name, pod_ip }
    }

    fn pod_ips(&self, life: &Lifecycle) -> Vec<IpAddr> {
        let host_ips = &self.shared.view().ips;
        pod_addresses(life.own_ips().unwrap_or(host_ips), host_ips)
    }
}

fn subject(life: &Lifecycle, slot: Slot) -> Subject {
    Subject::pod(life.pod()).field_path(life.field_path(slot))
}
