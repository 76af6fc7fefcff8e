//! What a pod's status makes of the provider's answers, and of its silence.

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn polling_is_batched_and_writes_only_changes() {
    let rig = Rig::new(|_| {}).await;
    let uids: Vec<_> = (0..50).map(|n| rig.add(&format!("p{n}"), json!({}))).collect();
    pass(1).await;
    rig.world().calls.clear();
    // Some providers make the start time up at each answer.
    rig.set(&uids[0], ContainerState::Running { started: Timestamp::UNIX_EPOCH });
    pass(50).await;
    let sizes: Vec<_> = rig.world().calls.iter().filter(|(op, _)| *op == Op::Status).map(|(_, pods)| *pods).collect();
    assert_eq!(sizes, [50; 10]);
    assert_eq!(rig.api.history(&path("p0")).len(), 2, "one write should take a pod to Running");
    rig.set(&uids[7], exited(3));
    pass(5).await;
    assert_eq!(main_of(&rig.status("p7"))["state"]["terminated"]["exitCode"], 3);
    assert_eq!(rig.status("p7")["phase"], "Failed");
}

#[tokio::test(start_paused = true)]
async fn a_pushed_change_is_published_at_once_and_a_lost_one_by_the_resync() {
    let rig = Rig::new(|world| (world.capabilities.notifies, world.queue) = (true, true)).await;
    let uid = rig.add("p", json!({}));
    pass(1).await;
    assert_eq!(rig.status("p")["podIP"], Value::Null);
    rig.change(&uid, |job| (job.containers[0].state, job.containers[0].ready) = (running(), Some(false)));
    pass(1).await;
    let status = rig.status("p");
    assert_eq!((&status["phase"], &main_of(&status)["ready"]), (&json!("Running"), &json!(false)));
    assert_eq!((&status["podIP"], &main_of(&status)["containerID"]), (&json!("10.0.0.1"), &json!("ferrolet://job-1")));
    pass(40).await;
    assert_eq!(rig.count(Op::Status), 2);
    rig.world().jobs.get_mut(&*uid).unwrap().1.containers[0].state = exited(0);
    pass(60).await;
    assert_eq!(rig.status("p")["phase"], "Succeeded");
}

#[tokio::test(start_paused = true)]
async fn a_running_pod_that_is_lost_fails_at_once() {
    let rig = Rig::new(|_| {}).await;
    let uid = rig.run("p", json!({"containers": [{"name": "main"}, {"name": "over"}]})).await;
    rig.change(&uid, |job| job.containers[1].state = exited(0));
    pass(6).await;
    let before = rig.status("p");
    rig.world().jobs.clear();
    pass(5).await;
    let status = rig.status("p");
    assert_eq!((&status["phase"], &status["reason"]), (&json!("Failed"), &json!("NotFound")));
    assert_eq!(status["message"], "The pod status was not found and may have been deleted from the provider");
    let (state, end) = (&main_of(&status)["state"], &main_of(&status)["state"]["terminated"]);
    assert_eq!((&end["exitCode"], &end["reason"], &state["running"]), (&json!(-137), &json!("NotFound"), &Value::Null));
    assert_eq!(end["startedAt"], main_of(&before)["state"]["running"]["startedAt"]);
    assert_eq!(status["containerStatuses"][1]["state"], before["containerStatuses"][1]["state"]);
}

#[tokio::test(start_paused = true)]
async fn a_pending_pod_is_lost_only_once_it_is_a_minute_old() {
    let rig = Rig::new(|world| world.queue = true).await;
    let uid = rig.add("p", json!({"containers": [{"name": "main"}, {"name": "late"}]}));
    pass(1).await;
    rig.set(&uid, running());
    pass(5).await;
    rig.world().jobs.clear();
    pass(52).await;
    assert_eq!(rig.status("p")["phase"], "Pending");
    pass(9).await;
    assert_eq!(rig.status("p")["reason"], "NotFound");
    assert_eq!(rig.count(Op::Create), 1);
}

#[tokio::test(start_paused = true)]
async fn an_old_pod_that_is_still_being_created_is_left_alone() {
    let rig = Rig::new(|_| {}).await;
    rig.faults(|op, _| match op {
        Op::Create => Fault::Slow(100),
        Op::Status => down(),
        _ => Fault::Serve,
    });
    let uid = rig.add("p", json!({}));
    pass(101).await;
    // The provider took the pod, and is slow to show it.
    let job = rig.world().jobs.remove(&*uid).unwrap();
    rig.heal();
    pass(50).await;
    assert_eq!(rig.status("p")["phase"], "Pending");
    rig.world().jobs.insert(uid.into(), job);
    rig.wait("p", "Running").await;
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_never_taken_for_absence() {
    for (op, fault) in [(Op::Status, down()), (Op::Status, Fault::HangBefore), (Op::Ping, down())] {
        let mut rig = Rig::new(|world| world.unsure = true).await;
        rig.run("p", json!({})).await;
        rig.fault(op, fault);
        rig.world().jobs.clear();
        pass(900).await;
        rig.kill().await;
        rig.start();
        pass(900).await;
        assert_eq!(rig.api.history(&path("p")).len(), 2, "{op:?}");
        // A healthy provider that keeps not knowing the pod has lost it.
        rig.heal();
        pass(110).await;
        assert_eq!(rig.status("p")["phase"], "Running");
        assert_eq!(rig.wait("p", "Failed").await["reason"], "NotFound");
    }
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_restarts_keeps_the_pod_running() {
    let rig = Rig::new(|world| world.capabilities.features = vec![Feature::Restarts]).await;
    let uid = rig.run("p", json!({"restartPolicy": "OnFailure"})).await;
    for (restarts, state) in [(0, exited(3)), (0, ContainerState::Created), (1, running())] {
        rig.change(&uid, |job| (job.containers[0].restarts, job.containers[0].state) = (restarts, state));
        pass(6).await;
        assert_eq!(rig.status("p")["phase"], "Running");
    }
    let main = main_of(&rig.status("p")).clone();
    assert_eq!((&main["restartCount"], &main["lastState"]["terminated"]["exitCode"]), (&json!(1), &json!(3)));
    rig.set(&uid, exited(0));
    rig.wait("p", "Succeeded").await;
    pass(5).await;
    assert_eq!(rig.warnings(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn without_restarts_the_pod_ends_and_says_so() {
    let rig = Rig::new(|_| {}).await;
    let uid = rig.run("p", json!({"restartPolicy": "Always"})).await;
    rig.set(&uid, exited(1));
    rig.wait("p", "Failed").await;
    pass(60).await;
    assert_eq!(rig.warnings(), ["NotRestarted"]);
}

#[tokio::test(start_paused = true)]
async fn neither_a_phase_nor_an_end_is_taken_back() {
    let rig = Rig::new(|_| {}).await;
    let uid = rig.run("p", json!({"containers": [{"name": "main"}, {"name": "requeued"}]})).await;
    rig.change(&uid, |job| (job.containers[0].state, job.containers[1].state) = (exited(0), ContainerState::Created));
    pass(6).await;
    rig.set(&uid, running());
    pass(6).await;
    let status = rig.status("p");
    assert_eq!(
        (&status["phase"], &main_of(&status)["state"]["terminated"]["exitCode"]),
        (&json!("Running"), &json!(0))
    );
}
