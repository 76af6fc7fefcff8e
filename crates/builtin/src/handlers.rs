//! The OCI runtimes that RuntimeClasses name, and the short calls that the agent makes to them itself.

use std::{
    env,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use ferrolet_backend::{Error, Result};
use ferrolet_cri::api::{RuntimeHandler, RuntimeHandlerFeatures};
use ferrolet_storage::{During, element};
use futures_util::future::join_all;
use serde_json::Value;
use tokio::{process::Command, time::timeout};

use crate::{BuiltinSettings, OpenError, layout::Layout};

/// In order of preference.
const USUAL: [&str; 2] = ["crun", "runc"];
/// A service's `PATH` may lack these.
const SYSTEM_DIRS: [&str; 4] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Handlers {
    pub default: PathBuf,
    /// The default one, which has no name, and the usual ones that are installed.
    pub listed: Vec<RuntimeHandler>,
    state: PathBuf,
}

impl Handlers {
    pub async fn find(settings: &BuiltinSettings) -> Result<Self, OpenError> {
        let usual: Vec<_> = USUAL.into_iter().filter_map(|name| Some((name, on_path(name)?))).collect();
        let default = settings.oci_runtime.clone().or_else(|| usual.first().map(|(_, program)| program.clone()));
        let default = default.ok_or(OpenError::NoOciRuntime)?;
        let describe = async |(name, program): (&str, PathBuf)| RuntimeHandler {
            name: name.into(),
            features: Some(features(&program).await.unwrap_or_default()),
        };
        let listed = join_all([("", default.clone())].into_iter().chain(usual).map(describe)).await;
        Ok(Self { default, listed, state: Layout::of(settings).oci_state() })
    }

    pub fn program(&self, handler: &str) -> Result<PathBuf> {
        if handler.is_empty() {
            return Ok(self.default.clone());
        }
        on_path(element(handler)?)
            .ok_or_else(|| Error::failed(format!("the RuntimeClass handler {handler:?} names no OCI runtime on PATH")))
    }

    /// What comes before any subcommand about the container in `cgroup`.
    pub fn options(&self, cgroup: &str) -> Vec<String> {
        let systemd = cgroup.ends_with(".scope").then(|| "--systemd-cgroup".into());
        ["--root".into(), self.state.to_string_lossy().into_owned()].into_iter().chain(systemd).collect()
    }
}

/// Whether crun or runc is installed.
pub fn has_oci_runtime() -> bool {
    USUAL.into_iter().any(|name| on_path(name).is_some())
}

/// Where the runtime that a record names is now. Only crun and runc stand in for each other.
pub fn successor(recorded: &Path) -> Option<PathBuf> {
    if recorded.exists() {
        return Some(recorded.into());
    }
    let name = recorded.file_name()?.to_str()?;
    on_path(name).or_else(|| USUAL.iter().find_map(|usual| on_path(usual)).filter(|_| USUAL.contains(&name)))
}

/// Runs an OCI runtime to its end, and gives its output.
pub async fn call(program: &Path, options: &[String], arguments: &[&str]) -> Result<Vec<u8>> {
    let mut command = Command::new(program);
    // A runtime that finds this variable reports the container to systemd as the agent.
    command.env_remove("NOTIFY_SOCKET").args(options).args(arguments).stdin(Stdio::null()).kill_on_drop(true);
    let output = timeout(PATIENCE, command.process_group(0).output()).await;
    let output = output.during("wait for", program)?.during("run", program)?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let (action, cause) = (arguments.first().unwrap_or(&""), String::from_utf8_lossy(&output.stderr));
    Err(Error::failed(format!("{} {action} failed with {}: {}", program.display(), output.status, cause.trim())))
}

/// A runtime that is too old to list its features has neither of these.
async fn features(program: &Path) -> Option<RuntimeHandlerFeatures> {
    let listed: Value = serde_json::from_slice(&call(program, &[], &["features"]).await.ok()?).ok()?;
    Some(RuntimeHandlerFeatures {
        recursive_read_only_mounts: listed["mountOptions"].as_array()?.contains(&"rro".into()),
        user_namespaces: listed["linux"]["mountExtensions"]["idmap"]["enabled"] == true,
    })
}

fn on_path(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).filter(|dir| dir.is_absolute()).chain(SYSTEM_DIRS.map(PathBuf::from));
    let is_program =
        |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    dirs.map(|dir| dir.join(name)).find(is_program)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_that_has_moved_is_found_and_one_that_has_gone_is_not_replaced() {
        assert_eq!(successor(Path::new("/bin/sh")), Some("/bin/sh".into()));
        assert!(successor(Path::new("/moved/away/sh")).is_some_and(|found| found.ends_with("sh") && found.exists()));
        assert_eq!(successor(Path::new("/moved/away/stricter-runtime")), None);
    }
}
