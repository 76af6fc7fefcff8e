//! `ferrolet explain`, through the API server and on the node.

use std::fs;

use anyhow::Context;
use ferrolet_testbed::{ADMIN_KUBECONFIG, AGENT_PORT, Output};

use crate::harness::*;

const NO_EXPLAIN: &str = "has no such command";

pub const CASES: &[Case] = &[
    case!(reader_sees_a_stuck_pod_and_then_its_whole_start).stock_fails(NO_EXPLAIN),
    case!(mirror_pod_is_explained_from_afar_and_on_the_node).stock_fails(NO_EXPLAIN),
    case!(pod_that_no_agent_has_is_explained_from_its_status).stock_fails(NO_EXPLAIN),
    case!(pod_of_a_run_is_explained_without_a_cluster).stock_fails(NO_EXPLAIN),
];

/// With this as `$KUBECONFIG`, only an agent can answer.
const NO_KUBECONFIG: &str = "/run/absent";

fn try_explain(t: &Test, kubeconfig: &str, arguments: &[&str]) -> Result<Output> {
    let mut command = t.cluster.command(t.agent.program());
    t.cluster.output(command.env("KUBECONFIG", kubeconfig).arg("explain").args(arguments), "")
}

fn explain(t: &Test, kubeconfig: &str, arguments: &[&str]) -> Result<String> {
    let output = try_explain(t, kubeconfig, arguments)?;
    ensure!(output.status.success(), "{output:?}");
    Ok(output.stdout)
}

/// The JSON, once its timeline is the node's own and it passes `test`.
fn wait_explained(t: &Test, kubeconfig: &str, arguments: &[&str], test: impl Fn(&Value) -> bool) -> Result<Value> {
    eventually("the explanation", || {
        let told: Value = serde_json::from_str(&explain(t, kubeconfig, &[arguments, &["--json"]].concat())?)?;
        ensure!(told["timeline"].is_object() && told["estimated"] == false && test(&told), "{told}");
        Ok(told)
    })
}

/// Such as `pull main`, with `...` after a stage that has not ended.
fn stages(told: &Value) -> Vec<String> {
    let label = |it: &Value| {
        let open = if it["endMs"].is_null() { "..." } else { "" };
        format!("{} {}", text(&it["stage"]), text(&it["name"])).trim_end().to_owned() + open
    };
    items(&told["timeline"]["stages"]).iter().map(label).collect()
}

/// The kubeconfig of a user whose context has the case's namespace, and who may only do these things there.
fn user(t: &Test, name: &str, permissions: &[(&str, &str)]) -> Result<String> {
    t.kubectl(&["create", "serviceaccount", name])?;
    let account = format!("{}:{name}", t.namespace);
    for (verb, resource) in permissions {
        let role = format!("{name}-{resource}");
        t.kubectl(&["create", "role", &role, "--verb", verb, "--resource", resource])?;
        t.kubectl(&["create", "rolebinding", &role, "--role", &role, "--serviceaccount", &account])?;
    }
    let mut config: Value = serde_json::from_str(&fs::read_to_string(t.cluster.path(ADMIN_KUBECONFIG))?)?;
    config["users"][0]["user"] = json!({"token": t.kubectl(&["create", "token", name])?.trim()});
    config["contexts"][0]["context"]["namespace"] = json!(t.namespace);
    t.cluster.write(&t.shared(name), config.to_string())?;
    Ok(t.shared(name))
}

