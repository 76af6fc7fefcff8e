//! One running container in the supervisor's hands: its output goes to its log and to whoever is attached.

use std::{fs::File, io, os::fd::OwnedFd, path::Path, sync::Arc, time::Duration};

use ferrolet_storage::logs::{Stream, Writer};
use parking_lot::Mutex;
use rustix::pipe::{PipeFlags, pipe_with};
use tokio_util::sync::CancellationToken;

use super::children::{Children, Handle};
use crate::{
    helper::complain,
    pipe::{Output, Pipe},
    protocol::{Ended, Input, OomCount, Outcome, Started},
};

pub(super) const FIFOS: [&str; 3] = ["stdin", "stdout", "stderr"];
/// How long an attached client may hold up a container's output before it is cut off.
const PATIENCE: Duration = Duration::from_secs(10);

/// Opens a FIFO in both directions, which neither waits for a peer nor ever meets the end.
pub(super) fn open_fifo(dir: &Path, name: &str) -> io::Result<OwnedFd> {
    Ok(File::options().read(true).write(true).open(dir.join(name))?.into())
}

pub(super) struct Held {
    pub(super) started: Started,
    pub(super) process: Handle,
    pub(super) terminal: Option<OwnedFd>,
    exited: CancellationToken,
    input: Mutex<Option<OwnedFd>>,
    log: Mutex<Writer>,
    stdout: Outlet,
    stderr: Outlet,
}

struct Outlet {
    stream: Stream,
    source: tokio::sync::Mutex<Output>,
    attached: Mutex<Vec<Arc<Pipe>>>,
}

impl Held {
    pub(super) fn new(dir: &Path, started: Started, process: Handle, terminal: Option<OwnedFd>) -> io::Result<Self> {
        let [stdin, stdout, stderr] = FIFOS.map(|name| open_fifo(dir, name));
        let (input, stdout) = match &terminal {
            Some(terminal) => (Some(terminal.try_clone()?), terminal.try_clone()?),
            None => (Some(stdin?).filter(|_| started.streams.input != Input::Empty), stdout?),
        };
        let exited = CancellationToken::new();
        let outlet = |stream, fd| {
            Output::new(fd, &exited).map(|source| Outlet { stream, source: source.into(), attached: Mutex::default() })
        };
        Ok(Self {
            log: Writer::open(&started.streams.log, started.streams.limits())?.into(),
            stdout: outlet(Stream::Stdout, stdout)?,
            stderr: outlet(Stream::Stderr, stderr?)?,
            input: input.into(),
            started,
            process,
            terminal,
            exited,
        })
    }

    /// Returns when the container has exited and all its output is in the log.
    pub(super) async fn run(&self, children: &Children) -> Ended {
        let exit = async {
            let outcome = children.wait(&self.process).await.map_or(Outcome::Lost, Outcome::Exited);
            self.exited.cancel();
            let out_of_memory = self.started.oom_counts.iter().find_map(OomCount::has_grown).unwrap_or(false);
            Ended { out_of_memory, ..Ended::now(Some(self.started.time), outcome) }
        };
        tokio::join!(exit, self.pump(&self.stdout), self.pump(&self.stderr)).0
    }

    async fn pump(&self, outlet: &Outlet) {
        let (mut source, mut has_complained) = (outlet.source.lock().await, false);
        while let Some(chunk) = source.next().await {
            // On a full disk output is lost, and the container goes on.
            if let Err(error) = self.log.lock().write(outlet.stream, &chunk)
                && !std::mem::replace(&mut has_complained, true)
            {
                complain(format_args!("{error}"));
            }
            let attached = outlet.attached.lock().clone();
            for client in attached {
                if !matches!(tokio::time::timeout(PATIENCE, client.write_all(&chunk)).await, Ok(Ok(()))) {
                    outlet.attached.lock().retain(|other| !Arc::ptr_eq(other, &client));
                }
            }
        }
    }

    pub(super) fn reopen_log(&self) -> io::Result<()> {
        *self.log.lock() = Writer::open(&self.started.streams.log, self.started.streams.limits())?;
        Ok(())
    }

    /// A new client's output, errors and input.
    pub(super) fn attach(&self) -> io::Result<Vec<OwnedFd>> {
        let mut ends = Vec::new();
        for outlet in [&self.stdout, &self.stderr] {
            let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
            let mut attached = outlet.attached.lock();
            // A silent stream never finds out by writing that its clients have left.
            attached.retain(|client| client.has_reader());
            attached.push(Arc::new(Pipe::new(ours)?));
            ends.push(theirs);
        }
        ends.extend(self.input.lock().as_ref().map(OwnedFd::try_clone).transpose()?);
        Ok(ends)
    }

    pub(super) fn client_input_ended(&self) {
        if self.started.streams.input == Input::Once {
            *self.input.lock() = None;
        }
    }
}
