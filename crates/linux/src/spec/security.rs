//! Security contexts: who a container runs as, and what it may see and do.

use std::{collections::BTreeMap, path::PathBuf};

use ferrolet_backend::{
    ContainerSpec, ImageUser, OrEmpty, PodExt, SandboxSpec,
    api::{Container, Pod, PodSecurityContext, SELinuxOptions, SeccompProfile, SecurityContext},
};
use ferrolet_formats::go_quote;

const MASKED_PATHS: [&str; 12] = [
    "/proc/asound",
    "/proc/acpi",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
];
const READ_ONLY_PATHS: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// Who shares a namespace.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Each container has its own.
    Container,
    /// The pod's containers.
    Pod,
    /// It is the node's.
    Node,
}

/// A pod's namespaces.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Namespaces {
    /// Interfaces and ports.
    pub network: Scope,
    /// Shared memory and queues.
    pub ipc: Scope,
    /// Processes.
    pub pid: Scope,
    /// User and group ids.
    pub user: Scope,
}

impl Namespaces {
    /// The namespaces that `pod` asks for.
    pub fn of(pod: &Pod) -> Self {
        let spec = pod.spec();
        let scope = |on_host: bool| if on_host { Scope::Node } else { Scope::Pod };
        let pid = match (spec.host_pid, spec.share_process_namespace) {
            (Some(true), _) => Scope::Node,
            (_, Some(true)) => Scope::Pod,
            _ => Scope::Container,
        };
        let (ipc, user) = (scope(spec.host_ipc == Some(true)), scope(spec.host_users != Some(false)));
        Self { network: scope(pod.host_network()), ipc, pid, user }
    }
}

/// A seccomp or AppArmor profile.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Profile {
    /// The runtime's own.
    RuntimeDefault,
    /// None at all.
    Unconfined,
    /// One of the node's: a file for seccomp, the name of a loaded profile for AppArmor.
    Local(String),
}

/// What a pod's sandbox runs with.
#[derive(Debug, Clone, PartialEq)]
pub struct PodSecurity {
    /// The user.
    pub user: Option<i64>,
    /// The primary group.
    pub group: Option<i64>,
    /// More groups.
    pub groups: Vec<i64>,
    /// Whether the groups that an image gives its user are left out.
    pub strict_groups: bool,
    /// Whether any container is privileged.
    pub privileged: bool,
    /// The SELinux label.
    pub selinux: Option<SELinuxOptions>,
}

impl PodSecurity {
    /// What the sandbox's pod asks for.
    pub fn of(sandbox: &SandboxSpec) -> Self {
        let (pod, unset) = (&sandbox.pod, PodSecurityContext::default());
        let context = pod.spec().security_context.as_ref().unwrap_or(&unset);
        let groups =
            context.fs_group.iter().chain(&sandbox.volume_groups).chain(context.supplemental_groups.or_empty());
        let ephemeral = pod.spec().ephemeral_containers.or_empty().iter().map(|container| &container.security_context);
        let contexts = pod.declared_containers().map(|container| &container.security_context).chain(ephemeral);
        Self {
            user: context.run_as_user,
            group: context.run_as_group,
            groups: groups.copied().collect(),
            strict_groups: context.supplemental_groups_policy.as_deref() == Some("Strict"),
            privileged: contexts.flatten().any(|context| context.privileged == Some(true)),
            selinux: context.se_linux_options.clone(),
        }
    }
}

/// What one container runs with.
#[derive(Debug, Clone, PartialEq)]
pub struct ContainerSecurity {
    /// The user.
    pub user: ImageUser,
    /// The primary group.
    pub group: Option<i64>,
    /// More groups.
    pub groups: Vec<i64>,
    /// Whether the groups that the image gives its user are left out.
    pub strict_groups: bool,
    /// Whether it has all of the node's powers.
    pub privileged: bool,
    /// Capabilities beyond the runtime's default.
    pub add_capabilities: Vec<String>,
    /// Capabilities taken from the default.
    pub drop_capabilities: Vec<String>,
    /// Whether set-user-id programs gain nothing.
    pub no_new_privileges: bool,
    /// Whether its root file system is read-only.
    pub read_only_root: bool,
    /// Paths that it cannot see.
    pub masked_paths: Vec<String>,
    /// Paths that it cannot write.
    pub read_only_paths: Vec<String>,
    /// The system calls that it may make.
    pub seccomp: Profile,
    /// Its AppArmor profile. Without one the runtime uses its own if the node has AppArmor.
    pub apparmor: Option<Profile>,
    /// Its SELinux label.
    pub selinux: Option<SELinuxOptions>,
}

/// What the node adds to security contexts.
#[derive(Debug, Clone, Default)]
pub struct SecurityPolicy {
    /// `seccompDefault`.
    pub seccomp_default: bool,
    /// Where local seccomp profiles are.
    pub seccomp_directory: PathBuf,
    /// Paths of this machine to mask, beside the usual ones.
    pub masked_paths: Vec<String>,
}

