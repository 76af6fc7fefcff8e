//! The agent's own log.

use ferrolet_testbed::images::{PASSWORD, PRIVATE_BUSYBOX, PRIVATE_REGISTRY, USER};
use ferrolet_testbed::{AGENT, AGENT_CONFIG, AGENT_PORT};

use crate::harness::*;

const NOT_ITS_FORMAT: &str = "logs in its own way";

pub const CASES: &[Case] = &[
    case!(is_quiet_and_says_each_thing_once).alone().stock_fails(NOT_ITS_FORMAT),
    case!(suits_the_journal).alone().stock_fails(NOT_ITS_FORMAT),
    case!(stops_nothing_when_nobody_reads_it).alone().stock_fails(NOT_ITS_FORMAT),
    case!(holds_no_secret_at_the_highest_verbosity).alone().stock_fails("logs the bodies of API calls"),
];

fn is_quiet_and_says_each_thing_once(t: &Test) -> Result<()> {
    let about_us = || {
        let log = t.cluster.service(AGENT).log();
        log.lines().filter(|line| line.contains(&t.namespace)).map(String::from).collect::<Vec<_>>()
    };
    t.let_the_agent_work()?;
    assert_eq!(about_us(), [""; 0]);

    t.create("stuck", sleeping(json!({"envFrom": [{"configMapRef": {"name": "absent"}}]})))?;
    let mount = sleeping(json!({"volumeMounts": [{"name": "map", "mountPath": "/map"}]}));
    t.create("unmounted", merge(mount, json!({"volumes": [{"name": "map", "configMap": {"name": "absent"}}]})))?;
    for (pod, reason) in [("stuck", "Failed"), ("unmounted", "FailedMount")] {
        until("the failure to repeat", || Ok(t.wait_event(pod, reason, "absent")?["count"].as_u64() >= Some(3)))?;
    }
    assert_eq!(about_us().len(), 2, "{:#?}", about_us());
    Ok(())
}

/// Starts the agent at `-v=4` from a shell, which runs `prelude` first.
fn launch_after(t: &Test, prelude: &str, format: &str) -> Result<()> {
    let kubeconfig = t.cluster.node_kubeconfig(NODE)?;
    let runtime = if t.is_builtin() { "--container-runtime-endpoint=builtin" } else { "" };
    let script = format!(
        "{prelude}; exec \"$0\" --config={AGENT_CONFIG} --kubeconfig={kubeconfig} --node-ip={NODE_IP} \
         --logging-format={format} -v=4 {runtime}"
    );
    t.cluster.service(AGENT).launch(["sh".as_ref(), "-c".as_ref(), script.as_ref(), t.agent.program().as_os_str()])
}

fn suits_the_journal(t: &Test) -> Result<()> {
    let agent = t.cluster.service(AGENT);
    for format in ["text", "json"] {
        // systemd says which stream is the journal's in this way.
        launch_after(t, "export JOURNAL_STREAM=$(stat -Lc %d:%i /proc/self/fd/2)", format)?;
        let hook = json!({"lifecycle": {"postStart": shell("printf 'one\\n<0>\\033[31mtwo'; exit 1")}});
        t.create(format, once(merge(sleeping(hook), json!({"terminationGracePeriodSeconds": 1}))))?;
        t.wait_event(format, "FailedPostStartHook", "")?;
        agent.stop()?;
        let log = agent.log();
        assert!(log.contains("<6>") && log.contains("<7>") && log.contains("FailedPostStartHook"), "{log}");
        for line in log.lines() {
            let entry = ["<3>", "<4>", "<6>", "<7>"].iter().find_map(|priority| line.strip_prefix(priority));
            let is_plain = |entry: &str| match format {
                "json" => {
                    entry.parse().is_ok_and(|json: Value| json["message"].is_string() && json["timestamp"].is_null())
                }
                _ => !entry.starts_with(|first: char| first.is_ascii_digit()),
            };
            assert!(entry.is_some_and(is_plain) && !line.contains('\x1b'), "{line}");
        }
    }
    Ok(())
}

fn stops_nothing_when_nobody_reads_it(t: &Test) -> Result<()> {
    let pipe = t.shared("log");
    let fill = format!("dd if=/dev/zero of={pipe} oflag=nonblock bs=4096 2>/dev/null");
    launch_after(t, &format!("mkfifo {pipe} || exit; exec 2<>{pipe}; {fill}"), "text")?;
    t.start("pod", sleeping(json!({})))?;
    let agent = t.cluster.service(AGENT);
    agent.stop()?;
    assert!(agent.wait()?.is_some_and(|status| status.success()));
    Ok(())
}

fn holds_no_secret_at_the_highest_verbosity(t: &Test) -> Result<()> {
    t.cluster.start_agent(&t.agent.with_flag("-v=100"))?;
    let secret = t.add("secrets", "secret", json!({"stringData": {"key": "open-sesame"}}))?;
    let login = json!({"auths": {PRIVATE_REGISTRY: {"username": USER, "password": PASSWORD}}});
    let login =
        json!({"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": login.to_string()}});
    let login = t.add("secrets", "login", login)?;
    let fields = json!({
        "image": PRIVATE_BUSYBOX,
        "imagePullPolicy": "Always",
        "env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "secret", "key": "key"}}}],
        "args": ["$(KEY)"],
        "volumeMounts": [{"name": "secret", "mountPath": "/secret"}],
        "readinessProbe": probe(shell("cat /secret/key")),
    });
    let spec = json!({
        "imagePullSecrets": [{"name": "login"}],
        "volumes": [{"name": "secret", "secret": {"secretName": "secret"}}],
    });
    t.start("pod", merge(sleeping(fields), spec))?;
    let token = t.exec("pod", "cat /var/run/secrets/kubernetes.io/serviceaccount/token")?;
    for token in [token.as_str(), "a-mistyped-token"] {
        let client = t.cluster.anonymous_https(AGENT_PORT)?.with_header("Authorization", &format!("Bearer {token}"));
        assert!([401, 403].contains(&client.get("/pods")?.status));
    }
    t.delete("pod")?;
    t.wait_gone("pod")?;
    let mut log = t.cluster.service(AGENT).log();
    assert_contains(&log, "DEBUG");

    // A parser likes to quote the lines around a mistake.
    t.cluster.write(&t.shared("broken.conf"), "users:\n- user:\n    token: open-sesame\n   oops: [\n")?;
    t.cluster.launch_agent(&t.agent.with_flag(&format!("--kubeconfig={}", t.shared("broken.conf"))))?;
    t.cluster.service(AGENT).wait()?;
    log += &t.cluster.service(AGENT).log();
    assert_contains(&log, "broken.conf");

    let kubeconfig: Value = t.cluster.read(&format!("/etc/kubernetes/{NODE}.conf"))?.parse()?;
    let encoded = [
        &secret["data"]["key"],
        &login["data"][".dockerconfigjson"],
        &kubeconfig["users"][0]["user"]["client-key-data"],
    ];
    for secret in
        ["open-sesame", PASSWORD, &token, "a-mistyped-token", "PRIVATE KEY"].into_iter().chain(encoded.map(text))
    {
        // Rust prints bytes as a list of numbers.
        let as_bytes = format!("{:?}", secret.as_bytes());
        assert!(!log.contains(secret) && !log.contains(as_bytes.trim_matches(['[', ']'])), "the log holds {secret:?}");
    }
    Ok(())
}
