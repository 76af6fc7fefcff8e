use ferrolet_backend::PodExt;
use ferrolet_formats::document::Document;
use serde_json::json;

use super::yaml;
use crate::Source;
use crate::manifest::{self, Contents, Manifest};

fn read(text: &str, source: Source) -> Result<Contents, String> {
    manifest::read(Document::parse(text.as_bytes()).unwrap(), source, "n")
}

fn good(text: &str) -> Manifest {
    read(text, Source::File).unwrap().manifests.remove(0)
}

#[test]
fn a_pod_gets_the_api_servers_defaults_and_the_kubelets_edits() {
    let rest = "    args: [a, ~]
    ports: [{containerPort: 80}]
    env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
    readinessProbe: {httpGet: {port: 80}, periodSeconds: 0}
    resources: {limits: {cpu: 0.5, memory: 1e6}, requests: {cpu: 100u}}
  hostNetwork: yes
  volumes: [{name: a}, {name: b, hostPath: {path: /b}}, {name: c, downwardAPI: {defaultMode: 0600}}]
";
    let expected = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": "web-n", "namespace": "default", "uid": "u", "annotations": {
            "kubernetes.io/config.hash": "u", "kubernetes.io/config.seen": "t", "kubernetes.io/config.source": "file"}},
        "spec": {
            "containers": [{
                "name": "main", "image": "nginx", "imagePullPolicy": "Always", "args": ["a", ""],
                "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
                "ports": [{"containerPort": 80, "hostPort": 80, "protocol": "TCP"}],
                "env": [{"name": "IP", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "status.podIP"}}}],
                "readinessProbe": {"httpGet": {"path": "/", "port": 80, "scheme": "HTTP"},
                    "timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3},
                "resources": {"limits": {"cpu": "500m", "memory": "1M"}, "requests": {"cpu": "1m", "memory": "1M"}}}],
            "volumes": [{"name": "a", "emptyDir": {}}, {"name": "b", "hostPath": {"path": "/b", "type": ""}},
                {"name": "c", "downwardAPI": {"defaultMode": 384}}],
            "hostNetwork": true, "nodeName": "n", "dnsPolicy": "ClusterFirst", "restartPolicy": "Always",
            "schedulerName": "default-scheduler", "securityContext": {}, "enableServiceLinks": true,
            "terminationGracePeriodSeconds": 30, "tolerations": [{"operator": "Exists", "effect": "NoExecute"}]},
        "status": {"phase": "Pending"}
    });
    assert_eq!(json!(good(&(yaml("web", "nginx") + rest)).pod_with("u", "t")), expected);
}

#[test]
fn only_the_latest_tag_is_always_pulled() {
    let pinned = format!("a@sha256:{}", "0".repeat(64));
    for (image, policy) in [("a", "Always"), ("a:latest", "Always"), ("a:1", "IfNotPresent"), (&pinned, "IfNotPresent")]
    {
        assert_eq!(good(&yaml("a", image)).pod.containers()[0].image_pull_policy.as_deref(), Some(policy), "{image}");
    }
}

#[test]
fn pod_level_requests_come_from_containers_and_then_from_limits() {
    let rest = "    resources: {requests: {cpu: 100m}}\n  resources: {limits: {cpu: 1, memory: 1Gi}}";
    let pod = good(&(yaml("a", "b") + rest)).pod;
    assert_eq!(json!(pod.spec().resources)["requests"], json!({"cpu": "100m", "memory": "1Gi"}));
}

#[test]
fn the_hash_follows_the_content_and_never_changes_between_releases() {
    let hash = |text: &str| good(text).hash(Source::File, "n");
    let json = r#"{"kind":"Pod","apiVersion":"v1","spec":{"containers":[{"name":"main","image":"b"}]},"metadata":{"name":"a"}}"#;
    for text in [&yaml("a", "b"), json, &format!("\u{feff}---\r\n# Note\r\n{}", yaml("a", "'b'").replace('\n', "\r\n"))]
    {
        assert_eq!(hash(text), "82562a1e3c45accea603920e54ab4c13");
    }
    assert_ne!(hash(&yaml("a", "c")), hash(json));
    assert_ne!(good(json).hash(Source::File, "other"), hash(json));
}

