//! What only the built-in runtime has: its supervisor, its files, its commands, and the change to and from it.

use std::fs::File;

use ferrolet_testbed::images::REGISTRY;
use ferrolet_testbed::{AGENT, Agent, Runtime};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(containers_can_be_listed_inspected_and_read),
    case!(followed_container_is_read_to_its_end),
    case!(containers_that_exit_at_once_keep_output_and_code),
    case!(runtime_class_names_an_oci_runtime),
    case!(images_stop_signal_is_sent),
    case!(pause_process_reaps_and_holds_nothing),
    case!(dead_agent_loses_no_output_and_no_exit_code).alone(),
    case!(dead_supervisor_takes_only_exit_codes).alone(),
    case!(damaged_records_leave_nothing_behind).alone(),
    case!(runtime_changes_only_on_a_drained_node).alone(),
];

/// More output than a pipe holds.
const LINES: u32 = 30_000;

/// Runs `ferrolet containers` on the node.
fn containers(t: &Test, arguments: &[&str]) -> Result<String> {
    t.cluster.run(t.cluster.command(t.agent.program()).arg("containers").args(arguments))
}

/// A pod that on `go` counts, says that it has, and exits with 7.
fn counter(t: &Test) -> Value {
    t.sharing(once(running(&format!("{}; seq {LINES}; echo >>/out/done; exit 7", await_file("go")), json!({}))))
}

/// Waits for the end of [`counter`], checks its log, and gives its last state.
fn counted(t: &Test, name: &str) -> Result<Value> {
    let ended = t.wait_phase(name, "Failed")?;
    let expected: Vec<_> = (1..=LINES).map(|line| line.to_string()).collect();
    ensure!(words(&t.logs(name, "")?) == expected, "lines were lost or repeated");
    Ok(main_of(&ended)["state"]["terminated"].clone())
}

fn containers_can_be_listed_inspected_and_read(t: &Test) -> Result<()> {
    let pod = t.start("pod", running(&format!("echo one; echo two; {SLEEP}"), json!({})))?;
    let short = &t.container_id(&pod)[..12];
    let table = containers(t, &[])?;
    let row = table.lines().find(|row| row.starts_with(short)).unwrap_or_default();
    assert_eq!(words(row)[1..5], [&format!("{}/pod", t.namespace), "main", "0", "Running"]);

    let inspected: Value = containers(t, &["inspect", text(&main_of(&pod)["containerID"])])?.parse()?;
    assert_contains(&t.cluster.read(&format!("/proc/{}/cgroup", inspected["pid"]))?, text(&inspected["cgroup"]));
    assert!(items(&containers(t, &["--json"])?.parse()?).contains(&inspected));
    until("the last line", || Ok(containers(t, &["logs", "--tail=1", short])?.trim() == "two"))?;
    assert_contains(
        &format!("{:#}", containers(t, &["clear"]).expect_err("the agent runs")),
        "another ferrolet is using",
    );
    Ok(())
}

fn followed_container_is_read_to_its_end(t: &Test) -> Result<()> {
    let script = format!("echo before; {}; sleep 1; echo after", await_file("go"));
    let pod = t.start("pod", t.sharing(once(running(&script, json!({})))))?;
    let mut command = t.cluster.command(t.agent.program());
    command.args(["containers", "logs", "--follow"]).arg(t.container_id(&pod));
    let mut follower = t.cluster.spawn(command.stdout(File::create(t.cluster.path(&t.shared("seen")))?))?;
    t.wait_lines("seen", 1)?;
    t.give("go")?;
    assert!(follower.wait()?.success());
    assert_eq!(t.lines("seen"), ["before", "after"]);
    Ok(())
}

