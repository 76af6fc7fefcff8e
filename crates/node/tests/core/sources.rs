//! Each source governs its own pods, and static pods need no API server.

use ferrolet_api::fake::Fault;
use ferrolet_node::{MIRROR_ANNOTATION, StaticSource};
use ferrolet_sim::{self as sim, Op, Script};
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::rig::{READY, Rig, app, pass, path, plain, pod, secs, steady, summary};

#[tokio::test(start_paused = true)]
async fn static_pods_live_without_the_api_server_and_its_pods_are_spared() {
    for outage in [Fault::DropRequest, Fault::Hang, Fault::Refuse(401), Fault::Delay(secs(25))] {
        let rig = Rig::new(steady);
        rig.run("web", plain()).await;
        rig.kill().await;
        rig.api.set_faults(move |_| outage);
        rig.set_manifests(&[("etcd", "etcd-1", plain())]);
        rig.start();
        pass(1).await;
        rig.sim.exit("etcd-1", "app", 1);
        pass(1).await;
        rig.set_manifests(&[("etcd", "etcd-2", plain())]);
        pass(1).await;
        rig.assert_order(&["etcd-1: started app#0", "etcd-1: started app#1", "etcd-1: forgotten"]);
        rig.assert_order(&["etcd-1: stopped sandbox 0", "etcd-2: started app#0"]);

        pass(120).await;
        rig.api.clear_faults();
        assert_eq!(rig.until("etcd", READY).await["metadata"]["annotations"][MIRROR_ANNOTATION], "etcd-2");
        assert_eq!(rig.sim.story("web").last().unwrap(), "started app#0", "{outage:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_source_holds_up_no_other_and_loses_no_pod() {
    let mut rig = Rig::new(steady);
    rig.set_manifests(&[("etcd", "etcd-1", plain())]);
    rig.until("etcd", READY).await;
    rig.tune = |settings| settings.static_sources[0].open = Box::new(|_| stream::pending().boxed());
    rig.restart().await;
    rig.run("web", plain()).await;
    assert!(rig.elapsed() < secs(10));
    pass(60).await;
    assert_eq!(summary(&rig.get("etcd")), READY);

    rig.tune = |settings| {
        settings.static_sources.push(StaticSource { name: "http", open: Box::new(|_| stream::pending().boxed()) })
    };
    rig.restart().await;
    pass(1).await;
    assert_eq!(rig.sim.story("etcd-1").last().unwrap(), "started app#0");
    rig.set_manifests(&[("etcd", "etcd-2", plain())]);
    rig.until_pod("etcd", "a new mirror", |mirror| mirror["metadata"]["annotations"][MIRROR_ANNOTATION] == "etcd-2")
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_deleted_mirror_comes_back_and_its_containers_never_notice() {
    let rig = Rig::new(steady);
    rig.set_manifests(&[("etcd", "etcd-1", plain())]);
    for grace in [30, 0] {
        let (old, story) = (rig.until("etcd", READY).await, rig.story());
        rig.delete("etcd", grace);
        pass(1).await;
        let new = rig.get("etcd");
        assert_ne!(new["metadata"]["uid"], old["metadata"]["uid"]);
        assert_eq!((&new["status"], rig.story()), (&old["status"], story));
    }
}

#[tokio::test(start_paused = true)]
async fn a_changed_static_pod_has_its_mirror_without_a_retry_or_a_wait_for_garbage() {
    let rig = Rig::new(steady);
    rig.set_manifests(&[("etcd", "etcd-1", plain())]);
    rig.until("etcd", READY).await;
    rig.spoil("etcd-1", Op::RemoveSandbox, 1, sim::Fault::Delay(secs(30)));
    let changed = rig.elapsed();
    rig.set_manifests(&[("etcd", "etcd-2", plain())]);
    let is_new = |pod: &serde_json::Value| pod["metadata"]["annotations"][MIRROR_ANNOTATION] == "etcd-2";
    rig.until_pod("etcd", "the new mirror", |pod| is_new(pod) && summary(pod) == READY).await;
    assert!(rig.elapsed() - changed < secs(1) / 10, "{:?}", rig.elapsed() - changed);
    let creations = rig.api.calls().into_iter().filter(|call| call.path == "/api/v1/namespaces/default/pods");
    assert_eq!(creations.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_manifest_that_changes_under_its_own_uid_is_a_new_pod() {
    let rig = Rig::new(steady);
    rig.set_manifests(&[("etcd", "fixed", json!({"containers": [{"name": "app"}, {"name": "extra"}]}))]);
    rig.until("etcd", "Running ready app#0:running extra#0:running").await;
    rig.set_manifests(&[("etcd", "fixed", plain())]);
    let mirror = rig.until("etcd", READY).await;
    assert_eq!((mirror["spec"]["containers"].as_array().unwrap().len(), rig.elapsed().as_secs()), (1, 0));
    assert_eq!(rig.times("fixed", "made sandbox 0").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_static_pod_that_has_ended_stays_so_over_a_restart() {
    let rig = Rig::new(|_, _| Script::exits(secs(1), 0));
    rig.set_manifests(&[("once", "once-1", app(json!({}), json!({"restartPolicy": "Never"})))]);
    let ended = rig.until("once", "Succeeded app#0:exit(0)").await;
    pass(5).await;
    rig.spoil("once-1", Op::StopSandbox, 1, sim::Fault::Delay(secs(2)));
    rig.restart().await;
    pass(10).await;
    assert_eq!(rig.get("once"), ended);
}

#[tokio::test(start_paused = true)]
async fn a_static_pod_that_was_removed_meanwhile_is_not_described_from_nothing() {
    let rig = Rig::new(|_, _| Script { stop_time: secs(1), ..Script::default() });
    rig.set_manifests(&[("etcd", "etcd-1", plain())]);
    rig.until("etcd", READY).await;
    rig.kill().await;
    rig.set_manifests(&[]);
    rig.start();
    rig.until("etcd", "gone").await;
    rig.until_empty().await;
    assert_eq!(rig.status_writes("etcd"), 1);
}

#[tokio::test(start_paused = true)]
async fn what_the_node_cannot_read_is_reported_and_left_running() {
    let rig = Rig::new(steady);
    rig.run("web", app(json!({"warp": 9}), json!({}))).await;
    let unknown = "Warning UnknownFields: this node does not know, and so ignores, spec.containers[0].warp";
    rig.assert_event("web", unknown).await;

    rig.api.put(&path("web"), pod("web", "web", app(json!({"ports": "many"}), json!({}))));
    pass(1).await;
    rig.restart().await;
    pass(60).await;
    assert!(rig.events("web").await.iter().any(|event| event.contains("this node cannot read the pod")));
    assert_eq!(rig.sim.story("web").last().unwrap(), "started app#0");
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_panics_over_the_node_is_asked_again() {
    let rig = Rig::idle(sim::SimSettings::default(), steady);
    let mut doomed = vec![Op::Describe, Op::Ping, Op::Pods];
    rig.sim.set_faults(move |call| {
        if doomed.extract_if(.., |op| *op == call.op).count() > 0 {
            std::panic::resume_unwind(Box::new("a fault in the backend"));
        }
        sim::Fault::Serve
    });
    rig.start();
    rig.run("web", plain()).await;
}
