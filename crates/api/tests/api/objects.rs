use std::sync::Arc;

use ferrolet_api::{
    Objects, Services, Tracked,
    fake::{FakeApi, Fault},
    path,
};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::SECOND;

const SETTINGS: &str = "/api/v1/namespaces/ns/configmaps/settings";

async fn value(tracked: &Tracked<ConfigMap>) -> Option<String> {
    tracked.get().await.unwrap().map(|map| map.data.as_ref().unwrap()["key"].clone())
}

#[tokio::test(start_paused = true)]
async fn follows_an_object_through_its_life_and_an_outage() {
    let api = FakeApi::new();
    let mut tracked = Objects::new(api.client()).config_map("ns", "settings");
    tracked.changed().await;
    assert_eq!(value(&tracked).await, None);
    api.put(SETTINGS, json!({"data": {"key": "1"}}));
    tracked.changed().await;
    assert_eq!(value(&tracked).await.unwrap(), "1");

    api.set_faults(|_| Fault::Refuse(500));
    api.cut_watches();
    api.delete(SETTINGS, None).unwrap();
    sleep(60 * SECOND).await;
    assert_eq!(value(&tracked).await.unwrap(), "1");
    api.clear_faults();
    tracked.changed().await;
    assert_eq!(value(&tracked).await, None);
}

#[tokio::test(start_paused = true)]
async fn users_share_one_watch_which_lingers_and_then_closes() {
    let api = FakeApi::new();
    api.put(SETTINGS, json!({"data": {"key": "1"}}));
    let objects = Objects::new(api.client());
    for _ in 0..3 {
        let users = [objects.config_map("ns", "settings"), objects.config_map("ns", "settings")];
        assert_eq!(value(&users[1]).await.unwrap(), "1");
        drop(users);
        sleep(SECOND).await;
    }
    assert_eq!((api.calls().len(), api.open_watches()), (2, 1));
    sleep(60 * SECOND).await;
    assert_eq!(api.open_watches(), 0);
    assert_eq!(value(&objects.config_map("ns", "settings")).await.unwrap(), "1");
}

#[tokio::test(start_paused = true)]
async fn an_immutable_object_is_not_watched_but_a_new_user_sees_its_successor() {
    let api = FakeApi::new();
    api.put(SETTINGS, json!({"immutable": true, "data": {"key": "1"}}));
    let objects = Objects::new(api.client());
    let first = objects.config_map("ns", "settings");
    let copy = first.get().await.unwrap().unwrap();
    let second = objects.config_map("ns", "settings");
    assert!(Arc::ptr_eq(&copy, &second.get().await.unwrap().unwrap()));

    api.delete(SETTINGS, None).unwrap();
    api.put(SETTINGS, json!({"immutable": true, "data": {"key": "2"}}));
    assert_eq!(value(&objects.config_map("ns", "settings")).await.unwrap(), "2");
    assert_eq!(value(&first).await.unwrap(), "1");
    assert!(api.calls().iter().all(|call| !call.is_watch));
}

#[tokio::test(start_paused = true)]
async fn a_new_user_of_an_immutable_object_gets_the_held_copy_during_an_outage() {
    let api = FakeApi::new();
    api.put(SETTINGS, json!({"immutable": true, "data": {"key": "1"}}));
    let objects = Objects::new(api.client());
    let first = objects.config_map("ns", "settings");
    assert_eq!(value(&first).await.unwrap(), "1");

    api.set_faults(|_| Fault::Refuse(500));
    api.delete(SETTINGS, None).unwrap();
    let mut second = objects.config_map("ns", "settings");
    second.changed().await;
    assert_eq!(value(&second).await.unwrap(), "1");
    api.clear_faults();
    second.changed().await;
    assert_eq!(value(&second).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_brief_refusal_is_hidden_and_a_lasting_one_is_not() {
    let api = FakeApi::new();
    api.put(&path::core("secrets", Some("ns"), "late"), json!({"data": {"key": "aGk="}}));
    let (objects, began) = (Objects::new(api.client()), Instant::now());
    api.set_faults(move |call| if call.at - began < SECOND / 100 { Fault::Refuse(403) } else { Fault::Serve });
    assert_eq!(objects.secret("ns", "late").get().await.unwrap().unwrap().data.as_ref().unwrap()["key"].0, b"hi");
    assert!(began.elapsed() < SECOND / 10);

    api.set_faults(|_| Fault::Refuse(403));
    assert!(objects.secret("ns", "never").get().await.unwrap_err().is_forbidden());
    assert!(began.elapsed() < 5 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_pod_sees_the_api_server_and_its_own_namespace() {
    let api = FakeApi::new();
    let service = |namespace, name| path::core("services", Some(namespace), name);
    for (namespace, name, ip) in [
        ("default", "kubernetes", "10.0.0.1"),
        ("ns", "web", "10.0.0.2"),
        ("ns", "db", "10.0.0.3"),
        ("ns", "headless", "None"),
        ("ns", "external", ""),
        ("ns2", "kubernetes", "10.0.0.4"),
    ] {
        api.put(&service(namespace, name), json!({"spec": {"clusterIP": ip, "ports": [{"port": 80}]}}));
    }
    let services = Services::new(api.client());
    sleep(SECOND).await;
    assert!(api.calls().is_empty());

    let visible = async |namespace, links| {
        let addresses = services.visible_from(namespace, links).await;
        addresses.iter().map(|address| format!("{}={}", address.name, address.cluster_ip)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(visible("ns", true).await, "db=10.0.0.3 kubernetes=10.0.0.1 web=10.0.0.2");
    assert_eq!(visible("ns", false).await, "kubernetes=10.0.0.1");
    assert_eq!(visible("ns2", true).await, "kubernetes=10.0.0.4");
    api.delete(&service("ns", "db"), None).unwrap();
    sleep(SECOND).await;
    assert_eq!(visible("ns", true).await, "kubernetes=10.0.0.1 web=10.0.0.2");

    drop(services);
    sleep(SECOND).await;
    assert_eq!(api.open_watches(), 0);
}
