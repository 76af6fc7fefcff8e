//! One node's surroundings, which outlive the agents that are started and killed in them.

use std::{sync::Arc, time::Duration};

use ferrolet_api::fake::{FakeApi, Method};
use ferrolet_node::{
    Backend, Clock, Node, NodeControl, NodeSettings, SOURCE_ANNOTATION, StaticSource, Timestamp, api::Pod,
};
use ferrolet_sim::{Fault, Op, Script, SimRuntime, SimSettings};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};
use tokio_util::task::AbortOnDropHandle;

pub const NODE: &str = "/api/v1/nodes/node";
/// The longest that anything is waited for.
const PATIENCE: Duration = secs(3000);

/// How each run behaves, by its container's name and its attempt.
pub type Scripts = fn(&str, u32) -> Script;

pub struct Rig {
    pub api: FakeApi,
    pub sim: SimRuntime,
    /// Changes the settings of the agents that are started from now on.
    pub tune: fn(&mut NodeSettings),
    epoch: (Instant, Timestamp),
    manifests: watch::Sender<Vec<Arc<Pod>>>,
    agent: Mutex<Option<(NodeControl, AbortOnDropHandle<()>)>>,
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub async fn pass(seconds: u64) {
    tokio::time::sleep(secs(seconds)).await;
}

/// Containers that run until they are asked to stop.
pub fn steady(_: &str, _: u32) -> Script {
    Script::default()
}

pub fn path(name: &str) -> String {
    format!("/api/v1/namespaces/default/pods/{name}")
}

/// The spec of a pod with the one container `app`, with these fields added to the container and to the spec.
pub fn app(mut container: Value, mut spec: Value) -> Value {
    container["name"] = "app".into();
    spec["containers"] = json!([container]);
    spec
}

pub fn plain() -> Value {
    app(json!({}), json!({}))
}

pub fn cpus(count: u32) -> Value {
    json!({"resources": {"requests": {"cpu": count.to_string()}}})
}

pub fn exec(command: &str) -> Value {
    json!({"exec": {"command": [command]}})
}

/// A pod of this node. A container without an image gets one of its own name.
pub fn pod(name: &str, uid: &str, mut spec: Value) -> Value {
    spec["nodeName"] = "node".into();
    for list in ["initContainers", "containers"] {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            container["image"] = container.get("image").unwrap_or(&container["name"]).clone();
        }
    }
    json!({"metadata": {"name": name, "namespace": "default", "uid": uid}, "spec": spec, "status": {"phase": "Pending"}})
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn condition<'a>(pod: &'a Value, kind: &str) -> &'a Value {
    items(&pod["status"]["conditions"]).iter().find(|each| each["type"] == kind).unwrap_or(&Value::Null)
}

pub fn container_statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
    lists.into_iter().flat_map(|list| items(&pod["status"][list]))
}

/// A pod's status in one line, such as `Running ready setup#0:exit(0) app#2:running`.
pub fn summary(pod: &Value) -> String {
    if pod.is_null() {
        return "gone".into();
    }
    let ready = if condition(pod, "Ready")["status"] == "True" { "ready" } else { "" };
    let mut words = [text(&pod["status"]["phase"]), text(&pod["status"]["reason"]), ready].map(String::from).to_vec();
    words.extend(container_statuses(pod).map(|status| {
        let state = match &status["state"] {
            state if state["running"].is_object() => "running".into(),
            state if state["waiting"].is_object() => text(&state["waiting"]["reason"]).into(),
            state => format!("exit({})", state["terminated"]["exitCode"]),
        };
        format!("{}#{}:{state}", text(&status["name"]), status["restartCount"])
    }));
    words.retain(|word| !word.is_empty());
    words.join(" ")
}

pub const READY: &str = "Running ready app#0:running";

impl Rig {
    /// Surroundings without an agent.
    pub fn idle(settings: SimSettings, scripts: Scripts) -> Self {
        fastrand::seed(0);
        let epoch = (Instant::now(), Timestamp::constant(1_800_000_000, 0));
        Self {
            api: FakeApi::new(),
            sim: SimRuntime::new(epoch, settings, move |_, container, attempt| scripts(&container.name, attempt)),
            tune: |_| {},
            epoch,
            manifests: watch::Sender::default(),
            agent: Mutex::default(),
        }
    }

    pub fn new(scripts: Scripts) -> Self {
        Self::tuned(scripts, |_| {})
    }

    pub fn tuned(scripts: Scripts, tune: fn(&mut NodeSettings)) -> Self {
        let rig = Self { tune, ..Self::idle(SimSettings::default(), scripts) };
        rig.start();
        rig
    }

    /// Starts an agent. Its resync is a day away, so that only causes can move a pod.
    pub fn start(&self) {
        let mut manifests = self.manifests.subscribe();
        manifests.mark_changed();
        let pods = stream::unfold(manifests, async |mut manifests| {
            manifests.changed().await.ok()?;
            let pods = manifests.borrow_and_update().clone();
            Some((pods, manifests))
        });
        let mut settings = NodeSettings {
            clock: Clock::Anchored(self.epoch.1, self.epoch.0),
            resync_period: secs(24 * 3600),
            static_sources: vec![StaticSource { name: "file", open: Box::new(|_| pods.boxed()) }],
            ..NodeSettings::new("node")
        };
        settings.heartbeat.ips = vec![[192, 0, 2, 1].into()];
        settings.heartbeat.ping_interval = secs(600);
        settings.heartbeat.lease_duration = Some(secs(2400));
        (self.tune)(&mut settings);
        let node = Node::new(Backend::containers(self.sim.clone()), Some(self.api.client()), None, settings);
        *self.agent.lock() = Some((node.control(), AbortOnDropHandle::new(tokio::spawn(node.run()))));
    }

