use serde_json::json;

use super::*;
use crate::testing::{from, pod, sized};

#[test]
fn the_policy_of_what_changed_decides_the_way() {
    let mut container = sized("app", "cpu=1 memory=1Ki", "");
    container["resizePolicy"] = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    let container: Container = from(container);
    for (requests, limits, way) in [
        ("cpu=1000m memory=1024", "", Actuation::None),
        ("cpu=1 memory=1Ki ephemeral-storage=1", "cpu=0", Actuation::None),
        ("cpu=1 memory=1Ki", "cpu=2", Actuation::InPlace),
        ("cpu=2 memory=2Ki", "", Actuation::Restart),
    ] {
        let resources = from(sized("app", requests, limits)["resources"].take());
        assert_eq!(actuation(&container, &ContainerFacts { resources, ..Default::default() }), way, "{requests}");
    }
    assert_eq!(actuation(&container, &ContainerFacts::default()), Actuation::None);
}

#[test]
fn a_pod_keeps_its_allocation_and_takes_its_other_changes() {
    let allocated = pod(json!({"containers": [sized("app", "cpu=1", "")]}));
    let desired = pod(json!({"containers": [sized("app", "cpu=2", "")], "activeDeadlineSeconds": 5}));
    let kept = keep_allocation(&desired, &allocated);
    assert!(is_resized(&desired, &allocated) && !is_resized(&kept, &allocated));
    assert_eq!(kept.spec().active_deadline_seconds, Some(5));
}

#[test]
fn the_status_tells_the_allocation_only_if_the_spec_may_not() {
    let (one, pending) = (sized("app", "cpu=1", ""), json!([{"type": RESIZE_PENDING, "status": "True"}]));
    let never_run = json!({"name": "app", "allocatedResources": {"cpu": "1"}});
    for (status, millicores) in [
        (json!({"observedGeneration": 2, "containerStatuses": [one]}), None),
        (json!({"containerStatuses": [one]}), None),
        (json!({"observedGeneration": 1, "containerStatuses": [one]}), Some(1000)),
        (json!({"observedGeneration": 2, "conditions": pending, "containerStatuses": [one]}), Some(1000)),
        (json!({"observedGeneration": 2, "conditions": pending, "containerStatuses": [never_run]}), Some(1000)),
    ] {
        let pod = Pod { status: from(status.clone()), ..pod(json!({"containers": [sized("app", "cpu=2", "")]})) };
        assert_eq!(recall_allocation(&pod).map(|pod| Bound::Request.of_pod(&pod)[CPU]), millicores, "{status}");
    }
}
