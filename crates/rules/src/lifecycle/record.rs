//! Taking in what became of each step.

use std::time::Duration;

use ferrolet_backend::{ContainerId, Error, ProbeKind, Result};
use tokio::time::Instant;

use super::{
    Action, Done, Hold, Lifecycle, Slot, Stage, VolumeState,
    member::{Hook, Run, Waiting},
};
use crate::{
    stop::{Failure, Stop},
    time::Backoff,
};

/// How long a step that worked is not repeated, should the facts not show its effect.
const REPEAT_PAUSE: Duration = Duration::from_millis(250);
/// How long a failed pull shows as such before it shows as a back-off.
const PULL_ERROR_SHOWN: Duration = Duration::from_secs(2);

impl Lifecycle {
    /// Notes that a step of the plan has begun, unless its lane is taken.
    pub fn begin(&mut self, action: &Action) -> bool {
        let free = !self.is_under_way(&action.lane());
        if free {
            self.under_way.push(action.clone());
        }
        free
    }

    /// Notes that a volume's files are at hand, while its step goes on to write them.
    pub fn volume_is_found(&mut self, index: usize) {
        self.volumes[index] = VolumeState::Found;
    }

    /// Notes that a volume is set up, while its step goes on to keep it current.
    pub fn volume_is_ready(&mut self, index: usize) {
        self.volumes[index] = VolumeState::Live;
    }

    /// Notes how a step ended.
    pub fn finish(&mut self, action: Action, outcome: Result<Done>, now: Instant) {
        self.under_way.retain(|other| *other != action);
        let removes = matches!(
            action,
            Action::Stop { .. }
                | Action::Remove { .. }
                | Action::StopSandbox(_)
                | Action::RemoveSandbox(_)
                | Action::Resume { .. }
        );
        match outcome {
            Ok(Done::Cancelled) => {}
            Ok(done) => self.succeed(action, done, now),
            Err(Error::NotFound(_)) if removes => self.succeed(action, Done::Nothing, now),
            Err(Error::Rejected { reason, message }) if self.members.iter().all(|member| member.latest.is_none()) => {
                self.warn(None, &reason, message.clone());
                self.stop(&Stop::failing(&self.pod, Failure::new(reason, message)), now);
            }
            Err(error) => self.fail(action, &error, now),
        }
    }

    fn succeed(&mut self, action: Action, done: Done, now: Instant) {
        if let Action::CreateSandbox { .. } = action {
            // A sandbox that dies at once must not be replaced at once, so it only counts when a run has begun in it.
            return self.back_off(action, Backoff::STEP, false, now);
        }
        if let Action::Stop { slot: Some(_), .. } = action {
            // An overloaded runtime can go on showing a stopped container as running, and more calls do not help it.
            return self.back_off(action, Backoff::OUTAGE, true, now);
        }
        let had_failed = self.lift_hold(&action).is_some_and(|hold| hold.failures > 0);
        match (&action, done) {
            (Action::Prepare, _) => self.prepared = true,
            (Action::Volume(index), _) => self.volumes[*index] = VolumeState::Settled,
            (Action::StopSandbox(id), _) => {
                self.sandboxes
                    .iter_mut()
                    .filter(|sandbox| sandbox.facts.id == *id)
                    .for_each(|sandbox| sandbox.stopped = true);
            }
            (Action::Pull { slot, hash }, Done::Image(image)) if self.members[*slot].hash == *hash => {
                self.members[*slot].image = Some(image);
                self.members[*slot].waiting.take_if(|_| had_failed);
            }
            (Action::Start { slot, .. }, _) => {
                let name = self.container(*slot).name.clone();
                self.inform(Some(*slot), "Created", format!("Created container: {name}"));
                self.inform(Some(*slot), "Started", format!("Started container {name}"));
            }
            (Action::PostStart { slot, id }, _) => self.with_run(*slot, id, |run| run.post_start = Hook::Over),
            (Action::PreStop { slot, id }, _) => self.with_run(*slot, id, |run| run.pre_stop = Hook::Over),
            (Action::Probe { slot, id, kind, .. }, Done::Verdict(passed)) => match kind {
                ProbeKind::Readiness => self.with_run(*slot, id, |run| run.ready = Some(passed)),
                _ if passed => self.with_run(*slot, id, |run| run.passed_startup = true),
                _ if self.members[*slot].running().is_some_and(|run| run.facts.id == *id) => {
                    self.doom_by_probe(*slot, *kind, now)
                }
                _ => {}
            },
            (Action::Resize(_), _) => self.resize_error = None,
            (Action::Release, _) => self.stage = Stage::Released,
            (Action::Forget, _) => self.stage = Stage::Forgotten,
            _ => {}
        }
        if action.changes_facts() {
            self.holds.push(Hold { action, until: now + REPEAT_PAUSE, failures: 0, outage: false });
        }
    }

