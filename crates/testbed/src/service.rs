//! The node's long-running programs, by name: what an init system would do for it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use rustix::process::Signal;

use crate::guest::Unit;
use crate::process::Process;
use crate::sandbox::Sandbox;
use crate::wait::eventually;

/// The service name of the node's agent.
pub const AGENT: &str = "agent";
/// The service name of containerd.
pub const CONTAINERD: &str = "containerd";
/// The service name of the API server.
pub const API_SERVER: &str = "apiserver";
/// The services that a real cluster would run on other machines.
pub const CONTROL_PLANE: [&str; 6] =
    ["etcd", API_SERVER, "controller-manager", "scheduler", "registry", "private-registry"];

#[derive(Default)]
pub(crate) struct Services(Mutex<BTreeMap<String, Entry>>);

#[derive(Default)]
struct Entry {
    command: Vec<OsString>,
    process: Option<Process>,
    /// Where the latest run's output begins in the log.
    log_start: usize,
}

/// A handle on one named program of the node. Stopping one that does not run does nothing.
pub struct Service<'a> {
    pub(crate) name: &'a str,
    pub(crate) services: &'a Services,
    pub(crate) sandbox: &'a Sandbox,
    /// Set if a guest's systemd runs it, in our place.
    pub(crate) unit: Option<Unit<'a>>,
}

impl Service<'_> {
    /// Makes `command`, a program and its arguments, this service. Whatever ran under the name is stopped first.
    pub fn launch(&self, command: impl IntoIterator<Item = impl Into<OsString>>) -> Result<()> {
        self.stop()?;
        self.entries().entry(self.name.to_owned()).or_default().command = command.into_iter().map(Into::into).collect();
        self.start()
    }

    /// Stops it, and starts it with one more flag from now on.
    pub fn relaunch_with(&self, flag: &str) -> Result<()> {
        let command = self.entries().get(self.name).map(|entry| entry.command.clone()).unwrap_or_default();
        self.launch(command.into_iter().chain([flag.into()]))
    }

    /// Starts it again with its last command, unless it runs.
    pub fn start(&self) -> Result<()> {
        if let Some(unit) = &self.unit {
            return unit.start();
        }
        if self.is_running()? {
            return Ok(());
        }
        let mut entries = self.entries();
        let entry = entries.get_mut(self.name).with_context(|| format!("no service is called {}", self.name))?;
        let (program, arguments) = entry.command.split_first().context("the command is empty")?;
        let log = File::options().create(true).append(true).open(self.log_path())?;
        entry.log_start = log.metadata()?.len().try_into()?;
        let mut command = self.sandbox.command(program);
        entry.process = Some(self.sandbox.spawn(command.args(arguments).stdout(log.try_clone()?).stderr(log))?);
        Ok(())
    }

    /// Asks it to end, and waits until it has.
    pub fn stop(&self) -> Result<()> {
        self.signal(Signal::TERM)?;
        self.thaw()?;
        self.wait().map(drop)
    }

    /// Does what Ctrl-C would, and does not wait.
    pub fn interrupt(&self) -> Result<()> {
        self.signal(Signal::INT)
    }

    /// Ends it as a crash would.
    pub fn kill(&self) -> Result<()> {
        self.signal(Signal::KILL)?;
        self.wait().map(drop)
    }

    /// Makes it hang, with its sockets open.
    pub fn freeze(&self) -> Result<()> {
        self.signal(Signal::STOP)
    }

    /// Lets it go on after [`Self::freeze`].
    pub fn thaw(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    /// Waits for it to end. There is no status if it never ran.
    pub fn wait(&self) -> Result<Option<ExitStatus>> {
        eventually(&format!("{} to end", self.name), || {
            self.with_process(|process| process.status()?.context("it still runs"))
        })
    }

    /// Waits until `is_ready` holds, and fails at once, with the end of the log, if the service ends first.
    pub fn wait_until(&self, what: &str, mut is_ready: impl FnMut() -> Result<bool>) -> Result<()> {
        let outcome = crate::until(what, || Ok(!self.is_running()? || is_ready()?));
        if !self.is_running()? {
            bail!("{} ended while we waited for {what}:\n{}", self.name, self.log_tail());
        }
        outcome.with_context(|| format!("the log of {} ends:\n{}\n", self.name, self.log_tail()))
    }

    /// Whether its process exists, frozen or not.
    pub fn is_running(&self) -> Result<bool> {
        if let Some(unit) = &self.unit {
            return unit.is_running();
        }
        Ok(self.with_process(Process::status)? == Some(None))
    }

    /// Its process ID, as the host sees it.
    pub fn pid(&self) -> Result<u32> {
        self.with_process(|process| Ok(process.pid()))?.with_context(|| format!("{} never ran", self.name))
    }

    /// What it has printed since it was last started.
    pub fn log(&self) -> String {
        if let Some(unit) = &self.unit {
            return unit.log();
        }
        let start = self.entries().get(self.name).map_or(0, |entry| entry.log_start);
        let log = fs::read(self.log_path()).unwrap_or_default();
        String::from_utf8_lossy(log.get(start..).unwrap_or_default()).into_owned()
    }

    fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(15)..].join("\n")
    }

    fn log_path(&self) -> PathBuf {
        log_directory(self.sandbox).join(format!("{}.log", self.name))
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        if let Some(unit) = &self.unit {
            return unit.signal(signal);
        }
        self.with_process(|process| process.signal(signal)).map(drop)
    }

    fn with_process<T>(&self, act: impl FnOnce(&mut Process) -> Result<T>) -> Result<Option<T>> {
        self.entries().get_mut(self.name).and_then(|entry| entry.process.as_mut()).map(act).transpose()
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<String, Entry>> {
        self.services.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn log_directory(sandbox: &Sandbox) -> PathBuf {
    sandbox.state().join("log")
}
