//! Connections from inside a pod's network.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
};

use ferrolet_storage::blocking;
use tokio::net::{TcpSocket, TcpStream};

use crate::namespaces::{enter, on_throwaway_thread};

/// Connects to a port on the loopback interface of a pinned network, or of the node's: by IPv4, or else by IPv6.
pub async fn connect(network: Option<&Path>, port: u16) -> io::Result<TcpStream> {
    // A socket stays in the network in which it was made.
    let sockets = || (TcpSocket::new_v4(), TcpSocket::new_v6());
    let (v4, v6) = match network.map(Path::to_owned) {
        Some(path) => blocking(move || on_throwaway_thread(|| enter(&path).map(|()| sockets()))).await??,
        None => sockets(),
    };
    let connection = match (v4?.connect(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).await, v6) {
        (Err(first), Ok(v6)) => v6.connect(SocketAddr::from((Ipv6Addr::LOCALHOST, port))).await.or(Err(first)),
        (outcome, _) => outcome,
    }?;
    // A forwarded request that comes in two frames must not wait for an acknowledgement between them.
    connection.set_nodelay(true)?;
    Ok(connection)
}
