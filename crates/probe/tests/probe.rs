//! Probes and hooks against real servers on the loopback interface.
#![cfg(test)]

use std::{convert::Infallible, net::Ipv4Addr, sync::Arc, time::Duration};

use bytes::Bytes;
use ferrolet_backend::{api::Container, *};
use ferrolet_probe::{Outcome, Target, accepts, address};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use serde_json::{Value, from_value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    sync::mpsc,
    time::Instant,
};
use tokio_rustls::TlsAcceptor;

/// Takes a command's first word for its exit code, and prints the rest.
struct Shell;

#[async_trait]
impl NodeBackend for Shell {
    async fn describe(&self) -> Result<NodeDescription> {
        Err(Error::Unsupported)
    }
}

#[async_trait]
impl ContainerRuntime for Shell {
    async fn start(&self, _: &ContainerSpec) -> Result<()> {
        Err(Error::Unsupported)
    }
    async fn stop(&self, _: &ContainerId, _: Duration) -> Result<()> {
        Err(Error::Unsupported)
    }
    async fn remove(&self, _: &ContainerId) -> Result<()> {
        Err(Error::Unsupported)
    }
    async fn observe(&self, _: &PodRef) -> Result<PodFacts> {
        Err(Error::Unsupported)
    }
    async fn pods(&self) -> Result<Vec<HeldPod>> {
        Err(Error::Unsupported)
    }
    async fn run(&self, _: &ContainerId, command: &[String], _: Option<Duration>) -> Result<RunOutcome> {
        match &*command[0] {
            "slow" => Ok(RunOutcome::TimedOut),
            "down" => Err(Error::Unavailable("no runtime".into())),
            "mute" => std::future::pending().await,
            code => Ok(RunOutcome::Exited { code: code.parse().unwrap(), output: command[1..].join(" ").into() }),
        }
    }
    async fn probe(&self, _: &ContainerId, kind: ProbeKind, _: &api::Probe) -> Result<bool> {
        Ok(kind == ProbeKind::Liveness)
    }
}

struct Fixture {
    id: ContainerId,
    container: Container,
    port: u16,
    requests: mpsc::UnboundedReceiver<(String, HeaderMap)>,
}

impl Fixture {
    /// A container whose port `web` serves [`answer`], under TLS if `protocols` are given.
    async fn serving(protocols: Option<&[&str]>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (tls, (seen, requests)) = (protocols.map(acceptor), mpsc::unbounded_channel());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let stream: Box<dyn Duplex> = match &tls {
                    Some(tls) => Box::new(tls.accept(stream).await.unwrap()),
                    None => Box::new(stream),
                };
                let seen = seen.clone();
                let service = hyper::service::service_fn(move |request: Request<Incoming>| {
                    seen.send((request.uri().to_string(), request.headers().clone())).unwrap();
                    answer(request)
                });
                tokio::spawn(async move {
                    auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
                });
            }
        });
        let env = json!([{"name": "WHO", "value": "me"}, {"name": "IP", "valueFrom": {}}]);
        let container = json!({"name": "app", "env": env, "ports": [{"name": "web", "containerPort": port}]});
        Self { id: "run".into(), container: from_value(container).unwrap(), port, requests }
    }

    fn target(&self) -> Target<'_> {
        let pod_ip = Some(Ipv4Addr::LOCALHOST.into());
        Target { runtime: &Shell, id: &self.id, container: &self.container, pod_ip, delegated: false }
    }

    async fn probe(&self, mut probe: Value) -> Outcome {
        probe.as_object_mut().unwrap().entry("timeoutSeconds").or_insert(json!(60));
        ferrolet_probe::probe(&self.target(), ProbeKind::Readiness, &from_value(probe).unwrap()).await
    }

    async fn hook(&self, handler: Value) -> Result<(), String> {
        ferrolet_probe::hook(&self.target(), &from_value(handler).unwrap()).await.map_err(|error| error.to_string())
    }
}

fn acceptor(protocols: &[&str]) -> TlsAcceptor {
    let made = rcgen::generate_simple_self_signed(["unrelated.example".to_owned()]).unwrap();
    let key = made.signing_key.serialize_der().try_into().unwrap();
    #[expect(deprecated, reason = "any provider serves a test")]
    let builder = rustls::ServerConfig::builder().with_no_client_auth();
    let mut config = builder.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
    config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
    Arc::new(config).into()
}

type Frames = StreamBody<stream::BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

