use ferrolet_rules::timeline::Timeline;
use serde_json::{Value, json};

use super::{Reason::*, *};
use crate::testing::{at, container, evidence, remark, timeline};

/// The pod must wait for exactly `reasons`, and the first must say each of `parts`.
#[track_caller]
fn check(fields: Value, remarks: &[Remark], timeline: Option<Timeline>, reasons: &[Reason], parts: &[&str]) {
    let evidence = evidence(fields, remarks.to_vec(), timeline);
    let waits = waits(&evidence.pod, &evidence.account, at(60));
    assert_eq!(Vec::from_iter(waits.iter().map(|wait| wait.reason)), reasons, "{waits:#?}");
    let Wait { summary, detail, next, .. } = waits[0].clone();
    let said = [summary, detail.unwrap_or_default(), next.unwrap_or_default()].join("\n");
    parts.iter().for_each(|part| assert!(said.contains(part), "no `{part}` in:\n{said}"));
}

fn holds(kind: &str) -> Value {
    json!({"type": kind, "status": "True"})
}

fn waiting(reason: &str, message: &str) -> Value {
    json!({"waiting": {"reason": reason, "message": message}})
}

fn running() -> Value {
    json!({"running": {}})
}

fn exited(code: i32, reason: &str) -> Value {
    json!({"terminated": {"exitCode": code, "reason": reason}})
}

/// A pod with a sandbox, and this status of `app`.
fn with_sandbox(app: Value, spec: Value) -> Value {
    json!({"spec": spec, "status": {"conditions": [holds("PodReadyToStartContainers")], "containerStatuses": [app]}})
}

#[test]
fn the_status_alone_tells_where_a_pod_stands() {
    let unplaced = json!({"type": "PodScheduled", "status": "False", "message": "0/3 nodes are available"});
    let failed =
        |reason: &str, message: &str| json!({"status": {"phase": "Failed", "reason": reason, "message": message}});
    let all_ready = |ready: Value| {
        let app = container("app", running(), true);
        json!({"status": {"conditions": [holds("ContainersReady"), ready], "containerStatuses": [app]}})
    };
    let gated = json!({"type": "Ready", "status": "False", "reason": "ReadinessGatesNotReady", "message": "gate a/b"});
    let lost = container("app", exited(3, "Error"), false);
    for (pod, reason, part) in [
        (json!({"spec": {"nodeName": null, "schedulerName": "mine"}}), Scheduling, "named mine"),
        (json!({"spec": {"nodeName": null}, "status": {"conditions": [unplaced]}}), Scheduling, "0/3 nodes"),
        (json!({"spec": {"nodeName": null, "schedulingGates": [{"name": "quota"}]}}), SchedulingGates, "quota"),
        (json!({}), Node, "n1 has not picked it up"),
        (json!({"status": {"reason": "NotAdmitted", "message": "queue is full"}}), Admission, "queue is full"),
        (failed("OutOfcpu", "Pod was rejected: no cpu"), Rejected, "OutOfcpu"),
        (failed("Evicted", "Pod was rejected: The node had condition"), Rejected, "had condition"),
        (failed("Evicted", "low on memory"), Evicted, "low on memory"),
        (failed("DeadlineExceeded", "too long"), Failed, "DeadlineExceeded"),
        (json!({"status": {"phase": "Failed", "containerStatuses": [lost]}}), Failed, "app exited with 3."),
        (json!({"status": {"phase": "Succeeded"}}), Succeeded, "nothing"),
        (all_ready(holds("Ready")), Ready, "nothing"),
        (all_ready(gated), ReadinessGates, "gate a/b"),
        (all_ready(json!({"type": "Ready", "status": "False"})), Node, "goes silent"),
    ] {
        check(pod, &[], None, &[reason], &[part]);
    }
    check(json!({}), &[], Some(timeline(&[(Stage::Admission, "", 0, None)])), &[Admission], &["make room"]);
    check(json!({}), &[], Some(timeline(&[(Stage::Admission, "", 0, Some(0))])), &[Node], &["its runtime"]);
}

