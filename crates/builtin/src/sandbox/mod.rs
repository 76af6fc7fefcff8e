//! A sandbox: pinned namespaces, a network, and the files that a pod's containers share. It needs no process.

mod life;
mod pause;

use std::{
    fs,
    net::IpAddr,
    path::PathBuf,
    sync::{OnceLock, atomic::AtomicBool},
};

use ferrolet_cni::Namespaces;
use ferrolet_cri::api::{
    NamespaceMode, PodIp, PodSandbox, PodSandboxConfig, PodSandboxNetworkStatus, PodSandboxState, PodSandboxStatus,
};
use ferrolet_oci::PodFiles;
use ferrolet_storage::FileError;
use tokio::sync::{RwLock, watch};

pub use self::pause::PAUSE;
use crate::layout::{Home, Kind, Layout};

/// What a sandbox was made from. It is written before anything else.
#[derive(prost::Message)]
#[prost(skip_debug)]
pub struct Record {
    #[prost(message, required, tag = 1)]
    pub config: PodSandboxConfig,
    /// The OCI runtime of its containers.
    #[prost(string, tag = 2)]
    pub program: String,
    #[prost(int64, tag = 3)]
    created_at: i64,
    #[prost(string, tag = 4)]
    boot_id: String,
}

pub struct Sandbox {
    pub home: Home,
    pub record: Record,
    /// Its addresses, for as long as containers can run in it.
    ready: watch::Sender<Option<Vec<IpAddr>>>,
    /// The first process of the namespace that its containers share.
    pause: OnceLock<i32>,
    /// Whether this agent has taken it all down. It is held for reading while a container is created or started.
    pub dismantled: RwLock<bool>,
    is_being_dismantled: AtomicBool,
}

impl Sandbox {
    fn new(home: Home, record: Record) -> Self {
        let (ready, pause, dismantled, is_being_dismantled) = Default::default();
        Self { home, record, ready, pause, dismantled, is_being_dismantled }
    }

    /// It blocks.
    pub fn load_all(layout: &Layout, boot_id: &str) -> Result<Vec<Self>, FileError> {
        let load = |home: Home| {
            let record = home.load()?;
            let sandbox = Self::new(home, record);
            if sandbox.record.boot_id == boot_id && sandbox.namespaces().are_pinned() {
                let addresses = fs::read(sandbox.ready_file()).ok().and_then(|it| serde_json::from_slice(&it).ok());
                sandbox.ready.send_replace(addresses);
            }
            Ok(sandbox)
        };
        layout.homes(Kind::Sandbox)?.into_iter().map(load).collect()
    }

    /// It is written last, and removed first.
    fn ready_file(&self) -> PathBuf {
        self.home.run.join("ready")
    }

    fn network_record(&self) -> PathBuf {
        self.home.state.join("network")
    }

    /// Its pod's namespace and name.
    fn name(&self) -> (&str, &str) {
        self.record.config.metadata.as_ref().map_or(("", ""), |pod| (&pod.namespace, &pod.name))
    }

    pub fn is_nameless(&self) -> bool {
        self.record.boot_id.is_empty()
    }

    pub fn is_ready(&self) -> bool {
        self.ready.borrow().is_some()
    }

    pub async fn ended(&self) {
        // The sender is this sandbox's own, so the wait cannot fail.
        self.ready.subscribe().wait_for(Option::is_none).await.ok();
    }

    pub fn namespaces(&self) -> Namespaces {
        Namespaces::of(&self.home.run, &self.home.id, &self.record.config)
    }

    pub fn files(&self) -> PodFiles {
        PodFiles::at(&self.home.run)
    }

    pub fn cgroup_parent(&self) -> &str {
        self.record.config.linux.as_ref().map_or("", |linux| &linux.cgroup_parent)
    }

    pub fn pause_pid(&self) -> Option<i32> {
        self.pause.get().copied()
    }

    pub fn shares_processes(&self) -> bool {
        self.record.config.namespace_options().is_some_and(|options| options.pid() == NamespaceMode::Pod)
    }

    /// The group that must be able to enter the directories of the sandbox and its containers, beside the node's root.
    pub fn guest_group(&self) -> Option<u32> {
        self.record.config.root_ids().map(|(_, group)| group)
    }

    fn state(&self) -> i32 {
        if self.is_ready() { PodSandboxState::SandboxReady } else { PodSandboxState::SandboxNotready }.into()
    }

    pub fn listed(&self) -> PodSandbox {
        let config = &self.record.config;
        PodSandbox {
            id: self.home.id.clone(),
            metadata: config.metadata.clone(),
            state: self.state(),
            created_at: self.record.created_at,
            labels: config.labels.clone(),
            annotations: config.annotations.clone(),
        }
    }

    pub fn status(&self) -> PodSandboxStatus {
        let mut ips = self.ready.borrow().clone().into_iter().flatten().map(|ip| ip.to_string());
        let ip = ips.next().unwrap_or_default();
        let network = Some(PodSandboxNetworkStatus { ip, additional_ips: ips.map(|ip| PodIp { ip }).collect() });
        PodSandboxStatus { metadata: self.record.config.metadata.clone(), state: self.state(), network }
    }
}
