//! The steps that a plan is made of.

use ferrolet_backend::{ContainerId, Image, ProbeKind, SandboxId};
use tokio::time::Instant;

/// A container's place in its pod's [roster](crate::roster).
pub type Slot = usize;

/// One step. It lasts until it has an outcome, or until it drops out of the plan.
#[derive(Debug, Clone, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields repeat from step to step")]
pub enum Action {
    /// Claim the pod's cgroup, and look up its runtime class.
    Prepare,
    /// Set up the volume at this place in the pod, then keep it current.
    Volume(usize),
    /// Make a sandbox.
    CreateSandbox { attempt: u32 },
    /// End a sandbox and free its addresses.
    StopSandbox(SandboxId),
    /// Forget a sandbox.
    RemoveSandbox(SandboxId),
    /// Find or fetch the image for a container's next run.
    Pull { slot: Slot, hash: u32 },
    /// Start a run. Without an attempt, none is known to have come before.
    Start { slot: Slot, attempt: Option<u32>, hash: u32 },
    /// Finish a start that was cut short.
    Resume { slot: Slot, id: ContainerId },
    /// Run the `postStart` hook.
    PostStart { slot: Slot, id: ContainerId },
    /// Probe a container that started at `since` until the verdict is other than `verdict`.
    Probe { slot: Slot, id: ContainerId, kind: ProbeKind, since: Instant, verdict: Option<bool> },
    /// Apply the pod's resources to these containers.
    Resize(Vec<(String, ContainerId)>),
    /// Run the `preStop` hook.
    PreStop { slot: Slot, id: ContainerId },
    /// Signal a run, and kill it at the deadline.
    Stop { slot: Option<Slot>, id: ContainerId, deadline: Instant },
    /// Forget a run that does not run.
    Remove { slot: Option<Slot>, id: ContainerId },
    /// Remove the volumes and the cgroup.
    Release,
    /// Remove the pod's directories.
    Forget,
}

/// What a step works on. A lane has one step at a time: a new one waits until the old one has wound down.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Lane {
    /// The pod's cgroup and directories.
    Pod,
    /// The pod's sandboxes.
    Sandbox,
    /// One volume.
    Volume(usize),
    /// One container.
    Container(Slot),
    /// One probe of one container.
    Probe(Slot, ProbeKind),
    /// One run that belongs to no container.
    Stray(ContainerId),
}

impl Action {
    /// What the step works on.
    pub fn lane(&self) -> Lane {
        match self {
            Self::Prepare | Self::Resize(_) | Self::Release | Self::Forget => Lane::Pod,
            Self::Volume(index) => Lane::Volume(*index),
            Self::CreateSandbox { .. } | Self::StopSandbox(_) | Self::RemoveSandbox(_) => Lane::Sandbox,
            Self::Probe { slot, kind, .. } => Lane::Probe(*slot, *kind),
            Self::Stop { slot: None, id, .. } | Self::Remove { slot: None, id } => Lane::Stray(id.clone()),
            Self::Pull { slot, .. }
            | Self::Start { slot, .. }
            | Self::Resume { slot, .. }
            | Self::PostStart { slot, .. }
            | Self::PreStop { slot, .. }
            | Self::Stop { slot: Some(slot), .. }
            | Self::Remove { slot: Some(slot), .. } => Lane::Container(*slot),
        }
    }

    /// The container that the step works on.
    pub fn slot(&self) -> Option<Slot> {
        match self.lane() {
            Lane::Container(slot) | Lane::Probe(slot, _) => Some(slot),
            _ => None,
        }
    }

    /// Whether the runtime's facts must be read again after the step, however it ended.
    pub fn changes_facts(&self) -> bool {
        use Action::*;
        match self {
            CreateSandbox { .. } | StopSandbox(_) | RemoveSandbox(_) | Resize(_) => true,
            Start { .. } | Resume { .. } | Stop { .. } | Remove { .. } => true,
            Prepare | Volume(_) | Release | Forget => false,
            Pull { .. } | PostStart { .. } | Probe { .. } | PreStop { .. } => false,
        }
    }

    /// Whether this is the same kind of step in the same lane, so that one's failures count against the other.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other) && self.lane() == other.lane()
    }
}

/// What a step that did not fail has to show.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Done {
    /// It did its job.
    Nothing,
    /// It dropped out of the plan before it had any effect that matters.
    Cancelled,
    /// The image is there.
    Image(Box<Image>),
    /// The probe reached a new verdict.
    Verdict(bool),
}

/// What should be going on.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The steps that should be under way. Any other is to be cancelled.
    pub actions: Vec<Action>,
    /// When the plan changes if nothing else happens.
    pub wake_at: Option<Instant>,
}

impl Plan {
    pub(super) fn wake(&mut self, at: Instant) {
        self.wake_at = Some(self.wake_at.map_or(at, |earlier| earlier.min(at)));
    }
}
