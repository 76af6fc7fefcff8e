//! A runtime that only starts and kills commands. The node adds init containers, network probes, restarts and status.
//! Nothing is isolated: whoever can put a pod here acts as you. `ferrolet-process` is the grown-up version.
//!
//! `cargo run --example commands -- --nodename=commands --kubeconfig=FILE`

use std::{collections::HashMap, os::unix::process::ExitStatusExt, process::ExitCode, sync::Arc, time::Duration};

use ferrolet_node::*;
use tokio::{
    process::{Child, Command},
    sync::Mutex,
};

type Run = (PodRef, ContainerFacts, Child);

#[derive(Clone, Default)]
pub(crate) struct Commands(Arc<Mutex<HashMap<ContainerId, Run>>>);

#[async_trait]
impl NodeBackend for Commands {
    async fn describe(&self) -> Result<NodeDescription> {
        Ok(NodeDescription::sized("4", "8Gi", 110))
    }
}

#[async_trait]
impl ContainerRuntime for Commands {
    async fn start(&self, spec: &ContainerSpec) -> Result<()> {
        let (pod, mut words) = (spec.sandbox.pod.to_ref(), spec.process.command.iter().chain(&spec.process.args));
        let mut command = Command::new(words.next().ok_or(Error::rejected("NoCommand", "this node runs no images"))?);
        let child = command.args(words).env_clear().envs(spec.process.os_env()).kill_on_drop(true).spawn()?;
        let facts = ContainerFacts::started(spec, format!("{}-{}-{}", pod.uid, spec.container.name, spec.attempt));
        self.0.lock().await.insert(facts.id.clone(), (pod, facts, child));
        Ok(())
    }
    async fn stop(&self, id: &ContainerId, _grace: Duration) -> Result<()> {
        let mut runs = self.0.lock().await;
        let Some((_, _, child)) = runs.get_mut(id) else { return Ok(()) };
        Ok(child.kill().await?)
    }
    async fn remove(&self, id: &ContainerId) -> Result<()> {
        self.0.lock().await.remove(id);
        Ok(())
    }
    async fn observe(&self, pod: &PodRef) -> Result<PodFacts> {
        let mut found = Vec::new();
        for (_, facts, child) in self.0.lock().await.values_mut().filter(|(owner, ..)| owner.uid == pod.uid) {
            if let Some(status) = child.try_wait()? {
                facts.exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)));
            }
            found.push(facts.clone());
        }
        Ok(found.into())
    }
    async fn pods(&self) -> Result<Vec<HeldPod>> {
        Ok(self.0.lock().await.values().map(|(pod, ..)| pod.clone().into()).collect())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    VirtualNode::main("commands", Backend::containers(Commands::default())).await
}
