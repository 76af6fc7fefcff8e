//! A pod's life from creation to its end: status, restarts, init containers, sidecars and start hooks.

use ferrolet_testbed::images::BUSYBOX;

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(deployment_rolls_out),
    case!(job_completes),
    case!(status_is_whole),
    case!(failure_keeps_its_code_and_message),
    case!(message_falls_back_to_the_log),
    case!(crash_loop_backs_off),
    case!(on_failure_restarts_until_success),
    case!(always_restarts_after_success),
    case!(missing_command_says_why),
    case!(init_containers_run_in_order),
    case!(failed_init_container_fails_the_pod),
    case!(failed_init_container_is_retried),
    case!(sidecar_starts_first_and_stops_last),
    case!(sidecar_restarts_and_does_not_hold_a_job),
    case!(post_start_hook_holds_the_next_container),
    case!(failed_post_start_hook_kills_the_container),
    case!(deadline_ends_the_pod),
    case!(dead_sandbox_is_replaced),
];

fn deployment_rolls_out(t: &Test) -> Result<()> {
    t.kubectl(&["create", "deployment", "web", "--image", BUSYBOX, "--replicas=2", "--", "sh", "-c", SLEEP])?;
    t.kubectl(&["rollout", "status", "deployment/web"])?;
    t.kubectl(&["set", "env", "deployment/web", "ROUND=2"])?;
    t.kubectl(&["rollout", "status", "deployment/web"])?;
    until("only the new pods to remain", || Ok(t.api.list(&t.path("pods"))?.len() == 2))?;
    assert_eq!(t.kubectl(&["exec", "deployment/web", "--", "sh", "-c", "echo $ROUND"])?, "2\n");
    t.kubectl(&["delete", "deployment/web"]).map(drop)
}

fn job_completes(t: &Test) -> Result<()> {
    let jobs = format!("/apis/batch/v1/namespaces/{}/jobs", t.namespace);
    let spec = json!({"completions": 3, "parallelism": 2, "template": {"spec": once(running("true", json!({})))}});
    t.api.create(&jobs, &json!({"metadata": {"name": "job"}, "spec": spec}))?;
    let job =
        t.api.wait_for(&format!("{jobs}/job"), "complete", |job| condition(job, "Complete")["status"] == "True")?;
    assert_eq!((&job["status"]["succeeded"], &job["status"]["failed"]), (&json!(3), &Value::Null));
    Ok(())
}

fn status_is_whole(t: &Test) -> Result<()> {
    let containers = ["second", "main"].map(|name| container(name, SLEEP, json!({})));
    let pod = t.start("pod", json!({"containers": containers}))?;
    for kind in ["PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready"] {
        assert_eq!(condition(&pod, kind)["status"], "True", "{kind}");
    }
    let status = &pod["status"];
    assert_eq!([&status["phase"], &status["qosClass"], &status["hostIP"]], ["Running", "BestEffort", NODE_IP]);
    assert!(text(&status["podIP"]).starts_with("10.244.") && status["startTime"].is_string(), "{status}");
    assert_eq!(status["podIPs"], json!([{"ip": status["podIP"]}]));
    assert_eq!(status["observedGeneration"], 1);

    let first = &status["containerStatuses"][0];
    assert_eq!([&first["name"], &first["image"]], ["main", BUSYBOX]);
    assert!(first["started"] == true && first["state"]["running"]["startedAt"].is_string(), "{first}");
    assert_contains(text(&first["containerID"]), t.runtime_scheme());
    assert_contains(text(&first["imageID"]), "@sha256:");

    t.wait_event("pod", "Pulled", BUSYBOX)?;
    t.wait_event("pod", "Created", "main")?;
    let started = t.wait_event("pod", "Started", "main")?;
    assert_eq!(started["source"], json!({"component": "kubelet", "host": NODE}));
    assert_eq!(started["involvedObject"]["fieldPath"], "spec.containers{main}");
    Ok(())
}

fn failure_keeps_its_code_and_message(t: &Test) -> Result<()> {
    t.create("pod", once(running("printf why >/dev/termination-log; exit 3", json!({}))))?;
    let pod = t.wait_phase("pod", "Failed")?;
    let ended = &main_of(&pod)["state"]["terminated"];
    assert_eq!(json!([ended["exitCode"], ended["reason"], ended["message"]]), json!([3, "Error", "why"]));
    assert_eq!(condition(&pod, "Ready")["reason"], "PodFailed");
    t.wait_stopped(&pod)
}

