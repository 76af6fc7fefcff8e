//! This machine as a place for pods: the crate's parts, joined under one set of settings.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use ferrolet_backend::{
    ApiQuantity, ContainerSpec, NodeDescription, PodExt,
    api::{NodeSystemInfo, Pod},
};
use ferrolet_formats::Quantity;
use ferrolet_rules::resources::Amounts;
use ferrolet_storage::{During, FileError, PodDirs, Result, make_dirs};

use crate::{
    admission::HostAdmission,
    cgroups::{CgroupDriver, CgroupMount, PodCgroups},
    files,
    machine::{self, Disk, Size},
    spec::{self, Dns, DnsSettings, HostName, Namespaces, ResourcePolicy, ResourceSettings, Scope, SecurityPolicy},
    user_namespace::{IdMappings, UserNamespaces},
};

/// The kubelet's settings that concern the machine. The default is the kubelet's.
#[derive(Debug, Clone, PartialEq)]
pub struct HostSettings {
    /// `--root-dir`.
    pub root_dir: PathBuf,
    /// `maxPods`.
    pub max_pods: u32,
    /// `podsPerCore`; 0 for no such limit.
    pub pods_per_core: u32,
    /// `localStorageCapacityIsolation`: whether the node has `ephemeral-storage`.
    pub local_storage_isolation: bool,
    /// Where the cgroup file system is.
    pub cgroup_mount: PathBuf,
    /// `cgroupRoot`.
    pub cgroup_root: String,
    /// `cgroupDriver`, for a runtime that does not name its own.
    pub cgroup_driver: CgroupDriver,
    /// `cgroupsPerQOS`.
    pub cgroups_per_qos: bool,
    /// `kubeReserved` plus `systemReserved` if `enforceNodeAllocatable` has `pods`, and otherwise nothing.
    pub reserved: Amounts,
    /// How limits are enforced.
    pub resources: ResourceSettings,
    /// What pods' resolvers are told.
    pub dns: DnsSettings,
    /// `seccompDefault`.
    pub seccomp_default: bool,
    /// `allowedUnsafeSysctls`.
    pub allowed_unsafe_sysctls: Vec<String>,
    /// `userNamespaces.idsPerPod`.
    pub ids_per_pod: u32,
}

impl Default for HostSettings {
    fn default() -> Self {
        Self {
            root_dir: "/var/lib/kubelet".into(),
            max_pods: 110,
            pods_per_core: 0,
            local_storage_isolation: true,
            cgroup_mount: "/sys/fs/cgroup".into(),
            cgroup_root: String::new(),
            cgroup_driver: CgroupDriver::Cgroupfs,
            cgroups_per_qos: true,
            reserved: Amounts::new(),
            resources: ResourceSettings::default(),
            dns: DnsSettings { resolv_conf: Some("/etc/resolv.conf".into()), ..DnsSettings::default() },
            seccomp_default: false,
            allowed_unsafe_sysctls: Vec::new(),
            ids_per_pod: 65536,
        }
    }
}

/// The machine. Its methods block, apart from those that only read a pod.
#[derive(Debug)]
pub struct Host {
    /// What it was made with.
    pub settings: HostSettings,
    /// The pods that it refuses.
    pub admission: HostAdmission,
    /// What it adds to security contexts.
    pub security: SecurityPolicy,
    /// Its cgroup file system.
    pub cgroups: CgroupMount,
    size: Size,
    system: NodeSystemInfo,
    pods: PodDirs,
    user_namespaces: UserNamespaces,
}

/// How pods are held to their resources, once the cgroup driver is known.
#[derive(Debug)]
pub struct Enforcement {
    /// The pods' cgroups, unless `cgroupsPerQOS` is off.
    pub cgroups: Option<PodCgroups>,
    /// What pods and containers are limited to.
    pub policy: ResourcePolicy,
}

impl Host {
    /// Reads the machine and makes the agent's directory.
    pub fn new(settings: HostSettings) -> Result<Self> {
        let (size, pods) = (Size::read()?, PodDirs::new(&settings.root_dir));
        make_dirs(pods.path())?;
        let system = machine::system_info(&size);
        let admission =
            HostAdmission::new(&settings.allowed_unsafe_sysctls, &system.kernel_version, machine::has_apparmor());
        let subuid = files::unless_missing(files::read("/etc/subuid"))?.unwrap_or_default();
        Ok(Self {
            admission: admission.map_err(FileError::Invalid)?,
            security: SecurityPolicy {
                seccomp_default: settings.seccomp_default,
                seccomp_directory: settings.root_dir.join("seccomp"),
                masked_paths: machine::thermal_paths()?,
            },
            cgroups: CgroupMount::open(&settings.cgroup_mount)?,
            user_namespaces: UserNamespaces::new(pods.clone(), &subuid, settings.ids_per_pod),
            settings,
            size,
            system,
            pods,
        })
    }

