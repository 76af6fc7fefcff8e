use ferrolet_backend::NodeDescription;
use ferrolet_devices::api::{device_plugin::RegisterRequest, pod_resources::*};
use ferrolet_devices_stand_in::{Conduct, DevicePlugin};
use ferrolet_formats::prometheus::Page;
use ferrolet_grpc::Socket;

use super::*;

const GPU: &str = "example.com/gpu";
const CHECKPOINT: &str = "device-plugins/kubelet_internal_checkpoint";
const LIMIT: Duration = Duration::from_secs(60);

fn asking(name: &str, count: usize) -> Pod {
    pod(name, json!({"limits": {GPU: count.to_string()}}), Value::Null)
}

/// The capacity, and how much of it is unhealthy.
fn described(devices: &Devices) -> Option<[usize; 2]> {
    let mut node = NodeDescription::default();
    devices.describe(&mut node);
    Some([node.capacity.get(GPU)?, node.unhealthy.get(GPU)?].map(|amount| amount.0.parse().unwrap()))
}

async fn plug(machine: &Machine, devices: &Devices, count: usize) -> DevicePlugin {
    let plugin = DevicePlugin::start(&machine.path("device-plugins"), GPU, count).unwrap();
    until(|| described(devices) == Some([count, 0])).await;
    plugin
}

fn socket(machine: &Machine, directory: &str) -> Socket {
    Socket::new(machine.path(directory).join("kubelet.sock").to_str().unwrap())
}

#[tokio::test]
async fn a_bad_registration_is_told_why() {
    let machine = Machine::new();
    let devices = machine.start();
    for (version, endpoint, name, cause) in [
        ("v1alpha", "a.sock", GPU, "not supported"),
        ("v1beta1", "../a.sock", GPU, "is not in"),
        ("v1beta1", "a.sock", "cpu", "extended resource"),
        ("v1beta1", "a.sock", "kubernetes.io/gpu", "extended resource"),
        ("v1beta1", "a.sock", "example.com/a b", "extended resource"),
        ("v1beta1", "kubelet.sock", GPU, "Unimplemented"),
    ] {
        let request =
            RegisterRequest { version: version.into(), endpoint: endpoint.into(), resource_name: name.into() };
        assert_fails(socket(&machine, "device-plugins").call(request, LIMIT).await.map_err(Into::into), cause);
    }
    assert_eq!(described(&devices), None);
}

#[tokio::test]
async fn a_lost_plugin_is_awaited_for_five_minutes() {
    let machine = Machine::new();
    let devices = machine.start();
    drop(plug(&machine, &devices, 2).await);
    until(|| described(&devices) == Some([2, 2])).await;
    skip(200).await;
    assert_fails(devices.admit(&asking("pod", 1)), "waiting for the device plugin");
    devices.admit(&asking("pod", 0)).unwrap();

    skip(100).await;
    until(|| described(&devices) == Some([0, 0]) && described(&machine.open()).is_none()).await;
    devices.admit(&asking("pod", 1)).unwrap();
    let _back = plug(&machine, &devices, 3).await;
}

#[tokio::test]
async fn a_call_that_hangs_times_out_and_keeps_its_device() {
    let machine = Machine::new();
    let devices = machine.start();
    let (plugin, pod) = (plug(&machine, &devices, 1).await, asking("pod", 1));
    plugin.set_conduct(Conduct::Hangs);
    let time_passes = async {
        until(|| plugin.count("allocate 0") == 1).await;
        skip(31).await;
    };
    assert_fails(tokio::join!(launch(&devices, &pod), time_passes).0, "Allocate failed");
    assert_fails(launch(&devices, &asking("rival", 1)).await, "0 healthy and free");
    plugin.set_conduct(Conduct::Proper);
    assert_eq!(launch(&devices, &pod).await.unwrap().envs["DEVICES"], "0");

    devices.release("pod").await;
    assert!(machine.open().holders().is_empty());
    assert_eq!(launch(&devices, &asking("rival", 1)).await.unwrap().envs["DEVICES"], "0");
}

#[tokio::test]
async fn a_device_that_does_not_come_back_is_replaced() {
    let (machine, pod) = (Machine::new(), asking("pod", 1));
    let devices = machine.start();
    let plugin = plug(&machine, &devices, 3).await;
    assert_eq!(launch(&devices, &pod).await.unwrap().envs["DEVICES"], "2");
    drop(plugin);

    let devices = machine.start();
    assert_eq!(described(&devices), Some([3, 3]));
    assert_fails(launch(&devices, &pod).await, "waiting for the device plugin");
    let _plugin = plug(&machine, &devices, 2).await;
    assert_eq!(launch(&devices, &pod).await.unwrap().envs["DEVICES"], "1");
}

