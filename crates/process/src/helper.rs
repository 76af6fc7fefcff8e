//! The hidden subcommands under which the agent's own executable does the work that needs another process.

use std::{
    io::{self, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode, Stdio},
};

use crate::{container, supervisor, sys};

/// This very program, even after its file has been replaced by an upgrade.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";

pub(crate) const SUPERVISE: &str = "__supervise";
pub(crate) const CONTAIN: &str = "__contain";
pub(crate) const TRY_CONFINEMENT: &str = "__try-confinement";

/// Runs this process as one of the provider's helpers, if that is what it was started as, and gives its exit code.
///
/// Call it first in `main`, before any thread or runtime is started:
///
/// ```no_run
/// fn main() -> std::process::ExitCode {
///     if let Some(code) = ferrolet_process::helper_main() {
///         return code;
///     }
///     // The program's own work.
///     std::process::ExitCode::SUCCESS
/// }
/// ```
pub fn helper_main() -> Option<ExitCode> {
    let (name, main): (_, fn() -> io::Result<ExitCode>) = match std::env::args_os().nth(1)?.to_str()? {
        SUPERVISE => (c"ferrolet-super", supervisor::main),
        CONTAIN => (c"ferrolet-init", container::main),
        TRY_CONFINEMENT => (c"ferrolet-check", container::try_confinement_main),
        _ => return None,
    };
    let outcome = sys::disinherit().and_then(|()| Ok(rustix::thread::set_name(name)?)).and_then(|()| main());
    Some(outcome.unwrap_or_else(|error| {
        complain(format_args!("{}: {error}", name.to_string_lossy()));
        ExitCode::FAILURE
    }))
}

/// A command that runs a helper with nothing of the agent's environment.
pub(crate) fn command(program: impl AsRef<Path>, subcommand: &str) -> Command {
    let mut command = Command::new(program.as_ref());
    command.arg0("ferrolet").arg(subcommand).env_clear().current_dir("/").stdout(Stdio::null());
    command
}

pub(crate) fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(2).build()
}

/// Writes to the helpers' log. Unlike `eprintln!` it survives a full disk.
pub(crate) fn complain(message: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{} {message}", ferrolet_backend::Timestamp::now());
}
