//! AppArmor profiles. The default one is loaded when the first container needs it.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use ferrolet_cri::api::{LinuxContainerSecurityContext, ProfileType};
use ferrolet_storage::{During, FileError, Result};
use parking_lot::Mutex;

const NAME: &str = "ferrolet-default";
const PROFILE: &str = include_str!("apparmor.profile");
const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

#[derive(Debug, Default)]
pub struct AppArmor {
    enabled: bool,
    parser: Option<PathBuf>,
    /// Whether this process has loaded its version of the default profile.
    current: Mutex<bool>,
}

impl AppArmor {
    pub fn detect() -> Self {
        let enabled = ferrolet_linux::machine::has_apparmor();
        let parser = ["/sbin/apparmor_parser", "/usr/sbin/apparmor_parser"].map(PathBuf::from);
        let parser = parser.into_iter().find(|path| enabled && path.exists());
        if enabled && parser.is_none() {
            tracing::warn!("Containers get no default AppArmor profile, because apparmor_parser is not installed");
        }
        Self { enabled, parser, current: Mutex::default() }
    }

    /// The name of the container's profile, which is loaded.
    pub fn profile(&self, security: &LinuxContainerSecurityContext) -> Result<Option<String>> {
        let refuse = |why: &str| Err(FileError::Invalid(format!("cannot apply the AppArmor profile: {why}")));
        let asked = security.apparmor.as_ref().map(|profile| (profile.profile_type(), profile.localhost_ref.as_str()));
        match (asked, &self.parser) {
            (Some((ProfileType::Unconfined, _)), _) => Ok(None),
            (Some(_), _) if !self.enabled => refuse("AppArmor is not enabled on the node"),
            (Some((ProfileType::Localhost, name)), _) if is_loaded(name)? => Ok(Some(name.into())),
            (Some((ProfileType::Localhost, name)), _) => refuse(&format!("{name:?} is not loaded")),
            _ if security.privileged => Ok(None),
            (None, None) => Ok(None),
            (Some(_), None) => refuse("apparmor_parser is not installed"),
            (_, Some(parser)) => {
                let mut current = self.current.lock();
                // Restarting the system's AppArmor service can unload profiles that it does not know.
                if !*current || !is_loaded(NAME)? {
                    load(parser).during("load the default AppArmor profile with", parser)?;
                    *current = true;
                }
                Ok(Some(NAME.into()))
            }
        }
    }
}

fn is_loaded(name: &str) -> Result<bool> {
    let list = fs::read_to_string(LOADED).during("read", Path::new(LOADED))?;
    Ok(list.lines().any(|line| line.rsplit_once(" (").is_some_and(|(loaded, _)| loaded == name)))
}

fn load(parser: &Path) -> io::Result<()> {
    let mut command = Command::new(parser);
    command.args(["--replace", "--skip-cache"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    let written = child.stdin.take().map_or(Ok(()), |mut input| input.write_all(PROFILE.as_bytes()));
    let output = child.wait_with_output()?;
    if output.status.success() {
        written
    } else {
        Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim()))
    }
}
