//! The kubelet's flags, `KubeletConfiguration` file and drop-ins, read to one validated [`Settings`].
//!
//! One table (`table`, with `gates` for feature gates) knows every setting and says whether it is honoured, harmless,
//! warned about or refused. The rest follows from it: `flags` and `files` lay their values over the defaults in
//! `values`, `settings` takes the honoured ones out as plain types, and `help` and the manual are printed from it.

mod files;
mod flags;
mod gates;
mod help;
mod kind;
#[cfg(test)]
mod manual;
mod settings;
mod table;
mod values;

use std::ffi::OsString;

pub use settings::*;

use crate::flags::CommandLine;
use crate::values::Values;

/// The release of Kubernetes whose kubelet this matches.
pub const KUBERNETES_VERSION: &str = "v1.34.3";

/// What a command line asks for.
#[derive(Debug)]
pub enum Invocation {
    /// Write this text, the help or the version, to standard output and exit. It ends in a newline.
    Print(String),
    /// Run the node.
    Run {
        /// How to run it.
        settings: Box<Settings>,
        /// What to log at start: unknown fields, and settings that are accepted without being carried out.
        warnings: Vec<String>,
    },
}

/// Why the node cannot start as asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    /// A flag, file or field is wrong.
    #[error("{place}: {cause}")]
    Invalid {
        /// The flag, or the file with its line and field.
        place: String,
        /// What is wrong there.
        cause: String,
    },
    /// Settings ask for things that are not built. There is one message for each.
    #[error("{}", .0.join("\n"))]
    Refused(Vec<String>),
}

impl ConfigError {
    fn invalid(place: impl ToString, cause: impl ToString) -> Self {
        Self::Invalid { place: place.to_string(), cause: cause.to_string() }
    }
}

/// Reads a kubelet's command line, without the program's name, and the files that it names.
///
/// From low to high precedence: the defaults, `--config`, the drop-ins of `--config-dir`, the flags.
pub fn load(args: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Invocation, ConfigError> {
    let flags = match flags::parse(args.into_iter().map(Into::into).collect())? {
        CommandLine::Help => return Ok(Invocation::Print(help::text())),
        CommandLine::Version => return Ok(Invocation::Print(format!("Kubernetes {KUBERNETES_VERSION}\n"))),
        CommandLine::Flags(flags) => flags,
    };
    let mut values = Values::defaults()?;
    files::apply(flags.path("config"), flags.path("config-dir"), &mut values)?;
    flags.apply(&mut values);
    values.derive_pull_order();
    values.screen()?;
    let settings = Box::new(Settings::take(&mut values)?);
    Ok(Invocation::Run { settings, warnings: values.warnings })
}
