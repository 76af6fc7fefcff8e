//! What the agent depends on fails, and recovers.

use std::fs;

use ferrolet_testbed::{API_SERVER, CNI_CONFIG, CONTAINERD};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(runtime_crash_is_reported_and_restarts_nothing).alone(),
    case!(hung_runtime_is_reported).alone(),
    case!(missing_pod_network_is_reported).alone(),
    case!(pods_are_looked_after_without_the_api_server).alone(),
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
    t.start("ends", t.sharing(once(running(&await_file("go"), json!({})))))?;
    let script = format!("echo >>/out/runs; [ -e /out/go ] || {{ {}; exit 1; }}; {SLEEP}", await_file("go"));
    t.start("restarts", t.sharing(running(&script, json!({}))))?;
    t.wait_lines("runs", 1)?;

    t.cluster.service(API_SERVER).kill()?;
    t.give("go")?;
    t.wait_lines("runs", 2)?;
    t.cluster.service(API_SERVER).start()?;
    t.cluster.wait_for_api_server()?;
    t.wait_phase("ends", "Succeeded")?;
    t.wait("restarts", "restarted", |pod| restarts(pod) == 1 && ready(pod))?;
    t.let_the_agent_work()
}
