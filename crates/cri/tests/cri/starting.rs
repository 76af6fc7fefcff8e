//! What is sent to start and resize a pod, and what a refusal becomes.

use std::{fs, os::unix::fs::PermissionsExt, sync::Arc};

use ferrolet_backend::{ContainerRuntime, Error, PodExt};
use ferrolet_cri::api::{ContainerState::*, *};
use serde_json::json;
use tonic::Status;

use crate::{fake::Node, run_of, status};

#[tokio::test]
async fn a_container_has_the_kubelets_marks_and_files_until_it_is_removed() {
    let node = Node::up();
    let mut run =
        run_of(json!({"image": "app:1", "terminationMessagePath": "/end", "terminationMessagePolicy": "File",
        "ports": [{"containerPort": 80}], "lifecycle": {"preStop": {"sleep": {"seconds": 1}}}}));
    run.process.env = vec![("RAW".into(), vec![0xff])];
    node.runtime.prepare(&run.sandbox.pod).await.unwrap();
    node.runtime.create_sandbox(&run.sandbox).await.unwrap();
    node.runtime.start(&run).await.unwrap();

    let sandbox = node.sent::<RunPodSandboxRequest>().remove(0).config.unwrap();
    assert_eq!(
        (&*sandbox.hostname, &*sandbox.labels["app"], &*sandbox.labels["io.kubernetes.pod.uid"]),
        ("web", "a", "u-1")
    );
    let parent = sandbox.linux.unwrap().cgroup_parent;
    assert_eq!(parent, "/kubepods/besteffort/podu-1");
    assert!(node.path(&format!("cgroup{parent}")).is_dir());

    let config = node.sent::<CreateContainerRequest>().remove(0).config.unwrap();
    let annotations = json!({
        "io.kubernetes.container.hash": "abc",
        "io.kubernetes.container.restartCount": "2",
        "io.kubernetes.container.terminationMessagePath": "/end",
        "io.kubernetes.container.terminationMessagePolicy": "File",
        "io.kubernetes.container.ports": r#"[{"containerPort":80}]"#,
        "io.kubernetes.container.preStopHandler": r#"{"sleep":{"seconds":1}}"#,
        "io.kubernetes.pod.terminationGracePeriod": "30",
    });
    assert_eq!(json!(config.annotations), annotations);
    assert_eq!((&*config.labels["io.kubernetes.container.name"], &*config.envs[0].value), ("main", &[0xff][..]));
    let mode = |mount: &Mount| {
        (mount.container_path.clone(), fs::metadata(&mount.host_path).unwrap().permissions().mode() & 0o777)
    };
    assert_eq!(
        config.mounts.iter().map(mode).collect::<Vec<_>>(),
        [("/etc/hosts".into(), 0o644), ("/end".into(), 0o666)]
    );
    let log = node.path("pods/ns_web_u-1/main/2.log");
    assert_eq!(format!("{}/{}", sandbox.log_directory, config.log_path), log.to_str().unwrap());
    assert_eq!(fs::read_link(node.path("links/web_ns_main-id.log")).unwrap(), log);
    assert!(!node.path("root/actuated_pods_state").exists());

    for name in ["2.log", "2.log.20250101-000000.gz", "20.log"] {
        fs::write(log.with_file_name(name), "").unwrap();
    }
    *node.container.lock() =
        Some(ContainerStatus { mounts: config.mounts, annotations: config.annotations, ..status(ContainerExited) });
    node.runtime.remove(&"id".into()).await.unwrap();
    let left = ["links", "pods/ns_web_u-1/main", "root/pods/u-1/containers/main"];
    assert_eq!(left.map(|directory| fs::read_dir(node.path(directory)).unwrap().count()), [0, 1, 0]);
}

