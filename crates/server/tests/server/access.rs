//! Ports, TLS, authentication and authorization.

use std::fs;

use ferrolet_backend::error_chain;
use ferrolet_server::{Server, ServerSettings, ServingCertificate};
use rustls::version::TLS12;
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::{
    fixture::{Authority, Node, ask, plain, skip_minutes},
    node::Bare,
};

#[tokio::test]
async fn only_good_credentials_name_a_user() {
    let node = Node::start(Bare, |_| {}).await;
    let foreign = || Some(Authority::new().issue("root", "admins"));
    assert_eq!(node.ask("GET /healthz").await, "200 ok");
    assert_eq!(node.ask_with_token("for-reader", "GET /healthz").await, "200 ok");
    assert_eq!(node.ask_with_token("forged", "GET /healthz").await, "401 Unauthorized");
    assert_eq!(ask(node.connect(None).await, "GET /nowhere", &[]).await, "401 Unauthorized");
    assert_eq!(ask(node.connect(foreign()).await, "GET /healthz", &[]).await, "401 Unauthorized");
    let token = [("authorization", "bearer for-reader")];
    assert_eq!(ask(node.connect(foreign()).await, "GET /healthz", &token).await, "200 ok");
}

#[tokio::test]
async fn anonymous_access_and_always_allow_are_separate_choices() {
    let node = Node::start(Bare, |settings| settings.anonymous = true).await;
    let refusal = "403 Forbidden (user=system:anonymous, verb=get, resource=nodes, subresource(s)=[pods proxy])";
    assert_eq!(ask(node.connect(None).await, "GET /pods", &[]).await, refusal);
    assert_eq!(node.ask_with_token("forged", "GET /pods").await, "401 Unauthorized");

    let node = Node::start(Bare, |settings| (settings.always_allow, settings.token_review) = (true, false)).await;
    assert_eq!(node.ask_with_token("for-reader", "GET /healthz").await, "401 Unauthorized");
    let anyone = node.connect(Some(node.authority.issue("anyone", "others"))).await;
    assert_eq!(ask(anyone, "GET /healthz", &[]).await, "200 ok");
    assert!(node.api.asked.lock().is_empty());
}

#[tokio::test]
async fn each_route_needs_its_own_permission() {
    let node = Node::start(Bare, |_| {}).await;
    let cases = [
        ("reader", "GET /pods", "200"),
        ("reader", "GET /containerLogs/default/web/main", "501"),
        ("reader", "GET /metrics", "403"),
        ("reader", "GET /stats/summary", "403"),
        ("reader", "GET /logs/", "403"),
        ("reader", "GET /exec/default/web/main?command=id&output=1", "403"),
        ("reader", "GET //%65xec/default/web/main?command=id&output=1", "403"),
        ("reader", "GET /attach/default/web/main?output=1", "403"),
        ("reader", "GET /portForward/default/web", "403"),
        ("reader", "GET /run/default/web/main?cmd=id", "403"),
        ("scraper", "GET /metrics/probes", "200"),
        ("scraper", "GET /metrics/../pods", "404"),
        ("scraper", "GET /pods", "403"),
        ("unlucky", "GET /pods", "500"),
    ];
    for (user, line, status) in cases {
        assert_eq!(&node.ask_with_token(&format!("for-{user}"), line).await[..3], status, "{user} {line}");
    }
}

#[tokio::test]
async fn reviews_carry_the_whole_user_and_are_remembered_for_a_time() {
    let node = Node::start(Bare, |_| {}).await;
    let token = json!({ "token": "for-scraper" });
    let wish = json!({ "verb": "get", "version": "v1", "resource": "nodes", "subresource": "metrics", "name": "n1" });
    let access = json!({
        "user": "scraper", "uid": "", "groups": ["system:authenticated"], "extra": { "k": ["v"] }, "resourceAttributes": wish,
    });
    let both = vec![token.clone(), access];
    for (minutes, expected) in [(0, both.clone()), (0, vec![]), (3, vec![token]), (3, both)] {
        skip_minutes(minutes).await;
        assert_eq!(node.ask_with_token("for-scraper", "GET /metrics").await, "200 Node");
        assert_eq!(std::mem::take(&mut *node.api.asked.lock()), expected);
    }
}

