//! What a run has on the machine, from the node that makes it to its removal.

use std::{net::Ipv4Addr, path::Path, sync::Arc};

use anyhow::{Result, bail};
use ferrolet_allocation::Allocation;
use ferrolet_backend::{PodStorage, api::Pod};
use ferrolet_builtin::{Builtin, BuiltinSettings};
use ferrolet_config::{Invocation, Settings};
use ferrolet_cri::{CriRuntime, CriSettings};
use ferrolet_images::Store;
use ferrolet_linux::{
    HostSettings,
    cgroups::CgroupMount,
    machine::{Size, host_name},
};
use ferrolet_node::{
    Backend, Node, NodeSettings, Recorder, ResolverSettings, StaticSource,
    storage::{During, blocking, list_dir, remove_tree},
};
use ferrolet_resolve::{GivenObjects, kubelet_docker_config_files};
use ferrolet_volumes::HostVolumes;
use futures_util::{StreamExt, stream};
use rustix::{
    io::Errno,
    mount::{UnmountFlags, unmount},
};
use tokio::sync::watch;

use super::{
    console::Console,
    firewall, network,
    slot::{HOME, Slot},
};
use crate::kubelet::{housekeeping, translate};

/// As many as a run's network has addresses for.
const MOST_PODS: u32 = 250;

pub struct Machine {
    slot: Slot,
    settings: Box<Settings>,
    engine: Builtin,
    volumes: Arc<HostVolumes>,
}

/// A node that does not run yet.
pub struct Assembled {
    pub node: Node,
    pub runtime: Arc<CriRuntime>,
    /// Turns true once the node has the pods.
    pub has_pods: watch::Receiver<bool>,
}

impl Machine {
    /// Takes over whatever is in the slot.
    pub async fn open(slot: Slot) -> Result<Self> {
        let (directory, settings) = (slot.directory(), settings(&slot)?);
        let engine = Builtin::open(BuiltinSettings {
            run_dir: Path::new("/run").join(slot.name()),
            images_dir: Store::dir_under(Path::new(HOME)),
            network: ferrolet_cni::Settings { config_dir: directory.join("network"), ..Default::default() },
            supervisor_apart: false,
            ..BuiltinSettings::under(&directory)
        })
        .await?;
        let volumes = Arc::new(HostVolumes::new(translate::volumes(&settings, &Size::read()?))?);
        Ok(Self { slot, settings, engine, volumes })
    }

    pub async fn assemble(
        &self,
        pods: &[Arc<Pod>],
        given: GivenObjects,
        events: Recorder,
        console: &Arc<Console>,
    ) -> Result<Assembled> {
        let runtime = self.runtime(pods, console)?;
        let (source, has_pods) = source(pods);
        let name = host_name();
        let mut settings = NodeSettings {
            local_recorder: events,
            explains: true,
            resolver: ResolverSettings {
                given: Some(given),
                docker_config_files: kubelet_docker_config_files(Path::new(HOME)),
                ..ResolverSettings::default()
            },
            static_sources: vec![source],
            ..NodeSettings::new(&name)
        };
        // With no name to look up, this is the default route's address. A machine that is offline has none.
        settings.heartbeat.ips = ferrolet_linux::node_ips(&[], "").unwrap_or_else(|_| vec![Ipv4Addr::LOCALHOST.into()]);
        let node = Node::new(Backend::Containers(runtime.clone()), None, None, settings);
        crate::explain::serve(&self.settings.root_dir, node.control());
        housekeeping::start(&self.settings, &name, None, node.control(), runtime.clone()).await;
        Ok(Assembled { node, runtime, has_pods })
    }

    /// Sets up the network that the pods need, and the runtime on it.
    fn runtime(&self, pods: &[Arc<Pod>], console: &Arc<Console>) -> Result<Arc<CriRuntime>> {
        let (directory, mut runtime) = (self.slot.directory(), translate::runtime(&self.settings));
        if network::is_needed(pods) {
            network::set_up(&self.slot, &directory.join("network"), pods)?;
            match network::resolver() {
                Some(content) => {
                    let path = runtime.host.dns.resolv_conf.insert(directory.join("resolv.conf"));
                    std::fs::write(&path, content).during("write", path)?;
                }
                None => {
                    console.warn("pods can reach none of this machine's DNS servers; name one in a pod's dnsConfig")
                }
            }
        }
        runtime.host.dns.resolv_conf.take_if(|path| !path.exists());
        let runtime = CriSettings { container_logs_dir: directory.join("links"), ..runtime };
        let allocation = Allocation::plain(&self.settings.root_dir)?;
        let console = console.clone();
        self.engine.observe_pulls(Box::new(move |image, progress| console.progress(image, progress)));
        let engine = Arc::new(self.engine.clone());
        Ok(Arc::new(CriRuntime::with_engine(runtime, self.volumes.clone(), allocation, engine)?))
    }

    /// Kills and removes everything but images. After an error the slot stays, for a later run to clear.
    pub async fn clear(self) -> Result<()> {
        let Self { slot, settings, engine, volumes } = self;
        engine.clear().await?;
        for pod in volumes.pods().await? {
            volumes.tear_down(&pod).await?;
            volumes.remove(&pod).await?;
        }
        blocking(move || {
            CgroupMount::open(&HostSettings::default().cgroup_mount)?.remove(&settings.cgroups.root)?;
            firewall::close(&slot)?;
            // The volumes' directory is a mount of its own where its parent's is not shared.
            match unmount(&settings.root_dir, UnmountFlags::DETACH) {
                Err(Errno::INVAL) => {}
                outcome => outcome.during("unmount", &settings.root_dir)?,
            }
            list_dir(&slot.directory())?.iter().try_for_each(|name| remove_tree(&slot.directory().join(name)))?;
            slot.release(firewall::remove_port_chains)
        })
        .await
    }
}

/// A source of just these pods, and whether the node has them.
fn source(pods: &[Arc<Pod>]) -> (StaticSource, watch::Receiver<bool>) {
    // The node asks a source for more only when it has taken in the last.
    let (taken, has_pods) = watch::channel(false);
    let afterwards = stream::once(async move {
        taken.send_replace(true);
        std::future::pending().await
    });
    let lists = stream::iter([pods.to_vec()]).chain(afterwards).boxed();
    (StaticSource { name: "run", open: Box::new(|_| lists) }, has_pods)
}

/// A kubelet's defaults, in the slot's own places. The machine and the images are not this node's alone, so it evicts no
/// pod for their sake and collects no image.
fn settings(slot: &Slot) -> Result<Box<Settings>> {
    let Invocation::Run { mut settings, .. } = ferrolet_config::load(Vec::<std::ffi::OsString>::new())? else {
        bail!("the default settings start no node");
    };
    settings.root_dir = slot.root_dir();
    settings.container_logs.directory = slot.directory().join("logs");
    settings.cgroups.root = format!("/{}", slot.name());
    settings.node.max_pods = MOST_PODS;
    settings.eviction.thresholds.clear();
    settings.garbage.image_high_percent = 100;
    Ok(settings)
}
