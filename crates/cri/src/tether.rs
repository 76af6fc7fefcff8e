//! A connection that stays open for a moment if the agent is killed.
//!
//! A runtime cancels the calls of a connection that closes. containerd then kills the container that it was starting and
//! records a failure, although the program may have begun. That would fail a job for no fault of its own. So for the
//! length of such a call a shell holds the socket too.

use std::{
    io,
    os::fd::AsFd,
    process::Stdio,
    sync::{Arc, Weak},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use tokio::{
    net::UnixStream,
    process::{Child, Command},
    sync::Mutex,
};
use tonic::transport::{Channel, Endpoint};

/// Its input ends when the agent does. It ignores the signal with which systemd then clears the agent's unit.
const HOLDER: &str = "trap '' TERM; read _; exec sleep 10";

/// How long a connection is offered to further calls. A burst of starts then costs a few shells, not one each.
const SHARED_FOR: Duration = Duration::from_secs(1);

/// The connection that new calls share.
#[derive(Default)]
pub struct Tethers(Mutex<Weak<Arc<Tether>>>);

impl Tethers {
    pub async fn get(&self, socket: &str) -> io::Result<Arc<Tether>> {
        let mut offered = self.0.lock().await;
        if let Some(offer) = offered.upgrade() {
            return Ok(Arc::clone(&offer));
        }
        let tether = Arc::new(Tether::connect(socket).await?);
        let offer = Arc::new(tether.clone());
        *offered = Arc::downgrade(&offer);
        tokio::spawn(async move {
            tokio::time::sleep(SHARED_FOR).await;
            drop(offer);
        });
        Ok(tether)
    }
}

/// One connection. Dropping this ends the holder.
pub struct Tether {
    pub channel: Channel,
    _holder: Option<Child>,
}

impl Tether {
    async fn connect(socket: &str) -> io::Result<Self> {
        let stream = UnixStream::connect(socket).await?;
        let mut holder = Command::new("/bin/sh");
        holder.args(["-c", HOLDER]).stdin(Stdio::piped()).stderr(Stdio::null()).process_group(0).kill_on_drop(true);
        let holder = holder.stdout(stream.as_fd().try_clone_to_owned()?).spawn();
        let holder = holder.inspect_err(|error| tracing::debug!(%error, "a start will not outlive the agent")).ok();

        let mut stream = Some(TokioIo::new(stream));
        let once = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionReset)))
        });
        Ok(Self {
            channel: Endpoint::from_static("http://localhost").connect_with_connector_lazy(once),
            _holder: holder,
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, net::UnixListener, time::timeout};

    use super::*;

    #[tokio::test]
    async fn the_runtime_sees_no_end_until_the_holder_is_ended() {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        let Tether { channel, _holder: holder } = Tether::connect(socket.to_str().unwrap()).await.unwrap();
        let (mut runtime, mut holder) = (listener.accept().await.unwrap().0, holder.unwrap());

        // This is what the agent's death closes.
        drop((channel, holder.stdin.take()));
        assert!(timeout(Duration::from_millis(200), runtime.read(&mut [0])).await.is_err());
        drop(holder);
        assert_eq!(runtime.read(&mut [0]).await.unwrap(), 0);
    }
}
