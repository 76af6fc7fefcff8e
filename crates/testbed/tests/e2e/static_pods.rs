//! Pods from the manifest directory, and their mirrors.

use std::fs;

use ferrolet_testbed::{AGENT, AGENT_PORT, API_SERVER};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(mirror_follows_the_pod),
    case!(changed_manifest_replaces_the_pod),
    case!(backup_file_does_not_shadow_a_manifest).alone().stock_fails("reads every file"),
    case!(starts_without_the_api_server).alone(),
    case!(file_has_a_name_before_the_url).alone().stock_fails("runs whichever it saw first"),
];

fn saying(word: &str) -> Value {
    merge(running(&format!("echo {word}; {SLEEP}"), json!({})), json!({"terminationGracePeriodSeconds": 1}))
}

fn mirror_follows_the_pod(t: &Test) -> Result<()> {
    let mirror = t.write_manifest("pod.json", "pod", saying("hello"))?;
    let first = t.wait_ready(&mirror)?;
    assert_eq!(first["metadata"]["ownerReferences"][0]["kind"], "Node");
    let annotations = &first["metadata"]["annotations"];
    assert_eq!(annotations["kubernetes.io/config.source"], "file");
    assert_eq!(annotations["kubernetes.io/config.mirror"], annotations["kubernetes.io/config.hash"]);
    for either_uid in [uid(&first), text(&annotations["kubernetes.io/config.hash"])] {
        let run = format!("/run/{}/{mirror}/{either_uid}/main?cmd=echo+hi", t.namespace);
        assert_eq!(t.cluster.https(AGENT_PORT)?.request("POST", &run, &[], &[])?.success()?, "hi\n");
    }

    t.delete(&mirror)?;
    let second = t.wait(&mirror, "a new mirror", |pod| uid(pod) != uid(&first) && ready(pod))?;
    assert_eq!(instances(&second), instances(&first));
    fs::remove_file(t.cluster.path(&t.manifest_path("pod.json")))?;
    t.wait_gone(&mirror)
}

fn changed_manifest_replaces_the_pod(t: &Test) -> Result<()> {
    let mirror = t.write_manifest("pod.json", "pod", saying("old"))?;
    t.wait_logs(&mirror, "", "old\n")?;
    t.write_manifest("pod.json", "pod", saying("new"))?;
    t.wait_logs(&mirror, "", "new\n")?;
    fs::remove_file(t.cluster.path(&t.manifest_path("pod.json")))?;
    t.wait_gone(&mirror)
}

fn backup_file_does_not_shadow_a_manifest(t: &Test) -> Result<()> {
    t.cluster.service(AGENT).kill()?;
    let mirror = t.write_manifest("pod.yaml", "pod", saying("manifest"))?;
    t.write_manifest("pod.yaml.backup", "pod", saying("backup"))?;
    t.cluster.write(&t.manifest_path("broken.yaml"), "kind: [unclosed")?;
    t.cluster.start_agent(t.agent)?;
    t.wait_logs(&mirror, "", "manifest\n")
}

fn starts_without_the_api_server(t: &Test) -> Result<()> {
    let bound = t.start("bound", json!({}))?;
    t.cluster.service(AGENT).kill()?;
    t.cluster.service(API_SERVER).kill()?;
    let mirror =
        t.write_manifest("pod.json", "pod", t.sharing(running(&format!("echo >>/out/runs; {SLEEP}"), json!({}))))?;
    t.cluster.launch_agent(t.agent)?;
    t.wait_lines("runs", 1)?;
    assert_eq!(t.runtime_tasks(&bound)?.len(), 2, "a pod of the absent API server was stopped");

    t.cluster.service(API_SERVER).start()?;
    t.cluster.wait_for_api_server()?;
    t.wait_ready(&mirror)?;
    assert_eq!(t.lines("runs").len(), 1);
    assert_eq!(instances(&t.wait_ready("bound")?), instances(&bound));
    Ok(())
}

fn file_has_a_name_before_the_url(t: &Test) -> Result<()> {
    let served = json!({"metadata": {"namespace": t.namespace}, "spec": {"nodeName": null}});
    t.cluster.write(&t.shared("pod.json"), merge(pod("pod", saying("url")), served).to_string())?;
    let mut server = t.cluster.command("busybox");
    let _server = t.cluster.spawn(server.args(["httpd", "-f", "-p", "127.0.0.1:18010", "-h", &t.shared("")]))?;
    let url = json!({"staticPodURL": "http://127.0.0.1:18010/pod.json", "httpCheckFrequency": "1s"});
    t.cluster.start_agent(&t.agent.with_config(url))?;
    t.wait_logs(&format!("pod-{NODE}"), "", "url\n")?;

    let mirror = t.write_manifest("pod.json", "pod", saying("file"))?;
    t.wait_logs(&mirror, "", "file\n")?;
    fs::remove_file(t.cluster.path(&t.manifest_path("pod.json")))?;
    t.wait_logs(&mirror, "", "url\n")
}
