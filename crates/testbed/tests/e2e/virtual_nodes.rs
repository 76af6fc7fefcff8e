//! `ferrolet virtual`. Each case has a node of its own, with a node's own restricted credentials.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;

use anyhow::Context;
use ferrolet_interlink_stand_in::{Hop, Quirks, StandIn};
use ferrolet_testbed::{CA_FILE, Service};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::harness::*;

const NO_SUCH_COMMAND: &str = "has no virtual nodes";

pub const CASES: &[Case] = &[
    case!(deployment_runs_as_processes).stock_fails(NO_SUCH_COMMAND),
    case!(processes_are_guarded).stock_fails(NO_SUCH_COMMAND),
    case!(node_registers_and_serves).stock_fails(NO_SUCH_COMMAND),
    case!(jobs_end_through_an_api_server).stock_fails(NO_SUCH_COMMAND),
    case!(jobs_end_on_a_plugin).stock_fails(NO_SUCH_COMMAND),
    case!(job_survives_outage_and_restart).stock_fails(NO_SUCH_COMMAND),
];

/// A virtual node that is named after its case.
struct Virtual<'a> {
    t: &'a Test<'a>,
    agent: Service<'a>,
    path: String,
}

impl<'a> Virtual<'a> {
    fn start(t: &'a Test<'a>, own_flags: &[&str]) -> Result<Self> {
        let name = t.namespace.as_str();
        let usual = [
            format!("--nodename={name}"),
            format!("--kubeconfig={}", t.cluster.node_kubeconfig(name)?),
            format!("--client-ca-file={CA_FILE}"),
            "--port=0".to_owned(),
        ];
        let program = t.agent.program().to_str().context("the agent's path is not text")?;
        let node = Self { t, agent: t.cluster.service(name), path: format!("/api/v1/nodes/{name}") };
        node.agent.launch([&[program, "virtual"], own_flags, &usual.each_ref().map(String::as_str)].concat())?;
        node.agent.wait_until("the virtual node to be Ready", || Ok(ready(&t.api.get(&node.path)?)))?;
        Ok(node)
    }

    fn with_processes(t: &'a Test<'a>, flags: &[&str]) -> Result<Self> {
        // The cluster's own programs are under /var/tmp, which pods do not see.
        let bin = format!("/opt/{}", t.namespace);
        let install = r#"mkdir -p "$0" && cp "$(command -v busybox)" "$0" && "$0/busybox" --install -s "$0""#;
        t.cluster.run(t.cluster.command("sh").args(["-c", install, &bin]))?;
        Self::start(t, &[&["--provider=process", &format!("--search-path={bin}")], flags].concat())
    }

    fn with_interlink(t: &'a Test<'a>, hop: Hop, flags: &[&str]) -> Result<(Self, StandIn)> {
        let (mut server, socket) = (StandIn::new(hop, Quirks::default()), format!("/run/{}.sock", t.namespace));
        server.listen_unix(&t.cluster.path(&socket))?;
        let mode = if hop == Hop::Api { "--interlink-mode=api" } else { "--interlink-mode=plugin" };
        let own = ["--provider=interlink", &format!("--interlink-url=unix://{socket}"), mode, "--poll-interval=500ms"];
        Ok((Self::start(t, &[&own, flags].concat())?, server))
    }

    /// The same spec, for the scheduler to place here.
    fn placed(&self, spec: Value) -> Value {
        let tolerations = ["virtual-kubelet.io/provider", "virtual-node.interlink/no-schedule"]
            .map(|key| json!({"key": key, "operator": "Exists"}));
        let selector = json!({"type": "virtual-kubelet", "kubernetes.io/hostname": self.t.namespace});
        merge(spec, json!({"nodeName": null, "nodeSelector": selector, "tolerations": tolerations}))
    }

