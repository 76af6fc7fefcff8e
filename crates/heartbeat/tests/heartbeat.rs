//! The heartbeat's loops against the in-process API server, on a paused clock.
#![cfg(test)]

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use ferrolet_api::{
    Recorder, RecorderOptions,
    fake::{Call, FakeApi, Fault, Method},
};
use ferrolet_backend::{
    Error, Health, NodeBackend, NodeDescription, Pressure, Result,
    api::{NodeCondition, Taint},
    async_trait,
};
use ferrolet_heartbeat::{Heartbeat, HeartbeatSettings, NodeHandle, TaintError};
use serde_json::{Value, json};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

const NODE: &str = "/api/v1/nodes/n";
const STATUS: &str = "/api/v1/nodes/n/status";
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n";
const ATTACH: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Script {
    description: NodeDescription,
    health: Health,
    down: bool,
    hung: bool,
    pings: Vec<Instant>,
    cidrs: Vec<Vec<String>>,
}

struct Backend(Mutex<Script>);

impl Backend {
    fn script(&self) -> MutexGuard<'_, Script> {
        self.0.lock().unwrap()
    }

    async fn answer<T>(&self, answer: impl FnOnce(&mut Script) -> T) -> Result<T> {
        if self.script().hung {
            std::future::pending::<()>().await;
        }
        let mut script = self.script();
        if script.down { Err(Error::Unavailable("connection refused".to_owned())) } else { Ok(answer(&mut script)) }
    }
}

#[async_trait]
impl NodeBackend for Backend {
    async fn describe(&self) -> Result<NodeDescription> {
        self.answer(|script| script.description.clone()).await
    }

    async fn ping(&self) -> Result<Health> {
        self.script().pings.push(Instant::now());
        self.answer(|script| script.health.clone()).await
    }

    async fn set_pod_cidrs(&self, cidrs: &[String]) -> Result<()> {
        self.answer(|script| script.cidrs.push(cidrs.to_vec())).await
    }
}

struct Rig {
    api: FakeApi,
    backend: Arc<Backend>,
    settings: HeartbeatSettings,
    running: Option<JoinHandle<()>>,
}

impl Rig {
    fn new() -> Self {
        fastrand::seed(1);
        let script = Script { description: NodeDescription::sized("2", "4Gi", 110), ..Script::default() };
        let backend = Arc::new(Backend(script.into()));
        Self { api: FakeApi::new(), backend, settings: HeartbeatSettings::new("n"), running: None }
    }

    /// Starts the agent, in place of any that is running.
    fn start(&mut self) -> NodeHandle {
        let recorder = Recorder::new(self.api.client(), "n", RecorderOptions::default());
        let heartbeat = Heartbeat::new(Some(self.api.client()), recorder, self.backend.clone(), self.settings.clone());
        let handle = heartbeat.handle();
        self.running.replace(tokio::spawn(heartbeat.run())).inspect(JoinHandle::abort);
        handle
    }

    async fn start_ready(&mut self) -> NodeHandle {
        let handle = self.start();
        self.ready_is("True").await;
        sleep(2 * SECOND).await;
        handle
    }

    async fn ready_is(&self, status: &str) -> Value {
        condition(&self.api.wait_for(NODE, |node| condition(node, "Ready")["status"] == status).await, "Ready")
    }

    fn node(&self) -> Value {
        self.api.get(NODE).unwrap()
    }

    fn patches(&self, path: &str) -> Vec<Call> {
        self.api.calls().into_iter().filter(|call| call.method == Method::PATCH && call.path == path).collect()
    }

    fn longest_gap_between_patches(&self, path: &str) -> Duration {
        longest_gap(self.patches(path).iter().map(|call| call.at))
    }

    fn events(&self) -> Vec<String> {
        self.api.list("/api/v1/events").iter().map(|event| event["reason"].as_str().unwrap().to_owned()).collect()
    }
}