fn reader_sees_a_stuck_pod_and_then_its_whole_start(t: &Test) -> Result<()> {
    let mount = sleeping(json!({"volumeMounts": [{"name": "settings", "mountPath": "/settings"}]}));
    t.create("pod", merge(mount, json!({"volumes": [{"name": "settings", "configMap": {"name": "late"}}]})))?;
    let reader = user(t, "reader", &[("get", "pods"), ("list", "events")])?;
    let from_afar = ["pod/pod", "--kubeconfig", &reader];
    for (arguments, source) in [(&from_afar[..], "api"), (&["pod", "-n", &t.namespace], "agent")] {
        let told = wait_explained(t, NO_KUBECONFIG, arguments, |told| told["waits"][0]["detail"].is_string())?;
        assert_eq!([&told["source"], &told["waits"][0]["reason"]], [source, "Volume"]);
        assert_contains(text(&told["waits"][0]["detail"]), r#"configmap "late" not found"#);
        assert!(stages(&told).contains(&"volume settings...".into()), "{told}");
    }

    t.add("configmaps", "late", json!({}))?;
    let told = wait_explained(t, NO_KUBECONFIG, &from_afar, |told| told["timeline"]["outcome"] == "ready")?;
    for stage in ["admission", "volume settings", "sandbox", "pull main", "start main", "readiness main"] {
        assert!(stages(&told).contains(&stage.into()), "no {stage} in {told}");
    }
    assert_contains(&explain(t, NO_KUBECONFIG, &from_afar)?, "It is ready, and waits for nothing.\n\nBecame ready in ");
    assert_eq!(t.events("pod")?.iter().filter(|event| event["reason"] == "StartTimeline").count(), 1);
    let metrics = t.cluster.https(AGENT_PORT)?.request("GET", "/metrics", &[], &[])?.success()?;
    assert_contains(&metrics, r#"ferrolet_pod_start_stage_duration_seconds_count{stage="volume"}"#);

    let half_blind = user(t, "half-blind", &[("get", "pods")])?;
    let told = eventually("the permission", || explain(t, NO_KUBECONFIG, &["pod", "--kubeconfig", &half_blind]))?;
    ["It is ready", "events cannot be read", "estimated"].iter().for_each(|part| assert_contains(&told, part));
    Ok(())
}

fn mirror_pod_is_explained_from_afar_and_on_the_node(t: &Test) -> Result<()> {
    let failing = sleeping(json!({"readinessProbe": probe(shell(r"printf '\033[2Jwarming up'; exit 1"))}));
    let mirror = t.write_manifest("pod.json", "pod", merge(failing, json!({"terminationGracePeriodSeconds": 1})))?;
    let name = format!("{}/{mirror}", t.namespace);
    for arguments in [&[name.as_str()][..], &[&name, "--kubeconfig", ADMIN_KUBECONFIG]] {
        wait_explained(t, NO_KUBECONFIG, arguments, |told| {
            text(&told["waits"][0]["detail"]).contains("warming") && stages(told).contains(&"readiness main...".into())
        })?;
        assert_contains(&explain(t, NO_KUBECONFIG, arguments)?, r"Readiness probe failed: \u{1b}[2Jwarming up");
    }
    fs::remove_file(t.cluster.path(&t.manifest_path("pod.json")))?;
    t.wait_gone(&mirror)
}

fn pod_that_no_agent_has_is_explained_from_its_status(t: &Test) -> Result<()> {
    t.create("pod", json!({"nodeName": null, "schedulingGates": [{"name": "example.com/quota"}]}))?;
    let (name, several) = (format!("{}/pod", t.namespace), format!("{NO_KUBECONFIG}:{ADMIN_KUBECONFIG}"));
    assert_contains(&explain(t, &several, &[&name])?, "until these gates are removed: example.com/quota");
    let (reader, unread) = std::io::pipe()?;
    drop(reader);
    let mut command = t.cluster.command(t.agent.program());
    command.args(["explain", &name, "--kubeconfig", ADMIN_KUBECONFIG]).stdout(unread);
    ensure!(t.cluster.spawn(&mut command)?.wait()?.success(), "it failed because nobody read it");
    for (kubeconfig, name, error) in [
        (ADMIN_KUBECONFIG, "absent", r#"pods "absent" not found"#),
        (NO_KUBECONFIG, &name, "no agent on this machine has"),
    ] {
        let output = try_explain(t, kubeconfig, &[name])?;
        assert_eq!(output.status.code(), Some(1));
        assert_contains(&output.stderr, error);
    }
    Ok(())
}

fn pod_of_a_run_is_explained_without_a_cluster(t: &Test) -> Result<()> {
    let spec = t.sharing(once(running(&await_file("end"), json!({}))));
    let pod = pod(&t.namespace, spec);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| crate::run::run(t, &[pod]));
        let told = wait_explained(t, NO_KUBECONFIG, &[&t.namespace], |told| told["timeline"]["outcome"] == "ready");
        t.give("end")?;
        let output = run.join().ok().context("the run panicked")??;
        assert!(output.status.success(), "{output:?}");
        assert!(stages(&told?).contains(&"start main".into()));
        Ok(())
    })
}
