//! The API server's copy of a status comes to agree with the node, whoever else writes and whatever is lost.

use std::time::Duration;

use ferrolet_api::fake::Fault;
use ferrolet_sim::{self as sim, Op, Script};
use serde_json::json;

use crate::rig::{READY, Rig, app, condition, exec, pass, path, plain, pod, secs, steady, summary, text};

#[tokio::test(start_paused = true)]
async fn a_quick_start_is_written_once_and_a_restart_not_at_all() {
    let rig = Rig::new(steady);
    let before = rig.run("web", app(json!({"startupProbe": exec("s"), "readinessProbe": exec("r")}), json!({}))).await;
    pass(60).await;
    // No probe answers, so only what was published can keep the pod ready.
    rig.spoil("web", Op::Probe, 1, sim::Fault::Delay(secs(30)));
    rig.restart().await;
    pass(60).await;
    assert_eq!((rig.status_writes("web"), rig.get("web")), (1, before));
}

#[tokio::test(start_paused = true)]
async fn a_quick_end_is_written_once_and_a_slow_one_shows_as_unready_first() {
    for (sandbox_stops_in, writes) in [(Duration::from_millis(2), 1), (Duration::from_millis(50), 2)] {
        let rig = Rig::new(steady);
        rig.run("web", plain()).await;
        rig.sim.set_faults(move |call| match call.op {
            Op::Stop => sim::Fault::Delay(Duration::from_millis(20)),
            Op::StopSandbox => sim::Fault::Delay(sandbox_stops_in),
            _ => sim::Fault::Serve,
        });
        let before = rig.status_writes("web");
        rig.delete("web", 30);
        // A real server raises the generation with the deletion.
        rig.patch_spec("web", json!({"tolerations": [{"operator": "Exists"}]}));
        rig.until("web", "gone").await;
        assert_eq!(rig.status_writes("web") - before, writes, "{:?}", rig.past("web"));
    }
}

#[tokio::test(start_paused = true)]
async fn foreign_conditions_survive_and_open_gates() {
    let rig = Rig::new(steady);
    rig.create("web", app(json!({}), json!({"readinessGates": [{"conditionType": "lb"}]})));
    let gated = rig.until("web", "Running app#0:running").await;
    assert_eq!(condition(&gated, "Ready")["reason"], "ReadinessGatesNotReady");

    let foreign = [json!({"type": "lb", "status": "True"}), json!({"type": "DisruptionTarget", "status": "True"})];
    rig.patch_status("web", json!({"conditions": foreign, "resourceClaimStatuses": [{"name": "gpu"}]}));
    rig.until("web", READY).await;
    rig.sim.exit("web", "app", 1);
    let pod = rig.until("web", "Running ready app#1:running").await;
    assert_eq!([condition(&pod, "lb"), condition(&pod, "DisruptionTarget")], [&foreign[0], &foreign[1]]);
    assert_eq!(pod["status"]["resourceClaimStatuses"][0]["name"], "gpu");
}

#[tokio::test(start_paused = true)]
async fn foreign_overwrites_are_put_right() {
    let rig = Rig::new(steady);
    let right = rig.run("web", plain()).await["status"].clone();
    for overwrite in [
        json!({"conditions": [{"type": "Ready", "status": "False", "reason": "NodeNotReady"}]}),
        json!({"conditions": [{"type": "PodResizePending", "status": "True"}]}),
        json!({"phase": "Unknown", "reason": "NodeLost", "message": "no news"}),
        json!({"podIP": "10.9.9.9", "podIPs": [{"ip": "10.9.9.9"}]}),
        json!({"containerStatuses": null, "startTime": null}),
        json!({"initContainerStatuses": right["containerStatuses"]}),
    ] {
        rig.patch_status("web", overwrite.clone());
        pass(1).await;
        assert_eq!(rig.get("web")["status"], right, "{overwrite}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_end_that_another_declares_stands_and_stops_the_pod() {
    let rig = Rig::new(steady);
    rig.run("web", plain()).await;
    rig.patch_status("web", json!({"phase": "Failed", "reason": "Condemned"}));
    rig.until("web", "Failed Condemned app#0:exit(0)").await;
    assert_eq!(rig.past("web").iter().filter(|past| past.starts_with("Running")).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn both_sides_agree_once_the_trouble_is_over() {
    for seed in 0..12 {
        let rig = Rig::new(steady);
        rig.run("web", plain()).await;
        let (mut random, mut fates) = (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(!seed));
        let all = [Fault::Serve, Fault::DropRequest, Fault::LoseReply, Fault::Refuse(500), Fault::Delay(secs(2))];
        rig.api.set_faults(move |_| all[fates.usize(..all.len())]);
        for _ in 0..20 {
            match random.u8(..5) {
                0 => drop(rig.sim.exit("web", "app", 1)),
                1 => rig.patch_status("web", json!({"conditions": [{"type": "Ready", "status": "Unknown"}]})),
                2 => rig.api.cut_watches(),
                3 => rig.api.compact(),
                _ => pass(3).await,
            }
        }
        rig.patch_status("web", json!({"conditions": [{"type": "theirs", "status": "True"}]}));
        rig.api.clear_faults();
        pass(400).await;
        let (pod, restarts) = (rig.get("web"), rig.times("web", "exited").len());
        assert_eq!(summary(&pod), format!("Running ready app#{restarts}:running"), "seed {seed}");
        assert_eq!(condition(&pod, "theirs")["status"], "True", "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn late_calls_never_touch_a_successor_of_the_same_name() {
    for late in ["PATCH", "DELETE"] {
        let rig = Rig::new(|name, _| Script { stop_code: if name == "old" { 7 } else { 0 }, ..Script::default() });
        rig.api.put(&path("web"), pod("web", "first", json!({"containers": [{"name": "old"}]})));
        rig.until("web", "Running ready old#0:running").await;
        // The pod's watch is cut off, so the old pod's calls go on while its successor already has the name.
        rig.api.set_faults(move |call| match call.method == late {
            _ if call.path == "/api/v1/pods" => Fault::Refuse(500),
            true => Fault::Delay(secs(5)),
            false => Fault::Serve,
        });
        rig.delete("web", 30);
        pass(1).await;
        rig.api.cut_watches();
        pass(1).await;
        rig.delete("web", 0);
        let successor = rig.api.put(&path("web"), pod("web", "second", plain()));
        pass(20).await;
        assert_eq!(rig.get("web"), successor, "{late}");

        rig.api.compact();
        rig.api.clear_faults();
        assert_eq!(text(&rig.until("web", READY).await["metadata"]["uid"]), "second");
        rig.until_effect("first", "forgotten").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_image_costs_readiness_only_if_its_run_is_slow_to_come() {
    for (pull_seconds, unready_after) in [(1, None), (60, Some(2))] {
        let rig = Rig::new(steady);
        rig.run("web", plain()).await;
        rig.spoil("web", Op::Pull, 1, sim::Fault::Delay(secs(pull_seconds)));
        rig.patch_spec("web", app(json!({"image": "app:2"}), json!({})));
        let stopped = rig.until_effect("web", "exited app#0 0").await;
        let first = rig.until_pod("web", "a new status", |pod| summary(pod) != READY).await;
        let unready = condition(&first, "Ready")["status"] == "False";
        assert_eq!(unready.then(|| (rig.elapsed() - stopped).as_secs()), unready_after, "{}", summary(&first));
        rig.until("web", "Running ready app#1:running").await;
    }
}