    /// Creates a Deployment, DaemonSet or Job, and gives its first pod.
    fn apply(&self, kind: &str, name: &str, spec: Value) -> Result<Value> {
        let labels = json!({"app": name});
        let template = json!({"metadata": {"labels": labels}, "spec": self.placed(spec)});
        let (version, spec) = match kind {
            "Job" => ("batch/v1", json!({"template": template, "backoffLimit": 0})),
            _ => ("apps/v1", json!({"template": template, "selector": {"matchLabels": labels}})),
        };
        let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        let output = self.t.try_kubectl(&["apply", "--filename=-"], &object.to_string())?;
        ensure!(output.status.success(), "{}", output.stderr);
        let pods = self.t.path(&format!("pods?labelSelector=app={name}"));
        eventually("its pod", || self.t.api.list(&pods)?.pop().context("there is none"))
    }

    /// Kills the agent, does something meanwhile, and waits until the next one serves.
    fn crash(&self, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        self.agent.kill()?;
        meanwhile()?;
        self.agent.start()?;
        self.agent.wait_until("the new agent", || Ok(self.t.api.text(&format!("{}/proxy/healthz", self.path))? == "ok"))
    }

    fn wait_job(&self, name: &str, outcome: &str) -> Result<Value> {
        let path = format!("/apis/batch/v1/namespaces/{}/jobs/{name}", self.t.namespace);
        self.t.api.wait_for(&path, outcome, |job| condition(job, outcome)["status"] == "True")
    }

    /// Deletes the workloads, and waits until the node has let their pods go.
    fn empty(&self) -> Result<()> {
        self.t.kubectl(&["delete", "deployments,daemonsets,jobs,pods", "--all", "--wait=false"])?;
        until("the pods to go", || Ok(self.t.api.list(&self.t.path("pods"))?.is_empty()))
    }
}

impl Drop for Virtual<'_> {
    /// After a failure there may be pods, which nothing would remove once the agent has gone.
    fn drop(&mut self) {
        if !self.t.api.list(&self.t.path("pods")).unwrap_or_default().is_empty() {
            eprintln!("The log of {}:\n{}", self.t.namespace, self.agent.log());
            self.t.kubectl(&["delete", "deployments,daemonsets,jobs,pods", "--all", "--force", "--wait=false"]).ok();
        }
        self.agent.stop().ok();
        self.t.api.delete(&self.path).ok();
    }
}

fn name_of(pod: &Value) -> &str {
    text(&pod["metadata"]["name"])
}