    pub async fn kill(&self) {
        self.agent.lock().take();
        tokio::time::sleep(Duration::from_millis(1)).await;
    }

    pub async fn restart(&self) {
        self.kill().await;
        self.start();
    }

    pub fn control(&self) -> NodeControl {
        self.agent.lock().as_ref().expect("an agent runs").0.clone()
    }

    pub fn elapsed(&self) -> Duration {
        self.epoch.0.elapsed()
    }

    /// Creates a pod whose UID is its name.
    pub fn create(&self, name: &str, spec: Value) {
        self.api.put(&path(name), pod(name, name, spec));
    }

    /// Creates a pod, and waits for it to run.
    pub async fn run(&self, name: &str, spec: Value) -> Value {
        self.create(name, spec);
        self.until(name, READY).await
    }

    pub fn get(&self, name: &str) -> Value {
        self.api.get(&path(name)).unwrap_or_default()
    }

    pub fn patch_spec(&self, name: &str, spec: Value) {
        self.api.patch(&path(name), &json!({"spec": spec})).expect("the pod exists");
    }

    pub fn patch_status(&self, name: &str, status: Value) {
        self.api.patch(&(path(name) + "/status"), &json!({"status": status})).expect("the pod exists");
    }

    pub fn delete(&self, name: &str, grace: i64) {
        self.api.delete(&path(name), Some(grace)).expect("the pod exists");
    }

    /// Replaces the static pods, each given by its name, UID and spec.
    pub fn set_manifests(&self, manifests: &[(&str, &str, Value)]) {
        let pods = manifests.iter().map(|(name, uid, spec)| {
            let mut pod = pod(name, uid, spec.clone());
            pod["metadata"]["annotations"] = json!({SOURCE_ANNOTATION: "file"});
            Arc::new(Pod { status: None, ..serde_json::from_value(pod).expect("a valid pod") })
        });
        self.manifests.send_replace(pods.collect());
    }

    /// Waits until the API server's copy of a pod has this [`summary`].
    pub async fn until(&self, name: &str, expected: &str) -> Value {
        self.until_pod(name, expected, |pod| summary(pod) == expected).await
    }

    pub async fn until_pod(&self, name: &str, what: &str, done: impl FnMut(&Value) -> bool) -> Value {
        let reached = tokio::time::timeout(PATIENCE, self.api.wait_for(&path(name), done)).await;
        reached.unwrap_or_else(|_| panic!("{name} never got to `{what}`: {:#?}\n{:?}", self.past(name), self.story()))
    }

    /// Waits until a line of the runtime's journal for this UID reads `line`, and says when that was.
    pub async fn until_effect(&self, uid: &str, line: &str) -> Duration {
        for _ in 0..PATIENCE.as_secs() {
            if let Some(at) = self.times(uid, line).first() {
                return *at;
            }
            pass(1).await;
        }
        panic!("{uid} never got to `{line}`: {:?}", self.story());
    }

    /// Waits until the runtime holds nothing, and checks that it was never misused.
    pub async fn until_empty(&self) {
        for _ in 0..300 {
            if self.sim.leftovers().is_empty() {
                break;
            }
            pass(1).await;
        }
        assert_eq!((self.sim.leftovers(), self.sim.misuse()), (vec![], vec![]), "{:?}", self.story());
    }

    /// Each summary that the pods of this name have had.
    pub fn past(&self, name: &str) -> Vec<String> {
        let mut past: Vec<_> = self.api.history(&path(name)).iter().map(|each| summary(&each.object)).collect();
        past.dedup();
        past
    }

    /// The runtime's whole journal, as lines such as `web: started app#0`.
    pub fn story(&self) -> Vec<String> {
        self.sim.journal().iter().map(|entry| format!("{}: {}", entry.pod.uid, entry.effect)).collect()
    }

    /// When each effect whose line begins so took place.
    pub fn times(&self, uid: &str, beginning: &str) -> Vec<Duration> {
        let own = self.sim.journal().into_iter().filter(|entry| *entry.pod.uid == *uid);
        own.filter(|entry| entry.effect.to_string().starts_with(beginning)).map(|entry| entry.at).collect()
    }

    /// Checks that the journal has these lines in this order.
    #[track_caller]
    pub fn assert_order(&self, lines: &[&str]) {
        let story = self.story();
        assert_eq!(story.iter().filter(|line| lines.contains(&line.as_str())).collect::<Vec<_>>(), lines, "{story:?}");
    }

    /// A pod's events, as lines such as `Normal Started: Started container app`, once those under way have arrived.
    pub async fn events(&self, name: &str) -> Vec<String> {
        pass(1).await;
        let line =
            |event: &Value| format!("{} {}: {}", text(&event["type"]), text(&event["reason"]), text(&event["message"]));
        let created = self.api.calls().into_iter().filter(|call| call.method == Method::POST);
        created.filter(|call| call.body["involvedObject"]["name"] == name).map(|call| line(&call.body)).collect()
    }

    pub async fn assert_event(&self, name: &str, line: &str) {
        let events = self.events(name).await;
        assert!(events.iter().any(|event| event == line), "no `{line}` among {events:#?}");
    }

    pub fn status_writes(&self, name: &str) -> usize {
        self.api.calls().iter().filter(|call| call.path == path(name) + "/status").count()
    }

    /// Gives the first `count` calls of one kind for one pod this fate.
    pub fn spoil(&self, uid: &'static str, op: Op, mut count: usize, fault: Fault) {
        self.sim.set_faults(move |call| {
            let hit = call.op == op && *call.pod == *uid && count > 0;
            count -= usize::from(hit);
            if hit { fault.clone() } else { Fault::Serve }
        });
    }
}
