//! One ledger: what is only late is waited for, and nothing is granted twice.

use std::collections::BTreeMap;

use ferrolet_api::fake::Fault;
use ferrolet_sim::{Effect, Script, SimSettings};
use serde_json::json;

use crate::rig::{NODE, READY, Rig, app, condition, cpus, pass, plain, secs, steady, summary, text};

fn slow_to_stop(_: &str, _: u32) -> Script {
    Script { stop_time: secs(10), ..Script::default() }
}

#[tokio::test(start_paused = true)]
async fn a_pod_waits_for_what_a_stopping_pod_holds() {
    for claim in [cpus(8), json!({"ports": [{"containerPort": 80, "hostPort": 80}]})] {
        let rig = Rig::new(slow_to_stop);
        rig.run("old", app(claim.clone(), json!({}))).await;
        rig.delete("old", 30);
        rig.run("new", app(claim, json!({}))).await;
        rig.assert_order(&["old: stopped sandbox 0", "new: prepared"]);
        assert_eq!(rig.elapsed().as_secs(), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn refusals_are_final_and_say_why() {
    let rig = Rig::new(steady);
    let port = json!({"ports": [{"containerPort": 80, "hostPort": 80}], "resources": cpus(6)["resources"]});
    rig.run("holder", app(port.clone(), json!({}))).await;
    let iscsi = json!({"volumes": [{"name": "v", "iscsi": {"iqn": "a", "lun": 0, "targetPortal": "b"}}]});
    for (name, spec, reason, message) in [
        (
            "big",
            app(cpus(3), json!({})),
            "OutOfcpu",
            "Node didn't have enough resource: cpu, requested: 3000, used: 6000, capacity: 8000",
        ),
        (
            "port",
            app(json!({"ports": port["ports"]}), json!({})),
            "NodePorts",
            "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports",
        ),
        (
            "disk",
            app(json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}), iscsi),
            "Unsupported",
            "this node does not support spec.volumes{v}.iscsi",
        ),
    ] {
        rig.create(name, spec);
        let pod = rig.until(name, &format!("Failed {reason}")).await;
        assert_eq!(text(&pod["status"]["message"]), format!("Pod was rejected: {message}"));
        assert_eq!(rig.events(name).await, [format!("Warning {reason}: {message}")]);
    }
    rig.delete("holder", 30);
    rig.restart().await;
    rig.until_empty().await;
    assert_eq!((summary(&rig.get("big")).as_str(), rig.status_writes("big")), ("Failed OutOfcpu", 1));
}

#[tokio::test(start_paused = true)]
async fn no_pod_is_judged_by_a_node_that_has_not_been_read() {
    let rig = Rig::idle(SimSettings::default(), steady);
    rig.api.put(NODE, json!({"metadata": {"labels": {"zone": "near"}}}));
    rig.api.set_faults(|call| if call.path.contains("/nodes") { Fault::Refuse(500) } else { Fault::Serve });
    rig.create("web", app(json!({}), json!({"nodeSelector": {"zone": "near"}})));
    rig.start();
    pass(5).await;
    rig.api.clear_faults();
    rig.until("web", READY).await;
}

#[tokio::test(start_paused = true)]
async fn a_restart_charges_running_pods_first_and_admits_the_rest_by_age() {
    let rig = Rig::new(steady);
    rig.run("z-running", app(cpus(4), json!({}))).await;
    rig.kill().await;
    for name in ["y-older", "x-newer"] {
        pass(2).await;
        rig.create(name, app(cpus(4), json!({})));
    }
    rig.start();
    rig.until("y-older", READY).await;
    rig.until("x-newer", "Failed OutOfcpu").await;
    assert_eq!(rig.past("z-running"), ["Pending", READY]);
}

#[tokio::test(start_paused = true)]
async fn a_critical_pod_preempts_no_more_than_it_must() {
    let rig = Rig::new(slow_to_stop);
    for (name, spec) in [("idle", plain()), ("small", app(cpus(2), json!({}))), ("big", app(cpus(5), json!({})))] {
        rig.run(name, spec).await;
    }
    rig.create("vital", app(cpus(4), json!({"priority": 2_000_000_000})));
    rig.until("big", "Running app#0:running").await;
    assert_eq!(rig.elapsed().as_secs(), 0, "the victim is unready at once");
    rig.until("vital", READY).await;
    let victim = rig.until("big", "Failed Preempting app#0:exit(0)").await;
    assert_eq!(victim["status"]["message"], "Preempted in order to admit critical pod");
    assert_eq!(condition(&victim, "DisruptionTarget")["reason"], "TerminationByKubelet");
    rig.assert_order(&["big: exited app#0 0", "vital: prepared"]);
    assert_eq!([summary(&rig.get("idle")), summary(&rig.get("small"))], [READY, READY]);
}

#[tokio::test(start_paused = true)]
async fn a_deferred_resize_outlasts_a_restart_and_is_granted_when_there_is_room() {
    // The second pod's container has not started, so its status shows no resources in force.
    for container in ["app", "absent"] {
        let rig =
            Rig::new(|name, _| Script { pull_error: (name == "absent").then(|| "no".into()), ..Script::default() });
        let sized = |count| json!({"containers": [{"name": container, "resources": cpus(count)["resources"]}]});
        let allocated = || rig.get("web")["status"]["containerStatuses"][0]["allocatedResources"]["cpu"].clone();
        rig.run("other", app(cpus(5), json!({}))).await;
        rig.create("web", sized(2));
        pass(1).await;
        rig.patch_spec("web", sized(4));
        pass(1).await;
        rig.restart().await;
        pass(5).await;
        assert_eq!(
            (text(&condition(&rig.get("web"), "PodResizePending")["reason"]), allocated()),
            ("Deferred", json!("2"))
        );
        rig.delete("other", 30);
        pass(1).await;
        assert_eq!((condition(&rig.get("web"), "PodResizePending").is_null(), allocated()), (true, json!("4")));
    }
}

/// Plays a scheduler that fills whatever the published state shows as free, while pods end and the agent restarts.
#[tokio::test(start_paused = true)]
async fn under_churn_nothing_that_fits_is_refused_and_nothing_is_granted_twice() {
    for seed in 0..4 {
        let rig = Rig::new(|name, _| Script { run_time: (name == "job").then_some(secs(4)), ..slow_to_stop(name, 0) });
        let (mut random, mut sizes) = (fastrand::Rng::with_seed(seed), BTreeMap::<String, u32>::new());
        for step in 0..80 {
            let holds = |name: &&String| matches!(text(&rig.get(name)["status"]["phase"]), "Pending" | "Running");
            let holders: Vec<&String> = sizes.keys().filter(holds).collect();
            let free = 8 - holders.iter().map(|name| sizes[*name]).sum::<u32>();
            match (random.u8(..10), random.choice(holders)) {
                (0, _) => rig.restart().await,
                // A pod that is forced out while no agent watches leaves no record of what it held.
                (1..=3, Some(name)) => {
                    pass(1).await;
                    let _ = rig.api.delete(&crate::rig::path(name), Some(if random.bool() { 0 } else { 30 }));
                    pass(3).await;
                }
                _ if free > 0 => {
                    let (name, size) = (format!("pod-{step}"), random.u32(1..=free));
                    let container =
                        json!({"name": random.choice(["job", "app"]), "resources": cpus(size)["resources"]});
                    rig.create(&name, json!({"restartPolicy": "Never", "containers": [container]}));
                    sizes.insert(name, size);
                }
                _ => pass(1).await,
            }
        }
        let mut in_use = 0;
        for entry in rig.sim.journal() {
            match entry.effect {
                Effect::Started(_) => in_use += sizes[&*entry.pod.uid],
                Effect::Exited(..) => in_use -= sizes[&*entry.pod.uid],
                _ => {}
            }
            assert!(in_use <= 8, "seed {seed}: {in_use} CPUs are in use at {entry:?}");
        }
        let refused = sizes.keys().find(|name| rig.past(name).iter().any(|past| past.contains("OutOf")));
        assert_eq!((refused, rig.sim.misuse()), (None, vec![]), "seed {seed}");
        assert!(sizes.len() > 10, "seed {seed}: the node stood still");
    }
}
