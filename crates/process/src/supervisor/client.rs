//! The agent's side of the supervisor.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    fs::{Mode, OFlags},
    process::Signal,
};
use tokio::{net::UnixStream, sync::Mutex};

use super::protocol::{Request, Start, Status, VERSION};
use crate::{helper, sys, wire};

const SOCKET: &str = "supervisor.sock";
const LOG: &str = "supervisor.log";
const ANSWER_TIME: Duration = Duration::from_secs(10);
/// A supervisor that exits just as it is called costs one try.
const TRIES: usize = 4;

/// The supervisor whose socket is in one directory. Only one agent may use that directory at a time.
pub(crate) struct Supervisor {
    dir: PathBuf,
    dialling: Mutex<()>,
}

/// The statuses of one container.
pub(crate) struct Watch(UnixStream);

impl Watch {
    pub(crate) async fn next(&self) -> io::Result<Status> {
        Ok(wire::receive(&self.0).await?.0)
    }
}

impl Supervisor {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, dialling: Mutex::new(()) }
    }

    /// Starts a container with this program as its launcher. A watch tells how that went.
    pub(crate) async fn start(&self, start: Start) -> io::Result<()> {
        let program = rustix::fs::open(helper::OWN_PROGRAM, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let connection = self.send(&Request::Start(start), &[program.as_fd()]).await?;
        tokio::time::timeout(super::launch::LAUNCH_TIME + ANSWER_TIME, wire::receive::<()>(&connection))
            .await?
            .map(drop)
    }

    pub(crate) async fn watch(&self, container: &Path, terminal: Option<OwnedFd>) -> io::Result<Watch> {
        self.send(&Request::Watch(container.into()), &wire::borrow_all(terminal.as_slice())).await.map(Watch)
    }

    /// Says whether the supervisor holds the container.
    pub(crate) async fn signal(&self, container: &Path, signal: Signal) -> io::Result<bool> {
        let connection = self.send(&Request::Signal(container.into(), signal.as_raw()), &[]).await?;
        Ok(tokio::time::timeout(ANSWER_TIME, wire::receive(&connection)).await??.0)
    }

    /// The container's output, its errors and any input; nothing if it does not run. A client that `types` keeps the
    /// connection until its input ends.
    pub(crate) async fn attach(&self, container: &Path, types: bool) -> io::Result<(UnixStream, Vec<OwnedFd>)> {
        let connection = self.send(&Request::Attach { dir: container.into(), types }, &[]).await?;
        let (_, ends) = tokio::time::timeout(ANSWER_TIME, wire::receive::<bool>(&connection)).await??;
        Ok((connection, ends))
    }

    async fn send(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<UnixStream> {
        let send = async {
            let connection = self.greeted().await?;
            wire::send(&connection, request, fds).await.map(|()| connection)
        };
        tokio::time::timeout(ANSWER_TIME, send).await?
    }

    /// A supervisor that has greeted stays until the connection closes.
    async fn greeted(&self) -> io::Result<UnixStream> {
        for _ in 0..TRIES {
            let connection = self.dial().await?;
            match wire::receive::<u32>(&connection).await {
                Ok((VERSION, _)) => return Ok(connection),
                Ok((other, _)) => {
                    let problem = format!("it speaks version {other}, and this agent version {VERSION}");
                    return Err(io::Error::new(ErrorKind::Unsupported, problem));
                }
                Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other(format!("it keeps exiting; see {}", self.dir.join(LOG).display())))
    }

    async fn dial(&self) -> io::Result<UnixStream> {
        let _alone = self.dialling.lock().await;
        match wire::connect(&self.dir, SOCKET).await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
            outcome => return outcome,
        }
        // The new supervisor inherits the socket with this connection waiting, so there is no readiness to wait for.
        let listener = wire::listen(&self.dir, SOCKET)?;
        let connection = wire::connect(&self.dir, SOCKET).await?;
        let log = File::options().append(true).create(true).open(self.dir.join(LOG))?;
        let mut command = helper::command(helper::OWN_PROGRAM, helper::SUPERVISE);
        // The directory is an argument only so that `ps` shows whose supervisor this is.
        sys::lead_session(command.arg(&self.dir).stdin(OwnedFd::from(listener)).stderr(log), false);
        let mut child = tokio::process::Command::from(command).spawn()?;
        tokio::spawn(async move { child.wait().await });
        Ok(connection)
    }
}
