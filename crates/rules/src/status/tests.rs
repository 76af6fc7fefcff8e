use ferrolet_backend::{ContainerFacts, ContainerState, Exit, OrEmpty, PodExt};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::testing::{from, pod, seeded};

/// A run that is going, or has ended with this code.
fn run(code: Option<i32>, attempt: u32) -> ContainerFacts {
    let time = Timestamp::constant(1000, 0);
    let exit = |code| Exit { code, reason: "Why".into(), started: Some(time), finished: time, ..Exit::default() };
    let state = code.map_or(ContainerState::Running { started: time }, |code| ContainerState::Exited(exit(code)));
    ContainerFacts { id: format!("run-{attempt}").into(), attempt, state, ..ContainerFacts::default() }
}

fn two_containers() -> Pod {
    pod(json!({"containers": [{"name": "b"}, {"name": "a"}]}))
}

/// A view in which each container has these runs, newest first.
fn view<'a>(pod: &'a Pod, runs: &'a [Vec<ContainerFacts>], ended: bool) -> PodView<'a> {
    let containers = pod.containers().iter().zip(runs).map(|(container, runs)| {
        let waiting = Shown::Waiting { why: None, last: None };
        let shown = runs.first().map_or(waiting, |run| Shown::Run { run, previous: runs.get(1) });
        let up = runs.first().is_some_and(ContainerFacts::is_running);
        ContainerView { role: Role::Regular, container, shown, started: up, ready: up }
    });
    let containers = containers.collect();
    let (failure, resizing, handle) = (None, None, None);
    PodView { pod, runtime_name: "rt", containers, sandbox_ready: !ended, ips: None, ended, failure, resizing, handle }
}

fn status_at(view: &PodView<'_>, previous: &PodStatus, second: i64) -> PodStatus {
    let now = Timestamp::constant(second, 5);
    view.status(Surroundings { previous, published: Some(previous), host_ips: &[], resize_pending: None, now })
}

fn readiness(status: &PodStatus) -> String {
    let ready = conditions::find(status, "Ready").unwrap();
    [&ready.reason, &ready.message].into_iter().flatten().cloned().collect::<Vec<_>>().join(": ")
}

#[test]
fn phase_and_readiness() {
    let (pod, failure) = (two_containers(), Failure::deadline_exceeded());
    let (none, up, good, bad) = (vec![], vec![run(None, 0)], vec![run(Some(0), 0)], vec![run(Some(1), 0)]);
    let unready = "ContainersNotReady: containers with unready status:";
    for (runs, ended, failed, phase, why) in [
        ([&up, &none], false, false, "Pending", format!("{unready} [a]")),
        ([&up, &up], false, false, "Running", String::new()),
        ([&up, &up], false, true, "Running", format!("{unready} [b a]")),
        ([&good, &good], false, false, "Running", format!("{unready} [b a]")),
        ([&good, &good], true, false, "Succeeded", "PodCompleted".into()),
        ([&good, &good], true, true, "Failed", "PodFailed".into()),
        ([&good, &bad], true, false, "Failed", "PodFailed".into()),
        ([&good, &none], true, false, "Failed", "PodFailed".into()),
    ] {
        let runs = runs.map(Vec::clone);
        let view = PodView { failure: failed.then_some(&failure), ..view(&pod, &runs, ended) };
        let status = status_at(&view, &PodStatus::default(), 0);
        assert_eq!((status.phase.as_deref(), readiness(&status)), (Some(phase), why));
        assert_eq!(status.reason.is_some(), ended && failed);
        assert_eq!(status.container_statuses.or_empty()[0].name, "a");
    }
}

