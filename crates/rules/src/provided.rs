//! The life of one pod in a provider's hands, without I/O: whether to submit it, and what its status shows.

use std::{net::IpAddr, time::Duration};

use ferrolet_backend::{
    ContainerFacts, ContainerState, Exit, Observed, OrEmpty, PodExt, ProvidedContainer, ProvidedPod, Timestamp,
    api::Pod, is_sidecar,
};
use tokio::time::Instant;

use crate::{
    roster::Role,
    status::{ContainerView, PodView, Shown, container_statuses, published_handle, published_runs},
    stop::Failure,
    time::Now,
};

/// A pod that was never seen running may be missing for this long after its creation.
const YOUTH: Duration = Duration::from_secs(60);
/// A pod whose submission is in doubt is submitted again after being unknown for this long.
const DOUBT: Duration = Duration::from_secs(30);
/// A submitted pod is gone after being unknown for this long.
const OBLIVION: Duration = Duration::from_secs(120);

/// Whether the provider has the pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Submission {
    /// It does not, so it can be given the pod.
    No,
    /// A call may have reached it.
    Maybe,
    /// It took the pod.
    Yes,
}

/// What is known of one pod.
#[derive(Debug)]
pub struct Provided {
    /// Whether the provider has the pod.
    pub submission: Submission,
    /// The provider's own name for the pod.
    pub handle: Option<String>,
    /// The pod's own addresses, if it has any.
    pub ips: Vec<IpAddr>,
    containers: Vec<Known>,
    /// Since when a healthy provider has said nothing but that it cannot tell.
    unknown_since: Option<Instant>,
    failure: Option<Failure>,
    ended: bool,
}

#[derive(Debug, Default)]
struct Known {
    run: ContainerFacts,
    previous: Option<Box<ContainerFacts>>,
    waiting: Option<(String, String)>,
    ready: bool,
}

impl Provided {
    /// Starts from the pod's published status. A pod that is shown to have run was submitted.
    pub fn new(pod: &Pod, submission: Submission) -> Self {
        let statuses = || pod.status.iter().flat_map(container_statuses);
        let containers: Vec<Known> = pod
            .declared_containers()
            .map(|container| {
                let status = statuses().find(|status| status.name == container.name);
                let mut runs = status.into_iter().flat_map(published_runs);
                let waits = status.and_then(|status| status.state.as_ref()).is_none_or(|state| state.waiting.is_some());
                let run = if waits { None } else { runs.next() };
                let ready = status.is_some_and(|status| status.ready);
                Known { run: run.unwrap_or_default(), previous: runs.next().map(Box::new), waiting: None, ready }
            })
            .collect();
        let handle = pod.status.as_ref().and_then(published_handle);
        let has_run = containers.iter().any(|known| known.run.state != ContainerState::Created);
        let own_ips = pod
            .status
            .iter()
            .filter(|status| status.pod_ip != status.host_ip)
            .flat_map(|status| status.pod_ips.or_empty());
        Self {
            submission: if has_run || handle.is_some() { Submission::Yes } else { submission },
            handle,
            ips: own_ips.filter_map(|ip| ip.ip.parse().ok()).collect(),
            containers,
            unknown_since: None,
            failure: None,
            ended: false,
        }
    }

    /// Whether nothing of the pod runs or will.
    pub fn is_ended(&self) -> bool {
        self.ended
    }

    /// Notes that the provider did not answer. An outage is never taken for absence.
    pub fn outage(&mut self) {
        self.unknown_since = None;
    }

    /// Takes the provider's answer to a question that was asked while no submission was in flight.
    pub fn observe(&mut self, pod: &Pod, observed: Observed, now: Now) {
        let patience = if self.submission == Submission::Yes { OBLIVION } else { DOUBT };
        let gone = match observed {
            Observed::Present(present) => return self.take(pod, present),
            Observed::Gone => true,
            Observed::Unknown => now.instant - *self.unknown_since.get_or_insert(now.instant) >= patience,
        };
        let age = pod.metadata.creation_timestamp.as_ref().map(|created| now.since(created.0));
        let expected = self.is_running() || age.is_none_or(|age| age > YOUTH);
        if gone && self.submission == Submission::Maybe {
            (self.submission, self.unknown_since) = (Submission::No, None);
        } else if gone && self.submission == Submission::Yes && expected && !self.ended {
            let message = "The pod status was not found and may have been deleted from the provider";
            self.fail(Failure::new("NotFound", message));
            let message = "Container was not found and was likely deleted";
            self.end_with(|started| Exit {
                code: -137,
                reason: "NotFound".into(),
                ..Exit::unknown(message, started, now.wall)
            });
        }
    }

