//! The routes that give one answer.

use std::{fs, os::unix::fs::symlink};

use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::{
    fixture::{Node, ask, send},
    node::{Able, Bare},
};

async fn json_of(node: &Node, line: &str) -> Value {
    serde_json::from_str(node.ask(line).await.strip_prefix("200 ").unwrap()).unwrap()
}

#[tokio::test]
async fn answers_and_errors_are_the_kubelets() {
    let node = Node::start(Able::default(), |settings| settings.configz = Some(r#"{"port":1}"#.into())).await;
    let cases = [
        ("GET /healthz/ping", "200 ok"),
        ("GET /healthz/other", "404 404 page not found\n"),
        ("GET /healthz?verbose", "200 [+]ping ok\n[+]log ok\n[+]syncloop ok\nhealthz check passed\n"),
        ("GET /configz", r#"200 {"kubeletconfig":{"port":1}}"#),
        ("GET /metrics/", "200 Node"),
        ("GET /metrics/probes/", "200 Probes"),
        ("DELETE /pods", "405 405: Method Not Allowed"),
        ("GET /containerLogs/default/web/main", "200 log of c1\n"),
        ("GET /containerLogs/default/web/main?follow=true&limitBytes=3", "200 log"),
        ("GET /containerLogs/default/web/main?follow=true&limitBytes=10", "200 log of c1\n"),
        ("GET /containerLogs/default/gone/main", r#"404 pod "gone" does not exist"#),
        ("GET /containerLogs/default/web/other", r#"404 container "other" not found in pod "web""#),
        (
            "GET /containerLogs/default/web/late",
            r#"400 container "late" in pod "web" is waiting to start: ContainerCreating"#,
        ),
        ("POST /run/default/web/main?cmd=echo+hi", r#"200 c1 ["echo", "hi"]"#),
        ("POST /run/default/web/u1/main?cmd=false", r#"500 command 'false' exited with 1: c1 ["false"]"#),
        ("POST /run/default/web/u2/main?cmd=id", "404 pod does not exist"),
        ("POST /run/default/web/late?cmd=id", r#"500 container not found ("late")"#),
        ("GET /run/default/web/main?cmd=id", "405 405: Method Not Allowed"),
        (
            "POST /exec/default/web/main?command=id&error=1&tty=1",
            "400 you must specify at least 1 of stdin, stdout, stderr",
        ),
        ("POST /exec/default/web/main?output=1", "400 you must specify a command"),
        ("POST /portForward/default/web?port=80,0", r#"400 port "0" must be a number from 1 to 65535"#),
    ];
    for (line, expected) in cases {
        assert_eq!(node.ask(line).await, expected, "{line}");
    }
    let form = [("content-type", "application/x-www-form-urlencoded")];
    assert_eq!(ask(node.admin().await, "POST /run/default/web/main cmd=ls+-l", &form).await, r#"200 c1 ["ls", "-l"]"#);
}

#[tokio::test]
async fn a_stalled_node_is_unhealthy() {
    let node = Node::start(Bare, |_| {}).await;
    *node.directory.problem.lock() = Some("stalled".into());
    assert!(node.ask("GET /healthz").await.starts_with("500 [+]ping ok\n[+]log ok\n[-]syncloop failed"));
    assert_eq!(node.ask("GET /healthz/syncloop").await, "500 internal server error: stalled\n");
    assert_eq!(node.ask("GET /healthz?exclude=syncloop").await, "200 ok");
    assert!(node.ask("GET /metrics/slis").await.ends_with("{name=\"syncloop\",type=\"healthz\"} 0\n"));
}

#[tokio::test]
async fn pods_are_listed() {
    let node = Node::start(Bare, |_| {}).await;
    let all = json_of(&node, "GET /pods").await;
    assert_eq!([&all["kind"], &all["items"][1]["metadata"]["name"]], ["PodList", "queued"]);
    let running = json_of(&node, "GET /runningpods/").await;
    assert_eq!(running["items"].as_array().unwrap().len(), 1);
    assert_eq!(
        running["items"][0]["spec"]["containers"],
        json!([{ "name": "main", "image": "web:1", "resources": {} }])
    );
}

#[tokio::test]
async fn a_followed_log_arrives_before_it_ends() {
    let node = Node::start(Able::default(), |_| {}).await;
    let mut response = send(node.admin().await, "GET /containerLogs/default/web/main?follow=1", &[]).await.unwrap();
    assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), "log of c1\n");
    drop(node.server);
    assert!(response.frame().await.unwrap().is_err());
}

#[tokio::test]
async fn stats_have_the_summary_apis_shape() {
    let node = Node::start(Able::default(), |_| {}).await;
    let time = "2023-11-14T22:13:20Z";
    let cpu = json!({ "time": time, "usageCoreNanoSeconds": 1_500_000_000 });
    let memory = json!({ "time": time, "usageBytes": 64, "workingSetBytes": 64 });
    let expected = json!({
        "node": { "nodeName": "n1", "startTime": null, "cpu": cpu },
        "pods": [{
            "podRef": { "name": "web", "namespace": "default", "uid": "u1" },
            "startTime": null,
            "containers": [{ "name": "main", "startTime": time, "cpu": cpu, "memory": memory }],
            "memory": memory,
        }],
    });
    assert_eq!(json_of(&node, "POST /stats/summary/?only_cpu_and_memory=true").await, expected);
    assert!(json_of(&node, "GET /stats/summary").await["pods"][0]["ephemeral-storage"].is_object());

    let page = node.ask("GET /metrics/resource/").await;
    let expected = [
        r#"container_start_time_seconds{container="main",namespace="default",pod="web"} 1700000000.25"#,
        r#"container_cpu_usage_seconds_total{container="main",namespace="default",pod="web"} 1.5 1700000000250"#,
        r#"container_memory_working_set_bytes{container="main",namespace="default",pod="web"} 64 1700000000250"#,
        "node_cpu_usage_seconds_total 1.5 1700000000250",
        r#"pod_memory_working_set_bytes{namespace="default",pod="web"} 64 1700000000250"#,
        "resource_scrape_error 0",
    ];
    assert_eq!(page.lines().filter(|line| !line.contains('#')).collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn what_the_backend_lacks_is_not_implemented() {
    let node = Node::start(Bare, |_| {}).await;
    let protocols = ("x-stream-protocol-version", "v4.channel.k8s.io, portforward.k8s.io");
    let upgrade = [("connection", "Upgrade"), ("upgrade", "SPDY/3.1"), protocols];
    for path in [
        "/stats/summary",
        "/metrics/resource",
        "/metrics/cadvisor/",
        "/containerLogs/default/web/main",
        "/exec/default/web/main?command=id&output=1",
        "/attach/default/web/u1/main?output=1",
        "/portForward/default/web/u1",
    ] {
        assert_eq!(ask(node.admin().await, &format!("GET {path}"), &upgrade).await, "501 not implemented", "{path}");
    }
}

#[tokio::test]
async fn debugging_handlers_can_be_switched_off() {
    let node = Node::start(Able::default(), |settings| settings.debugging_handlers = false).await;
    for line in
        ["POST /run/default/web/main?cmd=id", "GET /containerLogs/default/web/main", "GET /logs/", "POST /exec/a/b/c"]
    {
        assert_eq!(node.ask(line).await, "405 Debug endpoints are disabled.\n", "{line}");
    }
    assert_eq!(node.ask("GET /metrics").await, "200 Node");
}

#[tokio::test]
async fn the_file_server_stays_in_its_directory() {
    let node = Node::start(Bare, |_| {}).await;
    let (root, outside) = (node.files.path().join("log"), node.files.path().join("ca.crt"));
    fs::create_dir(root.join("pods")).unwrap();
    fs::write(root.join("pods/<a> b"), "0123456789").unwrap();
    symlink(root.join("pods/<a> b"), root.join("inside")).unwrap();
    symlink(&outside, root.join("outside")).unwrap();
    symlink("..", root.join("up")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, root.join("fifo"), 0o600.into()).unwrap();

    assert!(node.ask("GET /logs/").await.contains("<a href=\"pods/\">pods/</a>\n"));
    assert!(node.ask("GET /logs/pods/").await.contains(r#"<a href="%3Ca%3E%20b">&lt;a&gt; b</a>"#));
    assert_eq!(node.ask("GET /logs/pods/%3Ca%3E%20b").await, "200 0123456789");
    assert_eq!(send(node.admin().await, "GET /logs/pods", &[]).await.unwrap().headers()["location"], "./pods/");
    assert_eq!(node.ask("GET /logs/fifo").await, "403 403 Forbidden\n");
    let absolute = outside.to_str().unwrap().replace('/', "%2F");
    for path in ["outside", "up/ca.crt", "../ca.crt", "%2e%2e%2fca.crt", &absolute, "inside%00", "missing"] {
        assert_eq!(node.ask(&format!("GET /logs/{path}")).await, "404 404 page not found\n", "{path}");
    }
    for (range, expected) in
        [("2-4", "206 234"), ("-2", "206 89"), ("7-99", "206 789"), ("10-", "416 "), ("x", "200 0123456789")]
    {
        assert_eq!(
            ask(node.admin().await, "GET /logs/inside", &[("range", &format!("bytes={range}"))]).await,
            expected
        );
    }
}
