//! TCP connections to containers.

use std::{fmt, io, net::SocketAddr, time::Duration};

use rustix::io::Errno;
use tokio::{net::TcpStream, time::timeout};

use crate::Fault;

const ACCEPT_LIMIT: Duration = Duration::from_secs(1);

/// A host, by address or name, and a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(formatter, "[{host}]:{port}") } else { write!(formatter, "{host}:{port}") }
    }
}

impl Endpoint {
    pub(crate) async fn connect(&self) -> Result<TcpStream, Fault> {
        let connect = async {
            let stream = TcpStream::connect((&*self.host, self.port)).await?;
            stream.set_nodelay(true).map(|()| stream)
        };
        connect.await.map_err(|error| self.blame(&error))
    }

    pub(crate) async fn connect_within(&self, limit: Duration) -> Result<TcpStream, Fault> {
        timeout(limit, self.connect()).await.map_err(|_| Fault::Container(format!("dial tcp {self}: i/o timeout")))?
    }

    /// Worded as Go does, since people search for these messages.
    fn blame(&self, error: &io::Error) -> Fault {
        let text = error.to_string().to_lowercase();
        let cause = text.split_once(" (os error").map_or(&*text, |(cause, _)| cause);
        match Errno::from_io_error(error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                Fault::Node(format!("dial tcp {self}: socket: {cause}"))
            }
            Some(_) => Fault::Container(format!("dial tcp {self}: connect: {cause}")),
            None => Fault::Container(format!("dial tcp {self}: {cause}")),
        }
    }
}

/// Whether something listens there, within a second. The connection ends with a reset, which leaves no `TIME_WAIT`.
pub async fn accepts(address: SocketAddr) -> bool {
    let Ok(Ok(stream)) = timeout(ACCEPT_LIMIT, TcpStream::connect(address)).await else { return false };
    // Should this fail, the close is merely an orderly one.
    let _ = stream.set_zero_linger();
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_own_shortage_is_not_the_containers_fault() {
        let blame = |errno: Errno| Endpoint { host: "fd00::2".into(), port: 80 }.blame(&errno.into());
        assert!(
            matches!(blame(Errno::MFILE), Fault::Node(text) if text.starts_with("dial tcp [fd00::2]:80: socket: "))
        );
        assert!(matches!(blame(Errno::HOSTUNREACH), Fault::Container(_)));
    }
}
