//! What a test or a scenario does to the machine behind the node's back, and what it reads there.

use ferrolet_backend::{ContainerId, Exit, Health, PodExt, PodFacts, VolumeContent, api::Pod};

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

    /// Cuts the power and restores it. Every run is then found as containerd finds it, and no sandbox is ready.
    pub fn reboot(&self) {
        self.with(|world| {
            let runs = world.pods.values().flat_map(|held| &held.runs).filter(|run| run.facts.is_running());
            for id in runs.map(|run| run.facts.id.clone()).collect::<Vec<_>>() {
                world.exit(&id, Exit { code: 255, reason: "Unknown".into(), ..Exit::default() });
            }
            world
                .pods
                .values_mut()
                .flat_map(|held| &mut held.sandboxes)
                .for_each(|sandbox| sandbox.facts.ready = false);
            world.reboots += 1;
        });
    }

    /// Asks anew for the scripts of a pod's running containers, and follows those that differ. An exit that is due
    /// after SIGTERM still comes. A script with a start error is not followed, and the pod is warned.
    pub fn rescript(&self, pod: &Pod) {
        for container in pod.declared_containers() {
            let Some(id) = self.with(|world| world.latest_run(pod.uid(), &container.name)) else { continue };
            let Ok(attempt) = self.with(|world| world.running(&id).map(|run| run.facts.attempt)) else { continue };
            let script = (self.0.script)(pod, container, attempt);
            if let Some(error) = script.start_error {
                self.notifier().inspect(|notifier| notifier.warn(pod.uid(), "InvalidSimulation", error));
                return;
            }
            self.with(|world| {
                let now = world.now;
                let Some(run) = world.running(&id).ok().filter(|run| run.script != script) else { return };
                let age = now - run.started.unwrap_or(now);
                run.script = script.clone();
                if !run.signalled {
                    run.ending = None;
                }
                world.set_usage(&id, script.usage);
                world.announce_turns(&id);
                world.changed.push(pod.uid().into());
                if let Some(run_time) = script.run_time {
                    world.end_after(&id, run_time.saturating_sub(age), script.exit_code, script.exit_reason);
                }
            });
        }
        self.0.grown.notify_waiters();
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
                let pod = &held.pod;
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
