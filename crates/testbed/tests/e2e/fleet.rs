//! `ferrolet fleet`. Each case has a fleet of its own, and some play the same manifest there and on the real node.

use std::thread;

use anyhow::Context;
use ferrolet_testbed::{ADMIN_KUBECONFIG, Service, Watch};

use crate::harness::*;

const NO_SUCH_COMMAND: &str = "has no fleet";

pub const CASES: &[Case] = &[
    case!(serves_workloads_and_tidies_up).stock_fails(NO_SUCH_COMMAND),
    case!(follows_a_scenario_and_adopts).stock_fails(NO_SUCH_COMMAND),
    case!(crash_loop_is_as_on_a_real_node).stock_fails(NO_SUCH_COMMAND),
    case!(failing_probes_are_as_on_a_real_node).stock_fails(NO_SUCH_COMMAND),
    case!(sidecar_is_as_on_a_real_node).stock_fails(NO_SUCH_COMMAND),
    case!(job_retries_are_as_on_a_real_node).stock_fails(NO_SUCH_COMMAND),
];

/// A fleet that is stopped, and so removes its nodes, when it is dropped.
struct Fleet<'a>(Service<'a>);

impl<'a> Fleet<'a> {
    fn start(t: &'a Test<'a>, flags: &[&str], first_node: &str) -> Result<Self> {
        let program = t.agent.program().to_str().context("the agent's path is not text")?;
        let fleet = Self(t.cluster.service(&t.namespace));
        fleet.0.launch([&[program, "fleet", "--kubeconfig", ADMIN_KUBECONFIG], flags].concat())?;
        fleet.0.wait_until("a node to be Ready", || Ok(ready(&t.api.get(&node(first_node))?)))?;
        Ok(fleet)
    }
}

impl Drop for Fleet<'_> {
    fn drop(&mut self) {
        self.0.stop().ok();
    }
}

fn node(name: &str) -> String {
    format!("/api/v1/nodes/{name}")
}

/// The same spec, for the scheduler to place on a node with these labels.
fn placed(labels: Value, spec: Value) -> Value {
    let tolerations = json!([{"key": "kwok.x-k8s.io/node", "operator": "Exists"}]);
    merge(spec, json!({"nodeName": "", "nodeSelector": labels, "tolerations": tolerations}))
}

fn annotate(t: &Test, pod: &str, cause: &str, value: &str) -> Result<Value> {
    t.patch(pod, json!({"metadata": {"annotations": {format!("fleet.ferrolet/{cause}"): value}}}))
}

/// Creates a Job, and gives it once it has this condition.
fn run_job(t: &Test, name: &str, template: Value, outcome: &str) -> Result<Value> {
    let jobs = format!("/apis/batch/v1/namespaces/{}/jobs", t.namespace);
    t.api.create(&jobs, &json!({"metadata": {"name": name}, "spec": {"template": template, "backoffLimit": 1}}))?;
    t.api.wait_for(&format!("{jobs}/{name}"), outcome, |job| condition(job, outcome)["status"] == "True")
}

