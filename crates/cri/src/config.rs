//! Sandboxes and containers in the protocol's terms. Nothing here does I/O.

use std::path::{Path, PathBuf};

use ferrolet_backend::{
    self as backend, ContainerSpec, ImageUser, PodExt, SandboxSpec,
    api::{Pod, SELinuxOptions},
};
use ferrolet_formats::go_quote;
use ferrolet_linux::{
    Enforcement, Host, IdMappings,
    spec::{self, ContainerResources, ContainerSecurity, Dns, Limits, Namespaces, PodSecurity, Profile, Scope},
};

use crate::{api::*, labels, log_files};

/// What was read from the node for one pod.
pub struct Surroundings {
    pub dns: Dns,
    pub ids: Option<IdMappings>,
    pub log_directory: PathBuf,
    /// What the pod's runtime handler can do.
    pub handler: RuntimeHandlerFeatures,
}

/// Translates one pod. An error says why it cannot run as declared.
pub struct Translator<'a> {
    pub host: &'a Host,
    pub enforcement: &'a Enforcement,
    pub around: &'a Surroundings,
}

impl Translator<'_> {
    pub fn sandbox(&self, spec: &SandboxSpec) -> Result<PodSandboxConfig, String> {
        let (pod, security) = (&*spec.pod, PodSecurity::of(spec));
        let Dns { servers, searches, options, .. } = self.around.dns.clone();
        let (overhead, sum) = self.enforcement.policy.overhead_and_sum(pod);
        let port = |port: spec::PortMapping<'_>| PortMapping {
            protocol: Protocol::from_str_name(port.protocol).unwrap_or(Protocol::Tcp).into(),
            container_port: port.container_port,
            host_port: port.host_port,
            host_ip: port.host_ip.into(),
        };
        let security_context = LinuxSandboxSecurityContext {
            namespace_options: Some(self.namespaces(pod, None)),
            selinux_options: security.selinux.map(Into::into),
            run_as_user: security.user.map(Into::into),
            // containerd refuses a group without a user, and containers get theirs anyway.
            run_as_group: security.user.and(security.group).map(Into::into),
            supplemental_groups: security.groups,
            supplemental_groups_policy: groups_policy(security.strict_groups),
            privileged: security.privileged,
            seccomp: Some(Profile::RuntimeDefault.into()),
        };
        Ok(PodSandboxConfig {
            metadata: Some(PodSandboxMetadata {
                name: pod.name().into(),
                uid: pod.uid().into(),
                namespace: pod.namespace().into(),
                attempt: spec.attempt,
            }),
            hostname: if pod.host_network() { String::new() } else { self.host.host_name(pod).for_kernel()?.into() },
            log_directory: text(&self.around.log_directory),
            dns_config: Some(DnsConfig { servers, searches, options }),
            port_mappings: spec::port_mappings(pod).into_iter().map(port).collect(),
            labels: labels::of_sandbox(pod),
            annotations: pod.metadata.annotations.clone().unwrap_or_default(),
            linux: Some(LinuxPodSandboxConfig {
                cgroup_parent: self.enforcement.cgroups.as_ref().map(|cgroups| cgroups.path(pod)).unwrap_or_default(),
                security_context: Some(security_context),
                sysctls: spec::sysctls(pod),
                overhead: overhead.map(Into::into),
                resources: Some(sum.into()),
            }),
        })
    }

    /// `files` are the node's files that the container sees, and where.
    pub fn container(&self, spec: &ContainerSpec, files: &[(PathBuf, String)]) -> Result<ContainerConfig, String> {
        let (pod, container) = (&*spec.sandbox.pod, &spec.container);
        let mut mounts = spec.mounts.iter().map(|mount| self.volume_mount(mount)).collect::<Result<Vec<_>, _>>()?;
        mounts
            .extend(files.iter().map(|(source, target)| Mount { selinux_relabel: true, ..self.mount(source, target) }));
        let variable = |(key, value): &(String, Vec<u8>)| KeyValue { key: key.clone(), value: value.clone() };
        let device = |device: &backend::BlockDevice| Device {
            container_path: device.container_path.clone(),
            host_path: text(&device.host_path),
            permissions: if device.read_only { "r" } else { "mrw" }.into(),
        };
        Ok(ContainerConfig {
            metadata: Some(ContainerMetadata { name: container.name.clone(), attempt: spec.attempt }),
            image: Some(ImageSpec {
                image: spec.image.id.clone(),
                user_specified_image: container.image.clone().unwrap_or_default(),
                ..ImageSpec::default()
            }),
            command: spec.process.command.clone(),
            args: spec.process.args.clone(),
            working_dir: container.working_dir.clone().unwrap_or_default(),
            envs: spec.process.env.iter().map(variable).collect(),
            mounts,
            devices: spec.block_devices.iter().map(device).collect(),
            cdi_devices: Vec::new(),
            labels: labels::of_container(spec),
            annotations: labels::annotations(spec),
            log_path: log_files::relative_path(&container.name, spec.attempt),
            stdin: container.stdin == Some(true),
            stdin_once: container.stdin_once == Some(true),
            tty: container.tty == Some(true),
            linux: Some(LinuxContainerConfig {
                resources: Some(self.enforcement.policy.container(pod, container).into()),
                security_context: Some(LinuxContainerSecurityContext {
                    namespace_options: Some(self.namespaces(pod, spec.target.as_deref())),
                    ..self.host.security.container(spec)?.into()
                }),
            }),
        })
    }

    fn volume_mount(&self, mount: &backend::Mount) -> Result<Mount, String> {
        let (declared, possible) = (&mount.declared, self.around.handler.recursive_read_only_mounts);
        let recursive = match declared.recursive_read_only.as_deref() {
            Some("Enabled") if !possible => {
                let volume = go_quote(&declared.name);
                return Err(format!(
                    "volume {volume} requested recursive read-only mode, but the runtime does not support it"
                ));
            }
            Some("Enabled" | "IfPossible") => possible,
            _ => false,
        };
        let propagation = match declared.mount_propagation.as_deref() {
            Some("HostToContainer") => MountPropagation::PropagationHostToContainer,
            Some("Bidirectional") => MountPropagation::PropagationBidirectional,
            _ => MountPropagation::PropagationPrivate,
        };
        Ok(Mount {
            readonly: mount.read_only,
            recursive_read_only: mount.read_only && recursive,
            selinux_relabel: mount.relabel,
            propagation: propagation.into(),
            ..self.mount(&mount.host_path, &declared.mount_path)
        })
    }

    pub fn mount(&self, source: &Path, target: &str) -> Mount {
        let (uid_mappings, gid_mappings) = self.id_mappings();
        let container_path = text(&Path::new("/").join(target));
        Mount { container_path, host_path: text(source), uid_mappings, gid_mappings, ..Mount::default() }
    }

    fn namespaces(&self, pod: &Pod, target: Option<&str>) -> NamespaceOption {
        let (namespaces, (uids, gids)) = (Namespaces::of(pod), self.id_mappings());
        let mode = |scope| match scope {
            Scope::Container => NamespaceMode::Container.into(),
            Scope::Pod => NamespaceMode::Pod.into(),
            Scope::Node => NamespaceMode::Node.into(),
        };
        NamespaceOption {
            network: mode(namespaces.network),
            ipc: mode(namespaces.ipc),
            pid: target.map_or(mode(namespaces.pid), |_| NamespaceMode::Target.into()),
            target_id: target.unwrap_or_default().into(),
            userns_options: Some(UserNamespace { mode: mode(namespaces.user), uids, gids }),
        }
    }

    fn id_mappings(&self) -> (Vec<IdMapping>, Vec<IdMapping>) {
        let convert = |runs: &[ferrolet_linux::IdMapping]| {
            runs.iter()
                .map(|run| IdMapping { host_id: run.host_id, container_id: run.container_id, length: run.length })
                .collect()
        };
        self.around.ids.as_ref().map(|ids| (convert(&ids.uid_mappings), convert(&ids.gid_mappings))).unwrap_or_default()
    }
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn groups_policy(strict: bool) -> i32 {
    if strict { SupplementalGroupsPolicy::Strict } else { SupplementalGroupsPolicy::Merge }.into()
}

