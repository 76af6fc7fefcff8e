use ferrolet_api::fake::Fault;
use ferrolet_backend::{Error, PodExt, Process, Result, SOURCE_ANNOTATION};
use ferrolet_resolve::Placement;

use super::*;

async fn process(resolver: &Resolver, pod: &Pod) -> Result<Process> {
    resolver.process(pod, &pod.containers()[0], &Placement::default(), &Default::default()).await
}

fn reading_settings() -> Value {
    json!({"containers": [{"name": "app", "envFrom": [{"configMapRef": {"name": "settings"}}], "args": ["$(color)"]}]})
}

#[tokio::test(start_paused = true)]
async fn a_missing_source_wakes_its_pod_when_it_appears() {
    let (api, resolver) = cluster(ResolverSettings::default());
    let pod = add_pod(&api, "web", reading_settings());
    let mut references = resolver.references(&pod);
    references.changed().await;
    let missing = Error::waiting("CreateContainerConfigError", "configmap \"settings\" not found");
    assert_eq!(process(&resolver, &pod).await, Err(missing));
    assert!(!ends(references.changed()).await);

    api.put(SETTINGS, json!({"data": {"color": "blue"}}));
    assert!(ends(references.changed()).await);
    assert_eq!(process(&resolver, &pod).await.unwrap().args, ["blue"]);

    drop((references, resolver));
    tokio::time::sleep(Duration::from_secs(300)).await;
    assert_eq!(api.open_watches(), 0);
}

#[tokio::test(start_paused = true)]
async fn service_links_can_be_turned_off() {
    let (api, resolver) = cluster(ResolverSettings::default());
    api.put("/api/v1/namespaces/default/services/kubernetes", json!({"spec": {"clusterIP": "10.0.0.1"}}));
    api.put("/api/v1/namespaces/shop/services/db", json!({"spec": {"clusterIP": "10.0.0.2"}}));
    for (links, db) in [(true, "10.0.0.2"), (false, "$(DB_SERVICE_HOST)")] {
        let container = json!({"name": "app", "args": ["$(KUBERNETES_SERVICE_HOST)", "$(DB_SERVICE_HOST)"]});
        let pod = add_pod(&api, "web", json!({"enableServiceLinks": links, "containers": [container]}));
        assert_eq!(process(&resolver, &pod).await.unwrap().args, ["10.0.0.1", db]);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_static_pod_starts_before_services_are_listed() {
    let (api, resolver) = cluster(ResolverSettings::default());
    api.set_faults(|_| Fault::Refuse(503));
    let mut pod = add_pod(&api, "web", json!({"containers": [{"name": "app"}]}));
    assert!(!ends(process(&resolver, &pod)).await);
    pod.metadata.annotations = Some([(SOURCE_ANNOTATION.into(), "file".into())].into());
    assert_eq!(process(&resolver, &pod).await, Ok(Process::default()));
}

#[tokio::test]
async fn a_standalone_node_says_why_it_cannot_read_objects() {
    let resolver = Resolver::new(None, Recorder::disabled(), ResolverSettings::default());
    let pod = add_pod(&FakeApi::new(), "web", reading_settings());
    let error = process(&resolver, &pod).await.unwrap_err();
    assert_eq!(error.to_string(), "cannot read \"settings\": this node has no API server");
}
