//! The life of one pod in a provider's hands, without I/O: whether to submit it, and what its status shows.

use std::{mem::discriminant, net::IpAddr, time::Duration};

use ferrolet_backend::{
    ContainerFacts, ContainerState, Exit, Feature, Observed, OrEmpty, PodExt, ProvidedContainer, ProvidedPod,
    RestartPolicy, Timestamp,
    api::{Container, Pod},
    is_sidecar,
};
use tokio::time::Instant;

use crate::{
    roster::Role,
    status::{ContainerView, PodView, Shown, container_statuses, has_condition, published_handle, published_runs},
    stop::Failure,
    time::Now,
};

/// A pod that is not running yet may be missing for this long after its creation, or after the provider took it.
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
    provider_restarts: bool,
    containers: Vec<Known>,
    /// When the provider took the pod, until it first shows it.
    accepted_at: Option<Instant>,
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
    /// Starts from the pod's published status. `submission` holds unless that shows that the provider took the pod.
    pub fn new(pod: &Pod, submission: Submission, features: &[Feature]) -> Self {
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
        let taken = handle.is_some()
            || containers.iter().any(Known::has_run)
            || pod.status.as_ref().is_some_and(|status| has_condition(status, "PodReadyToStartContainers"));
        let own_ips = pod
            .status
            .iter()
            .filter(|status| status.pod_ip != status.host_ip)
            .flat_map(|status| status.pod_ips.or_empty());
        Self {
            submission: if taken { Submission::Yes } else { submission },
            handle,
            ips: own_ips.filter_map(|ip| ip.ip.parse().ok()).collect(),
            provider_restarts: features.contains(&Feature::Restarts),
            containers,
            accepted_at: None,
            unknown_since: None,
            failure: None,
            ended: false,
        }
    }

    /// Whether nothing of the pod runs or will.
    pub fn is_ended(&self) -> bool {
        self.ended
    }

    /// Whether the pod has ended although its policy asks for a container to be restarted.
    pub fn misses_a_restart(&self, pod: &Pod) -> bool {
        let missed = |((role, _), known): (_, &Known)| role != Role::Sidecar && known.is_owed_a_restart(pod, role);
        self.ended && self.failure.is_none() && roles(pod).zip(&self.containers).any(missed)
    }

    /// Notes that the provider has taken the pod.
    pub fn accept(&mut self, handle: Option<String>, now: Instant) {
        (self.submission, self.accepted_at) = (Submission::Yes, Some(now));
        self.handle = handle.filter(|handle| !handle.is_empty());
    }

    /// Notes that the provider did not answer. An outage is never taken for absence.
    pub fn outage(&mut self) {
        self.unknown_since = None;
    }

    /// Takes the provider's answer to a question that was asked while no submission was in flight, and says whether the
    /// pod's status may have changed.
    pub fn observe(&mut self, pod: &Pod, observed: Observed, now: Now) -> bool {
        let patience = if self.submission == Submission::Yes { OBLIVION } else { DOUBT };
        let gone = match observed {
            _ if self.ended => return false,
            Observed::Present(present) => return self.take(pod, present, now.wall),
            Observed::Gone => true,
            Observed::Unknown => now.instant - *self.unknown_since.get_or_insert(now.instant) >= patience,
        };
        if gone && self.submission == Submission::Maybe {
            (self.submission, self.unknown_since) = (Submission::No, None);
        } else if gone && self.submission == Submission::Yes && !self.may_be_on_its_way(pod, now) {
            // The words and the code are virtual-kubelet's (`updatePodStatus`), which people alert on.
            let message = "The pod status was not found and may have been deleted from the provider";
            self.fail(Failure::new("NotFound", message));
            let message = "Container was not found and was likely deleted";
            self.end_with(|started| Exit {
                code: -137,
                reason: "NotFound".into(),
                ..Exit::unknown(message, started, now.wall)
            });
        }
        self.ended
    }

    fn may_be_on_its_way(&self, pod: &Pod, now: Now) -> bool {
        let was_running = self.containers[pod.init_containers().len()..].iter().all(Known::has_run);
        let young = pod.metadata.creation_timestamp.as_ref().is_some_and(|created| now.since(created.0) <= YOUTH);
        !was_running && (young || self.accepted_at.is_some_and(|at| now.instant - at <= YOUTH))
    }

    /// Takes the states of a pod that the provider holds, and says whether any is new.
    pub fn take(&mut self, pod: &Pod, present: ProvidedPod, now: Timestamp) -> bool {
        let mut changed = self.submission != Submission::Yes;
        (self.submission, self.accepted_at, self.unknown_since) = (Submission::Yes, None, None);
        if self.ended {
            return changed;
        }
        if !present.ips.is_empty() && present.ips != self.ips {
            (self.ips, changed) = (present.ips, true);
        }
        for provided in present.containers {
            let mut declared = roles(pod).zip(&mut self.containers);
            let Some(((role, _), known)) = declared.find(|((_, container), _)| container.name == provided.name) else {
                continue;
            };
            // The API server refuses a status that revives a container against its pod's policy.
            if known.run.ended().is_none() || known.is_owed_a_restart(pod, role) {
                changed |= known.take(provided, self.handle.as_deref(), now);
            }
        }
        let final_codes = |wanted: Role| {
            let of_role = roles(pod).zip(&self.containers).filter(move |((role, _), _)| *role == wanted);
            of_role.map(|((role, _), known)| {
                let again = self.provider_restarts && known.is_owed_a_restart(pod, role);
                known.run.ended().filter(|_| !again).map(|exit| exit.code)
            })
        };
        let over = final_codes(Role::Regular).all(|code| code.is_some())
            || final_codes(Role::Init).flatten().any(|code| code != 0);
        self.ended = over && !self.is_running();
        changed || self.ended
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
        let containers = roles(pod).zip(&self.containers).map(|((role, container), known)| {
            let (run, previous) = (&known.run, known.previous.as_deref());
            let shown = match run.state {
                ContainerState::Running { .. } | ContainerState::Exited(_) => Shown::Run { run, previous },
                _ => Shown::Waiting { why: known.waiting.as_ref().or(obstacle).cloned(), last: previous },
            };
            let succeeded = run.ended().is_some_and(|exit| exit.code == 0);
            let ready = if role == Role::Init { succeeded } else { run.is_running() && known.ready };
            ContainerView { role, container, shown, started: run.is_running(), ready }
        });
        // Until something runs the provider may still name addresses, so the node's are not shown in their place.
        let has_node_ips = self.ips.is_empty() && self.containers.iter().any(Known::has_run);
        PodView {
            pod,
            runtime_name,
            containers: containers.collect(),
            sandbox_ready: self.submission == Submission::Yes && !self.ended,
            ips: (!has_node_ips).then_some(&self.ips),
            ended: self.ended,
            failure: self.failure.as_ref(),
            resizing: None,
            handle: self.handle.as_deref(),
        }
    }
}