/// These may be gone before the OCI runtime is, and so before the supervisor knows of them.
fn containers_that_exit_at_once_keep_output_and_code(t: &Test) -> Result<()> {
    let codes = 1..=20;
    let each =
        codes.clone().map(|code| container(&format!("c{code}"), &format!("echo {code}; exit {code}"), json!({})));
    t.create("pod", once(json!({"containers": Vec::from_iter(each)})))?;
    let ended = t.wait_phase("pod", "Failed")?;
    for code in codes {
        assert_eq!(status_of(&ended, &format!("c{code}"))["state"]["terminated"]["exitCode"], code);
        assert_eq!(
            t.cluster.shell(&format!("cut -d' ' -f4 /var/log/pods/{}_*/c{code}/0.log", t.namespace))?.trim(),
            code.to_string()
        );
    }
    Ok(())
}

fn runtime_class_names_an_oci_runtime(t: &Test) -> Result<()> {
    for handler in ["runc", "no-such-runtime"] {
        let name = format!("{}-{handler}", t.namespace);
        let class = json!({"metadata": {"name": name}, "handler": handler});
        t.api.create("/apis/node.k8s.io/v1/runtimeclasses", &class)?;
        eventually("the class to be known", || t.create(handler, json!({"runtimeClassName": name})))?;
    }
    t.wait_event("no-such-runtime", "FailedCreatePodSandBox", "names no OCI runtime")?;
    let pod = t.wait_ready("runc")?;
    assert_eq!(t.exec("runc", "hostname")?.trim(), "runc");
    // crun calls this file `status`.
    t.cluster.shell(&format!("ls /run/ferrolet/*/runtime/{}/state.json", t.container_id(&pod))).map(drop)
}

fn images_stop_signal_is_sent(t: &Test) -> Result<()> {
    let image = format!("{REGISTRY}/real-time-signal:1");
    t.cluster.push_image(&image, json!({"StopSignal": "SIGRTMIN+3"}))?;
    let script = "trap 'echo >>/out/stopped; exit' 37; echo >>/out/began; sleep 86400 & wait";
    t.start("pod", t.sharing(running(script, json!({"image": image}))))?;
    t.wait_lines("began", 1)?;
    t.delete_within("pod", 3600)?;
    t.wait_lines("stopped", 1)
}

fn pause_process_reaps_and_holds_nothing(t: &Test) -> Result<()> {
    let rights = json!({"capabilities": {"add": ["SYS_PTRACE"]}, "appArmorProfile": {"type": "Unconfined"}});
    let tracer = json!({"securityContext": rights});
    let pod = t.start("pod", merge(sleeping(tracer), json!({"shareProcessNamespace": true})))?;
    let status = t.exec("pod", "grep -E '^(Name|Uid|CapPrm|NoNewPrivs):' /proc/1/status; ls -A /proc/1/root/")?;
    let expected = "Name: pause Uid: 65535 65535 65535 65535 CapPrm: 0000000000000000 NoNewPrivs: 1";
    assert_eq!(words(&status), words(expected));
    let orphan = t.exec("pod", "sh -c 'sleep 1 >/dev/null 2>&1 & echo $!'")?;
    t.exec("pod", &format!("while [ -e /proc/{} ]; do sleep 0.1; done", orphan.trim()))?;

    let sandbox = t.runtime_tasks(&pod)?.into_iter().find(|id| id != t.container_id(&pod)).unwrap_or_default();
    t.kill_task(&pod, &sandbox)?;
    t.wait("pod", "restarted in a new sandbox", |pod| restarts(pod) == 1 && ready(pod)).map(drop)
}

fn dead_agent_loses_no_output_and_no_exit_code(t: &Test) -> Result<()> {
    t.start("counter", counter(t))?;
    let before = t.start("sharing", json!({"shareProcessNamespace": true}))?;
    let supervisors = t.cluster.shell("cat $(grep -las '^ferrolet-super' /proc/[0-9]*/comm | sed s/comm/cgroup/)")?;
    assert_contains(&supervisors, "/ferrolet-supervisor");

    t.cluster.service(AGENT).kill()?;
    t.give("go")?;
    t.wait_lines("done", 1)?;
    t.cluster.start_agent(t.agent)?;
    assert_eq!(counted(t, "counter")?["exitCode"], 7);
    t.let_the_agent_work()?;
    assert_eq!(instances(&t.wait_ready("sharing")?), instances(&before));
    Ok(())
}

