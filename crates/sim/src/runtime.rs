//! The calls that a node makes, and the time that they take.

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{
    ContainerId, ContainerRuntime, ContainerSpec, Error, HeldPod, Image, PodExt, PodFacts, PodRef, PodStorage,
    ProbeKind, RegistryCredentials, Result, RunOutcome, SandboxId, SandboxSpec,
    api::{Container, Pod, Probe},
    async_trait,
};
use ferrolet_formats::{ImageRef, fnv1a32};
use tokio::time::timeout;

use crate::{
    Effect, Op, SimRuntime,
    world::{KILLED, SimPod, World, owner},
};

#[async_trait]
impl ContainerRuntime for SimRuntime {
    async fn start(&self, spec: &ContainerSpec) -> Result<()> {
        let (pod, capabilities) = (&spec.sandbox.pod, &self.0.settings.capabilities);
        let script = (self.0.script)(pod, &spec.container, spec.attempt);
        let created = self.apply((Op::CreateContainer, pod.uid(), &spec.container.name), |world| {
            if capabilities.sandboxes && owner(&spec.sandbox_id) != pod.uid() {
                return Err(world.misuse(pod.uid(), format!("{:?} is not a sandbox of this pod", &*spec.sandbox_id)));
            }
            if capabilities.images && !world.images.values().any(|image| image.id == spec.image.id) {
                return Err(world.misuse(pod.uid(), format!("image {:?} not found", spec.image.id)));
            }
            world.create(spec, script)
        });
        self.finish_start(&created.await?).await
    }

    async fn resume(&self, id: &ContainerId) -> Result<()> {
        let sandbox = self.with(|world| world.run(id).map(|run| run.facts.sandbox.clone()))?;
        match self.with(|world| world.check_sandbox(&sandbox)) {
            Ok(()) => self.finish_start(id).await,
            Err(_) => ContainerRuntime::remove(self, id).await,
        }
    }

    /// As with containerd, it is the call that kills: one that is dropped leaves only its SIGTERM behind.
    async fn stop(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        let stop = async {
            self.with(|world| world.run(id).map(drop))?;
            if !grace.is_zero() {
                self.with(|world| world.signal(id));
                let _ = timeout(grace, self.ended(id)).await;
            }
            self.with(|world| world.kill(id));
            Ok(())
        };
        self.serve((Op::Stop, owner(id), &self.name_of(id)), stop).await
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        self.apply((Op::Remove, owner(id), &self.name_of(id)), |world| world.remove(id)).await
    }

    async fn observe(&self, pod: &PodRef) -> Result<PodFacts> {
        self.serve((Op::Observe, &pod.uid, ""), async { Ok(self.facts(&pod.uid)) }).await
    }

    async fn pods(&self) -> Result<Vec<HeldPod>> {
        let describe = |held: &SimPod| HeldPod {
            pod: held.pod.clone(),
            running: held.sandboxes.iter().any(|sandbox| sandbox.facts.ready)
                || held.runs.iter().any(|run| run.facts.is_running()),
            annotations: held.annotations.clone(),
        };
        self.apply((Op::Pods, "", ""), |world| Ok(world.pods.values().map(describe).collect())).await
    }

    fn storage(&self) -> Option<Arc<dyn PodStorage>> {
        Some(Arc::new(self.clone()))
    }

    async fn prepare(&self, pod: &Arc<Pod>) -> Result<()> {
        self.apply((Op::Prepare, pod.uid(), ""), |world| {
            if !std::mem::replace(&mut world.hold(pod).prepared, true) {
                world.note(pod.uid(), Effect::Prepared);
            }
            Ok(())
        })
        .await
    }

    async fn release(&self, PodRef { uid, .. }: &PodRef) -> Result<()> {
        self.apply((Op::Release, uid, ""), |world| {
            if world.is_running(uid) {
                return Err(world.misuse(uid, "it was released while a container ran".into()));
            }
            if world.pods.get_mut(uid).is_some_and(|held| std::mem::take(&mut held.prepared)) {
                world.note(uid, Effect::Released);
            }
            Ok(())
        })
        .await
    }

    async fn forget(&self, PodRef { uid, .. }: &PodRef) -> Result<()> {
        self.apply((Op::Forget, uid, ""), |world| {
            let Some(held) = world.pods.get(uid) else { return Ok(()) };
            if held.prepared || !held.sandboxes.is_empty() || !held.runs.is_empty() {
                return Err(world.misuse(uid, "it was forgotten before it was released and emptied".into()));
            }
            world.note(uid, Effect::Forgotten);
            world.pods.remove(uid);
            Ok(())
        })
        .await
    }

    async fn create_sandbox(&self, spec: &SandboxSpec) -> Result<()> {
        let create = async {
            take(self.0.settings.sandbox_time).await;
            self.with(|world| world.create_sandbox(spec))
        };
        self.serve((Op::CreateSandbox, spec.pod.uid(), ""), create).await
    }

    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()> {
        self.apply((Op::StopSandbox, owner(id), ""), |world| world.stop_sandbox(id)).await
    }

    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()> {
        self.apply((Op::RemoveSandbox, owner(id), ""), |world| world.remove_sandbox(id)).await
    }

