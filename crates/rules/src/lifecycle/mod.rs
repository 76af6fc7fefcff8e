//! The life of one pod on a container runtime, without I/O.
//!
//! A [`Lifecycle`] is told the latest wish, the runtime's facts and the outcome of each step. Its plan is the set of
//! steps that should be under way now. Whoever drives it starts those that are missing and cancels those that are no
//! longer in the set, so a new wish interrupts by changing the plan. All that it remembers can be lost: a new one
//! that is given the published status and the facts carries on where the old one was.

mod action;
mod advance;
mod member;
mod observe;
mod plan;
mod record;
mod report;

use std::{net::IpAddr, sync::Arc, time::Duration};

pub use action::{Action, Done, Lane, Plan, Slot};
use ferrolet_backend::{
    Capabilities, ContainerId, Image, OrEmpty, PodExt, SandboxFacts, SandboxId,
    api::{Container, Pod, PodStatus},
};
use member::Member;
use tokio::time::Instant;

use crate::{
    roster::{Role, roster},
    stop::Stop,
};

/// An event to record.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Notice {
    /// The container that it is about, if not the pod.
    pub slot: Option<Slot>,
    /// Whether it is a warning.
    pub warning: bool,
    /// The event's reason.
    pub reason: String,
    /// The event's message.
    pub message: String,
}

/// What is known of one pod.
#[derive(Debug)]
pub struct Lifecycle {
    /// The pod, with the resources that it was granted.
    pod: Arc<Pod>,
    capabilities: Arc<Capabilities>,
    members: Vec<Member>,
    /// Runs that are not among the last two of any container.
    strays: Vec<Stray>,
    /// Oldest first.
    sandboxes: Vec<Sandbox>,
    /// The addresses of the last usable sandbox, which stay in the status after it.
    ips: Vec<IpAddr>,
    /// By the volume's place in the pod.
    volumes: Vec<VolumeState>,
    network_problem: Option<String>,
    observed: bool,
    /// What an earlier agent published for a static pod, until there are runs to apply it to.
    inheritance: Option<Arc<PodStatus>>,
    prepared: bool,
    ending: Option<Ending>,
    stage: Stage,
    under_way: Vec<Action>,
    holds: Vec<Hold>,
    resize_error: Option<String>,
    notices: Vec<Notice>,
}

#[derive(Debug)]
struct Stray {
    id: ContainerId,
    sandbox: SandboxId,
    may_run: bool,
    kill_at: Instant,
}

#[derive(Debug)]
struct Sandbox {
    facts: SandboxFacts,
    /// A runtime does not say whether a dead sandbox still holds its address, so each is stopped once by this agent.
    stopped: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum VolumeState {
    Missing,
    /// Its files are at hand, and only have to be written.
    Found,
    /// Set up, and kept current by a step that is still under way.
    Live,
    Settled,
}

#[derive(Debug)]
struct Ending {
    stop: Stop,
    /// When whatever still runs is killed. It only ever moves earlier.
    deadline: Instant,
}

/// How far a pod is on its way out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Some of it may run.
    Active,
    /// Nothing runs or will, and its addresses are free.
    Ended,
    /// Its volumes and cgroup are gone too.
    Released,
    /// Nothing is left of it.
    Forgotten,
}

/// Keeps a step from being repeated too soon.
#[derive(Debug)]
struct Hold {
    action: Action,
    until: Instant,
    /// Zero after a success, in case the runtime's facts do not show it yet.
    failures: u32,
    /// Whether the failures were outages, which never count towards the longer back-off of a real failure.
    outage: bool,
}

impl Hold {
    fn covers(&self, action: &Action) -> bool {
        if self.failures == 0 { self.action == *action } else { self.action.is_like(action) }
    }
}

impl Lifecycle {
    /// The lifecycle of an admitted pod. What the pod's status says has run is never taken as not run.
    pub fn new(pod: Arc<Pod>, capabilities: Arc<Capabilities>, now: crate::time::Now) -> Self {
        let mut lifecycle = Self {
            pod: Arc::clone(&pod),
            capabilities,
            members: Vec::new(),
            strays: Vec::new(),
            sandboxes: Vec::new(),
            ips: Vec::new(),
            volumes: vec![VolumeState::Missing; pod.volumes().len()],
            network_problem: None,
            observed: false,
            inheritance: None,
            prepared: false,
            ending: None,
            stage: Stage::Active,
            under_way: Vec::new(),
            holds: Vec::new(),
            resize_error: None,
            notices: Vec::new(),
        };
        lifecycle.members.reserve_exact(pod.declared_containers().count());
        lifecycle.enrol();
        if let Some(status) = &pod.status {
            lifecycle.recall(status, now);
        }
        lifecycle
    }

    /// Takes a newer version of the pod.
    pub fn update(&mut self, pod: Arc<Pod>) {
        let earlier = std::mem::replace(&mut self.pod, pod);
        if earlier.spec == self.pod.spec {
            return;
        }
        self.enrol();
        let versions = earlier.declared_containers().zip(self.pod.declared_containers());
        for (member, (before, after)) in self.members.iter_mut().zip(versions) {
            // More memory is the usual cure for a crash loop.
            if before.resources != after.resources {
                member.forgive_crashes();
            }
        }
    }