fn deployment_runs_as_processes(t: &Test) -> Result<()> {
    let node = Virtual::with_processes(t, &[])?;
    t.add("configmaps", "site", json!({"data": {"greeting": "hello"}}))?;
    let mounts = json!([{"name": "site", "mountPath": "/site"}, {"name": "pages", "mountPath": "/pages"}]);
    let prepare = container("prepare", "cp /site/greeting /pages/index.html", json!({"volumeMounts": mounts}));
    let script = "httpd -p 18090 -h /pages; echo serving on $POD_IP; trap 'exit 0' TERM
        until [ -e /tmp/crash ]; do sleep 0.2; done; exit 3";
    let server = json!({
        "volumeMounts": mounts,
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "readinessProbe": probe(json!({"httpGet": {"port": 18090}})),
        "livenessProbe": probe(shell("test ! -e /tmp/sick")),
    });
    let volumes = json!([{"name": "site", "configMap": {"name": "site"}}, {"name": "pages", "emptyDir": {}}]);
    let spec = merge(running(script, server), json!({"initContainers": [prepare], "volumes": volumes}));
    let pod = node.apply("Deployment", "web", spec)?;
    let name = name_of(&pod);
    t.kubectl(&["rollout", "status", "deployment/web", "--timeout=140s"])?;
    let first_line = format!("serving on {NODE_IP}\n");
    t.wait_logs(name, "container=main", &first_line)?;
    assert_eq!(t.kubectl(&["logs", "deployment/web", "--container=main"])?, first_line);

    let mut kubectl = t.cluster.command("kubectl");
    kubectl.args(["--namespace", &t.namespace, "port-forward", "deployment/web", "18091:18090"]);
    let forwarder = t.cluster.spawn(kubectl.stdout(Stdio::null()).stderr(Stdio::null()))?;
    assert_eq!(eventually("the page", || t.cluster.http("127.0.0.1", 18091)?.get("/")?.success())?, "hello");
    drop(forwarder);
    use_a_terminal(t, name)?;
    t.api.patch(&t.path("configmaps/site"), &json!({"data": {"greeting": "changed"}}))?;
    until("the new content", || Ok(t.exec(name, "cat /site/greeting")? == "changed"))?;

    // The container may end before the command that crashes it is heard from.
    t.exec(name, "touch /tmp/crash").ok();
    let restarted = t.wait(name, "restarted", |pod| restarts(pod) == 1 && ready(pod))?;
    assert_eq!(main_of(&restarted)["lastState"]["terminated"]["exitCode"], 3);
    assert_eq!(t.kubectl(&["logs", name, "--container=main", "--previous"])?, first_line);

    // A run's /tmp is its own, so the mark shows that this very process was adopted.
    t.exec(name, "echo kept >/tmp/mark")?;
    let watch = t.watch()?;
    node.crash(|| Ok(()))?;
    assert_eq!(eventually("exec", || t.exec(name, "cat /tmp/mark"))?, "kept");
    assert_eq!(instances(&t.get(name)?), instances(&restarted));
    assert!(watch.history(name)?.iter().all(|change| ready(&change.object)), "the restart made the pod unready");
    t.exec(name, "touch /tmp/sick")?;
    t.wait(name, "restarted by its liveness probe", |pod| restarts(pod) == 2 && ready(pod))?;

    node.empty()?;
    assert!(t.cluster.http(NODE_IP, 18090)?.get("/").is_err(), "the server outlived its pod");
    Ok(())
}

/// `kubectl exec -it` on a terminal, whose window is then resized.
fn use_a_terminal(t: &Test, pod: &str) -> Result<()> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut terminal = File::from(openpt(flags)?);
    unlockpt(&terminal)?;
    let device = ioctl_tiocgptpeer(&terminal, flags)?;
    let resize = |ws_row, ws_col| tcsetwinsize(&device, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
    resize(31, 97)?;
    fcntl_setfl(&terminal, OFlags::NONBLOCK)?;
    let mut kubectl = t.cluster.command("kubectl");
    kubectl.args(["--namespace", &t.namespace, "exec", "-it", pod, "--container=main", "--", "sh"]);
    kubectl.stdin(device.try_clone()?).stdout(device.try_clone()?).stderr(device.try_clone()?);
    let mut session = t.cluster.spawn(&mut kubectl)?;

    let mut screen = Vec::new();
    let mut type_until = |line: &str, answer: &str| {
        eventually(&format!("{answer:?} on the terminal"), || {
            terminal.write_all(line.as_bytes())?;
            // It ends with an error once there is nothing more to read.
            terminal.read_to_end(&mut screen).ok();
            let screen = String::from_utf8_lossy(&screen);
            ensure!(screen.contains(answer), "it shows {screen:?}");
            Ok(())
        })
    };
    type_until("stty size\n", "31 97")?;
    resize(40, 120)?;
    kill_process(Pid::from_raw(session.pid().try_into()?).context("no process")?, Signal::WINCH)?;
    type_until("stty size\n", "40 120")?;
    terminal.write_all(b"exit 5\n")?;
    let ended = eventually("kubectl to end", || {
        terminal.read_to_end(&mut screen).ok();
        session.status()?.context("it still runs")
    })?;
    assert_eq!(ended.code(), Some(5));
    Ok(())
}

