//! One listening port, and the connections that it has accepted.

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use rustix::net::sockopt;
use tokio::{
    net::{TcpListener, TcpSocket},
    task::{AbortHandle, JoinSet},
};

use crate::{
    ServerError,
    connection::{self, Door},
    routes::Routes,
};

/// How many connections may be open that have not yet made an authorized request.
const MAX_STRANGERS: usize = 512;
const BACKLOG: u32 = 1024;
/// A peer that has vanished is noticed within about three minutes.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// The usual cause of a failed accept is a lack of file descriptors, which trying again at once does not cure.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
/// An agent can start sooner than the kernel closes the sockets of one that was just killed.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Listener {
    socket: TcpListener,
    port: u16,
}

impl Listener {
    pub async fn bind(address: SocketAddr) -> Result<Self, ServerError> {
        let give_up_at = tokio::time::Instant::now() + RELEASE_WAIT;
        loop {
            match Self::listen(address) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && tokio::time::Instant::now() < give_up_at => {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                outcome => return outcome.map_err(|source| ServerError::Listen { address, source }),
            }
        }
    }

    fn listen(mut address: SocketAddr) -> io::Result<Self> {
        let socket = match TcpSocket::new_v6() {
            // As in Go, the wildcard of either family stands for both. IPv6-only nodes rely on that.
            Ok(socket) if address.ip().is_unspecified() => {
                sockopt::set_ipv6_v6only(&socket, false)?;
                address.set_ip(Ipv6Addr::UNSPECIFIED.into());
                socket
            }
            socket if address.is_ipv6() => socket?,
            _ => TcpSocket::new_v4()?,
        };
        socket.set_reuseaddr(true)?;
        // Accepted connections inherit these.
        socket.set_nodelay(true)?;
        socket.set_keepalive(true)?;
        sockopt::set_tcp_keepidle(&socket, KEEP_ALIVE)?;
        sockopt::set_tcp_keepintvl(&socket, KEEP_ALIVE)?;
        socket.bind(address)?;
        Ok(Self { port: socket.local_addr()?.port(), socket: socket.listen(BACKLOG)? })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub async fn run(self, door: Arc<Door>, routes: Arc<Routes>) -> Infallible {
        let mut connections = JoinSet::new();
        let mut strangers = Strangers::default();
        loop {
            tokio::select! {
                accepted = self.socket.accept() => match accepted {
                    Ok((socket, peer)) => {
                        let known = Arc::new(AtomicBool::new(false));
                        let serve = connection::serve(socket, peer, door.clone(), routes.clone(), known.clone());
                        strangers.add(Stranger { address: peer.ip(), known, task: connections.spawn(serve) });
                        // A burst of honest clients must get to prove itself before it fills the table.
                        tokio::task::yield_now().await;
                    }
                    Err(error) => {
                        tracing::warn!(port = self.port, %error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                },
                Some(ended) = connections.join_next() => {
                    strangers.prune();
                    if let Err(error) = ended && error.is_panic() {
                        tracing::error!(port = self.port, %error, "a connection's task failed");
                    }
                }
            }
        }
    }
}

struct Stranger {
    address: IpAddr,
    known: Arc<AtomicBool>,
    task: AbortHandle,
}

/// The connections that have not shown a right to be here, oldest first.
#[derive(Default)]
struct Strangers(VecDeque<Stranger>);

impl Strangers {
    /// Makes room by closing the oldest connection of the address that has the most. Refusing the newcomer instead
    /// would let anyone lock the API server out.
    fn add(&mut self, stranger: Stranger) {
        self.prune();
        if self.0.len() >= MAX_STRANGERS {
            let mut counts = BTreeMap::<IpAddr, usize>::new();
            self.0.iter().for_each(|stranger| *counts.entry(stranger.address).or_default() += 1);
            let most = counts.values().max();
            let index = self.0.iter().position(|stranger| counts.get(&stranger.address) == most);
            if let Some(oldest) = index.and_then(|index| self.0.remove(index)) {
                tracing::debug!(peer = %oldest.address, "closing a connection to make room");
                oldest.task.abort();
            }
        }
        self.0.push_back(stranger);
    }

    fn prune(&mut self) {
        self.0.retain(|stranger| !stranger.known.load(Ordering::Relaxed) && !stranger.task.is_finished());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_greediest_address_loses_its_oldest_unproven_connection() {
        let mut strangers = Strangers::default();
        let mut connect = |host, known| {
            let task = tokio::spawn(std::future::pending::<()>());
            let (address, known) = (IpAddr::from([10, 0, 0, host]), Arc::new(AtomicBool::new(known)));
            strangers.add(Stranger { address, known, task: task.abort_handle() });
            task
        };
        let (modest, proven, oldest) = (connect(1, false), connect(2, true), connect(2, false));
        let rest: Vec<_> = (1..MAX_STRANGERS).map(|_| connect(2, false)).collect();
        assert!(oldest.await.unwrap_err().is_cancelled());
        assert!(!rest.iter().chain([&modest, &proven]).any(|task| task.is_finished()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_port_that_is_about_to_be_released_is_waited_for() {
        let holder = Listener::bind(([127, 0, 0, 1], 0).into()).await.unwrap();
        let address = holder.socket.local_addr().unwrap();
        assert!(Listener::bind(address).await.is_err());
        let release = async {
            tokio::time::sleep(RELEASE_WAIT / 2).await;
            drop(holder);
        };
        assert!(tokio::join!(Listener::bind(address), release).0.is_ok());
    }
}
