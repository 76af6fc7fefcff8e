//! Changing the resources of a running pod. Its cgroup grows before its containers change, and shrinks after.

use std::sync::Arc;

use ferrolet_backend::{
    ContainerId, Error, PodExt, Result,
    api::{Container, Pod},
};
use ferrolet_formats::go_quote;
use ferrolet_linux::{
    cgroups::{PodCgroups, check_memory_limit},
    spec::Limits,
};
use ferrolet_rules::resources::{Bound, MEMORY};
use ferrolet_storage::blocking;
use tonic::Code;

use crate::{
    CriRuntime,
    api::{
        ContainerStatsFilter, ListContainerStatsRequest, UpdateContainerResourcesRequest,
        UpdatePodSandboxResourcesRequest,
    },
};

impl CriRuntime {
    pub(crate) async fn resize_containers(&self, pod: &Arc<Pod>, runs: &[(String, ContainerId)]) -> Result<()> {
        let declared = |(name, id): &(String, ContainerId)| {
            let container = pod.declared_containers().find(|container| container.name == *name);
            container
                .map(|container| (container, id.clone()))
                .ok_or_else(|| Error::NotFound(format!("no container {name}")))
        };
        let runs = runs.iter().map(declared).collect::<Result<Vec<_>>>()?;
        for (container, id) in &runs {
            self.check_shrink(pod, container, id).await?;
        }
        self.on_cgroup(pod, PodCgroups::check_fit).await?;

        self.grow_cgroup(pod).await?;
        let policy = &self.enforcement().await?.policy;
        for (container, id) in runs {
            let linux = Some(policy.container(pod, container).into());
            self.client.call(UpdateContainerResourcesRequest { container_id: id.to_string(), linux }).await?;
            self.actuated.record(pod, container).await;
        }
        self.fit_cgroup(pod).await
    }

    pub(crate) async fn grow_cgroup(&self, pod: &Arc<Pod>) -> Result<()> {
        self.on_cgroup(pod, |cgroups, pod, limits| Ok(cgroups.grow(pod, limits)?)).await
    }

    /// Ends a resize, unless a running container still has its old resources.
    pub(crate) async fn fit_cgroup(&self, pod: &Arc<Pod>) -> Result<()> {
        let running = self.observer.running(pod.uid());
        if pod
            .declared_containers()
            .any(|container| running.contains(&container.name) && self.actuated.differs(pod, container))
        {
            return Ok(());
        }
        self.on_cgroup(pod, PodCgroups::fit).await?;

        // This only informs the runtime's plugins.
        let Some(pod_sandbox_id) = self.observer.sandbox_of(pod.uid()) else { return Ok(()) };
        let (overhead, sum) = self.enforcement().await?.policy.overhead_and_sum(pod);
        let notice = UpdatePodSandboxResourcesRequest {
            pod_sandbox_id,
            overhead: overhead.map(Into::into),
            resources: Some(sum.into()),
        };
        if let Err(error) = self.client.call(notice).await
            && !error.is(Code::Unimplemented)
        {
            tracing::warn!(%error, pod = %pod.to_ref(), "the runtime was not told of the pod's new size");
        }
        Ok(())
    }

    /// Works on the pod's cgroup, if pods have one, with the limits that the pod now declares.
    pub(crate) async fn on_cgroup(
        &self,
        pod: &Arc<Pod>,
        work: impl FnOnce(&PodCgroups, &Pod, &Limits) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (enforcement, pod) = (self.enforcement().await?, pod.clone());
        let _turn = self.cgroup_turns.acquire().await;
        blocking(move || {
            enforcement.cgroups.as_ref().map_or(Ok(()), |cgroups| work(cgroups, &pod, &enforcement.policy.pod(&pod)))
        })
        .await
    }

    async fn check_shrink(&self, pod: &Pod, container: &Container, id: &str) -> Result<()> {
        let old = Bound::Limit.of(self.actuated.get(pod.uid(), &container.name).as_ref(), MEMORY);
        let new = Bound::Limit.of(container.resources.as_ref(), MEMORY);
        let Some(limit) = new.filter(|new| old.is_none_or(|old| *new < old)) else { return Ok(()) };
        let stats = self
            .client
            .call(ListContainerStatsRequest { filter: Some(ContainerStatsFilter { id: id.into() }) })
            .await?
            .stats;
        let usage = stats.into_iter().find_map(|stats| stats.memory?.working_set_bytes).unwrap_or_default().value;
        check_memory_limit(
            &format!("container {}", go_quote(&container.name)),
            limit,
            usage.try_into().unwrap_or(i64::MAX),
        )
    }
}