fn dead_supervisor_takes_only_exit_codes(t: &Test) -> Result<()> {
    t.start("counter", counter(t))?;
    let script = format!("{}; echo after; {SLEEP}", await_file("go"));
    let terminal = t.sharing(running(&script, json!({"stdin": true, "tty": true})));
    let before = t.start("terminal", merge(terminal, json!({"shareProcessNamespace": true})))?;

    t.cluster.shell(&format!("rm -r /var/log/pods/{}_counter_*/main", t.namespace))?;
    t.cluster.signal_supervisor("KILL")?;
    t.give("go")?;
    assert_eq!(counted(t, "counter")?["reason"], "ContainerStatusUnknown");
    t.wait_logs("terminal", "", "after\r\n")?;
    assert_eq!(t.exec("terminal", "cat /proc/1/comm")?.trim(), "pause");
    assert_eq!(instances(&t.wait_ready("terminal")?), instances(&before));
    let later = t.create("later", once(running("exit 3", json!({})))).and_then(|_| t.wait_phase("later", "Failed"))?;
    assert_eq!(main_of(&later)["state"]["terminated"]["exitCode"], 3);
    Ok(())
}

fn damaged_records_leave_nothing_behind(t: &Test) -> Result<()> {
    let (damaged, spared) = (t.start("damaged", json!({}))?, t.start("spared", json!({}))?);
    let ids = t.runtime_containers(&damaged)?;
    t.cluster.service(AGENT).kill()?;
    for id in &ids {
        t.cluster.shell(&format!("truncate --size=9 /var/lib/kubelet/builtin/*/{id}/record"))?;
    }
    t.cluster.start_agent(t.agent)?;
    t.wait("damaged", "restarted", |pod| restarts(pod) == 1 && ready(pod))?;
    until("the old ones to be gone", || {
        let places = "/var/lib/kubelet/builtin /run/ferrolet /run/netns /sys/fs/cgroup -maxdepth 6";
        let left = t.cluster.shell(&format!("find {places} 2>/dev/null; grep -rs . /var/lib/cni/networks; true"))?;
        Ok(ids.iter().all(|id| !left.contains(id)))
    })?;
    assert_eq!(instances(&t.wait_ready("spared")?), instances(&spared));
    Ok(())
}

fn runtime_changes_only_on_a_drained_node(t: &Test) -> Result<()> {
    let (on_containerd, agent) = (t.agent.on(Runtime::Containerd), t.cluster.service(AGENT));
    let is_refused = |other: &Agent, words: &str| {
        t.cluster.launch_agent(other)?;
        ensure!(agent.wait()?.is_some_and(|status| !status.success()), "the agent did not fail");
        assert_contains(&agent.log(), words);
        Ok(())
    };
    t.cluster.use_runtime(Runtime::Containerd)?;
    let pod = t.start("pod", json!({}))?;
    is_refused(&on_containerd, "ferrolet containers clear")?;
    assert_eq!(t.runtime_tasks(&pod)?.len(), 2);

    containers(t, &["clear"])?;
    let left = "find /run/ferrolet /run/netns /var/lib/kubelet/builtin/containers -mindepth 1 ! -path '*/virtual-*'";
    assert_eq!(t.cluster.shell(left)?, "");
    t.cluster.start_agent(&on_containerd)?;
    t.wait("pod", "on containerd", |pod| ready(pod) && text(&main_of(pod)["containerID"]).starts_with("containerd:"))?;
    let refusal = is_refused(t.agent, "another container runtime still runs pods");

    t.cluster.start_agent(&on_containerd)?;
    t.delete_within("pod", 1)?;
    t.wait_gone("pod")?;
    refusal.and(t.cluster.start_agent(t.agent))
}
