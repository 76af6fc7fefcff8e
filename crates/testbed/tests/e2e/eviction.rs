//! Eviction, and the limits that hold pods to what the node has for them. Memory runs short only inside the pods' cgroup.

use std::fs;

use ferrolet_testbed::AGENT;

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(greedy_pod_goes_before_the_kernel_kills).alone().stock_fails("reads memory every ten seconds"),
    case!(storage_limits_evict).alone(),
    case!(pressure_outlives_a_restart).alone().stock_fails("forgets its pressure conditions when it restarts"),
    case!(reserved_cgroups_get_their_limits).alone(),
];

const PODS_MEBIBYTES: u64 = 1024;

/// The path of a file of a cgroup, under its name in this node's version.
fn cgroup_file(t: &Test, controller: &str, cgroup: &str, [v1, v2]: [&str; 2]) -> String {
    match t.has_cgroup_v2() {
        true => format!("/sys/fs/cgroup/{cgroup}/{v2}"),
        false => format!("/sys/fs/cgroup/{controller}/{cgroup}/{v1}"),
    }
}

fn memory_limit(t: &Test, cgroup: &str) -> Result<u64> {
    Ok(t.cluster.read(&cgroup_file(t, "memory", cgroup, ["memory.limit_in_bytes", "memory.max"]))?.trim().parse()?)
}

/// Ends the node's pressure when a case does, since the next agent would keep it up for its own transition period.
struct Relief<'a>(&'a Test<'a>);

impl Drop for Relief<'_> {
    fn drop(&mut self) {
        let is_calm =
            |node: &Value| ["MemoryPressure", "PIDPressure"].iter().all(|it| condition(node, it)["status"] == "False");
        let hasty = self.0.agent.with_config(json!({"evictionPressureTransitionPeriod": "1s"}));
        if let Err(error) = self.0.cluster.start_agent(&hasty).and_then(|()| self.0.wait_node("relieved", is_calm)) {
            eprintln!("the node stays under pressure: {error:#}");
        }
    }
}

fn wait_evicted(t: &Test, name: &str, message: &str) -> Result<Value> {
    let pod = t.wait_phase(name, "Failed")?;
    assert_eq!(pod["status"]["reason"], "Evicted");
    assert_contains(text(&pod["status"]["message"]), message);
    Ok(pod)
}

fn greedy_pod_goes_before_the_kernel_kills(t: &Test) -> Result<()> {
    let _relief = Relief(t);
    let machine: u64 = words(&t.cluster.read("/proc/meminfo")?)[1].parse()?;
    t.cluster.start_agent(&t.agent.with_config(json!({
        "systemReserved": {"memory": format!("{}Ki", machine - (PODS_MEBIBYTES << 10))},
        "evictionHard": {"memory.available": format!("{}Mi", PODS_MEBIBYTES * 3 / 4)},
        "evictionPressureTransitionPeriod": "1h",
    })))?;
    let pods = if t.cluster.has_guest() { "kubepods.slice" } else { "kubepods" };
    until("the pods' cgroup to be limited", || Ok(memory_limit(t, pods)? == PODS_MEBIBYTES << 20))?;

    let neighbour =
        t.start("neighbour", running("mkfifo /tmp/full; exec dd if=/dev/zero bs=32M 1<>/tmp/full", json!({})))?;
    // The kernel would go for the neighbour, as each of these processes is smaller and has asked for memory. They take
    // 2 GiB in all at up to 320 MiB a second, and do not heed a request to stop.
    let eat = "for _ in $(seq 128); do dd if=/dev/zero bs=16M count=1 | sleep 999 & sleep 0.05; done; sleep 999";
    let requests = json!({"resources": {"requests": {"memory": "32Mi"}}});
    t.start("greedy", t.sharing(running(&format!("{}; {eat}", await_file("go")), requests)))?;
    t.give("go")?;

    let greedy =
        wait_evicted(t, "greedy", "The node was low on resource: memory. Threshold quantity: 768Mi, available: ")?;
    assert_contains(text(&greedy["status"]["message"]), "request is 32Mi, has larger consumption of memory. ");
    assert_eq!(condition(&greedy, "DisruptionTarget")["reason"], "TerminationByKubelet");
    t.wait_node("short of memory", |node| condition(node, "MemoryPressure")["status"] == "True")?;

    assert_eq!(t.exec("neighbour", "echo alive")?, "alive");
    assert_eq!(instances(&t.get("neighbour")?), instances(&neighbour));
    Ok(())
}

