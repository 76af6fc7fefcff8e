//! The command line, read as Go's pflag reads it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use serde_json::Value;

use crate::ConfigError;
use crate::kind::{Kind, go_bool};
use crate::table::{self, Setting};
use crate::values::Values;

pub(crate) enum CommandLine {
    Help,
    Version,
    Flags(Flags),
}

/// The value of each flag that was given.
pub(crate) struct Flags(Vec<(&'static Setting, Value)>);

impl Flags {
    /// The value of a flag that names a file.
    pub(crate) fn path(&self, flag: &str) -> Option<&Path> {
        self.0.iter().find(|(setting, _)| setting.flag == flag).and_then(|(_, value)| value.as_str()).map(Path::new)
    }

    /// A flag replaces the files' whole value, except that feature gates merge by name.
    pub(crate) fn apply(self, values: &mut Values) {
        for (setting, value) in self.0 {
            let place = |key: &str| format!("--{} {key}", setting.flag).trim_end().to_owned();
            if setting.kind == Kind::Switches {
                values.merge(setting, value, &place);
            } else {
                values.replace(setting, value, &place);
            }
        }
    }
}

pub(crate) fn parse(args: Vec<OsString>) -> Result<CommandLine, ConfigError> {
    let args = args.into_iter().map(OsString::into_string).collect::<Result<Vec<_>, _>>();
    let mut args = args.map_err(|arg| ConfigError::invalid(arg.display(), "not UTF-8 text"))?.into_iter();
    let mut texts = BTreeMap::<&str, (&Setting, String)>::new();
    while let Some(arg) = args.next() {
        let Some((flag, attached)) = split(&arg) else {
            let cause = "expected a flag; a boolean's value goes after '=', as in --flag=false";
            return Err(ConfigError::invalid(arg.split('=').next().unwrap_or_default(), cause));
        };
        match (flag.as_str(), attached.and_then(go_bool)) {
            ("help" | "version", Some(false)) => continue,
            ("help", _) => return Ok(CommandLine::Help),
            ("version", _) => return Ok(CommandLine::Version),
            _ => {}
        }
        let invalid = |cause| ConfigError::invalid(format!("--{flag}"), cause);
        let setting = table::settings().find(|setting| !flag.is_empty() && setting.flag == flag);
        let setting = setting.ok_or_else(|| invalid("unknown flag; --help lists them all"))?;
        let mut text = match attached {
            Some(text) => text.to_owned(),
            None if setting.kind == Kind::Bool => "true".to_owned(),
            None => args.next().ok_or_else(|| invalid("needs a value"))?,
        };
        if let Some(((_, earlier), joiner)) = texts.get(setting.flag).zip(setting.kind.joiner()) {
            text = format!("{earlier}{joiner}{text}");
        }
        texts.insert(setting.flag, (setting, text));
    }
    let read = |(setting, text): (&'static Setting, String)| match setting.kind.read_flag(&text) {
        Ok(value) => Ok((setting, value)),
        Err(cause) => Err(ConfigError::invalid(format!("--{}", setting.flag), cause)),
    };
    Ok(CommandLine::Flags(Flags(texts.into_values().map(read).collect::<Result<_, _>>()?)))
}

/// A flag's name, and its value if that is in the same argument.
fn split(arg: &str) -> Option<(String, Option<&str>)> {
    if let Some(long) = arg.strip_prefix("--") {
        let (name, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
        Some((name.replace('_', "-"), value))
    } else if let Some(level) = arg.strip_prefix("-v") {
        Some(("v".to_owned(), (!level.is_empty()).then(|| level.strip_prefix('=').unwrap_or(level))))
    } else {
        (arg == "-h").then(|| ("help".to_owned(), None))
    }
}