fn message_falls_back_to_the_log(t: &Test) -> Result<()> {
    let fields =
        json!({"terminationMessagePolicy": "FallbackToLogsOnError", "terminationMessagePath": "/tmp/last-words"});
    let containers = [
        container("fails", "echo logged; exit 1", fields.clone()),
        container("writes", "echo logged; printf written >/tmp/last-words; exit 1", fields.clone()),
        container("succeeds", "echo logged", fields),
    ];
    t.create("pod", once(json!({"containers": containers})))?;
    let pod = t.wait_phase("pod", "Failed")?;
    let message = |name| text(&status_of(&pod, name)["state"]["terminated"]["message"]);
    assert_eq!(["fails", "writes", "succeeds"].map(message), ["logged\n", "written", ""]);
    Ok(())
}

fn crash_loop_backs_off(t: &Test) -> Result<()> {
    let watch = t.watch()?;
    t.create("pod", running("echo attempt; exit 1", json!({})))?;
    let pod = watch.first("pod", |pod| main_of(pod)["state"]["waiting"]["reason"] == "CrashLoopBackOff")?.object;
    assert_eq!(pod["status"]["phase"], "Running");
    assert_eq!(main_of(&pod)["lastState"]["terminated"]["exitCode"], 1);
    assert_contains(text(&main_of(&pod)["state"]["waiting"]["message"]), "restarting failed container=main");
    t.wait_logs("pod", "previous=true", "attempt\n")?;
    t.wait_event("pod", "BackOff", "Back-off restarting failed container main")?;
    t.wait("pod", "another attempt", |later| restarts(later) > restarts(&pod)).map(drop)
}

/// Fails the first time that it runs in a pod.
const FAIL_ONCE: &str = "[ -e /out/tried ] || { touch /out/tried; exit 1; }";

fn on_failure_restarts_until_success(t: &Test) -> Result<()> {
    t.create("pod", t.sharing(merge(running(FAIL_ONCE, json!({})), json!({"restartPolicy": "OnFailure"}))))?;
    let pod = t.wait_phase("pod", "Succeeded")?;
    assert_eq!(restarts(&pod), 1);
    assert_eq!(main_of(&pod)["state"]["terminated"]["reason"], "Completed");
    assert_eq!(condition(&pod, "Ready")["reason"], "PodCompleted");
    Ok(())
}

fn always_restarts_after_success(t: &Test) -> Result<()> {
    t.create("pod", t.sharing(running(&format!("[ -e /out/ran ] || exec touch /out/ran; {SLEEP}"), json!({}))))?;
    let pod = t.wait("pod", "restarted", |pod| restarts(pod) == 1 && ready(pod))?;
    assert_eq!(main_of(&pod)["lastState"]["terminated"]["reason"], "Completed");
    Ok(())
}

fn missing_command_says_why(t: &Test) -> Result<()> {
    t.create("pod", once(sleeping(json!({"command": ["/no-such-program"]}))))?;
    let pod = t.wait_phase("pod", "Failed")?;
    assert_eq!(main_of(&pod)["state"]["terminated"]["reason"], "StartError");
    t.wait_event("pod", "Failed", "/no-such-program").map(drop)
}

fn init_containers_run_in_order(t: &Test) -> Result<()> {
    let step = |name, then: &str| container(name, &format!("echo {name} >>/out/log; {then}"), json!({}));
    let inits = [step("first", ""), step("second", &await_file("go")), step("third", "")];
    t.create("pod", t.sharing(json!({"initContainers": inits, "containers": [step("main", SLEEP)]})))?;

    let pod = t.wait("pod", "the second to run", |pod| status_of(pod, "second")["state"]["running"].is_object())?;
    assert_eq!(pod["status"]["phase"], "Pending");
    assert_eq!(condition(&pod, "Initialized")["message"], "containers with incomplete status: [second third]");
    assert_eq!(main_of(&pod)["state"]["waiting"]["reason"], "PodInitializing");
    t.give("go")?;
    t.wait_ready("pod")?;
    t.wait_lines("log", 4)?;
    assert_eq!(t.lines("log"), ["first", "second", "third", "main"]);
    Ok(())
}

fn failed_init_container_fails_the_pod(t: &Test) -> Result<()> {
    let spec = merge(
        running("echo ran >/out/main", json!({})),
        json!({"initContainers": [container("init", "exit 4", json!({}))]}),
    );
    t.create("pod", t.sharing(once(spec)))?;
    let pod = t.wait_phase("pod", "Failed")?;
    assert_eq!(status_of(&pod, "init")["state"]["terminated"]["exitCode"], 4);
    assert!(t.lines("main").is_empty(), "the main container ran");
    Ok(())
}

fn failed_init_container_is_retried(t: &Test) -> Result<()> {
    let spec = merge(sleeping(json!({})), json!({"initContainers": [container("init", FAIL_ONCE, json!({}))]}));
    let pod = t.start("pod", t.sharing(spec))?;
    assert_eq!(status_of(&pod, "init")["restartCount"], 1);
    assert_eq!(restarts(&pod), 0);
    Ok(())
}

