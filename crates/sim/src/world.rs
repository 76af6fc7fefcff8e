//! The state of the simulated machine, and its instantaneous changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use ferrolet_backend::{
    ContainerFacts, ContainerId, ContainerSpec, ContainerState, Error, Exit, Image, PodExt, PodRef, PodUid, ProbeKind,
    Result, SandboxFacts, SandboxId, SandboxSpec, Timestamp, api::Pod,
};

use crate::{Effect, Entry, RunName, Script, Usage, addresses::Addresses, storage::Stored, usage::Meter};

pub(crate) const KILLED: i32 = 137;

#[derive(Default)]
pub(crate) struct World {
    pub epoch: Timestamp,
    /// The time since the epoch.
    pub now: Duration,
    pub pods: BTreeMap<PodUid, SimPod>,
    pub stored: BTreeMap<PodUid, Stored>,
    pub images: BTreeMap<String, Image>,
    pub failed_pulls: BTreeMap<String, u32>,
    pub addresses: Addresses,
    /// When runs are due to exit, or to answer a probe differently. An entry outlives a run that ends sooner.
    pub exits: BTreeSet<(Duration, ContainerId)>,
    /// The pods that the node has yet to be told about.
    pub changed: Vec<PodUid>,
    pub history: Option<History>,
    pub meter: Meter,
    pub reboots: u32,
    serial: u64,
}

#[derive(Default)]
pub(crate) struct History {
    pub journal: Vec<Entry>,
    pub misuse: Vec<String>,
}

#[derive(Default)]
pub(crate) struct SimPod {
    pub pod: PodRef,
    /// Those of a static pod, as it was last handed in.
    pub annotations: BTreeMap<String, String>,
    pub prepared: bool,
    pub sandboxes: Vec<Sandbox>,
    pub runs: Vec<Run>,
}

pub(crate) struct Sandbox {
    pub facts: SandboxFacts,
    /// A sandbox that died is not ready, but holds its address until it is stopped.
    pub stopped: bool,
}

pub(crate) struct Run {
    pub facts: ContainerFacts,
    pub script: Script,
    pub started: Option<Duration>,
    pub signalled: bool,
    pub meter: Meter,
    /// What its exec probes run.
    pub probe_commands: Box<[(ProbeKind, Vec<String>)]>,
    /// When it is due to exit, with what code and reason.
    pub ending: Option<(Duration, i32, String)>,
}

impl Run {
    pub(crate) fn name(&self) -> RunName {
        RunName { container: self.facts.name.clone(), attempt: self.facts.attempt }
    }
}

/// Ids begin with their pod's UID.
pub(crate) fn owner(id: &str) -> &str {
    id.rsplit_once('.').map_or("", |(uid, _)| uid)
}

impl World {
    pub(crate) fn new(epoch: Timestamp, keep_history: bool) -> Self {
        Self { epoch, history: keep_history.then(History::default), meter: Meter::idle(), ..Self::default() }
    }

    /// Lets time pass, and with it each exit at its own moment.
    pub(crate) fn advance(&mut self, now: Duration) {
        while self.exits.first().is_some_and(|(due, _)| *due <= now)
            && let Some((due, id)) = self.exits.pop_first()
        {
            self.now = due;
            match self.running(&id).map(|run| run.ending.take_if(|(at, ..)| *at <= due)) {
                Ok(Some((_, code, reason))) => self.exit(&id, Exit { code, reason, ..Exit::default() }),
                Ok(None) => self.changed.push(owner(&id).into()),
                Err(_) => {}
            }
        }
        self.now = now;
    }

    pub(crate) fn note(&mut self, uid: &str, effect: Effect) {
        let Some(history) = &mut self.history else { return };
        let pod = self.pods.get(uid).map(|held| held.pod.clone());
        let pod = pod.or_else(|| Some(self.stored.get(uid)?.pod.clone()));
        let pod = pod.unwrap_or_else(|| PodRef { uid: uid.into(), ..PodRef::default() });
        history.journal.push(Entry { at: self.now, pod, effect });
    }

    /// Notes a call that a correct node never makes, and gives the error for it.
    pub(crate) fn misuse(&mut self, uid: &str, what: String) -> Error {
        self.history.iter_mut().for_each(|history| history.misuse.push(format!("pod {uid}: {what}")));
        Error::failed(what)
    }

    pub(crate) fn hold(&mut self, pod: &Pod) -> &mut SimPod {
        let id = pod.to_ref();
        let held = self.pods.entry(id.uid.clone()).or_insert_with(|| SimPod { pod: id, ..SimPod::default() });
        held.annotations = pod.metadata.annotations.as_ref().filter(|_| pod.is_static()).cloned().unwrap_or_default();
        held
    }

    pub(crate) fn is_running(&self, uid: &str) -> bool {
        self.pods.get(uid).is_some_and(|held| held.runs.iter().any(|run| run.facts.is_running()))
    }