#[test]
fn a_bad_manifest_gets_its_line_field_and_cause() {
    for (rest, expected) in [
        (
            "    args: [sleep, 5]",
            "containers[0].args[1]: invalid type: integer `5`, expected a string (put it in quotes",
        ),
        ("    ports: {a: 1}", "containers[0].ports: invalid type: map, expected a sequence"),
        ("  hostNetwork: [a]", "hostNetwork: invalid type: sequence, expected a boolean"),
        ("  - {name: main, image: b}", "containers[1].name: \"main\" is used twice"),
        ("  initContainers: [{name: main, image: b}]", "initContainers[0].name: \"main\" is used twice"),
        ("  - {name: ../a, image: b}", "containers[1].name: \"../a\" must be 1 to 63"),
        ("  - {name: a}", "containers[1]: image is required"),
        ("  restartPolicy: always", "restartPolicy: \"always\" must be one of Always, OnFailure, Never"),
        ("  volumes: [{name: a/b}]", "volumes[0].name: \"a/b\" must be"),
        (
            "  volumes: [{name: a, emptyDir: {}, hostPath: {path: /}}]",
            "volumes[0]: may have only one of emptyDir, hostPath",
        ),
        (
            "  volumes: [{name: a, downwardAPI: {items: [{path: ..data, fieldRef: {}}]}}]",
            "volumes[0].downwardAPI.items[0].path",
        ),
        ("  volumes: [{name: a, downwardAPI: {defaultMode: 644}}]", "volumes[0].downwardAPI.defaultMode: 644 must be"),
        (
            "    volumeMounts: [{name: a, mountPath: /a}]",
            "containers[0].volumeMounts[0].name: there is no volume \"a\"",
        ),
        ("    volumeMounts: [{name: a, mountPath: /a, subPath: b/../..}]", "containers[0].volumeMounts[0].subPath: "),
        ("    resources: {limits: {memory: 1GB}}", "containers[0].resources.limits.memory: \"1GB\" is not a quantity"),
        ("    resources: {limits: {mem: 1}}", "containers[0].resources.limits: \"mem\" must be cpu"),
        ("    resources: {limits: {cpu: 1}, requests: {cpu: 2}}", "containers[0].resources.requests.cpu: 2 is above"),
        ("    resources: {requests: {a.b/gpu: 1}}", "containers[0].resources.requests.a.b/gpu: needs a limit"),
        ("    livenessProbe: {periodSeconds: 1}", "containers[0].livenessProbe: needs exactly one of exec"),
        (
            "    startupProbe: {grpc: {port: 1}, timeoutSeconds: -1}",
            "containers[0].startupProbe.timeoutSeconds: -1 must",
        ),
        (
            "    ports: [{containerPort: 1, hostPort: 2}]\n  hostNetwork: true",
            "containers[0].ports[0].hostPort: must equal",
        ),
        ("  securityContext: {supplementalGroups: [-1]}", "securityContext.supplementalGroups[0]: -1 must be"),
        ("  hostAliases: [{ip: 1.1.1.1, hostnames: [\"a\\nb\"]}]", "hostAliases[0].hostnames[0]: "),
        ("  serviceAccount: a", "serviceAccount: static pods may not reference serviceaccounts"),
        (
            "    envFrom: [{secretRef: {name: a}}]",
            "containers[0].envFrom[0].secretRef: static pods may not reference secrets",
        ),
        (
            "  volumes: [{name: a, configMap: {name: a}}]",
            "volumes[0].configMap: static pods may not reference configmaps",
        ),
    ] {
        let error = read(&(yaml("a", "b") + rest), Source::File).unwrap_err();
        assert!(error.starts_with(&format!("line 9: spec.{expected}")), "{error}");
    }
    for (text, expected) in [
        (&*yaml("../a", "b"), "line 4: metadata.name: \"../a-n\" must be"),
        (&yaml("a\n  uid: ../b", "b"), "line 5: metadata.uid: \"../b\" must be"),
        (&yaml("''", "b"), "line 3: metadata: name is required"),
        ("apiVersion: apps/v1\nkind: Deployment", "line 2: kind: must be Pod"),
        ("{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {}}", "line 1: spec.containers: at least one"),
        ("just text", "kind: must be Pod"),
        ("# nothing", "holds no manifest"),
    ] {
        let error = read(text, Source::File).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn unknown_fields_are_named() {
    let contents = read(&(yaml("a\n  lables: {}", "b") + "    comand: []\nextra: 1"), Source::File).unwrap();
    assert_eq!(contents.warnings, ["unknown fields are ignored: extra, metadata.lables, spec.containers[0].comand"]);
}

#[test]
fn a_url_may_serve_a_list() {
    let item = |name| json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "c", "image": "i"}]}});
    let list = |second| json!({"apiVersion": "v1", "kind": "PodList", "items": [item("a"), item(second)]}).to_string();
    let pods: Vec<_> = read(&list("b"), Source::Http).unwrap().manifests.into_iter().map(|m| m.pod).collect();
    assert_eq!(pods.iter().map(|pod| pod.name()).collect::<Vec<_>>(), ["a-n", "b-n"]);
    assert_eq!((pods[0].annotation("kubernetes.io/config.source"), &pods[0].spec().tolerations), (Some("http"), &None));
    assert!(read(&list("B"), Source::Http).unwrap_err().starts_with("line 1: items[1].metadata.name: "));
}

#[test]
fn a_manifest_copied_from_a_mirror_keeps_none_of_the_servers_metadata() {
    let copied = "a\n  resourceVersion: '7'\n  labels: {k: }\n  annotations: {kubernetes.io/config.mirror: old}";
    let expected = json!({
        "name": "a-n", "namespace": "default", "uid": "u", "labels": {"k": ""},
        "annotations": {"kubernetes.io/config.hash": "u", "kubernetes.io/config.seen": "t", "kubernetes.io/config.source": "file"},
    });
    assert_eq!(json!(good(&yaml(copied, "b")).pod_with("u", "t").metadata), expected);
}