async fn answer(request: Request<Incoming>) -> http::Result<Response<Frames>> {
    let body = |frames: Vec<Frame<Bytes>>| StreamBody::new(Box::pin(stream::iter(frames).map(Ok)) as _);
    let text = |text: &'static [u8]| Frame::data(Bytes::from_static(text));
    let (head, content) = request.into_parts();
    let response = Response::builder();
    match head.uri.path() {
        "/moved" => response.status(302).header("location", head.uri.query().unwrap()).body(body(vec![text(b"gone")])),
        "/loop" => response.status(307).header("location", "loop").body(body(vec![])),
        "/endless" => response.body(StreamBody::new(stream::repeat_with(move || Ok(text(&[0; 999]))).boxed())),
        "/mute" => std::future::pending().await,
        "/grpc.health.v1.Health/Check" => {
            let message: &[u8] = match &content.collect().await.unwrap().to_bytes()[7..] {
                b"" => b"\0\0\0\0\x02\x08\x01",
                b"sick" => b"\0\0\0\0\x02\x08\x02",
                code => return response.header("grpc-status", code).header("grpc-message", "a%20b").body(body(vec![])),
            };
            let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            response.body(body(vec![text(message), Frame::trailers(trailers)]))
        }
        status => response.status(&status[1..]).body(body(vec![])),
    }
}

fn failed(message: &str) -> Outcome {
    Outcome::Failed(message.into())
}

#[tokio::test]
async fn http_statuses_and_redirects() {
    let fixture = Fixture::serving(None).await;
    let base = format!("http://127.0.0.1:{}", fixture.port);
    for (path, expected) in [
        ("200", Outcome::Passed),
        ("/endless", Outcome::Passed),
        ("/400", failed("HTTP probe failed with statuscode: 400")),
        ("/moved?/204", Outcome::Passed),
        (&format!("/moved?{base}/503"), failed("HTTP probe failed with statuscode: 503")),
        ("/moved?http://localhost:0/", Outcome::Warning("Probe terminated redirects, Response body: gone".into())),
        ("/loop", failed(&format!("Get \"{base}/loop\": stopped after 10 redirects"))),
    ] {
        assert_eq!(fixture.probe(json!({"httpGet": {"port": "web", "path": path}})).await, expected, "{path}");
    }
    let late =
        format!("Get \"{base}/mute\": context deadline exceeded (Client.Timeout exceeded while awaiting headers)");
    let mute = json!({"httpGet": {"port": "web", "path": "/mute"}, "timeoutSeconds": 1});
    assert_eq!(fixture.probe(mute).await, failed(&late));
}

#[tokio::test]
async fn a_body_that_breaks_off_or_stalls_is_no_verdict_and_fails_no_hook() {
    let fixture = Fixture::serving(None).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let action = json!({"httpGet": {"port": listener.local_addr().unwrap().port()}});
    let begin_reply = async || {
        let (mut stream, mut request) = (listener.accept().await.unwrap().0, Vec::new());
        while !request.ends_with(b"\r\n\r\n") {
            request.push(stream.read_u8().await.unwrap());
        }
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok").await.unwrap();
        stream
    };
    let break_off = async || drop(begin_reply().await);
    assert_eq!(tokio::join!(fixture.hook(action.clone()), break_off()).0, Ok(()));
    assert!(matches!(tokio::join!(fixture.probe(action.clone()), break_off()).0, Outcome::Error(_)));

    let mut hasty = action;
    hasty["timeoutSeconds"] = json!(3);
    let (outcome, _open) = tokio::join!(fixture.probe(hasty), begin_reply());
    assert!(matches!(&outcome, Outcome::Error(cause) if cause.contains("while reading body")), "{outcome:?}");
}

#[tokio::test]
async fn too_many_headers_are_refused() {
    let headers = Vec::from_iter((0..24_576).map(|index| json!({"name": format!("h{index}"), "value": ""})));
    let probe = json!({"httpGet": {"port": "web", "path": "/200", "httpHeaders": headers}});
    assert_eq!(Fixture::serving(None).await.probe(probe).await, failed("more than 1000 headers"));
}

#[tokio::test]
async fn http_headers_have_defaults_that_the_pod_can_change() {
    let mut fixture = Fixture::serving(None).await;
    let own = [("host", "shop"), ("Accept", ""), ("User-Agent", "mine"), ("X-A", "1"), ("X-A", "2")];
    let defaults =
        format!("accept: */*, connection: close, host: 127.0.0.1:{}, user-agent: kube-probe/1.34", fixture.port);
    for (headers, expected) in
        [(&own[..0], &*defaults), (&own, "connection: close, host: shop, user-agent: mine, x-a: 1, x-a: 2")]
    {
        let headers: Vec<_> = headers.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        fixture.probe(json!({"httpGet": {"port": "web", "path": "/200?a=b c", "httpHeaders": headers}})).await;
        let (uri, headers) = fixture.requests.recv().await.unwrap();
        let mut lines: Vec<_> =
            headers.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
        lines.sort();
        assert_eq!((&*uri, &*lines.join(", ")), ("/200?a=b%20c", expected));
    }
}