fn storage_limits_evict(t: &Test) -> Result<()> {
    t.cluster.start_agent(&t.agent.with_config(json!({"volumeStatsAggPeriod": "1s"})))?;
    let writing = |path: &str, fields: Value| {
        let fields = merge(json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}), fields);
        container("main", &format!("dd if=/dev/zero of={path} bs=1M count=3; {SLEEP}"), fields)
    };
    let limited = |limit: &str| json!({"resources": {"limits": {"ephemeral-storage": limit}}});
    for (name, containers, size_limit) in [
        ("within", json!([writing("/v/file", limited("9Mi"))]), "9Mi"),
        ("volume", json!([writing("/v/file", json!({}))]), "1Mi"),
        ("pod", json!([writing("/v/file", limited("2Mi"))]), "9Mi"),
        ("container", json!([writing("/file", limited("1Mi")), container("other", SLEEP, limited("9Mi"))]), "9Mi"),
    ] {
        let volumes = json!([{"name": "v", "emptyDir": {"sizeLimit": size_limit}}]);
        t.create(name, json!({"containers": containers, "volumes": volumes}))?;
    }
    for (name, message) in [
        ("volume", r#"Usage of EmptyDir volume "v" exceeds the limit "1Mi". "#),
        ("pod", "Pod ephemeral local storage usage exceeds the total limit of containers 2Mi. "),
        ("container", r#"Container main exceeded its local ephemeral storage limit "1Mi". "#),
    ] {
        let pod = wait_evicted(t, name, message)?;
        assert_eq!(condition(&pod, "DisruptionTarget"), &Value::Null);
        until("the evicted pod's containers to be removed", || Ok(t.runtime_containers(&pod)?.is_empty()))?;
    }
    assert_eq!(t.wait_ready("within")?["status"]["reason"], Value::Null);
    Ok(())
}

fn pressure_outlives_a_restart(t: &Test) -> Result<()> {
    let _relief = Relief(t);
    let patient = t.agent.with_config(json!({"evictionPressureTransitionPeriod": "1h"}));
    t.cluster.start_agent(&patient.with_config(json!({"evictionHard": {"pid.available": "99.9999%"}})))?;
    let pressed = t.wait_node("short of process ids", |node| condition(node, "PIDPressure")["status"] == "True")?;

    t.cluster.start_agent(&patient)?;
    t.create("refused", json!({}))?;
    wait_evicted(t, "refused", "The node had condition: [PIDPressure]. ")?;
    let node = t.api.get(NODE_PATH)?;
    for field in ["status", "lastTransitionTime"] {
        assert_eq!(condition(&node, "PIDPressure")[field], condition(&pressed, "PIDPressure")[field]);
    }
    Ok(())
}

fn reserved_cgroups_get_their_limits(t: &Test) -> Result<()> {
    let agent = t.agent.with_config(json!({
        "enforceNodeAllocatable": ["pods", "kube-reserved"],
        "kubeReserved": {"memory": "200Mi", "pid": "300"},
        "kubeReservedCgroup": "/reserved",
    }));
    t.cluster.launch_agent(&agent)?;
    until("the agent to refuse a missing cgroup", || Ok(!t.cluster.service(AGENT).is_running()?))?;

    let hierarchies = match t.has_cgroup_v2() {
        true => vec![t.cluster.path("/sys/fs/cgroup")],
        false => fs::read_dir(t.cluster.path("/sys/fs/cgroup"))?.map(|it| Ok(it?.path())).collect::<Result<_>>()?,
    };
    hierarchies.iter().try_for_each(|hierarchy| fs::create_dir_all(hierarchy.join("reserved")))?;
    t.cluster.start_agent(&agent)?;
    assert_eq!(memory_limit(t, "reserved")?, 200 << 20);
    assert_eq!(t.cluster.read(&cgroup_file(t, "pids", "reserved", ["pids.max"; 2]))?, "300\n");
    Ok(())
}
