//! The simulated runtime, driven as a node drives it.
#![cfg(test)]

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{
    api::{Pod, Probe},
    *,
};
use ferrolet_sim::{Fault, Op, Script, SimRuntime, SimSettings, Verdicts};
use futures_util::TryStreamExt;
use serde_json::{from_value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

struct Changes(mpsc::UnboundedSender<String>);

impl Listener for Changes {
    fn pod_changed(&self, uid: &str) {
        self.0.send(uid.into()).unwrap();
    }
    fn all_pods_changed(&self) {}
    fn node_changed(&self) {}
    fn warn(&self, _: &str, _: &str, _: String) {}
}

fn connect(sim: &SimRuntime) -> mpsc::UnboundedReceiver<String> {
    let (sender, changes) = mpsc::unbounded_channel();
    sim.connect(Notifier::new(Arc::new(Changes(sender))));
    changes
}

fn sandbox(uid: &str) -> SandboxSpec {
    let container = json!({
        "name": "app",
        "image": "app",
        "readinessProbe": {"exec": {"command": ["ready"]}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let spec = json!({"containers": [container], "volumes": [{"name": "data"}]});
    SandboxSpec { pod: from_value(json!({"metadata": {"uid": uid}, "spec": spec})).unwrap(), ..SandboxSpec::default() }
}

/// A machine with the sandbox and image of pod `a`, and the spec of its container.
async fn machine(script: Script) -> (SimRuntime, ContainerSpec) {
    let sim =
        SimRuntime::new((Instant::now(), Timestamp::UNIX_EPOCH), SimSettings::default(), move |_, _, _| script.clone());
    let sandbox = sandbox("a");
    sim.create_sandbox(&sandbox).await.unwrap();
    let spec = ContainerSpec {
        sandbox_id: sim.facts("a").sandboxes[0].id.clone(),
        container: sandbox.pod.containers()[0].clone(),
        image: sim.pull(&sandbox, "app:latest", None).await.unwrap(),
        sandbox,
        ..ContainerSpec::default()
    };
    (sim, spec)
}

async fn running(script: Script) -> (SimRuntime, ContainerSpec, ContainerId) {
    let (sim, spec) = machine(script).await;
    sim.start(&spec).await.unwrap();
    let id = run(&sim).id;
    (sim, spec, id)
}

fn run(sim: &SimRuntime) -> ContainerFacts {
    sim.facts("a").containers.pop().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_whole_life_leaves_nothing() {
    let (sim, spec) = machine(Script::default()).await;
    let (pod, storage) = (&spec.sandbox.pod, sim.storage().unwrap());
    sim.prepare(pod).await.unwrap();
    for content in [VolumeContent::Declared, VolumeContent::Declared, VolumeContent::Files(Vec::new())] {
        storage.set_up(pod, &pod.volumes()[0], content).await.unwrap();
    }
    let mounts = storage.mounts(pod, &spec.container, &["logs".into()]).await.unwrap();
    assert_eq!(mounts[0].host_path.to_str(), Some("/pods/a/data/logs"));
    sim.start(&spec).await.unwrap();
    let (id, mut larger) = (run(&sim).id, Pod::clone(pod));
    larger.spec.as_mut().unwrap().containers[0].resources = from_value(json!({"limits": {"cpu": "2"}})).unwrap();
    sim.resize(&Arc::new(larger), &[("app".into(), id.clone())]).await.unwrap();
    assert_eq!(sim.leftovers().len(), 5);

    sim.run(&id, &["drain".into()], None).await.unwrap();
    sim.stop(&id, secs(30)).await.unwrap();
    sim.stop_sandbox(&spec.sandbox_id).await.unwrap();
    sim.release(&pod.to_ref()).await.unwrap();
    sim.remove_sandbox(&spec.sandbox_id).await.unwrap();
    sim.forget(&pod.to_ref()).await.unwrap();
    storage.remove(&"a".into()).await.unwrap();
    let expected = "made sandbox 0, pulled app:latest, prepared, set up volume data, updated volume data, created app#0, \
        started app#0, resized app#0, hook app#0 drain, signalled app#0, exited app#0 0, stopped sandbox 0, released, \
        removed app#0, removed sandbox 0, forgotten, tore down volume data";
    assert_eq!(sim.story("a").join(", "), expected);
    assert_eq!((sim.leftovers(), sim.misuse()), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn an_exit_reaches_the_latest_agent_on_time() {
    let (sim, ..) = running(Script { pull_time: secs(2), start_time: secs(1), ..Script::exits(secs(10), 3) }).await;
    let (mut old, mut new) = (connect(&sim), connect(&sim));
    assert_eq!((old.recv().await, new.recv().await), (None, Some("a".into())));
    let started = Some(Timestamp::UNIX_EPOCH + secs(3));
    assert_eq!(sim.now().as_second(), 13);
    assert_eq!(run(&sim).ended(), Some(&Exit { code: 3, started, finished: sim.now(), ..Exit::default() }));
}

#[tokio::test(start_paused = true)]
async fn a_stop_waits_for_the_container_or_its_grace() {
    for (stop_time, grace, took, code) in [(secs(4), 30, 4, 0), (Duration::MAX, 30, 30, 137), (secs(0), 0, 0, 137)] {
        let (sim, _, id) = running(Script { stop_time, ..Script::default() }).await;
        sim.stop(&id, secs(grace)).await.unwrap();
        assert_eq!((sim.now().as_second(), run(&sim).ended().unwrap().code), (took, code));
    }
    let (sim, _, id) = running(Script { stop_time: Duration::MAX, ..Script::default() }).await;
    timeout(secs(1), sim.stop(&id, secs(5))).await.unwrap_err();
    sleep(secs(60)).await;
    assert!(run(&sim).is_running(), "a dropped stop kills nothing");
}

#[tokio::test(start_paused = true)]
async fn each_fault_leaves_its_own_state() {
    let refusal = Error::failed("no");
    for (op, fault, returns, left) in [
        (Op::CreateContainer, Fault::Fail(refusal.clone()), true, None),
        (Op::CreateContainer, Fault::HangBefore, false, None),
        (Op::CreateContainer, Fault::LoseReply, true, Some(false)),
        (Op::StartContainer, Fault::Fail(refusal), true, Some(false)),
        (Op::StartContainer, Fault::Delay(secs(100)), false, Some(false)),
        (Op::StartContainer, Fault::LoseReply, true, Some(true)),
        (Op::StartContainer, Fault::HangAfter, false, Some(true)),
    ] {
        let (sim, spec) = machine(Script::default()).await;
        sim.set_faults(move |call| if call.op == op && call.name == "app" { fault.clone() } else { Fault::Serve });
        assert_eq!(timeout(secs(9), sim.start(&spec)).await.ok().map(|reply| reply.is_err()), returns.then_some(true));
        assert_eq!(sim.facts("a").containers.first().map(ContainerFacts::is_running), left);
        sim.clear_faults();
        assert_eq!(sim.start(&spec).await.is_ok(), left.is_none(), "an attempt is made only once");
        sim.resume(&run(&sim).id).await.unwrap();
        assert_eq!(sim.story("a")[2..], ["created app#0", "started app#0"]);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_starts_in_a_dead_sandbox() {
    let (sim, spec) = machine(Script { start_time: secs(2), ..Script::default() }).await;
    let kill = async {
        sleep(secs(1)).await;
        sim.kill_sandbox("a")
    };
    assert!(matches!(tokio::join!(sim.start(&spec), kill), (Err(_), true)));
    assert_eq!(run(&sim).ended().unwrap().reason, "StartError");
    sim.start(&ContainerSpec { attempt: 1, ..spec.clone() }).await.unwrap_err();
    sim.create_sandbox(&spec.sandbox).await.unwrap_err();
    assert_eq!(sim.misuse(), ["pod a: the name of sandbox 0 is reserved"]);
}

#[tokio::test(start_paused = true)]
async fn probes_follow_their_timeline_by_either_route() {
    let readiness = Verdicts::failing().then(secs(1), true).then(secs(2), false);
    let (sim, _, id) = running(Script { readiness, ..Script::default() }).await;
    for passes in [false, true, false] {
        assert_eq!(sim.probe(&id, ProbeKind::Readiness, &Probe::default()).await, Ok(passes));
        assert_eq!(sim.probe(&id, ProbeKind::Liveness, &Probe::default()).await, Ok(true));
        let outcome = RunOutcome::Exited { code: (!passes).into(), output: Vec::new() };
        assert_eq!(sim.run(&id, &["ready".into()], Some(secs(1))).await, Ok(outcome));
        sleep(secs(1)).await;
    }
    assert!(sim.drop_run("a", "app") && !sim.exit("a", "app", 1));
    assert!(matches!(sim.probe(&id, ProbeKind::Liveness, &Probe::default()).await, Err(Error::NotFound(_))));
}

#[tokio::test(start_paused = true)]
async fn a_hook_ends_with_its_container() {
    let (sim, _, id) = running(Script { hook_time: secs(4), hook_code: 2, ..Script::exits(secs(7), 0) }).await;
    let exited = |code| RunOutcome::Exited { code, output: Vec::new() };
    for (limit, outcome, at) in [(None, exited(2), 4), (Some(secs(1)), RunOutcome::TimedOut, 5), (None, exited(137), 7)]
    {
        assert_eq!((sim.run(&id, &[], limit).await, sim.now().as_second()), (Ok(outcome), at));
    }
}

#[tokio::test(start_paused = true)]
async fn a_followed_log_ends_with_its_container() {
    let (sim, spec, id) =
        running(Script { output: vec!["one".into(), "two".into()], ..Script::exits(secs(5), 0) }).await;
    let target = ContainerTarget { pod: spec.sandbox.pod, name: "app".into(), id };
    let options = LogOptions { follow: true, timestamps: true, tail_lines: Some(1), ..LogOptions::default() };
    let chunks: Vec<_> = sim.logs(&target, &options).await.unwrap().try_collect().await.unwrap();
    assert_eq!((&*chunks.concat(), sim.now().as_second()), (&b"1970-01-01T00:00:00.000000000Z two\n"[..], 5));
}

#[tokio::test(start_paused = true)]
async fn an_address_is_held_until_its_sandbox_is_stopped() {
    let (sim, _) = machine(Script::default()).await;
    sim.set_pod_cidrs(&["fd00::/64".into(), "10.1.0.4/30".into()]).await.unwrap();
    sim.create_sandbox(&sandbox("b")).await.unwrap();
    sim.kill_sandbox("b");
    sim.create_sandbox(&sandbox("c")).await.unwrap_err();
    sim.stop_sandbox(&sim.facts("b").sandboxes[0].id).await.unwrap();
    sim.create_sandbox(&sandbox("c")).await.unwrap();
    assert_eq!(sim.facts("c").sandboxes[0].ips[0].to_string(), "10.1.0.6");
}