    fn new_id(&mut self, uid: &str) -> String {
        self.serial += 1;
        format!("{uid}.{}", self.serial)
    }

    pub(crate) fn run(&mut self, id: &ContainerId) -> Result<&mut Run> {
        let run = self.pods.get_mut(owner(id)).and_then(|held| held.runs.iter_mut().find(|run| run.facts.id == *id));
        run.ok_or_else(|| Error::NotFound(format!("container {id} not found")))
    }

    pub(crate) fn running(&mut self, id: &ContainerId) -> Result<&mut Run> {
        Some(self.run(id)?)
            .filter(|run| run.facts.is_running())
            .ok_or_else(|| Error::failed(format!("{id} is not running")))
    }

    pub(crate) fn sandbox(&mut self, id: &SandboxId) -> Result<&mut Sandbox> {
        let held = self.pods.get_mut(owner(id));
        let sandbox = held.and_then(|held| held.sandboxes.iter_mut().find(|sandbox| sandbox.facts.id == *id));
        sandbox.ok_or_else(|| Error::NotFound(format!("sandbox {id} not found")))
    }

    /// Without sandboxes the id is empty, and there is nothing to be wrong.
    pub(crate) fn check_sandbox(&mut self, id: &SandboxId) -> Result<()> {
        let ready = id.is_empty() || self.sandbox(id).is_ok_and(|sandbox| sandbox.facts.ready);
        ready.then_some(()).ok_or_else(|| Error::failed(format!("sandbox {id} is not running")))
    }

    pub(crate) fn create_sandbox(&mut self, spec: &SandboxSpec) -> Result<()> {
        let (uid, attempt) = (spec.pod.uid(), spec.attempt);
        let others = &self.hold(&spec.pod).sandboxes;
        if others.iter().any(|other| other.facts.attempt == attempt) {
            return Err(self.misuse(uid, format!("the name of sandbox {attempt} is reserved")));
        }
        if others.iter().any(|other| other.facts.ready) {
            self.misuse(uid, format!("sandbox {attempt} was made beside a ready one"));
        }
        let mut ips = Vec::new();
        if !spec.pod.host_network() {
            ips.push(self.addresses.take().ok_or_else(|| Error::failed("no IP addresses available"))?);
        }
        let facts = SandboxFacts { id: self.new_id(uid).into(), attempt, ready: true, ips };
        let sandboxes = &mut self.hold(&spec.pod).sandboxes;
        sandboxes.reserve_exact(1);
        sandboxes.push(Sandbox { facts, stopped: false });
        self.note(uid, Effect::SandboxMade(attempt));
        Ok(())
    }

    fn runs_in(&self, sandbox: &SandboxId) -> Vec<ContainerId> {
        let runs = self.pods.get(owner(sandbox)).into_iter().flat_map(|held| &held.runs);
        runs.filter(|run| run.facts.sandbox == *sandbox).map(|run| run.facts.id.clone()).collect()
    }

    pub(crate) fn stop_sandbox(&mut self, id: &SandboxId) -> Result<()> {
        self.runs_in(id).iter().for_each(|run| self.kill(run));
        let sandbox = self.sandbox(id)?;
        if !std::mem::replace(&mut sandbox.stopped, true) {
            sandbox.facts.ready = false;
            let (attempt, ips) = (sandbox.facts.attempt, std::mem::take(&mut sandbox.facts.ips));
            ips.into_iter().for_each(|ip| self.addresses.free(ip));
            self.note(owner(id), Effect::SandboxStopped(attempt));
        }
        Ok(())
    }

    pub(crate) fn remove_sandbox(&mut self, id: &SandboxId) -> Result<()> {
        let Sandbox { facts: SandboxFacts { attempt, .. }, stopped } = *self.sandbox(id)?;
        if !stopped {
            self.misuse(owner(id), format!("sandbox {attempt} was removed before it was stopped"));
            self.stop_sandbox(id)?;
        }
        self.runs_in(id).iter().try_for_each(|run| self.remove(run))?;
        self.pods.entry(owner(id).into()).and_modify(|held| held.sandboxes.retain(|other| other.facts.id != *id));
        self.note(owner(id), Effect::SandboxRemoved(attempt));
        Ok(())
    }

    pub(crate) fn create(&mut self, spec: &ContainerSpec, script: Script) -> Result<ContainerId> {
        let (pod, id) = (&spec.sandbox.pod, ContainerId::from(self.new_id(spec.sandbox.pod.uid())));
        self.check_sandbox(&spec.sandbox_id)?;
        let facts = ContainerFacts {
            state: ContainerState::Created,
            resources: spec.container.resources.clone().map(Box::new),
            ..ContainerFacts::started(spec, id.clone())
        };
        let probes = [
            (ProbeKind::Startup, &spec.container.startup_probe),
            (ProbeKind::Liveness, &spec.container.liveness_probe),
            (ProbeKind::Readiness, &spec.container.readiness_probe),
        ];
        let commands = probes
            .into_iter()
            .filter_map(|(kind, probe)| Some((kind, probe.as_ref()?.exec.as_ref()?.command.clone()?)));
        let (probe_commands, meter) = (commands.collect(), Meter::default());
        let run = Run { facts, script, started: None, signalled: false, meter, probe_commands, ending: None };
        let (name, runs) = (run.name(), &mut self.hold(pod).runs);
        if runs.iter().any(|other| other.name() == name) {
            return Err(self.misuse(pod.uid(), format!("the name of container {name} is reserved")));
        }
        runs.reserve_exact(1);
        runs.push(run);
        self.note(pod.uid(), Effect::Created(name));
        Ok(id)
    }

