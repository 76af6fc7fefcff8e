//! Starting and removing containers, so that the agent may be killed at any step.

use std::path::Path;

use ferrolet_allocation::Equipment;
use ferrolet_backend::{ContainerSpec, Error, PodExt, PodRef, Result};
use ferrolet_storage::{PodDirs, blocking};
use tokio::time::Instant;

use crate::{
    CallError, CriRuntime,
    api::{ContainerState, CreateContainerRequest, RemoveContainerRequest, StartContainerRequest},
    exits::pause_since,
    labels,
    log_files::remove_file,
    sandboxes::Site,
    status,
};

const CONFIG_ERROR: &str = "CreateContainerConfigError";
const CREATE_ERROR: &str = "CreateContainerError";
const RUN_ERROR: &str = "RunContainerError";

impl CriRuntime {
    pub(crate) async fn create_and_start(&self, spec: &ContainerSpec) -> Result<()> {
        let (pod, container) = (&spec.sandbox.pod, &spec.container);
        let equipment = self.allocation.equipment(pod, container);
        let cpus = equipment.cpus.clone();
        let resized = self.actuated.differs(pod, container);
        if resized {
            self.grow_cgroup(pod).await?;
        }
        let (site, owned) = (self.site(&spec.sandbox).await?, spec.clone());
        let request = blocking(move || create_request(&site, &owned, equipment))
            .await
            .map_err(|error| Error::waiting(CONFIG_ERROR, error))?;
        self.actuated.record(pod, container).await;

        let id = self.client.call(request).await.map_err(|error| error.in_making(Some(CREATE_ERROR)))?.container_id;
        let started = self.launch(pod.to_ref(), &container.name, spec.attempt, &id).await;
        self.pinning.started(&id, pod.uid(), &container.name, Some(cpus));
        if resized && let Err(error) = self.fit_cgroup(pod).await {
            tracing::warn!(%error, pod = %pod.to_ref(), "the pod's cgroup keeps its old limits");
        }
        started.map_err(|error| error.in_making(Some(RUN_ERROR)))
    }

    /// The runtime refuses to start a container twice, so asking again is safe even if a killed agent's call is still
    /// at work. That call then either starts the container or abandons it.
    pub(crate) async fn finish_start(&self, id: &str) -> Result<()> {
        let begun = Instant::now();
        loop {
            let status = status::of_container(&self.client, id).await?;
            let outcome = if status.was_abandoned() {
                self.remove_run(id).await
            } else if status.state() == ContainerState::ContainerCreated {
                let (pod, run) =
                    (labels::owner(&status.labels).unwrap_or_default(), status.metadata.unwrap_or_default());
                let started = self.launch(pod.clone(), &run.name, run.attempt, id).await;
                self.pinning.started(id, &pod.uid, &run.name, None);
                started.map_err(|error| error.in_making(Some(RUN_ERROR)))
            } else {
                Ok(())
            };
            match outcome {
                Err(Error::Failed { message, .. }) if is_busy(&message) => {
                    if begun.elapsed() > self.client.timeout {
                        return Err(Error::Unavailable(message));
                    }
                    pause_since(begun).await;
                }
                // containerd never lets go of such a run, so waiting for its removal would hold the pod for ever.
                Err(Error::Failed { message, .. }) if message.contains("cannot delete running task") => {
                    tracing::warn!(id, message, "a start that the runtime gave up counts as a failed run");
                    self.observer.stopping(id);
                    return Ok(());
                }
                outcome => return outcome,
            }
        }
    }

    /// The files go first: while the container is left, the removal is tried again.
    pub(crate) async fn remove_run(&self, id: &str) -> Result<()> {
        let (status, logs, root) =
            (status::of_container(&self.client, id).await?, self.logs.clone(), self.host.settings.root_dir.clone());
        blocking(move || {
            let (pod, run) =
                (labels::owner(&status.labels).unwrap_or_default(), status.metadata.clone().unwrap_or_default());
            logs.remove_run(&pod, &run.name, run.attempt, &status.id)?;
            status
                .message_file()
                .filter(|file| is_own_message_file(file, &root, &pod, &run.name))
                .map_or(Ok(()), remove_file)
        })
        .await?;
        self.client.call(RemoveContainerRequest { container_id: id.into() }).await?;
        self.observer.forget(id);
        self.pinning.forget(id);
        Ok(())
    }

    /// The log is linked beside the start and not after it, so that a killed agent leaves no running container unlinked.
    async fn launch(&self, pod: PodRef, container: &str, attempt: u32, id: &str) -> Result<(), CallError> {
        let (logs, container, run) = (self.logs.clone(), container.to_owned(), id.to_owned());
        let link = blocking(move || {
            if let Err(error) = logs.link(&pod, &container, attempt, &run) {
                tracing::warn!(%error, %pod, container, "log collectors will not find this container");
            }
        });
        tokio::join!(link, self.client.call(StartContainerRequest { container_id: id.into() })).1.map(drop)
    }
}

/// It blocks.
fn create_request(site: &Site, spec: &ContainerSpec, equipment: Equipment) -> Result<CreateContainerRequest> {
    let around = site.survey(&spec.sandbox.pod)?;
    let translator = site.translator(&around);
    let mut config = translator.container(spec, &site.host.container_files(spec)?).map_err(Error::failed)?;
    translator.equip(&mut config, equipment);
    let sandbox_config = translator.sandbox(&spec.sandbox).map_err(Error::failed)?;
    site.logs.make_directory(&spec.sandbox.pod.to_ref(), Some(&spec.container.name))?;
    Ok(CreateContainerRequest {
        pod_sandbox_id: spec.sandbox_id.to_string(),
        config: Some(config),
        sandbox_config: Some(sandbox_config),
    })
}

/// Whether containerd refused because another call is starting the container, or has just done so.
fn is_busy(refusal: &str) -> bool {
    refusal.contains("starting state")
}

/// A mount that the runtime reports could be a volume, which is not ours to delete.
fn is_own_message_file(file: &Path, root: &Path, pod: &PodRef, container: &str) -> bool {
    let directory = PodDirs::new(root).pod(&pod.uid).and_then(|pod| pod.container(container));
    directory.is_ok_and(|directory| file.parent() == Some(&directory))
}
