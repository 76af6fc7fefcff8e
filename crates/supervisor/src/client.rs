//! The agent's side of the supervisor.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::fd::{BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{net::UnixStream, sync::Mutex, task::JoinHandle, time::timeout};

use crate::{
    helper,
    protocol::{Invocation, LAUNCH_TIME, Request, Run, Start, VERSION},
    streams::Execution,
    sys, wire,
};

const SOCKET: &str = "supervisor.sock";
const LOG: &str = "supervisor.log";
const ANSWER_TIME: Duration = Duration::from_secs(10);
/// A supervisor that exits just as it is called costs one try.
const TRIES: usize = 4;

/// Moves a new supervisor, by its process id, to where it outlives the agent.
pub type Lodging = Box<dyn Fn(u32) -> BoxFuture<'static, ()> + Send + Sync>;

/// The supervisor whose socket is in one directory. Only one agent may use that directory at a time.
pub struct Supervisor {
    dir: PathBuf,
    lodging: Option<Lodging>,
    /// What waits for the exit of the last supervisor that this agent started. It is locked while dialling.
    reaper: Mutex<Option<JoinHandle<()>>>,
    /// A connection that only keeps the supervisor from exiting.
    retainer: Mutex<Option<UnixStream>>,
    /// Why containers could not be followed, until they are again.
    pub(crate) problem: parking_lot::Mutex<Option<String>>,
}

impl Supervisor {
    /// Nothing is started yet.
    pub fn new(dir: PathBuf, lodging: Option<Lodging>) -> Self {
        let (reaper, retainer, problem) = Default::default();
        Self { dir, lodging, reaper, retainer, problem }
    }

    /// Has a supervisor ready from now on, even while it holds nothing.
    pub async fn retain(&self) -> io::Result<()> {
        let mut retainer = self.retainer.lock().await;
        let is_open = |it: &UnixStream| it.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        if !retainer.as_ref().is_some_and(is_open) {
            *retainer = Some(timeout(ANSWER_TIME, self.greeted()).await??);
        }
        Ok(())
    }

    /// Lets a supervisor that holds nothing go, and waits for it if this agent started it.
    pub async fn dismiss(&self) -> io::Result<()> {
        *self.retainer.lock().await = None;
        let Some(reaper) = self.reaper.lock().await.take() else { return Ok(()) };
        Ok(timeout(ANSWER_TIME, reaper).await??)
    }

    /// Starts a container with a helper of `program` as its launcher. Following it tells how that went.
    pub async fn start(&self, start: Start, program: BorrowedFd<'_>) -> io::Result<()> {
        self.launch(&Request::Start(start), &[program]).await
    }

    /// Starts a container with an OCI runtime. Following it tells how that went.
    pub async fn run(&self, run: Run) -> io::Result<()> {
        self.launch(&Request::Run(run), &[]).await
    }

    /// Starts a command in a container of an OCI runtime.
    pub async fn exec(&self, invocation: Invocation) -> io::Result<Execution> {
        let connection = self.send(&Request::Exec(invocation), &[]).await?;
        timeout(LAUNCH_TIME + ANSWER_TIME, Execution::answered(connection, None)).await?
    }

    /// Has a container's log made anew after a rotation. Says whether that was done.
    pub async fn reopen_log(&self, container: &Path) -> io::Result<bool> {
        self.ask(&Request::Reopen(container.into())).await
    }

    /// The container's output, its errors and any input; nothing if it does not run. A client that `types` keeps the
    /// connection until its input ends.
    pub(crate) async fn attach(&self, container: &Path, types: bool) -> io::Result<(UnixStream, Vec<OwnedFd>)> {
        let connection = self.send(&Request::Attach { dir: container.into(), types }, &[]).await?;
        let (_, ends) = timeout(ANSWER_TIME, wire::receive::<bool>(&connection)).await??;
        Ok((connection, ends))
    }

    async fn launch(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let connection = self.send(request, fds).await?;
        timeout(LAUNCH_TIME + ANSWER_TIME, wire::receive::<()>(&connection)).await?.map(drop)
    }

    pub(crate) async fn ask(&self, request: &Request) -> io::Result<bool> {
        let connection = self.send(request, &[]).await?;
        Ok(timeout(ANSWER_TIME, wire::receive(&connection)).await??.0)
    }

    pub(crate) async fn send(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<UnixStream> {
        let send = async {
            let connection = self.greeted().await?;
            wire::send(&connection, request, fds).await.map(|()| connection)
        };
        timeout(ANSWER_TIME, send).await?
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
        let mut reaper = self.reaper.lock().await;
        match wire::connect(&self.dir, SOCKET).await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {}
            outcome => return outcome,
        }
        // The new supervisor inherits the socket with this connection waiting, so there is no readiness to wait for.
        let listener = wire::listen(&self.dir, SOCKET)?;
        let connection = wire::connect(&self.dir, SOCKET).await?;
        let log = File::options().append(true).create(true).open(self.dir.join(LOG))?;
        let mut command = helper::command(helper::OWN_PROGRAM, helper::SUPERVISOR.subcommand);
        // The directory is an argument only so that `ps` shows whose supervisor this is.
        sys::lead_session(command.arg(&self.dir).stdin(OwnedFd::from(listener)).stderr(log), false);
        let mut child = tokio::process::Command::from(command).spawn()?;
        let lodging = self.lodging.as_ref().zip(child.id()).map(|(lodge, pid)| tokio::spawn(lodge(pid)));
        *reaper = Some(tokio::spawn(async move { drop(child.wait().await) }));
        if let Some(lodging) = lodging {
            lodging.await?;
        }
        Ok(connection)
    }
}
