//! The static CPU and memory policies. CPU 0 is reserved, so any machine with two CPUs will do.

use std::fs;

use ferrolet_testbed::{AGENT, Agent};

use crate::{devices, harness::*};

pub const CASES: &[Case] = &[
    case!(exclusive_cpus_leave_the_shared_pool_and_return).alone(),
    case!(a_pod_that_cannot_be_aligned_is_rejected).alone(),
    case!(assignments_survive_restarts_and_swaps).alone(),
    case!(damaged_records_are_rebuilt_from_what_runs).alone().stock_fails("does not start"),
];

const CPU_FILE: &str = "/var/lib/kubelet/cpu_manager_state";
const MEMORY_FILE: &str = "/var/lib/kubelet/memory_manager_state";

/// The policies are in force while this lives. The stock kubelet does not start on another policy's files.
struct Policies<'a>(&'a Test<'a>);

impl<'a> Policies<'a> {
    fn begin(t: &'a Test) -> Result<Self> {
        let policies = Self(t);
        policies.clear()?;
        policies.switch_to(t.agent)?;
        Ok(policies)
    }

    fn switch_to(&self, agent: &Agent) -> Result<()> {
        self.0.cluster.start_agent(&agent.with_config(json!({
            "cpuManagerPolicy": "static",
            "cpuManagerReconcilePeriod": if agent.is_stock() { "1s" } else { "1h" },
            "reservedSystemCPUs": "0",
            "memoryManagerPolicy": "Static",
            "reservedMemory": [{"numaNode": 0, "limits": {"memory": "100Mi"}}],
            "topologyManagerPolicy": "single-numa-node",
        })))
    }

    fn clear(&self) -> Result<()> {
        self.0.cluster.service(AGENT).stop()?;
        let files = [CPU_FILE, MEMORY_FILE].map(|file| self.0.cluster.path(file));
        Ok(files.iter().filter(|file| file.exists()).try_for_each(fs::remove_file)?)
    }
}

impl Drop for Policies<'_> {
    fn drop(&mut self) {
        // If this fails, so does the start of the usual agent.
        self.clear().ok();
    }
}

fn guaranteed(cpu: &str, memory: &str) -> Value {
    json!({"resources": {"limits": {"cpu": cpu, "memory": memory}}})
}

/// The CPUs that the pod's first process may run on.
fn cpus(t: &Test, name: &str) -> Result<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in t.exec(name, "awk '/^Cpus_allowed_list/ {print $2}' /proc/1/status")?.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u32>()?..=last.parse()?);
    }
    Ok(cpus)
}

fn wait_cpus(t: &Test, name: &str, expected: &[u32]) -> Result<()> {
    until(&format!("{name} to run on {expected:?}"), || Ok(cpus(t, name)? == expected))
}

/// What a state file holds for a pod's `main` container.
fn entry(t: &Test, file: &str, pod: &Value) -> Result<Value> {
    Ok(serde_json::from_str::<Value>(&t.cluster.read(file)?)?["entries"][uid(pod)]["main"].take())
}

fn without(all: &[u32], taken: &[u32]) -> Vec<u32> {
    all.iter().copied().filter(|cpu| !taken.contains(cpu)).collect()
}

fn exclusive_cpus_leave_the_shared_pool_and_return(t: &Test) -> Result<()> {
    let _policies = Policies::begin(t)?;
    t.start("shared", json!({}))?;
    let all = cpus(t, "shared")?;
    let node = t.api.get(NODE_PATH)?;
    assert_eq!(node["status"]["allocatable"]["cpu"], (all.len() - 1).to_string());

    let init = container("init", "grep Cpus_allowed_list /proc/1/status", guaranteed("1", "64Mi"));
    let pod = t.start("pinned", merge(sleeping(guaranteed("1", "32Mi")), json!({"initContainers": [init]})))?;
    let own = cpus(t, "pinned")?;
    assert!(own.len() == 1 && own != [0], "{own:?}");
    assert_eq!(words(&t.logs("pinned", "container=init")?)[1], own[0].to_string());
    wait_cpus(t, "shared", &without(&all, &own))?;
    t.start("later", json!({}))?;
    assert_eq!(cpus(t, "later")?, without(&all, &own));

    let (file, unlimited) = if t.has_cgroup_v2() { ("cpu.max", "max") } else { ("cpu/cpu.cfs_quota_us", "-1") };
    assert_eq!(words(&t.exec("pinned", &format!("cat /sys/fs/cgroup/{file}"))?)[0], unlimited);
    let of_pod = format!("{}/{}", t.pod_cgroup(&pod, "cpu"), file.trim_start_matches("cpu/"));
    assert_eq!(words(&t.cluster.read(&of_pod)?)[0], unlimited);

    let halved = json!({"name": "main", "resources": {"requests": {"cpu": "500m"}, "limits": {"cpu": "500m"}}});
    t.patch("pinned/resize", json!({"spec": {"containers": [halved]}}))?;
    t.wait("pinned", "infeasible", |pod| condition(pod, "PodResizePending")["reason"] == "Infeasible")?;

    t.delete("pinned")?;
    t.wait_gone("pinned")?;
    wait_cpus(t, "shared", &all)?;
    wait_cpus(t, "later", &all)
}