/// The containers that a provider is given, in their order.
fn roles(pod: &Pod) -> impl Iterator<Item = (Role, &Container)> {
    let init =
        pod.init_containers().iter().map(|init| (if is_sidecar(init) { Role::Sidecar } else { Role::Init }, init));
    init.chain(pod.containers().iter().map(|container| (Role::Regular, container)))
}

impl Known {
    fn has_run(&self) -> bool {
        self.run.state != ContainerState::Created || self.previous.is_some()
    }

    fn is_owed_a_restart(&self, pod: &Pod, role: Role) -> bool {
        self.run.ended().is_some_and(|exit| match (role, pod.restart_policy()) {
            (Role::Sidecar, _) | (Role::Regular, RestartPolicy::Always) => true,
            (_, RestartPolicy::Never) => false,
            _ => exit.code != 0,
        })
    }

    /// Says whether anything is new.
    fn take(&mut self, provided: ProvidedContainer, handle: Option<&str>, now: Timestamp) -> bool {
        // What a provider cannot tell just now does not undo what it has told.
        if provided.state == ContainerState::Unknown {
            return false;
        }
        let ready = provided.ready.unwrap_or(true);
        let changed = (&self.waiting, self.ready) != (&provided.waiting, ready);
        (self.waiting, self.ready) = (provided.waiting, ready);
        // The first report of a state stands, so that times which a provider makes up anew cause no writes.
        if discriminant(&provided.state) == discriminant(&self.run.state) && provided.restarts == self.run.attempt {
            return changed;
        }
        let id = handle.unwrap_or_default().into();
        let run = ContainerFacts { id, attempt: provided.restarts, state: provided.state, ..ContainerFacts::default() };
        let mut earlier = std::mem::replace(&mut self.run, run);
        if let ContainerState::Running { started } = earlier.state
            && (self.run.state == ContainerState::Created || self.run.attempt != earlier.attempt)
        {
            let message = "The provider did not say how this run ended";
            earlier.state = ContainerState::Exited(Exit::unknown(message, Some(started), now));
        }
        if earlier.ended().is_some() {
            self.previous = Some(Box::new(earlier));
        }
        true
    }
}