impl SecurityPolicy {
    /// The container's context over the pod's, or why it may not run (`determineEffectiveSecurityContext`).
    pub fn container(&self, spec: &ContainerSpec) -> Result<ContainerSecurity, String> {
        let (pod, shared) = (&spec.sandbox.pod, PodSecurity::of(&spec.sandbox));
        let (unset, pod_context) = (SecurityContext::default(), pod.spec().security_context.as_ref());
        let own = spec.container.security_context.as_ref().unwrap_or(&unset);

        let user = own.run_as_user.or(shared.user);
        if own.run_as_non_root.or_else(|| pod_context?.run_as_non_root) == Some(true) {
            check_non_root(spec, user)?;
        }
        let masked = own.proc_mount.as_deref() != Some("Unmasked");
        let masked_paths = MASKED_PATHS.into_iter().chain(self.masked_paths.iter().map(String::as_str));
        let capabilities = own.capabilities.clone().unwrap_or_default();
        Ok(ContainerSecurity {
            user: user.map_or_else(|| spec.image.user.clone(), ImageUser::Id),
            group: own.run_as_group.or(shared.group),
            groups: shared.groups,
            strict_groups: shared.strict_groups,
            privileged: own.privileged == Some(true),
            add_capabilities: capabilities.add.unwrap_or_default(),
            drop_capabilities: capabilities.drop.unwrap_or_default(),
            no_new_privileges: own.allow_privilege_escalation == Some(false),
            read_only_root: own.read_only_root_filesystem == Some(true),
            masked_paths: masked_paths.filter(|_| masked).map(String::from).collect(),
            read_only_paths: READ_ONLY_PATHS.into_iter().filter(|_| masked).map(String::from).collect(),
            seccomp: self.seccomp(own.seccomp_profile.as_ref().or_else(|| pod_context?.seccomp_profile.as_ref()))?,
            apparmor: Profile::apparmor(pod, &spec.container)?,
            selinux: own.se_linux_options.clone().or(shared.selinux),
        })
    }

    fn seccomp(&self, declared: Option<&SeccompProfile>) -> Result<Profile, String> {
        let Some(declared) = declared else {
            return Ok(if self.seccomp_default { Profile::RuntimeDefault } else { Profile::Unconfined });
        };
        match Profile::declared(&declared.type_, declared.localhost_profile.as_deref())? {
            Profile::Local(file) if file.split('/').any(|part| part == "..") => {
                Err(format!("seccomp profile {} must not contain '..'", go_quote(&file)))
            }
            Profile::Local(file) => Ok(Profile::Local(format!("{}/{file}", self.seccomp_directory.display()))),
            other => Ok(other),
        }
    }
}

impl Profile {
    /// The container's field, else the old annotation, else the pod's field (`apparmor.GetProfile`).
    pub(crate) fn apparmor(pod: &Pod, container: &Container) -> Result<Option<Self>, String> {
        let own = container.security_context.as_ref().and_then(|context| context.app_armor_profile.as_ref());
        let annotated =
            || match pod.annotation(&format!("container.apparmor.security.beta.kubernetes.io/{}", container.name))? {
                "runtime/default" => Some(Self::RuntimeDefault),
                "unconfined" => Some(Self::Unconfined),
                other => Some(Self::Local(other.strip_prefix("localhost/")?.into())),
            };
        if let (None, Some(profile)) = (own, annotated()) {
            return Ok(Some(profile));
        }
        let declared = own.or_else(|| pod.spec().security_context.as_ref()?.app_armor_profile.as_ref());
        declared.map(|profile| Self::declared(&profile.type_, profile.localhost_profile.as_deref())).transpose()
    }

    fn declared(kind: &str, local: Option<&str>) -> Result<Self, String> {
        match (kind, local) {
            ("RuntimeDefault", _) => Ok(Self::RuntimeDefault),
            ("Unconfined", _) => Ok(Self::Unconfined),
            ("Localhost", Some(name)) if !name.trim().is_empty() => Ok(Self::Local(name.into())),
            ("Localhost", _) => Err("localhostProfile must be set if the profile's type is Localhost".into()),
            _ => Err(format!("unknown profile type {}", go_quote(kind))),
        }
    }
}

/// `verifyRunAsNonRoot`.
fn check_non_root(spec: &ContainerSpec, user: Option<i64>) -> Result<(), String> {
    let problem = match (user, &spec.image.user) {
        (Some(0), _) => "container's runAsUser breaks non-root policy".into(),
        (None, ImageUser::Id(0)) => "container has runAsNonRoot and image will run as root".into(),
        (None, ImageUser::Name(name)) => {
            format!(
                "container has runAsNonRoot and image has non-numeric user ({name}), cannot verify user is non-root"
            )
        }
        // The kernel's ids have 32 bits, so a larger one could wrap around to root.
        (None, ImageUser::Id(id)) if !(1..=i32::MAX.into()).contains(id) => {
            format!("container has runAsNonRoot and image has an invalid user id ({id})")
        }
        _ => return Ok(()),
    };
    let pod = go_quote(&spec.sandbox.pod.to_ref().to_string());
    Err(format!("{problem} (pod: {pod}, container: {})", spec.container.name))
}

/// The pod's kernel settings, by their dotted names.
pub fn sysctls(pod: &Pod) -> BTreeMap<String, String> {
    let declared = pod.spec().security_context.iter().flat_map(|context| context.sysctls.or_empty());
    declared.map(|sysctl| (dotted(&sysctl.name), sysctl.value.clone())).collect()
}

/// In a name whose first separator is a slash, dots and slashes have each other's meaning.
pub(crate) fn dotted(name: &str) -> String {
    let slashed = name.chars().find(|c| matches!(c, '.' | '/')) == Some('/');
    let swap = |c| match c {
        '.' if slashed => '/',
        '/' if slashed => '.',
        other => other,
    };
    name.chars().map(swap).collect()
}