#[test]
fn a_deleted_pod_waits_for_its_containers_its_node_and_its_finalizers() {
    let deleted = |end, grace, finalizers: &[&str], phase: &str, state| {
        json!({
            "metadata": {"deletionTimestamp": at(end), "deletionGracePeriodSeconds": grace, "finalizers": finalizers},
            "status": {"phase": phase, "containerStatuses": [container("app", state, false)]},
        })
    };
    let stuck = [remark("FailedKillPod", None, "the runtime hangs")];
    check(deleted(80, 30, &[], "Running", running()), &[], None, &[Terminating], &["20.0s of grace", "exit: app"]);
    check(
        deleted(50, 30, &["a/b"], "Running", running()),
        &stuck,
        None,
        &[Terminating, Finalizers],
        &["10.0s ago", "hangs"],
    );
    check(deleted(50, 30, &[], "Failed", exited(1, "")), &[], None, &[Terminating], &["volumes"]);
    check(deleted(50, 0, &["a/b"], "Failed", exited(1, "")), &[], None, &[Finalizers], &["a/b"]);
    let evicted = [remark("Evicted", None, "low on disk")];
    check(
        with_sandbox(container("app", running(), false), json!({})),
        &evicted,
        None,
        &[Terminating],
        &["low on disk"],
    );
}

