//! Facts, exits and leftovers.

use std::{
    fs,
    process::{Command, Stdio},
    time::Duration,
};

use ferrolet_backend::{self as backend, ContainerFacts, ContainerRuntime, PodRef, Timestamp};
use ferrolet_cri::api::{ContainerState::*, *};

use crate::{fake::Node, status};

async fn observe(node: &Node) -> ContainerFacts {
    node.runtime.observe(&PodRef { uid: "u-1".into(), ..PodRef::default() }).await.unwrap().containers.remove(0)
}

#[tokio::test]
async fn a_running_container_costs_no_call_until_its_process_exits() {
    let (mut node, mut process) = (Node::up(), Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
    // An id that the path of any cgroup contains.
    *node.container.lock() = Some(ContainerStatus { id: "/".into(), ..status(ContainerRunning) });
    node.report_pid(process.id());
    assert!(observe(&node).await.is_running());
    while !node.sent::<ContainerStatusRequest>().iter().any(|request| request.verbose) {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let before = node.call_count();
    assert!(observe(&node).await.is_running());
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert_eq!(node.call_count() - before, 2, "only the two lists");

    process.kill().unwrap();
    process.wait().unwrap();
    // The runtime records the exit some time after it happened.
    while node.call_count() < before + 5 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    node.container.lock().as_mut().unwrap().set_state(ContainerExited);
    node.hears("u-1").await;
    assert!(observe(&node).await.ended().is_some());
}

#[tokio::test]
async fn listing_all_pods_reports_those_that_changed_unseen() {
    let (mut node, mut process) = (Node::up(), Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
    node.report_pid(process.id());
    // The process lives on throughout, so no watch ever fires.
    let run = |state| Some(ContainerStatus { id: "/".into(), ..status(state) });
    for (change, container) in [("came", run(ContainerRunning)), ("ended", run(ContainerExited)), ("went", None)] {
        *node.container.lock() = container;
        node.runtime.pods().await.unwrap();
        assert!(node.has_heard("u-1"), "a container {change}");

        node.runtime.observe(&PodRef { uid: "u-1".into(), ..PodRef::default() }).await.unwrap();
        node.runtime.pods().await.unwrap();
        assert!(!node.has_heard("u-1"), "after a container {change} and was read");
    }
    process.kill().unwrap();
    process.wait().unwrap();
}

#[tokio::test]
async fn without_a_process_the_exit_is_polled_for_and_its_message_is_read() {
    let mut node = Node::up();
    *node.container.lock() = Some(status(ContainerRunning));
    assert!(observe(&node).await.is_running());

    fs::write(node.path("message"), "own words").unwrap();
    let mount = Mount {
        container_path: "/end".into(),
        host_path: node.path("message").display().to_string(),
        ..Mount::default()
    };
    let annotations = [("terminationMessagePath", "/end"), ("hash", "abc")];
    *node.container.lock() = Some(ContainerStatus {
        exit_code: 3,
        message: "runtime's words".into(),
        mounts: vec![mount],
        annotations: annotations.map(|(key, value)| (format!("io.kubernetes.container.{key}"), value.into())).into(),
        ..status(ContainerExited)
    });
    node.hears("u-1").await;
    let facts = observe(&node).await;
    assert_eq!((facts.hash, facts.attempt, &*facts.sandbox), (Some(0xabc), 2, "box"));
    assert_eq!(facts.ended().map(|exit| (exit.code, &*exit.message)), Some((3, "runtime's words: own words")));
}

#[tokio::test]
async fn an_oom_notice_that_follows_the_exit_is_waited_for() {
    let node = Node::up();
    *node.container.lock() = Some(status(ContainerExited));
    let mut reasons = ["Error", "Error", "OOMKilled"].into_iter();
    node.on(move |_: ContainerStatusRequest| {
        // Ahead of the clock, so that the exit is fresh however slow this machine is.
        let finished_at = (Timestamp::now() + Duration::from_secs(3600)).as_nanosecond().try_into().unwrap();
        let status = ContainerStatus {
            exit_code: 137,
            reason: reasons.next().unwrap().into(),
            finished_at,
            ..status(ContainerExited)
        };
        Ok(ContainerStatusResponse { status: Some(status), ..ContainerStatusResponse::default() })
    });
    assert_eq!(observe(&node).await.ended().unwrap().reason, "OOMKilled");
}

#[tokio::test]
async fn only_a_start_that_provably_ran_nothing_is_made_again() {
    for (message, again) in [
        ("failed to create containerd task: failed to create shim task: context canceled: unknown", true),
        ("failed to create containerd task: failed to start shim: start failed: : signal: killed: unknown", true),
        ("failed to create containerd task: failed to create shim task: runc create failed: signal: killed", false),
        ("failed to start containerd task \"id\": context canceled: unknown", false),
    ] {
        let (node, reason) = (Node::up(), "StartError".into());
        *node.container.lock() = Some(ContainerStatus { reason, message: message.into(), ..status(ContainerExited) });
        fs::create_dir_all(node.path("pods/ns_web_u-1/main")).unwrap();
        fs::write(node.path("pods/ns_web_u-1/main/2.log"), "").unwrap();
        assert_eq!(observe(&node).await.state == backend::ContainerState::Created, again, "{message}");

        node.runtime.resume(&"id".into()).await.unwrap();
        assert_eq!(node.sent::<RemoveContainerRequest>().len(), usize::from(again));
        let pod = PodRef { uid: "u-1".into(), namespace: "ns".into(), name: "web".into() };
        assert_eq!(node.runtime.first_attempt(&pod, "main").await, if again { 0 } else { 3 });
    }
}

#[tokio::test]
async fn an_abandoned_start_that_cannot_be_removed_counts_as_a_run() {
    let (node, reason) = (Node::up(), "StartError".into());
    let message = "failed to create containerd task: failed to create shim task: context canceled: unknown".into();
    *node.container.lock() = Some(ContainerStatus { reason, message, ..status(ContainerExited) });
    node.on(|_: RemoveContainerRequest| Err(tonic::Status::failed_precondition("cannot delete running task id")));
    assert_eq!(observe(&node).await.state, backend::ContainerState::Created);

    node.runtime.resume(&"id".into()).await.unwrap();
    assert!(observe(&node).await.ended().is_some());
}

#[tokio::test]
async fn leftovers_are_listed_and_forgotten_by_uid() {
    let node = Node::up();
    *node.container.lock() = Some(status(ContainerRunning));
    for directory in ["pods/ns_old_logged/main", "cgroup/kubepods/besteffort/podbare", "links"] {
        fs::create_dir_all(node.path(directory)).unwrap();
    }
    std::os::unix::fs::symlink(node.path("pods/ns_old_logged/main/0.log"), node.path("links/old_ns_main-x.log"))
        .unwrap();
    let held = async || {
        let pods = node.runtime.pods().await.unwrap();
        pods.iter().map(|held| format!("{} {}", held.pod, held.running)).collect::<Vec<_>>()
    };
    assert_eq!(held().await, ["_(bare) false", "old_ns(logged) false", "web_ns(u-1) true"]);

    for uid in ["bare", "logged"] {
        node.runtime.forget(&PodRef { uid: uid.into(), ..PodRef::default() }).await.unwrap();
    }
    assert_eq!(held().await, ["web_ns(u-1) true"]);
    assert_eq!(fs::read_dir(node.path("links")).unwrap().count(), 0);
}
