use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use ferrolet_backend::{PodExt, SEEN_ANNOTATION, SOURCE_ANNOTATION};
use futures_util::StreamExt;
use http::HeaderMap;
use k8s_openapi::api::core::v1::Pod;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::{Machine, summary, yaml};
use crate::fetch::{Fetcher, redirect};
use crate::{Host, ManifestUrl, RunningSandbox, StaticPods, UrlError, watch_path, watch_url};

/// A period so long that only the kernel can be the cause of a reading.
const NEVER: Duration = Duration::from_secs(3600);
const OFTEN: Duration = Duration::from_millis(1);

async fn next(pods: &mut StaticPods) -> Vec<Arc<Pod>> {
    timeout(Duration::from_secs(20), pods.next()).await.unwrap().unwrap()
}

#[tokio::test]
async fn a_directory_is_followed_by_events_from_before_it_exists() {
    let machine = Machine::new();
    fs::remove_dir(machine.manifests()).unwrap();
    let mut pods = watch_path(machine.manifests(), NEVER, machine.host());
    assert_eq!(next(&mut pods).await, []);

    fs::create_dir(machine.manifests()).unwrap();
    machine.write("a.yaml", &yaml("a", "one"));
    let first = next(&mut pods).await;
    machine.write("b.yaml", &yaml("b", "one"));
    let second = next(&mut pods).await;
    assert!(summary(&second) == "a-n=one b-n=one" && Arc::ptr_eq(&first[0], &second[0]));

    fs::rename(machine.file("b.yaml"), machine.file("b.yaml~")).unwrap();
    machine.write("b.yaml", &yaml("b", "two"));
    assert_eq!(summary(&next(&mut pods).await), "a-n=one b-n=two");
    fs::rename(machine.manifests(), machine.0.path().join("away")).unwrap();
    assert_eq!(next(&mut pods).await, []);
}

#[tokio::test]
async fn a_half_written_file_waits_for_its_writer() {
    let machine = Machine::new();
    machine.write("a.yaml", &yaml("a", "one"));
    let mut pods = watch_path(machine.manifests(), NEVER, machine.host());
    next(&mut pods).await;

    let mut file = File::create(machine.file("a.yaml")).unwrap();
    file.write_all(yaml("a", "tw").trim_end().as_bytes()).unwrap();
    machine.write("b.yaml", &yaml("b", "one"));
    assert_eq!(summary(&next(&mut pods).await), "a-n=one b-n=one");
    file.write_all(b"o\n").unwrap();
    drop(file);
    assert_eq!(summary(&next(&mut pods).await), "a-n=two b-n=one");
}

#[tokio::test]
async fn a_single_file_is_followed_through_replacement() {
    let machine = Machine::new();
    machine.write("a.yaml", &yaml("a", "one"));
    machine.write("new.yaml", &yaml("a", "two"));
    let mut pods = watch_path(machine.file("a.yaml"), NEVER, machine.host());
    assert_eq!(summary(&next(&mut pods).await), "a-n=one");
    fs::rename(machine.file("new.yaml"), machine.file("a.yaml")).unwrap();
    assert_eq!(summary(&next(&mut pods).await), "a-n=two");
}

#[tokio::test]
async fn the_poll_finds_a_change_behind_a_link() {
    let machine = Machine::new();
    let target = machine.0.path().join("target");
    fs::write(&target, yaml("a", "one")).unwrap();
    std::os::unix::fs::symlink(&target, machine.file("a.yaml")).unwrap();
    let mut pods = watch_path(machine.manifests(), OFTEN, machine.host());
    assert_eq!(summary(&next(&mut pods).await), "a-n=one");
    fs::write(&target, yaml("a", "two")).unwrap();
    assert_eq!(summary(&next(&mut pods).await), "a-n=two");
}

