//! The hidden subcommands under which the agent's own executable does the work that needs another process.

use std::process::ExitCode;

use ferrolet_supervisor::helper::{self, Helper};

use crate::container;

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
    helper::main(&[
        Helper { subcommand: CONTAIN, name: c"ferrolet-init", main: container::main },
        Helper { subcommand: TRY_CONFINEMENT, name: c"ferrolet-check", main: container::try_confinement_main },
    ])
}
