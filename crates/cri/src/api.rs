//! The protocol's messages and calls. No message implements `Debug`, since many hold secrets.

pub use ferrolet_grpc::Call;
use futures_util::future::BoxFuture;

pub use self::messages::*;
use crate::Engine;

#[expect(missing_docs, reason = "generated")]
mod messages {
    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));
}

impl PodSandboxConfig {
    /// Which namespaces are the pod's own.
    pub fn namespace_options(&self) -> Option<&NamespaceOption> {
        self.linux.as_ref()?.security_context.as_ref()?.namespace_options.as_ref()
    }

    /// The ids of the pod's user namespace, if it has one.
    pub fn id_ranges(&self) -> Option<&UserNamespace> {
        self.namespace_options()?.userns_options.as_ref().filter(|user| user.mode() == NamespaceMode::Pod)
    }

    /// The node's user and group for the root of the pod's user namespace, if it has one.
    pub fn root_ids(&self) -> Option<(u32, u32)> {
        let ranges = self.id_ranges()?;
        let [uid, gid] = [&ranges.uids, &ranges.gids].map(|runs| runs.iter().find(|run| run.container_id == 0));
        Some((uid?.host_id, gid?.host_id))
    }
}

/// A call of this protocol, which a runtime in the agent's own process takes as a value.
pub trait EngineCall: Call<Answer: 'static> + Sized {
    /// Hands the request to an engine, if engines take this call.
    fn ask(self, _engine: &dyn Engine) -> BoxFuture<'_, ferrolet_backend::Result<Self::Answer>> {
        Box::pin(async { Err(ferrolet_backend::Error::Unsupported) })
    }
}

/// [`ferrolet_grpc::calls!`], with the [`Engine`]'s method after each call that has one.
macro_rules! calls {
    ($($service:literal { $($method:ident($request:ty) -> $answer:ty $(, $direct:ident)?;)* })*) => {
        ferrolet_grpc::calls! { $($service { $($method($request) -> $answer;)* })* }
        $($(impl EngineCall for $request {
            $(fn ask(self, engine: &dyn Engine) -> BoxFuture<'_, ferrolet_backend::Result<$answer>> {
                engine.$direct(self)
            })?
        })*)*
    };
}

calls! {
    "runtime.v1.RuntimeService" {
        Version(VersionRequest) -> VersionResponse, version;
        Status(StatusRequest) -> StatusResponse, status;
        RuntimeConfig(RuntimeConfigRequest) -> RuntimeConfigResponse;
        UpdateRuntimeConfig(UpdateRuntimeConfigRequest) -> Empty, update_config;
        RunPodSandbox(RunPodSandboxRequest) -> Empty, run_sandbox;
        StopPodSandbox(StopPodSandboxRequest) -> Empty, stop_sandbox;
        RemovePodSandbox(RemovePodSandboxRequest) -> Empty, remove_sandbox;
        UpdatePodSandboxResources(UpdatePodSandboxResourcesRequest) -> Empty;
        ListPodSandbox(ListPodSandboxRequest) -> ListPodSandboxResponse, list_sandboxes;
        PodSandboxStatus(PodSandboxStatusRequest) -> PodSandboxStatusResponse, sandbox_status;
        CreateContainer(CreateContainerRequest) -> CreateContainerResponse, create_container;
        StartContainer(StartContainerRequest) -> Empty, start_container;
        StopContainer(StopContainerRequest) -> Empty, stop_container;
        RemoveContainer(RemoveContainerRequest) -> Empty, remove_container;
        ReopenContainerLog(ReopenContainerLogRequest) -> Empty, reopen_log;
        UpdateContainerResources(UpdateContainerResourcesRequest) -> Empty, update_container;
        ListContainers(ListContainersRequest) -> ListContainersResponse, list_containers;
        ContainerStatus(ContainerStatusRequest) -> ContainerStatusResponse, container_status;
        ListContainerStats(ListContainerStatsRequest) -> ListContainerStatsResponse, container_stats;
        ExecSync(ExecSyncRequest) -> ExecSyncResponse;
        Exec(ExecRequest) -> StreamResponse;
        Attach(AttachRequest) -> StreamResponse;
        PortForward(PortForwardRequest) -> StreamResponse;
    }
    "runtime.v1.ImageService" {
        ListImages(ListImagesRequest) -> ListImagesResponse, list_images;
        ImageStatus(ImageStatusRequest) -> ImageStatusResponse, image_status;
        PullImage(PullImageRequest) -> PullImageResponse, pull_image;
        RemoveImage(RemoveImageRequest) -> Empty, remove_image;
        ImageFsInfo(ImageFsInfoRequest) -> ImageFsInfoResponse, image_fs_info;
    }
}
