use ferrolet_formats::document::Document;

use super::*;
use crate::LocalObjects;

fn read(text: &str) -> Result<(LocalObjects, Vec<String>), String> {
    let (mut objects, mut warnings) = (LocalObjects::default(), Vec::new());
    for document in Document::parse_all(text.as_bytes()).map_err(|error| error.to_string())? {
        warnings.extend(objects.add(document)?);
    }
    Ok((objects, warnings))
}

#[test]
fn documents_and_lists_give_pods_and_their_objects() {
    let rest = "    envFrom: [{secretRef: {name: s}}]\n  serviceAccountName: robot\n---\n# Nothing.\n---
kind: List
items:
- {apiVersion: v1, kind: Secret, metadata: {name: s}, data: {a: YQ==, b: Yg==}, stringData: {b: new}}
---
{kind: ConfigMapList, items: [{metadata: {name: s, namespace: other}}]}\n";
    let (objects, warnings) = read(&format!("\u{feff}{}{rest}", yaml("web", "one")).replace('\n', "\r\n")).unwrap();
    let pod = &objects.pods[0];
    assert_eq!((pod.name(), pod.namespace(), pod.is_static()), ("web", "default", false));
    let values: Vec<_> = objects.secrets[0].data.iter().flatten().map(|(_, value)| &*value.0).collect();
    assert_eq!(values, [&b"a"[..], b"new"]);
    assert_eq!(objects.config_maps[0].metadata.namespace.as_deref(), Some("other"));
    assert_eq!(warnings, ["line 10: spec.serviceAccountName: has no effect without a cluster"]);
}

#[test]
fn errors_give_the_line_in_the_whole_file() {
    let secret = |data| format!("apiVersion: v1\nkind: Secret\nmetadata: {{name: s}}\ndata: {data}");
    for (second, expected) in [
        (yaml("web", "two"), "line 13: metadata.name: the Pod default/web is declared twice"),
        ("kind: Deployment\nspec: {template: {}}".into(), "line 10: kind: a \"Deployment\" needs a cluster"),
        ("just text".into(), "kind: is missing"),
        ("a: [".into(), "line 1"),
        (
            yaml("b", "i") + "  volumes: [{name: v, persistentVolumeClaim: {claimName: c}}]",
            "line 18: spec.volumes[0].p",
        ),
        (secret("{a: not base64}"), "line 13: data.a: must be base64"),
        (secret("{a: 1234}"), "line 13: data.a: must be text"),
        (secret("{../a: YQ==}"), "line 13: data: the key \"../a\""),
    ] {
        let error = read(&format!("{}---\n{second}", yaml("web", "one"))).err().unwrap();
        assert!(error.starts_with(expected), "{error}");
    }
}
