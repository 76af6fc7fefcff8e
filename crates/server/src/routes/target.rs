//! Finding the pod, the container and the run that a path names.

use std::sync::Arc;

use ferrolet_backend::{
    ContainerId, ContainerTarget, OrEmpty,
    api::{ContainerStatus, Pod},
};
use ferrolet_formats::go_quote;
use http::StatusCode;

use super::Routes;
use crate::reply::{Answer, Reply};

impl Routes {
    /// `path` is a namespace, a name and perhaps a UID.
    pub(super) fn pod(&self, path: &[&str]) -> Answer<Arc<Pod>> {
        let found = match *path {
            [namespace, name] => self.directory.find(namespace, name, None),
            [namespace, name, uid] => self.directory.find(namespace, name, Some(uid)),
            _ => return Err(Reply::not_found()),
        };
        found.ok_or_else(|| Reply::error(StatusCode::NOT_FOUND, "pod does not exist"))
    }

    pub(super) fn running_container(&self, pod: &[&str], name: &str) -> Answer<ContainerTarget> {
        let pod = self.pod(pod)?;
        let status = statuses(&pod).find(|status| status.name == name).filter(|status| may_run(status));
        let status = status.ok_or_else(|| Reply::internal(format!("container not found ({})", go_quote(name))))?;
        Ok(ContainerTarget { id: bare_id(status.container_id.as_deref()), name: name.into(), pod })
    }
}

pub(super) fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|status| {
        [&status.container_statuses, &status.init_container_statuses, &status.ephemeral_container_statuses]
            .into_iter()
            .flat_map(OrEmpty::or_empty)
    })
}

/// A status gives an id as `runtime://id`, and a backend knows only the last part.
pub(super) fn bare_id(id: Option<&str>) -> ContainerId {
    let id = id.unwrap_or_default();
    id.split_once("://").map_or(id, |(_, id)| id).into()
}

/// A container that waits under a new id has been started, and is shown as waiting until its `postStart` hook is done.
fn may_run(status: &ContainerStatus) -> bool {
    let Some(state) = &status.state else { return false };
    let last_id = status.last_state.as_ref().and_then(|last| last.terminated.as_ref()?.container_id.as_ref());
    state.running.is_some()
        || (state.waiting.is_some() && status.container_id.as_ref().is_some_and(|id| Some(id) != last_id))
}
