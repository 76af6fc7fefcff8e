use std::sync::Arc;

use ferrolet_api::{
    Client, ClientOptions, Recorder, RecorderOptions, Subject,
    fake::{FakeApi, Fault, Method},
    path,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{SECOND, pod_path, put_pod};

fn rig() -> (FakeApi, Recorder, Subject) {
    let api = FakeApi::new();
    let subject = Subject::pod(&put_pod(&api, "web"));
    (api.clone(), Recorder::new(api.client(), "n", RecorderOptions::default()), subject)
}

/// The message and count of each event, once the recorder has had time to send them.
async fn sent(api: &FakeApi) -> Vec<(String, u64)> {
    sleep(10 * SECOND).await;
    let events = api.list("/api/v1/events");
    events
        .iter()
        .map(|event| (event["message"].as_str().unwrap().to_owned(), event["count"].as_u64().unwrap()))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn repeats_raise_a_count_even_after_the_event_has_expired() {
    let (api, recorder, pod) = rig();
    let container = pod.field_path("spec.containers{c}".to_owned());
    (0..3).for_each(|_| recorder.warning(&container, "BackOff", "again"));
    assert_eq!(sent(&api).await, [("again".to_owned(), 3)]);
    let event = api.list("/api/v1/namespaces/ns/events").remove(0);
    assert_eq!(event["involvedObject"]["fieldPath"], "spec.containers{c}");
    assert_eq!((&event["type"], &event["source"]), (&json!("Warning"), &json!({"component": "kubelet", "host": "n"})));

    api.delete(&path::core("events", Some("ns"), event["metadata"]["name"].as_str().unwrap()), None).unwrap();
    recorder.warning(&container, "BackOff", "again");
    assert_eq!(sent(&api).await, [("again".to_owned(), 4)]);
}

#[tokio::test(start_paused = true)]
async fn similar_events_are_combined() {
    let (api, recorder, pod) = rig();
    (1..=12).for_each(|index| recorder.warning(&pod, "Unhealthy", index.to_string()));
    let events = sent(&api).await;
    assert_eq!(events[8..], [("9".to_owned(), 1), ("(combined from similar events): 12".to_owned(), 3)]);
}

#[tokio::test(start_paused = true)]
async fn spam_is_counted_but_not_sent() {
    let (api, recorder, pod) = rig();
    (0..100).for_each(|_| recorder.normal(&pod, "Pulling", "again"));
    assert_eq!(sent(&api).await, [("again".to_owned(), 25)]);
    sleep(300 * SECOND).await;
    recorder.normal(&pod, "Pulling", "again");
    assert_eq!(sent(&api).await, [("again".to_owned(), 101)]);
    assert_eq!(api.calls().len(), 26);
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_makes_no_duplicate_and_a_refusal_blocks_nothing() {
    let (api, recorder, pod) = rig();
    let mut faults = [Fault::Refuse(403), Fault::DropRequest, Fault::LoseReply].into_iter();
    api.set_faults(move |_| faults.next().unwrap_or(Fault::Serve));
    recorder.normal(&pod, "Created", "refused");
    recorder.normal(&pod, "Started", "kept");
    assert_eq!(sent(&api).await, [("kept".to_owned(), 1)]);
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded_and_waits_behind_other_calls() {
    let api = FakeApi::new();
    let client = Client::new(Arc::new(api.clone()), ClientOptions { qps: 1, burst: 1, ..ClientOptions::default() });
    let recorder = Recorder::new(client.clone(), "n", RecorderOptions { queue: 2, ..RecorderOptions::default() });
    for client in std::iter::repeat_n(client, 3) {
        tokio::spawn(async move { client.get::<Value>(&pod_path("web")).await });
    }
    sleep(SECOND / 10).await;
    (0..5).for_each(|index| recorder.normal(&Subject::node("n"), "Starting", index.to_string()));
    sleep(10 * SECOND).await;
    let methods: Vec<_> = api.calls().into_iter().map(|call| call.method).collect();
    assert_eq!(methods, [Method::GET, Method::GET, Method::GET, Method::POST, Method::POST]);
}
