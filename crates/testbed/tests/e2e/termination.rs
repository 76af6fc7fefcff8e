//! Deleting pods: hooks, grace periods, interruptions, and what is left afterwards.

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(nothing_is_left_behind),
    case!(container_may_use_its_grace_period),
    case!(stubborn_container_is_killed),
    case!(shorter_grace_period_cuts_the_wait).stock_fails("can finish the first wait before it looks again"),
    case!(shorter_grace_period_cuts_a_stop_hook).stock_fails("lets preStop use the first grace period"),
    case!(deletion_interrupts_a_start_hook).stock_fails("waits for postStart"),
    case!(deletion_stops_an_init_container),
    case!(http_stop_hook_is_called),
    case!(failed_stop_hook_is_reported),
    case!(image_chooses_the_stop_signal),
    case!(forced_deletion_stops_the_pod_and_spares_its_successor),
];

/// Far beyond any wait of the suite, so a case that ends did not wait it out.
const LONG_GRACE: u32 = 3600;
const STUBBORN: &str = "trap 'echo term >>/out/log' TERM; echo up >>/out/log; while :; do sleep 86400 & wait; done";

fn with_long_grace(t: &Test, spec: Value) -> Value {
    t.sharing(merge(spec, json!({"terminationGracePeriodSeconds": LONG_GRACE})))
}

fn nothing_is_left_behind(t: &Test) -> Result<()> {
    t.give("precious")?;
    let volumes = json!([{"name": "disk", "emptyDir": {}}, {"name": "ram", "emptyDir": {"medium": "Memory"}}]);
    let mounts = json!([{"name": "disk", "mountPath": "/disk"}, {"name": "ram", "mountPath": "/ram"}]);
    let spec =
        running(&format!("mkdir -p /disk/a/b; touch /disk/a/b/c /ram/d; {SLEEP}"), json!({"volumeMounts": mounts}));
    let pod = t.start("pod", t.sharing(merge(spec, json!({"volumes": volumes}))))?;

    let paths = [
        format!("/var/lib/kubelet/pods/{}", uid(&pod)),
        format!("/var/log/pods/{}_pod_{}", t.namespace, uid(&pod)),
        format!("/var/lib/cni/networks/testbed/{}", text(&pod["status"]["podIP"])),
        t.pod_cgroup(&pod, "cpu"),
        t.pod_cgroup(&pod, "memory"),
        t.pod_cgroup(&pod, "pids"),
    ];
    let traces = || {
        let mut traces: Vec<_> = paths.iter().filter(|path| t.cluster.path(path).exists()).cloned().collect();
        traces.extend(
            t.cluster.read("/proc/1/mounts")?.lines().filter(|line| line.contains(uid(&pod))).map(String::from),
        );
        let links = t.cluster.run(t.cluster.command("ls").arg("/var/log/containers"))?;
        traces.extend(links.lines().filter(|link| link.contains(&t.namespace)).map(String::from));
        traces.extend(t.runtime_containers(&pod)?);
        anyhow::Ok(traces)
    };
    // Beside the paths: the token's and the emptyDir's mounts, the log link, the sandbox and the container.
    assert_eq!(traces()?.len(), paths.len() + 5, "{:#?}", traces()?);

    t.delete_within("pod", 1)?;
    t.wait_gone("pod")?;
    eventually("every trace to go", || {
        let left = traces()?;
        ensure!(left.is_empty(), "these remain: {left:?}");
        Ok(())
    })?;
    assert!(t.cluster.path(&t.shared("precious")).exists(), "the hostPath volume was emptied");
    Ok(())
}

fn container_may_use_its_grace_period(t: &Test) -> Result<()> {
    let watch = t.watch()?;
    let script = format!(
        "trap 'echo term >>/out/log; {}; exit 0' TERM; echo up >>/out/log; sleep 86400 & wait",
        await_file("go")
    );
    t.start("pod", with_long_grace(t, running(&script, json!({}))))?;
    t.wait_lines("log", 1)?;
    t.delete("pod")?;
    t.wait_lines("log", 2)?;
    t.wait_event("pod", "Killing", "Stopping container main")?;
    assert!(is_running(&t.get("pod")?));
    t.give("go")?;
    let last = watch.deletion("pod")?.object;
    assert_eq!(last["status"]["phase"], "Succeeded");
    assert_eq!(main_of(&last)["state"]["terminated"]["exitCode"], 0);
    Ok(())
}

