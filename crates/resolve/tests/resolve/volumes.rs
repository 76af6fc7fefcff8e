use std::sync::Arc;

use ferrolet_api::fake::Fault;
use ferrolet_backend::{Error, ResourceList, VolumeContent};
use ferrolet_resolve::VolumeFeed;
use tokio::{sync::watch, time::Instant};

use super::*;

fn feed(api: &FakeApi, resolver: &Resolver, mut volume: Value) -> (watch::Sender<Arc<Pod>>, VolumeFeed) {
    volume["name"] = json!("data");
    let (sender, pod) = watch::channel(Arc::new(add_pod(api, "web", json!({"containers": [], "volumes": [volume]}))));
    (sender, resolver.volume(pod, "data", &ResourceList::new()))
}

async fn text(feed: &mut VolumeFeed) -> Result<String, Error> {
    let VolumeContent::Files(files) = feed.current().await? else { panic!("no files") };
    Ok(files.iter().map(|file| str::from_utf8(&file.data).unwrap()).collect())
}

fn token_volume() -> Value {
    json!({"projected": {"sources": [{"serviceAccountToken": {"path": "token", "expirationSeconds": 1000}}]}})
}

#[tokio::test(start_paused = true)]
async fn files_follow_their_object() {
    let (api, resolver) = cluster(ResolverSettings::default());
    let (_pod, mut feed) = feed(&api, &resolver, json!({"configMap": {"name": "settings"}}));
    assert_eq!(text(&mut feed).await, Err(Error::failed("configmap \"settings\" not found")));
    for color in ["blue", "green"] {
        assert!(feed.is_live() && !ends(feed.changed()).await);
        api.put(SETTINGS, json!({"data": {"color": color}}));
        assert!(ends(feed.changed()).await);
        assert_eq!(text(&mut feed).await.unwrap(), color);
    }
}

#[tokio::test(start_paused = true)]
async fn downward_files_follow_only_the_fields_that_they_show() {
    let (api, resolver) = cluster(ResolverSettings::default());
    let field = |path| json!({"downwardAPI": {"items": [{"path": "f", "fieldRef": {"fieldPath": path}}]}});
    for fixed in [field("metadata.name"), json!({"emptyDir": {}})] {
        assert!(!feed(&api, &resolver, fixed).1.is_live());
    }
    let (pod, mut feed) = feed(&api, &resolver, field("metadata.labels['tier']"));
    let label =
        |key: &str| pod.send_modify(|pod| Arc::make_mut(pod).metadata.labels = Some([(key.into(), "1".into())].into()));
    assert_eq!(text(&mut feed).await.unwrap(), "");
    label("other");
    assert!(!ends(feed.changed()).await);
    label("tier");
    assert!(ends(feed.changed()).await);
    assert_eq!(text(&mut feed).await.unwrap(), "1");
}

#[tokio::test(start_paused = true)]
async fn a_token_is_renewed_in_time_and_kept_through_an_outage() {
    let (api, resolver) = cluster(ResolverSettings::default());
    let (_pod, mut feed) = feed(&api, &resolver, token_volume());
    let began = Instant::now();
    let first = text(&mut feed).await.unwrap();
    assert_eq!(text(&mut feed).await.unwrap(), first);
    feed.changed().await;
    assert!((790..=800).contains(&began.elapsed().as_secs()));

    api.set_faults(|_| Fault::Refuse(500));
    while let Ok(token) = text(&mut feed).await {
        assert_eq!(token, first);
        feed.changed().await;
    }
    assert!((1000..1060).contains(&began.elapsed().as_secs()));

    api.clear_faults();
    assert!(ends(feed.changed()).await);
    assert_ne!(text(&mut feed).await.unwrap(), first);
}

#[tokio::test(start_paused = true)]
async fn a_setting_overrides_the_token_lifetime() {
    let token_lifetime = Some(Duration::from_secs(86_400));
    let (api, resolver) = cluster(ResolverSettings { token_lifetime, ..ResolverSettings::default() });
    text(&mut feed(&api, &resolver, token_volume()).1).await.unwrap();
    assert_eq!(api.calls()[0].body["spec"]["expirationSeconds"], 86_400);
}

#[tokio::test(start_paused = true)]
async fn a_claim_must_be_bound_to_a_volume_that_the_node_can_mount() {
    let local = json!({"claimRef": {"uid": "claim"}, "local": {"path": "/mnt"}});
    let csi = json!({"claimRef": {"uid": "claim"}, "csi": {"driver": "disks.example", "volumeHandle": "1"}});
    let iscsi = json!({"claimRef": {"uid": "claim"}, "iscsi": {}});
    let foreign = json!({"claimRef": {"uid": "other"}, "local": {"path": "/mnt"}});
    let (named, generated) = (json!({"persistentVolumeClaim": {"claimName": "web-data"}}), json!({"ephemeral": {}}));
    let failed = |cause: &str| Some(Error::failed(format!("error processing PVC shop/web-data: {cause}")));
    let not_owner = Error::failed("PVC shop/web-data was not created for pod shop/web (pod is not owner)");
    let no_iscsi = "this node does not support persistent volume disk (iscsi)";
    for (volume, owned, phase, persistent, expected) in [
        (&named, false, "Bound", &local, None),
        (&generated, true, "Bound", &local, None),
        (&generated, false, "Bound", &local, Some(not_owner)),
        (&named, false, "Pending", &local, failed("PVC is not bound")),
        (&named, false, "Bound", &foreign, failed("found PV object disk but it is not bound to this claim")),
        (&named, false, "Bound", &csi, None),
        (&named, false, "Bound", &iscsi, Some(Error::rejected("Unsupported", no_iscsi))),
    ] {
        let (api, resolver) = cluster(ResolverSettings::default());
        let (pod, mut feed) = feed(&api, &resolver, volume.clone());
        let uid = pod.borrow().metadata.uid.clone();
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": uid, "controller": owned});
        let metadata = json!({"uid": "claim", "ownerReferences": [owner]});
        let claim = json!({"metadata": metadata, "spec": {"volumeName": "disk"}, "status": {"phase": phase}});
        api.put("/api/v1/namespaces/shop/persistentvolumeclaims/web-data", claim);
        let stored = api.put("/api/v1/persistentvolumes/disk", json!({"spec": persistent}));
        let claimed = VolumeContent::Claimed(serde_json::from_value(stored).unwrap());
        assert_eq!(feed.current().await, expected.map_or(Ok(claimed), Err));
    }
}
