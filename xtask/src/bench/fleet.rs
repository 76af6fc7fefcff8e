//! What a fleet costs: its memory for each node and pod, and its CPU beside the API server's, with ten scheduled pods a node.

use std::collections::HashMap;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrolet_testbed::object::{ready, text};
use ferrolet_testbed::{ADMIN_KUBECONFIG, API_SERVER, Cluster, until_within};
use serde_json::{Value, json};

use super::run::Run;
use super::usage::{anonymous_mib, process_cpu, resident_mib};

const PODS_PER_NODE: usize = 10;
/// The pods of one ReplicaSet. The scheduler's work for a pod grows with this.
const REPLICAS: usize = 500;
const REPLICA_SETS: &str = "/apis/apps/v1/namespaces/default/replicasets";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
/// Long enough for a lease renewal and a trim of the heap.
const SETTLING: Duration = Duration::from_secs(12);
/// A lease is renewed every ten seconds, so one that is the same after this long has missed a renewal.
const LOOK_PERIOD: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(1800);

/// A thousand nodes or more are held for five minutes, and fewer for one.
pub fn measure(run: &mut Run, nodes: usize) -> Result<()> {
    let program = fs::read_link(format!("/proc/{}/exe", run.agent_pid()?))?.display().to_string();
    // A cluster of its own is quicker to throw away than to empty.
    let cluster = Cluster::up()?;
    // At its usual 50 calls a second, the scheduler would be all that is measured.
    for flag in ["--kube-api-qps=1000", "--kube-api-burst=1000"] {
        cluster.service("scheduler").relaunch_with(flag)?;
    }
    let (service, api_server) = (cluster.service("fleet"), cluster.service(API_SERVER).pid()?);
    let start = |nodes: usize| {
        service.launch([
            &program,
            "fleet",
            &format!("--nodes={nodes}"),
            &format!("--kubeconfig={ADMIN_KUBECONFIG}"),
        ])?;
        // The fleet's own word costs the API server nothing, and is checked below.
        until_within("the nodes", PATIENCE, || Ok(service.log().contains(&format!("nodes: {nodes}/{nodes} Ready"))))?;
        service.pid()
    };
    let first = start(1)?;
    sleep(SETTLING);
    let alone = anonymous_mib(first)?;
    service.stop()?;

    let pods = nodes * PODS_PER_NODE;
    let mut record = |row: &str, unit, value| run.record(&format!("Fleet of {nodes}: {row}"), unit, value);
    let (began, server_at_first) = (Instant::now(), process_cpu(api_server)?);
    let fleet = start(nodes)?;
    let cpu = || anyhow::Ok([process_cpu(fleet)?, process_cpu(api_server)? - server_at_first]);
    record("all nodes Ready", "s", began.elapsed().as_secs_f64());
    sleep(SETTLING);
    let idle = anonymous_mib(fleet)?;
    record("memory for each idle node", "KiB", (idle - alone) * 1024.0 / (nodes - 1).max(1) as f64);

    let began = Instant::now();
    for first in (0..pods).step_by(REPLICAS) {
        cluster.api().create(REPLICA_SETS, &replica_set(&format!("load-{first}"), REPLICAS.min(pods - first)))?;
    }
    until_within("the pods", PATIENCE, || Ok(ready_pods(&cluster)? == pods))?;
    record(&format!("{pods} pods Ready"), "s", began.elapsed().as_secs_f64());

    let starting = cpu()?;
    let holding = Duration::from_mins(if nodes >= 1000 { 5 } else { 1 });
    let missed = hold(&cluster, holding, nodes, pods)?;
    let in_all = cpu()?;
    record(&format!("leases missed in {} min", holding.as_secs() / 60), "count", missed as f64);
    record("memory for each pod", "KiB", (anonymous_mib(fleet)? - idle) * 1024.0 / pods as f64);
    record("resident memory", "MiB", resident_mib(fleet)?);
    record("CPU", "s", in_all[0].as_secs_f64());
    let held = [in_all[0] - starting[0], in_all[1] - starting[1]];
    for (when, [fleet, server]) in [("starting", starting), ("holding", held), ("in all", in_all)] {
        record(&format!("CPU / API server CPU, {when}"), "%", 100.0 * fleet.div_duration_f64(server));
    }
    let ready_nodes = cluster.api().list("/api/v1/nodes")?.iter().filter(|node| ready(node)).count();
    ensure!(ready_nodes == nodes, "only {ready_nodes} nodes are Ready");
    Ok(())
}

/// Requires that the pods stay Ready, and counts the renewals that leases miss.
fn hold(cluster: &Cluster, holding: Duration, nodes: usize, pods: usize) -> Result<usize> {
    let renewals = || {
        let renewal = |lease: &Value| (text(&lease["metadata"]["name"]).to_owned(), lease["spec"]["renewTime"].clone());
        anyhow::Ok(cluster.api().list(LEASES)?.iter().map(renewal).collect::<HashMap<_, _>>())
    };
    let (began, mut earlier, mut missed) = (Instant::now(), renewals()?, 0);
    while began.elapsed() < holding {
        sleep(LOOK_PERIOD);
        let later = renewals()?;
        missed += nodes.saturating_sub(later.iter().filter(|(name, time)| earlier.get(*name) != Some(time)).count());
        earlier = later;
        let ready = ready_pods(cluster)?;
        ensure!(ready == pods, "only {ready} pods stayed Ready");
    }
    Ok(missed)
}

fn ready_pods(cluster: &Cluster) -> Result<usize> {
    let sets = cluster.api().list(REPLICA_SETS)?;
    Ok(sets.iter().filter_map(|set| set["status"]["readyReplicas"].as_u64()).sum::<u64>().try_into()?)
}

fn replica_set(name: &str, replicas: usize) -> Value {
    let container =
        json!({"name": "main", "image": "app:1", "resources": {"requests": {"cpu": "100m", "memory": "100Mi"}}});
    let spec = json!({"containers": [container], "tolerations": [{"key": "kwok.x-k8s.io/node", "operator": "Exists"}]});
    let (labels, metadata) = (json!({"app": name}), json!({"name": name}));
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    json!({"metadata": metadata, "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}})
}
