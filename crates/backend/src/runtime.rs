//! The container level of backend.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    ContainerId, ContainerSpec, Error, HeldPod, Image, NodeBackend, PodFacts, PodRef, PodStorage, RegistryCredentials,
    Result, SandboxId, SandboxSpec,
    api::{Container, Pod, Probe},
    async_trait,
};

/// Starts and stops containers. The node decides which, and when.
///
/// The node never drops a call that starts or creates something. It may drop any other, when the pod's wish changes.
#[async_trait]
pub trait ContainerRuntime: NodeBackend {
    /// Starts a container. When this returns, [`observe`](Self::observe) shows the run. A start that fails may leave
    /// an exited run behind, which then counts as a crash.
    async fn start(&self, spec: &ContainerSpec) -> Result<()>;

    /// Asks a container to exit, kills it once `grace` has passed, and returns when it has gone. A later call with
    /// less grace may follow.
    async fn stop(&self, id: &ContainerId, grace: Duration) -> Result<()>;

    /// Forgets a run that has ended, and its log.
    async fn remove(&self, id: &ContainerId) -> Result<()>;

    /// The present facts of one pod; none if it is unknown. An outage is an error, never an empty answer.
    async fn observe(&self, pod: &PodRef) -> Result<PodFacts>;

    /// Every pod of which the runtime holds anything. Those that nobody wants are stopped and removed.
    async fn pods(&self) -> Result<Vec<HeldPod>>;

    /// Whether [`pods`](Self::pods) also reports each pod that is not as [`observe`](Self::observe) last gave it. That
    /// one call then catches a lost hint, and the node seldom reads a quiet pod.
    fn compares_when_listing(&self) -> bool {
        false
    }

    /// Where the volumes are kept, for a runtime that has any.
    fn storage(&self) -> Option<Arc<dyn PodStorage>> {
        None
    }

    /// Refuses, with [`Error::Rejected`], a new pod that this runtime cannot or may not run. With any other error the
    /// pod stays `Pending`, and this is asked again.
    fn admit(&self, _pod: &Pod) -> Result<()> {
        Ok(())
    }

    /// Claims what a pod holds apart from its sandbox, such as its cgroup. It is called before the pod's first sandbox,
    /// and for a running pod after each start of the agent.
    async fn prepare(&self, _pod: &Arc<Pod>) -> Result<()> {
        Ok(())
    }

    /// Gets a container's devices ready, before each [`start`](Self::start), and gives the variables that they add.
    /// The pod's own variables override these.
    async fn equip(&self, _pod: &Pod, _container: &Container) -> Result<BTreeMap<String, String>> {
        Ok(BTreeMap::new())
    }

    /// Hears, perhaps many times, that a pod has begun to stop for good, so that a new pod can wait for what it holds.
    fn leaving(&self, _pod: &PodRef) {}

    /// Undoes [`prepare`](Self::prepare) once the pod has stopped for good. Its ended runs and their logs stay.
    async fn release(&self, _pod: &PodRef) -> Result<()> {
        Ok(())
    }

    /// Removes what is left of a pod after its runs and sandboxes, such as its log directory.
    async fn forget(&self, _pod: &PodRef) -> Result<()> {
        Ok(())
    }

    /// Finishes the start of a run that was found [`Created`](crate::ContainerState::Created), as after a crash of the
    /// agent, or else removes it, so that the same attempt is made again.
    async fn resume(&self, id: &ContainerId) -> Result<()> {
        self.remove(id).await
    }

    /// The attempt to give a container of which no run is left, so that it overwrites no old log.
    async fn first_attempt(&self, _pod: &PodRef, _container: &str) -> u32 {
        0
    }

    /// Makes a sandbox, for a runtime with [`Capabilities::sandboxes`](crate::Capabilities::sandboxes).
    async fn create_sandbox(&self, _spec: &SandboxSpec) -> Result<()> {
        Ok(())
    }

    /// Ends a sandbox and frees its addresses. It may have been stopped before.
    async fn stop_sandbox(&self, _id: &SandboxId) -> Result<()> {
        Ok(())
    }

    /// Forgets a stopped sandbox.
    async fn remove_sandbox(&self, _id: &SandboxId) -> Result<()> {
        Ok(())
    }

    /// An image, if it is present, for a runtime with [`Capabilities::images`](crate::Capabilities::images).
    async fn image(&self, _sandbox: &SandboxSpec, _name: &str) -> Result<Option<Image>> {
        Err(Error::Unsupported)
    }

    /// Fetches an image.
    async fn pull(&self, _sandbox: &SandboxSpec, _name: &str, _login: Option<&RegistryCredentials>) -> Result<Image> {
        Err(Error::Unsupported)
    }

    /// Runs a command in a container for a probe or a hook, with [`Feature::ExecActions`](crate::Feature::ExecActions).
    async fn run(&self, _id: &ContainerId, _command: &[String], _timeout: Option<Duration>) -> Result<RunOutcome> {
        Err(Error::Unsupported)
    }

    /// Whether a probe passes, for a runtime with [`Capabilities::probes`](crate::Capabilities::probes).
    async fn probe(&self, _id: &ContainerId, _kind: ProbeKind, _probe: &Probe) -> Result<bool> {
        Err(Error::Unsupported)
    }

    /// Says why a pod can never go from the resources of `granted` to those of `desired` while it runs.
    fn resize_obstacle(&self, _granted: &Pod, _desired: &Pod) -> Option<String> {
        None
    }

    /// Gives these running containers, by name and id, the resources that `pod` now declares, with
    /// [`Feature::Resize`](crate::Feature::Resize).
    async fn resize(&self, _pod: &Arc<Pod>, _containers: &[(String, ContainerId)]) -> Result<()> {
        Err(Error::Unsupported)
    }
}

/// How a command in a container ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RunOutcome {
    /// By itself.
    Exited {
        /// The exit code.
        code: i32,
        /// What it wrote to its output, then what it wrote as errors.
        output: Vec<u8>,
    },
    /// It was killed at its time limit.
    TimedOut,
}

/// What a probe decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ProbeKind {
    /// Whether the container has finished starting.
    Startup,
    /// Whether it must be restarted.
    Liveness,
    /// Whether it should get traffic.
    Readiness,
}