fn processes_are_guarded(t: &Test) -> Result<()> {
    let node = Virtual::with_processes(t, &[&format!("--namespaces={}", t.namespace)])?;
    let daemon = node.apply("DaemonSet", "daemon", sleeping(json!({})))?;
    let put_off = t.wait(name_of(&daemon), "put off", |pod| text(&pod["status"]["message"]).contains("DaemonSets"))?;
    assert_eq!(put_off["status"]["phase"], "Pending");

    let stranger = format!("/api/v1/namespaces/default/pods/{}", t.namespace);
    t.api.create("/api/v1/namespaces/default/pods", &pod(&t.namespace, json!({"nodeName": t.namespace})))?;
    t.api.wait_for(&stranger, "refused", |pod| pod["status"]["reason"] == "NamespaceNotAllowed")?;
    t.api.delete(&stranger)?;

    let host_path = merge(
        sleeping(json!({"volumeMounts": [{"name": "host", "mountPath": "/host"}]})),
        json!({"nodeName": t.namespace, "volumes": [{"name": "host", "hostPath": {"path": "/etc"}}]}),
    );
    t.create("host-path", host_path)?;
    assert_contains(text(&t.wait_phase("host-path", "Failed")?["status"]["message"]), "hostPath");

    let plain = t.start("plain", json!({"nodeName": t.namespace}))?;
    assert_ne!(t.exec("plain", "id -u")?, "0");
    assert_eq!(t.exec("plain", &format!("cat /etc/kubernetes/{}.conf 2>/dev/null | wc -c", t.namespace))?, "0");
    t.exec("plain", "test -s /var/run/secrets/kubernetes.io/serviceaccount/token")?;
    let tokens_in =
        |base| t.cluster.run(t.cluster.command("find").args([base, "-path", &format!("*{}*/token", uid(&plain))]));
    assert_eq!(tokens_in("/var/lib/ferrolet")?, "", "the token is on the disk");
    assert_ne!(tokens_in("/run/ferrolet")?, "");
    node.empty()
}