#[test]
fn a_pod_that_is_being_created_waits_for_the_latest_obstacle() {
    let pod = json!({
        "spec": {"volumes": [{"name": "a", "configMap": {"name": "map"}}, {"name": "b", "secret": {"secretName": "key"}}]},
        "status": {"containerStatuses": [container("app", waiting("ContainerCreating", ""), false)]},
    });
    let mount = |name| remark("FailedMount", None, &format!("failed for volume \"{name}\" : no source of {name}"));
    let (network, pulling) = (remark("FailedCreatePodSandBox", None, "no address"), remark("Pulling", Some("app"), ""));
    let open = |stages: &[(Stage, &'static str)]| {
        Some(timeline(&Vec::from_iter(stages.iter().map(|&(stage, name)| (stage, name, 0, None)))))
    };
    for (remarks, timeline, reasons, parts) in [
        (vec![], None, &[Sandbox][..], &["its network"][..]),
        (vec![mount("a"), mount("b")], None, &[Volume], &["source of b", "-n shop secret key"]),
        (vec![mount("a"), mount("b")], open(&[(Stage::Volume, "a")]), &[Volume], &["source of a", "configmap map"]),
        (vec![mount("pv-1")], open(&[(Stage::Volume, "a")]), &[Volume], &["source of pv-1"]),
        (vec![mount("a"), network.clone()], None, &[Sandbox], &["no address"]),
        (vec![network.clone(), pulling], None, &[Pulling], &["app:1"]),
        (vec![network], open(&[(Stage::Sandbox, ""), (Stage::Pull, "app")]), &[Sandbox, Pulling], &["no address"]),
        (vec![remark("NetworkNotReady", None, "no config")], open(&[]), &[Sandbox], &["CNI", "no config"]),
    ] {
        check(pod.clone(), &remarks, timeline, reasons, parts);
    }
    let created = with_sandbox(container("app", waiting("ContainerCreating", ""), false), json!({}));
    check(created.clone(), &[remark("FailedCreatePodSandBox", None, "past")], None, &[Starting], &["being created"]);
    check(created, &[mount("a")], open(&[(Stage::PostStart, "app")]), &[Starting], &["postStart"]);
}

#[test]
fn a_container_says_why_it_is_not_ready() {
    let remarks = [
        remark("Failed", Some("app"), "Failed to pull image \"app:1\": denied"),
        remark("Unhealthy", Some("app"), "Startup probe failed: refused"),
        remark("Unhealthy", Some("app"), "(combined from similar events): Readiness probe failed: 503"),
        remark("Unhealthy", Some("other"), "Readiness probe failed: 404"),
    ];
    let app = |state| container("app", state, false);
    let with = |mut status: Value, field: &str, value| {
        status[field] = value;
        status
    };
    let crashed = |last| with(app(waiting("CrashLoopBackOff", "back-off 40s")), "lastState", last);
    let later = json!({"terminated": {"exitCode": 2, "startedAt": at(30)}});
    for (status, reason, parts) in [
        (app(waiting("ImagePullBackOff", "Back-off")), PullFailed, &["denied", "imagePullSecrets"][..]),
        (app(waiting("ErrImageNeverPull", "not present")), PullFailed, &["not present"]),
        (app(waiting("CreateContainerConfigError", "secret \"s\" not found")), Configuration, &["\"s\" not found"]),
        (app(waiting("RunContainerError", "no such file")), StartFailed, &["no such file"]),
        (crashed(later), Crashing, &["with 2,", "back-off 40s", "-n shop web -c app --previous"]),
        (crashed(exited(137, "OOMKilled")), Crashing, &["137 (OOMKilled)", "memory limit"]),
        (app(exited(137, "Error")), Crashing, &["Startup probe failed"]),
        (with(app(running()), "started", json!(false)), StartupProbe, &["refused"]),
        (app(running()), ReadinessProbe, &["503"]),
    ] {
        let probed = json!({"name": "app", "image": "app:1", "startupProbe": {}, "readinessProbe": {}});
        check(with_sandbox(status, json!({"containers": [probed]})), &remarks, None, &[reason], parts);
    }
    check(with_sandbox(app(exited(0, "")), json!({"restartPolicy": "OnFailure"})), &[], None, &[Exited], &["with 0"]);
}

#[test]
fn nothing_is_said_of_containers_behind_an_init_container() {
    let pod = |sidecar: Value, init: Value| {
        let spec = json!({"initContainers": [{"name": "side", "restartPolicy": "Always", "readinessProbe": {}}, {"name": "init"}]});
        let mut pod = with_sandbox(container("app", waiting("PodInitializing", ""), false), spec);
        pod["status"]["initContainerStatuses"] = json!([sidecar, init]);
        pod
    };
    let (side, init) = (|state, ready| container("side", state, ready), |state, ready| container("init", state, ready));
    let unborn = init(waiting("PodInitializing", ""), false);
    for (pod, reasons, part) in [
        (pod(side(waiting("ErrImagePull", ""), false), unborn), &[PullFailed][..], "Container side"),
        (pod(side(running(), true), init(running(), false)), &[InitContainer], "Init container init is running"),
        (pod(side(running(), false), init(exited(1, ""), false)), &[ReadinessProbe, Crashing], "Container side"),
        (pod(side(running(), true), init(exited(0, ""), true)), &[Starting], "Container app"),
    ] {
        check(pod, &[], None, reasons, &[part]);
    }
}

#[test]
fn a_name_that_is_no_name_stays_out_of_commands() {
    for name in ["x; reboot", "$(id)", "--server=elsewhere"] {
        let pod = json!({
            "spec": {"volumes": [{"name": "a", "configMap": {"name": name}}]},
            "status": {"containerStatuses": [container("app", waiting("ContainerCreating", ""), false)]},
        });
        check(pod, &[], Some(timeline(&[(Stage::Volume, "a", 0, None)])), &[Volume], &["no configmap can have"]);
    }
}

#[test]
fn a_pod_with_a_finished_container_waits_for_the_others() {
    let pod = json!({
        "spec": {"restartPolicy": "Never", "containers": [{"name": "job"}, {"name": "proxy"}]},
        "status": {"containerStatuses": [container("job", exited(0, ""), false), container("proxy", running(), true)]},
    });
    check(pod, &[], None, &[Exited, Exited], &["waits for these to exit: proxy"]);
}
