//! A fleet against the fake API server, on a paused clock.

use std::time::Duration;

use ferrolet_api::fake::{FakeApi, Fault, Method};
use ferrolet_fleet::{Fleet, Scenario};
use serde_json::{Value, json};
use tokio::{sync::oneshot, task::JoinHandle, time::sleep};

struct Running {
    api: FakeApi,
    leave: oneshot::Sender<()>,
    summary: JoinHandle<String>,
}

fn fleet(nodes: u32, scenario: &str) -> Fleet {
    let mut scenario = Scenario::parse(scenario).expect("a valid scenario");
    scenario.add_nodes(nodes);
    let ip = [192, 0, 2, 1].into();
    Fleet { name: "fleet".into(), scenario, adopt: None, tainted: true, keep: false, ip, server: None }
}

fn node(name: &str) -> String {
    format!("/api/v1/nodes/{name}")
}

fn pod(name: &str) -> String {
    format!("/api/v1/namespaces/default/pods/{name}")
}

fn holds(object: &Value, kind: &str) -> bool {
    object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|it| it["type"] == kind && it["status"] == "True")
}

fn ready(object: &Value) -> bool {
    holds(object, "Ready")
}

fn app(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

impl Running {
    fn start(api: &FakeApi, fleet: Fleet) -> Self {
        let ((leave, left), client) = (oneshot::channel(), api.client());
        let run = async move { fleet.run(&client, &|_| {}, async { drop(left.await) }).await };
        let summary = tokio::spawn(async { run.await.expect("the fleet runs").to_string() });
        Self { api: api.clone(), leave, summary }
    }

    async fn stop(self) -> String {
        drop(self.leave);
        self.summary.await.expect("the fleet ends")
    }

    /// `causes` are annotations without their prefix.
    fn create(&self, name: &str, on: &str, causes: Value, mut container: Value) {
        let causes = causes.as_object().into_iter().flatten();
        let annotations: Value = causes.map(|(key, value)| (format!("fleet.ferrolet/{key}"), value.clone())).collect();
        (container["name"], container["image"]) = ("app".into(), name.into());
        let spec = json!({"nodeName": on, "containers": [container]});
        self.api.put(
            &pod(name),
            json!({"metadata": {"annotations": annotations}, "spec": spec, "status": {"phase": "Pending"}}),
        );
    }

    fn annotate(&self, name: &str, cause: &str, value: Value) {
        let patch = json!({"metadata": {"annotations": {format!("fleet.ferrolet/{cause}"): value}}});
        self.api.patch(&pod(name), &patch).expect("the pod exists");
    }

    fn writes_to(&self, name: &str) -> usize {
        let about = |path: &str| path.ends_with(name) || path.ends_with(&format!("{name}/status"));
        self.api.calls().iter().filter(|call| call.method != Method::GET && about(&call.path)).count()
    }
}

#[tokio::test(start_paused = true)]
async fn runs_its_own_nodes_on_shared_watches_and_removes_only_those() {
    let api = FakeApi::new();
    let foreign = api.put(&node("fleet-1"), json!({}));
    let running = Running::start(&api, fleet(20, ""));
    let first = api.wait_for(&node("fleet-0"), ready).await;
    assert_eq!(
        first["spec"]["taints"],
        json!([{"key": "kwok.x-k8s.io/node", "value": "fake", "effect": "NoSchedule"}])
    );
    for on in ["fleet-0", "fleet-1", "fleet-19"] {
        running.create(on, on, json!({}), json!({}));
    }
    let (one, other) = (api.wait_for(&pod("fleet-0"), ready).await, api.wait_for(&pod("fleet-19"), ready).await);
    assert_ne!(one["status"]["podIP"], other["status"]["podIP"]);
    assert_eq!(api.open_watches(), 3, "Nodes, pods and Services");

    // A Node that loses the fleet's label is someone else's from then on, and one that is deleted comes back.
    api.patch(&node("fleet-2"), &json!({"metadata": {"labels": {"fleet.ferrolet/name": null}}})).unwrap();
    api.delete(&node("fleet-3"), None).unwrap();
    pass(1).await;
    let writes = running.writes_to("fleet-2");
    pass(600).await;
    assert_eq!((running.writes_to("fleet-1"), running.writes_to("fleet-2")), (0, writes));
    assert!(ready(&api.get(&node("fleet-3")).unwrap()));

    let summary = running.stop().await;
    let left = api.list("/api/v1/nodes");
    assert_eq!((left.len(), &left[0]), (2, &foreign));
    for part in ["18 run", "18 removed; 2 left alone", "2 arrived; at the end 2 Ready", "median", "PATCH leases"] {
        assert!(summary.contains(part), "no {part:?} in {summary}");
    }
}

#[tokio::test(start_paused = true)]
async fn leaving_during_the_start_leaves_no_node() {
    let api = FakeApi::new();
    api.set_faults(|_| Fault::Delay(Duration::from_millis(300)));
    let running = Running::start(&api, fleet(200, ""));
    api.wait_for(&node("fleet-5"), ready).await;
    running.stop().await;
    pass(60).await;
    assert_eq!(api.list("/api/v1/nodes"), [] as [Value; 0]);
}

#[tokio::test(start_paused = true)]
async fn kept_nodes_are_taken_up_again() {
    let api = FakeApi::new();
    let running = Running::start(&api, Fleet { keep: true, ..fleet(1, "") });
    running.create("web", "fleet-0", json!({}), json!({}));
    api.wait_for(&pod("web"), ready).await;
    running.stop().await;
    let running = Running::start(&api, fleet(1, ""));
    api.wait_for(&pod("web"), |pod| ready(pod) && app(pod)["restartCount"] == 1).await;
    assert!(running.stop().await.contains("1 removed"));
}

#[tokio::test(start_paused = true)]
async fn a_resting_pod_has_no_task_and_wakes_for_whatever_concerns_it() {
    let api = FakeApi::new();
    let running = Running::start(&api, fleet(1, ""));
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    pass(10).await;
    let idle = tasks();
    let names = ["marked", "exits", "deleted", "upgraded", "missed", "untouched"];
    names.iter().for_each(|name| running.create(name, "fleet-0", json!({}), json!({})));
    pass(10).await;
    assert_eq!(tasks(), idle);
    let untouched = api.history(&pod("untouched")).len();

    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    api.patch(&(pod("marked") + "/status"), &unready).unwrap();
    api.wait_for(&pod("marked"), ready).await;
    running.annotate("exits", "exitCode", "3,0".into());
    api.wait_for(&pod("exits"), |pod| ready(pod) && app(pod)["lastState"]["terminated"]["exitCode"] == 3).await;
    api.delete(&pod("deleted"), Some(30)).unwrap();
    api.wait_for(&pod("deleted"), Value::is_null).await;
    let mut upgraded = api.get(&pod("upgraded")).unwrap();
    upgraded["spec"]["containers"][0]["image"] = "new".into();
    api.put(&pod("upgraded"), upgraded);
    api.wait_for(&pod("upgraded"), |pod| ready(pod) && app(pod)["image"] == "new").await;

    // A change that the shared watch misses comes with its next list.
    api.cut_watches();
    api.delete(&pod("missed"), Some(30)).unwrap();
    running.create("late", "fleet-0", json!({}), json!({}));
    api.compact();
    api.wait_for(&pod("missed"), Value::is_null).await;
    api.wait_for(&pod("late"), ready).await;

    pass(2 * 3600).await;
    assert_eq!(api.history(&pod("untouched")).len(), untouched);
}

#[tokio::test(start_paused = true)]
async fn a_pod_rests_while_its_probes_pass_and_fails_them_on_time() {
    let api = FakeApi::new();
    let running = Running::start(&api, fleet(1, ""));
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    pass(10).await;
    let (idle, began) = (tasks(), tokio::time::Instant::now());
    let probe = json!({"tcpSocket": {"port": 80}, "periodSeconds": 10, "failureThreshold": 3});
    let causes = json!({"readinessProbe": "fail@95s,pass@105s,fail@195s,pass@255s", "livenessProbe": "fail@395s"});
    running.create("web", "fleet-0", causes, json!({"readinessProbe": probe, "livenessProbe": probe}));
    pass(60).await;
    assert_eq!(tasks(), idle + 1, "only the machine's timer");
    api.wait_for(&pod("web"), |pod| !ready(pod)).await;
    // A pod that wakes knows its start to the second.
    let is_at = |second: u64| (second - 1..=second).contains(&began.elapsed().as_secs());
    assert!(is_at(220), "one failure is not enough, and the third in a row is");
    api.wait_for(&pod("web"), ready).await;
    assert!(is_at(260));
    api.wait_for(&pod("web"), |pod| app(pod)["restartCount"] == 1).await;
    assert!(is_at(420));
}

#[tokio::test(start_paused = true)]
async fn effects_follow_from_causes() {
    let api = FakeApi::new();
    let running = Running::start(&api, fleet(1, "pods:\n- match: {image: 'absent*'}\n  pullFailures: always"));
    let waits = |reason: &'static str| move |pod: &Value| app(pod)["state"]["waiting"]["reason"] == reason;
    let get = json!({"httpGet": {"port": 80}});
    running.create("absent", "fleet-0", json!({}), json!({}));
    running.create("crash", "fleet-0", json!({"exitCode": "2"}), json!({}));
    running.create("typo", "fleet-0", json!({"exitCod": "2"}), json!({}));
    running.create("oom", "fleet-0", json!({"memory": "2Gi"}), json!({"resources": {"limits": {"memory": "1Gi"}}}));
    running.create("big", "fleet-0", json!({}), json!({"resources": {"requests": {"cpu": "33"}}}));
    running.create("web", "fleet-0", json!({}), json!({"readinessProbe": get, "lifecycle": {"postStart": get}}));
    api.wait_for(&pod("absent"), waits("ImagePullBackOff")).await;
    api.wait_for(&pod("crash"), waits("CrashLoopBackOff")).await;
    api.wait_for(&pod("typo"), |pod| app(pod).to_string().contains("fleet.ferrolet/exitCod: there is no such cause"))
        .await;
    api.wait_for(&pod("oom"), |pod| app(pod)["lastState"]["terminated"]["reason"] == "OOMKilled").await;
    api.wait_for(&pod("big"), |pod| pod["status"]["reason"] == "OutOfcpu").await;
    api.wait_for(&pod("web"), ready).await;
    running.annotate("web", "readinessProbe", "fail".into());
    api.wait_for(&pod("web"), |pod| !ready(pod)).await;
    running.annotate("web", "readinessProbe", Value::Null);
    assert_eq!(app(&api.wait_for(&pod("web"), ready).await)["restartCount"], 0);
}

#[tokio::test(start_paused = true)]
async fn the_pod_furthest_above_its_request_is_evicted() {
    let api = FakeApi::new();
    let running = Running::start(&api, fleet(0, "pools: [{name: small, nodes: 1, capacity: {memory: 4Gi}}]"));
    let request = |amount| json!({"resources": {"requests": {"memory": amount}}});
    running.create("honest", "fleet-small-0", json!({"memory": "3Gi"}), request("3Gi"));
    running.create("greedy", "fleet-small-0", json!({}), request("100Mi"));
    pass(10).await;
    running.annotate("greedy", "memory", "950Mi".into());
    api.wait_for(&pod("greedy"), |pod| pod["status"]["reason"] == "Evicted").await;
    api.wait_for(&node("fleet-small-0"), |node| holds(node, "MemoryPressure")).await;
    api.wait_for(&node("fleet-small-0"), |node| !holds(node, "MemoryPressure")).await;
    assert!(ready(&api.get(&pod("honest")).unwrap()));
    assert_eq!(api.get(&pod("greedy")).unwrap()["status"]["reason"], "Evicted");
}

#[tokio::test(start_paused = true)]
async fn outages_silence_their_zones() {
    let api = FakeApi::new();
    let scenario = "pools: [{name: p, nodes: 3, zones: [a, b, c], gpus: 2}]
outages: [{at: 1m, lasts: 2m, zone: b}, {at: 1m, lasts: 2m, zone: c, kind: reboot}]";
    let running = Running::start(&api, fleet(0, scenario));
    let names = ["fleet-p-0", "fleet-p-1", "fleet-p-2"];
    names.iter().for_each(|name| running.create(&format!("{name}-pod"), name, json!({}), json!({})));
    pass(61).await;
    assert_eq!(api.get(&node(names[0])).unwrap()["status"]["allocatable"]["nvidia.com/gpu"], "2");
    let before = names.map(|name| running.writes_to(name));
    pass(110).await;
    assert_eq!([0, 1, 2].map(|place| running.writes_to(names[place]) > before[place]), [true, false, false]);
    pass(60).await;
    let pods = names.map(|name| api.get(&pod(&format!("{name}-pod"))).unwrap());
    assert!(pods.iter().all(ready));
    assert_eq!(pods.map(|pod| app(&pod)["restartCount"].clone()), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_reboot_within_a_partition_takes_place() {
    let api = FakeApi::new();
    let running = Running::start(&api, fleet(1, "outages: [{at: 1m, lasts: 5m}, {at: 2m, lasts: 10s, kind: reboot}]"));
    running.create("web", "fleet-0", json!({}), json!({}));
    pass(400).await;
    assert_eq!(app(&api.get(&pod("web")).unwrap())["restartCount"], 1);
}

#[tokio::test(start_paused = true)]
async fn a_changed_annotation_replaces_the_end_that_was_due() {
    let api = FakeApi::new();
    let running = Running::start(&api, fleet(1, "pods: [{runTime: 1m}]"));
    ["spared", "failed"].iter().for_each(|name| running.create(name, "fleet-0", json!({}), json!({})));
    pass(10).await;
    running.annotate("spared", "runTime", "forever".into());
    running.annotate("failed", "exitCode", "3".into());
    pass(80).await;
    assert_eq!(app(&api.get(&pod("spared")).unwrap())["restartCount"], 0);
    assert_eq!(app(&api.get(&pod("failed")).unwrap())["lastState"]["terminated"]["exitCode"], 3);
}

#[tokio::test(start_paused = true)]
async fn a_nodes_status_does_not_queue_behind_pods() {
    let api = FakeApi::new();
    let running = Running::start(&api, fleet(1, ""));
    let names: Vec<_> = (0..100).map(|number| format!("pod-{number}")).collect();
    names.iter().for_each(|name| running.create(name, "fleet-0", json!({}), json!({})));
    pass(90).await;
    api.set_faults(|call| Fault::Delay(Duration::from_secs(if call.path.contains("/pods/") { 9 } else { 0 })));
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    names.iter().for_each(|name| drop(api.patch(&(pod(name) + "/status"), &unready).unwrap()));
    pass(1).await;
    api.patch(&(node("fleet-0") + "/status"), &unready).unwrap();
    pass(3).await;
    assert!(ready(&api.get(&node("fleet-0")).unwrap()));
}

#[tokio::test(start_paused = true)]
async fn only_fake_nodes_are_adopted_and_none_is_made_or_removed() {
    let api = FakeApi::new();
    let running = Running::start(&api, Fleet { adopt: "team=a".parse().ok(), ..fleet(0, "") });
    running.create("early", "fake", json!({}), json!({}));
    pass(5).await;
    let (labels, mark) = (json!({"team": "a", "kubernetes.io/arch": "arm64"}), json!({"kwok.x-k8s.io/node": "fake"}));
    let status = json!({"capacity": {"cpu": "4", "pods": "9"}, "allocatable": {"cpu": "3500m"}});
    let fake = json!({"metadata": {"labels": labels, "annotations": mark}, "status": status});
    api.put(&node("fake"), fake.clone());
    api.put(&node("deleted"), fake);
    api.put(&node("real"), json!({"metadata": {"labels": labels}}));
    api.put(&node("other-team"), json!({"metadata": {"annotations": mark}}));
    let adopted = api.wait_for(&node("fake"), ready).await;
    assert_eq!([&adopted["status"]["capacity"]["cpu"], &adopted["status"]["allocatable"]["cpu"]], ["4", "3500m"]);
    assert_eq!(adopted["metadata"]["labels"]["kubernetes.io/arch"], "arm64");
    api.wait_for(&pod("early"), ready).await;
    api.delete(&node("deleted"), None).unwrap();
    pass(60).await;
    assert_eq!((running.writes_to("real"), running.writes_to("other-team")), (0, 0));
    running.stop().await;
    assert_eq!((api.list("/api/v1/nodes").len(), api.get(&node("deleted"))), (3, None));
}
