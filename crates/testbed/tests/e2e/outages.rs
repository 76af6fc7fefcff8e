//! What the agent depends on fails, and recovers.

use std::cell::OnceCell;
use std::fs;

use ferrolet_testbed::{AGENT, API_SERVER, CNI_CONFIG, CONTAINERD};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(runtime_crash_is_reported_and_restarts_nothing).alone(),
    case!(hung_runtime_is_reported).alone(),
    case!(missing_pod_network_is_reported).alone(),
    case!(pods_are_looked_after_without_the_api_server).alone(),
    case!(pods_are_looked_after_while_the_api_server_is_mute).alone(),
    case!(dead_connections_are_replaced).alone(),
    case!(full_disk_is_reported_and_restarts_nothing).alone().stock_fails("does not start on a full disk"),
    case!(damaged_record_of_static_pods_restarts_nothing).alone(),
];

/// Restarts the agent so that it reports the node's state every second, and gives up on a runtime call sooner.
fn report_promptly(t: &Test) -> Result<()> {
    t.cluster
        .start_agent(&t.agent.with_config(json!({"nodeStatusUpdateFrequency": "1s", "runtimeRequestTimeout": "30s"})))
}

fn wait_not_ready(t: &Test, cause: &str) -> Result<()> {
    let says_why = |node: &Value| text(&condition(node, "Ready")["message"]).contains(cause);
    let node = t.wait_node(&format!("NotReady because of the {cause}"), says_why)?;
    assert_eq!(
        [&condition(&node, "Ready")["status"], &condition(&node, "Ready")["reason"]],
        ["False", "KubeletNotReady"]
    );
    Ok(())
}

fn runtime_crash_is_reported_and_restarts_nothing(t: &Test) -> Result<()> {
    report_promptly(t)?;
    let before = t.start("old", json!({}))?;
    t.cluster.service(CONTAINERD).kill()?;
    t.create("new", json!({}))?;
    wait_not_ready(t, "runtime")?;

    t.cluster.service(CONTAINERD).start()?;
    t.wait_node("Ready", ready)?;
    t.wait_ready("new")?;
    assert_eq!(instances(&t.wait_ready("old")?), instances(&before));
    Ok(())
}

fn hung_runtime_is_reported(t: &Test) -> Result<()> {
    report_promptly(t)?;
    let before = t.start("pod", json!({}))?;
    t.cluster.service(CONTAINERD).freeze()?;
    wait_not_ready(t, "runtime")?;
    t.cluster.service(CONTAINERD).thaw()?;
    t.wait_node("Ready", ready)?;
    // The node controller marked the pod unready with its node, and the agent must put that right.
    assert_eq!(instances(&t.wait_ready("pod")?), instances(&before));
    Ok(())
}

fn missing_pod_network_is_reported(t: &Test) -> Result<()> {
    report_promptly(t)?;
    fs::remove_file(t.cluster.path(CNI_CONFIG))?;
    wait_not_ready(t, "network not ready")?;
    let waits = t.create("waits", json!({}))?;
    t.wait_event("waits", "NetworkNotReady", "")?;
    // This is how a network plugin's own pod gets to run.
    t.create("on-host", json!({"hostNetwork": true}))?;
    t.wait("on-host", "running", is_running)?;
    assert!(t.runtime_containers(&waits)?.is_empty(), "a pod got a sandbox without a network");

    t.cluster.restore_pod_network()?;
    t.wait_node("Ready", ready)?;
    t.wait_ready("waits").map(drop)
}

fn pods_are_looked_after_without_the_api_server(t: &Test) -> Result<()> {
    let server = t.cluster.service(API_SERVER);
    catches_up_after(t, || server.kill(), || server.start())
}

fn pods_are_looked_after_while_the_api_server_is_mute(t: &Test) -> Result<()> {
    let server = t.cluster.service(API_SERVER);
    catches_up_after(t, || server.freeze(), || server.thaw())
}

/// One pod ends and another is restarted during an outage of the API, which shows both afterwards.
fn catches_up_after(t: &Test, begin: impl FnOnce() -> Result<()>, end: impl FnOnce() -> Result<()>) -> Result<()> {
    t.start("ends", t.sharing(once(running(&await_file("go"), json!({})))))?;
    let script = format!("echo >>/out/runs; [ -e /out/go ] || {{ {}; exit 1; }}; {SLEEP}", await_file("go"));
    t.start("restarts", t.sharing(running(&script, json!({}))))?;
    t.wait_lines("runs", 1)?;

    begin()?;
    let restarted = t.give("go").and_then(|()| t.wait_lines("runs", 2));
    end().and(restarted)?;
    t.cluster.wait_for_api_server()?;
    t.wait_phase("ends", "Succeeded")?;
    t.wait("restarts", "restarted", |pod| restarts(pod) == 1 && ready(pod))?;
    t.let_the_agent_work()
}

