//! The Node object and its lease.

use anyhow::Context;

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(registers),
    case!(lease_is_renewed),
    case!(registers_with_labels_and_taints).alone(),
    case!(a_host_name_in_capitals_is_the_same_node).alone(),
    case!(others_fields_survive).alone(),
    case!(reservations_reduce_allocatable).alone(),
    case!(pressure_follows_the_thresholds).alone(),
];

const ATTACH_DETACH: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
const PRESSURES: [&str; 3] = ["MemoryPressure", "DiskPressure", "PIDPressure"];

fn registers(t: &Test) -> Result<()> {
    let node = t.wait_node("its disk's size", |node| node["status"]["capacity"]["ephemeral-storage"].is_string())?;
    let (labels, status) = (&node["metadata"]["labels"], &node["status"]);
    assert_eq!([&labels["kubernetes.io/hostname"], &labels["kubernetes.io/os"]], [NODE, "linux"]);
    assert_eq!(labels["kubernetes.io/arch"], status["nodeInfo"]["architecture"]);
    assert_eq!(node["metadata"]["annotations"][ATTACH_DETACH], "true");
    assert_eq!(
        status["addresses"],
        json!([{"type": "InternalIP", "address": NODE_IP}, {"type": "Hostname", "address": NODE}])
    );
    assert_eq!(status["daemonEndpoints"]["kubeletEndpoint"]["Port"], 10250);

    let cpus = t.cluster.read("/proc/cpuinfo")?.lines().filter(|line| line.starts_with("processor")).count();
    assert_eq!(status["capacity"]["cpu"], cpus.to_string());
    let memory: u64 = words(&t.cluster.read("/proc/meminfo")?)[1].parse()?;
    assert_eq!(kibibytes(&status["capacity"]["memory"])?, memory);

    assert_eq!(status["nodeInfo"]["kernelVersion"], t.cluster.read("/proc/sys/kernel/osrelease")?.trim());
    assert_contains(text(&status["nodeInfo"]["kubeletVersion"]), "v1.34.");
    assert_contains(text(&status["nodeInfo"]["containerRuntimeVersion"]), t.runtime_scheme());
    assert_eq!(condition(&node, "Ready")["reason"], "KubeletReady");
    assert_eq!(PRESSURES.map(|kind| &condition(&node, kind)["status"]), ["False"; 3]);
    Ok(())
}

fn kibibytes(quantity: &Value) -> Result<u64> {
    let scaled = |(suffix, shift)| Some(text(quantity).strip_suffix(suffix)?.parse::<u64>().ok()? << shift);
    [("Ki", 0), ("Mi", 10), ("Gi", 20)]
        .into_iter()
        .find_map(scaled)
        .with_context(|| format!("{quantity} is no amount of memory"))
}

fn lease_is_renewed(t: &Test) -> Result<()> {
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{NODE}");
    let first = eventually("the lease", || t.api.get(&path))?;
    let lease = t.api.wait_for(&path, "renewed and owned", |lease| {
        lease["spec"]["renewTime"] != first["spec"]["renewTime"] && lease["metadata"]["ownerReferences"].is_array()
    })?;
    assert_eq!(json!([lease["spec"]["holderIdentity"], lease["spec"]["leaseDurationSeconds"]]), json!([NODE, 40]));
    assert_eq!(lease["metadata"]["ownerReferences"][0]["uid"], uid(&t.api.get(NODE_PATH)?));
    Ok(())
}

fn registers_with_labels_and_taints(t: &Test) -> Result<()> {
    let agent = t.agent.with_flag("--hostname-override=Other").with_flag("--node-labels=pool=blue");
    let agent = agent.with_flag("--register-with-taints=new=yes:NoSchedule").with_flag("--provider-id=test://other");
    t.cluster.launch_agent(&agent.with_flag(&format!("--kubeconfig={}", t.cluster.node_kubeconfig("other")?)))?;
    let node = t.api.wait_for("/api/v1/nodes/other", "Ready", ready);
    t.cluster.service(ferrolet_testbed::AGENT).stop()?;
    t.api.delete("/api/v1/nodes/other")?;

    let node = node?;
    assert_eq!([&node["metadata"]["labels"]["pool"], &node["spec"]["providerID"]], ["blue", "test://other"]);
    assert_eq!(
        entry(&node["spec"]["taints"], "key", "new"),
        &json!({"key": "new", "value": "yes", "effect": "NoSchedule"})
    );
    Ok(())
}

