//! One container's status, and the way back from a published status to the runs that it shows.

use ferrolet_backend::{
    ContainerFacts, ContainerState, Exit, OrEmpty, PodExt, Timestamp,
    api::{
        self, Container, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus,
        ContainerUser, PodStatus, VolumeMount, VolumeMountStatus,
    },
};

use super::{PodView, non_empty, text};
use crate::{roster::Role, time::api_time};

/// The bytes of termination messages that a pod's containers share.
const MESSAGE_BUDGET: usize = 12 * 1024;

/// What a backend's facts say about a container.
#[derive(Debug)]
pub struct ContainerView<'a> {
    /// Its part in the pod.
    pub role: Role,
    /// Its definition.
    pub container: &'a Container,
    /// Its state.
    pub shown: Shown<'a>,
    /// Whether it runs and is past its startup probe.
    pub started: bool,
    /// Whether it is ready.
    pub ready: bool,
}

/// The state of a container.
#[derive(Debug)]
pub enum Shown<'a> {
    /// Its next run has not begun.
    Waiting {
        /// The reason and message, if something is in the way.
        why: Option<(String, String)>,
        /// Its last run.
        last: Option<&'a ContainerFacts>,
    },
    /// It runs or has ended.
    Run {
        /// The run.
        run: &'a ContainerFacts,
        /// The one before.
        previous: Option<&'a ContainerFacts>,
    },
}

impl ContainerView<'_> {
    fn latest(&self) -> Option<&ContainerFacts> {
        match self.shown {
            Shown::Waiting { last, .. } => last,
            Shown::Run { run, .. } => Some(run),
        }
    }

    pub(super) fn has_run(&self) -> bool {
        self.latest().is_some()
    }

    pub(super) fn succeeded(&self) -> bool {
        self.latest().and_then(ContainerFacts::ended).is_some_and(|exit| exit.code == 0)
    }

    pub(super) fn status(&self, pod: &PodView<'_>) -> ContainerStatus {
        let id = |run: &ContainerFacts| {
            let scheme = if pod.runtime_name.is_empty() { "ferrolet" } else { pod.runtime_name };
            (!run.id.is_empty()).then(|| format!("{scheme}://{}", run.id))
        };
        let state_of = |run: &ContainerFacts| match &run.state {
            ContainerState::Running { started } => {
                let running = ContainerStateRunning { started_at: Some(api_time(*started)) };
                api::ContainerState { running: Some(running), ..Default::default() }
            }
            ContainerState::Exited(exit) => terminated(exit, id(run), MESSAGE_BUDGET / pod.containers.len()),
            ContainerState::Created | ContainerState::Unknown => api::ContainerState::default(),
        };
        let (state, last) = match &self.shown {
            Shown::Run { run, previous } => (state_of(run), *previous),
            Shown::Waiting { last, .. } if pod.ended && self.is_given_up(pod) => (never_located(), *last),
            Shown::Waiting { why, last } => {
                let usual = if pod.pod.init_containers().is_empty() { "ContainerCreating" } else { "PodInitializing" };
                let (reason, message) = why.as_ref().map_or((usual, ""), |(reason, message)| (reason, message));
                let waiting = ContainerStateWaiting { reason: text(reason), message: text(message) };
                (api::ContainerState { waiting: Some(waiting), ..Default::default() }, *last)
            }
        };

        let (container, latest) = (self.container, self.latest());
        let in_force = latest.filter(|run| run.is_running()).and_then(|run| run.resources.as_deref());
        ContainerStatus {
            name: container.name.clone(),
            state: Some(state),
            last_state: Some(last.map(state_of).unwrap_or_default()),
            ready: self.ready && (pod.failure.is_none() || self.role == Role::Init),
            started: Some(self.started),
            restart_count: latest.map_or(0, |run| i32::try_from(run.attempt).unwrap_or(i32::MAX)),
            container_id: latest.and_then(id),
            image: latest.and_then(|run| text(&run.image)).or_else(|| container.image.clone()).unwrap_or_default(),
            image_id: latest.map(|run| run.image_id.clone()).unwrap_or_default(),
            allocated_resources: container.resources.as_ref().and_then(|resources| resources.requests.clone()),
            resources: latest.map(|_| self.resources(in_force)),
            user: latest.and_then(|run| run.user.clone()).map(|linux| ContainerUser { linux: Some(linux) }),
            volume_mounts: non_empty(
                container.volume_mounts.or_empty().iter().map(|mount| mount_status(mount, latest)).collect(),
            ),
            ..ContainerStatus::default()
        }
    }

    /// The allocated resources, with the CPU and memory that are in force.
    fn resources(&self, in_force: Option<&api::ResourceRequirements>) -> api::ResourceRequirements {
        let mut resources = self.container.resources.clone().unwrap_or_default();
        let Some(in_force) = in_force else { return resources };
        for (shown, actual) in
            [(&mut resources.requests, &in_force.requests), (&mut resources.limits, &in_force.limits)]
        {
            let mut list = shown.take().unwrap_or_default();
            for name in [crate::resources::CPU, crate::resources::MEMORY] {
                match actual.as_ref().and_then(|actual| actual.get(name)) {
                    Some(quantity) => list.insert(name.to_owned(), quantity.clone()),
                    None => list.remove(name),
                };
            }
            *shown = (!list.is_empty()).then_some(list);
        }
        resources
    }

    /// In an ended pod, a container whose turn never came stays waiting, and any other is lost (`TerminatePod`).
    fn is_given_up(&self, pod: &PodView<'_>) -> bool {
        let mut before = pod.containers.iter().take_while(|view| !std::ptr::eq(view.container, self.container));
        self.role != Role::Ephemeral && before.all(|view| view.role != Role::Init || view.succeeded())
    }
}