    fn fail(&mut self, action: Action, error: &Error, now: Instant) {
        match (&action, error) {
            // The Node shows an outage, and the pod is not to blame.
            (_, Error::Unavailable(_)) => self.back_off(action, Backoff::OUTAGE, true, now),
            (Action::PostStart { slot, id }, _) => {
                self.with_run(*slot, id, |run| run.post_start = Hook::Failed);
                self.members[*slot].waiting =
                    Some(Waiting { reason: "PostStartHookError", message: error.to_string(), backs_off_at: None });
                self.warn(Some(*slot), "FailedPostStartHook", "PostStartHook failed".into());
            }
            (Action::PreStop { slot, id }, _) => {
                self.with_run(*slot, id, |run| run.pre_stop = Hook::Failed);
                self.warn(Some(*slot), "FailedPreStopHook", "PreStopHook failed".into());
            }
            _ => {
                let backoff = self.explain(&action, error, now);
                self.back_off(action, backoff, false, now);
            }
        }
    }

    fn back_off(&mut self, action: Action, backoff: Backoff, outage: bool, now: Instant) {
        let earlier = self.lift_hold(&action).filter(|hold| hold.outage == outage);
        let failures = earlier.map_or(1, |hold| hold.failures.saturating_add(1));
        self.holds.push(Hold { action, until: now + backoff.after(failures), failures, outage });
    }

    /// There is at most one hold on the steps of one kind in one lane.
    fn lift_hold(&mut self, action: &Action) -> Option<Hold> {
        let position = self.holds.iter().position(|hold| hold.action.is_like(action))?;
        Some(self.holds.swap_remove(position))
    }

    /// Shows the pod's owner why a step failed, and says how the step backs off.
    fn explain(&mut self, action: &Action, error: &Error, now: Instant) -> Backoff {
        let reason = |usual| if let Error::Failed { reason: Some(reason), .. } = error { *reason } else { usual };
        let (event, message) = match action {
            Action::Pull { slot, hash } if self.members[*slot].hash == *hash => {
                let reason = reason("ErrImagePull");
                let pulled = matches!(reason, "ErrImagePull" | "RegistryUnavailable" | "SignatureValidationFailed");
                let backs_off_at = pulled.then_some(now + PULL_ERROR_SHOWN);
                self.members[*slot].waiting = Some(Waiting { reason, message: error.to_string(), backs_off_at });
                self.warn(Some(*slot), "Failed", format!("Error: {reason}"));
                return if pulled { Backoff::CONTAINER } else { Backoff::STEP };
            }
            Action::Pull { .. } => return Backoff::OUTAGE,
            Action::Start { slot, .. } | Action::Resume { slot, .. } => {
                let (reason, member) = (reason("RunContainerError"), &mut self.members[*slot]);
                member.waiting = Some(Waiting { reason, message: error.to_string(), backs_off_at: None });
                // The image may be what is missing, unless the start did not get that far.
                member.image.take_if(|_| reason != "CreateContainerConfigError");
                ("Failed", format!("Error: {error}"))
            }
            Action::Prepare => (reason("FailedCreatePodContainer"), error.to_string()),
            Action::CreateSandbox { .. } => {
                ("FailedCreatePodSandBox", format!("Failed to create pod sandbox: {error}"))
            }
            Action::Stop { .. } | Action::StopSandbox(_) => ("FailedKillPod", format!("error killing pod: {error}")),
            Action::Resize(_) => {
                self.resize_error = Some(error.to_string());
                ("ResizeError", format!("Pod resize error: {error}"))
            }
            _ => ("FailedSync", format!("error syncing pod: {error}")),
        };
        self.warn(action.slot(), event, message);
        Backoff::STEP
    }

    /// A late result must not land on a later run.
    fn with_run(&mut self, slot: Slot, id: &ContainerId, change: impl FnOnce(&mut Run)) {
        self.members[slot].latest.iter_mut().find(|run| run.facts.id == *id).map(change);
    }
}
