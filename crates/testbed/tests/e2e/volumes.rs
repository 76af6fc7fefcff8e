//! Volumes that the agent makes itself, and subPath.

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(changes_reach_a_running_pod),
    case!(missing_source_holds_the_pod),
    case!(empty_dir_is_shared_and_outlives_a_container),
    case!(host_path_types_are_checked),
    case!(read_only_mount_refuses_writes),
    case!(modes_and_owners_apply),
    case!(projected_volume_joins_its_sources),
    case!(sub_path_selects_a_part),
    case!(sub_path_stays_in_its_volume),
    case!(change_needs_no_resync).alone().stock_fails("refreshes volumes only when it syncs the pod"),
];

/// A spec whose container runs `script` with each volume at `/<its name>`.
fn mounting(script: &str, volumes: Value) -> Value {
    let mount = |volume: &Value| json!({"name": volume["name"], "mountPath": format!("/{}", text(&volume["name"]))});
    let mounts: Value = items(&volumes).iter().map(mount).collect();
    merge(running(script, json!({"volumeMounts": mounts})), json!({"volumes": volumes}))
}

fn wait_content(t: &Test, files: &str, expected: &str) -> Result<()> {
    eventually(&format!("{files} to hold {expected:?}"), || {
        let content = t.exec("pod", &format!("cat {files}"))?;
        ensure!(content == expected, "they hold {content:?}");
        Ok(())
    })
}

