//! A runtime inside the agent's own process. It takes the protocol's messages as values, with no socket between.

use std::time::Duration;

use ferrolet_backend::{Duplex, Result, RunOutcome, Stdio, async_trait};

use crate::api::*;

/// Where a sandbox or container that runs can be measured.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Whereabouts {
    /// Its first process. A sandbox need not have one.
    pub pid: Option<i32>,
    /// Its cgroup, by its path from the root.
    pub cgroup: String,
    /// A sandbox's image.
    pub image: String,
}

/// What [`CriRuntime`](crate::CriRuntime) needs of a runtime. A method that takes a request does what the protocol's
/// call of that name does. Any call may be dropped.
#[async_trait]
#[expect(missing_docs, reason = "the protocol defines these calls")]
pub trait Engine: Send + Sync + 'static {
    async fn version(&self, request: VersionRequest) -> Result<VersionResponse>;
    async fn status(&self, request: StatusRequest) -> Result<StatusResponse>;
    async fn update_config(&self, request: UpdateRuntimeConfigRequest) -> Result<Empty>;

    async fn run_sandbox(&self, request: RunPodSandboxRequest) -> Result<Empty>;
    async fn stop_sandbox(&self, request: StopPodSandboxRequest) -> Result<Empty>;
    async fn remove_sandbox(&self, request: RemovePodSandboxRequest) -> Result<Empty>;
    async fn list_sandboxes(&self, request: ListPodSandboxRequest) -> Result<ListPodSandboxResponse>;
    async fn sandbox_status(&self, request: PodSandboxStatusRequest) -> Result<PodSandboxStatusResponse>;

    async fn create_container(&self, request: CreateContainerRequest) -> Result<CreateContainerResponse>;
    async fn start_container(&self, request: StartContainerRequest) -> Result<Empty>;
    async fn stop_container(&self, request: StopContainerRequest) -> Result<Empty>;
    async fn remove_container(&self, request: RemoveContainerRequest) -> Result<Empty>;
    async fn reopen_log(&self, request: ReopenContainerLogRequest) -> Result<Empty>;
    async fn update_container(&self, request: UpdateContainerResourcesRequest) -> Result<Empty>;
    async fn list_containers(&self, request: ListContainersRequest) -> Result<ListContainersResponse>;
    async fn container_status(&self, request: ContainerStatusRequest) -> Result<ContainerStatusResponse>;
    async fn container_stats(&self, request: ListContainerStatsRequest) -> Result<ListContainerStatsResponse>;

    async fn list_images(&self, request: ListImagesRequest) -> Result<ListImagesResponse>;
    async fn image_status(&self, request: ImageStatusRequest) -> Result<ImageStatusResponse>;
    async fn pull_image(&self, request: PullImageRequest) -> Result<PullImageResponse>;
    async fn remove_image(&self, request: RemoveImageRequest) -> Result<Empty>;
    async fn image_fs_info(&self, request: ImageFsInfoRequest) -> Result<ImageFsInfoResponse>;

    /// Returns once the status would say something else of the network than it last did.
    async fn network_changed(&self);

    /// Where a sandbox or container is, if it runs.
    fn whereabouts(&self, id: &str) -> Option<Whereabouts>;

    /// Returns once the status of a sandbox or container shows that it does not run.
    async fn ended(&self, id: &str);

    /// As [`ContainerRuntime::run`](ferrolet_backend::ContainerRuntime::run).
    async fn run(&self, container: &str, command: &[String], timeout: Option<Duration>) -> Result<RunOutcome>;

    /// As [`NodeBackend::exec`](ferrolet_backend::NodeBackend::exec).
    async fn exec(&self, container: &str, command: &[String], stdio: Stdio) -> Result<i32>;

    /// As [`NodeBackend::attach`](ferrolet_backend::NodeBackend::attach).
    async fn attach(&self, container: &str, stdio: Stdio) -> Result<()>;

    /// Connects to a port on a sandbox's loopback.
    async fn port_forward(&self, sandbox: &str, port: u16) -> Result<Box<dyn Duplex>>;
}
