//! The protocol's messages and calls. No message implements `Debug`, since many hold secrets.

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
}

/// A request, which knows its method and the type of its answer.
pub trait Call: prost::Message + Sized {
    /// The method's path.
    const PATH: &'static str;
    /// What the runtime answers.
    type Answer: prost::Message + Default + 'static;

    /// Hands the request to an engine, if engines take this call.
    fn ask(self, _engine: &dyn Engine) -> BoxFuture<'_, ferrolet_backend::Result<Self::Answer>> {
        Box::pin(async { Err(ferrolet_backend::Error::Unsupported) })
    }
}

macro_rules! calls {
    ($($service:ident { $($method:ident($request:ident) -> $answer:ident $(, $direct:ident)?;)* })*) => {$($(
        impl Call for $request {
            const PATH: &'static str = concat!("/runtime.v1.", stringify!($service), "/", stringify!($method));
            type Answer = $answer;
            $(fn ask(self, engine: &dyn Engine) -> BoxFuture<'_, ferrolet_backend::Result<$answer>> {
                engine.$direct(self)
            })?
        }
    )*)*};
}

calls! {
    RuntimeService {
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
    ImageService {
        ListImages(ListImagesRequest) -> ListImagesResponse, list_images;
        ImageStatus(ImageStatusRequest) -> ImageStatusResponse, image_status;
        PullImage(PullImageRequest) -> PullImageResponse, pull_image;
        RemoveImage(RemoveImageRequest) -> Empty, remove_image;
        ImageFsInfo(ImageFsInfoRequest) -> ImageFsInfoResponse, image_fs_info;
    }
}