fn a_pod_that_cannot_be_aligned_is_rejected(t: &Test) -> Result<()> {
    const RESOURCE: &str = "example.com/aligned";
    let _policies = Policies::begin(t)?;
    // Device 1 is on node 0, and device 0 on none.
    let _plugin = devices::plug(t, RESOURCE, 2)?;
    let asking = |count| sleeping(merge(guaranteed("1", "32Mi"), devices::asking(RESOURCE, count)));
    t.create("scattered", asking(2))?;
    let status = t.wait_phase("scattered", "Failed")?["status"].take();
    assert_eq!(status["reason"], "TopologyAffinityError");
    assert_eq!(status["message"], "Pod was rejected: Resources cannot be allocated with Topology locality");

    t.start("aligned", asking(1))?;
    assert_eq!(t.exec("aligned", "echo $DEVICES")?, "1");
    let reported = devices::resources_of(t, "aligned")?.remove(0);
    assert_eq!(reported.cpu_ids, Vec::from_iter(cpus(t, "aligned")?.into_iter().map(i64::from)));
    assert_eq!(reported.memory[0].size, 32 << 20);
    t.delete("aligned")?;
    t.wait_gone("aligned")
}

fn assignments_survive_restarts_and_swaps(t: &Test) -> Result<()> {
    let (policies, stock) = (Policies::begin(t)?, Agent::stock());
    t.start("shared", json!({}))?;
    let all = cpus(t, "shared")?;

    // Each agent makes an assignment that the other keeps, and then gives back.
    for (name, next) in [("first", [t.agent, &stock]), ("second", [t.agent, t.agent])] {
        let pod = t.start(name, sleeping(guaranteed("1", "32Mi")))?;
        let (own, blocks) = (cpus(t, name)?, entry(t, MEMORY_FILE, &pod)?);
        assert_eq!((&blocks[0]["type"], &blocks[0]["size"]), (&json!("memory"), &json!(32 << 20)));
        let pinned_nodes = t.exec(name, "awk '/^Mems_allowed_list/ {print $2}' /proc/1/status")?;
        assert_eq!(pinned_nodes, blocks[0]["numaAffinity"][0].to_string());
        for agent in next {
            policies.switch_to(agent)?;
            t.start("probe", json!({}))?;
            assert_eq!(cpus(t, "probe")?, without(&all, &own));
            t.delete("probe")?;
            t.wait_gone("probe")?;
            assert_eq!((instances(&t.wait_ready(name)?), cpus(t, name)?), (instances(&pod), own.clone()));
            assert_eq!(entry(t, CPU_FILE, &pod)?, own[0].to_string());
            assert_eq!(entry(t, MEMORY_FILE, &pod)?, blocks);
        }
        t.delete(name)?;
        t.wait_gone(name)?;
        wait_cpus(t, "shared", &all)?;
    }
    Ok(())
}

fn damaged_records_are_rebuilt_from_what_runs(t: &Test) -> Result<()> {
    let policies = Policies::begin(t)?;
    let (shared, pod) = (t.start("shared", json!({}))?, t.start("pinned", sleeping(guaranteed("1", "32Mi")))?);
    let entries = |pod| [CPU_FILE, MEMORY_FILE].map(|file| entry(t, file, pod).ok());
    let before = entries(&pod);
    t.cluster.service(AGENT).kill()?;
    [CPU_FILE, MEMORY_FILE].iter().try_for_each(|file| t.cluster.write(file, "{damaged"))?;
    policies.switch_to(t.agent)?;
    until("the records to be rebuilt", || Ok(entries(&pod) == before))?;
    assert_eq!(entries(&shared), [Some(Value::Null), Some(Value::Null)]);
    assert_eq!(instances(&t.wait_ready("pinned")?), instances(&pod));
    Ok(())
}
