//! The first process of a namespace that a pod's containers share. It only lets the kernel reap orphans.
//!
//! Containers can see it, and trace it if they have `SYS_PTRACE`. So it has an empty root, no rights and no system call
//! but `read`, `write` and `exit`, and its executable is on a read-only mount.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use ferrolet_backend::{Error, Result};
use ferrolet_storage::{During, make_dirs};
use ferrolet_supervisor::{
    Created, Ended, Input, Outcome, Start, Status, Streams,
    helper::{Helper, OWN_PROGRAM},
    sys, unreachable, wire,
};
use rustix::{
    fs::{CWD, Gid, Uid},
    mount::{self, MountFlags, MountPropagationFlags, OpenTreeFlags, UnmountFlags},
    process::{self, DumpableBehavior},
    thread::{self, SecureComputingMode, UnshareFlags},
};
use tokio::time::timeout;

use super::Sandbox;
use crate::{Core, container::SETTLING_TIME, lodging::lodge};

/// The hidden subcommand.
pub const PAUSE: Helper = Helper { subcommand: "__pause", name: c"pause", main };
/// The user and group of Kubernetes' own pause image.
const NOBODY: u32 = 65535;
const KILL: &[(i32, Duration)] = &[(libc::SIGKILL, SETTLING_TIME)];

impl Sandbox {
    fn pause_dir(&self) -> PathBuf {
        self.home.run.join("pause")
    }
}

impl Core {
    pub(super) async fn start_pause(&self, sandbox: &Sandbox) -> Result<()> {
        let (dir, pinned) = (sandbox.pause_dir(), sandbox.namespaces());
        make_dirs(&dir)?;
        // The user namespace comes last, since it takes away the right to join the others.
        let joined: Vec<_> = [pinned.net, pinned.ipc, pinned.uts, pinned.user].into_iter().flatten().collect();
        let start = Start {
            subcommand: PAUSE.subcommand.into(),
            plan: serde_json::to_string(&joined).map_err(Error::failed)?,
            streams: Streams { input: Input::Empty, log: dir.join("log"), log_file_bytes: 4096, log_files: 1 },
            dir: dir.clone(),
        };
        let program = read_only_program().during("make a read-only mount of", OWN_PROGRAM.as_ref())?;
        self.supervisor.start(start, program.as_fd()).await.map_err(unreachable)?;
        match timeout(SETTLING_TIME, self.supervisor.follow(&dir, None).next()).await.map_err(unreachable)? {
            Status::Running(_) if sandbox.cgroup_parent().is_empty() => Ok(()),
            Status::Running(started) => {
                lodge(&self.cgroups, sandbox.cgroup_parent(), &sandbox.home.id, started.pid.cast_unsigned()).await
            }
            Status::Ended(Ended { outcome: Outcome::FailedToStart(cause), .. }) => {
                Err(Error::failed(format!("cannot start the pod's pause process: {cause}")))
            }
            _ => Err(Error::failed("the pod's pause process has exited")),
        }
    }

    /// Returns once it is known whether the process runs. From then on its end is the sandbox's.
    pub(crate) async fn follow_pause(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let (core, sandbox, (known, is_known)) = (self.clone(), sandbox.clone(), tokio::sync::oneshot::channel::<()>());
        tokio::spawn(async move {
            let (dir, mut known) = (sandbox.pause_dir(), Some(known));
            let mut statuses = core.supervisor.follow(&dir, None);
            while let Status::Running(started) = statuses.next().await {
                sandbox.pause.get_or_init(|| started.pid);
                known.take();
            }
            sandbox.ready.send_replace(None);
        });
        timeout(SETTLING_TIME, is_known).await.map(drop).map_err(unreachable)
    }

    pub(super) async fn stop_pause(&self, sandbox: &Sandbox) -> Result<()> {
        let dir = sandbox.pause_dir();
        if !dir.exists() {
            return Ok(());
        }
        let mut statuses = self.supervisor.follow(&dir, None);
        tokio::select! {
            biased;
            () = async { while let Status::Running(_) = statuses.next().await {} } => Ok(()),
            outcome = self.supervisor.escalate(&dir, KILL) => {
                outcome.and(Err(Error::failed("the pod's pause process has been killed and does not exit")))
            }
        }
    }
}

fn read_only_program() -> io::Result<OwnedFd> {
    let program =
        mount::open_tree(CWD, OWN_PROGRAM, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    sys::make_read_only(program.as_fd()).map(|()| program)
}

/// The launcher, and in its child the pause process.
fn main() -> io::Result<ExitCode> {
    let supervisor = rustix::stdio::stdin();
    let (plan, _) = wire::receive_blocking::<String>(supervisor)?;
    let fork = || {
        let joined = serde_json::from_str::<Vec<PathBuf>>(&plan)?.into_iter().map(File::open);
        for namespace in joined.collect::<io::Result<Vec<_>>>()? {
            thread::move_into_link_name_space(namespace.as_fd(), None)?;
        }
        sys::fork_into(UnshareFlags::NEWPID | UnshareFlags::NEWNS)
    };
    if let Some(forked) = fork().transpose() {
        let created = forked.map(|child| Created { pid: child.as_raw_pid() }).map_err(|error| error.to_string());
        return wire::send_blocking(supervisor, &created, &[]).map(|()| ExitCode::SUCCESS);
    }
    wire::receive_blocking::<()>(supervisor)?;
    let (silent, _never_written) = rustix::pipe::pipe()?;
    let confined = rustix::stdio::dup2_stdout(&silent).and_then(|()| rustix::stdio::dup2_stderr(&silent));
    let confined = confined.map_err(Into::into).and_then(|()| confine());
    wire::send_blocking(supervisor, &confined.as_ref().map_err(ToString::to_string), &[])?;
    confined?;
    rustix::stdio::dup2_stdin(&silent)?;
    // This fails only if the agent runs under a filter, which is inherited in its place.
    thread::set_secure_computing_mode(SecureComputingMode::Strict).ok();
    loop {
        rustix::io::retry_on_intr(|| rustix::io::read(&silent, &mut [0]))?;
    }
}

fn confine() -> io::Result<()> {
    let become_user = |id| {
        let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
        thread::set_thread_res_gid(group, group, group).and_then(|()| thread::set_thread_res_uid(user, user, user))
    };
    sys::ignore_children();
    thread::set_thread_groups(&[])?;
    // In a user namespace the node's root is nobody, and could own no file system.
    become_user(0)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount("tmpfs", "/proc", "tmpfs", MountFlags::RDONLY, None)?;
    process::chdir("/proc")?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    become_user(NOBODY)?;
    thread::set_no_new_privs(true)?;
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
