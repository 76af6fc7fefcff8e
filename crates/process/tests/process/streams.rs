use std::time::Duration;

use ferrolet_backend::{ContainerRuntime, NodeBackend, RunOutcome, Stdio, TerminalSize};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    sync::mpsc,
};

use crate::node::*;

struct Client {
    stdin: DuplexStream,
    stdout: DuplexStream,
    stderr: DuplexStream,
    sizes: mpsc::Sender<TerminalSize>,
}

impl Client {
    fn new(terminal: bool) -> (Self, Stdio) {
        let [(stdin, input), (stdout, output), (stderr, errors)] = [(); 3].map(|()| duplex(4 << 20));
        let (sizes, resizes) = mpsc::channel(4);
        let stdio = Stdio {
            stdin: Some(Box::new(input)),
            stdout: Some(Box::new(output)),
            stderr: Some(Box::new(errors)),
            terminal: terminal.then_some(resizes),
        };
        (Self { stdin, stdout, stderr, sizes }, stdio)
    }

    async fn type_in(&mut self, text: &str) {
        self.stdin.write_all(text.as_bytes()).await.unwrap();
    }

    async fn expect(&mut self, text: &str) {
        let mut seen = Vec::new();
        while !seen.ends_with(text.as_bytes()) {
            let byte = self.stdout.read_u8().await;
            seen.push(byte.unwrap_or_else(|_| panic!("{text:?} is not in {:?}", String::from_utf8_lossy(&seen))));
        }
    }
}

async fn rest(stream: &mut DuplexStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).await.unwrap();
    text
}

pub async fn exec_carries_streams_and_the_code() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let target = node.start("a", "sleep 60", json!({})).await;
    let ((mut client, stdio), text) = (Client::new(false), "line\n".repeat(400_000));
    client.type_in(&text).await;
    client.stdin.shutdown().await.unwrap();
    let command = shell("cat; echo $HOSTNAME > /dev/stderr; sleep 100 & exit 9");
    assert_eq!(node.runtime.exec(&target, &command, stdio).await, Ok(9));
    assert!(rest(&mut client.stdout).await == text);
    assert_eq!(rest(&mut client.stderr).await, "pod-a\n");

    assert_eq!(node.runtime.exec(&target, &shell("cat; seq 100000"), Stdio::default()).await, Ok(0));
    for command in [&["no-such-program".to_owned()][..], &[]] {
        assert!(node.runtime.exec(&target, command, Stdio::default()).await.is_err());
    }
}

pub async fn exec_has_a_terminal_that_follows_the_window() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let target = node.start("a", "sleep 60", json!({})).await;
    let (mut client, stdio) = Client::new(true);
    client.sizes.send(TerminalSize { width: 80, height: 24 }).await.unwrap();
    let command =
        shell(r#"tty; stty size; until [ "$(stty size)" = "50 132" ]; do sleep 0.01; done; echo wide; exec cat"#);
    let (code, ()) = tokio::join!(node.runtime.exec(&target, &command, stdio), async {
        client.expect("/dev/pts/0\r\n24 80\r\n").await;
        client.sizes.send(TerminalSize { width: 132, height: 50 }).await.unwrap();
        client.expect("wide\r\n").await;
        client.type_in("hi\n").await;
        client.expect("hi\r\nhi\r\n").await;
        client.type_in("\x03").await;
    });
    assert_eq!(code, Ok(130));
}

pub async fn a_probe_is_killed_at_its_limit() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let target = node.start("a", "sleep 60", json!({})).await;
    let outcome = node.runtime.run(&target.id, &shell("echo second >&2; echo first; exit 1"), None).await;
    assert_eq!(outcome, Ok(RunOutcome::Exited { code: 1, output: b"first\nsecond\n".into() }));
    let (sleep, argument) = unique_sleep();
    let outcome = node.runtime.run(&target.id, &shell(&format!("{sleep}; :")), Some(Duration::from_millis(200))).await;
    assert_eq!(outcome, Ok(RunOutcome::TimedOut));
    until(|| processes_with(&argument).is_empty()).await;
    assert!(node.facts(&target).await.is_running());
}

pub async fn attach_feeds_input_once() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let target = node.start("a", "tr a-z A-Z; echo end >&2", json!({"stdin": true, "stdinOnce": true})).await;
    let (mut client, stdio) = Client::new(false);
    client.type_in("shout\n").await;
    client.stdin.shutdown().await.unwrap();
    node.runtime.attach(&target, stdio).await.unwrap();
    assert_eq!((&*rest(&mut client.stdout).await, &*rest(&mut client.stderr).await), ("SHOUT\n", "end\n"));
    assert_eq!(node.exit(&target).await.code, 0);

    // A client that just goes away ends the input too.
    let target = node.start("b", "cat", json!({"stdin": true, "stdinOnce": true})).await;
    let (mut client, stdio) = Client::new(false);
    client.type_in("echo\n").await;
    tokio::select! {
        ended = node.runtime.attach(&target, stdio) => panic!("{ended:?}"),
        () = client.expect("echo\n") => {}
    }
    assert_eq!(node.exit(&target).await.code, 0);
}

pub async fn a_terminal_outlives_the_supervisor() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let script = r#"while read word; do echo "$word on $(tty)"; done"#;
    let target = node.start("a", script, json!({"stdin": true, "tty": true})).await;
    for word in ["before", "after"] {
        let answer = format!("{word} on /dev/pts/0");
        loop {
            let (mut client, stdio) = Client::new(true);
            client.type_in(&format!("{word}\n")).await;
            tokio::select! {
                biased;
                refused = node.runtime.attach(&target, stdio) => assert!(refused.is_err() && word == "after"),
                () = client.expect(&answer) => break,
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        node.until_logged(&target, &answer).await;
        scratch.kill_supervisor();
    }
    assert!(node.facts(&target).await.is_running());
}

pub async fn a_port_is_forwarded() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let target = node.start("a", "sleep 60", json!({})).await;
    // Pods share the host's ports, so this is as good as the container's own.
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    node.runtime.port_forward(&target.pod, port).await.unwrap().write_u8(7).await.unwrap();
    assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), 7);
    node.runtime.stop(&target.id, Duration::ZERO).await.unwrap();
    assert!(node.runtime.port_forward(&target.pod, port).await.is_err());
}
