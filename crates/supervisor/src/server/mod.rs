//! The supervisor's process: one task for each connection, and one for each container.

mod children;
mod held;
mod launch;
mod oci;

use std::{
    collections::BTreeMap,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rustix::process::{self, Resource, Rlimit};
use tokio::{
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tokio_util::task::TaskTracker;

use self::{
    children::Children,
    held::Held,
    launch::{adopt, launch, store},
    oci::Launched,
};
use crate::{
    helper::{self, complain},
    protocol::{Ended, Outcome, Request, Started, Status, VERSION},
    records::{ENDED, LAUNCHED, STARTED, load, publish},
    sys, wire,
};

/// Serves the socket that is this process's input, until there is no container and no client left.
pub(crate) fn main() -> io::Result<ExitCode> {
    process::set_child_subreaper(Some(process::getpid()))?;
    let most = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    helper::runtime()?.block_on(async {
        let listener = UnixListener::from_std(rustix::stdio::stdin().try_clone_to_owned()?.into())?;
        let mut child_exits = signal(SignalKind::child())?;
        let server = Arc::new(Server::default());
        // The agent that started this process is already waiting.
        server.tasks.spawn(server.clone().serve(wire::accept(&listener).await));
        server.tasks.close();
        loop {
            tokio::select! {
                biased;
                client = wire::accept(&listener) => drop(server.tasks.spawn(server.clone().serve(client))),
                _ = child_exits.recv() => server.children.reap(),
                () = server.tasks.wait() => if server.tasks.is_empty() {
                    return Ok(ExitCode::SUCCESS);
                },
            }
        }
    })
}

#[derive(Default)]
struct Server {
    tasks: TaskTracker,
    children: Children,
    /// The containers whose end is not yet on the disk.
    containers: Mutex<BTreeMap<PathBuf, watch::Sender<Phase>>>,
}

#[derive(Clone)]
enum Phase {
    Starting,
    Running(Arc<Held>),
    Ended(Ended),
}

impl Server {
    async fn serve(self: Arc<Self>, client: UnixStream) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match self.answer(&client).await {
            Err(error) if !matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => {
                complain(format_args!("cannot serve a request: {error}"));
            }
            _ => {}
        }
    }

    async fn answer(self: &Arc<Self>, client: &UnixStream) -> io::Result<()> {
        wire::send(client, &VERSION, &[]).await?;
        let (request, mut fds) = wire::receive(client).await?;
        match request {
            Request::Start(start) => {
                let [program] = wire::exactly(fds)?;
                self.start(start.dir.clone(), Box::pin(launch(start, program, &self.children))).await;
                wire::send(client, &(), &[]).await
            }
            Request::Run(run) => {
                if !self.containers.lock().contains_key(&run.dir) && !run.dir.join(LAUNCHED).exists() {
                    self.start(run.dir.clone(), Box::pin(oci::run(run, &self.children))).await;
                }
                wire::send(client, &(), &[]).await
            }
            Request::Exec(invocation) => Box::pin(oci::exec(&invocation, client, &self.children)).await,
            Request::Reopen(dir) => {
                let reopened = self.running(&dir).map(|held| held.reopen_log()).transpose()?;
                wire::send(client, &reopened.is_some(), &[]).await
            }
            Request::Watch(dir) => tokio::select! {
                outcome = self.watch(client, &dir, fds.pop()) => outcome,
                () = wire::closed(client) => Ok(()),
            },
            Request::Signal(dir, signal) => {
                let signal = sys::foreign_signal(signal).ok_or(io::ErrorKind::InvalidInput)?;
                wire::send(client, &self.running(&dir).is_some_and(|held| held.process.signal(signal).is_ok()), &[])
                    .await
            }
            Request::Attach { dir, types } => {
                let ends = self.running(&dir).map(|held| held.attach()).transpose()?.unwrap_or_default();
                wire::send(client, &!ends.is_empty(), &wire::borrow_all(&ends)).await?;
                drop(ends);
                if types {
                    wire::closed(client).await;
                    self.running(&dir).inspect(|held| held.client_input_ended());
                }
                Ok(())
            }
        }
    }

    fn running(&self, dir: &Path) -> Option<Arc<Held>> {
        match &*self.containers.lock().get(dir)?.borrow() {
            Phase::Running(held) => Some(held.clone()),
            Phase::Starting | Phase::Ended(_) => None,
        }
    }

    async fn start(self: &Arc<Self>, dir: PathBuf, launch: BoxFuture<'_, io::Result<Held>>) {
        self.enter(&dir, Phase::Starting);
        match launch.await {
            Ok(held) => self.hold(dir, held),
            Err(error) => self.end(&dir, Ended::now(None, Outcome::FailedToStart(error.to_string())), false).await,
        }
    }

    fn hold(self: &Arc<Self>, dir: PathBuf, held: Held) {
        let (server, held) = (self.clone(), Arc::new(held));
        self.enter(&dir, Phase::Running(held.clone()));
        self.tasks
            .spawn(async move { server.end(&dir, held.run(&server.children).await, held.started.unsynced).await });
    }

    async fn end(&self, dir: &Path, ended: Ended, unsynced: bool) {
        let (path, record) = (dir.join(ENDED), &ended);
        let stored = async move {
            if unsynced { Ok(publish(&path, &serde_json::to_vec(record)?)?) } else { store(path, record).await }
        };
        if let Err(error) = stored.await {
            complain(format_args!("{error}"));
        }
        self.enter(dir, Phase::Ended(ended));
        self.containers.lock().remove(dir);
    }

    fn enter(&self, dir: &Path, phase: Phase) {
        self.containers
            .lock()
            .entry(dir.into())
            .or_insert_with(|| watch::Sender::new(Phase::Starting))
            .send_replace(phase);
    }

    async fn watch(self: &Arc<Self>, client: &UnixStream, dir: &Path, terminal: Option<OwnedFd>) -> io::Result<()> {
        if !self.containers.lock().contains_key(dir)
            && let Some(last) = self.recover(dir, terminal)?
        {
            return wire::send(client, &last, &[]).await;
        }
        let Some(mut phases) = self.containers.lock().get(dir).map(watch::Sender::subscribe) else { return Ok(()) };
        loop {
            let phase = phases.borrow_and_update().clone();
            match phase {
                Phase::Starting => {}
                Phase::Running(held) => {
                    let terminal = wire::borrow_all(held.terminal.as_slice());
                    wire::send(client, &Status::Running(held.started.clone()), &terminal).await?;
                }
                Phase::Ended(ended) => wire::send(client, &Status::Ended(ended), &[]).await?,
            }
            if phases.changed().await.is_err() {
                return Ok(());
            }
        }
    }

    /// Gives the last status of a container that is not held, or else begins to hold it.
    fn recover(self: &Arc<Self>, dir: &Path, terminal: Option<OwnedFd>) -> io::Result<Option<Status>> {
        let is_damaged =
            |error: &io::Error| matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof);
        let read = || -> io::Result<(_, Option<Started>, Option<Launched>)> {
            Ok((load(&dir.join(ENDED))?, load(&dir.join(STARTED))?, load(&dir.join(LAUNCHED))?))
        };
        let (started, launched) = match read() {
            Ok((Some(ended), ..)) => return Ok(Some(Status::Ended(ended))),
            Ok((None, None, None)) => return Ok(Some(Status::Absent)),
            Ok((None, None, launched)) => (None, launched),
            Ok((None, Some(started), _)) => {
                let time = started.time;
                if let Some(held) = adopt(dir, started, terminal, &self.children)? {
                    self.hold(dir.into(), held);
                    return Ok(None);
                }
                (Some(time), None)
            }
            Err(error) if is_damaged(&error) => (None, None),
            Err(error) => return Err(error),
        };
        let (server, dir) = (self.clone(), dir.to_owned());
        self.enter(&dir, Phase::Starting);
        self.tasks.spawn(async move {
            let found = async { adopt(&dir, launched?.find(&dir).await.ok()??, None, &server.children).ok()? };
            match found.await {
                Some(held) => server.hold(dir, held),
                None => server.end(&dir, Ended::now(started, Outcome::Lost), false).await,
            }
        });
        Ok(None)
    }
}