fn terminated(exit: &Exit, container_id: Option<String>, message_limit: usize) -> api::ContainerState {
    let usual = if exit.code == 0 { "Completed" } else { "Error" };
    let terminated = ContainerStateTerminated {
        exit_code: exit.code,
        reason: text(&exit.reason).or_else(|| text(usual)),
        message: text(&exit.message[..exit.message.floor_char_boundary(message_limit)]),
        started_at: exit.started.map(api_time),
        finished_at: (exit.finished != Timestamp::UNIX_EPOCH).then(|| api_time(exit.finished)),
        container_id,
        signal: None,
    };
    api::ContainerState { terminated: Some(terminated), ..Default::default() }
}

fn never_located() -> api::ContainerState {
    let message = "The container could not be located when the pod was terminated";
    terminated(&Exit::unknown(message, None, Timestamp::UNIX_EPOCH), None, usize::MAX)
}

fn mount_status(mount: &VolumeMount, run: Option<&ContainerFacts>) -> VolumeMountStatus {
    let read_only = mount.read_only.filter(|read_only| *read_only);
    let recursive = match mount.recursive_read_only.as_deref() {
        Some("Enabled") => "Enabled",
        Some("IfPossible") if run.is_some_and(|run| run.recursive_read_only) => "Enabled",
        _ => "Disabled",
    };
    VolumeMountStatus {
        name: mount.name.clone(),
        mount_path: mount.mount_path.clone(),
        read_only,
        recursive_read_only: read_only.map(|_| recursive.to_owned()),
    }
}

/// The statuses of a pod's containers of all kinds.
pub fn container_statuses(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    let lists = [&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses];
    lists.into_iter().flat_map(OrEmpty::or_empty)
}

/// The runs that a published status shows, newest first.
pub fn published_runs(status: &ContainerStatus) -> impl Iterator<Item = ContainerFacts> {
    let latest = u32::try_from(status.restart_count).unwrap_or(0);
    let runs = [&status.state, &status.last_state].into_iter().flatten().filter_map(|state| {
        if let Some(running) = &state.running {
            let started = running.started_at.as_ref().map(|time| time.0).unwrap_or_default();
            return Some((ContainerState::Running { started }, status.container_id.as_deref()));
        }
        let ended = state.terminated.as_ref()?;
        let exit = Exit {
            code: ended.exit_code,
            reason: ended.reason.clone().unwrap_or_default(),
            message: ended.message.clone().unwrap_or_default(),
            started: ended.started_at.as_ref().map(|time| time.0),
            finished: ended.finished_at.as_ref().map(|time| time.0).unwrap_or_default(),
        };
        Some((ContainerState::Exited(exit), ended.container_id.as_deref()))
    });
    runs.zip((0..=latest).rev()).map(|((state, id), attempt)| ContainerFacts {
        id: id.and_then(|id| id.split_once("://")).map(|(_, id)| id).unwrap_or_default().into(),
        name: status.name.clone(),
        attempt,
        state,
        image: status.image.clone(),
        image_id: status.image_id.clone(),
        user: status.user.as_ref().and_then(|user| user.linux.clone()),
        recursive_read_only: (status.volume_mounts.or_empty().iter())
            .any(|mount| mount.recursive_read_only.as_deref() == Some("Enabled")),
        ..ContainerFacts::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_that_is_recursive_if_possible_shows_what_its_run_got() {
        for (asked, got, shown) in [
            ("IfPossible", Some(true), "Enabled"),
            ("IfPossible", Some(false), "Disabled"),
            ("IfPossible", None, "Disabled"),
            ("Enabled", None, "Enabled"),
            ("Disabled", Some(true), "Disabled"),
        ] {
            let mount = VolumeMount {
                read_only: Some(true),
                recursive_read_only: Some(asked.into()),
                ..VolumeMount::default()
            };
            let run =
                got.map(|recursive_read_only| ContainerFacts { recursive_read_only, ..ContainerFacts::default() });
            assert_eq!(mount_status(&mount, run.as_ref()).recursive_read_only.unwrap(), shown, "{asked}, {got:?}");
        }
    }
}