#[test]
fn gates() {
    let (pod, runs) = (pod(json!({"readinessGates": [{"conditionType": "lb"}]})), [vec![run(None, 0)]]);
    for (conditions, why) in [
        (json!([]), r#"ReadinessGatesNotReady: corresponding condition of pod readiness gate "lb" does not exist."#),
        (
            json!([{"type": "lb", "status": "False"}]),
            r#"ReadinessGatesNotReady: the status of pod readiness gate "lb" is not "True", but False"#,
        ),
        (json!([{"type": "lb", "status": "True"}]), ""),
    ] {
        assert_eq!(readiness(&status_at(&view(&pod, &runs, false), &from(json!({"conditions": conditions})), 0)), why);
    }
}

#[test]
fn containers_share_the_room_for_termination_messages() {
    let (pod, exit) = (two_containers(), Exit { message: format!("x{}", "é".repeat(4000)), ..Exit::default() });
    let runs = [vec![], vec![ContainerFacts { state: ContainerState::Exited(exit), ..run(None, 0) }]];
    let status = json!(status_at(&view(&pod, &runs, true), &PodStatus::default(), 0));
    let message = |place: usize| status["containerStatuses"][place]["state"]["terminated"]["message"].as_str().unwrap();
    assert_eq!(
        (message(0).len(), message(1)),
        (6143, "The container could not be located when the pod was terminated")
    );
}

#[test]
fn addresses_follow_the_node_s_first_family() {
    let ips = |text: &str| text.split(' ').map(|ip| ip.parse().unwrap()).collect::<Vec<IpAddr>>();
    assert_eq!(pod_addresses(&ips("10.0.0.1 10.0.0.2 fd00::1"), &ips("fd00::9")), ips("fd00::1 10.0.0.1"));
}

#[test]
fn a_patch_names_its_pod_clears_what_is_ours_and_leaves_the_rest() {
    let (pod, runs) = (two_containers(), [vec![], vec![]]);
    let patch = patch("uid", &status_at(&view(&pod, &runs, false), &PodStatus::default(), 0));
    assert_eq!(patch["metadata"], json!({"uid": "uid"}));
    for field in ["reason", "message", "podIP", "podIPs", "hostIP", "initContainerStatuses"] {
        assert_eq!(patch["status"].get(field), Some(&Value::Null), "{field}");
    }
    assert_eq!(patch["status"].get("resourceClaimStatuses"), None);
    let conditions = patch["status"]["conditions"].as_array().unwrap();
    assert!(conditions.contains(&json!({"type": RESIZE_PENDING, "$patch": "delete"})));
    assert!(conditions.iter().all(|condition| condition["type"] != "DisruptionTarget"));
}

fn any_runs() -> impl Strategy<Value = Vec<Vec<ContainerFacts>>> {
    let runs = (prop::option::of(0..2), 0..4_u32).prop_map(|(code, count)| {
        let latest = count.checked_sub(1).map(|attempt| run(code, attempt));
        latest.into_iter().chain(count.checked_sub(2).map(|attempt| run(Some(1), attempt))).collect()
    });
    prop::collection::vec(runs, 2)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn times_move_only_with_a_change_and_lost_readiness_is_urgent(before in any_runs(), after in any_runs()) {
        let pod = two_containers();
        let first = status_at(&view(&pod, &before, false), &PodStatus::default(), 1);
        let second = status_at(&view(&pod, &after, false), &first, 2);
        prop_assert_eq!(&status_at(&view(&pod, &after, false), &second, 3), &second);
        prop_assert_eq!(&first.start_time, &second.start_time);
        for (old, new) in first.conditions.or_empty().iter().zip(second.conditions.or_empty()) {
            prop_assert_eq!(old.status == new.status, old.last_transition_time == new.last_transition_time);
        }
        let runs = after.iter().flatten().any(ContainerFacts::is_running);
        let longest = std::time::Duration::from_millis(if runs { 0 } else { 10 });
        prop_assert!(is_ready(&first) == is_ready(&second) || hold_time(&first, &second, true) <= longest);
    }

    #[test]
    fn a_status_gives_back_its_runs_and_is_found_among_foreign_fields(runs in any_runs()) {
        let pod = two_containers();
        let ours = status_at(&view(&pod, &runs, false), &PodStatus::default(), 1);
        let essence = |run: &ContainerFacts| (run.id.clone(), run.attempt, run.state.clone());
        for (shown, runs) in ours.container_statuses.or_empty().iter().rev().zip(&runs) {
            prop_assert!(published_runs(shown).map(|run| essence(&run)).eq(runs.iter().map(essence)));
        }
        let mut theirs = PodStatus { nominated_node_name: Some("node".into()), ..ours.clone() };
        let conditions = theirs.conditions.get_or_insert_default();
        conditions.push(from(json!({"type": "DisruptionTarget", "status": "True"})));
        conditions.reverse();
        prop_assert_eq!(own_part(&theirs, &ours), ours);
    }
}