impl From<ContainerSecurity> for LinuxContainerSecurityContext {
    fn from(security: ContainerSecurity) -> Self {
        let (run_as_user, run_as_username) = match security.user {
            ImageUser::Id(id) => (Some(id.into()), String::new()),
            ImageUser::Name(name) => (None, name),
        };
        Self {
            capabilities: Some(Capability {
                add_capabilities: security.add_capabilities,
                drop_capabilities: security.drop_capabilities,
            }),
            privileged: security.privileged,
            namespace_options: None,
            selinux_options: security.selinux.map(Into::into),
            run_as_user,
            run_as_username,
            run_as_group: security.group.map(Into::into),
            readonly_rootfs: security.read_only_root,
            supplemental_groups: security.groups,
            supplemental_groups_policy: groups_policy(security.strict_groups),
            no_new_privs: security.no_new_privileges,
            masked_paths: security.masked_paths,
            readonly_paths: security.read_only_paths,
            seccomp: Some(security.seccomp.into()),
            apparmor: security.apparmor.map(Into::into),
        }
    }
}

impl From<i64> for Int64Value {
    fn from(value: i64) -> Self {
        Self { value }
    }
}

impl From<SELinuxOptions> for SelinuxOption {
    fn from(label: SELinuxOptions) -> Self {
        let [user, role, r#type, level] =
            [label.user, label.role, label.type_, label.level].map(Option::unwrap_or_default);
        Self { user, role, r#type, level }
    }
}

impl From<Profile> for SecurityProfile {
    fn from(profile: Profile) -> Self {
        let (kind, localhost_ref) = match profile {
            Profile::RuntimeDefault => (ProfileType::RuntimeDefault, String::new()),
            Profile::Unconfined => (ProfileType::Unconfined, String::new()),
            Profile::Local(name) => (ProfileType::Localhost, name),
        };
        Self { profile_type: kind.into(), localhost_ref }
    }
}

impl From<Limits> for LinuxContainerResources {
    fn from(limits: Limits) -> Self {
        let pages =
            |(page_size, bytes): (String, i64)| HugepageLimit { page_size, limit: bytes.try_into().unwrap_or(0) };
        Self {
            cpu_period: limits.cpu_period,
            cpu_quota: limits.cpu_quota.unwrap_or(0),
            cpu_shares: limits.cpu_shares,
            memory_limit_in_bytes: limits.memory.unwrap_or(0),
            hugepage_limits: limits.huge_pages.into_iter().map(pages).collect(),
            ..Self::default()
        }
    }
}

impl From<ContainerResources> for LinuxContainerResources {
    fn from(resources: ContainerResources) -> Self {
        Self {
            oom_score_adj: resources.oom_score_adj,
            unified: resources.unified,
            memory_swap_limit_in_bytes: resources.memory_and_swap.unwrap_or(0),
            ..resources.limits.into()
        }
    }
}
