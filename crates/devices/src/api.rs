//! The three protocols' messages and calls.

/// Device plugins, v1beta1.
#[expect(missing_docs, reason = "generated")]
pub mod device_plugin {
    include!(concat!(env!("OUT_DIR"), "/v1beta1.rs"));

    pub const VERSION: &str = "v1beta1";
    pub const HEALTHY: &str = "Healthy";

    ferrolet_grpc::calls! {
        "v1beta1.Registration" {
            Register(RegisterRequest) -> Empty;
        }
        "v1beta1.DevicePlugin" {
            GetDevicePluginOptions(OptionsRequest) -> Options;
            ListAndWatch(ListAndWatchRequest) -> ListAndWatchResponse;
            GetPreferredAllocation(PreferredAllocationRequest) -> PreferredAllocationResponse;
            Allocate(AllocateRequest) -> AllocateResponse;
            PreStartContainer(PreStartContainerRequest) -> Empty;
        }
    }
}

/// DRA drivers, v1 and v1beta1.
#[expect(missing_docs, reason = "generated")]
pub mod dra {
    include!(concat!(env!("OUT_DIR"), "/dra.rs"));

    /// A version of the service: its name at registration, and the paths of its calls.
    pub struct Service {
        pub name: &'static str,
        pub prepare: &'static str,
        pub unprepare: &'static str,
    }

    /// Newest first.
    pub static SERVICES: [Service; 2] = [
        Service {
            name: "v1.DRAPlugin",
            prepare: <PrepareRequest as ferrolet_grpc::Call>::PATH,
            unprepare: <UnprepareRequest as ferrolet_grpc::Call>::PATH,
        },
        Service {
            name: "v1beta1.DRAPlugin",
            prepare: "/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodePrepareResources",
            unprepare: "/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin/NodeUnprepareResources",
        },
    ];

    ferrolet_grpc::calls! {
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin" {
            NodePrepareResources(PrepareRequest) -> PrepareResponse;
            NodeUnprepareResources(UnprepareRequest) -> UnprepareResponse;
        }
    }
}

/// The pod-resources API, v1.
#[expect(missing_docs, reason = "generated")]
pub mod pod_resources {
    include!(concat!(env!("OUT_DIR"), "/pod_resources.rs"));

    ferrolet_grpc::calls! {
        "v1.PodResourcesLister" {
            List(ListRequest) -> ListResponse;
            Get(GetRequest) -> GetResponse;
            GetAllocatableResources(AllocatableRequest) -> AllocatableResponse;
        }
    }
}
