//! What a pod's owner sees, in the kubelet's own words.

use std::time::Duration;

use ferrolet_node::{Error, Failure, Health};
use ferrolet_sim::{Fault, Op, Script, Verdicts};
use serde_json::{Value, json};

use crate::rig::{READY, Rig, app, condition, exec, items, pass, plain, secs, steady, summary, text};

fn state(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]["state"]
}

/// The conditions, as lines such as `Ready=False PodFailed`.
fn conditions(pod: &Value) -> Vec<String> {
    let line = |each: &Value| {
        let [kind, status, reason, message] = ["type", "status", "reason", "message"].map(|field| text(&each[field]));
        format!("{kind}={status} {reason} {message}").trim_end().to_owned()
    };
    items(&pod["status"]["conditions"]).iter().map(line).collect()
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_life_has_the_usual_events() {
    let rig = Rig::new(|_, _| Script { pull_time: Duration::from_millis(1500), ..Script::default() });
    let status = rig.run("web", plain()).await["status"].clone();
    assert_eq!([&status["hostIP"], &status["qosClass"]], ["192.0.2.1", "BestEffort"]);
    assert!(text(&status["containerStatuses"][0]["containerID"]).starts_with("sim://"));
    rig.delete("web", 30);
    assert_eq!(
        rig.events("web").await,
        [
            r#"Normal Pulling: Pulling image "app""#,
            r#"Normal Pulled: Successfully pulled image "app" in 1.5s (1.5s including waiting). Image size: 0 bytes."#,
            "Normal Created: Created container: app",
            "Normal Started: Started container app",
            "Normal Killing: Stopping container app",
        ]
    );
    rig.run("again", plain()).await;
    rig.assert_event("again", r#"Normal Pulled: Container image "app" already present on machine"#).await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_init_container_fails_a_pod_that_never_restarts() {
    let rig = Rig::new(|_, _| Script::exits(secs(5), 3));
    rig.create(
        "job",
        app(json!({}), json!({"restartPolicy": "Never", "initContainers": [{"name": "a"}, {"name": "b"}]})),
    );
    let starting = rig.until("job", "Pending a#0:running b#0:PodInitializing app#0:PodInitializing").await;
    assert_eq!(
        conditions(&starting),
        [
            "PodReadyToStartContainers=True",
            "Initialized=False ContainersNotInitialized containers with incomplete status: [a b]",
            "Ready=False ContainersNotReady containers with unready status: [app]",
            "ContainersReady=False ContainersNotReady containers with unready status: [app]",
            "PodScheduled=True",
        ]
    );
    let failed = rig.until("job", "Failed a#0:exit(3) b#0:PodInitializing app#0:PodInitializing").await;
    assert_eq!(conditions(&failed)[2], "Ready=False PodFailed");
    assert_eq!(failed["status"]["podIP"], starting["status"]["podIP"]);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_container_says_why() {
    let rig = Rig::new(|name, _| match name {
        "crash" => Script::exits(secs(1), 1),
        "absent" => Script { pull_error: Some("not found".into()), ..Script::default() },
        "hook" => Script { hook_code: 1, stop_time: secs(5), ..Script::default() },
        _ => Script::default(),
    });
    for (container, reason, message, event) in [
        (
            json!({"name": "crash"}),
            "CrashLoopBackOff",
            "back-off 10s restarting failed container=crash pod=crash_default(crash)",
            "Warning BackOff: Back-off restarting failed container crash in pod crash_default(crash)",
        ),
        (
            json!({"name": "absent"}),
            "ImagePullBackOff",
            r#"Back-off pulling image "absent": ErrImagePull: not found"#,
            r#"Warning Failed: Failed to pull image "absent": not found"#,
        ),
        (
            json!({"name": "never", "imagePullPolicy": "Never"}),
            "ErrImageNeverPull",
            r#"Container image "never" is not present with pull policy of Never"#,
            "Warning Failed: Error: ErrImageNeverPull",
        ),
        (
            json!({"name": "env", "envFrom": [{"secretRef": {"name": "keys"}}]}),
            "CreateContainerConfigError",
            r#"secret "keys" not found"#,
            r#"Warning Failed: Error: secret "keys" not found"#,
        ),
        (
            json!({"name": "hook", "lifecycle": {"postStart": exec("hello")}}),
            "PostStartHookError",
            "exited with 1",
            "Warning FailedPostStartHook: PostStartHook failed",
        ),
    ] {
        let name = text(&container["name"]);
        rig.create(name, json!({"containers": [container]}));
        let pod = rig.until_pod(name, reason, |pod| state(pod)["waiting"]["reason"] == reason).await;
        assert!(text(&state(&pod)["waiting"]["message"]).contains(message), "{}", state(&pod));
        rig.assert_event(name, event).await;
        rig.delete(name, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pull_error_is_not_shown_once_the_image_is_there() {
    let rig =
        Rig::new(|_, failures| Script { pull_error: (failures == 0).then(|| "busy".into()), ..Script::default() });
    rig.spoil("web", Op::CreateSandbox, usize::MAX, Fault::Fail(Error::failed("no address")));
    rig.create("web", plain());
    rig.until("web", "Pending app#0:ImagePullBackOff").await;
    rig.until("web", "Pending app#0:ContainerCreating").await;
    rig.assert_event("web", "Warning FailedCreatePodSandBox: Failed to create pod sandbox: no address").await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_starts_the_moment_that_what_it_lacks_turns_up() {
    let rig = Rig::new(steady);
    rig.sim.set_health(Health { network_problem: Some("no plugin".into()), ..Health::default() });
    let container =
        json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}], "envFrom": [{"secretRef": {"name": "keys"}}]});
    rig.create("web", app(container, json!({"volumes": [{"name": "v", "configMap": {"name": "settings"}}]})));
    rig.run("host", app(json!({}), json!({"hostNetwork": true}))).await;
    pass(200).await;
    rig.sim.set_health(Health::default());
    pass(100).await;
    rig.api.put("/api/v1/namespaces/default/configmaps/settings", json!({}));
    assert_eq!(rig.until_effect("web", "made sandbox").await.as_secs(), 300);
    pass(99).await;
    let created = rig.elapsed();
    rig.api.put("/api/v1/namespaces/default/secrets/keys", json!({}));
    rig.until("web", READY).await;
    assert!(rig.elapsed() - created < Duration::from_millis(100));
    let missing = r#"Warning FailedMount: MountVolume.SetUp failed for volume "v" : configmap "settings" not found"#;
    rig.assert_event("web", missing).await;
}

#[tokio::test(start_paused = true)]
async fn only_containers_wait_for_files_to_be_written() {
    let rig = Rig::new(steady);
    rig.spoil("web", Op::SetUp, 1, Fault::HangBefore);
    rig.api.put("/api/v1/namespaces/default/configmaps/settings", json!({}));
    let container = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    rig.create("web", app(container, json!({"volumes": [{"name": "v", "configMap": {"name": "settings"}}]})));
    assert_eq!(rig.until_effect("web", "made sandbox").await.as_secs(), 0);
    pass(30).await;
    assert_eq!(rig.sim.facts("web").containers.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn probes_count_failures_in_a_row_and_kill_with_their_own_grace() {
    let rig = Rig::new(|_, _| Script {
        readiness: Verdicts::default().then(secs(5), false),
        liveness: Verdicts::default().then(secs(35), false),
        stop_time: Duration::MAX,
        ..Script::default()
    });
    let mut probes = json!({"livenessProbe": exec("l"), "readinessProbe": exec("r")});
    probes["livenessProbe"]["terminationGracePeriodSeconds"] = 4.into();
    rig.run("web", app(probes, json!({}))).await;
    rig.until("web", "Running app#0:running").await;
    assert_eq!(rig.elapsed().as_secs(), 30);
    assert_eq!(rig.until_effect("web", "started app#1").await.as_secs(), 64);
    rig.assert_event("web", "Normal Killing: Container app failed liveness probe, will be restarted").await;
}

#[tokio::test(start_paused = true)]
async fn sidecars_run_their_hooks_at_once_and_are_signalled_last_in_reverse() {
    let rig = Rig::new(|name, _| Script {
        stop_time: if name == "debug" { Duration::MAX } else { secs(3) },
        startup: Verdicts::failing().then(secs(4), true),
        ..Script::default()
    });
    let outer = json!({"name": "outer", "restartPolicy": "Always", "startupProbe": exec("s"), "lifecycle": {"preStop": exec("bye")}});
    rig.create("web", app(json!({}), json!({"initContainers": [outer, {"name": "inner", "restartPolicy": "Always"}]})));
    assert!(rig.until_effect("web", "started inner").await >= secs(4));
    rig.patch_spec("web", json!({"ephemeralContainers": [{"name": "debug", "image": "tools"}]}));
    rig.until_effect("web", "started debug").await;
    let deleted = rig.elapsed();
    rig.delete("web", 30);
    rig.until("web", "gone").await;
    let after = ["hook outer", "signalled app", "signalled inner", "signalled outer", "exited debug"]
        .map(|line| (rig.times("web", line)[0] - deleted).as_secs());
    assert_eq!(after, [0, 0, 3, 6, 30]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_whose_sandbox_died_is_unready_at_once_and_waits_for_no_neighbour_in_the_next() {
    let rig = Rig::new(|name, attempt| match (name, attempt) {
        ("a", ..5) => Script::exits(secs(1), 1),
        _ => Script { stop_time: secs(10), ..Script::default() },
    });
    rig.create("web", json!({"containers": [{"name": "a"}, {"name": "b"}]}));
    rig.until("web", "Running a#4:CrashLoopBackOff b#0:running").await;
    let died = rig.elapsed();
    rig.sim.kill_sandbox("web");
    pass(1).await;
    assert_eq!(rig.get("web")["status"]["containerStatuses"][1]["ready"], false);
    assert_eq!((rig.until_effect("web", "started b#1").await - died).as_secs(), 10);
    rig.assert_event("web", "Normal SandboxChanged: Pod sandbox changed, it will be killed and re-created.").await;
}

#[tokio::test(start_paused = true)]
async fn a_run_that_vanishes_is_not_taken_for_one_that_never_began() {
    for (policy, expected) in [("Never", "Failed app#0:exit(137)"), ("Always", "Running ready app#1:running")] {
        let rig = Rig::new(steady);
        rig.run("web", app(json!({}), json!({"restartPolicy": policy}))).await;
        rig.kill().await;
        rig.sim.drop_run("web", "app");
        rig.start();
        let status = &rig.until("web", expected).await["status"]["containerStatuses"][0];
        let lost = if policy == "Never" { &status["state"] } else { &status["lastState"] };
        assert_eq!(lost["terminated"]["reason"], "ContainerStatusUnknown");
    }
}

#[tokio::test(start_paused = true)]
async fn an_evicted_pod_loses_its_runs_and_keeps_its_status() {
    let rig = Rig::new(|_, _| Script { stop_time: Duration::MAX, ..Script::default() });
    rig.run("web", plain()).await;
    let failure = Failure { disruption: true, ..Failure::new(Failure::EVICTED, "The node was low on memory") };
    rig.control().evict("web", failure, secs(5)).await;
    assert_eq!(rig.elapsed().as_secs(), 5);
    let evicted = rig.until("web", "Failed Evicted app#0:exit(137)").await;
    assert_eq!(condition(&evicted, "DisruptionTarget")["message"], "The node was low on memory");
    pass(1).await;
    rig.restart().await;
    pass(60).await;
    assert_eq!((rig.get("web"), rig.sim.facts("web")), (evicted, Default::default()));
}

#[tokio::test(start_paused = true)]
async fn the_deadline_counts_from_the_published_start() {
    let rig = Rig::new(steady);
    rig.run("web", app(json!({}), json!({"activeDeadlineSeconds": 100}))).await;
    pass(60).await;
    rig.restart().await;
    assert_eq!(rig.until_effect("web", "signalled").await.as_secs(), 100);
    let message = "Pod was active on the node longer than the specified deadline";
    rig.assert_event("web", &format!("Normal DeadlineExceeded: {message}")).await;
    let pod = rig.get("web");
    assert_eq!(
        (summary(&pod).as_str(), text(&pod["status"]["message"])),
        ("Failed DeadlineExceeded app#0:exit(0)", message)
    );
}
