//! `ferrolet run`, on a machine that is also the cluster's node.

use ferrolet_testbed::images::{BUSYBOX, PRIVATE_BUSYBOX, PRIVATE_REGISTRY};
use ferrolet_testbed::{Output, Service};

use crate::harness::*;

pub const NO_RUN: &str = "has no such command";

pub const CASES: &[Case] = &[
    case!(pods_get_their_objects_and_give_their_output).stock_fails(NO_RUN),
    case!(exit_code_is_the_pods).stock_fails(NO_RUN),
    case!(pods_that_cannot_start_end_the_run).stock_fails(NO_RUN),
    case!(bad_files_are_explained).stock_fails(NO_RUN),
    case!(second_interrupt_kills).stock_fails(NO_RUN),
    case!(example_serves_and_nothing_is_left).alone().stock_fails(NO_RUN),
];

/// Runs these documents to their end.
pub fn run(t: &Test, documents: &[Value]) -> Result<Output> {
    run_text(t, &documents.iter().map(|document| format!("---\n{document}\n")).collect::<String>())
}

fn run_text(t: &Test, text: &str) -> Result<Output> {
    t.cluster.output(t.cluster.command(t.agent.program()).args(["run", "-"]), text)
}

/// Starts a run, and waits until it has printed `sign`.
fn begin<'a>(t: &'a Test, name: &'a str, manifest: &str, sign: &str) -> Result<Service<'a>> {
    let (service, file) = (t.cluster.service(name), t.shared(name));
    t.cluster.write(&file, manifest)?;
    service.launch([t.agent.program().as_os_str(), "run".as_ref(), file.as_ref()])?;
    service.wait_until(sign, || Ok(service.log().contains(sign)))?;
    Ok(service)
}

fn object(kind: &str, name: &str, fields: Value) -> Value {
    merge(json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}), fields)
}

fn pods_get_their_objects_and_give_their_output(t: &Test) -> Result<()> {
    let login = json!({"auths": {PRIVATE_REGISTRY: {"username": "tester", "password": "correct-horse"}}});
    let login =
        json!({"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": login.to_string()}});
    let fields = json!({
        "image": PRIVATE_BUSYBOX,
        "envFrom": [{"secretRef": {"name": "secret"}}],
        "volumeMounts": [{"name": "map", "mountPath": "/map"}],
    });
    let script = "echo $WORD $(cat /map/key) $(hostname); grep nameserver /etc/resolv.conf; printf unfinished";
    let spec = json!({
        "initContainers": [
            container("first", "echo one", json!({})),
            container("aside", "exec sleep 1d", json!({"restartPolicy": "Always"})),
        ],
        "terminationGracePeriodSeconds": 1,
        "imagePullSecrets": [{"name": "login"}],
        "volumes": [{"name": "map", "configMap": {"name": "map"}}],
    });
    let objects = [
        object("ConfigMap", "map", json!({"data": {"key": "mapped"}})),
        object("Secret", "secret", json!({"stringData": {"WORD": "secret"}})),
        object("Secret", "login", login),
    ];
    let output =
        run(t, &[pod("job", once(merge(running(script, fields), spec))), json!({"kind": "List", "items": objects})])?;
    let expected =
        "[job/first] one\n[job/main] secret mapped job\n[job/main] nameserver 10.99.0.53\n[job/main] unfinished\n";
    assert_eq!((output.status.code(), output.stdout.as_str()), (Some(0), expected), "{}", output.stderr);
    assert_contains(&output.stderr, &format!("Pulling image {PRIVATE_BUSYBOX:?}"));
    assert!(!output.stderr.to_lowercase().contains("warn"), "{}", output.stderr);
    Ok(())
}

fn exit_code_is_the_pods(t: &Test) -> Result<()> {
    let fails = merge(once(running("printf 'a\\nb'; exit 7", json!({}))), json!({"hostNetwork": true}));
    let output = run(t, &[pod("fails", fails)])?;
    assert_eq!((output.status.code(), output.stdout.as_str()), (Some(7), "a\nb"), "{}", output.stderr);

    let retries = running("echo try; [ -e /out/tried ] || { touch /out/tried; exit 1; }", json!({}));
    let output = run(t, &[pod("retries", t.sharing(merge(retries, json!({"restartPolicy": "OnFailure"}))))])?;
    assert_eq!((output.status.code(), output.stdout.as_str()), (Some(0), "try\ntry\n"), "{}", output.stderr);
    Ok(())
}