    /// Takes the states of a pod that the provider holds.
    pub fn take(&mut self, pod: &Pod, present: ProvidedPod) {
        (self.submission, self.unknown_since) = (Submission::Yes, None);
        if self.ended {
            return;
        }
        if !present.ips.is_empty() {
            self.ips = present.ips;
        }
        for provided in present.containers {
            let mut declared = pod.declared_containers().zip(&mut self.containers);
            if let Some((_, known)) = declared.find(|(container, _)| container.name == provided.name) {
                known.take(provided);
            }
        }
        let (init, regular) = self.containers.split_at(pod.init_containers().len());
        let failed = |(container, known): (_, &Known)| {
            !is_sidecar(container) && known.run.ended().is_some_and(|exit| exit.code != 0)
        };
        let over = regular.iter().all(|known| known.run.ended().is_some())
            || pod.init_containers().iter().zip(init).any(failed);
        self.ended = over && !self.is_running();
    }

    /// Notes that the node fails the pod. The first reason stands, and a published end is not explained anew.
    pub fn fail(&mut self, failure: Failure) {
        if !self.ended {
            self.failure.get_or_insert(failure);
        }
    }

    /// Whether any container was running when the provider last said.
    pub fn is_running(&self) -> bool {
        self.containers.iter().any(|known| known.run.is_running())
    }

    /// Notes that nothing of the pod runs or will. An exit code that the provider did not report is not made up.
    pub fn end(&mut self, now: Timestamp) {
        let message = "The container could not be located when the pod was terminated";
        self.end_with(|started| Exit::unknown(message, started, now));
    }

    fn end_with(&mut self, exit: impl Fn(Option<Timestamp>) -> Exit) {
        self.ended = true;
        for known in &mut self.containers {
            if let ContainerState::Running { started } = known.run.state {
                known.run.state = ContainerState::Exited(exit(Some(started)));
            }
        }
    }

    /// The pod as its status should show it. `obstacle` is why it has not been submitted, as a reason and a message.
    pub fn view<'a>(&'a self, pod: &'a Pod, runtime_name: &'a str, obstacle: Option<&(String, String)>) -> PodView<'a> {
        let init_count = pod.init_containers().len();
        let containers =
            pod.declared_containers().zip(&self.containers).enumerate().map(|(slot, (container, known))| {
                let role = match slot < init_count {
                    true if is_sidecar(container) => Role::Sidecar,
                    true => Role::Init,
                    false => Role::Regular,
                };
                let (run, previous) = (&known.run, known.previous.as_deref());
                let shown = match run.state {
                    ContainerState::Running { .. } | ContainerState::Exited(_) => Shown::Run { run, previous },
                    _ => Shown::Waiting { why: known.waiting.as_ref().or(obstacle).cloned(), last: previous },
                };
                let succeeded = run.ended().is_some_and(|exit| exit.code == 0);
                let ready = if role == Role::Init { succeeded } else { run.is_running() && known.ready };
                ContainerView { role, container, shown, started: run.is_running(), ready }
            });
        PodView {
            pod,
            runtime_name,
            containers: containers.collect(),
            sandbox_ready: self.submission == Submission::Yes && !self.ended,
            ips: Some(&self.ips[..]).filter(|ips| !ips.is_empty()),
            ended: self.ended,
            failure: self.failure.as_ref(),
            resizing: None,
            handle: self.handle.as_deref(),
        }
    }
}

impl Known {
    fn take(&mut self, provided: ProvidedContainer) {
        // What a provider cannot tell just now does not undo what it has told.
        if provided.state == ContainerState::Unknown {
            return;
        }
        let run = ContainerFacts { attempt: provided.restarts, state: provided.state, ..ContainerFacts::default() };
        let earlier = std::mem::replace(&mut self.run, run);
        if earlier.ended().is_some() && self.run.ended().is_none() {
            self.previous = Some(Box::new(earlier));
        }
        (self.waiting, self.ready) = (provided.waiting, provided.ready.unwrap_or(true));
    }
}
