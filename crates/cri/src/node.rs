//! The node's description and health, and clients' access to containers.

use std::{path::PathBuf, sync::Arc, time::Duration};

use ferrolet_backend::{
    ByteStream, Capabilities, ContainerTarget, Duplex, Error, Feature, Health, LogOptions, NodeBackend,
    NodeDescription, Notifier, PodExt, Relay, Result, Stdio, StreamChoice,
    api::{ContainerImage, NodeRuntimeHandler, NodeRuntimeHandlerFeatures, Pod},
    async_trait,
    stats::{Detail, Summary},
};
use ferrolet_formats::prometheus::Page;
use ferrolet_linux::{Enforcement, cgroups::CgroupDriver};
use ferrolet_storage::{blocking, logs};
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use crate::{
    CriRuntime,
    api::{self, *},
    exits::{self, Kind},
    health::{self, PATIENCE},
    status,
};

/// A description waits no longer for the runtime, and then repeats what it said last.
const INVENTORY_WAIT: Duration = Duration::from_secs(2);

/// All that pods can ask of a node with a CRI runtime, the core's own features apart.
pub const FEATURES: &[Feature] = &[
    Feature::ExecActions,
    Feature::EphemeralContainers,
    Feature::FileVolumes,
    Feature::EmptyDirVolumes,
    Feature::HostPathVolumes,
    Feature::PersistentVolumes,
    Feature::CsiVolumes,
    Feature::ResourceClaims,
    Feature::Resize,
    Feature::HostAccess,
    Feature::UserNamespaces,
];

/// The runtime's part of the node's description.
#[derive(Default)]
pub struct Inventory {
    version: String,
    images: Vec<ContainerImage>,
    handlers: Vec<NodeRuntimeHandler>,
    strict_groups: bool,
}

impl CriRuntime {
    /// The runtime's name, such as `containerd`. Once this or any look at a pod has succeeded, `capabilities` has it.
    pub async fn name(&self) -> Result<&str> {
        let ask = async || self.client.call_within(version_request(), PATIENCE).await.map(|answer| answer.runtime_name);
        Ok(self.name.get_or_try_init(ask).await?)
    }

    /// The cgroup tree, set up on first use for the runtime's own driver if it names one.
    pub(crate) async fn enforcement(&self) -> Result<Arc<Enforcement>> {
        let set_up = async || -> Result<_> {
            let named = match self.client.call_within(RuntimeConfigRequest {}, PATIENCE).await {
                Err(error) if error.is(Code::Unimplemented) => None,
                answer => answer?.linux.map(|linux| linux.cgroup_driver()),
            };
            let driver = match named {
                Some(api::CgroupDriver::Systemd) => CgroupDriver::Systemd,
                Some(api::CgroupDriver::Cgroupfs) => CgroupDriver::Cgroupfs,
                None => self.host.settings.cgroup_driver,
            };
            let host = self.host.clone();
            Ok(Arc::new(blocking(move || host.enforce(driver)).await?))
        };
        self.enforcement.get_or_try_init(set_up).await.cloned()
    }

    pub(crate) async fn image_directory(&self) -> Result<PathBuf> {
        let ask = async || -> Result<_> {
            let answer = self.client.call_within(ImageFsInfoRequest {}, PATIENCE).await?;
            let named = answer.image_filesystems.into_iter().find_map(|usage| usage.fs_id);
            // An agent in a container may not see the runtime's directory.
            let (named, root) = (named.map(|id| PathBuf::from(id.mountpoint)), self.host.settings.root_dir.clone());
            Ok(blocking(move || {
                named.filter(|path| path.exists()).unwrap_or_else(|| {
                    tracing::warn!("the images' file system is not visible, and is taken to be the node's");
                    root
                })
            })
            .await)
        };
        self.image_directory.get_or_try_init(ask).await.cloned()
    }

    fn ready_sandbox(&self, pod: &Pod) -> Result<String> {
        self.observer
            .sandbox_of(pod.uid())
            .ok_or_else(|| Error::NotFound(format!("pod {} has no sandbox", pod.to_ref())))
    }

    async fn take_inventory(&self) -> Result<Inventory> {
        let (version, status, images) = tokio::try_join!(
            self.client.call(version_request()),
            self.client.call(StatusRequest {}),
            self.client.call(ListImagesRequest {}),
        )?;
        let image = |image: api::Image| ContainerImage {
            names: Some([image.repo_digests, image.repo_tags].concat()),
            size_bytes: image.size.try_into().ok(),
        };
        let handler = |handler: RuntimeHandler| NodeRuntimeHandler {
            name: Some(handler.name),
            features: handler.features.map(|features| NodeRuntimeHandlerFeatures {
                recursive_read_only_mounts: Some(features.recursive_read_only_mounts),
                user_namespaces: Some(features.user_namespaces),
            }),
        };
        let mut handlers: Vec<_> = status.runtime_handlers.into_iter().map(handler).collect();
        handlers.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(Inventory {
            version: format!("{}://{}", version.runtime_name, version.runtime_version),
            images: images.images.into_iter().map(image).collect(),
            handlers,
            strict_groups: status.features.is_some_and(|features| features.supplemental_groups_policy),
        })
    }
}