fn answer(head: &str, body: &str) -> String {
    format!("HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

/// Serves these answers in turn, and then gives the requests.
async fn serve(answers: Vec<String>) -> (String, tokio::task::JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/pods?key=1", listener.local_addr().unwrap());
    let server = async move {
        let mut requests = Vec::new();
        for answer in answers {
            let mut socket = BufReader::new(listener.accept().await.unwrap().0);
            let mut request = String::new();
            while socket.read_line(&mut request).await.unwrap() > 2 {}
            requests.push(request);
            // A client may hang up on an answer that is too long.
            drop(socket.write_all(answer.as_bytes()).await);
        }
        requests
    };
    (url, tokio::spawn(server))
}

#[tokio::test]
async fn a_url_keeps_its_last_good_pods_through_failures_and_restarts() {
    let machine = Machine::new();
    let answers = [
        answer("503 Busy", ""),
        answer("200 OK", &yaml("a", "one")),
        answer("404 Gone", ""),
        answer("200 OK", "{broken"),
        answer("200 OK", &yaml("a", "cut")).replace("cut\n", "c"),
        answer("200 OK", &yaml("a", "two")),
        answer("500 Down", ""),
        answer("200 OK", ""),
    ];
    let (url, _server) = serve(answers.into()).await;
    let mut pods = watch_url(ManifestUrl::new(&url, &[]).unwrap(), OFTEN, machine.host());
    assert_eq!(summary(&next(&mut pods).await), "a-n=one");
    assert_eq!(summary(&next(&mut pods).await), "a-n=two");

    let mut restarted = watch_url(ManifestUrl::new(&url, &[]).unwrap(), OFTEN, machine.host());
    assert_eq!(summary(&next(&mut restarted).await), "a-n=two");
    assert_eq!(next(&mut restarted).await, []);
}

#[tokio::test]
async fn headers_go_only_to_their_own_server_and_last_modified_keeps_a_uid() {
    let machine = Machine::new();
    let page = answer("200 OK\r\nLast-Modified: Mon, 01 Jan 2001 00:00:00 GMT", &yaml("a", "one"));
    let (other_url, other) = serve(vec![page]).await;
    let hops = ["/moved", &other_url].map(|location| answer(&format!("302 Found\r\nLocation: {location}"), ""));
    let (url, own) = serve(hops.into()).await;

    let annotations = [(SOURCE_ANNOTATION, "http"), (SEEN_ANNOTATION, "2002-01-01T00:00:00Z")];
    let annotations = annotations.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let running =
        vec![RunningSandbox { namespace: "default".into(), name: "a-n".into(), uid: "stock".into(), annotations }];
    let url = ManifestUrl::new(&url, &[("X-Token".into(), "t".into())]).unwrap();
    let mut pods = watch_url(url, NEVER, Host { running, ..machine.host() });
    assert_eq!(next(&mut pods).await[0].uid(), "stock");

    let own = own.await.unwrap();
    assert!(own[0].starts_with("GET /pods?key=1 ") && own[1].starts_with("GET /moved "), "{own:?}");
    assert!(own.iter().all(|request| request.contains("x-token: t\r\n")));
    assert!(!other.await.unwrap()[0].contains("x-token"));
}

#[tokio::test]
async fn an_answer_past_the_limit_is_refused() {
    let (url, _server) = serve(vec![answer("200 OK", &" ".repeat(11 << 20))]).await;
    let failure = Fetcher::new(url.parse().unwrap(), HeaderMap::new()).fetch().await.err();
    assert_eq!(failure.as_deref(), Some("larger than the limit of 10 MiB"));
}

#[tokio::test(start_paused = true)]
async fn a_mute_server_is_given_up_on() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let failure = Fetcher::new(url.parse().unwrap(), HeaderMap::new()).fetch().await.err();
    assert_eq!(failure.as_deref(), Some("no complete answer within 10s"));
}

#[test]
fn redirects_resolve_and_never_leave_https() {
    let from = "https://a.test/b/c?d".parse().unwrap();
    for (location, expected) in [
        ("/e", Ok("https://a.test/e")),
        ("e?f", Ok("https://a.test/b/e?f")),
        ("//g.test/e", Ok("https://g.test/e")),
        ("http://a.test/e", Err("redirected from https to http")),
    ] {
        let to = redirect(&from, location).map(|uri| uri.to_string()).map_err(|error| error.to_string());
        assert_eq!(to.as_deref().map_err(String::as_str), expected);
    }
}

#[test]
fn a_url_or_header_that_cannot_be_sent_is_refused_at_once() {
    let error = |url, value: &str| ManifestUrl::new(url, &[("A".into(), value.into())]).err();
    assert_eq!(error("ftp://a.test/", "b"), Some(UrlError::Url));
    assert_eq!(error("http://a.test/", "b\r\nC: d"), Some(UrlError::Header("A".into())));
}
