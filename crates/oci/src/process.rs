//! A container's command line and environment, and those of a command that joins it.

use std::{collections::HashMap, path::Path};

use ferrolet_cri::api::ContainerConfig;
use ferrolet_storage::{During, FileError, Result};
use serde_json::Value;

use crate::Image;

const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const TERM: &str = "TERM=xterm";

pub fn arguments(container: &ContainerConfig, image: Image<'_>) -> Result<Vec<String>> {
    // Image builders clear an inherited entry point by setting it to one empty word.
    let entrypoint = if image.entrypoint == [""] { &[] } else { image.entrypoint };
    let arguments = match (container.command.as_slice(), container.args.as_slice()) {
        ([], []) => [entrypoint, image.cmd],
        ([], args) => [entrypoint, args],
        (command, args) => [command, args],
    };
    match arguments.concat() {
        none if none.is_empty() => Err(FileError::Invalid("no command specified".into())),
        cut if cut.iter().any(|word| word.contains('\0')) => {
            Err(FileError::Invalid("the command has a NUL byte".into()))
        }
        arguments => Ok(arguments),
    }
}

/// Later variables replace earlier ones. JSON has no room for bytes that are not UTF-8, so they become U+FFFD.
pub fn environment(
    container: &ContainerConfig,
    image: Image<'_>,
    host_name: &str,
    home: &str,
    last: &[String],
) -> Result<Vec<String>> {
    let given = container.envs.iter().map(|pair| format!("{}={}", pair.key, String::from_utf8_lossy(&pair.value)));
    let defaults = [PATH.into(), format!("HOSTNAME={host_name}"), format!("HOME={home}")]
        .into_iter()
        .chain(container.tty.then(|| TERM.into()));
    let (mut variables, mut places) = (Vec::<String>::new(), HashMap::new());
    for variable in defaults.chain(image.env.iter().cloned()).chain(given).chain(last.iter().cloned()) {
        let Some((name, _)) = variable.split_once('=').filter(|(name, _)| !name.is_empty()) else { continue };
        if variable.contains('\0') {
            return Err(FileError::Invalid(format!("the environment variable {name:?} has a NUL byte")));
        }
        let place = *places.entry(name.to_owned()).or_insert(variables.len());
        match variables.get_mut(place) {
            Some(earlier) => *earlier = variable,
            None => variables.push(variable),
        }
    }
    Ok(variables)
}

/// The process file for the runtime's `exec`: a command that is confined as the container with this `config.json` is.
pub fn exec_process(config: &[u8], command: &[String], tty: bool) -> Result<Vec<u8>> {
    let mut config: Value = serde_json::from_slice(config).during("read", Path::new("config.json"))?;
    let Some(process) = config.get_mut("process").filter(|process| process.is_object()) else {
        return Err(FileError::Invalid("config.json has no process".into()));
    };
    process["args"] = command.into();
    process["terminal"] = tty.into();
    if let Some(variables) = process["env"].as_array_mut().filter(|_| tty)
        && !variables.iter().filter_map(Value::as_str).any(|variable| variable.starts_with("TERM="))
    {
        variables.push(TERM.into());
    }
    Ok(process.to_string().into_bytes())
}