fn a_host_name_in_capitals_is_the_same_node(t: &Test) -> Result<()> {
    let rename = |name: &str| t.cluster.run(t.cluster.command("busybox").args(["hostname", name]));
    rename(&NODE.to_uppercase())?;
    let started = t.cluster.start_agent(t.agent);
    rename(NODE)?;
    started?;
    t.start("pod", json!({})).map(drop)
}

fn others_fields_survive(t: &Test) -> Result<()> {
    let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "value": "1", "effect": "PreferNoSchedule"});
    t.api.patch(NODE_PATH, &json!({"metadata": {"labels": {"team": "red"}}, "spec": {"taints": [taint]}}))?;
    let status =
        json!({"conditions": [{"type": "KernelDeadlock", "status": "False"}], "capacity": {"example.com/dongle": "4"}});
    t.api.patch(&format!("{NODE_PATH}/status"), &json!({"status": status}))?;

    t.cluster.start_agent(&t.agent.with_config(json!({"enableControllerAttachDetach": false, "maxPods": 99})))?;
    let node = t.wait_node("its new capacity", |node| node["status"]["capacity"]["pods"] == "99")?;
    t.api.patch(NODE_PATH, &json!({"spec": {"taints": null}}))?;
    assert!(items(&node["spec"]["taints"]).contains(&taint), "{}", node["spec"]);
    assert_eq!(node["metadata"]["labels"]["team"], "red");
    assert_eq!(condition(&node, "KernelDeadlock")["status"], "False");
    assert!(node["status"]["allocatable"]["example.com/dongle"].is_string(), "{}", node["status"]["allocatable"]);
    assert_eq!(node["metadata"]["annotations"][ATTACH_DETACH], Value::Null);

    t.cluster.start_agent(t.agent)?;
    t.wait_node("the annotation", |node| node["metadata"]["annotations"][ATTACH_DETACH] == "true").map(drop)
}

fn reservations_reduce_allocatable(t: &Test) -> Result<()> {
    let reserved = json!({"maxPods": 98, "kubeReserved": {"cpu": "100m", "memory": "200Mi"}, "systemReserved": {"cpu": "50m", "memory": "300Mi"}});
    t.cluster.start_agent(&t.agent.with_config(reserved))?;
    let node = t.wait_node("its new capacity", |node| node["status"]["capacity"]["pods"] == "98")?;
    let (capacity, allocatable) = (&node["status"]["capacity"], &node["status"]["allocatable"]);
    assert_eq!(allocatable["cpu"], format!("{}m", text(&capacity["cpu"]).parse::<u32>()? * 1000 - 150));
    // The hard eviction threshold is the other 100 MiB.
    assert_eq!(kibibytes(&capacity["memory"])? - kibibytes(&allocatable["memory"])?, 600 << 10);
    Ok(())
}

fn pressure_follows_the_thresholds(t: &Test) -> Result<()> {
    let prompt =
        t.agent.with_config(json!({"nodeStatusUpdateFrequency": "1s", "evictionPressureTransitionPeriod": "1s"}));
    let all_are = |wanted: &'static str| {
        move |node: &Value| PRESSURES.iter().all(|kind| condition(node, kind)["status"] == wanted)
    };
    // No machine in use has this much of anything free.
    let unreachable = json!({"memory.available": "99.9%", "nodefs.available": "99.9999%", "pid.available": "99.9999%"});
    t.cluster.start_agent(&prompt.with_config(json!({"evictionHard": unreachable})))?;
    let pressed = t.wait_node("under pressure", all_are("True"));
    t.cluster.start_agent(&prompt)?;
    t.wait_node("relieved", all_are("False"))?;
    assert_eq!(condition(&pressed?, "MemoryPressure")["reason"], "KubeletHasInsufficientMemory");
    Ok(())
}
