//! A pod's status as a function of its present facts, for both levels of backend.

mod conditions;
mod containers;
mod patch;

use std::net::IpAddr;

pub use conditions::{RESIZE_IN_PROGRESS, RESIZE_PENDING, has_condition, is_ready, published_handle};
pub use containers::{ContainerView, Shown, container_statuses, published_runs};
use ferrolet_backend::{
    Timestamp,
    api::{HostIP, Pod, PodIP, PodStatus},
};
pub use patch::{hold_time, own_part, patch};

use crate::{resize::Pending, resources::Qos, roster::Role, stop::Failure, time::api_time};

/// What a backend's facts say about a pod.
#[derive(Debug)]
pub struct PodView<'a> {
    /// The pod, with its allocated resources.
    pub pod: &'a Pod,
    /// The scheme of container ids.
    pub runtime_name: &'a str,
    /// Every container, in the roster's order.
    pub containers: Vec<ContainerView<'a>>,
    /// Whether containers can start.
    pub sandbox_ready: bool,
    /// The pod's addresses, unless it has the node's.
    pub ips: Option<&'a [IpAddr]>,
    /// Whether nothing of the pod runs or will.
    pub ended: bool,
    /// Why the node stops the pod, if it does.
    pub failure: Option<&'a Failure>,
    /// Present while a resize is being applied, with its last error.
    pub resizing: Option<Option<&'a str>>,
    /// A provider's own name for the pod.
    pub handle: Option<&'a str>,
}

/// What a status depends on beside the pod's own facts.
#[derive(Debug, Clone, Copy)]
pub struct Surroundings<'a> {
    /// The status that this one follows, for the times in it.
    pub previous: &'a PodStatus,
    /// The API server's copy, for the conditions that others write.
    pub published: Option<&'a PodStatus>,
    /// The node's addresses.
    pub host_ips: &'a [IpAddr],
    /// Why a resize is not granted.
    pub resize_pending: Option<&'a Pending>,
    /// The time.
    pub now: Timestamp,
}

/// A pod's phase.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

/// Whether a status says that the pod is over.
pub fn is_terminal(status: &PodStatus) -> bool {
    matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
}

impl PodView<'_> {
    /// The fields of the status that the node owns.
    pub fn status(&self, around: Surroundings<'_>) -> PodStatus {
        let phase = self.phase();
        let failure = self.failure.filter(|_| self.ended);
        let statuses = |roles: &[Role]| {
            let of_role = self.containers.iter().filter(|view| roles.contains(&view.role));
            let mut statuses: Vec<_> = of_role.map(|view| view.status(self)).collect();
            statuses.shrink_to_fit();
            if !roles.contains(&Role::Init) {
                statuses.sort_by(|one, other| one.name.cmp(&other.name));
            }
            non_empty(statuses)
        };
        let pod_ips = pod_addresses(self.ips.unwrap_or(around.host_ips), around.host_ips);
        PodStatus {
            phase: Some(format!("{phase:?}")),
            reason: failure.map(|failure| failure.reason.clone()),
            message: failure.map(|failure| failure.message.clone()),
            conditions: Some(conditions::conditions(self, phase, around)),
            init_container_statuses: statuses(&[Role::Init, Role::Sidecar]),
            container_statuses: statuses(&[Role::Regular]),
            ephemeral_container_statuses: statuses(&[Role::Ephemeral]),
            host_ip: around.host_ips.first().map(IpAddr::to_string),
            host_ips: non_empty(around.host_ips.iter().map(|ip| HostIP { ip: ip.to_string() }).collect()),
            pod_ip: pod_ips.first().map(IpAddr::to_string),
            pod_ips: non_empty(pod_ips.iter().map(|ip| PodIP { ip: ip.to_string() }).collect()),
            ..common(self.pod, around.previous, around.now)
        }
    }

    fn of_role(&self, role: Role) -> impl Iterator<Item = &ContainerView<'_>> {
        self.containers.iter().filter(move |view| view.role == role)
    }

    fn phase(&self) -> Phase {
        let mut regular = self.of_role(Role::Regular);
        match self.ended {
            true if self.failure.is_none() && regular.all(ContainerView::succeeded) => Phase::Succeeded,
            true => Phase::Failed,
            false if regular.all(ContainerView::has_run) => Phase::Running,
            false => Phase::Pending,
        }
    }
}

/// The status of a pod that the node has not let in: refused for good if there is a failure, else waiting.
pub fn unadmitted(pod: &Pod, reason: &str, message: String, failed: bool, now: Timestamp) -> PodStatus {
    let status = common(pod, &PodStatus::default(), now);
    PodStatus {
        phase: Some(format!("{:?}", if failed { Phase::Failed } else { Phase::Pending })),
        reason: Some(reason.to_owned()),
        message: Some(message),
        // A start time would tell the next agent that the pod was admitted.
        start_time: status.start_time.clone().filter(|_| failed),
        ..status
    }
}

fn common(pod: &Pod, previous: &PodStatus, now: Timestamp) -> PodStatus {
    PodStatus {
        start_time: previous.start_time.clone().or_else(|| Some(api_time(now))),
        qos_class: Some(Qos::of(pod).name().to_owned()),
        observed_generation: pod.metadata.generation,
        ..PodStatus::default()
    }
}

/// One address of each family, the node's first family first.
pub fn pod_addresses(ips: &[IpAddr], host_ips: &[IpAddr]) -> Vec<IpAddr> {
    let six_first = host_ips.first().is_some_and(IpAddr::is_ipv6);
    [six_first, !six_first].into_iter().filter_map(|six| ips.iter().find(|ip| ip.is_ipv6() == six).copied()).collect()
}

fn non_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    (!list.is_empty()).then_some(list)
}

fn text(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

#[cfg(test)]
mod tests;
