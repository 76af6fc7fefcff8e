//! The life of a machine: joining, shutting down, rebooting and leaving.

use std::time::Duration;

use ferrolet_testbed::AGENT_PORT;

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(shutdown_stops_pods_in_order).alone(),
    case!(pods_return_after_a_reboot).alone(),
    case!(kubeadm_resets_and_joins_again_and_the_certificate_rotates).alone(),
];

fn shutdown_stops_pods_in_order(t: &Test) -> Result<()> {
    let periods = json!({"shutdownGracePeriod": "400s", "shutdownGracePeriodCriticalPods": "100s"});
    t.cluster.start_agent(&t.agent.with_config(periods))?;
    let mirror = t.write_manifest("pod.json", "static", json!({}))?;
    let static_pod = t.wait_ready(&mirror)?;
    // The ordinary pod holds the shutdown until the test lets it go.
    let lingers = format!("trap '{}; exit 0' TERM; sleep 86400 & wait", await_file("go"));
    t.start("ordinary", t.sharing(merge(running(&lingers, json!({})), json!({"terminationGracePeriodSeconds": 300}))))?;
    t.start("critical", json!({"priorityClassName": "system-node-critical"}))?;
    until("logind's lock", || Ok(t.cluster.in_guest("systemd-inhibit --list")?.contains("kubelet")))?;

    let (late, critical, node) = t.cluster.reboot(|| {
        t.wait("ordinary", "unready", |pod| !ready(pod))?;
        t.create("late", json!({}))?;
        let seen = (t.wait_phase("late", "Failed")?, t.get("critical")?, t.api.get(NODE_PATH)?);
        t.give("go")?;
        Ok(seen)
    })?;
    assert_eq!(late["status"]["reason"], "NodeShutdown");
    assert!(ready(&critical), "{}", critical["status"]);
    for name in ["ordinary", "critical"] {
        let pod = t.wait_phase(name, "Failed")?;
        assert_eq!(pod["status"]["reason"], "Terminated", "{name}");
        assert_eq!(condition(&pod, "DisruptionTarget")["reason"], "TerminationByKubelet", "{name}");
        assert_eq!(main_of(&pod)["state"]["terminated"]["exitCode"], 0, "{name}");
    }
    t.wait(&mirror, "running again", |pod| ready(pod) && instances(pod) != instances(&static_pod))?;
    assert_contains(text(&condition(&node, "Ready")["message"]), "node is shutting down");
    let metrics = t.cluster.https(AGENT_PORT)?.get("/metrics")?.success()?;
    let time = |which: &str| {
        let name = format!("kubelet_graceful_shutdown_{which}_time_seconds ");
        metrics.lines().find_map(|line| line.strip_prefix(&name)?.parse::<f64>().ok())
    };
    assert!(Some(0.0) < time("start") && time("start") < time("end"), "{:?} to {:?}", time("start"), time("end"));
    Ok(())
}

fn pods_return_after_a_reboot(t: &Test) -> Result<()> {
    t.add("secrets", "secret", json!({"stringData": {"key": "secret "}}))?;
    let volumes = json!([{"name": "scratch", "emptyDir": {}}, {"name": "secret", "secret": {"secretName": "secret"}}]);
    let mounts = json!([{"name": "scratch", "mountPath": "/scratch"}, {"name": "secret", "mountPath": "/secret"}]);
    let fields = json!({"volumeMounts": mounts, "resources": {"limits": {"memory": "64Mi"}}});
    let init = container("init", "echo -n . >>/scratch/starts", json!({"volumeMounts": mounts}));
    t.start("pod", merge(sleeping(fields), json!({"volumes": volumes, "initContainers": [init]})))?;
    t.start("once", once(json!({})))?;

    t.cluster.reboot(|| Ok(()))?;
    let pod = t.wait("pod", "running again", |pod| restarts(pod) == 1 && ready(pod))?;
    assert_eq!(t.exec("pod", "cat /secret/key /scratch/starts /sys/fs/cgroup/memory.max")?, "secret ..67108864");
    assert!(t.cluster.path(&t.pod_cgroup(&pod, "memory")).exists());
    assert_eq!(restarts(&t.wait("once", "ended", |pod| main_of(pod)["state"]["terminated"].is_object())?), 0);
    let boot = t.cluster.in_guest("cat /proc/sys/kernel/random/boot_id")?;
    t.wait_node("told of the new boot", |node| node["status"]["nodeInfo"]["bootID"] == boot).map(drop)
}

fn kubeadm_resets_and_joins_again_and_the_certificate_rotates(t: &Test) -> Result<()> {
    t.start("old", json!({}))?;
    t.cluster.in_guest("kubeadm reset --force")?;
    let left = "ls -A /var/lib/kubelet; ctr -n k8s.io containers list --quiet; ! grep /var/lib/kubelet /proc/mounts";
    assert_eq!(t.cluster.in_guest(left)?, "");
    t.delete_within("old", 0)?;
    t.api.delete(NODE_PATH)?;

    t.cluster.sign_certificates_for(Duration::from_secs(240))?;
    t.cluster.join()?;
    let state = || {
        let script =
            "readlink /var/lib/kubelet/pki/kubelet-client-current.pem; systemctl show --value -p MainPID kubelet";
        t.cluster.in_guest(script)
    };
    let first = state()?;
    t.cluster.sign_certificates_for(Duration::from_secs(86400))?;
    let pod = t.start("new", json!({}))?;
    until("a new certificate", || Ok(words(&state()?)[0] != words(&first)[0]))?;
    t.let_the_agent_work()?;
    assert_eq!(words(&state()?)[1], words(&first)[1], "the agent was restarted");
    assert_eq!(instances(&t.get("new")?), instances(&pod));
    Ok(())
}
