//! What a test does to the machine behind the node's back, and what it reads there.

use ferrolet_backend::{ContainerId, Exit, Health, PodExt, PodFacts, VolumeContent};

use crate::{Effect, Entry, SimRuntime, world::World};

impl World {
    fn latest_run(&self, uid: &str, container: &str) -> Option<ContainerId> {
        Some(self.pods.get(uid)?.runs.iter().rfind(|run| run.facts.name == container)?.facts.id.clone())
    }
}

impl SimRuntime {
    /// Makes a container exit now. False if it was not running.
    pub fn exit(&self, uid: &str, container: &str, code: i32) -> bool {
        self.with(|world| {
            let running = world.latest_run(uid, container).filter(|id| world.running(id).is_ok());
            running.map(|id| world.exit(&id, Exit { code, ..Exit::default() })).is_some()
        })
    }

    /// Makes a container's latest run vanish, with no record of how it ended. False if it had none.
    pub fn drop_run(&self, uid: &str, container: &str) -> bool {
        let erase = |world: &mut World| {
            let id = world.latest_run(uid, container)?;
            let name = world.run(&id).ok()?.name();
            world.erase(&id, name);
            world.changed.push(uid.into());
            Some(())
        };
        self.with(erase).is_some()
    }

    /// Makes a pod's sandbox die. Its containers run on, and it keeps its address. False if none was ready.
    pub fn kill_sandbox(&self, uid: &str) -> bool {
        let kill = |world: &mut World| {
            let sandbox = world.pods.get_mut(uid)?.sandboxes.iter_mut().find(|sandbox| sandbox.facts.ready)?;
            sandbox.facts.ready = false;
            let effect = Effect::SandboxDied(sandbox.facts.attempt);
            world.note(uid, effect);
            world.changed.push(uid.into());
            Some(())
        };
        self.with(kill).is_some()
    }

    /// Changes the answer to pings.
    pub fn set_health(&self, health: Health) {
        *self.0.health.lock() = health;
        self.notifier().inspect(|notifier| notifier.node_changed());
    }

    /// What the runtime holds of a pod. Unlike `observe`, it meets no faults.
    pub fn facts(&self, uid: &str) -> PodFacts {
        self.with(|world| {
            world.pods.get(uid).map_or_else(PodFacts::default, |held| PodFacts {
                sandboxes: held.sandboxes.iter().map(|sandbox| sandbox.facts.clone()).collect(),
                containers: held.runs.iter().map(|run| run.facts.clone()).collect(),
            })
        })
    }

    /// What a volume holds, if the history is kept.
    pub fn volume(&self, uid: &str, name: &str) -> Option<VolumeContent> {
        self.with(|world| world.stored.get(uid)?.volumes.get(name)?.clone())
    }

    /// Every effect so far, in order, if the history is kept.
    pub fn journal(&self) -> Vec<Entry> {
        self.with(|world| world.history.iter().flat_map(|history| &history.journal).cloned().collect())
    }

    /// The journal of one pod as text, such as `["made sandbox 0", "created app#0", "started app#0"]`.
    pub fn story(&self, uid: &str) -> Vec<String> {
        self.journal().iter().filter(|entry| *entry.pod.uid == *uid).map(|entry| entry.effect.to_string()).collect()
    }

    /// Each call so far that a correct node never makes, such as a second start of one attempt, if the history is kept.
    pub fn misuse(&self) -> Vec<String> {
        self.with(|world| world.history.iter().flat_map(|history| &history.misuse).cloned().collect())
    }

    /// A line for each thing that is held for any pod. Images do not count.
    pub fn leftovers(&self) -> Vec<String> {
        self.with(|world| {
            let mut lines = Vec::new();
            for held in world.pods.values() {
                let pod = held.pod.to_ref();
                lines.push(format!("{pod}: {}", if held.prepared { "not released" } else { "not forgotten" }));
                lines.extend(held.sandboxes.iter().map(|sandbox| format!("{pod}: sandbox {}", sandbox.facts.attempt)));
                lines.extend(held.runs.iter().map(|run| format!("{pod}: container {}", run.name())));
            }
            for stored in world.stored.values() {
                lines.push(format!("{}: directory", stored.pod));
                lines.extend(stored.volumes.keys().map(|name| format!("{}: volume {name}", stored.pod)));
            }
            lines
        })
    }
}
