use std::collections::BTreeMap;

use ferrolet_backend::{Feature, Pressure, api::Taint};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::{
    resources::Amounts,
    testing::{from, pod, seeded, sidecar, sized},
};

fn reason(verdict: Result<(), Rejection>) -> String {
    verdict.err().map(|rejection| rejection.reason).unwrap_or_default()
}

#[test]
fn placement() {
    let labels = BTreeMap::from([("kubernetes.io/os".into(), "linux".into()), ("rack".into(), "7".into())]);
    let terms = |terms: Value| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}});
    let rack = |operator: &str, value: &str| json!({"matchExpressions": [{"key": "rack", "operator": operator, "values": [value]}]});
    let host = Host { name: "node", labels: &labels, taints: &[], supplemental_groups_policy: false };
    for (spec, refusal) in [
        (json!({"nodeSelector": {"rack": "7"}, "nodeName": "node", "os": {"name": "linux"}}), ""),
        (json!({"nodeSelector": {"rack": "8"}}), "NodeAffinity"),
        (json!({"nodeName": "other"}), "NodeName"),
        (json!({"os": {"name": "windows"}}), "PodOSNotSupported"),
        (json!({"securityContext": {"supplementalGroupsPolicy": "Strict"}}), "SupplementalGroupsPolicyNotSupported"),
        (terms(json!([rack("NotIn", "7"), rack("Lt", "10")])), ""),
        (terms(json!([rack("Gt", "7"), rack("Gt", "x"), rack("DoesNotExist", ""), {}])), "NodeAffinity"),
        (terms(json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node"]}]}])), ""),
    ] {
        assert_eq!(reason(check_placement(&pod(spec.clone()), host)), refusal, "{spec}");
    }

    let taints: Vec<Taint> =
        from(json!([{"key": "a", "value": "1", "effect": "NoExecute"}, {"key": "b", "effect": "NoSchedule"}]));
    for (toleration, refusal) in [
        (json!({"key": "a", "value": "1"}), ""),
        (json!({"operator": "Exists"}), ""),
        (json!({"key": "a", "value": "2"}), "TaintToleration"),
        (json!({"key": "a", "operator": "Exists", "effect": "NoSchedule"}), "TaintToleration"),
    ] {
        let verdict = check_placement(&pod(json!({"tolerations": [toleration]})), Host { taints: &taints, ..host });
        assert_eq!(reason(verdict), refusal, "{toleration}");
    }
}

#[test]
fn pressure() {
    let burstable = json!({"containers": [sized("app", "cpu=1", "")]});
    for (spec, disk, conditions) in [
        (json!({}), false, Some("MemoryPressure")),
        (json!({"tolerations": [{"operator": "Exists"}]}), false, None),
        (burstable.clone(), false, None),
        (burstable, true, Some("MemoryPressure DiskPressure")),
        (json!({"priority": 2_000_000_000}), true, None),
    ] {
        let refusal = check_pressure(&pod(spec.clone()), Pressure { memory: true, disk, pids: false }).err();
        let expected =
            conditions.map(|names| Rejection::new("Evicted", format!("The node had condition: [{names}]. ")));
        assert_eq!(refusal, expected, "{spec}");
    }
}

#[test]
fn what_is_lacking_is_named() {
    let mounting = |volume: Value| json!({"containers": [{"name": "app", "volumeMounts": [{"name": volume["name"], "mountPath": "/v"}]}], "volumes": [volume]});
    let probed = json!({"containers": [{"name": "app", "livenessProbe": {"exec": {}}}]});
    for (spec, lacking) in [
        (json!({"volumes": [{"name": "unused", "csi": {"driver": "x"}}]}), None),
        (mounting(json!({"name": "kube-api-access-1", "projected": {}})), None),
        (mounting(json!({"name": "v", "emptyDir": {}})), Some("spec.volumes{v}.emptyDir")),
        (mounting(json!({"name": "v", "csi": {"driver": "x"}})), Some("spec.volumes{v}.csi")),
        (mounting(json!({"name": "v"})), Some("spec.volumes{v}")),
        (probed, Some("spec.containers{app}.livenessProbe.exec")),
        (json!({"initContainers": [sidecar(json!({"name": "s"}))]}), Some("spec.initContainers{s}.restartPolicy")),
        (json!({"hostPID": true, "resourceClaims": [{"name": "gpu"}]}), Some("spec.resourceClaims, spec.hostPID")),
    ] {
        let message = check_support(&pod(spec.clone()), &[Feature::Probes]).err().map(|rejection| rejection.message);
        assert_eq!(message, lacking.map(|fields| format!("this node does not support {fields}")), "{spec}");
    }
}

fn charge(requests: &str, priority: i32) -> Charge {
    Charge::of(&pod(json!({"containers": [sized("app", requests, "")], "priority": priority})))
}

fn node() -> Amounts {
    Amounts::from([("cpu".into(), 8000), ("memory".into(), 8), ("pods".into(), 110)])
}

fn outcome(fit: Fit) -> String {
    if let Fit::Never(rejection) = fit { rejection.reason } else { format!("{fit:?}") }
}

#[test]
fn a_pod_fits_now_soon_or_never() {
    let mut ledger = Ledger::default();
    ledger.charge("stays".into(), charge("cpu=4", 0));
    ledger.charge("leaves".into(), charge("cpu=3", 0));
    ledger.mark_leaving("leaves");
    for (requests, expected) in [
        ("cpu=1 example.com/unlisted=5", "Now"),
        ("cpu=4", "Soon"),
        ("cpu=5 memory=9", "OutOfcpu"),
        ("hugepages-2Mi=2Mi", "OutOfhugepages-2Mi"),
    ] {
        assert_eq!(outcome(ledger.fit(&charge(requests, 0), &node())), expected, "{requests}");
    }
    for (requests, expected) in [("cpu=9", Some("Infeasible")), ("cpu=6", Some("Deferred")), ("cpu=5", None)] {
        let pending = ledger.resize(&"stays".into(), charge(requests, 0), &node()).err();
        assert_eq!(pending.map(|pending| pending.reason), expected, "{requests}");
    }
}

#[test]
fn host_ports_clash_by_number_protocol_and_address() {
    let with = |port: &Value| Charge::of(&pod(json!({"containers": [{"name": "app", "ports": [port]}]})));
    let mut ledger = Ledger::default();
    ledger.charge("holder".into(), with(&json!({"hostPort": 80, "hostIP": "192.0.2.1"})));
    for (port, expected) in [
        (json!({"hostPort": 80, "hostIP": "0.0.0.0", "protocol": "TCP"}), "NodePorts"),
        (json!({"hostPort": 80, "hostIP": "192.0.2.2"}), "Now"),
        (json!({"hostPort": 80, "protocol": "UDP"}), "Now"),
        (json!({"containerPort": 80}), "Now"),
    ] {
        assert_eq!(outcome(ledger.fit(&with(&port), &node())), expected, "{port}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_ledger_grants_exactly_what_is_free(steps in prop::collection::vec((0..5_u8, 0..7_u32), 0..30)) {
        let (mut ledger, mut held) = (Ledger::default(), BTreeMap::new());
        for (pod, size) in steps {
            let (uid, wanted) = (pod.to_string(), charge(&format!("cpu={size}"), 0));
            if size == 0 {
                prop_assert_eq!(ledger.release(&uid).is_some(), held.remove(&pod).is_some());
                continue;
            }
            let others: u32 = held.iter().filter(|(other, _)| **other != pod).map(|(_, size)| size).sum();
            let granted = if held.contains_key(&pod) {
                ledger.resize(&uid.into(), wanted, &node()).is_ok()
            } else {
                (ledger.fit(&wanted, &node()) == Fit::Now).then(|| ledger.charge(uid.into(), wanted)).is_some()
            };
            prop_assert_eq!(granted, others + size <= 8);
            held.extend(granted.then_some((pod, size)));
        }
    }

    #[test]
    fn preemption_frees_enough_and_needs_each_victim(sizes in prop::collection::vec((0..3_u32, 0..3_u32), 4), wanted in (1..9_u32, 1..9_u32)) {
        let of = |(cpu, memory), priority| charge(&format!("cpu={cpu} memory={memory}"), priority);
        let fit_without = |gone: &[&str]| {
            let mut ledger = Ledger::default();
            sizes.iter().enumerate().for_each(|(uid, size)| ledger.charge(uid.to_string().into(), of(*size, 0)));
            gone.iter().for_each(|uid| drop(ledger.release(uid)));
            ledger.fit(&of(wanted, 2_000_000_000), &node())
        };
        let victims = if let Fit::AfterPreempting(victims) = fit_without(&[]) { victims } else { Vec::new() };
        let victims: Vec<&str> = victims.iter().map(|uid| &**uid).collect();
        prop_assert_eq!(fit_without(&victims), Fit::Now);
        for spared in &victims {
            let rest: Vec<&str> = victims.iter().copied().filter(|victim| victim != spared).collect();
            prop_assert_ne!(fit_without(&rest), Fit::Now);
        }
    }
}
