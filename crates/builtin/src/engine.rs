//! The node's calls, each handed to the module that owns its subject.

use std::{collections::BTreeMap, time::Duration};

use ferrolet_backend::{Duplex, Error, Result, RunOutcome, Stdio, async_trait};
use ferrolet_cri::{Engine, Whereabouts, api::*};
use ferrolet_supervisor::{streams, unreachable};

use crate::{Builtin, container::State, images, unbroken};

const NAME: &str = "ferrolet";

#[async_trait]
impl Engine for Builtin {
    async fn version(&self, _: VersionRequest) -> Result<VersionResponse> {
        Ok(VersionResponse { runtime_name: NAME.into(), runtime_version: env!("CARGO_PKG_VERSION").into() })
    }

    async fn status(&self, _: StatusRequest) -> Result<StatusResponse> {
        let condition = |kind: &str, reason: &str, problem: Option<String>| RuntimeCondition {
            r#type: kind.into(),
            status: problem.is_none(),
            reason: reason.into(),
            message: problem.unwrap_or_default(),
        };
        let network = self.0.network.check().await.err().map(|error| error.to_string());
        let conditions = vec![
            condition("RuntimeReady", "SupervisorNotReady", self.0.supervisor.health().err().map(|it| it.to_string())),
            condition("NetworkReady", "NetworkPluginNotReady", network),
        ];
        Ok(StatusResponse {
            status: Some(RuntimeStatus { conditions }),
            runtime_handlers: self.0.handlers.listed.clone(),
            features: Some(RuntimeFeatures { supplemental_groups_policy: true }),
        })
    }

    async fn update_config(&self, request: UpdateRuntimeConfigRequest) -> Result<Empty> {
        let network = request.runtime_config.and_then(|config| config.network_config).unwrap_or_default();
        self.0.network.set_pod_cidr(&network.pod_cidr);
        Ok(Empty {})
    }

    async fn run_sandbox(&self, request: RunPodSandboxRequest) -> Result<Empty> {
        let core = self.0.clone();
        unbroken(Box::pin(async move { core.run_sandbox(request).await })).await.map(done)
    }

    async fn stop_sandbox(&self, request: StopPodSandboxRequest) -> Result<Empty> {
        let (core, sandbox) = (self.0.clone(), self.0.sandbox(&request.pod_sandbox_id)?);
        unbroken(Box::pin(async move { core.stop_sandbox(&sandbox).await })).await.map(done)
    }

    async fn remove_sandbox(&self, request: RemovePodSandboxRequest) -> Result<Empty> {
        let (core, sandbox) = (self.0.clone(), self.0.sandbox(&request.pod_sandbox_id)?);
        unbroken(Box::pin(async move { core.remove_sandbox(&sandbox).await })).await.map(done)
    }

    async fn list_sandboxes(&self, request: ListPodSandboxRequest) -> Result<ListPodSandboxResponse> {
        let wanted = request.filter.unwrap_or_default().label_selector;
        let near = self.0.sandboxes.near(&wanted);
        let items = near.iter().filter(|it| selects(&wanted, &it.record.config.labels)).map(|it| it.listed());
        Ok(ListPodSandboxResponse { items: items.collect() })
    }

    async fn sandbox_status(&self, request: PodSandboxStatusRequest) -> Result<PodSandboxStatusResponse> {
        let status = Some(self.0.sandbox(&request.pod_sandbox_id)?.status());
        Ok(PodSandboxStatusResponse { status, ..Default::default() })
    }

    async fn create_container(&self, request: CreateContainerRequest) -> Result<CreateContainerResponse> {
        let core = self.0.clone();
        let container_id = unbroken(Box::pin(async move { core.create_container(request).await })).await?;
        Ok(CreateContainerResponse { container_id })
    }

    async fn start_container(&self, request: StartContainerRequest) -> Result<Empty> {
        let (core, container) = (self.0.clone(), self.0.container(&request.container_id)?);
        unbroken(Box::pin(async move { core.start_container(&container).await })).await.map(done)
    }

    async fn stop_container(&self, request: StopContainerRequest) -> Result<Empty> {
        let grace = Duration::from_secs(request.timeout.try_into().unwrap_or(0));
        self.0.stop_container(&*self.0.container(&request.container_id)?, grace).await.map(done)
    }

    async fn remove_container(&self, request: RemoveContainerRequest) -> Result<Empty> {
        let (core, container) = (self.0.clone(), self.0.container(&request.container_id)?);
        unbroken(Box::pin(async move { core.remove_container(&container).await })).await.map(done)
    }

    async fn reopen_log(&self, request: ReopenContainerLogRequest) -> Result<Empty> {
        let container = self.0.running(&request.container_id)?;
        let reopened = self.0.supervisor.reopen_log(&container.home.state).await.map_err(unreachable)?;
        reopened.then_some(Empty {}).ok_or_else(|| Error::failed("the container is not running"))
    }