    /// How much it has.
    pub fn size(&self) -> &Size {
        &self.size
    }

    /// Its identities and versions.
    pub fn system(&self) -> &NodeSystemInfo {
        &self.system
    }

    /// The node's capacity and identity.
    pub fn describe(&self) -> Result<NodeDescription> {
        let mut capacity = self.size.capacity();
        let by_cores = Some(i64::from(self.settings.pods_per_core) * self.size.cpus).filter(|pods| *pods > 0);
        let pods = by_cores.unwrap_or(i64::MAX).min(self.settings.max_pods.into());
        capacity.insert("pods".into(), ApiQuantity(Quantity::decimal(pods).to_string()));
        if self.settings.local_storage_isolation {
            let bytes = Quantity::binary(Disk::read(&self.settings.root_dir)?.bytes.capacity);
            capacity.insert("ephemeral-storage".into(), ApiQuantity(bytes.to_string()));
        }
        Ok(NodeDescription { capacity, system: self.system.clone(), ..NodeDescription::default() })
    }

    /// Sets up the cgroup tree.
    pub fn enforce(&self, driver: CgroupDriver) -> Result<Enforcement> {
        let HostSettings { resources, reserved, cgroup_root, cgroups_per_qos, .. } = &self.settings;
        let (settings, size, unified) = (resources.clone(), self.size.clone(), self.cgroups.is_unified());
        let mut policy = ResourcePolicy { settings, size, unified, limits_swap: false };
        let set_up = || PodCgroups::set_up(self.cgroups.clone(), driver, cgroup_root, &policy.node(reserved));
        let cgroups = cgroups_per_qos.then(set_up).transpose()?;
        policy.limits_swap = cgroups.as_ref().is_some_and(PodCgroups::limits_swap);
        Ok(Enforcement { cgroups, policy })
    }

    /// What a pod calls itself.
    pub fn host_name(&self, pod: &Pod) -> HostName {
        HostName::of(pod, &self.settings.dns.cluster_domain)
    }

    /// A pod's resolver configuration.
    pub fn dns(&self, pod: &Pod) -> Result<Dns> {
        let node_file = self.settings.dns.resolv_conf.as_ref().map(files::read).transpose()?;
        Ok(Dns::of(pod, &self.settings.dns, node_file.as_deref()))
    }

    /// The ids of a pod that has a user namespace.
    pub fn ids(&self, pod: &Pod) -> Result<Option<IdMappings>> {
        (Namespaces::of(pod).user == Scope::Pod).then(|| self.user_namespaces.ids(pod.uid())).transpose()
    }

    /// Writes the files that a container sees beside its volumes: the hosts file and the one for its termination
    /// message. Gives each one's path on the node and in the container.
    pub fn container_files(&self, spec: &ContainerSpec) -> Result<Vec<(PathBuf, String)>> {
        let (pod, mut made) = (&spec.sandbox.pod, Vec::new());
        let pod_directory = self.pods.pod(pod.uid())?;
        let directory = pod_directory.container(&spec.container.name)?;
        make_dirs(&directory)?;
        if spec::needs_hosts_file(spec) {
            let node_file = pod.host_network().then(|| files::read(spec::HOSTS_PATH)).transpose()?;
            let content = spec::hosts_file(pod, &self.host_name(pod), &spec.pod_ips, node_file.as_deref());
            let path = pod_directory.etc_hosts();
            // Running containers hold this very file, so it is changed in place, and only if it must be.
            let length = fs::metadata(&path).map(|file| file.len()).ok();
            if length != Some(content.len() as u64) || files::read(&path)? != content {
                let mut file = open_with_mode(&path, 0o644)?;
                file.set_len(0).and_then(|()| file.write_all(content.as_bytes())).during("write", &path)?;
            }
            made.push((path, spec::HOSTS_PATH.into()));
        }
        if let Some(inside) = spec.container.termination_message_path.clone().filter(|path| !path.is_empty()) {
            // Named by the attempt, so that failed tries leave no pile of files.
            let path = directory.join(format!("{:08x}", spec.attempt));
            open_with_mode(&path, 0o666)?;
            made.push((path, inside));
        }
        Ok(made)
    }
}

fn open_with_mode(path: &Path, mode: u32) -> Result<File> {
    let file = File::options().create(true).append(true).open(path).during("create", path)?;
    file.set_permissions(Permissions::from_mode(mode)).during("set the mode of", path)?;
    Ok(file)
}
