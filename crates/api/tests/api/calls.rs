use std::sync::Arc;

use ferrolet_api::{
    Client, ClientOptions, Error,
    fake::{FakeApi, Fault},
};
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{SECOND, pod_path, put_pod};

#[tokio::test(start_paused = true)]
async fn writes_respect_subresources_grace_and_uids() {
    let api = FakeApi::new();
    let (client, path) = (api.client(), pod_path("web"));
    let uid = put_pod(&api, "web").metadata.uid;
    let patch = |uid: Option<&str>| json!({"metadata": {"uid": uid}, "spec": null, "status": {"phase": "Running"}});
    let status = path.clone() + "/status";

    assert!(client.patch::<Value>(&status, &patch(Some("other"))).await.unwrap_err().is_invalid());
    let pod: Value = client.patch(&status, &patch(uid.as_deref())).await.unwrap();
    assert_eq!((&pod["status"]["phase"], &pod["spec"]["nodeName"]), (&json!("Running"), &json!("n")));

    assert!(client.delete(&path, Some(0), Some("other")).await.unwrap_err().is_conflict());
    client.delete(&path, None, None).await.unwrap();
    assert_eq!(client.get_pod("ns", "web").await.unwrap().pod.metadata.deletion_grace_period_seconds, Some(30));
    assert!(client.replace::<Value>(&path, &pod).await.unwrap_err().is_conflict());
    client.delete(&path, Some(0), uid.as_deref()).await.unwrap();
    let error = client.get::<Value>(&path).await.unwrap_err();
    assert_eq!((error.is_not_found(), error.to_string().as_str()), (true, r#"pods "web" not found"#));
}

#[tokio::test(start_paused = true)]
async fn an_empty_name_never_reaches_the_collection() {
    let api = FakeApi::new();
    assert!(matches!(api.client().delete(&pod_path(""), None, None).await, Err(Error::BadRequest(_))));
    assert!(api.calls().is_empty());
}

#[tokio::test(start_paused = true)]
async fn calls_keep_to_the_rate_and_urgent_ones_skip_it() {
    let api = FakeApi::new();
    let client = Client::new(Arc::new(api.clone()), ClientOptions { qps: 2, burst: 4, ..ClientOptions::default() });
    let began = Instant::now();
    let finish = async |client: Client| {
        client.get::<Value>(&pod_path("web")).await.unwrap_err();
        began.elapsed().as_millis()
    };
    let clients = std::iter::repeat_n(client.clone(), 7).chain([client.urgent()]);
    assert_eq!(join_all(clients.map(finish)).await, [0, 0, 0, 0, 500, 1000, 1500, 0]);
}

#[tokio::test(start_paused = true)]
async fn every_call_ends() {
    let api = FakeApi::new();
    for (client, fault, seconds) in [
        (api.client(), Fault::Hang, 30),
        (api.client().urgent(), Fault::Hang, 10),
        (api.client().urgent(), Fault::Refuse(429), 9),
        (api.client(), Fault::Refuse(500), 0),
    ] {
        api.set_faults(move |_| fault);
        let began = Instant::now();
        assert!(client.get::<Value>(&pod_path("web")).await.unwrap_err().is_transient());
        assert_eq!(began.elapsed().as_secs(), seconds, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_outwaits_the_authorizers_lag_but_not_a_real_refusal() {
    let api = FakeApi::new();
    let (client, pod, began) = (api.client(), put_pod(&api, "web"), Instant::now());
    api.set_faults(move |call| if call.at - began < SECOND / 50 { Fault::Refuse(403) } else { Fault::Serve });
    let token = client.request_token(&pod, Some("vault"), Some(600)).await.unwrap();
    assert!(began.elapsed() < SECOND / 10);
    assert_eq!(token.expires.duration_since(token.issued).as_secs(), 600);
    assert!(!format!("{token:?}").contains(&token.value));
    let spec = api.calls().pop().unwrap().body["spec"].take();
    assert_eq!((&spec["audiences"], &spec["boundObjectRef"]["uid"]), (&json!(["vault"]), &json!(pod.metadata.uid)));

    sleep(SECOND).await;
    api.set_faults(|_| Fault::Refuse(403));
    assert!(client.request_token(&pod, None, None).await.unwrap_err().is_forbidden());
    assert!(began.elapsed() < 4 * SECOND);
}
