//! Quality-of-service classes, their cgroups, and limits, on cgroup v1 and v2.

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(guaranteed_pod_gets_its_limits),
    case!(burstable_pod_sums_its_containers),
    case!(best_effort_pod_comes_last),
    case!(memory_limit_kills),
    case!(pod_pids_limit_applies).alone(),
];

/// What a cgroup is given, in v1's units. `None` is no limit.
#[derive(Debug, PartialEq)]
struct Limits {
    cpu_quota: Option<u64>,
    memory: Option<u64>,
}

/// The limits of the pod's cgroup, or of `child` within it.
fn limits(t: &Test, pod: &Value, child: &str) -> Result<Limits> {
    let read = |controller, v1, v2| {
        let file = if t.has_cgroup_v2() { v2 } else { v1 };
        let content = t.cluster.read(&format!("{}/{child}/{file}", t.pod_cgroup(pod, controller)))?;
        // No limit is spelled `max`, `-1`, or as a number near the largest.
        anyhow::Ok(words(&content)[0].parse().ok().filter(|limit| *limit < 1 << 62))
    };
    Ok(Limits {
        cpu_quota: read("cpu", "cpu.cfs_quota_us", "cpu.max")?,
        memory: read("memory", "memory.limit_in_bytes", "memory.max")?,
    })
}

fn assert_pod_shares(t: &Test, pod: &Value, shares: u64) -> Result<()> {
    let (file, expected) =
        if t.has_cgroup_v2() { ("cpu.weight", 1 + (shares - 2) * 9999 / 262_142) } else { ("cpu.shares", shares) };
    assert_eq!(t.cluster.read(&format!("{}/{file}", t.pod_cgroup(pod, "cpu")))?.trim(), expected.to_string());
    Ok(())
}

fn container_cgroup(t: &Test, pod: &Value) -> String {
    t.runtime_cgroup(t.container_id(pod))
}

fn guaranteed_pod_gets_its_limits(t: &Test) -> Result<()> {
    let pod = t.start("pod", sleeping(json!({"resources": {"limits": {"cpu": "250m", "memory": "64Mi"}}})))?;
    assert_eq!(pod["status"]["qosClass"], "Guaranteed");
    for cgroup in ["", &container_cgroup(t, &pod)] {
        assert_eq!(limits(t, &pod, cgroup)?, Limits { cpu_quota: Some(25_000), memory: Some(64 << 20) });
    }
    assert_pod_shares(t, &pod, 256)
}

fn burstable_pod_sums_its_containers(t: &Test) -> Result<()> {
    let sized =
        |name, limits| container(name, SLEEP, json!({"resources": {"requests": {"cpu": "50m"}, "limits": limits}}));
    let containers =
        [sized("main", json!({"cpu": "500m", "memory": "64Mi"})), sized("other", json!({"memory": "32Mi"}))];
    let pod = t.start("pod", json!({"containers": containers}))?;
    assert_eq!(pod["status"]["qosClass"], "Burstable");
    // One container without a CPU limit leaves the pod without one.
    assert_eq!(limits(t, &pod, "")?, Limits { cpu_quota: None, memory: Some(96 << 20) });
    assert_eq!(
        limits(t, &pod, &container_cgroup(t, &pod))?,
        Limits { cpu_quota: Some(50_000), memory: Some(64 << 20) }
    );
    let score: u32 = t.exec("pod", "cat /proc/1/oom_score_adj")?.parse()?;
    assert!((3..=999).contains(&score), "its OOM score adjustment is {score}");
    assert_pod_shares(t, &pod, 102)
}

fn best_effort_pod_comes_last(t: &Test) -> Result<()> {
    let pod = t.start("pod", json!({}))?;
    assert_eq!(limits(t, &pod, "")?, Limits { cpu_quota: None, memory: None });
    assert_eq!(t.exec("pod", "cat /proc/1/oom_score_adj")?, "1000");
    assert_pod_shares(t, &pod, 2)
}

fn memory_limit_kills(t: &Test) -> Result<()> {
    let script = format!("{}; exec dd if=/dev/zero of=/dev/null bs=200M", await_file("go"));
    t.start("pod", t.sharing(once(running(&script, json!({"resources": {"limits": {"memory": "32Mi"}}})))))?;
    t.give("go")?;
    // Not the reason, OOMKilled: containerd can record the exit before it hears of the kill.
    assert_eq!(main_of(&t.wait_phase("pod", "Failed")?)["state"]["terminated"]["exitCode"], 137);
    Ok(())
}

fn pod_pids_limit_applies(t: &Test) -> Result<()> {
    t.cluster.start_agent(&t.agent.with_config(json!({"podPidsLimit": 321})))?;
    let pod = t.start("pod", json!({}))?;
    assert_eq!(t.cluster.read(&format!("{}/pids.max", t.pod_cgroup(&pod, "pids")))?, "321\n");
    Ok(())
}
