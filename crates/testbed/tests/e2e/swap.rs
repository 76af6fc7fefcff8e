//! Changing between the stock kubelet and the agent under test, on a node with running pods.

use ferrolet_testbed::Agent;

use crate::harness::*;

pub const CASES: &[Case] = &[case!(nothing_restarts).alone()];

/// A pod with a sidecar, a probe, resources and one of each everyday volume.
fn elaborate_pod() -> Value {
    let volumes = json!([
        {"name": "scratch", "emptyDir": {}},
        {"name": "map", "configMap": {"name": "map"}},
        {"name": "secret", "secret": {"secretName": "secret"}},
    ]);
    let mut mounts =
        ["scratch", "map", "secret"].map(|name| json!({"name": name, "mountPath": format!("/{name}")})).to_vec();
    mounts.push(json!({"name": "map", "mountPath": "/sub", "subPath": "key"}));
    let fields = json!({
        "resources": {"requests": {"cpu": "10m"}},
        "volumeMounts": mounts,
        "readinessProbe": probe(json!({"tcpSocket": {"port": 80}})),
    });
    let sidecar = container("side", SLEEP, json!({"restartPolicy": "Always"}));
    let server = running(&format!("echo kept >/scratch/file; httpd; {SLEEP}"), fields);
    merge(server, json!({"initContainers": [sidecar], "volumes": volumes}))
}

fn nothing_restarts(t: &Test) -> Result<()> {
    t.add("configmaps", "map", json!({"data": {"key": "map "}}))?;
    t.add("secrets", "secret", json!({"stringData": {"key": "secret "}}))?;
    let stock = Agent::stock();
    t.cluster.service(ferrolet_testbed::AGENT).stop()?;
    let mirror = t.write_manifest("pod.json", "static", json!({}))?;

    let mut pods: Vec<(String, Value)> = Vec::new();
    let mut static_instances = None;
    for (round, agent) in [&stock, t.agent, &stock, t.agent].into_iter().enumerate() {
        t.cluster.start_agent(agent)?;
        let name = format!("pod-{round}");
        pods.push((name.clone(), t.start(&name, elaborate_pod())?));
        t.let_the_agent_work()?;

        let now = instances(&t.wait_ready(&mirror)?);
        assert_eq!(&now, static_instances.get_or_insert_with(|| now.clone()), "the static pod, in round {round}");
        for (name, before) in &pods {
            assert_eq!(instances(&t.wait_ready(name)?), instances(before), "{name}, in round {round}");
            assert_eq!(t.exec(name, "cat /map/key /secret/key /sub /scratch/file")?, "map secret map kept");
        }
        // Each agent removes a pod that the other started.
        if round >= 2 {
            let (name, pod) = pods.remove(3 - round);
            t.delete(&name)?;
            t.wait_directory_gone(&pod)?;
        }
    }
    Ok(())
}