fn condition(node: &Value, kind: &str) -> Value {
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).cloned().unwrap_or_default()
}

/// The wait since the last time counts too.
fn longest_gap(times: impl Iterator<Item = Instant>) -> Duration {
    let times: Vec<_> = times.chain([Instant::now()]).collect();
    times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
}

fn taint(key: &str) -> Taint {
    Taint { key: key.to_owned(), effect: "NoSchedule".to_owned(), ..Taint::default() }
}

#[tokio::test(start_paused = true)]
async fn registers_ready_in_one_write_and_then_keeps_quiet() {
    let mut rig = Rig::new();
    rig.settings.taints = vec![taint("operator")];
    rig.backend.script().description.taints = vec![taint("backend"), taint("operator")];
    let handle = rig.start_ready().await;

    let node = rig.node();
    assert_eq!(rig.api.history(NODE).len(), 1);
    assert_eq!(node["spec"]["taints"], json!([taint("operator"), taint("backend")]));
    assert_eq!(node["status"]["allocatable"], json!({"cpu": "2", "memory": "4Gi", "pods": "110"}));
    assert_eq!(node["metadata"]["annotations"][ATTACH], "true");
    assert_eq!(rig.api.get(LEASE).unwrap()["metadata"]["ownerReferences"][0]["uid"], node["metadata"]["uid"]);
    let healthy = ["NodeHasSufficientMemory", "NodeHasNoDiskPressure", "NodeHasSufficientPID", "NodeReady"];
    assert_eq!(rig.events(), [&["Starting"][..], &healthy].concat());

    let view = handle.view();
    sleep(3600 * SECOND).await;
    assert!((11..=13).contains(&rig.patches(STATUS).len()));
    assert!((360..=376).contains(&rig.backend.script().pings.len()));
    assert!(rig.longest_gap_between_patches(LEASE) <= rig.settings.ping_interval + SECOND / 100);
    assert!(!view.has_changed().unwrap());
}

