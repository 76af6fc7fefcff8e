//! A look at a runtime that another agent may be driving. It makes no call that changes anything.

use std::collections::BTreeMap;

use ferrolet_backend::{Error, HeldPod, PodUid, Result};
use tonic::Code;

use crate::{
    Client, CriSettings,
    api::{
        Container, ContainerState, ContainerStatus, ListContainersRequest, ListPodSandboxRequest, PodSandbox,
        StatusRequest,
    },
    health, labels,
    node::version_request,
    observer::held_pods,
    status,
};

/// What a runtime is, and what it holds.
#[derive(Debug, Default)]
pub struct Survey {
    /// Its name and version.
    pub version: String,
    /// Why pods cannot get a network.
    pub network_problem: Option<String>,
    /// Whether it enforces `supplementalGroupsPolicy: Strict`.
    pub supplemental_groups_policy: bool,
    /// The pods that it has sandboxes or containers of.
    pub pods: Vec<HeldPod>,
    /// The hash that each running container was started with, by pod and container name.
    pub hashes: BTreeMap<(PodUid, String), u32>,
}

/// Asks the runtime of `settings`.
pub async fn survey(settings: &CriSettings) -> Result<Survey> {
    let client = Client::new(settings).map_err(Error::failed)?;
    let network_problem = health::network_problem(&client).await?;
    let (version, status, sandboxes, containers) = tokio::try_join!(
        client.call(version_request()),
        client.call(StatusRequest {}),
        client.call(ListPodSandboxRequest::default()),
        client.call(ListContainersRequest::default()),
    )?;
    let mut statuses = Vec::new();
    for listed in &containers.containers {
        match status::of_container(&client, &listed.id).await {
            Err(error) if error.is(Code::NotFound) => {}
            status => statuses.push(status?),
        }
    }
    Ok(Survey {
        version: format!("{} {}", version.runtime_name, version.runtime_version),
        network_problem,
        supplemental_groups_policy: status.features.is_some_and(|features| features.supplemental_groups_policy),
        ..Survey::of(sandboxes.items, &statuses)
    })
}

impl Survey {
    /// Of a runtime that holds these, and of which nothing else is known.
    pub fn of(sandboxes: Vec<PodSandbox>, containers: &[ContainerStatus]) -> Self {
        let hash = |run: &ContainerStatus| {
            Some(((labels::owner(&run.labels)?.uid, run.metadata.as_ref()?.name.clone()), run.hash()?))
        };
        let listed =
            |run: &ContainerStatus| Container { labels: run.labels.clone(), state: run.state, ..Default::default() };
        Self {
            pods: held_pods(sandboxes, &Vec::from_iter(containers.iter().map(listed))).into_values().collect(),
            hashes: containers
                .iter()
                .filter(|run| run.state() == ContainerState::ContainerRunning)
                .filter_map(hash)
                .collect(),
            ..Self::default()
        }
    }
}
