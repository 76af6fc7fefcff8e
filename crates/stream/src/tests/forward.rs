//! Port-forward.

use std::{io, sync::Arc};

use ferrolet_backend::{Duplex, Error, NodeBackend, NodeDescription, Result, api::Pod, async_trait};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    sync::mpsc,
    task::JoinHandle,
    time::Instant,
};

use super::{PIPE, SpdyClient, data, negotiate, websocket_client};
use crate::{
    Purpose,
    forward::MAX_CONNECTIONS,
    forward_ports,
    wire::{CREATION_TIMEOUT, Outgoing},
};

/// Only port 80 is open. The test gets the pod's end of each connection.
struct Backend(mpsc::UnboundedSender<DuplexStream>);

#[async_trait]
impl NodeBackend for Backend {
    async fn describe(&self) -> Result<NodeDescription> {
        Ok(NodeDescription::default())
    }

    async fn port_forward(&self, _: &Pod, port: u16) -> Result<Box<dyn Duplex>> {
        if port != 80 {
            return Err(Error::failed("refused"));
        }
        let (ours, pods) = duplex(PIPE);
        self.0.send(pods).unwrap();
        Ok(Box::new(ours))
    }
}

type Accepted = mpsc::UnboundedReceiver<DuplexStream>;

fn serve(
    upgrade: &str,
    protocol: &str,
    connection: Box<dyn Duplex>,
    ports: &'static [u16],
) -> (Accepted, JoinHandle<io::Result<()>>) {
    let handshake = negotiate(upgrade, protocol, Purpose::PortForward).unwrap();
    let (accept, accepted) = mpsc::unbounded_channel();
    let backend = Arc::new(Backend(accept));
    (accepted, tokio::spawn(async move { forward_ports(&handshake, connection, backend, Arc::default(), ports).await }))
}

fn spdy() -> (SpdyClient, Accepted) {
    let (client, connection) = SpdyClient::new();
    (client, serve("SPDY/3.1", "portforward.k8s.io", connection, &[]).0)
}

/// Opens `error`, and the next stream for data.
async fn connect(client: &mut SpdyClient, error: u32, port: &str, request: &str) {
    for (stream, kind) in [(error, "error"), (error + 2, "data")] {
        client.open(stream, &[("streamtype", kind), ("port", port), ("requestid", request)]).await;
    }
}

async fn read_all(pod: &mut DuplexStream) -> String {
    let mut text = String::new();
    pod.read_to_string(&mut text).await.unwrap();
    text
}

#[tokio::test(start_paused = true)]
async fn connections_are_independent_and_keep_a_half_close() {
    let (mut client, mut accepted) = spdy();
    connect(&mut client, 1, "80", "a").await;
    let mut first = accepted.recv().await.unwrap();
    connect(&mut client, 5, "81", "b").await;
    client.expect(&[data(5, "error forwarding port 81 to pod _(): refused"), Outgoing::End(7), Outgoing::End(5)]).await;
    connect(&mut client, 9, "80", "").await;
    let mut second = accepted.recv().await.unwrap();

    client.send(|frames| frames.data(1, b"", true).data(11, b"two", true).data(3, b"one", true)).await;
    assert_eq!([read_all(&mut first).await, read_all(&mut second).await], ["one", "two"]);
    tokio::time::sleep(10 * CREATION_TIMEOUT).await;
    first.write_all(b"answer").await.unwrap();
    drop(first);
    client.expect(&[data(3, "answer"), Outgoing::End(3), Outgoing::End(1)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_reset_or_a_hang_up_closes_the_pods_connection_after_the_last_input() {
    for reset in [true, false] {
        let (mut client, mut accepted) = spdy();
        connect(&mut client, 1, "80", "a").await;
        client.send(|frames| frames.data(3, b"last", false)).await;
        if reset {
            client.send(|frames| frames.reset(3)).await;
            client.expect(&[3, 1].map(Outgoing::End)).await;
        } else {
            drop(client);
        }
        let mut pod = accepted.recv().await.unwrap();
        assert_eq!(read_all(&mut pod).await, "last");
        assert!(pod.write_all(&[0; 64 * PIPE]).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn bad_lonely_and_surplus_streams_are_refused() {
    let (mut client, _accepted) = spdy();
    let start = Instant::now();
    let mut streams = (1..).step_by(2);
    for (kind, port) in [("data", "0"), ("data", "65536"), ("data", ""), ("stdin", "80")] {
        let stream = streams.next().unwrap();
        client.send(|frames| frames.open(stream, &[("streamtype", kind), ("port", port)])).await;
        assert_eq!(client.next().await, Outgoing::Refuse(stream));
    }
    let lonely = [("streamtype", "error"), ("port", "80")];
    for stream in streams.by_ref().take(MAX_CONNECTIONS) {
        client.open(stream, &lonely).await;
    }
    let surplus = streams.next().unwrap();
    client.send(|frames| frames.open(surplus, &lonely)).await;
    assert_eq!(client.next().await, Outgoing::Refuse(surplus));

    for _ in 0..MAX_CONNECTIONS {
        assert!(matches!(client.next().await, Outgoing::Refuse(_)));
    }
    assert_eq!(start.elapsed(), CREATION_TIMEOUT);
    connect(&mut client, surplus + 2, "80", "again").await;
}

#[tokio::test(start_paused = true)]
async fn websocket_announces_its_ports_and_ends_with_the_last() {
    let (client, connection) = duplex(PIPE);
    let (mut accepted, served) = serve("websocket", "v4.channel.k8s.io", Box::new(connection), &[258, 80]);
    let (said, ()) = tokio::join!(websocket_client(client, &["\x02?"]), async {
        let mut pod = accepted.recv().await.unwrap();
        assert_eq!(pod.read_u8().await.unwrap(), b'?');
        pod.write_all(b"!").await.unwrap();
    });
    assert_eq!(said[..4], ["\0\x02\x01", "\x01\x02\x01", "\x02P\0", "\x03P\0"]);
    assert_eq!(said[4..], ["\x01error forwarding port 258 to pod _(): refused", "\x02!"]);
    served.await.unwrap().unwrap();
}
