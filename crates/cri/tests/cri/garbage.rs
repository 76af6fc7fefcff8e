//! What is taken for garbage, and what is not.

use std::{fs, os::unix::fs::symlink};

use ferrolet_cri::api::*;
use ferrolet_housekeeping::Store;
use ferrolet_storage::list_dir;

use crate::{fake::Node, status};

/// Attempt 2 of the container `main` of the pod `web`, as it is listed.
fn listed(state: ContainerState) -> Container {
    let ContainerStatus { id, metadata, labels, state, .. } = status(state);
    Container { id, metadata, labels, state, ..Container::default() }
}

fn list(node: &Node, containers: Vec<Container>) {
    node.on(move |_: ListContainersRequest| Ok(ListContainersResponse { containers: containers.clone() }));
}

#[tokio::test]
async fn an_image_is_in_use_if_it_is_pinned_or_any_container_names_it() {
    let node = Node::up();
    let image = |id: &str| Image {
        id: id.into(),
        repo_digests: vec![format!("r@{id}")],
        pinned: id == "c",
        ..Image::default()
    };
    node.on(move |_: ListImagesRequest| Ok(ListImagesResponse { images: ["a", "b", "c", "d"].map(image).into() }));
    let made_from = |name: &str| Container { image_ref: name.into(), ..listed(ContainerState::ContainerExited) };
    list(&node, vec![made_from("a"), made_from("r@b")]);
    let in_use: Vec<_> = node.runtime.images().await.unwrap().iter().map(|image| image.in_use).collect();
    assert_eq!(in_use, [true, true, true, false]);
}

#[tokio::test]
async fn what_has_ended_and_belongs_to_no_pod_is_removed() {
    let node = Node::up();
    let foreign = |id: &str, state: ContainerState| Container {
        id: id.into(),
        pod_sandbox_id: id.into(),
        state: state.into(),
        ..Container::default()
    };
    let ours = listed(ContainerState::ContainerExited);
    let stopped = |id: &str| PodSandbox {
        id: id.into(),
        state: PodSandboxState::SandboxNotready.into(),
        ..PodSandbox::default()
    };
    let items = vec![
        stopped("ended"),
        stopped("running"),
        PodSandbox { labels: ours.labels.clone(), ..stopped("ours") },
        PodSandbox { state: PodSandboxState::SandboxReady.into(), ..stopped("ready") },
    ];
    list(
        &node,
        vec![
            ours,
            foreign("ended", ContainerState::ContainerExited),
            foreign("running", ContainerState::ContainerRunning),
        ],
    );
    node.on(move |_: ListPodSandboxRequest| Ok(ListPodSandboxResponse { items: items.clone() }));
    node.on(|_: RemovePodSandboxRequest| Ok(Empty {}));

    node.runtime.remove_leftovers().await.unwrap();
    let containers = node.sent::<RemoveContainerRequest>().into_iter().map(|request| request.container_id);
    let sandboxes = node.sent::<RemovePodSandboxRequest>().into_iter().map(|request| request.pod_sandbox_id);
    assert_eq!(containers.chain(sandboxes).collect::<Vec<_>>(), ["ended"; 2]);
}

#[tokio::test]
async fn logs_and_links_go_when_their_runs_have() {
    let node = Node::up();
    list(&node, vec![listed(ContainerState::ContainerRunning)]);
    let (logs, links) = (node.path("pods/ns_web_u-1/main"), node.path("links"));
    [&logs, &links].into_iter().try_for_each(fs::create_dir_all).unwrap();
    // The run that is held is in the midst of a rotation.
    for name in ["1.log", "1.log.20270104-000000.gz", "2.log.20270104-000000", "3.log", "10.log"] {
        fs::write(logs.join(name), "").unwrap();
    }
    for (link, log) in [("lost.log", "0.log"), ("held.log", "2.log"), ("whole.log", "3.log"), ("foreign", "0.log")] {
        symlink(logs.join(log), links.join(link)).unwrap();
    }
    node.runtime.remove_leftovers().await.unwrap();
    assert_eq!(list_dir(&logs).unwrap(), ["10.log", "2.log.20270104-000000", "3.log"]);
    assert_eq!(list_dir(&links).unwrap(), ["foreign", "held.log", "whole.log"]);
}
