//! Preparing a container's root and bundle. No process is made until the start.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use ferrolet_backend::{Error, Result};
use ferrolet_cri::api::{
    ContainerConfig, ContainerResources, ContainerStatus, ContainerUser, CreateContainerRequest, ImageSpec,
    NamespaceMode, PodSandboxConfig,
};
use ferrolet_images::{Held, Image};
use ferrolet_oci::{Inputs, Joined};
use ferrolet_storage::blocking;
use ferrolet_supervisor::records::publish;
use prost::Message;

use super::{Container, Record, State, rootfs, signal};
use crate::{Core, layout::Kind, sandbox::Sandbox};

/// All that a container is made from.
struct Materials {
    sandbox: Arc<Sandbox>,
    /// It is newer than the sandbox's own.
    pod: PodSandboxConfig,
    config: ContainerConfig,
    image: Image,
    held: Held,
    pid_namespace: Option<PathBuf>,
}

impl Core {
    pub(crate) async fn create_container(self: &Arc<Self>, request: CreateContainerRequest) -> Result<String> {
        let sandbox = self.sandbox(&request.pod_sandbox_id)?;
        let name = request.config.as_ref().and_then(|it| it.metadata.as_ref()).map_or("", |it| &it.name);
        let _making = self.making.begin(format!("container {name} in sandbox {}", sandbox.home.id))?;
        let _in_use = sandbox.dismantled.read().await;
        if !sandbox.is_ready() {
            return Err(Error::Unavailable("the pod's sandbox has stopped".into()));
        }
        self.attach_lock.expect_use();
        let container =
            Arc::new(Container::new(self.layout.new_home(Kind::Container), Record::default(), State::Created));
        let prepared = Box::pin(self.prepare(&container, &sandbox, request)).await;
        // What cannot be undone now has no record, and goes with the node's other garbage.
        if prepared.is_ok() || self.remove_container(&container).await.is_err() {
            self.add_container(container.clone());
        }
        prepared.map(|()| container.home.id.clone())
    }

    async fn prepare(
        self: &Arc<Self>,
        container: &Arc<Container>,
        sandbox: &Arc<Sandbox>,
        request: CreateContainerRequest,
    ) -> Result<()> {
        let (config, pod) = (request.config.unwrap_or_default(), request.sandbox_config.unwrap_or_default());
        let pid_namespace = self.pid_namespace(sandbox, &config)?;
        let image_id = config.image.as_ref().map_or("", |image| &image.image);
        let (own, guest) = (container.clone(), sandbox.guest_group());
        let (made, image) = tokio::join!(blocking(move || own.home.make(guest)), self.images.find(image_id));
        let image =
            made.map(|()| image)??.ok_or_else(|| Error::failed(format!("image {image_id} has been removed")))?;
        let held = self.images.hold(&container.home.id, &image.id).await?;

        let materials = Materials { sandbox: sandbox.clone(), pod, config, image, held, pid_namespace };
        let (core, own) = (self.clone(), container.clone());
        *container.record.lock() = blocking(move || core.assemble(&own, materials)).await?;
        Ok(())
    }

    fn pid_namespace(&self, sandbox: &Sandbox, config: &ContainerConfig) -> Result<Option<PathBuf>> {
        let pid = match process_sharing(config) {
            (NamespaceMode::Pod, _) => sandbox.pause_pid(),
            (NamespaceMode::Target, target) => self.running(target).map_err(Error::failed)?.pid(),
            (NamespaceMode::Container | NamespaceMode::Node, _) => return Ok(None),
        };
        let pid = pid.ok_or_else(|| Error::failed("the pod has no process namespace to share"))?;
        Ok(Some(format!("/proc/{pid}/ns/pid").into()))
    }

