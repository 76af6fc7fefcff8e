//! The lives of pods, each [explored](explore) under every schedule of kills and lost replies.

use std::time::Duration;

use ferrolet_node::MIRROR_ANNOTATION;
use ferrolet_sim::{Script, Verdicts};
use serde_json::json;

use crate::{
    rig::{READY, Rig, app, condition, cpus, exec, pass, plain, secs, steady, summary},
    schedules::{POD, explore},
};

/// Containers that take long enough to start and stop for each state to be published.
fn unhurried(_: &str, _: u32) -> Script {
    Script { start_time: secs(1), stop_time: secs(1), ..Script::default() }
}

fn stubborn(_: &str, _: u32) -> Script {
    Script { stop_time: Duration::MAX, ..Script::default() }
}

/// Waits for a summary, checks that it lasts, and deletes the pod.
async fn finish(rig: &Rig, expected: &str) {
    rig.until(POD, expected).await;
    pass(15).await;
    assert_eq!(summary(&rig.get(POD)), expected);
    rig.delete(POD, 30);
}

#[test]
fn plain_pod() {
    explore(steady, true, async |rig| {
        let token =
            json!({"name": "kube-api-access-1", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}});
        let mounts = json!({"volumeMounts": [{"name": "kube-api-access-1", "mountPath": "/token"}]});
        rig.create(POD, app(mounts, json!({"volumes": [token]})));
        finish(rig, READY).await;
    });
}

#[test]
fn job() {
    explore(
        |_, _| Script::exits(secs(5), 0),
        false,
        async |rig| {
            rig.create(POD, app(json!({}), json!({"restartPolicy": "Never"})));
            finish(rig, "Succeeded app#0:exit(0)").await;
        },
    );
}

#[test]
fn init_containers() {
    let scripts = |name: &str, attempt| match (name, attempt) {
        ("app", _) => Script::default(),
        ("second", 0) => Script::exits(secs(1), 1),
        _ => Script::exits(secs(1), 0),
    };
    explore(scripts, false, async |rig| {
        rig.create(POD, app(json!({}), json!({"initContainers": [{"name": "first"}, {"name": "second"}]})));
        finish(rig, "Running ready first#0:exit(0) second#1:exit(0) app#0:running").await;
        rig.assert_order(&[
            "pod: exited first#0 0",
            "pod: created second#0",
            "pod: exited second#1 0",
            "pod: created app#0",
        ]);
    });
}

#[test]
fn job_with_sidecars() {
    let scripts =
        |name: &str, attempt| if name == "app" { Script::exits(secs(5), 0) } else { unhurried(name, attempt) };
    explore(scripts, false, async |rig| {
        let sidecars = ["outer", "inner"].map(|name| json!({"name": name, "restartPolicy": "Always"}));
        rig.create(POD, app(json!({}), json!({"restartPolicy": "Never", "initContainers": sidecars})));
        finish(rig, "Succeeded outer#0:exit(0) inner#0:exit(0) app#0:exit(0)").await;
        rig.assert_order(&[
            "pod: started outer#0",
            "pod: started inner#0",
            "pod: created app#0",
            "pod: exited app#0 0",
            "pod: signalled inner#0",
            "pod: exited inner#0 0",
            "pod: signalled outer#0",
        ]);
    });
}

#[test]
fn hooks() {
    explore(
        |_, _| Script { hook_time: secs(2), ..Script::default() },
        false,
        async |rig| {
            rig.create(POD, app(json!({"lifecycle": {"postStart": exec("hello"), "preStop": exec("bye")}}), json!({})));
            rig.until(POD, READY).await;
            let greetings = rig.times(POD, "hook").len();
            finish(rig, READY).await;
            let signalled = rig.until_effect(POD, "signalled").await;
            assert_eq!(rig.times(POD, "hook app#0 hello").len(), greetings);
            assert!(rig.times(POD, "hook app#0 bye")[0] + secs(2) <= signalled);
        },
    );
}

#[test]
fn probes() {
    let scripts = |name: &str, attempt| Script {
        startup: Verdicts::failing().then(secs(1), true),
        liveness: Verdicts::default().then(secs(25), attempt > 0),
        ..unhurried(name, attempt)
    };
    explore(scripts, false, async |rig| {
        let mut probes = json!({"startupProbe": exec("s"), "livenessProbe": exec("l"), "readinessProbe": exec("r")});
        probes["livenessProbe"]["failureThreshold"] = 2.into();
        probes["readinessProbe"]["periodSeconds"] = 30.into();
        rig.create(POD, app(probes, json!({})));
        finish(rig, "Running ready app#1:running").await;
    });
}