pub fn version_request() -> VersionRequest {
    VersionRequest { version: "0.1.0".into() }
}

#[async_trait]
impl NodeBackend for CriRuntime {
    async fn describe(&self) -> Result<NodeDescription> {
        let host = self.host.clone();
        let mut description = blocking(move || host.describe()).await?;
        // The ping reports a runtime that does not answer.
        if let Ok(Ok(fresh)) = tokio::time::timeout(INVENTORY_WAIT, self.take_inventory()).await {
            *self.inventory.lock() = fresh;
        }
        let inventory = self.inventory.lock();
        description.system.container_runtime_version = inventory.version.clone();
        description.images = inventory.images.clone();
        description.runtime_handlers = inventory.handlers.clone();
        description.supplemental_groups_policy = inventory.strict_groups;
        self.allocation.devices().describe(&mut description);
        Ok(description)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            runtime_name: self.name.get().cloned().unwrap_or_default(),
            notifies: true,
            relays_streams: self.client.engine().is_none(),
            sandboxes: true,
            images: true,
            probes: false,
            features: FEATURES.to_vec(),
        }
    }

    fn connect(&self, notifier: Notifier) {
        let notifier = self.observer.notifier.get_or_init(|| notifier).clone();
        self.allocation.connect(notifier.clone());
        self.monitor
            .get_or_init(|| AbortOnDropHandle::new(tokio::spawn(health::monitor(self.client.clone(), notifier))));
    }

    async fn ping(&self) -> Result<Health> {
        let network_problem = health::network_problem(&self.client).await?;
        tokio::try_join!(self.name(), self.enforcement())?;
        Ok(Health { network_problem, ..Health::default() })
    }

    async fn set_pod_cidrs(&self, cidrs: &[String]) -> Result<()> {
        let network_config = Some(NetworkConfig { pod_cidr: cidrs.join(",") });
        self.client.call(UpdateRuntimeConfigRequest { runtime_config: Some(RuntimeConfig { network_config }) }).await?;
        Ok(())
    }

    async fn logs(&self, target: &ContainerTarget, options: &LogOptions) -> Result<ByteStream> {
        let path = status::of_container(&self.client, &target.id).await?.log_path;
        let (client, id) = (self.client.clone(), target.id.clone());
        Ok(logs::read(path, options, async move { exits::ended(&client, Kind::Container, &id, drop).await }))
    }

    async fn stats(&self, pods: &[Arc<Pod>], detail: Detail) -> Result<Summary> {
        self.meter.summary(pods, self.enforcement.get().map(Arc::as_ref), detail).await
    }

    async fn container_metrics(&self, pods: &[Arc<Pod>]) -> Result<ByteStream> {
        self.meter.container_metrics(pods, self.enforcement.get().map(Arc::as_ref)).await
    }

    fn metrics(&self) -> String {
        let mut page = Page::default();
        self.client.operations.write(&mut page);
        self.meter.write_volume_metrics(&mut page);
        self.allocation.write_metrics(&mut page);
        page.finish()
    }

    async fn exec(&self, target: &ContainerTarget, command: &[String], stdio: Stdio) -> Result<i32> {
        self.client.engine().ok_or(Error::Unsupported)?.exec(&target.id, command, stdio).await
    }

    async fn attach(&self, target: &ContainerTarget, stdio: Stdio) -> Result<()> {
        self.client.engine().ok_or(Error::Unsupported)?.attach(&target.id, stdio).await
    }

    async fn port_forward(&self, pod: &Pod, port: u16) -> Result<Box<dyn Duplex>> {
        self.client.engine().ok_or(Error::Unsupported)?.port_forward(&self.ready_sandbox(pod)?, port).await
    }

    async fn relay(&self, request: Relay<'_>) -> Result<http::Uri> {
        let answer = match request {
            Relay::Exec(target, command, StreamChoice { stdin, stdout, stderr, tty }) => {
                let (container_id, cmd) = (target.id.to_string(), command.to_vec());
                self.client.call(ExecRequest { container_id, cmd, tty, stdin, stdout, stderr }).await?
            }
            Relay::Attach(target, StreamChoice { stdin, stdout, stderr, tty }) => {
                self.client
                    .call(AttachRequest { container_id: target.id.to_string(), stdin, tty, stdout, stderr })
                    .await?
            }
            Relay::PortForward(pod, ports) => {
                let pod_sandbox_id = self.ready_sandbox(pod)?;
                let port = ports.iter().copied().map(i32::from).collect();
                self.client.call(PortForwardRequest { pod_sandbox_id, port }).await?
            }
        };
        answer.url.parse().map_err(|error| Error::failed(format!("the runtime's streaming URL is invalid: {error}")))
    }
}