#[tokio::test]
async fn nothing_is_granted_while_a_holder_is_unknown() {
    let (machine, holder, next) = (Machine::new(), asking("holder", 1), asking("next", 1));
    std::fs::create_dir(machine.path("device-plugins")).unwrap();
    std::fs::write(machine.path(CHECKPOINT), r#"{"Data":{"PodDev"#).unwrap();
    machine.run(&holder);
    let devices = machine.start();
    assert_fails(devices.admit(&next), "waiting for the device plugin");

    let _plugin = plug(&machine, &devices, 2).await;
    devices.reserve(&holder, &holder.containers()[0], None).unwrap();
    assert_fails(launch(&devices, &next).await, "container main of pod holder");
    machine.cluster.pods.lock().clear();
    launch(&devices, &next).await.unwrap();
}

#[tokio::test]
async fn a_plugins_socket_shows_that_the_checkpoint_is_missing() {
    let (machine, pod) = (Machine::new(), asking("pod", 1));
    let _first = machine.start();
    machine.open().admit(&pod).unwrap();
    std::os::unix::net::UnixListener::bind(machine.path("device-plugins/gpu.sock")).unwrap();
    let devices = machine.start();
    assert!(!machine.path("device-plugins/gpu.sock").exists());
    assert_fails(devices.admit(&pod), "waiting for the device plugin");
    skip(300).await;
    devices.admit(&pod).unwrap();
}

#[tokio::test]
async fn a_new_disk_under_an_old_node_waits_for_the_plugins_that_it_may_have_had() {
    for (created, waits) in [(Timestamp::now(), false), (Timestamp::UNIX_EPOCH, true)] {
        let (machine, pod) = (Machine::new(), asking("pod", 1));
        *machine.cluster.node_created.lock() = Some(created);
        let devices = machine.start();
        assert_eq!((devices.admit(&pod).is_err(), launch(&devices, &pod).await.is_err()), (waits, waits));
        machine.start().admit(&pod).unwrap();
    }
}

#[tokio::test]
async fn registrations_and_allocations_are_counted() {
    let machine = Machine::new();
    let devices = machine.start();
    let metrics = || {
        let mut page = Page::default();
        devices.write_metrics(&mut page);
        page.finish()
    };
    assert_eq!(metrics(), "");
    let _plugin = plug(&machine, &devices, 1).await;
    launch(&devices, &asking("pod", 1)).await.unwrap();
    for series in ["registration_total", "alloc_duration_seconds_count"] {
        let line = format!("kubelet_device_plugin_{series}{{resource_name=\"{GPU}\"}} 1\n");
        assert!(metrics().contains(&line), "{}", metrics());
    }
}

#[tokio::test]
async fn pod_resources_show_cpus_and_memory_beside_devices() {
    let (machine, pod) = (Machine::new(), asking("pod", 1));
    let devices = machine.start();
    let _plugin = plug(&machine, &devices, 1).await;
    launch(&devices, &pod).await.unwrap();
    machine.run(&pod);

    let lister = socket(&machine, "pod-resources");
    let held = vec![ContainerDevices { resource_name: GPU.into(), device_ids: vec!["0".into()], topology: None }];
    let topology = Some(Topology { nodes: vec![NumaNode { id: 1 }] });
    let container = ContainerResources {
        name: "main".into(),
        devices: held.clone(),
        cpu_ids: vec![2, 3],
        memory: vec![ContainerMemory { memory_type: "memory".into(), size: 4096, topology }],
        dynamic_resources: Vec::new(),
    };
    let expected = PodResources { name: "pod".into(), namespace: "ns".into(), containers: vec![container] };
    assert_eq!(lister.call(ListRequest {}, LIMIT).await.unwrap().pod_resources, [expected]);
    let all = lister.call(AllocatableRequest {}, LIMIT).await.unwrap();
    assert_eq!((all.devices, all.cpu_ids), (held, vec![1, 2, 3]));
    let absent = GetRequest { pod_name: "pod".into(), pod_namespace: "other".into() };
    assert_fails(lister.call(absent, LIMIT).await.map_err(Into::into), "pod pod in namespace other not found");
}