#[tokio::test]
async fn each_step_fails_with_its_own_reason() {
    let (node, run) = (Node::up(), run_of(json!({})));
    let as_root = node.runtime.start(&run_of(json!({"securityContext": {"runAsNonRoot": true}}))).await;
    assert!(matches!(as_root, Err(Error::Failed { reason: Some("CreateContainerConfigError"), .. })));

    node.on(|_: StartContainerRequest| Err(Status::unknown("no such file")));
    assert_eq!(node.runtime.start(&run).await, Err(Error::waiting("RunContainerError", "no such file")));
    node.on(|_: CreateContainerRequest| Err(Status::not_found("no image")));
    assert_eq!(node.runtime.start(&run).await, Err(Error::waiting("CreateContainerError", "no image")));
    node.on(|_: CreateContainerRequest| Err(Status::unknown("name \"a\" is reserved for \"b\"")));
    assert!(matches!(node.runtime.start(&run).await, Err(Error::Unavailable(_))));
    node.on(|_: PullImageRequest| Err(Status::unavailable("RegistryUnavailable: busy")));
    let pulled = node.runtime.pull(&run.sandbox, "app:1", None).await;
    assert_eq!(pulled, Err(Error::waiting("RegistryUnavailable", "RegistryUnavailable: busy")));
}

#[tokio::test]
async fn a_user_namespace_is_never_left_to_a_runtime_that_would_ignore_it() {
    let (node, mut sandbox) = (Node::up(), run_of(json!({})).sandbox);
    Arc::make_mut(&mut sandbox.pod).spec.as_mut().unwrap().host_users = Some(false);
    let refusal = node.runtime.create_sandbox(&sandbox).await.unwrap_err().to_string();
    assert!(refusal.ends_with("does not support user namespaces"));

    let features = Some(RuntimeHandlerFeatures { user_namespaces: true, recursive_read_only_mounts: false });
    let runtime_handlers = vec![RuntimeHandler { name: String::new(), features }];
    node.on(move |_: StatusRequest| {
        Ok(StatusResponse { runtime_handlers: runtime_handlers.clone(), ..StatusResponse::default() })
    });
    node.runtime.create_sandbox(&sandbox).await.unwrap();
    let context =
        node.sent::<RunPodSandboxRequest>().remove(0).config.unwrap().linux.unwrap().security_context.unwrap();
    let users = context.namespace_options.unwrap().userns_options.unwrap();
    assert!(users.mode() == NamespaceMode::Pod && users.uids[0].host_id >= 65536 && users.gids[0].length == 65536);
}

#[tokio::test]
async fn a_start_that_is_still_in_flight_is_waited_for() {
    let node = Node::up();
    *node.container.lock() = Some(status(ContainerCreated));
    let (container, mut states) = (node.container.clone(), [ContainerCreated, ContainerRunning].into_iter());
    node.on(move |_: StartContainerRequest| {
        *container.lock() = states.next().map(status);
        Err(Status::unknown(
            "failed to set starting state for container \"id\": container is already in starting state",
        ))
    });
    node.runtime.resume(&"id".into()).await.unwrap();
    assert_eq!((node.sent::<StartContainerRequest>().len(), node.sent::<RemoveContainerRequest>().len()), (2, 0));
    assert!(node.path("links/web_ns_main-id.log").is_symlink());
}

#[tokio::test]
async fn a_resize_keeps_the_pods_cgroup_above_its_container() {
    let node = Node::up();
    let sized = |cpu: &str| run_of(json!({"resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": cpu}}}));
    let (run, file) = (sized("1"), node.path("cgroup/kubepods/burstable/podu-1/cpu.max"));
    node.runtime.prepare(&run.sandbox.pod).await.unwrap();
    node.runtime.start(&run).await.unwrap();
    *node.container.lock() = Some(status(ContainerRunning));

    for (cpu, during, after) in [("2", "200000 100000", "200000 100000"), ("500m", "200000 100000", "50000 100000")] {
        let (resized, seen) = (sized(cpu), file.clone());
        node.on(move |_: UpdateContainerResourcesRequest| {
            if fs::read_to_string(&seen).unwrap() == during {
                Ok(Empty {})
            } else {
                Err(Status::unknown("out of order"))
            }
        });
        node.runtime.resize(&resized.sandbox.pod, &[("main".into(), "id".into())]).await.unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), after);
        let facts = node.runtime.observe(&run.sandbox.pod.to_ref()).await.unwrap();
        assert_eq!(facts.containers[0].resources.as_deref(), resized.container.resources.as_ref());
    }
    assert_eq!(node.sent::<UpdateContainerResourcesRequest>().remove(1).linux.unwrap().cpu_quota, 50_000);
}