#[tokio::test(start_paused = true)]
async fn takes_over_an_existing_node_and_spares_what_others_wrote() {
    for attach in [true, false] {
        let mut rig = Rig::new();
        rig.settings.controller_attach_detach = attach;
        rig.settings.taints = vec![taint("only-at-creation")];
        rig.backend.script().description.system.boot_id = "new".to_owned();
        let before = rig.api.put(
            NODE,
            json!({
                "metadata": {"labels": {"team": "a"}, "annotations": {ATTACH: (!attach).then_some("true")}},
                "spec": {"taints": [taint("ToBeDeletedByClusterAutoscaler")]},
                "status": {
                    "conditions": [{"type": "KernelDeadlock", "status": "False"}],
                    "capacity": {"a.io/dongle": "4"},
                    "nodeInfo": {"bootID": "old"},
                },
            }),
        );
        let handle = rig.start_ready().await;

        let node = rig.node();
        assert_eq!(node["spec"], before["spec"]);
        assert_eq!(node["metadata"]["labels"]["team"], "a");
        assert_eq!(node["metadata"]["annotations"][ATTACH].is_string(), attach);
        assert_eq!(condition(&node, "KernelDeadlock"), before["status"]["conditions"][0]);
        assert_eq!(node["status"]["allocatable"]["a.io/dongle"], "4");
        assert_eq!(handle.view().borrow().as_ref().unwrap().allocatable["a.io/dongle"].0, "4");
        assert!(matches!(&rig.patches(STATUS)[..], [only] if only.body["spec"].is_null()));
        assert!(rig.events().contains(&"Rebooted".to_owned()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_changes_no_condition() {
    let mut rig = Rig::new();
    rig.start_ready().await;
    let long_ago = json!({"type": "Ready", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    rig.api.patch(STATUS, &json!({"status": {"conditions": [long_ago]}})).unwrap();
    rig.start_ready().await;
    assert_eq!(condition(&rig.node(), "Ready")["lastTransitionTime"], long_ago["lastTransitionTime"]);
    assert!(rig.api.history(NODE).iter().all(|revision| condition(&revision.object, "Ready")["status"] == "True"));
}

#[tokio::test(start_paused = true)]
async fn a_hung_backend_makes_the_node_not_ready_and_never_delays_the_lease() {
    let mut rig = Rig::new();
    rig.start_ready().await;
    let hung = Instant::now();
    rig.backend.script().hung = true;
    assert_eq!(rig.ready_is("False").await["message"], "container runtime is down: no answer within 10s");
    assert!(hung.elapsed() < 45 * SECOND);
    sleep(100 * SECOND).await;
    assert!(rig.longest_gap_between_patches(LEASE) < 11 * SECOND);
    assert!(rig.events().contains(&"NodeNotReady".to_owned()));
    rig.backend.script().hung = false;
    rig.ready_is("True").await;
}

#[tokio::test(start_paused = true)]
async fn a_quick_restart_of_the_runtime_goes_unreported() {
    let mut rig = Rig::new();
    rig.start_ready().await;
    rig.backend.script().down = true;
    sleep(15 * SECOND).await;
    rig.backend.script().down = false;
    sleep(60 * SECOND).await;
    assert_eq!(rig.api.history(NODE).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_is_down_at_start_leaves_the_capacity_alone() {
    let mut rig = Rig::new();
    rig.start_ready().await;
    rig.backend.script().down = true;
    rig.start();
    assert_eq!(rig.ready_is("False").await["message"], "container runtime is down: connection refused");
    assert_eq!(rig.node()["status"]["capacity"]["cpu"], "2");
}

#[tokio::test(start_paused = true)]
async fn notices_soon_that_the_network_has_come_up() {
    let mut rig = Rig::new();
    rig.backend.script().health.network_problem = Some("no CNI".to_owned());
    rig.start();
    assert_eq!(rig.ready_is("False").await["message"], "container runtime network not ready: no CNI");
    sleep(2 * SECOND).await;
    rig.backend.script().health.network_problem = None;
    let fixed = Instant::now();
    rig.ready_is("True").await;
    assert!(fixed.elapsed() < SECOND / 3);
}

#[tokio::test(start_paused = true)]
async fn without_a_lease_a_push_delays_neither_pings_nor_status() {
    let mut rig = Rig::new();
    rig.settings.lease_duration = None;
    let handle = rig.start_ready().await;
    sleep(93 * SECOND).await;
    rig.backend.script().description = NodeDescription::sized("8", "4Gi", 110);
    handle.refresh();
    sleep(SECOND / 100).await;
    assert_eq!(rig.node()["status"]["capacity"]["cpu"], "8");
    sleep(100 * SECOND).await;
    assert!(longest_gap(rig.backend.script().pings.iter().copied()) < 11 * SECOND);
    assert!(rig.longest_gap_between_patches(STATUS) < 11 * SECOND);
    assert_eq!(rig.api.get(LEASE), None);
}

#[tokio::test(start_paused = true)]
async fn what_a_backend_withdraws_is_removed() {
    let mut rig = Rig::new();
    let plain = rig.backend.script().description.clone();
    let mut rich = plain.clone();
    rich.labels.insert("queue".to_owned(), "gpu".to_owned());
    rich.capacity.insert("a.io/gpu".to_owned(), plain.capacity["cpu"].clone());
    rich.conditions.push(NodeCondition { type_: "Open".to_owned(), status: "True".to_owned(), ..Default::default() });
    let handle = rig.start_ready().await;
    for (description, present) in [(rich, true), (plain, false)] {
        rig.backend.script().description = description;
        handle.refresh();
        sleep(SECOND).await;
        let node = rig.node();
        let parts = [
            &node["metadata"]["labels"]["queue"],
            &node["status"]["allocatable"]["a.io/gpu"],
            &condition(&node, "Open"),
        ];
        assert_eq!(parts.map(|part| !part.is_null()), [present; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_forbidden_label_does_not_stop_the_status_or_spin() {
    let mut rig = Rig::new();
    let handle = rig.start_ready().await;
    rig.api.set_faults(|call| match call.body["metadata"]["labels"].is_null() {
        true => Fault::Serve,
        false => Fault::Refuse(403),
    });
    rig.backend.script().description = NodeDescription::sized("8", "4Gi", 110);
    rig.backend.script().description.labels.insert("kubernetes.io/role".to_owned(), "agent".to_owned());
    handle.refresh();
    sleep(10 * SECOND).await;
    assert_eq!(rig.node()["status"]["capacity"]["cpu"], "8");
    let sent = rig.patches(STATUS).len();
    rig.api.patch(NODE, &json!({"metadata": {"labels": {"team": "a"}}})).unwrap();
    sleep(60 * SECOND).await;
    assert_eq!(rig.patches(STATUS).len(), sent);
}

#[tokio::test(start_paused = true)]
async fn puts_right_a_status_that_the_control_plane_overwrote() {
    let mut rig = Rig::new();
    rig.start_ready().await;
    for _ in 0..3 {
        rig.api.patch(STATUS, &json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})).unwrap();
        let overwritten = Instant::now();
        rig.ready_is("True").await;
        assert!(overwritten.elapsed() < 2 * SECOND);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deleted_node_comes_back_and_owns_the_lease() {
    let mut rig = Rig::new();
    let handle = rig.start_ready().await;
    let old = rig.node()["metadata"]["uid"].clone();
    rig.api.delete(NODE, None).unwrap();
    sleep(2 * SECOND).await;
    let new = rig.node()["metadata"]["uid"].clone();
    assert_ne!(new, old);
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "n", "uid": new});
    assert_eq!(rig.api.get(LEASE).unwrap()["metadata"]["ownerReferences"], json!([owner]));
    assert_eq!(handle.view().borrow().as_ref().unwrap().uid.as_deref(), new.as_str());
}

#[tokio::test(start_paused = true)]
async fn a_node_that_may_not_register_waits_to_be_created() {
    let mut rig = Rig::new();
    rig.settings.register = false;
    rig.start();
    sleep(60 * SECOND).await;
    assert_eq!((rig.api.get(NODE), rig.api.get(LEASE)), (None, None));
    rig.api.put(NODE, json!({}));
    rig.ready_is("True").await;
}

#[tokio::test(start_paused = true)]
async fn settles_after_any_mix_of_lost_and_refused_calls() {
    for seed in 0..20 {
        let mut rig = Rig::new();
        let mut random = fastrand::Rng::with_seed(seed);
        let faults =
            [Fault::Serve, Fault::Serve, Fault::DropRequest, Fault::LoseReply, Fault::Refuse(500), Fault::Hang];
        rig.api.set_faults(move |_| random.choice(faults).unwrap());
        let handle = rig.start();
        for round in 0..10 {
            handle.set_pressure(Pressure { disk: round % 2 == 1, ..Pressure::default() });
            rig.api.cut_watches();
            if round == seed % 10 {
                let _ = rig.api.delete(NODE, None);
            }
            sleep(7 * SECOND).await;
        }
        rig.api.clear_faults();
        sleep(45 * SECOND).await;
        let node = rig.node();
        assert_eq!(condition(&node, "Ready")["status"], "True", "seed {seed}");
        assert_eq!(condition(&node, "DiskPressure")["status"], "True", "seed {seed}");
        assert_eq!(rig.api.get(LEASE).unwrap()["metadata"]["ownerReferences"][0]["uid"], node["metadata"]["uid"]);
        rig.running.inspect(JoinHandle::abort);
    }
}

#[tokio::test(start_paused = true)]
async fn the_eviction_loop_takes_over_pressure_from_the_backend() {
    let mut rig = Rig::new();
    rig.backend.script().health.pressure.memory = true;
    let handle = rig.start_ready().await;
    assert_eq!(condition(&rig.node(), "MemoryPressure")["status"], "True");
    handle.set_pressure(Pressure::default());
    sleep(30 * SECOND).await;
    assert_eq!(condition(&rig.node(), "MemoryPressure")["status"], "False");
}

#[tokio::test(start_paused = true)]
async fn the_view_needs_no_api_server() {
    let mut rig = Rig::new();
    rig.settings.labels.insert("team".to_owned(), "a".to_owned());
    rig.settings.ips = vec![[10, 0, 0, 1].into()];
    rig.settings.pod_cidrs = vec!["10.1.0.0/24".to_owned()];
    rig.api.set_faults(|_| Fault::Hang);
    for client in [None, Some(rig.api.client())] {
        let heartbeat = Heartbeat::new(client, Recorder::disabled(), rig.backend.clone(), rig.settings.clone());
        let view = heartbeat.handle().view();
        tokio::spawn(heartbeat.run());
        sleep(SECOND / 100).await;
        let view = view.borrow().clone().unwrap();
        assert_eq!((&view.uid, &*view.labels["team"], &view.ips), (&None, "a", &rig.settings.ips));
        assert_eq!(view.runtime_problem, None);
        assert_eq!(rig.backend.script().cidrs.pop().as_ref(), Some(&rig.settings.pod_cidrs));
    }
}

#[tokio::test(start_paused = true)]
async fn follows_edits_to_the_node() {
    let mut rig = Rig::new();
    let handle = rig.start_ready().await;
    rig.backend.script().down = true;
    let spec = json!({"podCIDRs": ["10.2.0.0/24"], "unschedulable": true, "taints": [taint("t")]});
    rig.api.patch(NODE, &json!({"spec": spec})).unwrap();
    sleep(SECOND).await;
    assert_eq!(handle.view().borrow().as_ref().unwrap().taints, [taint("t")]);
    assert!(rig.events().contains(&"NodeNotSchedulable".to_owned()));
    rig.backend.script().down = false;
    sleep(60 * SECOND).await;
    assert_eq!(rig.backend.script().cidrs, [["10.2.0.0/24"]]);

    rig.api.set_faults(|call| if call.is_watch { Fault::Hang } else { Fault::Serve });
    rig.api.cut_watches();
    sleep(SECOND).await;
    rig.api.patch(NODE, &json!({"metadata": {"labels": {"team": "b"}}})).unwrap();
    assert_eq!(handle.fresh_view().await.unwrap().labels["team"], "b");
}

#[tokio::test(start_paused = true)]
async fn taints_are_safe_to_repeat_and_spare_others() {
    let mut rig = Rig::new();
    let handle = rig.start_ready().await;
    // Another writer gets in between the read and the write.
    let mut rival = Some(rig.api.clone());
    rig.api.set_faults(move |call| {
        if let Some(api) = rival.take_if(|_| call.method == Method::PATCH && call.path == NODE) {
            api.patch(NODE, &json!({"spec": {"taints": [taint("theirs")]}})).unwrap();
        }
        Fault::Serve
    });
    for _ in 0..2 {
        handle.add_taint(taint("ours")).await.unwrap();
        assert_eq!(rig.node()["spec"]["taints"], json!([taint("theirs"), taint("ours")]));
    }
    for _ in 0..2 {
        handle.remove_taint("ours").await.unwrap();
        assert_eq!(rig.node()["spec"]["taints"], json!([taint("theirs")]));
    }
    assert_eq!(rig.patches(NODE).len(), 3);

    rig.api.set_faults(|call| if call.body["spec"]["taints"].is_null() { Fault::Serve } else { Fault::Refuse(403) });
    let error = handle.add_taint(taint("ours")).await.unwrap_err();
    assert!(matches!(error, TaintError::NotAllowed { .. }) && error.to_string().contains("system:node:n"), "{error}");
}
