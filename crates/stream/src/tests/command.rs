//! Exec and attach.

use std::{future::pending, io, time::Duration};

use ferrolet_backend::{Duplex, Error, Result, Stdio, StreamChoice, TerminalSize};
use futures_util::FutureExt;
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, duplex},
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, timeout},
};

use super::{PIPE, SpdyClient, data, negotiate, websocket_client};
use crate::{
    Command, Purpose, status,
    terminal::SizeReader,
    wire::{CREATION_TIMEOUT, Outgoing},
};

const ALL: StreamChoice = StreamChoice { stdin: true, stdout: true, stderr: true, tty: false };
const TERMINAL: StreamChoice = StreamChoice { stdin: true, stdout: true, stderr: false, tty: true };
const SUCCESS: &str = r#"{"metadata":{},"status":"Success"}"#;

type Served = JoinHandle<io::Result<()>>;

fn serve<F: Future<Output = Result<i32>> + Send + 'static>(
    (upgrade, protocol): (&str, &str),
    choice: StreamChoice,
    connection: Box<dyn Duplex>,
    work: impl FnOnce(Stdio) -> F,
) -> Served {
    let (command, stdio) = Command::new(&negotiate(upgrade, protocol, Purpose::Command).unwrap(), choice);
    tokio::spawn(command.serve(connection, work(stdio).boxed()))
}

/// Opens the error stream as 1, stdin as 3, stdout as 5, and stderr or resize as 7.
async fn spdy<F: Future<Output = Result<i32>> + Send + 'static>(
    choice: StreamChoice,
    work: impl FnOnce(Stdio) -> F,
) -> (SpdyClient, Served) {
    let (mut client, connection) = SpdyClient::new();
    let served = serve(("SPDY/3.1", "v4.channel.k8s.io"), choice, connection, work);
    for (stream, name) in [(1, "error"), (3, "stdin"), (5, "stdout"), (7, if choice.tty { "resize" } else { "stderr" })]
    {
        client.open(stream, &[("streamtype", name)]).await;
    }
    (client, served)
}

/// Reads its input to the end, and repeats it in capitals.
async fn shout(stdio: Stdio) -> Result<i32> {
    let mut text = String::new();
    stdio.stdin.unwrap().read_to_string(&mut text).await?;
    stdio.stdout.unwrap().write_all(text.to_uppercase().as_bytes()).await?;
    stdio.stderr.unwrap().write_all(b"done").await?;
    Ok(0)
}

