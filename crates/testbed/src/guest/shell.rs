//! Running commands in the guest, and driving its units.

use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use super::GUEST_IP;
use crate::sandbox::Network;
use crate::wait::patience;
use crate::{AGENT, CONTAINERD};

/// Where `provision.sh` has a shell listen.
const PORT: u16 = 23;

/// The guest's root shell.
pub(crate) struct Shell(pub(super) Network);

impl Shell {
    /// Runs `script` until a command of it fails, requires success, and gives all that it printed.
    pub(crate) fn run(&self, script: &str) -> Result<String> {
        self.run_within(patience(), script)
    }

    pub(super) fn run_within(&self, limit: Duration, script: &str) -> Result<String> {
        let exchange = || {
            let mut stream = self.0.connect(format!("{GUEST_IP}:{PORT}").parse()?)?;
            stream.set_read_timeout(Some(limit))?;
            stream
                .write_all(format!("sh -ec {} </dev/null 2>&1; printf '\\n%s' $?; exit\n", quote(script)).as_bytes())?;
            let mut answer = Vec::new();
            stream.read_to_end(&mut answer)?;
            let answer = String::from_utf8_lossy(&answer);
            let (output, status) = answer.rsplit_once('\n').context("the connection was cut")?;
            ensure!(status == "0", "status {status}: {}", output.trim());
            Ok(output.to_owned())
        };
        exchange().with_context(|| format!("`{script}` failed in the guest"))
    }

    /// The unit that is the service `name` on a guest.
    pub(crate) fn unit(&self, name: &str) -> Option<Unit<'_>> {
        let name = match name {
            AGENT => "kubelet.service",
            CONTAINERD => "containerd.service",
            _ => return None,
        };
        Some(Unit { shell: self, name })
    }
}

/// One word of a shell command.
pub(crate) fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// A service that the guest's systemd runs.
pub(crate) struct Unit<'a> {
    shell: &'a Shell,
    name: &'static str,
}

impl Unit<'_> {
    pub(crate) fn start(&self) -> Result<()> {
        self.shell.run(&format!("systemctl start {}", self.name)).map(drop)
    }

    /// After a signal that ends it, this waits for the end and keeps systemd from restarting it.
    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        let stop = format!("systemctl stop {}", self.name);
        let send = format!("pid=$({}); [ $pid = 0 ] || kill -{} $pid", self.main_pid(), signal.as_raw());
        let script = match signal {
            Signal::TERM => stop,
            Signal::KILL => format!("{send}; {stop}"),
            _ => send,
        };
        self.shell.run(&script).map(drop)
    }

    pub(crate) fn is_running(&self) -> Result<bool> {
        // Waits ask this over and over, and `systemctl` takes seconds to start.
        let members = format!("/sys/fs/cgroup/system.slice/{}/cgroup.procs", self.name);
        Ok(!self
            .shell
            .run(&format!("[ ! -e {members} ] || {{ read pid <{members} || true; echo $pid; }}"))?
            .trim()
            .is_empty())
    }

    pub(crate) fn log(&self) -> String {
        let log = self.shell.run(&format!("journalctl --output=cat --lines=300 --unit={}", self.name));
        log.unwrap_or_else(|error| format!("{error:#}"))
    }

    fn main_pid(&self) -> String {
        format!("systemctl show --value --property=MainPID {}", self.name)
    }
}