    fn enrol(&mut self) {
        let pod = Arc::clone(&self.pod);
        for (slot, (role, container)) in roster(&pod).enumerate() {
            match self.members.get_mut(slot) {
                None => self.members.push(Member::new(role, container)),
                Some(member) => {
                    if member.redefine(&container) {
                        self.holds.retain(|hold| hold.action.slot() != Some(slot));
                    }
                }
            }
        }
    }

    /// Asks the pod to stop. A later call can shorten the grace period, and never extends it.
    pub fn stop(&mut self, stop: &Stop, now: Instant) {
        let deadline = now + stop.grace.max(Duration::from_secs(1));
        let ending = self.ending.get_or_insert_with(|| Ending { stop: stop.clone(), deadline });
        if stop.grace < ending.stop.grace {
            ending.deadline = ending.deadline.min(deadline);
        }
        // An end that has been published is not explained anew.
        ending.stop.merge(stop, self.stage == Stage::Active);
    }

    /// Says why pods cannot get a network at present, if so.
    pub fn set_network_problem(&mut self, problem: Option<&str>) {
        let problem = problem.filter(|_| !self.pod.host_network());
        if self.network_problem.as_deref() != problem {
            self.network_problem = problem.map(str::to_owned);
            if let Some(problem) = problem.filter(|_| self.usable_sandbox().is_none() && self.ending.is_none()) {
                self.warn(None, "NetworkNotReady", format!("network is not ready: {problem}"));
            }
        }
    }

    /// Lets failed steps be tried again at once, because their cause may have passed. Pulls keep their back-off.
    pub fn retry_now(&mut self) {
        self.holds.retain(|hold| matches!(hold.action, Action::Pull { .. }));
    }

    /// The pod, with the resources that it was granted.
    pub fn pod(&self) -> &Arc<Pod> {
        &self.pod
    }

    /// How far the pod is on its way out.
    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// Whether the pod has begun to stop.
    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    /// The container in `slot`.
    pub fn container(&self, slot: Slot) -> &Container {
        let init = self.pod.init_containers();
        let declared = || init.get(slot).unwrap_or_else(|| &self.pod.containers()[slot - init.len()]);
        self.members[slot].ephemeral.as_deref().unwrap_or_else(declared)
    }

    /// How events point at the container in `slot`.
    pub fn field_path(&self, slot: Slot) -> String {
        self.members[slot].role.field_path(&self.container(slot).name)
    }

    /// The image that was fetched for the next run of the container in `slot`.
    pub fn image(&self, slot: Slot) -> Option<&Image> {
        self.members[slot].image.as_deref()
    }

    /// The run whose processes the ephemeral container in `slot` is to see.
    pub fn debug_target(&self, slot: Slot) -> Option<ContainerId> {
        let name = &self.container(slot).name;
        let ephemeral = self.pod.spec().ephemeral_containers.or_empty().iter().find(|each| each.name == *name)?;
        let target = &self.members[self.slot_of(ephemeral.target_container_name.as_deref()?)?];
        Some(target.latest.as_ref()?.facts.id.clone())
    }

    /// The attempt of the newest sandbox.
    pub fn sandbox_attempt(&self) -> u32 {
        self.sandboxes.last().map_or(0, |sandbox| sandbox.facts.attempt)
    }

    /// The pod's addresses, unless it has the node's.
    pub fn own_ips(&self) -> Option<&[IpAddr]> {
        (self.capabilities.sandboxes && !self.pod.host_network()).then_some(&self.ips)
    }

    /// The events since the last call.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// The sandbox in which containers can run now.
    pub fn usable_sandbox(&self) -> Option<SandboxId> {
        if !self.capabilities.sandboxes {
            return (self.stage == Stage::Active).then(SandboxId::default);
        }
        let Sandbox { facts, stopped } = self.sandboxes.last()?;
        (facts.ready && !stopped && (self.pod.host_network() || !facts.ips.is_empty())).then(|| facts.id.clone())
    }

    fn slots(&self) -> std::ops::Range<Slot> {
        0..self.members.len()
    }

    fn slots_of(&self, role: Role) -> impl Iterator<Item = Slot> + Clone {
        self.slots().filter(move |slot| self.members[*slot].role == role)
    }

    fn slot_of(&self, name: &str) -> Option<Slot> {
        self.slots().find(|slot| self.container(*slot).name == name)
    }

    fn is_under_way(&self, lane: &Lane) -> bool {
        self.under_way.iter().any(|action| action.lane() == *lane)
    }

    fn inform(&mut self, slot: Option<Slot>, reason: &str, message: String) {
        self.notices.push(Notice { slot, warning: false, reason: reason.into(), message });
    }

    fn warn(&mut self, slot: Option<Slot>, reason: &str, message: String) {
        self.notices.push(Notice { slot, warning: true, reason: reason.into(), message });
    }
}