#[tokio::test(start_paused = true)]
async fn spdy_carries_input_output_pings_and_the_status() {
    let (mut client, served) = spdy(ALL, shout).await;
    client.send(|frames| frames.data(3, b"he", false).ping(9).open(9, &[("streamtype", "stdout")])).await;
    client.expect(&[Outgoing::Ping(9), Outgoing::Refuse(9)]).await;
    client.send(|frames| frames.data(3, b"llo", true)).await;
    client.expect(&[data(5, "HELLO"), data(7, "done"), data(1, SUCCESS)]).await;
    client.expect(&[5, 7, 1].map(Outgoing::End)).await;
    drop(client);
    served.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_last_terminal_size_arrives_even_if_the_backend_is_slow() {
    let (mut client, _served) = spdy(TERMINAL, async |stdio| {
        stdio.stdin.unwrap().read_u8().await?;
        let mut sizes = stdio.terminal.unwrap();
        while sizes.recv().await != Some(TerminalSize { width: 99, height: 24 }) {}
        Ok(0)
    })
    .await;
    for width in 0..100 {
        client.send(|frames| frames.data(7, format!("{{\"Width\":{width},\"Height\":24}}\n").as_bytes(), false)).await;
        tokio::task::yield_now().await;
    }
    client.send(|frames| frames.data(3, b"x", false)).await;
    client.expect(&[data(1, SUCCESS)]).await;
}

#[test]
fn terminal_sizes_may_be_cut_anywhere() {
    let text = br#"{"Width":1,"Height":2} {"width":300,"height":40}"#;
    for cut in 0..text.len() {
        let mut reader = SizeReader::default();
        reader.read(&text[..cut]).unwrap();
        assert_eq!(reader.read(&text[cut..]).unwrap(), Some(TerminalSize { width: 300, height: 40 }));
    }
    assert!(SizeReader::default().read(br#"{"Width":-1}"#).is_err());
    assert!(SizeReader::default().read(&[b"{", &[b' '; 5000][..]].concat()).is_err());
}

#[tokio::test(start_paused = true)]
async fn a_client_that_opens_too_few_streams_is_dropped() {
    let (mut client, connection) = SpdyClient::new();
    let (served, start) = (serve(("SPDY/3.1", "v4.channel.k8s.io"), ALL, connection, shout), Instant::now());
    client.open(1, &[("streamtype", "error")]).await;
    assert_eq!(served.await.unwrap().unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert_eq!(start.elapsed(), CREATION_TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn a_command_gets_the_last_input_of_a_client_that_left_and_is_then_dropped() {
    let (report, reported) = oneshot::channel();
    let (mut client, served) = spdy(ALL, async |stdio| {
        let mut text = String::new();
        stdio.stdin.unwrap().read_to_string(&mut text).await?;
        report.send(text).unwrap();
        pending().await
    })
    .await;
    client.send(|frames| frames.data(3, b"bye", false)).await;
    drop(client);
    served.await.unwrap().unwrap();
    assert_eq!(reported.await.unwrap(), "bye");
}

#[tokio::test(start_paused = true)]
async fn output_waits_for_a_slow_client_and_none_is_lost() {
    const TOTAL: usize = 4 << 20;
    let (written, mut was_written) = oneshot::channel();
    let (mut client, _served) = spdy(ALL, async |stdio| {
        stdio.stdout.unwrap().write_all(&vec![7; TOTAL]).await?;
        written.send(()).unwrap();
        Ok(0)
    })
    .await;
    assert!(timeout(Duration::from_hours(1), &mut was_written).await.is_err());
    let mut total = 0;
    while let Outgoing::Data(5, data) = client.next().await {
        total += data.len();
    }
    assert_eq!(total, TOTAL);
}

#[tokio::test(start_paused = true)]
async fn input_waits_for_a_slow_command_and_a_client_that_leaves_meanwhile_is_noticed() {
    let (mut client, served) = spdy(ALL, async |stdio| {
        let _unread = stdio;
        pending().await
    })
    .await;
    let flood = client.send(|frames| frames.data(3, &vec![0; 1 << 20], false));
    assert!(timeout(Duration::from_mins(1), flood).await.is_err());
    drop(client);
    assert_eq!(
        timeout(Duration::from_mins(1), served).await.unwrap().unwrap().unwrap_err().kind(),
        io::ErrorKind::BrokenPipe
    );
}

#[tokio::test(start_paused = true)]
async fn websocket_version_5_closes_the_input() {
    let (client, connection) = duplex(PIPE);
    let served = serve(("websocket", "v5.channel.k8s.io"), ALL, Box::new(connection), shout);
    let said = websocket_client(client, &["\0he", "", "\x09lost", "\0llo", "\u{ff}\0"]).await;
    assert_eq!(said, ["\x01", "\x01HELLO", "\x02done", &format!("\x03{SUCCESS}")]);
    served.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_oldest_base64_protocol_reports_errors_as_text() {
    let (client, connection) = duplex(PIPE);
    serve(("websocket", "base64.channel.k8s.io"), TERMINAL, Box::new(connection), async |stdio| {
        let byte = stdio.stdin.unwrap().read_u8().await?;
        stdio.stdout.unwrap().write_all(&[byte; 3]).await?;
        Err(Error::failed("no"))
    });
    // "a" goes in. "aaa" and "Internal error occurred: no" come out.
    assert_eq!(websocket_client(client, &["0YQ=="]).await, ["1", "1YWFh", "3SW50ZXJuYWwgZXJyb3Igb2NjdXJyZWQ6IG5v"]);
}

#[test]
fn exit_codes_are_reported_as_each_version_expects() {
    assert_eq!(status::report(&Ok(0), 3), "");
    assert_eq!(status::report(&Ok(7), 3), "command terminated with non-zero exit code: 7");
    for (code, shown) in [(7, "7"), (-1, "255"), (256, "255")] {
        let status: Value = serde_json::from_str(&status::report(&Ok(code), 4)).unwrap();
        assert_eq!(status["reason"], "NonZeroExitCode");
        assert_eq!(status["details"]["causes"][0]["message"], shown);
    }
}
