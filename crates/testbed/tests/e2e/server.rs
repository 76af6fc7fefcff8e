//! The agent's HTTPS server: who may use it, and logs, exec, attach and port-forward through it.

use std::fs::File;
use std::process::Stdio;

use ferrolet_testbed::{AGENT_PORT, API_PORT, Client};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(health_and_pods_are_served),
    case!(strangers_are_refused),
    case!(read_access_cannot_exec).stock_fails("lets `get nodes/proxy` exec over WebSocket"),
    case!(log_options_apply),
    case!(log_keeps_its_end_over_websocket),
    case!(long_lines_stay_whole),
    case!(logs_follow_to_the_end),
    case!(missing_logs_say_why),
    case!(exec_carries_streams_and_exit_code),
    case!(attach_reaches_the_main_process),
    case!(port_forward_reaches_the_pod),
];

fn health_and_pods_are_served(t: &Test) -> Result<()> {
    assert_eq!(t.cluster.http("127.0.0.1", 10248)?.get("/healthz")?.success()?, "ok");
    let pod = t.start("pod", json!({}))?;
    let agent = t.cluster.https(AGENT_PORT)?;
    let list = agent.get("/pods")?.json()?;
    assert_eq!(list["kind"], "PodList");
    assert!(items(&list["items"]).iter().any(|listed| uid(listed) == uid(&pod)), "the pod is not listed");
    assert_eq!(agent.get(&format!("/containerLogs/{}/absent/main", t.namespace))?.status, 404);
    assert_eq!(t.api.text(&format!("{NODE_PATH}/proxy/healthz"))?, "ok");
    Ok(())
}

/// A client of the agent with the token of the namespace's service account.
fn as_service_account(t: &Test) -> Result<Client> {
    let token = t.api.create(&t.path("serviceaccounts/default/token"), &json!({"spec": {}}))?;
    let bearer = format!("Bearer {}", text(&token["status"]["token"]));
    Ok(t.cluster.anonymous_https(AGENT_PORT)?.with_header("Authorization", &bearer))
}

fn strangers_are_refused(t: &Test) -> Result<()> {
    let anonymous = t.cluster.anonymous_https(AGENT_PORT)?;
    assert_eq!(anonymous.get("/pods")?.status, 401);
    assert_eq!(anonymous.request("GET", "/pods", &[("Authorization", "Bearer not-a-token")], &[])?.status, 401);
    assert_eq!(as_service_account(t)?.get("/pods")?.status, 403);
    assert!(t.cluster.http(NODE_IP, 10255)?.get("/pods").is_err(), "the read-only port is open");
    Ok(())
}

fn read_access_cannot_exec(t: &Test) -> Result<()> {
    let (role, account) = (t.namespace.as_str(), format!("{}:default", t.namespace));
    t.kubectl(&["create", "clusterrole", role, "--verb=get", "--resource=nodes/proxy"])?;
    t.kubectl(&["create", "clusterrolebinding", role, "--clusterrole", role, "--serviceaccount", &account])?;
    t.start("pod", json!({}))?;
    let reader = as_service_account(t)?;
    until("read access", || Ok(reader.get("/pods")?.status == 200))?;

    let upgrade = websocket("v4.channel.k8s.io");
    let exec = format!("/exec/{}/pod/main?command=true&output=1", t.namespace);
    assert_eq!(t.cluster.https(AGENT_PORT)?.request("GET", &exec, &upgrade, &[])?.status, 101);
    assert_eq!(reader.request("GET", &exec, &upgrade, &[])?.status, 403);
    Ok(())
}

fn websocket(protocol: &str) -> [(&str, &str); 6] {
    [
        ("Connection", "Upgrade"),
        ("Upgrade", "websocket"),
        ("Origin", "http://localhost"),
        ("Sec-WebSocket-Version", "13"),
        ("Sec-WebSocket-Key", "AAAAAAAAAAAAAAAAAAAAAA=="),
        ("Sec-WebSocket-Protocol", protocol),
    ]
}

fn log_keeps_its_end_over_websocket(t: &Test) -> Result<()> {
    t.start("pod", running(&format!("echo last words; {SLEEP}"), json!({})))?;
    t.wait_logs("pod", "", "last words\n")?;
    let log = format!("/api/v1/namespaces/{}/pods/pod/log", t.namespace);
    let frames = t.cluster.https(API_PORT)?.read_upgraded(&log, &websocket("binary.k8s.io"))?;
    assert!(String::from_utf8_lossy(&frames).contains("last words\n"), "{frames:?}");
    Ok(())
}

