//! Device plugins, and the pod-resources API.

use std::collections::BTreeSet;

use ferrolet_devices_stand_in::{Conduct, DevicePlugin, call, pod_resources::*};
use ferrolet_testbed::{AGENT, Agent};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(a_container_gets_what_is_allocated),
    case!(a_device_passes_from_pod_to_pod),
    case!(a_faulty_plugin_delays_only_its_pods).stock_fails("admits no pod while a plugin hangs"),
    case!(assignments_outlive_agents_and_plugins).alone(),
    case!(pods_wait_for_their_plugin_after_a_reboot).alone().stock_fails("fails such pods"),
    case!(a_damaged_checkpoint_grants_nothing_twice).alone().stock_fails("forgets who holds what"),
];

const DIRECTORY: &str = "/var/lib/kubelet/device-plugins";
pub const REGISTRY: &str = "/var/lib/kubelet/plugins_registry";
const POD_RESOURCES: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";

/// Starts a plugin, and waits until the node offers its devices.
pub fn plug(t: &Test, resource: &str, count: usize) -> Result<DevicePlugin> {
    let plugin = DevicePlugin::start(&t.cluster.path(DIRECTORY), resource, count)?;
    wait_offered(t, resource, count, count)?;
    Ok(plugin)
}

fn wait_offered(t: &Test, resource: &str, capacity: usize, allocatable: usize) -> Result<()> {
    let is = |list: &Value, count: usize| text(&list[resource]) == count.to_string();
    let offers =
        |node: &Value| is(&node["status"]["capacity"], capacity) && is(&node["status"]["allocatable"], allocatable);
    t.wait_node(&format!("{allocatable} of {capacity} {resource}"), offers).map(drop)
}

pub fn asking(resource: &str, count: usize) -> Value {
    json!({"resources": {"limits": {resource: count.to_string()}}})
}

/// What the pod-resources API says of a pod's containers.
pub fn resources_of(t: &Test, pod: &str) -> Result<Vec<ContainerResources>> {
    let request = GetRequest { pod_name: pod.into(), pod_namespace: t.namespace.clone() };
    let answer = eventually("the pod's resources", || Ok(call(&t.cluster.path(POD_RESOURCES), request.clone())?))?;
    Ok(answer.pod_resources.unwrap_or_default().containers)
}

fn ids(devices: &[ContainerDevices], resource: &str) -> String {
    let of_resource = devices.iter().filter(|devices| devices.resource_name == resource);
    let ids: BTreeSet<_> = of_resource.flat_map(|devices| devices.device_ids.clone()).collect();
    Vec::from_iter(ids).join(",")
}

fn allocatable(t: &Test, resource: &str) -> Result<String> {
    Ok(ids(&call(&t.cluster.path(POD_RESOURCES), AllocatableRequest {})?.devices, resource))
}

