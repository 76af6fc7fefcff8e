//! The supervisor's process: one task for each connection, and one for each container.

use std::{
    collections::BTreeMap,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use ferrolet_backend::Timestamp;
use parking_lot::Mutex;
use rustix::process::{self, Resource, Rlimit, Signal};
use tokio::{
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tokio_util::task::TaskTracker;

use super::{
    children::Children,
    held::Held,
    launch::{ENDED, STARTED, adopt, launch, load, store},
    protocol::{Ended, Outcome, Request, Start, Started, Status, VERSION},
};
use crate::{
    helper::{self, complain},
    wire,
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
                self.start(start, program).await;
                wire::send(client, &(), &[]).await
            }
            Request::Watch(dir) => tokio::select! {
                outcome = self.watch(client, &dir, fds.pop()) => outcome,
                () = wire::closed(client) => Ok(()),
            },
            Request::Signal(dir, signal) => {
                let signal = Signal::from_named_raw(signal).ok_or(io::ErrorKind::InvalidInput)?;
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

    async fn start(self: &Arc<Self>, start: Start, program: OwnedFd) {
        let dir = start.dir.clone();
        self.enter(&dir, Phase::Starting);
        match launch(start, program, &self.children).await {
            Ok(held) => self.hold(dir, held),
            Err(error) => self.end(&dir, ended(None, Outcome::FailedToStart(error.to_string()))).await,
        }
    }

    fn hold(self: &Arc<Self>, dir: PathBuf, held: Held) {
        let (server, held) = (self.clone(), Arc::new(held));
        self.enter(&dir, Phase::Running(held.clone()));
        self.tasks.spawn(async move { server.end(&dir, held.run(&server.children).await).await });
    }

    async fn end(&self, dir: &Path, ended: Ended) {
        if let Err(error) = store(dir.join(ENDED), &ended).await {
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
            let status = match &*phases.borrow_and_update() {
                Phase::Starting => None,
                Phase::Running(held) => Some(Status::Running(held.started.clone())),
                Phase::Ended(ended) => Some(Status::Ended(ended.clone())),
            };
            if let Some(status) = status {
                wire::send(client, &status, &[]).await?;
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
        let records = load(&dir.join(ENDED)).and_then(|ended| Ok((ended, load::<Started>(&dir.join(STARTED))?)));
        let started = match records {
            Ok((Some(ended), _)) => return Ok(Some(Status::Ended(ended))),
            Ok((None, None)) => return Ok(Some(Status::Absent)),
            Ok((None, Some(started))) => {
                let time = started.time;
                if let Some(held) = adopt(dir, started, terminal, &self.children)? {
                    self.hold(dir.into(), held);
                    return Ok(None);
                }
                Some(time)
            }
            Err(error) if is_damaged(&error) => None,
            Err(error) => return Err(error),
        };
        let (server, dir) = (self.clone(), dir.to_owned());
        self.enter(&dir, Phase::Starting);
        self.tasks.spawn(async move { server.end(&dir, ended(started, Outcome::Lost)).await });
        Ok(None)
    }
}

fn ended(started: Option<Timestamp>, outcome: Outcome) -> Ended {
    Ended { started, time: Timestamp::now(), outcome }
}
