//! Probes of all four kinds, and readiness gates.

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(http_probes_gate_and_restart),
    case!(http_probe_sends_its_headers),
    case!(exec_probe_follows_its_command),
    case!(exec_probe_times_out),
    case!(tcp_probe_follows_the_port),
    case!(grpc_probe_follows_the_server),
    case!(startup_probe_holds_the_others_back),
    case!(failed_startup_probe_restarts),
    case!(readiness_gate_holds_the_pod),
    case!(draining_pod_is_still_probed),
    case!(open_port_is_noticed_between_probes).stock_fails("waits for the next period"),
];

fn wait_unready(t: &Test) -> Result<Value> {
    t.wait("pod", "unready", |pod| !ready(pod))
}

fn http_probes_gate_and_restart(t: &Test) -> Result<()> {
    let get = |path| probe(json!({"httpGet": {"path": path, "port": "web"}}));
    let fields = json!({
        "ports": [{"name": "web", "containerPort": 80}],
        "startupProbe": merge(get("/live"), json!({"failureThreshold": 300})),
        "readinessProbe": get("/ready"),
        "livenessProbe": get("/live"),
    });
    t.start("pod", running(&format!("cd /tmp; touch live ready; httpd; {SLEEP}"), fields))?;
    t.exec("pod", "rm /tmp/ready")?;
    let pod = wait_unready(t)?;
    assert_eq!(restarts(&pod), 0);
    assert_eq!(condition(&pod, "Ready")["message"], "containers with unready status: [main]");

    t.exec("pod", "rm /tmp/live")?;
    t.wait("pod", "restarted", |pod| ready(pod) && restarts(pod) == 1)?;
    t.wait_event("pod", "Unhealthy", "Readiness probe failed: HTTP probe failed with statuscode: 404")?;
    t.wait_event("pod", "Killing", "Container main failed liveness probe, will be restarted").map(drop)
}

fn http_probe_sends_its_headers(t: &Test) -> Result<()> {
    let script = format!(
        r#"mkdir /tmp/cgi-bin; cd /tmp/cgi-bin
        printf '#!/bin/sh\necho "$QUERY_STRING $HTTP_USER_AGENT $HTTP_COOKIE" >>/out/log; echo\n' >ready; chmod +x ready
        httpd -h /tmp; {SLEEP}"#
    );
    let get = json!({"port": 80, "path": "/cgi-bin/ready?a=b", "httpHeaders": [{"name": "Cookie", "value": "c=d"}]});
    t.start("pod", t.sharing(running(&script, json!({"readinessProbe": probe(json!({"httpGet": get}))}))))?;
    assert_eq!(t.lines("log")[0], "a=b kube-probe/1.34 c=d");
    Ok(())
}

fn exec_probe_follows_its_command(t: &Test) -> Result<()> {
    t.give("ready")?;
    t.start(
        "pod",
        t.sharing(sleeping(
            json!({"readinessProbe": probe(shell("[ -e /out/ready ] || { echo not-today; exit 1; }"))}),
        )),
    )?;
    t.take("ready")?;
    wait_unready(t)?;
    t.wait_event("pod", "Unhealthy", "Readiness probe failed: not-today")?;
    t.give("ready")?;
    assert_eq!(restarts(&t.wait_ready("pod")?), 0);
    Ok(())
}

fn exec_probe_times_out(t: &Test) -> Result<()> {
    let hangs = json!({"exec": {"command": ["sleep", "86400"]}, "timeoutSeconds": 1, "periodSeconds": 1, "failureThreshold": 1});
    t.create("pod", merge(sleeping(json!({"livenessProbe": hangs})), json!({"terminationGracePeriodSeconds": 1})))?;
    t.wait("pod", "restarted", |pod| restarts(pod) > 0)?;
    t.wait_event("pod", "Unhealthy", "timed out").map(drop)
}

fn tcp_probe_follows_the_port(t: &Test) -> Result<()> {
    t.create("pod", sleeping(json!({"readinessProbe": probe(json!({"tcpSocket": {"port": 80}}))})))?;
    t.wait_event("pod", "Unhealthy", "Readiness probe failed")?;
    assert!(!ready(&t.wait("pod", "running", is_running)?));
    t.exec("pod", "httpd")?;
    t.wait_ready("pod")?;
    t.exec("pod", "killall httpd")?;
    wait_unready(t).map(drop)
}

