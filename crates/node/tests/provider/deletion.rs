//! Every delete reaches the provider, by UID.

use std::time::Duration;

use crate::rig::*;

fn graces(rig: &Rig) -> Vec<u64> {
    rig.world().deletes.iter().map(|(_, grace)| grace.as_secs()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_delete_reaches_the_provider_in_every_state() {
    for grace in [None, Some(0)] {
        for state in ["unsubmitted", "being created", "queued", "running", "ended"] {
            let rig = Rig::new(|world| world.queue = state == "queued").await;
            match state {
                "unsubmitted" => rig.fault(Op::Reserve, Fault::HangBefore),
                "being created" => rig.fault(Op::Create, Fault::Slow(20)),
                _ => {}
            }
            let uid = rig.add("p", json!({}));
            pass(1).await;
            if state == "ended" {
                rig.set(&uid, exited(0));
                rig.wait("p", "Succeeded").await;
                pass(300).await;
                assert_eq!(rig.count(Op::Delete), 0, "an ended pod keeps its logs");
            }
            rig.api.delete(&path("p"), grace).unwrap();
            pass(25).await;
            assert_eq!(rig.api.get(&path("p")), None, "{state}");
            let world = rig.world();
            assert_eq!(world.deletes.iter().map(|(uid, _)| uid).collect::<Vec<_>>(), [&uid], "{state}");
            assert!(world.jobs.is_empty(), "{state}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_pod_stays_until_the_provider_lets_go() {
    for fault in [down(), Fault::Panic] {
        let rig = Rig::new(|_| {}).await;
        rig.run("p", json!({})).await;
        rig.fault(Op::Delete, fault);
        rig.api.delete(&path("p"), None).unwrap();
        pass(900).await;
        assert_eq!(rig.status("p")["phase"], "Running");
        let graces = graces(&rig);
        assert!(graces.len() > 30 && graces[0] == 30 && graces[10] == 0, "the deadline moved: {graces:?}");
        rig.heal();
        rig.wait_gone("p").await;
        assert!(rig.world().jobs.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_shorter_grace_period_interrupts() {
    let rig = Rig::new(|_| {}).await;
    rig.run("p", json!({})).await;
    rig.fault(Op::Delete, Fault::HangBefore);
    rig.api.delete(&path("p"), Some(600)).unwrap();
    pass(10).await;
    rig.heal();
    rig.api.delete(&path("p"), Some(5)).unwrap();
    pass(1).await;
    assert_eq!((graces(&rig), rig.api.get(&path("p"))), (vec![600, 5], None));
}

#[tokio::test(start_paused = true)]
async fn no_exit_code_is_made_up() {
    for (code, shown, reason) in [(None, 137, "ContainerStatusUnknown"), (Some(0), 0, "Completed")] {
        let rig = Rig::new(|world| world.code_on_delete = code).await;
        rig.run("p", json!({})).await;
        rig.api.delete(&path("p"), None).unwrap();
        rig.wait_gone("p").await;
        let last = rig.api.history(&path("p")).pop().unwrap().object;
        let end = &main_of(&last["status"])["state"]["terminated"];
        assert_eq!((&end["exitCode"], &end["reason"]), (&json!(shown), &json!(reason)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_delete_spares_the_pod_that_took_the_name() {
    let rig = Rig::new(|_| {}).await;
    let first = rig.run("p", json!({})).await;
    rig.fault(Op::Delete, Fault::Slow(30));
    rig.api.delete(&path("p"), Some(0)).unwrap();
    let second = rig.run("p", json!({})).await;
    pass(300).await;
    assert_eq!(rig.world().deletes, [(first, Duration::ZERO)]);
    assert_eq!(rig.world().jobs.keys().map(ToString::to_string).collect::<Vec<_>>(), [second]);
    assert_eq!(rig.status("p")["phase"], "Running");
}

#[tokio::test(start_paused = true)]
async fn dangling_pods_go_at_start_and_later_but_not_while_the_api_is_silent() {
    let mut rig = Rig::new(|_| {}).await;
    let (kept, _) = (rig.run("kept", json!({})).await, rig.run("dangling", json!({})).await);
    rig.kill().await;
    rig.api.delete(&path("dangling"), Some(0)).unwrap();
    rig.api.set_faults(|_| ferrolet_api::fake::Fault::DropRequest);
    rig.start();
    pass(600).await;
    assert_eq!(rig.count(Op::Delete), 0);
    rig.api.clear_faults();
    pass(60).await;
    assert_eq!(rig.world().jobs.len(), 1);

    let stray = PodRef { uid: "stray".into(), namespace: "default".into(), name: "kept".into() };
    rig.world().jobs.insert(stray.uid.clone(), (stray, ProvidedPod::default()));
    pass(91).await;
    assert_eq!(rig.world().jobs.keys().map(ToString::to_string).collect::<Vec<_>>(), [kept]);
}

#[tokio::test(start_paused = true)]
async fn an_overdue_pod_is_cancelled() {
    let rig = Rig::new(|_| {}).await;
    rig.run("p", json!({"activeDeadlineSeconds": 100})).await;
    assert_eq!(rig.wait("p", "Failed").await["reason"], "DeadlineExceeded");
    assert!(rig.world().jobs.is_empty());
}
