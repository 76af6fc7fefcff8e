//! Whole sessions over in-memory pipes, on a paused clock.

mod command;
mod forward;

use bytes::Bytes;
use ferrolet_backend::Duplex;
use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, protocol::Role},
};

use crate::{Handshake, HandshakeError, Purpose, spdy::tests::ClientFrames, splice, wire::Outgoing};

const PIPE: usize = 16 * 1024;

fn negotiate(upgrade: &str, protocols: &str, purpose: Purpose) -> Result<Handshake, HandshakeError> {
    let headers = [
        ("connection", "keep-alive, Upgrade"),
        ("upgrade", upgrade),
        ("x-stream-protocol-version", protocols),
        ("sec-websocket-protocol", protocols),
        ("sec-websocket-version", "13"),
        ("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ=="),
    ];
    let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    Handshake::negotiate(&HeaderMap::from_iter(headers), purpose)
}

struct SpdyClient {
    pipe: DuplexStream,
    frames: ClientFrames,
}

impl SpdyClient {
    fn new() -> (Self, Box<dyn Duplex>) {
        let (pipe, server) = duplex(PIPE);
        (Self { pipe, frames: ClientFrames::new() }, Box::new(server))
    }

    async fn send(&mut self, write: impl FnOnce(&mut ClientFrames) -> &mut ClientFrames) {
        self.pipe.write_all_buf(&mut write(&mut self.frames).bytes).await.unwrap();
    }

    async fn open(&mut self, stream: u32, headers: &[(&str, &str)]) {
        self.send(|frames| frames.open(stream, headers)).await;
        assert_eq!(self.next().await, Outgoing::Accept(stream));
    }

    async fn next(&mut self) -> Outgoing {
        let (word, flags_and_length) = (self.pipe.read_u32().await.unwrap(), self.pipe.read_u32().await.unwrap());
        let mut body = vec![0; flags_and_length as usize & 0xff_ffff];
        self.pipe.read_exact(&mut body).await.unwrap();
        let id = || u32::from_be_bytes(*body.first_chunk().unwrap());
        match word {
            0x8003_0002 => Outgoing::Accept(id()),
            0x8003_0003 => Outgoing::Refuse(id()),
            0x8003_0006 => Outgoing::Ping(id()),
            _ if flags_and_length == 0x0100_0000 => Outgoing::End(word),
            _ => Outgoing::Data(word, body.into()),
        }
    }

    async fn expect(&mut self, messages: &[Outgoing]) {
        for message in messages {
            assert_eq!(&self.next().await, message);
        }
    }
}

fn data(stream: u32, text: &str) -> Outgoing {
    Outgoing::Data(stream, Bytes::copy_from_slice(text.as_bytes()))
}

/// Sends `messages`, and gives all that the server says until it closes.
async fn websocket_client(pipe: DuplexStream, messages: &[&str]) -> Vec<String> {
    let mut socket = WebSocketStream::from_raw_socket(pipe, Role::Client, None).await;
    for message in messages {
        // Each character stands for one byte.
        let bytes: Vec<_> = message.chars().map(|character| u8::try_from(character).unwrap()).collect();
        socket.send(Message::binary(bytes)).await.unwrap();
    }
    let mut said = Vec::new();
    while let Some(message) = socket.next().await {
        match message.unwrap() {
            Message::Close(_) => {}
            message => said.push(message.into_data().iter().copied().map(char::from).collect()),
        }
    }
    said
}

#[test]
fn the_clients_first_known_protocol_wins() {
    let chosen = |upgrade, protocols, purpose| {
        let handshake = negotiate(upgrade, protocols, purpose).map_err(|error| error.status())?;
        let names = ["x-stream-protocol-version", "sec-websocket-protocol"];
        Ok(names.iter().find_map(|name| handshake.answer().get(*name)).map(|name| name.to_str().unwrap().to_owned()))
    };
    let cases = [
        (
            "SPDY/3.1",
            "v9.channel.k8s.io, v3.channel.k8s.io,v4.channel.k8s.io",
            Purpose::Command,
            Ok(Some("v3.channel.k8s.io")),
        ),
        ("SPDY/3.1", "portforward.k8s.io", Purpose::PortForward, Ok(Some("portforward.k8s.io"))),
        ("SPDY/3.1", "base64.channel.k8s.io", Purpose::Command, Err(StatusCode::FORBIDDEN)),
        ("SPDY/3.1", "", Purpose::Command, Err(StatusCode::BAD_REQUEST)),
        ("WebSocket", "v5.channel.k8s.io", Purpose::Command, Ok(Some("v5.channel.k8s.io"))),
        ("websocket", "v5.channel.k8s.io", Purpose::PortForward, Err(StatusCode::FORBIDDEN)),
        ("websocket", "", Purpose::Command, Ok(None)),
        ("h2c", "v4.channel.k8s.io", Purpose::Command, Err(StatusCode::BAD_REQUEST)),
    ];
    for (upgrade, protocols, purpose, expected) in cases {
        assert_eq!(chosen(upgrade, protocols, purpose), expected.map(|name| name.map(String::from)), "{protocols}");
    }
    // The example of RFC 6455.
    let handshake = negotiate("websocket", "", Purpose::Command).unwrap();
    assert_eq!(handshake.answer()["sec-websocket-accept"], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
}

#[tokio::test(start_paused = true)]
async fn a_splice_keeps_a_half_close_in_either_direction() {
    for client_first in [true, false] {
        let ((client, near), (far, server)) = (duplex(PIPE), duplex(PIPE));
        let (mut first, mut second) = if client_first { (client, server) } else { (server, client) };
        let (spliced, ()) = tokio::join!(splice(Box::new(near), Box::new(far)), async {
            let mut heard = String::new();
            first.write_all(b"question ").await.unwrap();
            first.shutdown().await.unwrap();
            second.read_to_string(&mut heard).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_hours(1)).await;
            second.write_all(b"answer").await.unwrap();
            drop(second);
            first.read_to_string(&mut heard).await.unwrap();
            assert_eq!(heard, "question answer");
        });
        spliced.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_splice_delivers_the_output_of_a_server_that_stopped_reading() {
    let ((mut client, near), (far, mut server)) = (duplex(PIPE), duplex(8 * PIPE));
    server.write_all(&[1; 8 * PIPE]).await.unwrap();
    drop(server);
    let (_, heard) = tokio::join!(splice(Box::new(near), Box::new(far)), async move {
        client.write_all(&vec![0; 64 * PIPE]).await.unwrap();
        client.read_to_end(&mut Vec::new()).await.unwrap()
    });
    assert_eq!(heard, 8 * PIPE);
}
