use std::collections::BTreeMap;

use ferrolet_api::{
    Change, Watch, WatchedPod,
    fake::{FakeApi, Fault},
};
use futures_util::StreamExt;
use serde_json::json;
use tokio::time::{Instant, timeout};

use crate::{SECOND, pod_path, put_pod};

fn name(pod: &WatchedPod) -> &str {
    pod.pod.metadata.name.as_deref().unwrap()
}

async fn next(watch: &mut Watch<WatchedPod>) -> String {
    let names = |pods: &[WatchedPod]| pods.iter().map(name).collect::<Vec<_>>().join(",");
    match timeout(60 * SECOND, watch.next()).await.map(Option::unwrap) {
        Ok(Change::Listed(pods)) => format!("listed {}", names(&pods)),
        Ok(Change::PartlyListed { readable, unreadable }) => {
            format!("listed {} but not {}", names(&readable), unreadable[0].name)
        }
        Ok(Change::Applied(pod)) => format!("applied {}", name(&pod)),
        Ok(Change::Unreadable(pod)) => format!("unreadable {}", pod.name),
        Ok(Change::Deleted(pod)) => format!("deleted {}", name(&pod)),
        Err(_) => "nothing".to_owned(),
    }
}

#[tokio::test(start_paused = true)]
async fn resumes_where_it_can_and_lists_again_where_it_must() {
    let api = FakeApi::new();
    put_pod(&api, "a");
    api.put(&pod_path("elsewhere"), json!({"spec": {"nodeName": "other"}}));
    let mut watch = api.client().watch_pods("n");
    assert_eq!(next(&mut watch).await, "listed a");
    put_pod(&api, "b");
    assert_eq!(next(&mut watch).await, "applied b");

    api.cut_watches();
    api.delete(&pod_path("a"), Some(0)).unwrap();
    assert_eq!([next(&mut watch).await, next(&mut watch).await], ["applied a", "deleted a"]);
    for _ in 0..30 {
        assert_eq!(next(&mut watch).await, "nothing");
    }

    api.cut_watches();
    put_pod(&api, "c");
    api.compact();
    assert_eq!(next(&mut watch).await, "listed b,c");
}

#[tokio::test(start_paused = true)]
async fn backs_off_during_an_outage_and_recovers_within_seconds() {
    let api = FakeApi::new();
    let mut watch = api.client().watch_pods("n");
    next(&mut watch).await;
    api.set_faults(|_| Fault::DropRequest);
    assert_eq!(next(&mut watch).await, "nothing");
    assert!(api.calls().len() < 45);
    put_pod(&api, "a");
    api.clear_faults();
    let back = Instant::now();
    assert_eq!(next(&mut watch).await, "applied a");
    assert!(back.elapsed() < 5 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_does_not_decode_is_neither_fatal_nor_gone() {
    let api = FakeApi::new();
    let put_odd = |name| api.put(&pod_path(name), json!({"spec": {"nodeName": "n", "hostNetwork": "maybe"}}));
    put_odd("odd");
    put_pod(&api, "a");
    let mut watch = api.client().watch_pods("n");
    assert_eq!(next(&mut watch).await, "listed a but not odd");
    put_odd("a");
    api.delete(&pod_path("odd"), Some(0)).unwrap();
    for expected in ["unreadable a", "unreadable odd", "deleted odd"] {
        assert_eq!(next(&mut watch).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_comes_slim_and_with_its_unknown_fields_named() {
    let api = FakeApi::new();
    let pod = json!({
        "metadata": {"managedFields": [{"manager": 7}], "novel": 1},
        "spec": {"nodeName": "n", "containers": [{"name": "c", "securityContext": {"novel": {"a": 1}}}], "novel": 1},
        "status": {"novel": 1},
    });
    api.put(&pod_path("a"), pod);
    let WatchedPod { pod, unknown_fields, .. } = api.client().get_pod("ns", "a").await.unwrap();
    assert_eq!(unknown_fields, ["spec.containers[0].securityContext.novel", "spec.novel"]);
    assert_eq!(pod.metadata.managed_fields, None);
    assert_eq!(pod.spec.unwrap().containers.capacity(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_long_list_comes_in_pages_and_arrives_whole() {
    let api = FakeApi::new();
    (0..1100).for_each(|index| drop(put_pod(&api, &format!("p{index}"))));
    assert!(matches!(api.client().watch_pods("n").next().await, Some(Change::Listed(pods)) if pods.len() == 1100));
    assert_eq!(api.calls().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn ends_up_with_the_servers_pods_whatever_is_lost() {
    for seed in 0..20 {
        let (api, mut random) = (FakeApi::new(), fastrand::Rng::with_seed(seed));
        fastrand::seed(seed);
        let (mut fate, faults) =
            (random.fork(), [Fault::Serve, Fault::Serve, Fault::LoseReply, Fault::Refuse(503), Fault::Hang]);
        api.set_faults(move |_| fate.choice(faults).unwrap());
        let mut watch = api.client().watch_pods("n");
        let mut seen = BTreeMap::new();
        let entry = |pod: WatchedPod| (name(&pod).to_owned(), json!(pod.pod.metadata.uid));
        for round in 0..=60 {
            let name = format!("p{}", random.u8(..5));
            match random.u8(..6) {
                0 => api.cut_watches(),
                1 => api.compact(),
                2 => drop(api.delete(&pod_path(&name), Some(0))),
                _ => drop(put_pod(&api, &name)),
            }
            if round == 60 {
                api.clear_faults();
            }
            while let Ok(change) = timeout(SECOND * if round == 60 { 60 } else { 3 }, watch.next()).await {
                match change.unwrap() {
                    Change::Listed(pods) => seen = pods.into_iter().map(entry).collect(),
                    Change::Applied(pod) => seen.extend([entry(pod)]),
                    Change::Deleted(pod) => drop(seen.remove(&entry(pod).0)),
                    other => panic!("{other:?}"),
                }
            }
        }
        let stored: Vec<_> = api.list("/api/v1/pods").iter().map(|pod| pod["metadata"]["uid"].clone()).collect();
        assert_eq!(seen.into_values().collect::<Vec<_>>(), stored, "seed {seed}");
    }
}
