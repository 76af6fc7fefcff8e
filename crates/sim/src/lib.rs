//! A container runtime that exists only in memory, for tests of the node and for simulated fleets.
//!
//! Each container follows a [`Script`] on tokio's clock, which may be paused. The runtime outlives the agents that connect
//! to it, refuses what containerd refuses, and can be told to fail any call ([`Fault`]). An idle container costs no task
//! and no timer: the runtime has one of each, for the next exit that is due.

mod addresses;
mod controls;
mod fault;
mod journal;
mod node;
mod runtime;
mod script;
mod storage;
mod usage;
mod world;

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{
    Capabilities, ContainerId, Feature, Health, NodeDescription, Notifier, Result, Timestamp,
    api::{Container, Pod},
};
use parking_lot::Mutex;
use tokio::{sync::Notify, task::AbortHandle, time::Instant};

use self::{fault::FaultHook, world::World};
pub use self::{
    fault::{Call, Fault, Op},
    journal::{Effect, Entry, RunName},
    script::{Script, Verdicts},
    usage::Usage,
};

/// The simulated machine.
#[derive(Debug, Clone)]
pub struct SimSettings {
    /// What it says about itself.
    pub node: NodeDescription,
    /// What it claims to do. By default, everything.
    pub capabilities: Capabilities,
    /// How long a sandbox takes to make.
    pub sandbox_time: Duration,
    /// Whether the journal, misuse and the content of volumes are kept. They grow without limit. On by default.
    pub keep_history: bool,
}

impl Default for SimSettings {
    fn default() -> Self {
        let features = vec![
            Feature::InitContainers,
            Feature::Sidecars,
            Feature::Probes,
            Feature::Hooks,
            Feature::ExecActions,
            Feature::EphemeralContainers,
            Feature::FileVolumes,
            Feature::EmptyDirVolumes,
            Feature::HostPathVolumes,
            Feature::PersistentVolumes,
            Feature::Resize,
            Feature::HostAccess,
            Feature::UserNamespaces,
        ];
        let capabilities = Capabilities {
            runtime_name: "sim".into(),
            notifies: true,
            sandboxes: true,
            images: true,
            probes: true,
            features,
            ..Capabilities::default()
        };
        let node = NodeDescription::sized("8", "32Gi", 110);
        Self { node, capabilities, sandbox_time: Duration::ZERO, keep_history: true }
    }
}

/// The runtime and its storage. Clones are the same machine.
#[derive(Clone)]
pub struct SimRuntime(Arc<Shared>);

type Scripts = Box<dyn Fn(&Pod, &Container, u32) -> Script + Send + Sync>;

struct Shared {
    epoch: (Instant, Timestamp),
    settings: SimSettings,
    script: Scripts,
    world: Mutex<World>,
    health: Mutex<Health>,
    faults: Mutex<Option<FaultHook>>,
    notifier: Mutex<Option<Notifier>>,
    /// Wakes the calls that wait for a run to end.
    changed: Notify,
    /// Wakes those who wait for memory to run short.
    grown: Notify,
    /// The task that waits for the next exit, and when that is due.
    timer: Mutex<Option<(Duration, AbortHandle)>>,
}

impl SimRuntime {
    /// An empty machine. `epoch` ties the wall clock to tokio's. `script` is asked for each run, with its attempt, and
    /// for each pull, with the number of pulls of that image that have failed.
    pub fn new(
        epoch: (Instant, Timestamp),
        settings: SimSettings,
        script: impl Fn(&Pod, &Container, u32) -> Script + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Shared {
            epoch,
            world: Mutex::new(World::new(epoch.1, settings.keep_history)),
            settings,
            script: Box::new(script),
            health: Mutex::default(),
            faults: Mutex::default(),
            notifier: Mutex::default(),
            changed: Notify::new(),
            grown: Notify::new(),
            timer: Mutex::default(),
        }))
    }

    /// The wall time on this machine.
    pub fn now(&self) -> Timestamp {
        self.0.epoch.1 + self.0.epoch.0.elapsed()
    }

    fn notifier(&self) -> Option<Notifier> {
        self.0.notifier.lock().clone()
    }

    /// The one way to the world: brings it up to date, acts, and tells those who wait.
    fn with<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        let mut world = self.0.world.lock();
        let now = self.0.epoch.0.elapsed();
        world.advance(now);
        let result = act(&mut world);
        world.advance(now);
        self.set_timer(world.exits.first().map(|(due, _)| *due));
        let changed = std::mem::take(&mut world.changed);
        drop(world);
        if !changed.is_empty() {
            self.0.changed.notify_waiters();
            if let Some(notifier) = self.notifier().filter(|_| self.0.settings.capabilities.notifies) {
                changed.iter().for_each(|uid| notifier.pod_changed(uid));
            }
        }
        result
    }

    fn set_timer(&self, due: Option<Duration>) {
        let mut timer = self.0.timer.lock();
        if timer.as_ref().map(|(set_for, _)| *set_for) == due {
            return;
        }
        timer.take().inspect(|(_, task)| task.abort());
        *timer = due.and_then(|due| {
            let (shared, deadline) = (Arc::downgrade(&self.0), self.0.epoch.0.checked_add(due)?);
            let task = tokio::spawn(async move {
                tokio::time::sleep_until(deadline).await;
                if let Some(shared) = shared.upgrade() {
                    Self(shared).with(|_| ());
                }
            });
            Some((due, task.abort_handle()))
        });
    }

    /// Serves a call that takes no time.
    async fn apply<T>(&self, call: (Op, &str, &str), act: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        self.serve(call, async { self.with(act) }).await
    }

    async fn ended(&self, id: &ContainerId) {
        loop {
            let changed = self.0.changed.notified();
            if self.with(|world| world.running(id).is_err()) {
                return;
            }
            changed.await;
        }
    }
}
