//! How init starts a command.

use std::{
    ffi::OsStr,
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::PathBuf,
    process::Command,
};

use ferrolet_supervisor::sys;
use rustix::{
    process::Pid,
    pty::{self, OpenptFlags},
};

use super::doing;

/// What every command of a container starts with.
pub(super) struct Environment {
    pub(super) variables: Vec<(String, Vec<u8>)>,
    pub(super) working_dir: PathBuf,
}

impl Environment {
    /// Starts a command as the leader of a session. The caller reaps it.
    pub(super) fn spawn(&self, words: &[String], stdio: [OwnedFd; 3], terminal: bool) -> io::Result<Pid> {
        let (program, arguments) = words.split_first().ok_or_else(|| io::Error::other("the command is empty"))?;
        let [stdin, stdout, stderr] = stdio;
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&self.working_dir).stdin(stdin).stdout(stdout).stderr(stderr);
        command.env_clear().envs(terminal.then_some(("TERM", "xterm")));
        command.envs(self.variables.iter().map(|(name, value)| (name, OsStr::from_bytes(value))));
        sys::lead_session(&mut command, terminal);
        Ok(Pid::from_child(&doing(&format!("run {program:?}"), command.spawn())?))
    }
}

/// A terminal of the container's own `/dev/pts`.
pub(super) struct Terminal {
    pub(super) master: OwnedFd,
    slave: OwnedFd,
}

impl Terminal {
    pub(super) fn open() -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = doing("open a terminal", pty::openpt(flags))?;
        pty::unlockpt(&master)?;
        Ok(Self { slave: pty::ioctl_tiocgptpeer(&master, flags)?, master })
    }

    pub(super) fn stdio(&self) -> io::Result<[OwnedFd; 3]> {
        Ok([self.slave.try_clone()?, self.slave.try_clone()?, self.slave.try_clone()?])
    }
}