#[tokio::test]
async fn changed_certificates_take_effect() {
    let mut node = Node::start(Bare, |_| {}).await;
    let old_client = node.authority.issue("root", "admins");
    node.authority = Authority::new();
    let (certificate, key) = node.authority.issue("node", "nodes");
    fs::write(node.files.path().join("server.pem"), certificate.pem() + &key.serialize_pem()).unwrap();
    fs::write(node.files.path().join("ca.crt"), node.authority.pem()).unwrap();
    skip_minutes(1).await;
    assert_eq!(node.ask("GET /healthz").await, "200 ok");
    assert_eq!(ask(node.connect(Some(old_client)).await, "GET /healthz", &[]).await, "401 Unauthorized");
}

#[tokio::test]
async fn the_least_version_of_tls_is_honoured() {
    let node = Node::start(Bare, |_| {}).await;
    let connection = node.handshake(Some(node.authority.issue("root", "admins")), &TLS12).await.unwrap();
    assert_eq!(ask(connection, "GET /healthz", &[]).await, "200 ok");
    let node = Node::start(Bare, |settings| settings.tls_min_version = "VersionTLS13".into()).await;
    assert!(node.handshake(None, &TLS12).await.is_err());
}

#[tokio::test]
async fn the_plain_ports_serve_only_their_share() {
    let node = Node::start(Bare, |_| {}).await;
    let cases = [
        ("GET /healthz", "200", "200"),
        ("GET /pods", "404", "200"),
        ("GET /metrics", "404", "200"),
        ("GET /configz", "404", "405"),
        ("GET /logs/", "404", "405"),
        ("GET /containerLogs/default/web/main", "404", "405"),
        ("POST /run/default/web/main?cmd=id", "404", "405"),
    ];
    for (line, healthz, read_only) in cases {
        assert_eq!(&ask(plain(node.healthz_port).await, line, &[]).await[..3], healthz, "{line}");
        assert_eq!(&ask(plain(node.read_only_port).await, line, &[]).await[..3], read_only, "{line}");
    }
}

#[tokio::test]
async fn what_is_wrong_shows_at_the_start() {
    let node = Node::start(Bare, |_| {}).await;
    let refusal = async |settings| error_chain(&Server::bind(settings).await.err().unwrap());
    let at = |port| ServerSettings { address: ([127, 0, 0, 1], port).into(), ..ServerSettings::default() };
    assert!(Server::bind(at(0)).await.is_ok());
    assert!(refusal(at(node.port)).await.starts_with(&format!("cannot listen on 127.0.0.1:{}: ", node.port)));

    let [ca, identity, missing] = ["ca.crt", "server.pem", "missing"].map(|name| node.files.path().join(name));
    assert!(refusal(ServerSettings { client_ca_file: Some(missing), ..at(0) }).await.contains("missing: No such file"));
    let certificate = ServingCertificate::Files { certificate: ca, key: identity };
    assert!(refusal(ServerSettings { certificate, ..at(0) }).await.contains("server.pem: not the key of"));
}

#[tokio::test]
async fn huge_headers_and_silent_clients_are_cut_off() {
    let node = Node::start(Bare, |_| {}).await;
    let mut silent = plain(node.port).await;
    let huge = crate::fixture::send(node.admin().await, "GET /healthz", &[("filler", &"x".repeat(200_000))]).await;
    // The refusal races with the reset that the unread rest brings about.
    assert!(huge.ok().is_none_or(|response| response.status() == 431));
    skip_minutes(1).await;
    assert_eq!(silent.read(&mut [0]).await.unwrap(), 0);
    assert_eq!(node.ask("GET /healthz").await, "200 ok");
}