fn stubborn_container_is_killed(t: &Test) -> Result<()> {
    let watch = t.watch()?;
    t.start("pod", t.sharing(merge(running(STUBBORN, json!({})), json!({"terminationGracePeriodSeconds": 2}))))?;
    t.wait_lines("log", 1)?;
    t.delete("pod")?;
    let last = watch.deletion("pod")?.object;
    assert_eq!(last["status"]["phase"], "Failed");
    assert_eq!(main_of(&last)["state"]["terminated"]["exitCode"], 137);
    Ok(())
}

fn shorter_grace_period_cuts_the_wait(t: &Test) -> Result<()> {
    delete_twice(t, running(STUBBORN, json!({})))
}

fn shorter_grace_period_cuts_a_stop_hook(t: &Test) -> Result<()> {
    delete_twice(t, running(STUBBORN, json!({"lifecycle": {"preStop": shell("echo hook >>/out/log; sleep 86400")}})))
}

/// Deletes a pod with a long grace period and, once its log shows that stopping has begun, with a short one.
fn delete_twice(t: &Test, spec: Value) -> Result<()> {
    let pod = t.start("pod", with_long_grace(t, spec))?;
    t.wait_lines("log", 1)?;
    t.delete("pod")?;
    t.wait_lines("log", 2)?;
    t.delete_within("pod", 1)?;
    t.wait_gone("pod")?;
    t.wait_stopped(&pod)
}

fn deletion_interrupts_a_start_hook(t: &Test) -> Result<()> {
    t.create(
        "pod",
        t.sharing(sleeping(json!({"lifecycle": {"postStart": shell("echo hook >/out/log; sleep 86400")}}))),
    )?;
    t.wait_lines("log", 1)?;
    t.delete_within("pod", 2)?;
    t.wait_gone("pod")
}

fn deletion_stops_an_init_container(t: &Test) -> Result<()> {
    let init = container("init", "trap 'exit 0' TERM; echo init >>/out/log; sleep 86400 & wait", json!({}));
    let spec = merge(running("echo main >>/out/log", json!({})), json!({"initContainers": [init]}));
    t.create("pod", with_long_grace(t, spec))?;
    t.wait_lines("log", 1)?;
    t.delete("pod")?;
    t.wait_gone("pod")?;
    assert_eq!(t.lines("log"), ["init"]);
    Ok(())
}

fn http_stop_hook_is_called(t: &Test) -> Result<()> {
    let script = format!(
        r#"mkdir /tmp/cgi-bin; cd /tmp/cgi-bin
        printf '#!/bin/sh\necho "$HTTP_USER_AGENT" >>/out/log; echo\n' >stop; chmod +x stop
        httpd -h /tmp; echo up >>/out/log; {SLEEP}"#
    );
    let hook = json!({"httpGet": {"port": 80, "path": "/cgi-bin/stop"}});
    t.start("pod", t.sharing(running(&script, json!({"lifecycle": {"preStop": hook}}))))?;
    t.wait_lines("log", 1)?;
    t.delete("pod")?;
    t.wait_gone("pod")?;
    assert_eq!(t.lines("log"), ["up", "kube-lifecycle/1.34"]);
    Ok(())
}

fn failed_stop_hook_is_reported(t: &Test) -> Result<()> {
    t.start("pod", sleeping(json!({"lifecycle": {"preStop": shell("exit 1")}})))?;
    t.delete("pod")?;
    t.wait_event("pod", "FailedPreStopHook", "")?;
    t.wait_gone("pod")
}

fn image_chooses_the_stop_signal(t: &Test) -> Result<()> {
    let image = "localhost:5000/stops-on-usr1:1";
    t.cluster.push_image(image, json!({"StopSignal": "SIGUSR1"}))?;
    let script = "trap 'echo usr1 >>/out/log; exit' USR1; echo up >>/out/log; sleep 86400 & wait";
    t.start("pod", with_long_grace(t, running(script, json!({"image": image}))))?;
    t.wait_lines("log", 1)?;
    t.delete("pod")?;
    t.wait_gone("pod")?;
    assert_eq!(t.lines("log"), ["up", "usr1"]);
    Ok(())
}

fn forced_deletion_stops_the_pod_and_spares_its_successor(t: &Test) -> Result<()> {
    let first = t.start("pod", json!({"terminationGracePeriodSeconds": 1}))?;
    t.delete_within("pod", 0)?;
    let second = t.start("pod", json!({}))?;
    t.wait_stopped(&first)?;
    t.wait_directory_gone(&first)?;
    assert_eq!(instances(&t.wait_ready("pod")?), instances(&second));
    Ok(())
}
