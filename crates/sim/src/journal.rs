//! What has happened to the simulated machine.

use std::{fmt, time::Duration};

use ferrolet_backend::PodRef;

/// One effect, and when it took place.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// The time since the epoch.
    pub at: Duration,
    /// The pod.
    pub pod: PodRef,
    /// What happened to it.
    pub effect: Effect,
}

/// One run of a container. It prints as `app#0`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RunName {
    /// The container's name.
    pub container: String,
    /// Counts its runs from 0.
    pub attempt: u32,
}

/// A change to the machine. A repeated call that changes nothing has none. It prints as, say, `exited app#0 137`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    /// The pod claimed what it holds apart from its sandbox.
    Prepared,
    /// It gave that up.
    Released,
    /// The runtime holds nothing of it any more.
    Forgotten,
    /// The sandbox of this attempt was made.
    SandboxMade(u32),
    /// It died by itself.
    SandboxDied(u32),
    /// It was stopped, and its address freed.
    SandboxStopped(u32),
    /// It was removed.
    SandboxRemoved(u32),
    /// This image was pulled.
    Pulled(String),
    /// A run was created.
    Created(RunName),
    /// It began to run.
    Started(RunName),
    /// This command began in it, as a hook.
    HookRun(RunName, Vec<String>),
    /// It got SIGTERM.
    Signalled(RunName),
    /// It ended with this code.
    Exited(RunName, i32),
    /// It was removed.
    Removed(RunName),
    /// It got new resources.
    Resized(RunName),
    /// This volume was made.
    VolumeSetUp(String),
    /// Its content changed.
    VolumeUpdated(String),
    /// It was removed.
    VolumeTornDown(String),
}

impl fmt::Display for RunName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}#{}", self.container, self.attempt)
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Prepared => write!(f, "prepared"),
            Self::Released => write!(f, "released"),
            Self::Forgotten => write!(f, "forgotten"),
            Self::SandboxMade(attempt) => write!(f, "made sandbox {attempt}"),
            Self::SandboxDied(attempt) => write!(f, "lost sandbox {attempt}"),
            Self::SandboxStopped(attempt) => write!(f, "stopped sandbox {attempt}"),
            Self::SandboxRemoved(attempt) => write!(f, "removed sandbox {attempt}"),
            Self::Pulled(image) => write!(f, "pulled {image}"),
            Self::Created(run) => write!(f, "created {run}"),
            Self::Started(run) => write!(f, "started {run}"),
            Self::HookRun(run, command) => write!(f, "hook {run} {}", command.join(" ")),
            Self::Signalled(run) => write!(f, "signalled {run}"),
            Self::Exited(run, code) => write!(f, "exited {run} {code}"),
            Self::Removed(run) => write!(f, "removed {run}"),
            Self::Resized(run) => write!(f, "resized {run}"),
            Self::VolumeSetUp(name) => write!(f, "set up volume {name}"),
            Self::VolumeUpdated(name) => write!(f, "updated volume {name}"),
            Self::VolumeTornDown(name) => write!(f, "tore down volume {name}"),
        }
    }
}
