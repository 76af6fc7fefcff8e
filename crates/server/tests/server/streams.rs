//! Upgraded connections, served here or relayed.

use ferrolet_backend::Duplex;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    fixture::{Headers, Node, ask, send, skip_minutes},
    node::Able,
};

const EXEC: &str = "GET /exec/default/web/main?command=a&command=b+c&output=1";
const WEBSOCKET: Headers<'static> = &[
    ("authorization", "Bearer secret"),
    ("connection", "Upgrade"),
    ("upgrade", "websocket"),
    ("sec-websocket-version", "13"),
    ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
    ("sec-websocket-protocol", "channel.k8s.io"),
];
const SWITCHING: &str = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";

async fn exec(node: &Node) -> impl Duplex {
    let response = send(node.admin().await, EXEC, WEBSOCKET).await.unwrap();
    assert_eq!(response.headers()["upgrade"], "websocket");
    TokioIo::new(hyper::upgrade::on(response).await.unwrap())
}

/// A node that relays to the returned listener.
async fn relaying() -> (Node, TcpListener) {
    let runtime = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/exec/token", runtime.local_addr().unwrap());
    (Node::start(Able(Some(url)), |_| {}).await, runtime)
}

/// Takes one request, answers it, and gives its text.
async fn answer(runtime: &TcpListener, answer: &str) -> (TcpStream, String) {
    let (mut socket, _) = runtime.accept().await.unwrap();
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        request.push(socket.read_u8().await.unwrap().into());
    }
    socket.write_all(answer.as_bytes()).await.unwrap();
    (socket, request)
}

#[tokio::test]
async fn a_command_is_served_even_after_another_has_panicked() {
    let node = Node::start(Able::default(), |_| {}).await;
    assert!(send(node.admin().await, "GET /exec/default/web/main?command=panic&output=1", WEBSOCKET).await.is_err());
    let mut frames = [0; 15];
    exec(&node).await.read_exact(&mut frames).await.unwrap();
    assert_eq!(&frames, b"\x82\x01\x01\x82\x06\x01a+b c\x88\x02\x03\xe8");
}

#[tokio::test]
async fn a_relay_passes_bytes_and_a_half_close_but_no_credentials() {
    let (node, runtime) = relaying().await;
    let eager = format!("{SWITCHING}early ");
    let (mut client, (mut server, request)) = tokio::join!(exec(&node), answer(&runtime, &eager));
    assert!(request.starts_with("GET /exec/token HTTP/1.1\r\n") && request.contains("channel.k8s.io"), "{request}");
    assert!(!request.contains("secret"));

    let mut heard = String::new();
    client.write_all(b"input ").await.unwrap();
    client.shutdown().await.unwrap();
    server.read_to_string(&mut heard).await.unwrap();
    server.write_all(b"late").await.unwrap();
    drop(server);
    client.read_to_string(&mut heard).await.unwrap();
    assert_eq!(heard, "input early late");
}

#[tokio::test]
async fn an_idle_relay_is_closed() {
    let (node, runtime) = relaying().await;
    let (mut client, (mut server, _)) = tokio::join!(exec(&node), answer(&runtime, SWITCHING));
    server.write_all(b"x").await.unwrap();
    client.read_u8().await.unwrap();
    skip_minutes(4 * 60).await;
    assert_eq!(server.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_runtimes_refusal_or_failure_reaches_the_client() {
    let (node, runtime) = relaying().await;
    assert_eq!(node.ask(EXEC).await, "400 Upgrade request required");
    let attempt = async || ask(node.admin().await, EXEC, WEBSOCKET).await;
    let (refused, _) = tokio::join!(attempt(), answer(&runtime, "HTTP/1.1 403 No\r\nContent-Length: 2\r\n\r\nno"));
    assert_eq!(refused, "403 no");
    let (failed, ()) = tokio::join!(attempt(), async { drop(answer(&runtime, "").await) });
    let status: serde_json::Value = serde_json::from_str(failed.strip_prefix("502 ").unwrap()).unwrap();
    assert!(status["message"].as_str().unwrap().starts_with("cannot reach the runtime's streaming server"));
    assert!(!failed.contains("token"));
}
