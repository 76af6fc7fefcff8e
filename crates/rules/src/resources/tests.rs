use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::testing::{from, pod, seeded, sidecar, sized};

#[test]
fn a_pod_needs_its_peak_and_its_overhead() {
    let cpu = |amount: &str| sized("c", &format!("cpu={amount}"), "");
    for (spec, millicores) in [
        (json!({"containers": [cpu("100m"), cpu("0.25")]}), 350),
        (json!({"initContainers": [cpu("3"), cpu("2")], "containers": [cpu("1")]}), 3000),
        (json!({"initContainers": [sidecar(cpu("1")), cpu("3")], "containers": [cpu("1")]}), 4000),
        (json!({"initContainers": [cpu("3"), sidecar(cpu("1"))], "containers": [cpu("1")]}), 3000),
        (json!({"containers": [cpu("1")], "overhead": {"cpu": "50m"}}), 1050),
        (json!({"containers": [cpu("1")], "resources": cpu("4")["resources"], "overhead": {"cpu": "1"}}), 5000),
    ] {
        assert_eq!(Bound::Request.of_pod(&pod(spec.clone()))[CPU], millicores, "{spec}");
    }
}

#[test]
fn overhead_raises_only_the_limits_that_are_set() {
    let spec =
        json!({"containers": [sized("a", "", "cpu=1"), sized("b", "", "")], "overhead": {"cpu": "1", "memory": "1"}});
    assert_eq!(Bound::Limit.of_pod(&pod(spec.clone())), Amounts::from([(CPU.into(), 2000)]));
    assert!(!is_limited(&pod(spec), CPU));
}

#[test]
fn classes_of_service() {
    let (full, none) = (sized("a", "cpu=1 memory=1Ki", "cpu=1000m memory=1024"), sized("b", "", ""));
    for (spec, class) in [
        (json!({}), Qos::BestEffort),
        (json!({"containers": [sized("a", "cpu=0 example.com/gpu=1", "example.com/gpu=1")]}), Qos::BestEffort),
        (json!({"containers": [sized("a", "cpu=1", "cpu=1")]}), Qos::Burstable),
        (json!({"containers": [full]}), Qos::Guaranteed),
        (json!({"containers": [full], "initContainers": [none]}), Qos::Burstable),
        (json!({"containers": [none], "resources": full["resources"]}), Qos::Guaranteed),
    ] {
        assert_eq!(Qos::of(&pod(spec.clone())), class, "{spec}");
    }
    let recorded = Pod { status: from(json!({"qosClass": "Burstable"})), ..pod(json!({})) };
    assert_eq!(Qos::of(&recorded), Qos::Burstable);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_request_is_the_most_that_runs_at_once(inits in prop::collection::vec((1..99_i64, any::<bool>()), 0..6), app in 1..99_i64) {
        let container = |&(size, lasts): &(i64, bool)| {
            let container = sized("c", &format!("memory={size}"), "");
            if lasts { sidecar(container) } else { container }
        };
        let lasting_before = |place: usize| inits[..place].iter().filter(|init| init.1).map(|init| init.0).sum::<i64>();
        let moments = inits.iter().map(|init| init.0).chain([app]).enumerate().map(|(place, own)| own + lasting_before(place));
        let spec = json!({"initContainers": inits.iter().map(container).collect::<Vec<_>>(), "containers": [container(&(app, false))]});
        prop_assert_eq!(Some(Bound::Request.of_pod(&pod(spec))[MEMORY]), moments.max());
    }
}