fn sidecar_starts_first_and_stops_last(t: &Test) -> Result<()> {
    let daemon = |name| {
        format!(
            "trap 'echo stop-{name} >>/out/log; exit' TERM; echo {name} >>/out/log; touch /tmp/up; sleep 86400 & wait"
        )
    };
    let sidecar = |name| {
        let started = merge(probe(shell("ls /tmp/up")), json!({"failureThreshold": 300}));
        container(name, &daemon(name), json!({"restartPolicy": "Always", "startupProbe": started}))
    };
    let inits = [sidecar("outer"), sidecar("inner"), container("init", "echo init >>/out/log", json!({}))];
    let main = running(&daemon("main"), json!({"lifecycle": {"preStop": shell("echo hook >>/out/log")}}));
    t.start("pod", t.sharing(merge(main, json!({"initContainers": inits, "terminationGracePeriodSeconds": 600}))))?;
    t.wait_lines("log", 4)?;
    t.delete("pod")?;
    t.wait_gone("pod")?;
    assert_eq!(t.lines("log"), ["outer", "inner", "init", "main", "hook", "stop-main", "stop-inner", "stop-outer"]);
    Ok(())
}

fn sidecar_restarts_and_does_not_hold_a_job(t: &Test) -> Result<()> {
    let script =
        format!("{}; {FAIL_ONCE}; trap 'exit 9' TERM; echo >/out/back; sleep 86400 & wait", await_file("main"));
    let sidecar = container("side", &script, json!({"restartPolicy": "Always"}));
    let main = running(&format!("touch /out/main; {}", await_file("back")), json!({}));
    t.create("pod", t.sharing(once(merge(main, json!({"initContainers": [sidecar]})))))?;
    let pod = t.wait_phase("pod", "Succeeded")?;
    assert_eq!(status_of(&pod, "side")["restartCount"], 1);
    assert!(status_of(&pod, "side")["state"]["terminated"].is_object(), "{}", pod["status"]);
    Ok(())
}

fn post_start_hook_holds_the_next_container(t: &Test) -> Result<()> {
    let hook = shell(&format!("echo begun >>/out/log; {}; echo done >>/out/log", await_file("go")));
    let containers = [
        container("main", SLEEP, json!({"lifecycle": {"postStart": hook}})),
        container("next", &format!("echo next >>/out/log; {SLEEP}"), json!({})),
    ];
    t.create("pod", t.sharing(json!({"containers": containers})))?;
    t.wait_lines("log", 1)?;
    t.let_the_agent_work()?;
    assert!(!ready(&t.get("pod")?), "ready before its hook ended");
    t.give("go")?;
    t.wait_ready("pod")?;
    t.wait_lines("log", 3)?;
    assert_eq!(t.lines("log"), ["begun", "done", "next"]);
    Ok(())
}

fn failed_post_start_hook_kills_the_container(t: &Test) -> Result<()> {
    let spec = sleeping(json!({"lifecycle": {"postStart": shell(FAIL_ONCE)}}));
    t.create("pod", t.sharing(merge(spec, json!({"terminationGracePeriodSeconds": 1}))))?;
    t.wait_event("pod", "FailedPostStartHook", "")?;
    t.wait("pod", "restarted", |pod| restarts(pod) == 1 && ready(pod)).map(drop)
}

fn deadline_ends_the_pod(t: &Test) -> Result<()> {
    t.start("pod", json!({"terminationGracePeriodSeconds": 1}))?;
    t.patch("pod", json!({"spec": {"activeDeadlineSeconds": 1}}))?;
    let pod = t.wait_phase("pod", "Failed")?;
    assert_eq!(pod["status"]["reason"], "DeadlineExceeded");
    t.wait_event("pod", "DeadlineExceeded", "longer than the specified deadline")?;
    t.wait_stopped(&pod)
}

fn dead_sandbox_is_replaced(t: &Test) -> Result<()> {
    let init = container("init", "echo init >>/out/log", json!({}));
    let spec = merge(sleeping(json!({})), json!({"initContainers": [init], "terminationGracePeriodSeconds": 1}));
    // Only then does a sandbox of the built-in runtime have a process to lose.
    let before = t.start("pod", t.sharing(merge(spec, json!({"shareProcessNamespace": t.is_builtin()}))))?;
    for task in t.runtime_tasks(&before)?.iter().filter(|id| *id != t.container_id(&before)) {
        t.kill_task(&before, task)?;
    }
    let is_new = |pod: &Value| pod["status"]["podIP"] != before["status"]["podIP"];
    t.wait("pod", "running in a new sandbox", |pod| restarts(pod) == 1 && ready(pod) && is_new(pod))?;
    assert_eq!(t.lines("log"), ["init", "init"]);
    t.wait_event("pod", "SandboxChanged", "").map(drop)
}
