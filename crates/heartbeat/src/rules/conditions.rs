//! The Node's conditions. Their reasons and messages are the kubelet's, which alerts and tools match on.

use ferrolet_backend::{Timestamp, api::NodeCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::Facts;

const READY: &str = "Ready";

/// The conditions that this node writes, `Ready` last. A transition time moves only with the status, and a heartbeat time
/// is left as it was, so that a condition that has not changed equals its `current` self.
pub fn own(facts: &Facts, current: &[NodeCondition], now: Timestamp) -> Vec<NodeCondition> {
    let pressure = facts.pressure();
    let mut own = vec![
        match pressure.memory {
            false => condition("MemoryPressure", false, "KubeletHasSufficientMemory", "sufficient memory available"),
            true => condition("MemoryPressure", true, "KubeletHasInsufficientMemory", "insufficient memory available"),
        },
        match pressure.disk {
            false => condition("DiskPressure", false, "KubeletHasNoDiskPressure", "no disk pressure"),
            true => condition("DiskPressure", true, "KubeletHasDiskPressure", "disk pressure"),
        },
        match pressure.pids {
            false => condition("PIDPressure", false, "KubeletHasSufficientPID", "sufficient PID available"),
            true => condition("PIDPressure", true, "KubeletHasInsufficientPID", "insufficient PID available"),
        },
        ready(facts),
    ];
    for extra in facts.description.value.iter().flat_map(|description| &description.conditions) {
        if find(&own, &extra.type_).is_none() {
            own.insert(own.len() - 1, extra.clone());
        }
    }
    for condition in &mut own {
        let before = find(current, &condition.type_);
        let unchanged_since =
            before.filter(|b| b.status == condition.status).and_then(|b| b.last_transition_time.clone());
        condition.last_transition_time = unchanged_since.or(Some(Time(now)));
        condition.last_heartbeat_time = before.and_then(|before| before.last_heartbeat_time.clone());
    }
    own
}

pub fn find<'a>(conditions: &'a [NodeCondition], kind: &str) -> Option<&'a NodeCondition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

/// The reason of the event that marks a change to `after`, if it is one of the kubelet's conditions and its status changed.
pub fn event_reason(before: &[NodeCondition], after: &NodeCondition) -> Option<String> {
    let earlier = find(before, &after.type_).map(|condition| &condition.status);
    // Every node starts out not ready. That is no news.
    let born_unready = earlier.is_none() && after.type_ == READY && after.status != "True";
    let what = after.reason.as_deref()?.strip_prefix("Kubelet")?;
    (earlier != Some(&after.status) && !born_unready).then(|| format!("Node{what}"))
}

fn ready(facts: &Facts) -> NodeCondition {
    let network = facts.network_problem().map(|problem| format!("container runtime network not ready: {problem}"));
    let (status, reason, message) = match (facts.runtime_problem(), network) {
        _ if facts.shutting_down => (false, "KubeletNotReady", "node is shutting down".to_owned()),
        (None, None) => (true, "KubeletReady", "kubelet is posting ready status".to_owned()),
        (Some(cause), None) | (None, Some(cause)) => (false, "KubeletNotReady", cause),
        (Some(runtime), Some(network)) => (false, "KubeletNotReady", format!("[{runtime}, {network}]")),
    };
    NodeCondition { message: Some(message), ..condition(READY, status, reason, "") }
}

fn condition(kind: &str, status: bool, reason: &str, kubelet_has: &str) -> NodeCondition {
    NodeCondition {
        type_: kind.to_owned(),
        status: if status { "True" } else { "False" }.to_owned(),
        reason: Some(reason.to_owned()),
        message: Some(format!("kubelet has {kubelet_has}")),
        ..NodeCondition::default()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ferrolet_backend::{Health, NodeDescription, Pressure};

    use super::{super::Reading, *};

    fn facts(failure: Option<&str>, network_problem: Option<&str>) -> Facts {
        let health = Health { network_problem: network_problem.map(Into::into), ..Health::default() };
        Facts {
            description: Reading { value: Some(Arc::default()), failure: None },
            health: Reading { value: Some(health), failure: failure.map(Into::into) },
            pressure: None,
            shutting_down: false,
        }
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn ready_names_its_causes() {
        let both = "[container runtime is down: eof, container runtime network not ready: no CNI]";
        for (facts, status, message) in [
            (facts(None, None), "True", "kubelet is posting ready status"),
            (Facts::default(), "False", "container runtime status check may not have completed yet"),
            (facts(Some("eof"), None), "False", "container runtime is down: eof"),
            (facts(None, Some("no CNI")), "False", "container runtime network not ready: no CNI"),
            (facts(Some("eof"), Some("no CNI")), "False", both),
            (Facts { shutting_down: true, ..facts(None, None) }, "False", "node is shutting down"),
        ] {
            let ready = own(&facts, &[], at(0)).pop().unwrap();
            assert_eq!((&*ready.type_, &*ready.status, ready.message.as_deref()), (READY, status, Some(message)));
        }
    }

    #[test]
    fn each_pressure_sets_its_own_condition_and_event() {
        let calm = own(&facts(None, None), &[], at(0));
        for (pressure, event) in [
            (Pressure { memory: true, ..Pressure::default() }, "NodeHasInsufficientMemory"),
            (Pressure { disk: true, ..Pressure::default() }, "NodeHasDiskPressure"),
            (Pressure { pids: true, ..Pressure::default() }, "NodeHasInsufficientPID"),
        ] {
            let pressed = own(&Facts { pressure: Some(pressure), ..facts(None, None) }, &calm, at(1));
            let events: Vec<_> = pressed.iter().filter_map(|condition| event_reason(&calm, condition)).collect();
            assert_eq!(events, [event]);
        }
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let down = own(&facts(Some("eof"), None), &[], at(1));
        for (facts, since) in [(facts(Some("eof"), None), 1), (facts(None, Some("no CNI")), 1), (facts(None, None), 2)]
        {
            assert_eq!(own(&facts, &down, at(2)).pop().unwrap().last_transition_time, Some(Time(at(since))));
        }
    }

    #[test]
    fn a_backend_adds_conditions_but_cannot_override_ready() {
        let conditions = vec![condition("QueueOpen", true, "Open", ""), condition(READY, true, "Mine", "")];
        let mut facts = facts(Some("eof"), None);
        facts.description.value = Some(Arc::new(NodeDescription { conditions, ..NodeDescription::default() }));
        let own = own(&facts, &[], at(0));
        let last: Vec<_> = own[3..].iter().map(|condition| (&*condition.type_, &*condition.status)).collect();
        assert_eq!(last, [("QueueOpen", "True"), (READY, "False")]);
    }
}