    pub(crate) fn start(&mut self, id: &ContainerId) -> Result<()> {
        let (now, epoch) = (self.now, self.epoch);
        let run = self.run(id)?;
        if run.facts.state != ContainerState::Created {
            return Ok(());
        }
        let (name, sandbox, script) = (run.name(), run.facts.sandbox.clone(), run.script.clone());
        if let Some(message) = self.check_sandbox(&sandbox).err().map(|error| error.to_string()).or(script.start_error)
        {
            self.exit(id, Exit { code: 128, reason: "StartError".into(), message: message.clone(), ..Exit::default() });
            return Err(Error::waiting("RunContainerError", message));
        }
        if self.pods[owner(id)].runs.iter().any(|other| other.facts.name == name.container && other.facts.is_running())
        {
            self.misuse(owner(id), format!("{name} was started while another run of it was running"));
        }
        let run = self.run(id)?;
        (run.facts.state, run.started) = (ContainerState::Running { started: epoch + now }, Some(now));
        self.set_usage(id, script.usage);
        self.announce_turns(id);
        self.note(owner(id), Effect::Started(name));
        self.end_after(id, script.run_time.unwrap_or(Duration::MAX), script.exit_code, script.exit_reason);
        Ok(())
    }

    /// Has the node told whenever the answer to one of the run's probes changes.
    pub(crate) fn announce_turns(&mut self, id: &ContainerId) {
        let now = self.now;
        let Ok(run) = self.running(id) else { return };
        let turns = run.script.turns().map(|age| run.started.unwrap_or(now).saturating_add(age));
        let turns: Vec<_> = turns.filter(|due| *due > now).map(|due| (due, id.clone())).collect();
        self.exits.extend(turns);
    }

    pub(crate) fn set_usage(&mut self, id: &ContainerId, usage: Usage) {
        let (now, mut machine) = (self.now, self.meter);
        let Ok(run) = self.run(id) else { return };
        run.meter.set(usage, &mut machine, now);
        self.meter = machine;
    }

    /// Sends SIGTERM, once.
    pub(crate) fn signal(&mut self, id: &ContainerId) {
        let Some(run) = self.running(id).ok().filter(|run| !run.signalled) else { return };
        run.signalled = true;
        let (name, delay, code) = (run.name(), run.script.stop_time, run.script.stop_code);
        self.note(owner(id), Effect::Signalled(name));
        self.end_after(id, delay, code, String::new());
    }

    /// Schedules an exit, unless one is due sooner.
    pub(crate) fn end_after(&mut self, id: &ContainerId, delay: Duration, code: i32, reason: String) {
        let due = self.now.saturating_add(delay);
        let Ok(run) = self.run(id) else { return };
        if due < run.ending.as_ref().map_or(Duration::MAX, |(sooner, ..)| *sooner) {
            run.ending = Some((due, code, reason));
            self.exits.insert((due, id.clone()));
        }
    }

    pub(crate) fn kill(&mut self, id: &ContainerId) {
        if self.running(id).is_ok() {
            self.exit(id, Exit { code: KILLED, ..Exit::default() });
        }
    }

    /// Ends a run now. The times of `exit` are filled in.
    pub(crate) fn exit(&mut self, id: &ContainerId, exit: Exit) {
        let (now, epoch) = (self.now, self.epoch);
        let Ok(run) = self.run(id) else { return };
        let effect = Effect::Exited(run.name(), exit.code);
        let started = run.started.map(|started| epoch + started);
        (run.facts.state, run.ending) = (ContainerState::Exited(Exit { started, finished: epoch + now, ..exit }), None);
        self.set_usage(id, Usage::default());
        self.note(owner(id), effect);
        self.changed.push(owner(id).into());
    }

    pub(crate) fn remove(&mut self, id: &ContainerId) -> Result<()> {
        let name = self.run(id)?.name();
        if self.running(id).is_ok() {
            self.misuse(owner(id), format!("{name} was removed while it ran"));
            self.kill(id);
        }
        self.erase(id, name);
        Ok(())
    }

    pub(crate) fn erase(&mut self, id: &ContainerId, name: RunName) {
        self.set_usage(id, Usage::default());
        self.pods.entry(owner(id).into()).and_modify(|held| held.runs.retain(|run| run.facts.id != *id));
        self.note(owner(id), Effect::Removed(name));
    }
}