fn serves_workloads_and_tidies_up(t: &Test) -> Result<()> {
    let taints = json!([{"key": "foreign", "effect": "NoSchedule"}]);
    t.api.create("/api/v1/nodes", &json!({"metadata": {"name": "fleet-2"}, "spec": {"taints": taints}}))?;
    let fleet = Fleet::start(t, &["--nodes=3"], "fleet-0")?;
    let here = json!({"fleet.ferrolet/name": "fleet"});

    let web =
        pod("web", placed(here.clone(), sleeping(json!({"readinessProbe": probe(json!({"httpGet": {"port": 80}}))}))));
    let metadata = json!({"labels": {"app": "web"}, "annotations": {"kwok.x-k8s.io/usage-memory": "64Mi"}});
    t.api.create(&t.path("pods"), &merge(web, json!({"metadata": metadata})))?;
    t.add("services", "web", json!({"spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}}))?;
    let slices = format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", t.namespace);
    let endpoint_is = |ready: bool| {
        until("the endpoint", || {
            Ok(t.api.list(&slices)?.iter().any(|it| it["endpoints"][0]["conditions"]["ready"] == ready))
        })
    };
    endpoint_is(true)?;
    annotate(t, "web", "readinessProbe", "fail")?;
    endpoint_is(false)?;

    t.wait_logs("web", "", "This container is simulated.\n")?;
    let on = node(text(&t.get("web")?["spec"]["nodeName"]));
    let summary = t.api.get(&format!("{on}/proxy/stats/summary"))?;
    assert_eq!(summary["pods"][0]["memory"]["workingSetBytes"], 64 << 20);
    assert_contains(
        &t.api.text(&format!("{on}/proxy/metrics/resource"))?,
        "container_cpu_usage_seconds_total{container=\"main\"",
    );
    let port = t.api.get(&on)?["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64().context("no port")?;
    assert_eq!(t.cluster.anonymous_https(port.try_into()?)?.get("/pods")?.status, 401);

    run_job(t, "job", json!({"spec": placed(here, once(sleeping(json!({}))))}), "Complete")?;
    t.delete("web")?;
    t.wait_gone("web")?;

    fleet.0.stop()?;
    for part in ["2 removed; 1 left alone", "2 arrived", "from bound to Ready", "POST nodes"] {
        assert_contains(&fleet.0.log(), part);
    }
    assert_eq!([t.api.find(&node("fleet-0"))?, t.api.find(&node("fleet-1"))?], [None, None]);
    assert!(condition(&t.api.get(&node("fleet-2"))?, "Ready").is_null());
    t.api.delete(&node("fleet-2"))
}

fn follows_a_scenario_and_adopts(t: &Test) -> Result<()> {
    let (file, pools) = (t.shared("scenario.yaml"), "pools:\n- {name: gpu, nodes: 1, gpus: 2, zones: [north]}\n");
    t.cluster.write(&file, format!("{pools}pods:\n- runTime: soon\n"))?;
    let refused = t.cluster.output(t.cluster.command(t.agent.program()).args(["fleet", "--scenario", &file]), "")?;
    assert!(!refused.status.success());
    assert_contains(&refused.stderr, "scenario.yaml: line 4: pods[0].runTime: ");

    t.cluster.write(&file, format!("{pools}pods:\n- {{match: {{name: train}}, exitCode: 7}}\n"))?;
    let fleet = Fleet::start(t, &["--name=mixed", "--scenario", &file, "--adopt=team=adopted"], "mixed-gpu-0")?;
    let gpus = sleeping(json!({"resources": {"limits": {"nvidia.com/gpu": 2}}}));
    t.create("train", placed(json!({"topology.kubernetes.io/zone": "north"}), once(gpus)))?;
    assert_eq!(main_of(&t.wait_phase("train", "Failed")?)["state"]["terminated"]["exitCode"], 7);

    let (labels, size) = (json!({"team": "adopted"}), json!({"cpu": "2", "memory": "1Gi", "pods": "5"}));
    let metadata = json!({"name": "adopted", "labels": labels, "annotations": {"kwok.x-k8s.io/node": "fake"}});
    let spec = json!({"taints": [{"key": "kwok.x-k8s.io/node", "value": "fake", "effect": "NoSchedule"}]});
    t.api.create("/api/v1/nodes", &json!({"metadata": metadata, "spec": spec, "status": {"capacity": size}}))?;
    t.start("guest", placed(labels, json!({})))?;
    t.wait_logs("guest", "", "This container is simulated.\n")?;
    t.delete("guest")?;
    t.wait_gone("guest")?;
    drop(fleet);
    assert_eq!(t.api.get(&node("adopted"))?["status"]["allocatable"]["cpu"], "2");
    t.api.delete(&node("adopted"))
}

/// One playing of a manifest. Each cause is given in both forms: a file that a real container looks for, and an
/// annotation. So nothing happens until the play has seen the state before it.
struct Play<'a> {
    t: &'a Test<'a>,
    pod: &'a str,
    node: &'a str,
    watch: Watch,
    states: Vec<String>,
}

impl Play<'_> {
    fn template(&self, causes: &[(&str, &str)], spec: Value) -> Value {
        let annotations: Value =
            causes.iter().map(|(cause, value)| (format!("fleet.ferrolet/{cause}"), *value)).collect();
        let spec = merge(self.t.sharing(spec), json!({"nodeName": self.node}));
        json!({"metadata": {"annotations": annotations}, "spec": spec})
    }

    fn create(&self, causes: &[(&str, &str)], spec: Value) -> Result<Value> {
        self.t.add("pods", self.pod, self.template(causes, spec))
    }

    fn cause(&self, file: &str, cause: &str, value: &str) -> Result<()> {
        self.t.give(&format!("{}-{file}", self.pod))?;
        annotate(self.t, self.pod, cause, value).map(drop)
    }

    /// Notes the whole state of the pod's first version, after `version`, for which `test` holds.
    fn reach(&mut self, version: &mut u64, test: impl Fn(&Value) -> bool) -> Result<()> {
        let version_of = |pod: &Value| text(&pod["metadata"]["resourceVersion"]).parse().unwrap_or(0);
        let pod = self.watch.first(self.pod, |pod| version_of(pod) > *version && test(pod))?.object;
        *version = version_of(&pod);
        self.states.push(whole_state(&pod));
        Ok(())
    }

    /// Notes every state that each container has been in, but for those that may pass too quickly to be published.
    fn note_history(&mut self) -> Result<()> {
        let history = self.watch.history(self.pod)?;
        for name in ["side", "setup", "main"] {
            let lasts = |status: &&Value| {
                status["state"]["running"].is_object() || status["state"]["waiting"]["reason"] == "CrashLoopBackOff"
            };
            let statuses = history.iter().map(|change| status_of(&change.object, name));
            let mut states: Vec<_> = statuses.filter(lasts).map(container_state).collect();
            states.dedup();
            self.states.extend(states);
        }
        Ok(())
    }
}

fn container_state(status: &Value) -> String {
    let state = |state: &Value| match (&state["waiting"], &state["terminated"]) {
        (Value::Object(waiting), _) => text(&waiting["reason"]).to_owned(),
        (_, Value::Object(end)) => format!("{}({})", text(&end["reason"]), end["exitCode"]),
        _ => if state["running"].is_object() { "Running" } else { "nothing" }.to_owned(),
    };
    let [name, count, started, ready] = ["name", "restartCount", "started", "ready"].map(|field| &status[field]);
    format!(
        "{name}#{count} {} after {}, started={started} ready={ready}",
        state(&status["state"]),
        state(&status["lastState"])
    )
}

fn whole_state(pod: &Value) -> String {
    let status = &pod["status"];
    let conditions = items(&status["conditions"])
        .iter()
        .map(|it| ["type", "status", "reason"].map(|field| text(&it[field])).join("/"));
    let containers = items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
    [text(&status["phase"]).to_owned()]
        .into_iter()
        .chain(conditions)
        .chain(containers.map(container_state))
        .collect::<Vec<_>>()
        .join("; ")
}

/// Plays on the real node and on a simulated one, and requires the same states of both.
fn compare(t: &Test, name: &str, states: usize, play: impl Fn(&mut Play) -> Result<()> + Sync) -> Result<()> {
    let simulated = format!("{name}-0");
    let _fleet = Fleet::start(t, &["--nodes=1", "--name", name], &simulated)?;
    let on = |pod, node| {
        let mut playing = Play { t, pod, node, watch: t.watch()?, states: Vec::new() };
        play(&mut playing).with_context(|| format!("on the {pod} node, after {:#?}", playing.states))?;
        anyhow::Ok(playing.states)
    };
    let (real, simulated) = thread::scope(|scope| {
        let real = scope.spawn(|| on("real", NODE));
        let simulated = on("simulated", &simulated);
        (real.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), simulated)
    });
    let (real, simulated) = (real?, simulated?);
    ensure!(real == simulated && real.len() == states, "real: {real:#?}\nsimulated: {simulated:#?}");
    t.api.delete(&t.path("pods?gracePeriodSeconds=1"))?;
    until("the pods to go", || Ok(t.api.list(&t.path("pods"))?.is_empty()))
}

/// Shell that waits for this pod's file.
fn await_own(file: &str) -> String {
    await_file(&format!("$HOSTNAME-{file}"))
}

fn crash_loop_is_as_on_a_real_node(t: &Test) -> Result<()> {
    compare(t, "crash", 8, |play| {
        play.create(&[], running(&format!("{}; rm /out/$HOSTNAME-crash; exit 3", await_own("crash")), json!({})))?;
        let version = &mut 0;
        for (run, codes) in [(0, "3,0"), (1, "3,3,0")] {
            play.reach(version, |pod| is_running(pod) && restarts(pod) == run)?;
            play.cause("crash", "exitCode", codes)?;
        }
        play.reach(version, |pod| main_of(pod)["state"]["waiting"]["reason"] == "CrashLoopBackOff")?;
        play.reach(version, is_running)?;
        play.note_history()
    })
}

fn failing_probes_are_as_on_a_real_node(t: &Test) -> Result<()> {
    compare(t, "probe", 7, |play| {
        let readiness = probe(shell("test -e /out/$HOSTNAME-ready && test ! -e /out/$HOSTNAME-unready"));
        let probes =
            json!({"readinessProbe": readiness, "livenessProbe": probe(shell("test ! -e /out/$HOSTNAME-dead"))});
        play.create(&[("readinessProbe", "fail")], once(sleeping(probes)))?;
        let version = &mut 0;
        play.reach(version, is_running)?;
        play.cause("ready", "readinessProbe", "pass")?;
        play.reach(version, ready)?;
        play.cause("unready", "readinessProbe", "fail")?;
        play.reach(version, |pod| !ready(pod))?;
        play.cause("dead", "livenessProbe", "fail")?;
        play.reach(version, phase("Succeeded"))?;
        play.note_history()
    })
}

fn sidecar_is_as_on_a_real_node(t: &Test) -> Result<()> {
    compare(t, "sidecar", 6, |play| {
        let side = container("side", SLEEP, json!({"restartPolicy": "Always"}));
        let init = json!({"initContainers": [side, container("setup", &await_own("setup"), json!({}))]});
        play.create(&[("setup.runTime", "forever")], once(merge(running(&await_own("main"), json!({})), init)))?;
        let version = &mut 0;
        play.reach(version, |pod| status_of(pod, "setup")["state"]["running"].is_object())?;
        play.cause("setup", "setup.runTime", "0s")?;
        play.reach(version, ready)?;
        play.cause("main", "runTime", "0s")?;
        play.reach(version, phase("Succeeded"))?;
        play.note_history()
    })
}

fn job_retries_are_as_on_a_real_node(t: &Test) -> Result<()> {
    compare(t, "retry", 3, |play| {
        let job =
            run_job(t, play.pod, play.template(&[("exitCode", "3")], once(running("exit 3", json!({})))), "Failed")?;
        play.states
            .extend(t.api.list(&t.path(&format!("pods?labelSelector=job-name={}", play.pod)))?.iter().map(whole_state));
        play.states.push(format!("{} failed: {}", job["status"]["failed"], condition(&job, "Failed")["reason"]));
        Ok(())
    })
}