    async fn image(&self, sandbox: &SandboxSpec, name: &str) -> Result<Option<Image>> {
        self.apply((Op::Image, sandbox.pod.uid(), name), |world| Ok(world.images.get(&tagged(name)).cloned())).await
    }

    async fn pull(&self, sandbox: &SandboxSpec, name: &str, _: Option<&RegistryCredentials>) -> Result<Image> {
        let (pod, name) = (&sandbox.pod, tagged(name));
        let pull = async {
            let undeclared = Container { image: Some(name.clone()), ..Container::default() };
            let user = pod.declared_containers().find(|user| user.image.as_deref().map(tagged).as_ref() == Some(&name));
            let failures = self.with(|world| world.failed_pulls.get(&name).copied().unwrap_or(0));
            let script = (self.0.script)(pod, user.unwrap_or(&undeclared), failures);
            take(script.pull_time).await;
            self.with(|world| {
                if let Some(message) = script.pull_error {
                    *world.failed_pulls.entry(name.clone()).or_default() += 1;
                    return Err(Error::failed(message));
                }
                let image = Image { id: format!("sha256:{:064x}", fnv1a32(name.as_bytes())), ..Image::default() };
                world.images.insert(name.clone(), image.clone());
                world.note(pod.uid(), Effect::Pulled(name.clone()));
                Ok(image)
            })
        };
        self.serve((Op::Pull, pod.uid(), &name), pull).await
    }

    /// The command of one of the container's probes gets that probe's verdict. Any other is a hook.
    async fn run(&self, id: &ContainerId, command: &[String], limit: Option<Duration>) -> Result<RunOutcome> {
        let exited = |code| Ok(RunOutcome::Exited { code, output: Vec::new() });
        let run = async {
            if limit.is_some()
                && let Some(kind) = self.with(|world| world.probe_running(id, command))
            {
                return exited((!self.with(|world| world.verdict(id, kind))?).into());
            }
            let (name, time, code) = self
                .with(|world| world.running(id).map(|run| (run.name(), run.script.hook_time, run.script.hook_code)))?;
            self.with(|world| world.note(owner(id), Effect::HookRun(name, command.to_vec())));
            match timeout(limit.map_or(time, |limit| limit.min(time)), self.ended(id)).await {
                Ok(()) => exited(KILLED),
                Err(_) if limit.is_some_and(|limit| limit < time) => Ok(RunOutcome::TimedOut),
                Err(_) => exited(code),
            }
        };
        self.serve((Op::Run, owner(id), &self.name_of(id)), run).await
    }

    async fn probe(&self, id: &ContainerId, kind: ProbeKind, _: &Probe) -> Result<bool> {
        self.apply((Op::Probe, owner(id), &self.name_of(id)), |world| world.verdict(id, kind)).await
    }

    async fn resize(&self, pod: &Arc<Pod>, containers: &[(String, ContainerId)]) -> Result<()> {
        self.apply((Op::Resize, pod.uid(), ""), |world| {
            for (name, id) in containers {
                let declared = pod.declared_containers().find(|container| container.name == *name);
                let resources = declared.and_then(|container| container.resources.clone()).map(Box::new);
                let run = world.running(id)?;
                if run.facts.resources != resources {
                    run.facts.resources = resources;
                    let effect = Effect::Resized(run.name());
                    world.note(pod.uid(), effect);
                }
            }
            Ok(())
        })
        .await
    }
}

impl SimRuntime {
    async fn finish_start(&self, id: &ContainerId) -> Result<()> {
        let start = async {
            take(self.with(|world| world.run(id).map(|run| run.script.start_time))?).await;
            self.with(|world| world.start(id)).inspect(|()| self.0.grown.notify_waiters())
        };
        self.serve((Op::StartContainer, owner(id), &self.name_of(id)), start).await
    }

    fn name_of(&self, id: &ContainerId) -> String {
        self.with(|world| world.run(id).map(|run| run.facts.name.clone()).unwrap_or_default())
    }
}

impl World {
    fn verdict(&mut self, id: &ContainerId, kind: ProbeKind) -> Result<bool> {
        let now = self.now;
        self.running(id).map(|run| run.script.passes(kind, now - run.started.unwrap_or(now)))
    }

    /// The first probe of the container that runs this command.
    fn probe_running(&mut self, id: &ContainerId, command: &[String]) -> Option<ProbeKind> {
        self.run(id).ok()?.probe_commands.iter().find(|(_, own)| own == command).map(|(kind, _)| *kind)
    }
}

fn tagged(image: &str) -> String {
    ImageRef::with_default_tag(image).unwrap_or_else(|_| image.to_owned())
}

/// Even a sleep of no length waits for the timer's next millisecond.
async fn take(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}
