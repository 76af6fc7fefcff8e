use std::{future::pending, time::Duration};

use futures_util::{StreamExt, stream};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    task::JoinHandle,
};

use crate::{CallError, Code, Router, Socket, Status};

const LIMIT: Duration = Duration::from_secs(60);

crate::calls! {
    "test.Words" {
        Echo(String) -> String;
        Count(u32) -> u32;
    }
}

fn serve() -> (Socket, JoinHandle<()>, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let echo = |word: String| async move {
        match &*word {
            "hang" => pending().await,
            "refuse" => Err(Status::aborted("100% busy")),
            _ => Ok(word),
        }
    };
    let router = Router::default()
        .unary(echo)
        .streaming(|last: u32| stream::iter((1..=last).map(Ok)))
        .encoded("/test.Words/Babble", |_| stream::iter([Ok(vec![0xff; 3])]).boxed())
        .alias("/old.Words/Echo", "/test.Words/Echo");
    let server = tokio::spawn(router.serve(UnixListener::bind(&path).unwrap()));
    (Socket::new(path.to_str().unwrap()), server, directory)
}

#[tokio::test]
async fn answers_and_refusals_arrive() {
    let (socket, _server, _directory) = serve();
    let long = "word".repeat(100_000);
    assert_eq!(socket.call(long.clone(), LIMIT).await.unwrap(), long);
    assert_eq!(socket.call_at("/old.Words/Echo", "a".to_owned(), LIMIT).await.unwrap(), "a");
    let refusal = socket.call("refuse".to_owned(), LIMIT).await.unwrap_err();
    assert_eq!(refusal.to_string(), "rpc error: code = Aborted desc = 100% busy");
    assert!(socket.call_at("/test.Words/Sing", 1, LIMIT).await.unwrap_err().is(Code::Unimplemented));

    let mut numbers = socket.stream(2).await.unwrap();
    for expected in [Some(1), Some(2), None] {
        assert_eq!(numbers.next().await.unwrap(), expected);
    }
}

#[tokio::test]
async fn silence_nonsense_and_absence_are_no_answer() {
    let (socket, server, _directory) = serve();
    let silence = socket.call("hang".to_owned(), Duration::from_millis(50)).await;
    let nonsense = socket.call_at("/test.Words/Babble", String::new(), LIMIT).await;
    server.abort();
    assert!(server.await.is_err());
    for outcome in [silence, nonsense, socket.call(String::new(), LIMIT).await] {
        assert!(matches!(&outcome, Err(CallError::NoAnswer(why)) if why.contains("/socket")), "{outcome:?}");
    }
}

#[tokio::test]
async fn a_path_is_taken_as_the_authority() {
    let (socket, _server, _directory) = serve();
    let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
        [&[0, 0, payload.len().try_into().unwrap(), kind, flags, 0, 0, 0, stream], payload].concat()
    };
    let mut client = UnixStream::connect(socket.to_string()).await.unwrap();
    client.write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, &[])].concat()).await.unwrap();
    // The second request names both values by their places in the table.
    let first = b"\x83\x86\x44\x10/test.Words/Echo\x41\x0b/run/a.sock";
    for (stream, headers, word) in [(1, &first[..], b"one"), (3, b"\x83\x86\xbf\xbe", b"two")] {
        let message = [b"\0\0\0\0\x05\x0a\x03", &word[..]].concat();
        client.write_all(&[frame(1, 4, stream, headers), frame(0, 1, stream, &message)].concat()).await.unwrap();
        let mut heard = Vec::new();
        while !heard.windows(3).any(|part| part == word) {
            assert_ne!(tokio::time::timeout(LIMIT, client.read_buf(&mut heard)).await.unwrap().unwrap(), 0);
        }
    }
}
