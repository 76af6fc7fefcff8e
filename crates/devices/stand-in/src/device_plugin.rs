//! The device plugin.

use std::{
    future::ready,
    io,
    ops::Deref,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ferrolet_devices::api::device_plugin::*;
use ferrolet_grpc::{Router, Socket};
use futures_util::stream;
use tokio::{sync::watch, time::sleep};

use crate::{Controls, Desk, bind};

const POLL: Duration = Duration::from_millis(50);

/// A plugin whose devices are called `0`, `1` and so on. All but `0` are on NUMA node 0, and it prefers the last.
///
/// A container finds its devices in `$DEVICES`, each also as `/dev/stand-in-<id>`, and the node's `/etc` in `/lent`.
pub struct DevicePlugin {
    controls: Controls,
    devices: watch::Sender<Vec<Device>>,
}

impl DevicePlugin {
    /// Starts one that registers on `kubelet.sock` in `directory`, and again whenever its own socket is removed.
    pub fn start(directory: &Path, resource: &str, count: usize) -> io::Result<Self> {
        let (desk, devices) = (Arc::<Desk>::default(), watch::Sender::new(numbered(count)));
        let work = keep_registered(desk.clone(), devices.subscribe(), directory.into(), resource.into());
        Ok(Self { controls: Controls::run(desk, work)?, devices })
    }

    /// Starts one that waits to be found in `plugins_registry`.
    pub fn start_in_registry(registry: &Path, resource: &str, count: usize) -> io::Result<Self> {
        let (desk, devices) = (Arc::<Desk>::default(), watch::Sender::new(numbered(count)));
        let router = desk.introduce(router(&desk, devices.subscribe()), "DevicePlugin", resource, VERSION);
        let socket = registry.join(socket_name(resource));
        let work = async move { bind(&socket).map(|listener| drop(tokio::spawn(router.serve(listener)))) };
        Ok(Self { controls: Controls::run(desk, work)?, devices })
    }

    /// Reports a device as failed.
    pub fn fail(&self, device: usize) {
        self.devices.send_modify(|devices| devices[device].health = "Unhealthy".into());
    }
}

impl Deref for DevicePlugin {
    type Target = Controls;

    fn deref(&self) -> &Controls {
        &self.controls
    }
}

fn numbered(count: usize) -> Vec<Device> {
    let topology = |id| (id > 0).then(|| Topology { nodes: vec![NumaNode { id: 0 }] });
    (0..count).map(|id| Device { id: id.to_string(), health: HEALTHY.into(), topology: topology(id) }).collect()
}

fn socket_name(resource: &str) -> String {
    format!("{}.sock", resource.rsplit('/').next().unwrap_or(resource))
}

async fn keep_registered(
    desk: Arc<Desk>,
    devices: watch::Receiver<Vec<Device>>,
    directory: PathBuf,
    resource_name: String,
) -> io::Result<()> {
    let endpoint = socket_name(&resource_name);
    let (socket, kubelet) = (directory.join(&endpoint), Socket::new(&directory.join("kubelet.sock").to_string_lossy()));
    let request = RegisterRequest { version: VERSION.into(), endpoint, resource_name };
    loop {
        let server = tokio::spawn(router(&desk, devices.clone()).serve(bind(&socket)?));
        let mut registered = false;
        while socket.exists() {
            if !registered && kubelet.call(request.clone(), Duration::from_secs(15)).await.is_ok() {
                registered = true;
                desk.note("registered".into());
            }
            sleep(POLL).await;
        }
        server.abort();
    }
}

fn router(desk: &Arc<Desk>, mut devices: watch::Receiver<Vec<Device>>) -> Router {
    let (allocating, starting) = (desk.clone(), desk.clone());
    devices.mark_changed();
    let list = |mut devices: watch::Receiver<Vec<Device>>| async {
        devices.changed().await.ok()?;
        let list = ListAndWatchResponse { devices: devices.borrow().clone() };
        Some((Ok(list), devices))
    };
    let options = Options { pre_start_required: true, get_preferred_allocation_available: true };
    Router::default()
        .unary(move |_: OptionsRequest| ready(Ok(options)))
        .streaming(move |_: ListAndWatchRequest| stream::unfold(devices.clone(), list))
        .unary(|request: PreferredAllocationRequest| {
            let container_responses = request.container_requests.into_iter().map(prefer).collect();
            ready(Ok(PreferredAllocationResponse { container_responses }))
        })
        .unary(move |request: AllocateRequest| {
            let ids = sorted(request.container_requests.into_iter().flat_map(|devices| devices.ids).collect());
            let answer = AllocateResponse { container_responses: vec![allocation(&ids)] };
            allocating.clone().answer(format!("allocate {}", ids.join(",")), answer)
        })
        .unary(move |request: PreStartContainerRequest| {
            starting.note(format!("pre-start {}", sorted(request.ids).join(",")));
            ready(Ok(Empty {}))
        })
}

fn prefer(Offer { available, must_include, size }: Offer) -> DeviceIds {
    let optional = sorted(available).into_iter().rev().filter(|id| !must_include.contains(id));
    DeviceIds { ids: must_include.iter().cloned().chain(optional).take(size.try_into().unwrap_or(0)).collect() }
}

fn allocation(ids: &[String]) -> Allocation {
    let device = |id| DeviceSpec {
        container_path: format!("/dev/stand-in-{id}"),
        host_path: "/dev/zero".into(),
        permissions: "rw".into(),
    };
    Allocation {
        envs: [("DEVICES".into(), ids.join(","))].into(),
        mounts: vec![Mount { container_path: "/lent".into(), host_path: "/etc".into(), read_only: true }],
        devices: ids.iter().map(device).collect(),
        ..Allocation::default()
    }
}

fn sorted(mut ids: Vec<String>) -> Vec<String> {
    ids.sort();
    ids
}