/// The server is well, but the packets of the agent's open connections are lost, as behind a balancer that has failed over.
fn dead_connections_are_replaced(t: &Test) -> Result<()> {
    let lose_packets = |action: &str, ports: &[String]| {
        let rule = ["INPUT", "-p", "tcp", "-j", "DROP"];
        for side in ports.iter().flat_map(|port| [["--sport", port], ["--dport", port]]) {
            t.cluster.run(t.cluster.command("iptables").args(["-w", action]).args(rule).args(side))?;
        }
        Ok(())
    };
    let (lease, ports) =
        (format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{NODE}"), OnceCell::new());
    let begin = || {
        let found = api_ports(t)?;
        ensure!(!found.is_empty(), "the agent has no connection to the API server");
        lose_packets("-I", ports.get_or_init(|| found))
    };
    // The kernel would go on retransmitting for a quarter of an hour.
    let outcome = catches_up_after(t, begin, || {
        let renewed = t.api.get(&lease)?["spec"]["renewTime"].clone();
        t.api.wait_for(&lease, "renewed", |lease| lease["spec"]["renewTime"] != renewed).map(drop)
    });
    outcome.and(lose_packets("-D", ports.get().map_or(&[], Vec::as_slice)))
}

/// The local ports of the agent's connections to the API server.
fn api_ports(t: &Test) -> Result<Vec<String>> {
    let process = format!("/proc/{}", t.cluster.service(AGENT).pid()?);
    let open: Vec<_> =
        fs::read_dir(format!("{process}/fd"))?.flatten().flat_map(|fd| fs::read_link(fd.path())).collect();
    let table = fs::read_to_string(format!("{process}/net/tcp"))?;
    let own = table.lines().map(words).filter(|row| open.contains(&format!("socket:[{}]", row[9]).into()));
    let port = |address: &str| u16::from_str_radix(address.split_once(':')?.1, 16).ok();
    Ok(own.filter(|row| port(row[2]) == Some(6443)).filter_map(|row| Some(port(row[1])?.to_string())).collect())
}

fn full_disk_is_reported_and_restarts_nothing(t: &Test) -> Result<()> {
    let disk = t.shared("disk");
    let shell = |script: &str| t.cluster.run(t.cluster.command("sh").args(["-ec", script, &disk]));
    // The built-in runtime keeps its images there too.
    shell("mkdir $0; mount -t tmpfs -o size=16m tmpfs $0")?;
    let agent = t
        .agent
        .with_flag(&format!("--root-dir={disk}/root"))
        .with_config(json!({"podLogsDir": format!("{disk}/logs")}));
    t.cluster.start_agent(&agent)?;
    t.add("configmaps", "map", json!({"data": {"key": "old"}}))?;
    let mount = sleeping(json!({"volumeMounts": [{"name": "map", "mountPath": "/map"}]}));
    let spec = merge(mount, json!({"volumes": [{"name": "map", "configMap": {"name": "map"}}]}));
    let before = t.start("old", spec.clone())?;

    shell("! cat /dev/zero >$0/filler")?;
    t.api.patch(&t.path("configmaps/map"), &json!({"data": {"key": "new"}}))?;
    t.create("new", spec)?;
    for pod in ["old", "new"] {
        t.wait_event(pod, "FailedMount", "space left")?;
    }
    assert_eq!(t.exec("old", "cat /map/key")?, "old");
    t.cluster.service(AGENT).kill()?;
    t.cluster.start_agent(&agent)?;

    t.take("disk/filler")?;
    assert_eq!(restarts(&t.wait_ready("new")?), 0);
    until("the update to arrive", || Ok(t.exec("old", "cat /map/key")? == "new"))?;
    assert_eq!(instances(&t.wait_ready("old")?), instances(&before));
    // Only this agent knows where their volumes are.
    t.api.delete(&t.path("pods"))?;
    ["old", "new"].into_iter().try_for_each(|pod| t.wait_gone(pod))?;
    if t.is_builtin() {
        t.cluster.service(AGENT).stop()?;
        t.cluster.run(t.cluster.command(t.agent.program()).args([
            "containers",
            "clear",
            &format!("--root-dir={disk}/root"),
        ]))?;
    }
    Ok(())
}

fn damaged_record_of_static_pods_restarts_nothing(t: &Test) -> Result<()> {
    let mirror = t.write_manifest("pod.json", "static", json!({}))?;
    let before = t.wait_ready(&mirror)?;
    t.cluster.service(AGENT).kill()?;
    t.cluster.write("/var/lib/kubelet/static-pods/file.json", "{damaged")?;
    t.cluster.start_agent(t.agent)?;
    t.let_the_agent_work()?;
    assert_eq!(instances(&t.wait_ready(&mirror)?), instances(&before));
    Ok(())
}
