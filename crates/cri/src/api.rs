//! The protocol's messages and calls. No message implements `Debug`, since many hold secrets.

pub use self::messages::*;

#[expect(missing_docs, reason = "generated")]
mod messages {
    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));
}

/// A request, which knows its method and the type of its answer.
pub trait Call: prost::Message {
    /// The method's path.
    const PATH: &'static str;
    /// What the runtime answers.
    type Answer: prost::Message + Default;
}

macro_rules! calls {
    ($($service:ident { $($method:ident($request:ident) -> $answer:ident;)* })*) => {$($(
        impl Call for $request {
            const PATH: &'static str = concat!("/runtime.v1.", stringify!($service), "/", stringify!($method));
            type Answer = $answer;
        }
    )*)*};
}

calls! {
    RuntimeService {
        Version(VersionRequest) -> VersionResponse;
        Status(StatusRequest) -> StatusResponse;
        RuntimeConfig(RuntimeConfigRequest) -> RuntimeConfigResponse;
        UpdateRuntimeConfig(UpdateRuntimeConfigRequest) -> Empty;
        RunPodSandbox(RunPodSandboxRequest) -> Empty;
        StopPodSandbox(StopPodSandboxRequest) -> Empty;
        RemovePodSandbox(RemovePodSandboxRequest) -> Empty;
        UpdatePodSandboxResources(UpdatePodSandboxResourcesRequest) -> Empty;
        ListPodSandbox(ListPodSandboxRequest) -> ListPodSandboxResponse;
        PodSandboxStatus(PodSandboxStatusRequest) -> PodSandboxStatusResponse;
        CreateContainer(CreateContainerRequest) -> CreateContainerResponse;
        StartContainer(StartContainerRequest) -> Empty;
        StopContainer(StopContainerRequest) -> Empty;
        RemoveContainer(RemoveContainerRequest) -> Empty;
        ReopenContainerLog(ReopenContainerLogRequest) -> Empty;
        UpdateContainerResources(UpdateContainerResourcesRequest) -> Empty;
        ListContainers(ListContainersRequest) -> ListContainersResponse;
        ContainerStatus(ContainerStatusRequest) -> ContainerStatusResponse;
        ListContainerStats(ListContainerStatsRequest) -> ListContainerStatsResponse;
        ExecSync(ExecSyncRequest) -> ExecSyncResponse;
        Exec(ExecRequest) -> StreamResponse;
        Attach(AttachRequest) -> StreamResponse;
        PortForward(PortForwardRequest) -> StreamResponse;
    }
    ImageService {
        ListImages(ListImagesRequest) -> ListImagesResponse;
        ImageStatus(ImageStatusRequest) -> ImageStatusResponse;
        PullImage(PullImageRequest) -> PullImageResponse;
        RemoveImage(RemoveImageRequest) -> Empty;
        ImageFsInfo(ImageFsInfoRequest) -> ImageFsInfoResponse;
    }
}