fn pods_that_cannot_start_end_the_run(t: &Test) -> Result<()> {
    let absent = json!({"name": "absent"});
    let volume = json!({"volumes": [{"name": "v", "secret": {"secretName": "absent"}}]});
    for (spec, cause) in [
        (sleeping(json!({"image": "localhost:5000/absent:1"})), "Failed to pull image"),
        (sleeping(json!({"command": ["absent"]})), "absent"),
        (sleeping(json!({"envFrom": [{"configMapRef": absent}]})), r#"configmap "absent" not found"#),
        (
            merge(sleeping(json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]})), volume),
            r#"secret "absent" not found"#,
        ),
        (sleeping(json!({"resources": {"requests": {"cpu": "10000"}}})), "cpu"),
    ] {
        let output = run(t, &[pod("stuck", spec), pod("well", json!({"terminationGracePeriodSeconds": 1}))])?;
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        let error = output.stderr.lines().last().unwrap_or_default();
        ["ferrolet: stuck", "cannot start: ", cause].into_iter().for_each(|part| assert_contains(error, part));
    }
    Ok(())
}

fn bad_files_are_explained(t: &Test) -> Result<()> {
    for (text, expected) in [
        ("# Nothing.", "the files hold no Pod"),
        ("\u{feff}apiVersion: apps/v1\r\nkind: Deployment\r\n", "-: line 2: kind: a \"Deployment\" needs a cluster"),
        ("kind: Pod\n\tspec: {}", "-: line 1: while scanning"),
    ] {
        let output = run_text(t, text)?;
        assert_eq!(output.status.code(), Some(1));
        assert_contains(&output.stderr, expected);
    }
    Ok(())
}

fn second_interrupt_kills(t: &Test) -> Result<()> {
    let stubborn = running("trap 'echo ignored' TERM; echo up; while :; do sleep 0.2; done", json!({}));
    let manifest = pod("stubborn", merge(stubborn, json!({"terminationGracePeriodSeconds": 3600})));
    let run = begin(t, "run-stubborn", &manifest.to_string(), "up\n")?;
    run.interrupt()?;
    run.wait_until("the signal to arrive", || Ok(run.log().contains("ignored")))?;
    run.interrupt()?;
    assert_eq!(run.wait()?.and_then(|status| status.code()), Some(130), "{}", run.log());
    Ok(())
}

fn example_serves_and_nothing_is_left(t: &Test) -> Result<()> {
    let example = include_str!("../../../../examples/hello.yaml").replace("busybox:1.37", BUSYBOX);
    let resident =
        t.start("resident", running(&format!("echo hi >/tmp/index.html; httpd -h /tmp; {SLEEP}"), json!({})))?;
    let before = traces(t)?;

    let killed = begin(t, "run-killed", &example, "Ready")?;
    killed.kill()?;
    // This one gets the port, since it first removes what the last has left.
    let hello = begin(t, "run-hello", &example, "Ready")?;
    assert_contains(&t.cluster.http("127.0.0.1", 8080)?.get("/")?.success()?, "Hello from a pod");
    assert_contains(&run_text(t, &example)?.stderr, "hello cannot have the host port 8080/TCP");

    // The node's own pod stands for the world outside.
    let reach = format!("timeout 2 wget -qO- http://{}/ || true", address_in(&hello.log()));
    assert_eq!(t.exec("resident", &reach)?, "", "a port that is no host port is open");
    let fetch = format!("timeout 60 wget -qO- http://{}/", text(&resident["status"]["podIP"]));
    t.cluster.shell("iptables --wait --policy FORWARD DROP")?;
    let client = run(t, &[pod("client", once(running(&fetch, json!({}))))]);
    t.cluster.shell("iptables --wait --policy FORWARD ACCEPT")?;
    let client = client?;
    assert_eq!(client.stdout, "hi\n", "{}", client.stderr);
    assert_contains(&t.cluster.http("127.0.0.1", 8080)?.get("/")?.success()?, "Hello from a pod");

    hello.interrupt()?;
    assert_eq!(hello.wait()?.and_then(|status| status.code()), Some(130), "{}", hello.log());
    assert_contains(&hello.log(), "Goodbye.");
    assert_eq!(traces(t)?, before);
    assert_eq!(instances(&t.wait_ready("resident")?), instances(&resident));
    Ok(())
}

fn address_in(log: &str) -> &str {
    log.split_once("Ready at ").and_then(|(_, rest)| rest.split(',').next()).expect("no address is shown")
}

/// What a run could leave on the machine.
fn traces(t: &Test) -> Result<String> {
    t.cluster.shell(
        "grep -o ' /[^ ]*\\(ferrolet-run\\|netns/ferrolet\\)[^ ]*' /proc/self/mountinfo
        find /sys/fs/cgroup /run -maxdepth 2 -name 'ferrolet-run*' -not -path '/run/overlay/*'
        ls /var/lib/ferrolet-run | grep -v builtin
        grep -las 'ferrolet-ru[n]/[0-9]\\|http[d] -f -v' /proc/[0-9]*/cmdline
        grep -c 00D50A /proc/net/route
        iptables-save | grep -o '^-A .*\\|^:[A-Z]*-[^ ]*'
        true",
    )
}
