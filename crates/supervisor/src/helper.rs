//! The hidden subcommands under which the agent's own executable does the work that needs another process.

use std::{
    ffi::CStr,
    io::{self, Write},
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::Path,
    process::{Command, ExitCode, Stdio},
};

use rustix::fs::{Mode, OFlags};

use crate::{server, sys};

/// This very program, even after its file has been replaced by an upgrade.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

pub(crate) const SUPERVISOR: Helper = Helper { subcommand: "__supervise", name: c"ferrolet-super", main: server::main };

/// One hidden subcommand.
#[derive(Clone, Copy)]
pub struct Helper {
    /// The first argument.
    pub subcommand: &'static str,
    /// What `ps` calls the process.
    pub name: &'static CStr,
    /// Its work.
    pub main: fn() -> io::Result<ExitCode>,
}

/// Runs this process as the supervisor or one of `helpers`, if that is what it was started as, and gives its exit code.
/// No thread may have been started.
pub fn main(helpers: &[Helper]) -> Option<ExitCode> {
    let wanted = std::env::args_os().nth(1)?;
    let Helper { name, main, .. } = *helpers.iter().chain([&SUPERVISOR]).find(|helper| helper.subcommand == wanted)?;
    let outcome = sys::disinherit().and_then(|()| Ok(rustix::thread::set_name(name)?)).and_then(|()| main());
    Some(outcome.unwrap_or_else(|error| {
        complain(format_args!("{}: {error}", name.to_string_lossy()));
        ExitCode::FAILURE
    }))
}

/// This very program, as the supervisor takes it.
pub fn own_program() -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(OWN_PROGRAM, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// A command that runs a helper with nothing of the agent's environment.
pub fn command(program: impl AsRef<Path>, subcommand: &str) -> Command {
    let mut command = Command::new(program.as_ref());
    command.arg0("ferrolet").arg(subcommand).env_clear().current_dir("/").stdout(Stdio::null());
    command
}

/// The async runtime of a helper.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(2).build()
}

/// Writes to the helpers' log. Unlike `eprintln!` it survives a full disk.
pub(crate) fn complain(message: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{} {message}", ferrolet_backend::Timestamp::now());
}
