//! Pods that the node turns away.

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(unfit_pods_are_rejected),
    case!(host_port_has_one_holder),
    case!(unsupported_volumes_are_refused_by_name).stock_fails("tries to mount them"),
    case!(ended_pods_free_their_room).alone(),
    case!(untolerated_taint_rejects).alone(),
];

fn assert_rejected(t: &Test, name: &str, spec: Value, reason: &str) -> Result<()> {
    t.create(name, spec)?;
    let pod = t.wait_phase(name, "Failed")?;
    assert_eq!(pod["status"]["reason"], reason);
    assert_contains(text(&pod["status"]["message"]), "Pod was rejected: ");
    assert_eq!(t.wait_event(name, reason, "")?["type"], "Warning");
    assert!(t.runtime_containers(&pod)?.is_empty(), "{name} got a sandbox");
    Ok(())
}

fn unfit_pods_are_rejected(t: &Test) -> Result<()> {
    let requesting = |requests| sleeping(json!({"resources": {"requests": requests}}));
    let big_init = container("init", "true", json!({"resources": {"requests": {"cpu": "4000"}}}));
    let sysctl = json!({"securityContext": {"sysctls": [{"name": "kernel.msgmax", "value": "65536"}]}});
    for (name, spec, reason) in [
        ("cpu", requesting(json!({"cpu": "4000"})), "OutOfcpu"),
        ("memory", requesting(json!({"memory": "1Pi"})), "OutOfmemory"),
        ("init", json!({"initContainers": [big_init]}), "OutOfcpu"),
        ("selector", json!({"nodeSelector": {"pool": "none"}}), "NodeAffinity"),
        ("windows", json!({"os": {"name": "windows"}}), "PodOSNotSupported"),
        ("sysctl", sysctl, "SysctlForbidden"),
    ] {
        assert_rejected(t, name, spec, reason)?;
    }
    Ok(())
}

fn host_port_has_one_holder(t: &Test) -> Result<()> {
    let spec = sleeping(json!({"ports": [{"containerPort": 80, "hostPort": 18001}]}));
    t.start("first", spec.clone())?;
    assert_rejected(t, "second", spec, "NodePorts")
}

fn unsupported_volumes_are_refused_by_name(t: &Test) -> Result<()> {
    let iscsi = json!({"targetPortal": "10.99.0.9:3260", "iqn": "iqn.2001-04.com.example:disk", "lun": 0});
    for (name, kind, source) in [("one", "iscsi", iscsi), ("two", "fc", json!({"wwids": ["3600508b400105e21"]}))] {
        let spec = sleeping(json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}));
        let pod = t.create(name, merge(spec, json!({"volumes": [{"name": "data", kind: source}]})))?;
        until(&format!("a warning that names {kind}"), || {
            let names_it =
                |event: &Value| event["type"] == "Warning" && text(&event["message"]).to_lowercase().contains(kind);
            Ok(t.events(name)?.iter().any(names_it))
        })?;
        assert!(t.runtime_containers(&pod)?.is_empty(), "{name} was started without its volume");
    }
    Ok(())
}

fn ended_pods_free_their_room(t: &Test) -> Result<()> {
    t.cluster.start_agent(&t.agent.with_config(json!({"maxPods": 1})))?;
    t.wait_node("room for one pod", |node| node["status"]["allocatable"]["pods"] == "1")?;
    t.start("first", t.sharing(once(running(&await_file("go"), json!({})))))?;
    assert_rejected(t, "second", json!({}), "OutOfpods")?;
    t.give("go")?;
    t.wait_phase("first", "Succeeded")?;
    t.start("third", json!({})).map(drop)
}

fn untolerated_taint_rejects(t: &Test) -> Result<()> {
    // The controller manager would delete the pod, racing the agent's verdict.
    let controllers = t.cluster.service("controller-manager");
    controllers.freeze()?;
    let taint = |taints| t.api.patch(NODE_PATH, &json!({"spec": {"taints": taints}}));
    taint(json!([{"key": "reserved", "effect": "NoExecute"}]))?;
    // A restart is the one sure sign that the agent has seen the taint.
    let outcome = t.cluster.start_agent(t.agent).and_then(|()| {
        t.start("tolerant", json!({"tolerations": [{"operator": "Exists"}]}))?;
        t.create("intolerant", json!({}))?;
        t.wait_phase("intolerant", "Failed")
    });
    taint(Value::Null)?;
    controllers.thaw()?;
    assert_eq!(outcome?["status"]["reason"], "TaintToleration");
    Ok(())
}