    /// It blocks.
    fn assemble(&self, container: &Container, materials: Materials) -> Result<Record> {
        let Materials { sandbox, pod, config, image, held, pid_namespace } = materials;
        let (home, pinned, defaults) = (&container.home, sandbox.namespaces(), &held.config);
        let stop_signal = signal::parse(&defaults.stop_signal)
            .ok_or_else(|| Error::failed(format!("the image's stop signal {:?} is unknown", defaults.stop_signal)))?;
        let rootfs = rootfs::mount(home, &held.lower, pinned.user.as_deref().zip(sandbox.record.config.root_ids()))?;
        let inputs = Inputs {
            id: &home.id,
            sandbox: &pod,
            container: &config,
            image: ferrolet_oci::Image {
                entrypoint: &defaults.entrypoint,
                cmd: &defaults.cmd,
                env: &defaults.env,
                working_dir: &defaults.working_dir,
                user: &defaults.user,
                volumes: &defaults.volumes,
            },
            rootfs: &rootfs,
            pod_files: &sandbox.files(),
            namespaces: Joined {
                net: pinned.net.as_deref(),
                ipc: pinned.ipc.as_deref(),
                uts: pinned.uts.as_deref(),
                user: pinned.user.as_deref(),
                pid: pid_namespace.as_deref(),
            },
            scratch: &home.state,
        };
        let bundle = self.host.bundle(&inputs).map_err(Error::failed)?;
        publish(&container.config_file(), &bundle.config)?;

        let asked_for = config.image.as_ref().map_or("", |image| &image.user_specified_image);
        let record = Record {
            sandbox: sandbox.home.id.clone(),
            program: sandbox.record.program.clone(),
            cgroup: bundle.cgroup,
            stop_signal,
            stdin: config.stdin,
            stdin_once: config.stdin_once,
            terminal: config.tty,
            shares_processes: process_sharing(&config).0 != NamespaceMode::Container,
            boot_id: self.boot_id.clone(),
            status: ContainerStatus {
                image: Some(ImageSpec { image: best_name(&image.tags, asked_for, &image.id), ..ImageSpec::default() }),
                image_ref: best_name(&image.digests, asked_for, &image.id),
                metadata: config.metadata,
                labels: config.labels,
                annotations: config.annotations,
                mounts: config.mounts,
                log_path: Path::new(&pod.log_directory).join(config.log_path).to_string_lossy().into_owned(),
                resources: Some(ContainerResources { linux: config.linux.and_then(|linux| linux.resources) }),
                user: Some(ContainerUser { linux: Some(bundle.user) }),
                ..ContainerStatus::default()
            },
            image_id: image.id,
        };
        home.store(&record.encode_to_vec())?;
        Ok(record)
    }
}

/// Whose process namespace a container is in, and the target if it is another container's.
fn process_sharing(config: &ContainerConfig) -> (NamespaceMode, &str) {
    let options = config.linux.as_ref().and_then(|linux| linux.security_context.as_ref()?.namespace_options.as_ref());
    options.map_or((NamespaceMode::Container, ""), |options| (options.pid(), &options.target_id))
}

/// Of an image's names, the one that the pod used, or else one in the same repository, or else any.
fn best_name(names: &[String], asked_for: &str, id: &str) -> String {
    fn repository(name: &str) -> &str {
        let name = name.split('@').next().unwrap_or(name);
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(repository, _)| repository)
    }
    let exact = names.iter().find(|name| name.ends_with(asked_for));
    let near = || names.iter().find(|name| repository(name).ends_with(repository(asked_for)));
    exact.or_else(near).or(names.first()).map_or(id, String::as_str).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_names_the_image_as_its_pod_does() {
        let names = ["host:5000/a:1", "docker.io/library/b:1", "docker.io/library/b:2", "host:5000/c@sha256:0"];
        let names = names.map(String::from);
        for (asked_for, expected) in [("b:2", 2), ("b", 1), ("host:5000/c:7", 3), ("host:5000/c", 3), ("other", 0)] {
            assert_eq!(best_name(&names, asked_for, "id"), names[expected], "{asked_for}");
        }
        assert_eq!(best_name(&[], "b:2", "id"), "id");
    }
}
