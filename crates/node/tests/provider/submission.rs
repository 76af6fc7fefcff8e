//! Each pod reaches the provider once, whatever goes wrong on the way.

use ferrolet_api::fake::{Fault as ApiFault, Method};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn transient_errors_are_retried_without_limit_and_fail_nothing() {
    for (op, fault) in [(Op::Create, down()), (Op::Create, Fault::Fail(Error::failed("quota"))), (Op::Reserve, down())]
    {
        let rig = Rig::new(|_| {}).await;
        rig.fault(op, fault);
        rig.add("p", json!({}));
        pass(1800).await;
        let status = rig.status("p");
        assert_eq!((&status["phase"], &status["reason"]), (&json!("Pending"), &json!("ProviderFailed")));
        assert!((60..130).contains(&rig.count(op)), "{} tries", rig.count(op));
        rig.heal();
        assert_eq!(rig.wait("p", "Running").await["reason"], Value::Null);
        assert_eq!(rig.world().created.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_answer_submits_nothing_twice() {
    for (fault, unsure) in [(Fault::LoseReply, false), (Fault::LoseReply, true), (Fault::HangAfter, true)] {
        let rig = Rig::new(|world| world.unsure = unsure).await;
        // The outage goes on, so the node cannot find out at first.
        rig.faults(move |op, _| match op {
            Op::Create => fault.clone(),
            Op::Status => down(),
            _ => Fault::Serve,
        });
        rig.add("p", json!({}));
        pass(900).await;
        rig.heal();
        rig.wait("p", "Running").await;
        assert_eq!(rig.count(Op::Create), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_doubtful_pod_is_submitted_again_only_after_a_while() {
    let rig = Rig::new(|world| world.unsure = true).await;
    rig.fault(Op::Create, down());
    rig.add("p", json!({}));
    pass(29).await;
    assert_eq!(rig.count(Op::Create), 1);
    rig.heal();
    rig.wait("p", "Running").await;
    assert_eq!(rig.world().created.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_is_killed_at_any_step_submits_once() {
    let steps = [Op::Reserve, Op::Create, Op::Status, Op::Ping];
    for (op, fault) in steps.into_iter().flat_map(|op| [(op, Fault::HangBefore), (op, Fault::HangAfter)]) {
        for (unsure, publishes) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut rig = Rig::new(|world| world.unsure = unsure).await;
            rig.fault(op, fault.clone());
            let lost = move |method: &Method| !publishes && method == Method::PATCH;
            rig.api.set_faults(move |call| if lost(&call.method) { ApiFault::DropRequest } else { ApiFault::Serve });
            rig.add("p", json!({}));
            pass(2).await;
            rig.kill().await;
            rig.heal();
            rig.api.clear_faults();
            rig.start();
            pass(300).await;
            let outcome = (rig.status("p")["phase"].clone(), rig.world().created.len());
            assert_eq!(outcome, (json!("Running"), 1), "{op:?} {fault:?} unsure={unsure} publishes={publishes}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_was_taken_is_not_submitted_again_after_a_restart() {
    let mut rig = Rig::new(|world| world.queue = true).await;
    rig.fault(Op::Create, Fault::LoseReply);
    rig.add("p", json!({}));
    pass(5).await;
    rig.kill().await;
    rig.world().jobs.clear();
    rig.start();
    assert_eq!(rig.wait("p", "Failed").await["reason"], "NotFound");
    assert_eq!(rig.count(Op::Create), 1);
}

#[tokio::test(start_paused = true)]
async fn refusals_end_the_pod_and_say_why() {
    let rig = Rig::new(|_| {}).await;
    rig.add("needy", json!({"initContainers": [{"name": "first"}]}));
    let status = rig.wait("needy", "Failed").await;
    assert_eq!(status["reason"], "Unsupported");
    assert!(status["message"].as_str().unwrap().contains("spec.initContainers{first}"), "{status}");
    assert_eq!(rig.count(Op::Create), 0);

    rig.fault(Op::Create, Fault::Fail(Error::rejected("NoSuchQueue", "there is no queue gpu")));
    rig.add("refused", json!({}));
    let status = rig.wait("refused", "Failed").await;
    assert_eq!((&status["reason"], &status["message"]), (&json!("NoSuchQueue"), &json!("there is no queue gpu")));
    pass(600).await;
    assert_eq!(rig.count(Op::Create), 1);
    assert_eq!(rig.warnings().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_makes_the_provider_panic_or_hang_costs_no_other() {
    for (op, fault) in [(Op::Create, Fault::Panic), (Op::Status, Fault::Panic), (Op::Create, Fault::HangBefore)] {
        let rig = Rig::new(|_| {}).await;
        rig.faults(move |call, pods| if call == op && pods.contains(&"bad") { fault.clone() } else { Fault::Serve });
        rig.add("bad", json!({}));
        let good = rig.run("good", json!({})).await;
        pass(20).await;
        rig.set(&good, exited(0));
        pass(6).await;
        assert_eq!(
            (&rig.status("good")["phase"], &rig.status("bad")["phase"]),
            (&json!("Succeeded"), &json!("Pending"))
        );
        rig.heal();
        rig.wait("bad", "Running").await;
        assert_eq!(rig.world().created.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn the_environment_is_resolved_and_waits_for_its_sources() {
    let rig = Rig::new(|world| world.reserved = vec![[10, 5, 0, 7].into()]).await;
    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let from_map = json!({"name": "WORD", "valueFrom": {"configMapKeyRef": {"name": "map", "key": "word"}}});
    let env = [field("POD_IP", "status.podIP"), field("HOST_IP", "status.hostIP"), from_map];
    rig.add("p", json!({"containers": [{"name": "main", "env": env, "args": ["$(WORD) from $(POD_IP)"]}]}));
    pass(100).await;
    assert_eq!(main_of(&rig.status("p"))["state"]["waiting"]["reason"], "CreateContainerConfigError");
    rig.api.put("/api/v1/namespaces/default/configmaps/map", json!({"data": {"word": "hello"}}));
    pass(1).await;
    assert_eq!((&rig.status("p")["phase"], &rig.status("p")["podIP"]), (&json!("Running"), &json!("10.5.0.7")));
    let process = rig.world().created[0].processes["main"].clone();
    assert_eq!((&*process.args[0], process.var("HOST_IP")), ("hello from 10.5.0.7", Some("10.0.0.1")));
    assert_eq!(rig.count(Op::Reserve), 1);
}