#[test]
fn crash_loop() {
    explore(
        |_, attempt| if attempt < 3 { Script::exits(secs(2), 1) } else { Script::default() },
        false,
        async |rig| {
            rig.create(POD, plain());
            finish(rig, "Running ready app#3:running").await;
            assert!(rig.times(POD, "exited app#2")[0] + secs(20) <= rig.times(POD, "started app#3")[0]);
        },
    );
}

#[test]
fn image_change() {
    explore(unhurried, false, async |rig| {
        rig.run(POD, plain()).await;
        rig.patch_spec(POD, app(json!({"image": "app:2"}), json!({})));
        finish(rig, "Running ready app#1:running").await;
        assert_eq!(rig.get(POD)["status"]["containerStatuses"][0]["image"], "app:2");
    });
}

#[test]
fn dead_sandbox() {
    let scripts =
        |name: &str, attempt| if name == "app" { unhurried(name, attempt) } else { Script::exits(secs(1), 0) };
    explore(scripts, false, async |rig| {
        rig.create(POD, app(json!({}), json!({"initContainers": [{"name": "setup"}]})));
        rig.until(POD, "Running ready setup#0:exit(0) app#0:running").await;
        rig.sim.kill_sandbox(POD);
        finish(rig, "Running ready setup#1:exit(0) app#1:running").await;
    });
}

#[test]
fn deadline() {
    explore(unhurried, false, async |rig| {
        rig.create(POD, app(json!({}), json!({"activeDeadlineSeconds": 30})));
        finish(rig, "Failed DeadlineExceeded app#0:exit(0)").await;
    });
}

#[test]
fn delete_with_grace() {
    explore(stubborn, false, async |rig| {
        rig.run(POD, plain()).await;
        let deleted = rig.elapsed();
        rig.delete(POD, 10);
        rig.until(POD, "gone").await;
        assert!(rig.times(POD, "exited app#0 137")[0] >= deleted + secs(10));
        assert_eq!(rig.past(POD).last().unwrap(), "Failed app#0:exit(137)");
    });
}

#[test]
fn force_delete() {
    explore(stubborn, false, async |rig| {
        rig.run(POD, plain()).await;
        let deleted = rig.elapsed();
        rig.delete(POD, 0);
        assert!(rig.until_effect(POD, "exited app#0 137").await < deleted + secs(20));
    });
}

#[test]
fn static_pod_that_changes() {
    explore(unhurried, false, async |rig| {
        for uid in ["pod-1", "pod-2"] {
            rig.set_manifests(&[(POD, uid, app(json!({"readinessProbe": exec("r")}), json!({})))]);
            rig.until_pod(POD, uid, |mirror| {
                mirror["metadata"]["annotations"][MIRROR_ANNOTATION] == uid && summary(mirror) == READY
            })
            .await;
        }
        rig.assert_order(&["pod-1: stopped sandbox 0", "pod-2: made sandbox 0"]);
        rig.set_manifests(&[]);
    });
}

#[test]
fn resize() {
    explore(steady, false, async |rig| {
        rig.run(POD, app(cpus(1), json!({}))).await;
        for (wanted, pending) in [(2, None), (99, Some("Infeasible"))] {
            rig.patch_spec(POD, app(cpus(wanted), json!({})));
            rig.until_pod(POD, "two CPUs", |pod| {
                pod["status"]["containerStatuses"][0]["resources"] == cpus(2)["resources"]
                    && condition(pod, "PodResizePending")["reason"].as_str() == pending
                    && condition(pod, "PodResizeInProgress").is_null()
            })
            .await;
        }
        finish(rig, READY).await;
    });
}

#[test]
fn ephemeral_container() {
    explore(
        |name, _| if name == "debug" { Script::exits(secs(3), 1) } else { Script::default() },
        false,
        async |rig| {
            rig.run(POD, plain()).await;
            rig.patch_spec(POD, json!({"ephemeralContainers": [{"name": "debug", "image": "tools"}]}));
            finish(rig, "Running ready app#0:running debug#0:exit(1)").await;
        },
    );
}