    async fn update_container(&self, request: UpdateContainerResourcesRequest) -> Result<Empty> {
        let (core, container) = (self.0.clone(), self.0.container(&request.container_id)?);
        let resources = request.linux.unwrap_or_default();
        unbroken(Box::pin(async move { core.resize(&container, resources).await })).await.map(done)
    }

    async fn list_containers(&self, request: ListContainersRequest) -> Result<ListContainersResponse> {
        let wanted = request.filter.unwrap_or_default().label_selector;
        let near = self.0.containers.near(&wanted);
        let selected = near.iter().filter(|it| selects(&wanted, &it.record.lock().status.labels));
        Ok(ListContainersResponse { containers: selected.map(|it| it.listed()).collect() })
    }

    async fn container_status(&self, request: ContainerStatusRequest) -> Result<ContainerStatusResponse> {
        let status = Some(self.0.container(&request.container_id)?.status());
        Ok(ContainerStatusResponse { status, ..Default::default() })
    }

    async fn container_stats(&self, request: ListContainerStatsRequest) -> Result<ListContainerStatsResponse> {
        let mut containers = match request.filter {
            Some(only) => self.0.containers.get(&only.id).into_iter().collect(),
            None => self.0.containers.all(),
        };
        containers.retain(|it| it.pid().is_some());
        Ok(ListContainerStatsResponse { stats: self.0.measure(containers).await })
    }

    async fn list_images(&self, _: ListImagesRequest) -> Result<ListImagesResponse> {
        Ok(ListImagesResponse { images: self.0.images.list().await?.into_iter().map(images::describe).collect() })
    }

    async fn image_status(&self, request: ImageStatusRequest) -> Result<ImageStatusResponse> {
        let found = self.0.images.find(&request.image.unwrap_or_default().image).await?;
        Ok(ImageStatusResponse { image: found.map(images::describe) })
    }

    async fn pull_image(&self, request: PullImageRequest) -> Result<PullImageResponse> {
        Ok(PullImageResponse {
            image_ref: self.0.pull(&request.image.unwrap_or_default().image, request.auth).await?.id,
        })
    }

    async fn remove_image(&self, request: RemoveImageRequest) -> Result<Empty> {
        Ok(self.0.images.remove(&request.image.unwrap_or_default().image).await.map(done)?)
    }

    async fn image_fs_info(&self, _: ImageFsInfoRequest) -> Result<ImageFsInfoResponse> {
        Ok(ImageFsInfoResponse { image_filesystems: vec![self.0.image_usage().await?], ..Default::default() })
    }

    async fn network_changed(&self) {
        self.0.network.changed().await;
    }

    fn whereabouts(&self, id: &str) -> Option<Whereabouts> {
        if let Ok(sandbox) = self.0.sandbox(id) {
            // Dashboards pick a pod's network series by its having an image.
            let (cgroup, image) = (sandbox.cgroup_parent().into(), NAME.into());
            return sandbox.is_ready().then_some(Whereabouts { pid: None, cgroup, image });
        }
        let container = self.0.running(id).ok()?;
        let cgroup = container.record.lock().cgroup.clone();
        Some(Whereabouts { pid: container.pid(), cgroup, image: String::new() })
    }

    async fn ended(&self, id: &str) {
        if let Ok(sandbox) = self.0.sandbox(id) {
            sandbox.ended().await;
        } else if let Ok(container) = self.0.container(id) {
            container.until(|state| matches!(state, State::Created | State::Ended(_))).await;
        }
    }

    async fn run(&self, container: &str, command: &[String], timeout: Option<Duration>) -> Result<RunOutcome> {
        streams::capture(&self.0.commands(container)?, command, timeout).await
    }

    async fn exec(&self, container: &str, command: &[String], stdio: Stdio) -> Result<i32> {
        streams::exec(&self.0.commands(container)?, command, stdio).await
    }

    async fn attach(&self, container: &str, stdio: Stdio) -> Result<()> {
        let container = self.0.running(container)?;
        let (input, terminal) = container.input_and_terminal();
        streams::attach(&self.0.supervisor, &container.home.state, input, terminal, stdio).await
    }

    async fn port_forward(&self, sandbox: &str, port: u16) -> Result<Box<dyn Duplex>> {
        let network = self.0.sandbox(sandbox)?.namespaces().net;
        let connection = ferrolet_cni::connect(network.as_deref(), port).await;
        Ok(Box::new(connection.map_err(|error| Error::failed(format!("cannot connect to port {port}: {error}")))?))
    }
}

fn done((): ()) -> Empty {
    Empty {}
}

fn selects(wanted: &BTreeMap<String, String>, labels: &BTreeMap<String, String>) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}
