//! A child process that cannot be left behind.

use std::io::{Read, Write};
use std::process::{Child, Command, ExitStatus};
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::wait::eventually;

/// A running program. Dropping it kills it.
pub struct Process(pub(crate) Child);

/// How a program ended, and what it printed.
#[derive(Debug)]
pub struct Output {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Process {
    /// The process ID, as the host sees it.
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// The exit status, if it has ended.
    pub fn status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.0.try_wait()?)
    }

    /// Waits for it to end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        eventually("a program to end", || self.status()?.context("it still runs"))
    }

    pub(crate) fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once reaped, the ID may be someone else's.
        if self.status()?.is_none() {
            kill_process(Pid::from_child(&self.0), signal)?;
        }
        Ok(())
    }

    /// Feeds `input` to a process whose three streams are pipes, and collects the rest.
    pub(crate) fn communicate(mut self, input: &str) -> Result<Output> {
        let mut stdin = self.0.stdin.take().context("no standard input")?;
        let stdout = self.0.stdout.take().context("no standard output")?;
        let stderr = self.0.stderr.take().context("no standard error")?;
        thread::scope(|scope| {
            // A program is free to end without reading its input.
            scope.spawn(move || stdin.write_all(input.as_bytes()).ok());
            let (stdout, stderr) = (scope.spawn(|| read_text(stdout)), scope.spawn(|| read_text(stderr)));
            let status = self.wait();
            drop(self);
            Ok(Output { status: status?, stdout: joined(stdout)?, stderr: joined(stderr)? })
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

fn read_text(mut pipe: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    pipe.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A thread's result, with its panic passed on.
pub(crate) fn joined<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs a command on the host, and gives what it printed.
pub(crate) fn on_host(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
