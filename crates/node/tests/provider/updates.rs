//! Changes to a pod that the provider holds.

use crate::rig::*;

const MAP: &str = "/api/v1/namespaces/default/configmaps/map";

/// A pod that reads the ConfigMap as a variable and as a file, and has a token.
async fn start(features: &[Feature]) -> Rig {
    let rig = Rig::new(|world| world.capabilities.features = features.into()).await;
    rig.api.put(MAP, json!({"data": {"key": "one"}}));
    let token = json!({"sources": [{"serviceAccountToken": {"path": "token", "expirationSeconds": 3600}}]});
    let volumes = json!([{"name": "map", "configMap": {"name": "map"}}, {"name": "token", "projected": token}]);
    let mounts = json!([{"name": "map", "mountPath": "/map"}, {"name": "token", "mountPath": "/token"}]);
    let main =
        json!({"name": "main", "image": "i", "volumeMounts": mounts, "envFrom": [{"configMapRef": {"name": "map"}}]});
    rig.run("p", json!({"serviceAccountName": "default", "containers": [main], "volumes": volumes})).await;
    rig
}

fn content(pod: &ResolvedPod, volume: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&pod.files.get(volume)?[0].data).into())
}

fn delivered(rig: &Rig, volume: &str) -> Vec<Option<String>> {
    rig.world().updates.iter().map(|pod| content(pod, volume)).collect()
}

#[tokio::test(start_paused = true)]
async fn changes_are_delivered_at_once_and_until_they_arrive() {
    let rig = start(&[Feature::FileVolumes, Feature::Updates]).await;
    assert_eq!(content(&rig.world().created[0], "map").unwrap(), "one");
    rig.api.patch(MAP, &json!({"metadata": {"labels": {"a": "b"}}})).unwrap();
    pass(100).await;
    assert_eq!(rig.count(Op::Update), 0);

    rig.api.put(MAP, json!({"data": {"key": "two"}}));
    pass(1).await;
    assert_eq!(delivered(&rig, "map"), [Some("two".into())]);
    rig.fault(Op::Update, down());
    rig.api.patch(&path("p"), &json!({"metadata": {"labels": {"a": "b"}}})).unwrap();
    pass(600).await;
    assert!((20..60).contains(&rig.count(Op::Update)), "{} tries", rig.count(Op::Update));
    rig.heal();
    pass(60).await;
    let updates = rig.world().updates.clone();
    assert_eq!((updates.len(), &updates[1].pod.metadata.labels.as_ref().unwrap()["a"]), (2, &"b".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_token_is_renewed_though_another_source_is_gone() {
    let rig = start(&[Feature::FileVolumes, Feature::Updates]).await;
    rig.api.delete(MAP, None).unwrap();
    pass(3500).await;
    let first = rig.world().created[0].clone();
    let last = rig.world().updates.last().unwrap().clone();
    assert!(content(&last, "token").is_some() && content(&last, "token") != content(&first, "token"));
    assert_eq!((content(&last, "map"), rig.status("p")["phase"].clone()), (None, json!("Running")));
    assert!(rig.count(Op::Update) <= 2);
}

#[tokio::test(start_paused = true)]
async fn a_new_agent_delivers_what_changed_meanwhile() {
    let mut rig = start(&[Feature::FileVolumes, Feature::Updates]).await;
    rig.kill().await;
    rig.api.put(MAP, json!({"data": {"key": "two"}}));
    rig.start();
    pass(100).await;
    assert_eq!(delivered(&rig, "map"), [Some("two".into())]);
}

#[tokio::test(start_paused = true)]
async fn without_updates_nothing_is_watched_and_a_new_image_is_refused_aloud() {
    let rig = start(&[Feature::FileVolumes]).await;
    let idle = Rig::new(|_| {}).await;
    pass(4000).await;
    assert_eq!((rig.api.open_watches(), rig.warnings()), (idle.api.open_watches(), vec![]));
    let mut pod = rig.api.get(&path("p")).unwrap();
    pod["spec"]["containers"][0]["image"] = "other".into();
    rig.api.put(&path("p"), pod);
    pass(5).await;
    assert_eq!((rig.warnings(), rig.count(Op::Update)), (vec!["ProviderUpdateFailed".to_owned()], 0));
}
