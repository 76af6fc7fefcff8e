//! A container's first process.

use std::{
    collections::BTreeMap,
    io,
    os::fd::{BorrowedFd, OwnedFd},
    process::ExitCode,
    sync::Arc,
};

use ferrolet_backend::TerminalSize;
use ferrolet_supervisor::{
    procfs::{Process, exit_code},
    resize,
    streams::Exec,
    wire,
};
use parking_lot::Mutex;
use rustix::{
    pipe::{PipeFlags, pipe_with},
    process::{self, Pid, Signal, WaitOptions},
};
use tokio::{
    net::{UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use super::{
    control::Request,
    spawn::{Environment, Terminal},
};

/// Asks init to kill the container. Without a PID namespace, killing init itself would leave the rest running.
pub(crate) const KILL_ALL: Signal = Signal::USR1;

pub(super) struct Init {
    pub(super) command: Vec<String>,
    pub(super) environment: Environment,
    pub(super) stdio: [OwnedFd; 3],
    pub(super) terminal: Option<Terminal>,
    pub(super) listener: std::os::unix::net::UnixListener,
}

struct Services {
    environment: Environment,
    terminal: Option<Terminal>,
    /// Where to send the exit code of each exec.
    waiting: Mutex<BTreeMap<i32, oneshot::Sender<i32>>>,
}

impl Init {
    /// Starts the command, tells the supervisor how that went, and exits with the command's code.
    pub(super) async fn run(self, supervisor: BorrowedFd<'_>) -> io::Result<ExitCode> {
        let Self { command, environment, stdio, terminal, listener } = self;
        let listener = UnixListener::from_std(listener)?;
        let mut child_exits = signal(SignalKind::child())?;
        let mut stops = signal(SignalKind::terminate())?;
        let mut kills = signal(SignalKind::from_raw(KILL_ALL.as_raw()))?;

        let stdio = terminal.as_ref().map_or(Ok(stdio), Terminal::stdio)?;
        let spawned = environment.spawn(&command, stdio, terminal.is_some()).map_err(|error| error.to_string());
        // The container is on record by now, so it goes on even if the supervisor has died.
        let _ = wire::send_blocking(supervisor, &spawned.as_ref().map(drop), &[]);
        let Ok(main) = spawned else { return Ok(ExitCode::FAILURE) };

        let services = Arc::new(Services { environment, terminal, waiting: Mutex::default() });
        let code = loop {
            tokio::select! {
                _ = child_exits.recv() => if let Some(code) = services.reap(main) {
                    break code;
                },
                _ = stops.recv() => process::kill_process(main, Signal::TERM)?,
                _ = kills.recv() => process::kill_process(main, Signal::KILL)?,
                agent = wire::accept(&listener) => drop(tokio::spawn(services.clone().serve(agent))),
            }
        };
        kill_descendants()?;
        Ok(u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from))
    }
}

impl Services {
    /// Reaps what has exited, and gives the code of `main` if it is among them.
    fn reap(&self, main: Pid) -> Option<i32> {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if pid == main {
                return Some(exit_code(status));
            }
            if let Some(waiting) = self.waiting.lock().remove(&pid.as_raw_pid()) {
                let _ = waiting.send(exit_code(status));
            }
        }
        None
    }

    /// An error means that the agent has gone, so there is nobody to tell.
    async fn serve(self: Arc<Self>, agent: UnixStream) -> io::Result<()> {
        let done = Ok::<(), String>(());
        let exec = match wire::receive(&agent).await?.0 {
            Request::Exec(exec) => exec,
            Request::Terminal => {
                let master = self.terminal.as_ref().map(|terminal| std::os::fd::AsFd::as_fd(&terminal.master));
                return wire::send(&agent, &done, master.as_slice()).await;
            }
        };
        let (pid, ends) = match self.spawn(&exec) {
            Ok(spawned) => spawned,
            Err(error) => return wire::send(&agent, &Err::<(), _>(error.to_string()), &[]).await,
        };
        let (report, exit) = oneshot::channel();
        self.waiting.lock().insert(pid.as_raw_pid(), report);
        if wire::send(&agent, &done, &wire::borrow_all(&ends)).await.is_ok() {
            drop(ends);
            tokio::select! {
                biased;
                Ok(code) = exit => return wire::send(&agent, &code, &[]).await,
                () = wire::closed(&agent) => {}
            }
        }
        Ok(process::kill_process_group(pid, Signal::KILL)?)
    }

    /// Pipes and terminals are made here so that they belong to the container's user, who may want to reopen them.
    fn spawn(&self, exec: &Exec) -> io::Result<(Pid, Vec<OwnedFd>)> {
        let (stdio, ends) = if let Some((width, height)) = exec.terminal {
            let terminal = Terminal::open()?;
            resize(&terminal.master, TerminalSize { width, height })?;
            (terminal.stdio()?, vec![terminal.master.try_clone()?, terminal.master])
        } else {
            let pipe = || pipe_with(PipeFlags::CLOEXEC);
            let (stdin, stdout, stderr) = (pipe()?, pipe()?, pipe()?);
            ([stdin.0, stdout.1, stderr.1], vec![stdin.1, stdout.0, stderr.0])
        };
        Ok((self.environment.spawn(&exec.command, stdio, exec.terminal.is_some())?, ends))
    }
}

/// Each child that is killed leaves its own children to init, until there are none.
fn kill_descendants() -> io::Result<()> {
    let init = process::getpid();
    // The kernel does this when the first process of a PID namespace exits.
    while !init.is_init() && process::wait(WaitOptions::NOHANG).is_ok() {
        let children = Process::all()?.into_iter().filter(|process| process.parent == init.as_raw_pid());
        let children: Vec<_> = children.filter_map(|child| Pid::from_raw(child.pid)).collect();
        children.iter().try_for_each(|child| process::kill_process(*child, Signal::KILL))?;
        children.iter().try_for_each(|child| process::waitpid(Some(*child), WaitOptions::empty()).map(drop))?;
    }
    Ok(())
}
