//! The calls of the node, each handed to the module that owns its subject.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use ferrolet_backend::{
    ContainerId, ContainerRuntime, ContainerSpec, Error, HeldPod, Image, PodExt, PodFacts, PodRef, PodStorage,
    RegistryCredentials, Result, RunOutcome, SandboxId, SandboxSpec,
    api::{Container, Pod},
    async_trait,
};
use ferrolet_linux::cgroups::PodCgroups;
use ferrolet_storage::{blocking, element};
use tonic::Code;

use crate::{
    CriRuntime,
    api::{ExecSyncRequest, RemovePodSandboxRequest, StopContainerRequest, StopPodSandboxRequest},
    client::whole_seconds,
};

#[async_trait]
impl ContainerRuntime for CriRuntime {
    async fn start(&self, spec: &ContainerSpec) -> Result<()> {
        self.create_and_start(spec).await
    }

    async fn stop(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        self.observer.stopping(id);
        let request = StopContainerRequest { container_id: id.to_string(), timeout: whole_seconds(grace) };
        self.client.call_within(request, self.client.timeout.saturating_add(grace)).await?;
        Ok(())
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        self.remove_run(id).await
    }

    async fn observe(&self, pod: &PodRef) -> Result<PodFacts> {
        self.name().await?;
        let mut facts = self.observer.observe(pod).await?;
        for run in facts.containers.iter_mut().filter(|run| run.is_running()) {
            run.resources = self.actuated.get(&pod.uid, &run.name).map(Box::new);
        }
        self.list_live_logs(pod, &facts);
        Ok(facts)
    }

    async fn pods(&self) -> Result<Vec<HeldPod>> {
        self.name().await?;
        self.pinning.begin().await?;
        let (mut pods, enforcement, logs) = (self.observer.pods().await?, self.enforcement().await?, self.logs.clone());
        let (logged, cgroups) =
            blocking(move || (logs.pods(), enforcement.cgroups.as_ref().map(PodCgroups::pods).transpose())).await;
        let nameless = cgroups?.into_iter().flatten().chain(self.actuated.pods()).chain(self.allocation.pods());
        for pod in logged?.into_iter().chain(nameless.map(|uid| PodRef { uid, ..PodRef::default() })) {
            pods.entry(pod.uid.clone()).or_insert(HeldPod { pod, ..HeldPod::default() });
        }
        Ok(pods.into_values().collect())
    }

    fn compares_when_listing(&self) -> bool {
        true
    }

    fn storage(&self) -> Option<Arc<dyn PodStorage>> {
        Some(self.storage.clone())
    }

    fn admit(&self, pod: &Pod) -> Result<()> {
        if self.shutting_down.load(Ordering::Relaxed) {
            return Err(Error::rejected("NodeShutdown", "Pod was rejected as the node is shutting down."));
        }
        self.host.admission.admit(pod)?;
        self.allocation.devices().admit(pod)
    }

    async fn prepare(&self, pod: &Arc<Pod>) -> Result<()> {
        element(pod.uid())?;
        self.allocation.prepare(pod).await?;
        self.actuated.adopt(pod);
        let resizing = pod.declared_containers().any(|container| self.actuated.differs(pod, container));
        self.on_cgroup(pod, move |cgroups, pod, limits| Ok(cgroups.ensure(pod, limits, resizing)?)).await
    }

    async fn equip(&self, pod: &Pod, container: &Container) -> Result<BTreeMap<String, String>> {
        self.allocation.devices().before_start(pod, container).await
    }

    fn leaving(&self, pod: &PodRef) {
        self.allocation.leaving(&pod.uid);
    }

    async fn release(&self, pod: &PodRef) -> Result<()> {
        self.allocation.release(&pod.uid).await?;
        let (enforcement, uid) = (self.enforcement().await?, element(&pod.uid)?.to_owned());
        let _turn = self.cgroup_turns.acquire().await;
        Ok(blocking(move || enforcement.cgroups.as_ref().map_or(Ok(()), |cgroups| cgroups.remove(&uid))).await?)
    }

    async fn forget(&self, pod: &PodRef) -> Result<()> {
        self.live_logs.set(&pod.uid, Vec::new());
        self.release(pod).await?;
        let (logs, uid) = (self.logs.clone(), pod.uid.clone());
        blocking(move || logs.remove_pod(&uid)).await?;
        self.actuated.forget(&pod.uid);
        self.observer.forget_pod(&pod.uid);
        Ok(())
    }

    async fn resume(&self, id: &ContainerId) -> Result<()> {
        self.finish_start(id).await
    }

    async fn first_attempt(&self, pod: &PodRef, container: &str) -> u32 {
        let (logs, owner, name) = (self.logs.clone(), pod.clone(), container.to_owned());
        blocking(move || logs.next_attempt(&owner, &name)).await.unwrap_or_else(|error| {
            tracing::warn!(%error, %pod, container, "the restart count begins again");
            0
        })
    }

    async fn create_sandbox(&self, spec: &SandboxSpec) -> Result<()> {
        self.run_sandbox(spec).await
    }

    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()> {
        self.observer.stopping(id);
        self.client.call(StopPodSandboxRequest { pod_sandbox_id: id.to_string() }).await?;
        // Its addresses have gone, even if its state is as before.
        self.observer.forget(id);
        Ok(())
    }

    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()> {
        self.client.call(RemovePodSandboxRequest { pod_sandbox_id: id.to_string() }).await?;
        self.observer.forget(id);
        Ok(())
    }

    async fn image(&self, sandbox: &SandboxSpec, name: &str) -> Result<Option<Image>> {
        self.find_image(sandbox, name).await
    }

    async fn pull(&self, sandbox: &SandboxSpec, name: &str, login: Option<&RegistryCredentials>) -> Result<Image> {
        self.pull_image(sandbox, name, login).await
    }

    async fn run(&self, id: &ContainerId, command: &[String], timeout: Option<Duration>) -> Result<RunOutcome> {
        if let Some(engine) = self.client.engine() {
            return engine.run(id, command, timeout).await;
        }
        let request = ExecSyncRequest {
            container_id: id.to_string(),
            cmd: command.to_vec(),
            timeout: timeout.map_or(0, whole_seconds),
        };
        let limit = timeout.unwrap_or(Duration::MAX).saturating_add(self.client.timeout);
        match self.client.call_within(request, limit).await {
            Ok(answer) => {
                Ok(RunOutcome::Exited { code: answer.exit_code, output: [answer.stdout, answer.stderr].concat() })
            }
            Err(error) if error.is(Code::DeadlineExceeded) => Ok(RunOutcome::TimedOut),
            Err(error) => Err(Error::from(error)),
        }
    }

    fn resize_obstacle(&self, granted: &Pod, desired: &Pod) -> Option<String> {
        // The node lists the runtime's pods, which sets this, before it takes any pod.
        let policy = &self.enforcement.get()?.policy;
        policy
            .resizes_swap(granted, desired)
            .then(|| "In-place resize of containers with swap is not supported.".into())
            .or_else(|| self.allocation.resize_obstacle(granted, desired))
    }

    async fn resize(&self, pod: &Arc<Pod>, containers: &[(String, ContainerId)]) -> Result<()> {
        self.resize_containers(pod, containers).await
    }
}