fn node_registers_and_serves(t: &Test) -> Result<()> {
    let labels = "--node-labels=team=a,topology.kubernetes.io/zone=z,node-role.kubernetes.io/batch=";
    let node = Virtual::with_processes(t, &[labels, "--capacity=pods=7", "--disable-lease", "--ping-interval=1s"])?;
    let has_zone = |node: &Value| node["metadata"]["labels"]["topology.kubernetes.io/zone"] == "z";
    let first = t.api.wait_for(&node.path, "labelled", has_zone)?;
    assert_eq!(first["metadata"]["labels"]["team"], "a");
    assert_eq!(first["status"]["capacity"]["pods"], "7");
    assert_eq!(entry(&first["spec"]["taints"], "key", "virtual-kubelet.io/provider")["value"], "process");
    // The node's own credentials may not give it a role.
    assert_contains(&node.agent.log(), &format!("kubectl label node {} node-role.kubernetes.io/batch=", t.namespace));
    let beat = |node: &Value| condition(node, "Ready")["lastHeartbeatTime"].clone();
    t.api.wait_for(&node.path, "another heartbeat", |node| beat(node) != beat(&first))?;
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", t.namespace);
    assert_eq!(t.api.find(&lease)?, None);

    let port = first["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64().context("no port")?.try_into()?;
    assert_eq!(t.cluster.anonymous_https(port)?.get("/pods")?.status, 401);
    for route in ["/pods", "/stats/summary", "/stats/summary/", "/metrics/resource", "/metrics/resource/"] {
        assert_eq!(t.cluster.https(port)?.get(route)?.status, 200, "{route}");
    }

    t.api.delete(&node.path)?;
    t.api.wait_for(&node.path, "made anew", |node| uid(node) != uid(&first) && ready(node) && has_zone(node))?;
    node.agent.stop()?;
    assert!(node.agent.wait()?.is_some_and(|status| status.success()), "SIGTERM is not a clean exit");
    Ok(())
}

fn jobs_end_through_an_api_server(t: &Test) -> Result<()> {
    jobs_end(t, Hop::Api)
}

fn jobs_end_on_a_plugin(t: &Test) -> Result<()> {
    jobs_end(t, Hop::Plugin)
}

fn jobs_end(t: &Test, hop: Hop) -> Result<()> {
    let (node, server) = Virtual::with_interlink(t, hop, &[])?;
    t.add("configmaps", "input", json!({"data": {"word": "hello"}}))?;
    let reader = json!({
        "env": [{"name": "WORD", "valueFrom": {"configMapKeyRef": {"name": "input", "key": "word"}}}],
        "volumeMounts": [{"name": "input", "mountPath": "/input"}],
    });
    let volumes = json!({"volumes": [{"name": "input", "configMap": {"name": "input"}}]});
    let good = node.apply("Job", "good", once(merge(running("echo $WORD; cat $ROOT/input/word", reader), volumes)))?;
    let bad = node.apply("Job", "bad", once(running("exit 3", json!({}))))?;
    let long = node.apply("Job", "long", once(running("exec sleep 600", json!({}))))?;

    node.wait_job("good", "Complete")?;
    assert_eq!(t.kubectl(&["logs", "job/good"])?, "hello\nhello");
    node.wait_job("bad", "Failed")?;
    assert_eq!(main_of(&t.get(name_of(&bad))?)["state"]["terminated"]["exitCode"], 3);

    t.wait_ready(name_of(&long))?;
    assert_contains(&t.try_kubectl(&["exec", name_of(&long), "--", "true"], "")?.stderr, "not implemented");
    assert_contains(&format!("{:?}", t.api.text(&format!("{}/proxy/stats/summary", node.path))), "501");
    t.kubectl(&["delete", "job", "long"])?;
    t.wait_gone(name_of(&long))?;
    assert!(!server.jobs().iter().any(|job| job == uid(&long)), "the job was not cancelled");

    node.empty()?;
    assert_eq!([&good, &bad, &long].map(|pod| server.submissions(uid(pod)).len()), [1; 3]);
    assert_eq!((server.jobs(), server.complaints()), (vec![], vec![]));
    Ok(())
}

fn job_survives_outage_and_restart(t: &Test) -> Result<()> {
    let (node, server) = Virtual::with_interlink(t, Hop::Api, &["--ping-interval=1s"])?;
    let watch = t.watch()?;
    let until_given = |file| format!("until [ -e {} ]; do sleep 0.2; done", t.cluster.path(&t.shared(file)).display());
    let old = node.apply("Job", "old", once(running(&until_given("old"), json!({}))))?;
    let before = t.wait_ready(name_of(&old))?;

    server.set(|quirks| quirks.outage = true);
    let connected = |status| move |node: &Value| condition(node, "InterlinkConnectivity")["status"] == status;
    t.api.wait_for(&node.path, "cut off", connected("False"))?;
    node.crash(|| Ok(()))?;
    let calls = server.calls().len();
    until("the new agent to ask", || {
        Ok(server.calls()[calls..].iter().filter(|call| *call == "GET /status").count() > 3)
    })?;
    server.set(|quirks| (quirks.outage, quirks.lose_create_reply) = (false, true));
    t.api.wait_for(&node.path, "back", |node| connected("True")(node) && ready(node))?;

    let unanswered = node.apply("Job", "unanswered", once(running(&until_given("unanswered"), json!({}))))?;
    t.wait_ready(name_of(&unanswered))?;
    assert_eq!(main_of(&t.get(name_of(&old))?)["state"], main_of(&before)["state"]);
    node.crash(|| t.give("old").and(t.give("unanswered")))?;
    for (name, pod) in [("old", &old), ("unanswered", &unanswered)] {
        node.wait_job(name, "Complete")?;
        assert_eq!(server.submissions(uid(pod)).len(), 1, "{name}");
        assert!(!watch.history(name_of(pod))?.iter().any(|change| phase("Failed")(&change.object)), "{name} failed");
    }
    node.empty()?;
    assert_eq!((server.jobs(), server.complaints()), (vec![], vec![]));
    Ok(())
}
