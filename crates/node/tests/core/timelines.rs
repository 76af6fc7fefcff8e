//! The stages of a start, in the agent's account of a pod and in the one event that carries them.

use std::time::Duration;

use ferrolet_rules::timeline::{ANNOTATION, EVENT_REASON, Outcome, Timeline};
use ferrolet_sim::{Script, Verdicts};
use serde_json::{Value, json};

use crate::rig::*;

fn explaining(scripts: Scripts) -> Rig {
    Rig::tuned(scripts, |settings| settings.explains = true)
}

/// Each event that holds a timeline: how often it was written, and the timeline.
fn told(rig: &Rig) -> Vec<(u64, Timeline)> {
    let read = |event: Value| {
        let timeline = serde_json::from_str(text(&event["metadata"]["annotations"][ANNOTATION])).expect("JSON");
        (event["count"].as_u64().expect("a count"), timeline)
    };
    let events = rig.api.list("/api/v1/namespaces/default/events").into_iter();
    events.filter(|event| event["reason"] == EVENT_REASON).map(read).collect()
}

/// In whole seconds.
fn rows(timeline: &Timeline) -> Vec<String> {
    let end = |ms: Option<u64>| ms.map(|ms| (ms / 1000).to_string()).unwrap_or_default();
    timeline.stages.iter().map(|it| format!("{} {}..{}", it.label(), it.begin_ms / 1000, end(it.end_ms))).collect()
}

#[tokio::test(start_paused = true)]
async fn a_quick_start_is_told_once() {
    let rig = explaining(|name, _| match name {
        "init" => Script::exits(secs(1), 0),
        _ => Script { pull_time: secs(2), start_time: secs(1), ..Script::default() },
    });
    rig.create("web", app(json!({}), json!({"initContainers": [{"name": "init"}]})));
    pass(2000).await;
    let [(1, timeline)] = &told(&rig)[..] else { panic!("{:?}", told(&rig)) };
    let expected = [
        "admission 0..0",
        "prepare 0..0",
        "sandbox 0..0",
        "pull init 0..0",
        "start init 0..0",
        "init init 0..1",
        "pull app 1..3",
        "start app 3..4",
        "readiness app 4..4",
    ];
    assert_eq!((rows(timeline), timeline.outcome), (expected.map(String::from).into(), Some(Outcome::Ready)));
    assert_eq!(rig.control().account("default", "web").unwrap().1.timeline.as_ref(), Some(timeline));

    rig.restart().await;
    pass(2000).await;
    assert_eq!((told(&rig).len(), rig.control().account("default", "web").unwrap().1.timeline), (1, None));
}

#[tokio::test(start_paused = true)]
async fn a_stuck_start_is_told_in_the_same_event_as_its_end() {
    let rig = explaining(|_, _| Script { readiness: Verdicts::failing().then(secs(600), true), ..Script::default() });
    rig.create("web", app(json!({"readinessProbe": exec("check")}), json!({})));
    pass(500).await;
    let [(1, timeline)] = &told(&rig)[..] else { panic!("{:?}", told(&rig)) };
    assert_eq!(timeline.summary(), "Not ready after 5.0s; unfinished: readiness app");
    let remarks = || rig.control().account("default", "web").unwrap().1.remarks;
    assert_eq!(Vec::from_iter(remarks().into_iter().map(|it| it.reason)), ["Unhealthy"]);

    rig.until("web", READY).await;
    pass(1).await;
    let [(2, timeline)] = &told(&rig)[..] else { panic!("{:?}", told(&rig)) };
    assert_eq!((timeline.outcome, timeline.open().count(), remarks().len()), (Some(Outcome::Ready), 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_new_agent_takes_up_a_start_that_is_stuck() {
    let rig = explaining(|_, _| Script { pull_error: Some("denied".into()), ..Script::default() });
    rig.create("web", plain());
    pass(2).await;
    rig.restart().await;
    pass(2000).await;
    // It is told of again before the event would expire.
    let [(2, timeline)] = &told(&rig)[..] else { panic!("{:?}", told(&rig)) };
    assert!(timeline.resumed && rows(timeline).contains(&"pull app 0..".into()), "{timeline:?}");
}

#[tokio::test(start_paused = true)]
async fn a_huge_pod_has_a_bounded_event_though_its_other_events_are_over_their_limit() {
    let rig = explaining(|_, _| Script { start_time: Duration::from_millis(1), ..Script::default() });
    let containers = Vec::from_iter((0..70).map(|number| json!({"name": format!("{number:063}")})));
    rig.create("web", json!({"containers": containers}));
    pass(60).await;
    let [(1, timeline)] = &told(&rig)[..] else { panic!("{:?}", told(&rig)) };
    assert_eq!((timeline.truncated, timeline.stages.len(), timeline.outcome), (true, 3 + 3 * 64, Some(Outcome::Ready)));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_stays_stuck_is_told_of_for_a_day_and_then_when_it_moves() {
    let rig = explaining(steady);
    rig.create("web", app(json!({}), json!({"readinessGates": [{"conditionType": "example.com/open"}]})));
    let writes = || told(&rig).iter().map(|(count, _)| count).sum::<u64>();
    pass(25 * 3600).await;
    let after_a_day = writes();
    pass(2 * 3600).await;
    assert_eq!((after_a_day, writes()), (49, 49));

    rig.patch_status("web", json!({"conditions": [{"type": "example.com/open", "status": "True"}]}));
    pass(10).await;
    assert_eq!((writes(), told(&rig)[0].1.outcome), (50, Some(Outcome::Ready)));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_was_dropped_while_the_agent_was_down_has_no_start() {
    let rig = explaining(|_, _| Script { stop_time: secs(60), ..Script::default() });
    rig.run("web", plain()).await;
    pass(10).await;
    rig.kill().await;
    rig.delete("web", 0);
    rig.start();
    tokio::time::sleep(Duration::from_millis(500)).await;
    let account = rig.control().account("default", "web").unwrap().1;
    assert_eq!((account.removed, account.timeline), (true, None));
}

#[tokio::test(start_paused = true)]
async fn each_of_twenty_containers_keeps_its_warning() {
    let rig = explaining(|_, _| Script { readiness: Verdicts::failing(), ..Script::default() });
    let probed = |number| json!({"name": format!("app{number}"), "readinessProbe": exec("check")});
    rig.create("web", json!({"containers": Vec::from_iter((0..20).map(probed))}));
    pass(60).await;
    assert_eq!(rig.control().account("default", "web").unwrap().1.remarks.len(), 20);
}