fn a_container_gets_what_is_allocated(t: &Test) -> Result<()> {
    const RESOURCE: &str = "example.com/allocated";
    let plugin = plug(t, RESOURCE, 5)?;
    let init = container("init", "echo $DEVICES", asking(RESOURCE, 1));
    let sidecar = container("side", SLEEP, merge(asking(RESOURCE, 1), json!({"restartPolicy": "Always"})));
    t.start("pod", merge(sleeping(asking(RESOURCE, 2)), json!({"initContainers": [sidecar, init]})))?;

    // The plugin's favourites go first, and `main` takes over from the init container that has ended.
    assert_eq!(t.logs("pod", "container=init")?, "3\n");
    let look =
        "echo $DEVICES /dev/stand-in-*; head -c3 /dev/stand-in-2 | wc -c; ls -d /lent/kubernetes; ! touch /lent/a";
    assert_eq!(words(&t.exec("pod", look)?), ["2,3", "/dev/stand-in-2", "/dev/stand-in-3", "3", "/lent/kubernetes"]);
    let calls = ["allocate 4", "allocate 3", "allocate 2,3", "pre-start 4", "pre-start 3", "pre-start 2,3"];
    assert_eq!(calls.map(|call| plugin.count(call)), [1; 6], "{:?}", plugin.calls());

    let listed = call(&t.cluster.path(POD_RESOURCES), ListRequest {})?.pod_resources;
    let listed = listed.iter().filter(|pod| pod.namespace == t.namespace).flat_map(|pod| &pod.containers);
    let held: Vec<_> = listed.clone().map(|it| format!("{}={}", it.name, ids(&it.devices, RESOURCE))).collect();
    assert_eq!(held, ["side=4", "main=2,3"]);
    let on_node_0 = Some(Topology { nodes: vec![NumaNode { id: 0 }] });
    assert!(listed.flat_map(|it| &it.devices).all(|device| device.topology == on_node_0));

    plugin.fail(1);
    wait_offered(t, RESOURCE, 5, 4)?;
    assert_eq!(allocatable(t, RESOURCE)?, "0,2,3,4");
    assert_eq!(t.output("last", running("echo $DEVICES", asking(RESOURCE, 1)))?, "0");
    drop(plugin);
    wait_offered(t, RESOURCE, 5, 0)
}

