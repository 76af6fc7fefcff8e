//! A provider that takes whole pods and pushes their changes. Its jobs only wait: for `$SECONDS` or for ever, and then
//! they exit with `$EXIT_CODE`.
//!
//! `cargo run --example jobs -- --nodename=jobs --kubeconfig=FILE`

use std::{collections::HashMap, process::ExitCode, sync::Arc, time::Duration};

use ferrolet_node::*;
use tokio::sync::{Mutex, SetOnce};

#[derive(Clone, Default)]
pub(crate) struct Jobs {
    jobs: Arc<Mutex<HashMap<PodUid, ProvidedPod>>>,
    notifier: Arc<SetOnce<Notifier>>,
}

#[async_trait]
impl NodeBackend for Jobs {
    async fn describe(&self) -> Result<NodeDescription> {
        Ok(NodeDescription::sized("1000", "4Ti", 10_000))
    }
    fn capabilities(&self) -> Capabilities {
        Capabilities { notifies: true, ..Capabilities::default() }
    }
    fn connect(&self, notifier: Notifier) {
        self.notifier.set(notifier).ok();
    }
}

#[async_trait]
impl PodProvider for Jobs {
    async fn create(&self, pod: &ResolvedPod) -> Result<Option<String>> {
        let (uid, started, mut jobs) = (pod.pod.to_ref().uid, Timestamp::now(), self.jobs.lock().await);
        let job = jobs.entry(uid.clone()).or_default();
        for (index, (name, process)) in pod.processes.iter().enumerate() {
            job.containers.push(ProvidedContainer::new(name, ContainerState::Running { started }));
            let Some(seconds) = process.var("SECONDS").and_then(|text| text.parse().ok()) else { continue };
            let code = process.var("EXIT_CODE").and_then(|text| text.parse().ok()).unwrap_or(0);
            let (this, uid) = (self.clone(), uid.clone());
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_secs(seconds)).await;
                let exit = Exit { code, started: Some(started), finished: Timestamp::now(), ..Exit::default() };
                this.jobs.lock().await.get_mut(&uid)?.containers[index].state = ContainerState::Exited(exit);
                this.notifier.get().map(|notifier| notifier.pod_changed(&uid))
            });
        }
        Ok(None)
    }
    async fn delete(&self, pod: &SubmittedPod, _grace: Duration) -> Result<()> {
        self.jobs.lock().await.remove(pod.pod.uid());
        Ok(())
    }
    async fn status(&self, pods: &[SubmittedPod]) -> Result<Vec<(PodUid, Observed)>> {
        let jobs = self.jobs.lock().await;
        let observe = |uid: &str| (uid.into(), jobs.get(uid).cloned().map_or(Observed::Gone, Observed::Present));
        Ok(pods.iter().map(|submitted| observe(submitted.pod.uid())).collect())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    VirtualNode::main("jobs", Backend::pods(Jobs::default())).await
}