#[tokio::test]
async fn https_takes_any_certificate_and_either_version() {
    for protocols in [&[][..], &["http/1.1"], &["h2"]] {
        let fixture = Fixture::serving(Some(protocols)).await;
        let probe = json!({"httpGet": {"port": "web", "path": "/moved?500", "scheme": "HTTPS"}});
        assert_eq!(fixture.probe(probe).await, failed("HTTP probe failed with statuscode: 500"));
    }
}

#[tokio::test]
async fn only_a_hook_falls_back_to_http_and_then_without_authorization() {
    let mut fixture = Fixture::serving(None).await;
    let headers = json!([{"name": "Authorization", "value": "secret"}]);
    let action = json!({"httpGet": {"port": "web", "path": "/500", "scheme": "HTTPS", "httpHeaders": headers}});
    let url = format!("https://127.0.0.1:{}/500", fixture.port);
    let refusal = format!("Get \"{url}\": http: server gave HTTP response to HTTPS client");
    assert_eq!(fixture.probe(action.clone()).await, failed(&refusal));
    assert_eq!(fixture.hook(action).await, Ok(()));
    let (_, headers) = fixture.requests.recv().await.unwrap();
    assert_eq!(headers["user-agent"], "kube-lifecycle/1.34");
    assert!(!headers.contains_key("authorization"));
}

#[tokio::test]
async fn grpc_passes_only_when_serving() {
    let fixture = Fixture::serving(None).await;
    for (service, expected) in [
        ("", Outcome::Passed),
        ("sick", failed("service unhealthy (responded with \"NOT_SERVING\")")),
        ("5", failed("error: health rpc probe failed: rpc error: code = NotFound desc = a b")),
        ("12", failed("error: this server does not implement the grpc health protocol (grpc.health.v1.Health): a b")),
    ] {
        assert_eq!(fixture.probe(json!({"grpc": {"port": fixture.port, "service": service}})).await, expected);
    }
}

#[tokio::test]
async fn tcp_needs_a_listener() {
    let fixture = Fixture::serving(None).await;
    let deaf = tokio::net::TcpSocket::new_v4().unwrap();
    deaf.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let deaf = deaf.local_addr().map(|address| (deaf, address)).unwrap();
    for (port, expected) in [
        (json!("web"), Outcome::Passed),
        (json!(deaf.1.port()), failed(&format!("dial tcp {}: connect: connection refused", deaf.1))),
        (json!("other"), Outcome::Error("port \"other\" not found".into())),
        (json!(70000), Outcome::Error("invalid port number: 70000".into())),
    ] {
        assert_eq!(fixture.probe(json!({"tcpSocket": {"port": port}})).await, expected);
    }
    let probe = from_value(json!({"tcpSocket": {"port": "web"}})).unwrap();
    assert!(accepts(address(&fixture.target(), &probe).unwrap()).await);
    assert!(!accepts(deaf.1).await);
    assert_eq!(address(&Target { delegated: true, ..fixture.target() }, &probe), None);
    assert_eq!(address(&Target { pod_ip: None, ..fixture.target() }, &probe), None);
}

#[tokio::test(start_paused = true)]
async fn commands_and_sleeps() {
    let fixture = Fixture::serving(None).await;
    for (command, expected) in [
        (json!(["0"]), Outcome::Passed),
        (json!(["1", "$(WHO)", "[$(IP)]", "$(OTHER)"]), failed("me [] $(OTHER)")),
        (json!(["1", "x".repeat(20_000)]), failed(&"x".repeat(10_240))),
        (json!(["slow", "job"]), failed("command timed out: \"slow job\" timed out after 1m0s")),
        (json!(["down"]), Outcome::Error("no runtime".into())),
        (json!(["mute"]), Outcome::Error("the runtime did not answer".into())),
    ] {
        assert_eq!(fixture.probe(json!({"exec": {"command": command}})).await, expected);
    }
    let failing = fixture.hook(json!({"exec": {"command": ["3", "$(WHO)"]}})).await;
    assert_eq!(failing.unwrap_err(), "command '3 $(WHO)' exited with 3: $(WHO)");
    let began = Instant::now();
    assert_eq!(fixture.hook(json!({"sleep": {"seconds": 7}})).await, Ok(()));
    assert_eq!(began.elapsed(), Duration::from_secs(7));
}

#[tokio::test]
async fn a_runtime_may_answer_probes_itself() {
    let fixture = Fixture::serving(None).await;
    let target = Target { delegated: true, ..fixture.target() };
    let probe = from_value(json!({"httpGet": {"port": "other"}})).unwrap();
    assert_eq!(ferrolet_probe::probe(&target, ProbeKind::Liveness, &probe).await, Outcome::Passed);
    assert!(matches!(ferrolet_probe::probe(&target, ProbeKind::Startup, &probe).await, Outcome::Failed(_)));
}
