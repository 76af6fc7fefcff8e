//! A runtime that is down, hung or without a network.

use std::time::Duration;

use ferrolet_backend::{ContainerRuntime, Error, Health, NodeBackend};
use ferrolet_cri::api::StatusRequest;

use crate::fake::{Node, conditions};

#[tokio::test]
async fn an_outage_is_named_and_its_end_is_reported() {
    let mut node = Node::down(Duration::from_secs(60));
    let cause = node.runtime.ping().await.unwrap_err().to_string();
    assert!(cause.contains(node.path("socket").to_str().unwrap()), "{cause}");
    assert!(matches!(node.runtime.pods().await, Err(Error::Unavailable(_))));
    assert!(node.runtime.describe().await.unwrap().capacity.contains_key("memory"));
    node.hears("node").await;

    node.on(|_: StatusRequest| Ok(conditions(false)));
    node.listen();
    node.hears("all").await;
    let problem = node.runtime.ping().await.unwrap().network_problem.unwrap();
    assert_eq!(problem, "NetworkReady=false reason:r message:m");

    node.on(|_: StatusRequest| Ok(conditions(true)));
    node.hears("all").await;
    assert_eq!(node.runtime.ping().await, Ok(Health::default()));
    assert_eq!(node.runtime.capabilities().runtime_name, "fake");
    assert_eq!(node.runtime.describe().await.unwrap().system.container_runtime_version, "fake://1");
}

#[tokio::test(start_paused = true)]
async fn a_call_to_a_hung_runtime_ends_at_its_deadline() {
    let node = Node::down(Duration::from_secs(120));
    let _mute = tokio::net::UnixListener::bind(node.path("socket")).unwrap();
    let stopped = node.runtime.stop(&"id".into(), Duration::from_secs(30)).await;
    assert!(
        matches!(&stopped, Err(Error::Unavailable(cause)) if cause.ends_with("timed out after 2m30s")),
        "{stopped:?}"
    );
}
