//! A container's environment variables and arguments.

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(variables_resolve),
    case!(arguments_expand),
    case!(services_are_linked),
    case!(missing_source_holds_the_container),
];

fn variables_resolve(t: &Test) -> Result<()> {
    t.add("configmaps", "map", json!({"data": {"A": "from-map", "B": "overridden"}}))?;
    t.add("secrets", "secret", json!({"stringData": {"key": "from-secret"}}))?;
    let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let resource = |name, selector| json!({"name": name, "valueFrom": {"resourceFieldRef": selector}});
    let fields = json!({
        "envFrom": [{"prefix": "P_", "configMapRef": {"name": "map"}}, {"secretRef": {"name": "absent", "optional": true}}],
        "env": [
            {"name": "P_B", "valueFrom": {"secretKeyRef": {"name": "secret", "key": "key"}}},
            {"name": "MIXED", "value": "$(P_A)+$$(P_B)+$(NONE)"},
            {"name": "OPTIONAL", "valueFrom": {"configMapKeyRef": {"name": "map", "key": "absent", "optional": true}}},
            field("POD_IP", "status.podIP"),
            field("HOST_IP", "status.hostIP"),
            field("NODE", "spec.nodeName"),
            field("POD_UID", "metadata.uid"),
            resource("CPUS", json!({"resource": "limits.cpu"})),
            resource("MIB", json!({"resource": "requests.memory", "divisor": "1Mi"})),
        ],
        "resources": {"requests": {"cpu": "1m", "memory": "32Mi"}, "limits": {"cpu": "1250m"}},
    });
    let seen = t.output("pod", running("env", fields))?;
    let pod = t.get("pod")?;
    for (name, value) in [
        ("P_A", Some("from-map")),
        ("P_B", Some("from-secret")),
        ("MIXED", Some("from-map+$(P_B)+$(NONE)")),
        ("OPTIONAL", None),
        ("POD_IP", pod["status"]["podIP"].as_str()),
        ("HOST_IP", Some(NODE_IP)),
        ("NODE", Some(NODE)),
        ("POD_UID", Some(uid(&pod))),
        ("CPUS", Some("2")),
        ("MIB", Some("32")),
        ("KUBERNETES_SERVICE_HOST", Some("10.96.0.1")),
    ] {
        assert_eq!(variable(&seen, name), value, "{name}");
    }
    Ok(())
}

fn variable<'a>(environment: &'a str, name: &str) -> Option<&'a str> {
    environment.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
}

fn arguments_expand(t: &Test) -> Result<()> {
    let fields = json!({
        "command": ["$(PROGRAM)", "%s|"],
        "args": ["$(WORDS)", "$$(WORDS)", "$(NONE)"],
        "env": [{"name": "PROGRAM", "value": "printf"}, {"name": "WORDS", "value": "a; b"}],
    });
    assert_eq!(t.output("pod", sleeping(fields))?, "a; b|$(WORDS)|$(NONE)|");
    Ok(())
}

fn services_are_linked(t: &Test) -> Result<()> {
    let service = t.add("services", "my-db", json!({"spec": {"ports": [{"name": "sql", "port": 5432}]}}))?;
    let ip = text(&service["spec"]["clusterIP"]);
    // The agent learns of the Service and of the pod on separate watches, so an early pod may miss it.
    let mut attempt = 0;
    let linked = eventually("a pod that sees the Service", || {
        attempt += 1;
        let seen = t.output(&format!("linked-{attempt}"), running("env", json!({})))?;
        ensure!(variable(&seen, "MY_DB_SERVICE_HOST") == Some(ip), "it saw {seen}");
        Ok(seen)
    })?;
    assert_eq!(variable(&linked, "MY_DB_SERVICE_PORT_SQL"), Some("5432"));
    assert_eq!(variable(&linked, "MY_DB_PORT_5432_TCP"), Some(format!("tcp://{ip}:5432").as_str()));

    let unlinked = t.output("unlinked", merge(running("env", json!({})), json!({"enableServiceLinks": false})))?;
    assert_eq!(variable(&unlinked, "MY_DB_SERVICE_HOST"), None);
    assert_eq!(variable(&unlinked, "KUBERNETES_SERVICE_PORT"), Some("443"));
    Ok(())
}

fn missing_source_holds_the_container(t: &Test) -> Result<()> {
    let env = json!([{"name": "VALUE", "valueFrom": {"configMapKeyRef": {"name": "late", "key": "key"}}}]);
    t.create("pod", sleeping(json!({"env": env})))?;
    assert_contains(&t.wait_stuck("pod", &["CreateContainerConfigError"])?, "late");
    t.add("configmaps", "late", json!({"data": {"key": "here"}}))?;
    t.wait_ready("pod")?;
    assert_eq!(t.exec("pod", "echo $VALUE")?, "here");
    Ok(())
}