fn log_options_apply(t: &Test) -> Result<()> {
    // The pause puts the two halves in different seconds, the finest that `sinceTime` tells apart.
    t.start(
        "pod",
        t.sharing(running(&format!("seq 3; {}; sleep 1; seq 4 5 >&2; {SLEEP}", await_file("go")), json!({}))),
    )?;
    t.wait_logs("pod", "", "1\n2\n3\n")?;
    t.give("go")?;
    t.wait_logs("pod", "", "1\n2\n3\n4\n5\n")?;

    let stamped = t.logs("pod", "timestamps=true&tailLines=2")?;
    let [time, "4", _, "5"] = words(&stamped)[..] else { panic!("not two stamped lines: {stamped:?}") };
    assert_eq!(
        time.split_once('.').map(|(_, fraction)| fraction.chars().take_while(char::is_ascii_digit).count()),
        Some(9)
    );
    for (query, expected) in [
        ("tailLines=2", "4\n5\n"),
        ("tailLines=0", ""),
        ("tailLines=99", "1\n2\n3\n4\n5\n"),
        ("limitBytes=3", "1\n2"),
        ("tailLines=3&limitBytes=2", "3\n"),
        ("sinceSeconds=86400", "1\n2\n3\n4\n5\n"),
        (&format!("sinceTime={}", time.replace('+', "%2B")), "4\n5\n"),
    ] {
        assert_eq!(t.logs("pod", query)?, expected, "{query}");
    }
    t.wait_logs("pod", "sinceSeconds=1", "")
}

fn long_lines_stay_whole(t: &Test) -> Result<()> {
    let seen = t.output("pod", running("head -c 100000 /dev/zero | tr '\\0' x; echo; printf unfinished", json!({})))?;
    assert_eq!(seen.lines().map(str::len).collect::<Vec<_>>(), [100_000, "unfinished".len()]);
    Ok(())
}

fn logs_follow_to_the_end(t: &Test) -> Result<()> {
    t.start("pod", t.sharing(once(running(&format!("echo before; {}; echo after", await_file("go")), json!({})))))?;
    let mut kubectl = t.cluster.command("kubectl");
    kubectl.args(["--namespace", &t.namespace, "logs", "--follow", "pod"]);
    let mut follower = t.cluster.spawn(kubectl.stdout(File::create(t.cluster.path(&t.shared("seen")))?))?;
    t.wait_lines("seen", 1)?;
    t.give("go")?;
    assert!(follower.wait()?.success());
    assert_eq!(t.lines("seen"), ["before", "after"]);
    Ok(())
}

fn missing_logs_say_why(t: &Test) -> Result<()> {
    let refusal =
        |name, query| t.logs(name, query).map_or_else(|error| format!("{error:#}"), |log| format!("got {log:?}"));
    t.start("first-run", json!({}))?;
    assert_contains(&refusal("first-run", "previous=true"), "previous terminated container");
    t.create("waiting", sleeping(json!({"image": "localhost:5000/absent:1", "imagePullPolicy": "Never"})))?;
    t.wait_stuck("waiting", &["ErrImageNeverPull"])?;
    assert_contains(&refusal("waiting", ""), "is waiting to start");
    Ok(())
}

fn exec_carries_streams_and_exit_code(t: &Test) -> Result<()> {
    t.start("pod", json!({}))?;
    let input = "shout\n".repeat(50_000);
    for websockets in ["true", "false"] {
        let mut kubectl = t.cluster.command("kubectl");
        kubectl.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets).args(["--namespace", &t.namespace]);
        kubectl.args(["exec", "--stdin", "pod", "--", "sh", "-c", "tr a-z A-Z; echo complaint >&2; exit 7"]);
        let output = t.cluster.output(&mut kubectl, &input)?;
        assert_eq!(output.status.code(), Some(7), "{}", output.stderr);
        assert_contains(&output.stderr, "complaint\n");
        assert!(output.stdout == input.to_uppercase(), "{} of {} bytes came back", output.stdout.len(), input.len());
    }
    Ok(())
}

fn attach_reaches_the_main_process(t: &Test) -> Result<()> {
    let script = "while read line; do echo got-$line; done";
    t.start("pod", once(running(script, json!({"stdin": true, "stdinOnce": true}))))?;
    let output = t.try_kubectl(&["attach", "--stdin", "--quiet", "pod"], "hello\n")?;
    assert_eq!(output.stdout, "got-hello\n", "{}", output.stderr);
    t.wait_phase("pod", "Succeeded").map(drop)
}

fn port_forward_reaches_the_pod(t: &Test) -> Result<()> {
    let script = format!("echo page >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; echo up; {SLEEP}");
    t.start("pod", running(&script, json!({})))?;
    t.wait_logs("pod", "", "up\n")?;
    let mut kubectl = t.cluster.command("kubectl");
    kubectl.args(["--namespace", &t.namespace, "port-forward", "pod", "18003:80"]);
    let _forwarder = t.cluster.spawn(kubectl.stdout(Stdio::null()).stderr(Stdio::null()))?;
    assert_eq!(eventually("the page", || t.cluster.http("127.0.0.1", 18003)?.get("/")?.success())?, "page\n");
    Ok(())
}