fn changes_reach_a_running_pod(t: &Test) -> Result<()> {
    t.add("configmaps", "map", json!({"data": {"key": "old ", "dropped": "x"}}))?;
    t.add("secrets", "secret", json!({"stringData": {"key": "old "}}))?;
    let volumes = json!([
        {"name": "map", "configMap": {"name": "map"}},
        {"name": "secret", "secret": {"secretName": "secret"}},
        {"name": "late", "configMap": {"name": "late", "optional": true}},
        {"name": "self", "downwardAPI": {"items": [{"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}}]}},
    ]);
    t.start("pod", mounting(SLEEP, volumes))?;
    t.api.patch(&t.path("configmaps/map"), &json!({"data": {"key": "new ", "dropped": null}}))?;
    t.api.patch(&t.path("secrets/secret"), &json!({"stringData": {"key": "newer "}}))?;
    t.add("configmaps", "late", json!({"data": {"key": "here "}}))?;
    t.patch("pod", json!({"metadata": {"labels": {"tier": "web"}}}))?;
    wait_content(t, "/map/key /secret/key /late/key /self/labels", r#"new newer here tier="web""#)?;
    until("the dropped key to go", || Ok(t.exec("pod", "ls /map")? == "key"))
}

fn change_needs_no_resync(t: &Test) -> Result<()> {
    t.cluster.start_agent(&t.agent.with_config(json!({"syncFrequency": "1h"})))?;
    t.add("configmaps", "map", json!({"data": {"key": "old"}}))?;
    t.start("pod", mounting(SLEEP, json!([{"name": "map", "configMap": {"name": "map"}}])))?;
    t.let_the_agent_work()?;
    t.api.patch(&t.path("configmaps/map"), &json!({"data": {"key": "new"}}))?;
    wait_content(t, "/map/key", "new")
}

fn missing_source_holds_the_pod(t: &Test) -> Result<()> {
    let pod = t.create("pod", mounting(SLEEP, json!([{"name": "secret", "secret": {"secretName": "late"}}])))?;
    t.wait_event("pod", "FailedMount", "late")?;
    assert!(t.runtime_containers(&pod)?.is_empty(), "a pod that cannot start holds a sandbox");
    t.add("secrets", "late", json!({"stringData": {"key": "here"}}))?;
    t.wait_ready("pod")?;
    wait_content(t, "/secret/key", "here")
}

fn empty_dir_is_shared_and_outlives_a_container(t: &Test) -> Result<()> {
    let script = "[ -e /data/main ] || { echo main >/data/main; exit 1; }; cat /data/init /data/main; stat -c %a /data";
    let init =
        container("init", "echo init >/data/init", json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}));
    let spec = mounting(script, json!([{"name": "data", "emptyDir": {}}]));
    t.create("pod", merge(spec, json!({"initContainers": [init], "restartPolicy": "OnFailure"})))?;
    t.wait_phase("pod", "Succeeded")?;
    t.wait_logs("pod", "container=main", "init\nmain\n777\n")
}

fn host_path_types_are_checked(t: &Test) -> Result<()> {
    let host_path = |name, file, kind| json!({"name": name, "hostPath": {"path": t.shared(file), "type": kind}});
    let made = json!([
        host_path("directory", "deep/directory", "DirectoryOrCreate"),
        host_path("file", "file", "FileOrCreate")
    ]);
    let seen = t.output("creates", mounting("stat -c %a /directory /file; echo written >/file", made))?;
    assert_eq!(words(&seen), ["755", "644"]);
    assert_eq!(t.lines("file"), ["written"]);

    t.create("mismatch", mounting(SLEEP, json!([host_path("wrong", "file", "Directory")])))?;
    t.wait_event("mismatch", "FailedMount", "is not a directory").map(drop)
}

fn read_only_mount_refuses_writes(t: &Test) -> Result<()> {
    t.add("configmaps", "map", json!({}))?;
    let volumes = json!([{"name": "data", "emptyDir": {}}, {"name": "map", "configMap": {"name": "map"}}]);
    let mounts = json!([
        {"name": "data", "mountPath": "/open"},
        {"name": "data", "mountPath": "/closed", "readOnly": true},
        {"name": "map", "mountPath": "/map"},
    ]);
    let script = "for place in open closed map; do touch /$place/file 2>/dev/null && echo $place; done; true";
    assert_eq!(
        t.output("pod", merge(running(script, json!({"volumeMounts": mounts})), json!({"volumes": volumes})))?,
        "open"
    );
    Ok(())
}

fn modes_and_owners_apply(t: &Test) -> Result<()> {
    t.add("configmaps", "map", json!({"data": {"a": "one", "b": "two"}}))?;
    let volumes = json!([
        {"name": "map", "configMap": {"name": "map", "items": [{"key": "a", "path": "deep/a", "mode": 0o400}]}},
        {"name": "ram", "emptyDir": {"medium": "Memory", "sizeLimit": "8Mi"}},
    ]);
    let script = "stat -Lc %a:%g /map/deep/a /ram; df -k /ram | awk 'NR == 2 {print $1, $2}'; ls /map";
    let seen = t.output("pod", merge(mounting(script, volumes), json!({"securityContext": {"fsGroup": 77}})))?;
    assert_eq!(words(&seen), ["440:77", "3777:77", "tmpfs", "8192", "deep"]);
    Ok(())
}

fn projected_volume_joins_its_sources(t: &Test) -> Result<()> {
    t.add("configmaps", "map", json!({"binaryData": {"binary": "AAEC"}}))?;
    t.add("secrets", "secret", json!({"stringData": {"secret": "hush"}}))?;
    let sources = json!([
        {"configMap": {"name": "map"}},
        {"secret": {"name": "secret"}},
        {"downwardAPI": {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]}},
        {"serviceAccountToken": {"path": "token", "audience": "vault"}},
    ]);
    t.start("pod", mounting(SLEEP, json!([{"name": "all", "projected": {"sources": sources, "defaultMode": 0o440}}])))?;
    assert_eq!(t.exec("pod", "cd /all; xxd -p binary; stat -Lc %a secret; cat secret name")?, "000102\n440\nhushpod");
    let review = json!({"spec": {"token": t.exec("pod", "cat /all/token")?, "audiences": ["vault"]}});
    assert_eq!(
        t.api.create("/apis/authentication.k8s.io/v1/tokenreviews", &review)?["status"]["audiences"],
        json!(["vault"])
    );
    Ok(())
}

fn sub_path_selects_a_part(t: &Test) -> Result<()> {
    t.add("configmaps", "map", json!({"data": {"key": "value\n"}}))?;
    let fields = json!({
        "env": [{"name": "PART", "value": "blue"}],
        "volumeMounts": [
            {"name": "map", "mountPath": "/one-file", "subPath": "key"},
            {"name": "data", "mountPath": "/whole"},
            {"name": "data", "mountPath": "/part", "subPathExpr": "parts/$(PART)"},
        ],
    });
    let volumes = json!([{"name": "map", "configMap": {"name": "map"}}, {"name": "data", "emptyDir": {}}]);
    let spec = running("cat /one-file; touch /part/file; find /whole -type f", fields);
    assert_eq!(t.output("pod", merge(spec, json!({"volumes": volumes})))?, "value\n/whole/parts/blue/file");
    Ok(())
}

fn sub_path_stays_in_its_volume(t: &Test) -> Result<()> {
    let mount = json!({"name": "data", "mountPath": "/data"});
    let init = container("init", &format!("ln -s {} /data/link", t.shared("")), json!({"volumeMounts": [mount]}));
    let spec = sleeping(json!({"volumeMounts": [merge(mount, json!({"subPath": "link"}))]}));
    t.create("pod", merge(spec, json!({"initContainers": [init], "volumes": [{"name": "data", "emptyDir": {}}]})))?;
    assert_contains(&t.wait_stuck("pod", &["CreateContainerConfigError"])?, "subPath");
    Ok(())
}
