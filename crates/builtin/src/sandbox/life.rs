//! Making, stopping and removing sandboxes.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use ferrolet_backend::{Error, Result, Timestamp};
use ferrolet_cri::api::RunPodSandboxRequest;
use ferrolet_storage::{blocking, remove_tree};
use ferrolet_supervisor::{records::publish, unreachable};
use futures_util::future::join_all;
use prost::Message;
use tokio::time::sleep;

use super::{Record, Sandbox};
use crate::{
    Core,
    container::{Container, nanoseconds},
    layout::Kind,
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(120);

impl Core {
    pub(crate) fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.sandboxes.get(id).ok_or_else(|| Error::NotFound(format!("sandbox {id} does not exist")))
    }

    pub(crate) fn add_sandbox(&self, sandbox: impl Into<Arc<Sandbox>>) -> Arc<Sandbox> {
        let sandbox = sandbox.into();
        self.sandboxes.add(&sandbox.home.id, &sandbox.record.config.labels, sandbox.clone());
        sandbox
    }

    pub(crate) async fn run_sandbox(self: &Arc<Self>, request: RunPodSandboxRequest) -> Result<()> {
        let config = request.config.unwrap_or_default();
        let uid = config.metadata.as_ref().map_or("", |pod| &pod.uid);
        let _making = self.making.begin(format!("a sandbox of pod {uid}"))?;
        self.attach_lock.expect_use();
        let record = Record {
            program: self.handlers.program(&request.runtime_handler)?.to_string_lossy().into_owned(),
            config,
            created_at: nanoseconds(Timestamp::now()),
            boot_id: self.boot_id.clone(),
        };
        let sandbox = Arc::new(Sandbox::new(self.layout.new_home(Kind::Sandbox), record));
        // Some plugins name what they make after the pod, so an earlier sandbox's network must be gone.
        for earlier in self.sandboxes.all().iter().filter(|other| !other.is_ready() && other.name() == sandbox.name()) {
            Box::pin(self.dismantle(earlier)).await?;
        }
        let (supervisor, built) = tokio::join!(self.supervisor.retain(), Box::pin(self.build(&sandbox)));
        let built = built.and(supervisor.map_err(unreachable));
        // What cannot be undone now is listed as not ready, and the node goes on stopping it.
        if built.is_ok() || self.remove_sandbox(&sandbox).await.is_err() {
            self.add_sandbox(sandbox);
        }
        built
    }

    async fn build(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let own = sandbox.clone();
        blocking(move || {
            own.home.make(own.guest_group())?;
            own.home.store(&own.record.encode_to_vec())?;
            own.namespaces().create(&own.record.config).map_err(Error::failed)
        })
        .await?;

        let connect = async {
            let Some(namespace) = sandbox.namespaces().net else { return Ok(Vec::new()) };
            let added =
                self.network.add(&sandbox.home.id, &namespace, &sandbox.record.config, &sandbox.network_record()).await;
            added.map_err(|error| Error::failed(format!("failed to set up the pod's network: {error}")))
        };
        let own = sandbox.clone();
        let furnish = blocking(move || own.files().create(&own.record.config).map_err(Error::failed));
        let pause =
            async { if sandbox.shares_processes() { Box::pin(self.start_pause(sandbox)).await } else { Ok(()) } };
        let (addresses, furnished, paused) = tokio::join!(connect, furnish, pause);
        let addresses = furnished.and(paused).and(addresses)?;

        publish(&sandbox.ready_file(), &serde_json::to_vec(&addresses).map_err(Error::failed)?)?;
        sandbox.ready.send_replace(Some(addresses));
        if sandbox.shares_processes() { self.follow_pause(sandbox).await } else { Ok(()) }
    }

    /// Returns when nothing runs in the sandbox, and its host ports are free. The rest is mostly a wait for the kernel,
    /// which need not delay the news of a job's end.
    pub(crate) async fn stop_sandbox(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        if sandbox.record.config.port_mappings.iter().any(|port| port.host_port != 0) {
            return Box::pin(self.dismantle(sandbox)).await;
        }
        let _alone = sandbox.dismantled.write().await;
        self.halt(sandbox).await?;
        if !sandbox.is_being_dismantled.swap(true, Ordering::Relaxed) {
            tokio::spawn(self.clone().keep_dismantling(sandbox.clone()));
        }
        Ok(())
    }

    async fn keep_dismantling(self: Arc<Self>, sandbox: Arc<Sandbox>) {
        let mut pause = FIRST_RETRY;
        while let Err(error) = Box::pin(self.dismantle(&sandbox)).await {
            let (namespace, pod) = sandbox.name();
            tracing::warn!(%error, namespace, pod, "a stopped pod still holds its network or its mounts");
            sleep(pause).await;
            pause = LAST_RETRY.min(pause * 2);
        }
    }

    /// Ends every process of a sandbox, whose lock is held.
    async fn halt(&self, sandbox: &Sandbox) -> Result<()> {
        remove_tree(&sandbox.ready_file())?;
        sandbox.ready.send_replace(None);
        all(self.members(sandbox).iter().map(|member| self.stop_container(member, Duration::ZERO))).await?;
        Box::pin(self.stop_pause(sandbox)).await
    }

    /// Frees all that a sandbox holds but its record and its containers' files.
    async fn dismantle(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        let mut dismantled = sandbox.dismantled.write().await;
        if *dismantled {
            return Ok(());
        }
        self.halt(sandbox).await?;
        let members = self.members(sandbox);
        let disconnect = async {
            let outcome = self.network.del(&sandbox.network_record()).await;
            outcome.map_err(|error| Error::failed(format!("failed to take down the pod's network: {error}")))
        };
        let (disconnected, cleared) = tokio::join!(disconnect, all(members.iter().map(|it| self.clear_bundle(it))));
        disconnected.and(cleared)?;
        let own = sandbox.clone();
        blocking(move || -> Result<_> {
            own.files().remove().map_err(Error::failed)?;
            own.namespaces().remove().map_err(Error::failed)?;
            Ok(remove_tree(&own.home.run)?)
        })
        .await?;
        *dismantled = true;
        Ok(())
    }

    pub(crate) async fn remove_sandbox(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        Box::pin(self.dismantle(sandbox)).await?;
        all(self.members(sandbox).iter().map(|member| self.remove_container(member))).await?;
        let own = sandbox.clone();
        blocking(move || own.home.erase()).await?;
        self.sandboxes.remove(&sandbox.home.id, &sandbox.record.config.labels);
        Ok(())
    }

    fn members(&self, sandbox: &Sandbox) -> Vec<Arc<Container>> {
        let near = self.containers.near(&sandbox.record.config.labels);
        near.into_iter().filter(|it| it.record.lock().sandbox == sandbox.home.id).collect()
    }
}

/// Runs every step to its end, and gives the first failure.
fn all(steps: impl Iterator<Item = impl Future<Output = Result<()>>>) -> impl Future<Output = Result<()>> {
    let steps = join_all(steps);
    async { steps.await.into_iter().collect() }
}
