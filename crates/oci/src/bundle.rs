//! A container's whole configuration.

use std::path::Path;

use ferrolet_cri::api::{
    ContainerConfig, LinuxContainerSecurityContext, LinuxContainerUser, NamespaceMode, PodSandboxConfig, SelinuxOption,
};
use ferrolet_storage::{During, FileError, Result, clean_absolute};

use crate::{
    Host, PodFiles,
    capabilities::Capabilities,
    cdi::Edits,
    devices::Devices,
    mounts, pod_files, process, rootfs, seccomp,
    spec::{Linux, Namespace, Process, Resources, Rlimit, Root, Spec, User, id_mappings},
    users::Accounts,
};

/// All that a container is made from.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    /// The container's id.
    pub id: &'a str,
    /// Its pod.
    pub sandbox: &'a PodSandboxConfig,
    /// The container.
    pub container: &'a ContainerConfig,
    /// What its image says.
    pub image: Image<'a>,
    /// Its root file system, which is mounted.
    pub rootfs: &'a Path,
    /// Its pod's files, which exist.
    pub pod_files: &'a PodFiles,
    /// The namespaces that it joins.
    pub namespaces: Joined<'a>,
    /// A directory on disk that goes with the container, for the image's volumes.
    pub scratch: &'a Path,
}

/// An image's defaults.
#[derive(Clone, Copy, Default)]
pub struct Image<'a> {
    /// The program.
    pub entrypoint: &'a [String],
    /// Its arguments.
    pub cmd: &'a [String],
    /// `NAME=value`.
    pub env: &'a [String],
    /// Where it starts.
    pub working_dir: &'a str,
    /// `user` or `user:group`.
    pub user: &'a str,
    /// Directories that it always needs to write.
    pub volumes: &'a [String],
}

/// The files of existing namespaces. Without one the container stays in the node's, except as `pid` says.
#[derive(Debug, Clone, Copy, Default)]
pub struct Joined<'a> {
    /// Interfaces and ports.
    pub net: Option<&'a Path>,
    /// Shared memory and queues.
    pub ipc: Option<&'a Path>,
    /// The host name.
    pub uts: Option<&'a Path>,
    /// User and group ids.
    pub user: Option<&'a Path>,
    /// Processes. Without it the container gets a new namespace, unless it asks for the node's.
    pub pid: Option<&'a Path>,
}

/// What the runtime and the container's status need.
pub struct Bundle {
    /// The content of `config.json`.
    pub config: Vec<u8>,
    /// Who the first process runs as.
    pub user: LinuxContainerUser,
    /// The container's cgroup, from the root of a hierarchy.
    pub cgroup: String,
}

impl Host {
    /// Configures a container, and makes the directories that it mounts if they are missing. It blocks.
    pub fn bundle(&self, inputs: &Inputs<'_>) -> Result<Bundle> {
        let Inputs { container, sandbox, .. } = *inputs;
        let linux = container.linux.clone().unwrap_or_default();
        let (security, resources) = (linux.security_context.unwrap_or_default(), linux.resources.unwrap_or_default());
        if self.selinux && security.selinux_options.as_ref().is_some_and(|label| *label != SelinuxOption::default()) {
            return Err(FileError::Invalid("the built-in runtime cannot apply seLinuxOptions".into()));
        }
        let edits = Edits::of(container, &self.cdi_dirs)?;
        let capabilities = Capabilities::of(&security, self.capabilities);
        let user = user(inputs, &security, &edits)?;
        let mut devices = Devices::new(security.privileged)?;
        container.devices.iter().try_for_each(|device| devices.grant(device))?;
        edits.add_devices(&mut devices, &user)?;
        let cgroup = self.cgroup(sandbox.linux.as_ref().map_or("", |linux| &linux.cgroup_parent), inputs.id);
        let reported = LinuxContainerUser {
            uid: user.uid.into(),
            gid: user.gid.into(),
            supplemental_groups: user.additional_gids.iter().copied().map(i64::from).collect(),
        };
        let directory =
            if container.working_dir.is_empty() { inputs.image.working_dir } else { &container.working_dir };
        let ranges = sandbox.id_ranges().cloned().unwrap_or_default();
        let env =
            process::environment(container, inputs.image, &pod_files::host_name(sandbox), &user.home, &edits.env)?;
        let spec = Spec {
            oci_version: "1.0.2",
            process: Process {
                terminal: container.tty,
                user,
                args: process::arguments(container, inputs.image)?,
                env,
                cwd: clean_absolute(directory),
                capabilities: capabilities.sets(),
                rlimits: [Rlimit { r#type: "RLIMIT_NOFILE", hard: self.open_files, soft: self.open_files }],
                no_new_privileges: security.no_new_privs,
                apparmor_profile: self.apparmor.profile(&security)?,
                oom_score_adj: resources.oom_score_adj.max(self.lowest_oom_score),
            },
            root: Root { path: inputs.rootfs, readonly: security.readonly_rootfs },
            mounts: mounts::all(inputs, &security, edits.mounts())?,
            hooks: edits.hooks(),
            // Under systemd, crun would put the processes in a cgroup below the one that has the container's name.
            annotations: [("run.oci.systemd.subgroup".into(), String::new())].into(),
            linux: Linux {
                namespaces: self.namespaces(inputs.namespaces, &security),
                uid_mappings: id_mappings(&ranges.uids),
                gid_mappings: id_mappings(&ranges.gids),
                devices: devices.files,
                cgroups_path: cgroup.name,
                resources: Resources { devices: devices.rules, ..self.limits(&resources) },
                rootfs_propagation: mounts::root_propagation(&container.mounts),
                seccomp: seccomp::profile(&security, capabilities)?,
                masked_paths: if security.privileged { &[] } else { &security.masked_paths },
                readonly_paths: if security.privileged { &[] } else { &security.readonly_paths },
            },
        };
        let config = serde_json::to_vec(&spec).during("configure a container in", inputs.rootfs)?;
        Ok(Bundle { config, user: reported, cgroup: cgroup.path })
    }

    fn namespaces<'a>(&self, joined: Joined<'a>, security: &LinuxContainerSecurityContext) -> Vec<Namespace<'a>> {
        let node_pids = security.namespace_options.as_ref().is_some_and(|options| options.pid() == NamespaceMode::Node);
        // Each kind, the namespace to join, and whether to make one otherwise.
        let kinds = [
            ("user", joined.user, false),
            ("mount", None, true),
            ("network", joined.net, false),
            ("ipc", joined.ipc, false),
            ("uts", joined.uts, false),
            ("pid", joined.pid, !node_pids),
            ("cgroup", None, self.unified && !security.privileged),
        ];
        let used = kinds.into_iter().filter(|(_, path, new)| path.is_some() || *new);
        used.map(|(r#type, path, _)| Namespace { r#type, path }).collect()
    }
}

fn user(inputs: &Inputs<'_>, security: &LinuxContainerSecurityContext, edits: &Edits) -> Result<User> {
    let (passwd, group) = (rootfs::read(inputs.rootfs, "/etc/passwd")?, rootfs::read(inputs.rootfs, "/etc/group")?);
    let mut user = Accounts { passwd: &passwd, group: &group }.user(security, inputs.image.user)?;
    for gid in &edits.additional_gids {
        if !user.additional_gids.contains(gid) {
            user.additional_gids.push(*gid);
        }
    }
    Ok(user)
}
