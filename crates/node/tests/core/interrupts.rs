//! A new wish cuts any wait short, and a pod that hangs holds up no other.

use std::time::Duration;

use ferrolet_api::fake;
use ferrolet_node::Failure;
use ferrolet_sim::{Fault, Op, Script};
use serde_json::{Value, json};

use crate::rig::{NODE, READY, Rig, app, condition, cpus, exec, pass, plain, secs, steady, summary};

/// A pod whose start passes every waiting point.
fn elaborate() -> Value {
    let container = json!({
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        "lifecycle": {"postStart": exec("hello")},
        "startupProbe": exec("s"),
    });
    app(container, json!({"volumes": [{"name": "scratch", "emptyDir": {}}]}))
}

async fn assert_goes_at_once(rig: &Rig, name: &str, waiting_for: impl std::fmt::Debug) {
    pass(3).await;
    assert_ne!(summary(&rig.get(name)), READY, "{waiting_for:?}");
    rig.delete(name, 30);
    pass(1).await;
    assert_eq!(summary(&rig.get(name)), "gone", "{waiting_for:?}");
}

#[tokio::test(start_paused = true)]
async fn deletion_cuts_each_call_that_creates_nothing() {
    for op in [Op::Observe, Op::SetUp, Op::Image, Op::Pull, Op::Mounts, Op::Run, Op::Probe] {
        let rig = Rig::new(steady);
        rig.spoil("web", op, if op == Op::Probe { usize::MAX } else { 1 }, Fault::HangBefore);
        rig.create("web", elaborate());
        assert_goes_at_once(&rig, "web", op).await;
        rig.until_empty().await;
    }
}

#[tokio::test(start_paused = true)]
async fn deletion_cuts_each_wait_for_the_api_server() {
    let volume =
        |source: Value| app(json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}), json!({"volumes": [source]}));
    for (hung, spec) in [
        ("/token", volume(json!({"name": "v", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}))),
        ("/configmaps", volume(json!({"name": "v", "configMap": {"name": "settings"}}))),
        ("/secrets", app(json!({"envFrom": [{"secretRef": {"name": "keys"}}]}), json!({}))),
        ("/runtimeclasses", app(json!({}), json!({"runtimeClassName": "vm"}))),
        (NODE, app(json!({}), json!({"nodeSelector": {"zone": "far"}}))),
    ] {
        let rig = Rig::new(steady);
        pass(1).await;
        rig.api.set_faults(move |call| if call.path.contains(hung) { fake::Fault::Hang } else { fake::Fault::Serve });
        rig.create("web", spec);
        assert_goes_at_once(&rig, "web", hung).await;
        rig.until_empty().await;
    }
}

#[tokio::test(start_paused = true)]
async fn deletion_outlasts_a_server_that_does_not_know_the_pod_yet() {
    let rig = Rig::new(steady);
    rig.create("web", plain());
    pass(3).await;
    rig.api.set_faults(|call| if call.method == "DELETE" { fake::Fault::Refuse(404) } else { fake::Fault::Serve });
    rig.delete("web", 30);
    pass(5).await;
    assert_ne!(summary(&rig.get("web")), "gone");
    rig.api.clear_faults();
    pass(30).await;
    assert_eq!(summary(&rig.get("web")), "gone");
}

#[tokio::test(start_paused = true)]
async fn deletion_cuts_back_offs_and_the_wait_for_room() {
    let rig = Rig::new(|name, _| match name {
        "crasher" => Script::exits(Duration::ZERO, 1),
        "absent" => Script { pull_error: Some("not found".into()), ..Script::default() },
        _ => Script { stop_time: Duration::MAX, ..Script::default() },
    });
    rig.run("big", app(cpus(8), json!({}))).await;
    rig.delete("big", 600);
    for name in ["crasher", "absent"] {
        rig.create(name, json!({"containers": [{"name": name}]}));
        assert_goes_at_once(&rig, name, "a back-off").await;
    }
    rig.create("late", app(cpus(1), json!({})));
    assert_goes_at_once(&rig, "late", "room").await;

    rig.create("evicted", app(cpus(1), json!({})));
    pass(1).await;
    let began = rig.elapsed();
    rig.control().evict("evicted", Failure::new("Terminated", "The node shuts down"), secs(5)).await;
    assert!(rig.elapsed() - began < secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_creates_runs_to_its_end_and_is_undone() {
    for (op, made) in
        [(Op::Prepare, "prepared"), (Op::CreateSandbox, "made sandbox"), (Op::StartContainer, "started app")]
    {
        let rig = Rig::new(steady);
        rig.spoil("web", op, 1, Fault::Delay(secs(20)));
        rig.create("web", plain());
        pass(5).await;
        rig.delete("web", 30);
        rig.until("web", "gone").await;
        assert_eq!((rig.elapsed().as_secs(), rig.times("web", made).len()), (20, 1), "{op:?}");
        rig.until_empty().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_image_cuts_the_pull_of_the_old_one() {
    let rig = Rig::new(steady);
    rig.spoil("web", Op::Pull, 1, Fault::HangBefore);
    rig.create("web", plain());
    pass(5).await;
    rig.patch_spec("web", app(json!({"image": "app:2"}), json!({})));
    rig.until("web", READY).await;
    assert_eq!(rig.elapsed().as_secs(), 5);
}

#[tokio::test(start_paused = true)]
async fn the_end_of_the_grace_period_only_moves_earlier() {
    // A hook that uses up the period leaves the container two seconds.
    for (container, second_grace, killed_after) in
        [(json!({}), 5, 15), (json!({}), 55, 60), (json!({"lifecycle": {"preStop": exec("drain")}}), 5, 17)]
    {
        let rig = Rig::new(|_, _| Script { stop_time: Duration::MAX, hook_time: secs(999), ..Script::default() });
        rig.run("web", app(container, json!({}))).await;
        rig.delete("web", 60);
        pass(10).await;
        rig.delete("web", second_grace);
        assert_eq!(rig.until_effect("web", "exited app#0 137").await.as_secs(), killed_after);
    }
}

#[tokio::test(start_paused = true)]
async fn one_hung_pod_holds_up_nothing_else() {
    use Op::*;
    let starting =
        [Observe, Prepare, SetUp, CreateSandbox, Image, Pull, Mounts, CreateContainer, StartContainer, Run, Probe];
    for op in starting.into_iter().chain([Stop, StopSandbox, TearDown, Release, Remove, RemoveSandbox, Forget]) {
        let rig = Rig::tuned(steady, |settings| settings.heartbeat.lease_duration = Some(secs(40)));
        rig.spoil("stuck", op, usize::MAX, Fault::HangBefore);
        rig.create("stuck", elaborate());
        pass(1).await;
        if !starting.contains(&op) {
            rig.delete("stuck", 30);
        }
        pass(1).await;
        rig.run("web", elaborate()).await;
        rig.delete("web", 30);
        rig.until("web", "gone").await;
        assert_eq!(rig.elapsed().as_secs(), 2, "{op:?}");

        pass(40).await;
        assert!(rig.api.calls().iter().filter(|call| call.path.contains("/leases")).count() >= 4, "{op:?}");
        assert_eq!(condition(&rig.api.get(NODE).unwrap(), "Ready")["status"], "True", "{op:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_during_a_hook_kills_nothing() {
    let rig = Rig::new(steady);
    rig.spoil("web", Op::Run, 2, Fault::LoseReply);
    rig.run("web", app(json!({"lifecycle": {"postStart": exec("hello")}}), json!({}))).await;
    assert_eq!(rig.times("web", "started").len(), 1, "{:?}", rig.story());
}
