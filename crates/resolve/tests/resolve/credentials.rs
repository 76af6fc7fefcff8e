use std::{fs, os::unix::fs::symlink};

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrolet_resolve::{CredentialProviders, ProviderConfigError};
use tempfile::TempDir;

use super::*;

const VERSION: &str = "credentialprovider.kubelet.k8s.io/v1";

/// A provider that is a shell, notes each request, and gives `answer`.
fn providers(directory: &TempDir, changes: Value, answer: &Value) -> Result<CredentialProviders, ProviderConfigError> {
    let mut provider = json!({
        "name": "shell",
        "apiVersion": VERSION,
        "matchImages": ["*.example"],
        "defaultCacheDuration": "1h",
        "args": ["-c", r#"cat >> "$NOTES"; printf %s "$ANSWER""#],
        "env": [
            {"name": "NOTES", "value": directory.path().join("requests")},
            {"name": "ANSWER", "value": answer.to_string()},
        ],
    });
    provider.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let config =
        json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]});
    fs::write(directory.path().join("providers.json"), config.to_string()).unwrap();
    symlink("/bin/sh", directory.path().join("shell")).unwrap();
    CredentialProviders::load(directory.path(), directory.path())
}

fn answer(reach: &str, keep: Option<&str>) -> Value {
    let auth = json!({"*.example": {"username": "provider", "password": "p"}});
    json!({"apiVersion": VERSION, "kind": "CredentialProviderResponse", "cacheKeyType": reach, "cacheDuration": keep, "auth": auth})
}

fn with_provider(changes: Value, answer: &Value) -> (TempDir, FakeApi, Resolver) {
    let directory = TempDir::new().unwrap();
    let credential_providers = providers(&directory, changes, answer).unwrap();
    let docker_config_files = ["absent", ".dockercfg"].map(|name| directory.path().join(name)).into();
    let (api, resolver) = cluster(ResolverSettings { credential_providers, docker_config_files, ..Default::default() });
    (directory, api, resolver)
}

fn requests(directory: &TempDir) -> Vec<Value> {
    let notes = fs::read_to_string(directory.path().join("requests")).unwrap_or_default();
    notes.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn users(resolver: &Resolver, pod: &Pod, image: &str) -> Vec<String> {
    resolver.credentials(pod, image).await.into_iter().map(|login| login.username).collect()
}

#[tokio::test]
async fn the_pods_logins_come_before_the_nodes() {
    let (directory, api, resolver) = with_provider(json!({}), &answer("Image", None));
    fs::write(directory.path().join(".dockercfg"), r#"{"a.example": {"username": "node"}}"#).unwrap();
    let content = BASE64_STANDARD.encode(r#"{"auths": {"a.example": {"username": "pod"}}}"#);
    let secret = json!({"type": "kubernetes.io/dockerconfigjson", "data": {".dockerconfigjson": content}});
    api.put("/api/v1/namespaces/shop/secrets/pull", secret);
    let pod = add_pod(&api, "web", json!({"containers": [], "imagePullSecrets": [{"name": "lost"}, {"name": "pull"}]}));
    assert_eq!(users(&resolver, &pod, "a.example/app:1").await, ["pod", "node", "provider"]);
    assert!(users(&resolver, &pod, "nginx").await.is_empty());
    let asked = json!({"apiVersion": VERSION, "kind": "CredentialProviderRequest", "image": "a.example/app"});
    assert_eq!(requests(&directory), [asked]);

    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(60)).await;
    let expected = "Unable to retrieve some image pull secrets (lost); attempting to pull the image may not succeed.";
    assert_eq!(api.list("/api/v1/namespaces/shop/events")[0]["message"], expected);
}

#[tokio::test]
async fn an_answer_is_kept_as_far_and_as_long_as_it_says() {
    for (reach, keep, runs) in
        [("Global", None, 1), ("Registry", None, 2), ("Image", None, 3), ("Global", Some("0s"), 4)]
    {
        let (directory, api, resolver) = with_provider(json!({}), &answer(reach, keep));
        let pod = add_pod(&api, "web", json!({"containers": []}));
        for image in ["a.example/one:1", "a.example/one:2", "a.example/two", "b.example/one"] {
            let (first, second) = tokio::join!(users(&resolver, &pod, image), users(&resolver, &pod, image));
            assert_eq!([first, second], [["provider"]; 2]);
        }
        assert_eq!(requests(&directory).len(), runs, "{reach} {keep:?}");
    }
}

#[tokio::test]
async fn an_answer_bought_with_a_token_stays_with_its_owner() {
    for (cache_type, runs) in [("ServiceAccount", 2), ("Token", 3)] {
        let attributes = json!({
            "serviceAccountTokenAudience": "registry",
            "cacheType": cache_type,
            "requireServiceAccount": true,
            "requiredServiceAccountAnnotationKeys": ["role"],
        });
        let (directory, api, resolver) = with_provider(json!({"tokenAttributes": attributes}), &answer("Global", None));
        for (account, key) in [("a", "role"), ("b", "role"), ("c", "other")] {
            let annotated = json!({"metadata": {"annotations": {key: "puller", "note": "private"}}});
            api.put(&format!("/api/v1/namespaces/shop/serviceaccounts/{account}"), annotated);
        }
        for (name, account, logins) in
            [("1", "a", 1), ("1", "a", 1), ("2", "a", 1), ("3", "b", 1), ("4", "c", 0), ("5", "", 0)]
        {
            let pod = add_pod(&api, name, json!({"containers": [], "serviceAccountName": account}));
            assert_eq!(users(&resolver, &pod, "a.example/app").await.len(), logins, "{name}");
        }
        let requests = requests(&directory);
        assert_eq!(requests.len(), runs);
        assert!(requests[0]["serviceAccountToken"].is_string());
        assert_eq!(requests[0]["serviceAccountAnnotations"], json!({"role": "puller"}));
    }
}

#[tokio::test]
async fn a_broken_provider_gives_nothing() {
    for script in [r#"printf %s "$ANSWER"; exit 1"#, "echo '{}'", "yes"] {
        let (_directory, api, resolver) = with_provider(json!({"args": ["-c", script]}), &answer("Global", None));
        let pod = add_pod(&api, "web", json!({"containers": []}));
        assert!(users(&resolver, &pod, "a.example/app").await.is_empty(), "{script}");
    }
}

#[test]
fn a_bad_configuration_names_its_file_and_flaw() {
    for (changes, expected) in [
        (json!({"name": "../shell"}), "name must be a plain file name"),
        (json!({"name": "absent"}), "absent does not exist"),
        (json!({"matchImages": []}), "matchImages must have at least one item"),
        (json!({"apiVersion": "v1"}), "apiVersion must be"),
        (json!({"defaultCacheDuration": "soon"}), "providers[0].defaultCacheDuration"),
        (json!({"arg": []}), "unknown field providers[0].arg"),
    ] {
        let error = providers(&TempDir::new().unwrap(), changes, &Value::Null).unwrap_err().to_string();
        assert!(error.contains("providers.json: ") && error.contains(expected), "{error}");
    }
}