fn a_device_passes_from_pod_to_pod(t: &Test) -> Result<()> {
    const RESOURCE: &str = "example.com/passed";
    let _plugin = DevicePlugin::start_in_registry(&t.cluster.path(REGISTRY), RESOURCE, 1)?;
    wait_offered(t, RESOURCE, 1, 1)?;
    t.start("holder", sleeping(asking(RESOURCE, 1)))?;
    t.create("greedy", sleeping(asking(RESOURCE, 1)))?;
    t.wait_phase("greedy", "Failed")?;
    t.delete("holder")?;
    t.wait_gone("holder")?;
    // The command line sees the plugin's variable, unless the pod has its own.
    let own = json!({"env": [{"name": "DEVICES", "value": "own $(DEVICES)"}]});
    for (name, more, expected) in [("heir", json!({}), "0, 0"), ("own", own, "own $(DEVICES), own $(DEVICES)")] {
        let spec = running(r#"echo '$(DEVICES),' "$DEVICES""#, merge(asking(RESOURCE, 1), more));
        assert_eq!(t.output(name, spec)?, expected);
    }

    std::fs::remove_file(t.cluster.path(&format!("{REGISTRY}/passed.sock")))?;
    wait_offered(t, RESOURCE, 1, 0)
}

fn a_faulty_plugin_delays_only_its_pods(t: &Test) -> Result<()> {
    const FAULTY: &str = "example.com/faulty";
    const SOUND: &str = "example.com/sound";
    let (faulty, _sound) = (plug(t, FAULTY, 1)?, plug(t, SOUND, 1)?);
    faulty.set_conduct(Conduct::Hangs);
    t.create("patient", sleeping(asking(FAULTY, 1)))?;
    until("the plugin to be asked", || Ok(faulty.count("allocate 0") > 0))?;
    t.start("other", sleeping(asking(SOUND, 1)))?;

    for (conduct, cause) in [(Conduct::Refuses, "out of order"), (Conduct::SaysNothing, "its answer is empty")] {
        faulty.set_conduct(conduct);
        t.wait_event("patient", "WaitingForDevices", cause)?;
    }
    drop(faulty);
    let _mended = plug(t, FAULTY, 1)?;
    t.wait_ready("patient")?;
    assert_eq!(t.exec("patient", "echo $DEVICES")?, "0");
    Ok(())
}

fn assignments_outlive_agents_and_plugins(t: &Test) -> Result<()> {
    const RESOURCE: &str = "example.com/kept";
    let mut plugin = plug(t, RESOURCE, 4)?;
    let mut pods = vec![t.start("pod-3", sleeping(asking(RESOURCE, 1)))?];
    for (id, agent) in [(2, t.agent), (1, &Agent::stock()), (0, t.agent)] {
        t.cluster.start_agent(agent)?;
        if id == 2 {
            drop(plugin);
            plugin = DevicePlugin::start(&t.cluster.path(DIRECTORY), RESOURCE, 4)?;
        }
        until("the plugin to be back", || Ok(allocatable(t, RESOURCE)? == "0,1,2,3"))?;
        wait_offered(t, RESOURCE, 4, 4)?;
        pods.push(t.start(&format!("pod-{id}"), sleeping(asking(RESOURCE, 1)))?);

        for before in &pods {
            let name = text(&before["metadata"]["name"]);
            assert_eq!(instances(&t.wait_ready(name)?), instances(before), "{name}");
            let recorded = ids(&resources_of(t, name)?[0].devices, RESOURCE);
            assert_eq!([format!("pod-{recorded}"), t.exec(name, "echo pod-$DEVICES")?], [name; 2]);
        }
    }
    // The answer that the plugin gave to the other agent serves for a new run.
    t.exec("pod-1", "kill 1").ok();
    t.wait("pod-1", "restarted", |pod| restarts(pod) == 1 && is_running(pod))?;
    assert_eq!(t.exec("pod-1", "echo $DEVICES")?, "1");
    assert_eq!((plugin.count("allocate 1"), plugin.count("pre-start 1")), (1, 2));
    Ok(())
}

fn pods_wait_for_their_plugin_after_a_reboot(t: &Test) -> Result<()> {
    const RESOURCE: &str = "example.com/rebooted";
    let plugin = plug(t, RESOURCE, 2)?;
    let old = t.start("old", sleeping(asking(RESOURCE, 1)))?;
    t.cluster.service(AGENT).kill()?;
    drop(plugin);
    for task in t.runtime_tasks(&old)? {
        t.kill_task(&old, &task)?;
    }
    until("the container to end", || Ok(!t.runtime_tasks(&old)?.iter().any(|task| task == t.container_id(&old))))?;

    t.cluster.start_agent(t.agent)?;
    t.create("new", sleeping(asking(RESOURCE, 1)))?;
    let waiting = format!("waiting for the device plugin of {RESOURCE}");
    assert_eq!(t.wait_stuck("old", &["WaitingForDevices"])?, waiting);
    t.wait("new", "put off", |pod| phase("Pending")(pod) && pod["status"]["message"] == waiting)?;

    let _plugin = plug(t, RESOURCE, 2)?;
    for (name, id) in [("old", "1"), ("new", "0")] {
        t.wait_ready(name)?;
        assert_eq!(t.exec(name, "echo $DEVICES")?, id);
    }
    Ok(())
}

fn a_damaged_checkpoint_grants_nothing_twice(t: &Test) -> Result<()> {
    const RESOURCE: &str = "example.com/forgotten";
    let _plugin = plug(t, RESOURCE, 2)?;
    let holder = t.start("holder", sleeping(asking(RESOURCE, 1)))?;
    t.cluster.service(AGENT).stop()?;
    let checkpoint = format!("{DIRECTORY}/kubelet_internal_checkpoint");
    t.cluster.write(&checkpoint, t.cluster.read(&checkpoint)?.replace(uid(&holder), "another"))?;

    t.cluster.start_agent(t.agent)?;
    t.create("next", sleeping(asking(RESOURCE, 1)))?;
    t.wait_event("next", "WaitingForDevices", "waiting for container main of pod holder")?;
    assert!(t.cluster.path(&format!("{checkpoint}.damaged")).exists());
    assert_eq!(instances(&t.wait_ready("holder")?), instances(&holder));

    // A new run gets devices afresh, and they are on record again.
    t.exec("holder", "kill 1").ok();
    t.wait("holder", "restarted", |pod| restarts(pod) == 1 && is_running(pod))?;
    t.wait_ready("next")?;
    let held = BTreeSet::from([t.exec("holder", "echo $DEVICES")?, t.exec("next", "echo $DEVICES")?]);
    assert_eq!(Vec::from_iter(held), ["0", "1"]);
    Ok(())
}
