//! Comparing our status with the API server's copy, and the write that brings the copy in line.

use std::time::Duration;

use ferrolet_backend::{
    OrEmpty,
    api::{ContainerStatus, PodStatus},
};
use serde_json::{Value, json};

use super::{
    conditions::{DISRUPTION_TARGET, OWN, find},
    container_statuses, is_ready, is_terminal,
};

const PASSING: Duration = Duration::from_millis(100);
/// When nothing runs any more, a quick runtime has the pod's end within this time, and a write would only delay that.
const BEFORE_AN_END: Duration = Duration::from_millis(10);

/// The part of the server's copy that `ours` speaks for, in the same order, so that the two can be compared.
pub fn own_part(published: &PodStatus, ours: &PodStatus) -> PodStatus {
    let disruption = find(ours, DISRUPTION_TARGET).map(|_| DISRUPTION_TARGET);
    let kinds = disruption.into_iter().chain(OWN);
    PodStatus {
        conditions: ours.conditions.as_ref().map(|_| kinds.filter_map(|kind| find(published, kind).cloned()).collect()),
        nominated_node_name: None,
        resource_claim_statuses: None,
        extended_resource_claim_status: None,
        resize: None,
        ..published.clone()
    }
}

/// How long a change waits for the next to overtake it. Readiness won or lost, an end, and what the pod's owner is
/// waiting to see are written at once.
pub fn hold_time(published: &PodStatus, ours: &PodStatus, deleting: bool) -> Duration {
    let ready = |status| container_statuses(status).filter(|container| container.ready).count();
    let has_ended = |container: &ContainerStatus| container.state.as_ref().is_some_and(|it| it.terminated.is_some());
    if is_terminal(ours) {
        Duration::ZERO
    } else if is_ready(ours) != is_ready(published) || ready(ours) < ready(published) {
        if container_statuses(ours).all(has_ended) { BEFORE_AN_END } else { Duration::ZERO }
    } else if published.phase == ours.phase && is_ready(ours) && !deleting {
        // A deletion raises the generation, and nobody waits to see that observed.
        Duration::ZERO
    } else {
        PASSING
    }
}

/// A strategic merge patch that sets every field of ours and no other, whatever the server holds by then. The UID keeps
/// it off a later pod of the same name.
pub fn patch(uid: &str, ours: &PodStatus) -> Value {
    let mut status = json!(ours);
    let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
    for cleared in ["reason", "message", "podIP", "podIPs", "hostIP", "hostIPs"].into_iter().chain(lists) {
        status[cleared] = status[cleared].take();
    }
    // These lists merge by address, which would keep an old one.
    for addresses in ["podIPs", "hostIPs"] {
        if let Some(list) = status[addresses].as_array_mut() {
            list.push(json!({"$patch": "replace"}));
        }
    }
    if let Some(conditions) = status.get_mut("conditions").and_then(Value::as_array_mut) {
        for condition in conditions.iter_mut() {
            for cleared in ["reason", "message", "lastProbeTime"] {
                condition[cleared] = condition[cleared].take();
            }
        }
        let absent = OWN.into_iter().filter(|kind| ours.conditions.or_empty().iter().all(|own| own.type_ != *kind));
        conditions.extend(absent.map(|kind| json!({"type": kind, "$patch": "delete"})));
        let order: Vec<Value> = ours.conditions.or_empty().iter().map(|own| json!({"type": own.type_})).collect();
        status["$setElementOrder/conditions"] = order.into();
    }
    // `json!` would copy the status.
    let mut patch = json!({"metadata": {"uid": uid}});
    patch["status"] = status;
    patch
}