fn grpc_probe_follows_the_server(t: &Test) -> Result<()> {
    // etcd serves the gRPC health protocol. A pod on the node's network has the node's address.
    let url = format!("http://{NODE_IP}:12379");
    let etcd = format!(
        "etcd --data-dir=/run/grpc-health --listen-client-urls={url} --advertise-client-urls={url}
        --listen-peer-urls=http://127.0.0.1:12380"
    );
    let server = t.cluster.service("grpc-health");
    server.launch(words(&etcd))?;
    let checking = |grpc| {
        merge(
            sleeping(
                json!({"readinessProbe": probe(json!({"grpc": grpc, "timeoutSeconds": 10, "failureThreshold": 1}))}),
            ),
            json!({"hostNetwork": true}),
        )
    };
    t.start("pod", checking(json!({"port": 12379})))?;

    t.create("unknown-service", checking(json!({"port": 12379, "service": "unknown"})))?;
    t.wait_event("unknown-service", "Unhealthy", "Readiness probe failed")?;
    assert!(!ready(&t.get("unknown-service")?));
    server.kill()?;
    wait_unready(t).map(drop)
}

fn startup_probe_holds_the_others_back(t: &Test) -> Result<()> {
    let fields = json!({
        "startupProbe": merge(probe(shell("echo >>/out/startup; ls /out/go")), json!({"failureThreshold": 300})),
        "livenessProbe": probe(shell("echo >>/out/others")),
        "readinessProbe": probe(shell("echo >>/out/others")),
    });
    t.create("pod", t.sharing(sleeping(fields)))?;
    t.wait_lines("startup", 3)?;
    let pod = t.wait("pod", "running", is_running)?;
    assert!(main_of(&pod)["started"] == false && !ready(&pod), "{}", pod["status"]);
    assert!(t.lines("others").is_empty(), "another probe ran before the startup probe passed");
    t.give("go")?;
    assert_eq!(main_of(&t.wait_ready("pod")?)["started"], true);
    Ok(())
}

fn failed_startup_probe_restarts(t: &Test) -> Result<()> {
    // The probe's own grace period applies, or the restart would take an hour.
    let fails = merge(probe(shell("false")), json!({"failureThreshold": 2, "terminationGracePeriodSeconds": 1}));
    let pod =
        merge(running("sleep 86400", json!({"startupProbe": fails})), json!({"terminationGracePeriodSeconds": 3600}));
    t.create("pod", pod)?;
    t.wait("pod", "restarted", |pod| restarts(pod) > 0)?;
    t.wait_event("pod", "Killing", "failed startup probe").map(drop)
}

fn readiness_gate_holds_the_pod(t: &Test) -> Result<()> {
    let gate = "example.com/balanced";
    t.create("pod", json!({"readinessGates": [{"conditionType": gate}]}))?;
    let pod = t.wait("pod", "containers ready", |pod| condition(pod, "ContainersReady")["status"] == "True")?;
    assert_eq!(condition(&pod, "Ready")["reason"], "ReadinessGatesNotReady");

    let set = |status| t.patch("pod/status", json!({"status": {"conditions": [{"type": gate, "status": status}]}}));
    set("True")?;
    assert_eq!(condition(&t.wait_ready("pod")?, gate)["status"], "True");
    set("False")?;
    wait_unready(t).map(drop)
}

fn draining_pod_is_still_probed(t: &Test) -> Result<()> {
    t.give("ready")?;
    let script = format!("trap 'echo >/out/term' TERM; echo >/out/up; {}", await_file("done"));
    let spec = running(&script, json!({"readinessProbe": probe(shell("echo >>/out/probes; ls /out/ready"))}));
    t.start("pod", t.sharing(merge(spec, json!({"terminationGracePeriodSeconds": 3600}))))?;
    t.wait_lines("up", 1)?;
    t.delete("pod")?;
    t.wait_lines("term", 1)?;
    t.wait_more_lines("probes", 3)?;
    assert!(ready(&t.get("pod")?), "unready while its probe passes");
    t.take("ready")?;
    assert!(is_running(&wait_unready(t)?));
    t.give("done")?;
    t.wait_gone("pod")
}

fn open_port_is_noticed_between_probes(t: &Test) -> Result<()> {
    let hourly = json!({"tcpSocket": {"port": 80}, "periodSeconds": 3600, "timeoutSeconds": 30});
    t.create("pod", sleeping(json!({"readinessProbe": hourly})))?;
    t.wait("pod", "running", is_running)?;
    t.let_the_agent_work()?;
    assert!(!ready(&t.get("pod")?));
    t.exec("pod", "httpd")?;
    t.wait_ready("pod").map(drop)
}
