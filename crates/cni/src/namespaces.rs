//! The namespaces that a pod's containers share.

use std::{
    fmt::Write,
    fs::{self, File},
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    thread,
};

use ferrolet_cri::api::{IdMapping, NamespaceMode, NamespaceOption, PodSandboxConfig, UserNamespace};
use ferrolet_storage::{During, FileError, descriptor_path, if_present};
use rustix::{
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, UnmountFlags, fsconfig_create, fsmount, fsopen, mount_bind, unmount,
    },
    process::Uid,
    thread::{UnshareFlags, move_into_link_name_space, set_thread_res_uid},
};

use crate::{Result, sys};

/// Network daemons that run as pods mount this directory to reach the other pods.
const NETWORKS: &str = "/run/netns";
const NSFS_MAGIC: u32 = 0x6e73_6673;
/// As under containerd 2, any user may ping and listen on low ports in a network that is the pod's own.
const NETWORK_DEFAULTS: [(&str, &str); 2] =
    [("net.ipv4.ip_unprivileged_port_start", "0"), ("net.ipv4.ping_group_range", "0 2147483647")];

/// Where a pod's namespaces are pinned. `None` stands for the node's. Methods block.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Namespaces {
    /// Interfaces and ports.
    pub net: Option<PathBuf>,
    /// Shared memory and queues.
    pub ipc: Option<PathBuf>,
    /// The host name.
    pub uts: Option<PathBuf>,
    /// User and group ids.
    pub user: Option<PathBuf>,
}

impl Namespaces {
    /// The paths for the sandbox `id`. All but the network's are in `directory`.
    pub fn of(directory: &Path, id: &str, sandbox: &PodSandboxConfig) -> Self {
        let own = |mode: fn(&NamespaceOption) -> NamespaceMode| {
            sandbox.namespace_options().map(mode) != Some(NamespaceMode::Node)
        };
        let network = own(NamespaceOption::network);
        Self {
            net: network.then(|| Path::new(NETWORKS).join(format!("ferrolet-{id}"))),
            ipc: own(NamespaceOption::ipc).then(|| directory.join("ipc")),
            uts: network.then(|| directory.join("uts")),
            user: sandbox.id_ranges().map(|_| directory.join("user")),
        }
    }

    /// Makes and pins the namespaces, with the pod's host name and sysctls. After an error, call [`Self::remove`].
    pub fn create(&self, sandbox: &PodSandboxConfig) -> Result<()> {
        let flags = self.each().fold(UnshareFlags::empty(), |flags, (_, flag, _)| flags | flag);
        let create = || {
            match sandbox.id_ranges() {
                Some(ranges) => self.enter_with_user(flags, ranges)?,
                None => {
                    let own = Path::new("/proc/thread-self");
                    sys::unshare(flags).during("make namespaces for", own)?;
                    self.pin(own)?;
                }
            }
            self.configure(sandbox)
        };
        Ok(on_throwaway_thread(create).during("start a thread for", Path::new(NETWORKS))??)
    }

    /// Whether all are still there, as they are not after a reboot.
    pub fn are_pinned(&self) -> bool {
        self.each().all(|(_, _, path)| is_pinned(path))
    }

    /// Lets go of those that are pinned.
    pub fn remove(&self) -> Result<()> {
        for (_, _, path) in self.each() {
            match unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
                Err(Errno::INVAL | Errno::NOENT) => {}
                outcome => outcome.during("unmount", path)?,
            }
            if_present(fs::remove_file(path)).during("remove", path)?;
        }
        Ok(())
    }

    fn each(&self) -> impl Iterator<Item = (&'static str, UnshareFlags, &Path)> {
        let all = [
            ("net", UnshareFlags::NEWNET, &self.net),
            ("ipc", UnshareFlags::NEWIPC, &self.ipc),
            ("uts", UnshareFlags::NEWUTS, &self.uts),
            ("user", UnshareFlags::NEWUSER, &self.user),
        ];
        all.into_iter().filter_map(|(name, flag, path)| Some((name, flag, path.as_deref()?)))
    }

    fn pin(&self, process: &Path) -> Result<(), FileError> {
        self.each().try_for_each(|(name, _, path)| {
            path.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| File::create(path))
                .during("create", path)?;
            mount_bind(process.join("ns").join(name), path).during("pin a namespace at", path)
        })
    }

    /// The user namespace must own the others, so they are made together. The thread stays in the node's.
    fn enter_with_user(&self, flags: UnshareFlags, ranges: &UserNamespace) -> Result<(), FileError> {
        let sleeper = sys::Sleeper::start(flags).during("make a user namespace for", Path::new("/proc/self"))?;
        let process = PathBuf::from(format!("/proc/{}", sleeper.pid()));
        for (file, runs) in [("uid_map", &ranges.uids), ("gid_map", &ranges.gids)] {
            let mut text = String::new();
            for IdMapping { container_id, host_id, length } in runs {
                writeln!(text, "{container_id} {host_id} {length}").ok();
            }
            fs::write(process.join(file), text).during("write", &process.join(file))?;
        }
        self.pin(&process)?;
        let mut others = self.each().filter(|(_, flag, _)| *flag != UnshareFlags::NEWUSER);
        others.try_for_each(|(_, _, path)| enter(path).during("enter", path))
    }

    fn configure(&self, sandbox: &PodSandboxConfig) -> Result<(), FileError> {
        if let Some(path) = &self.uts {
            rustix::system::sethostname(sandbox.hostname.as_bytes()).during("set the host name in", path)?;
        }
        if let Some(path) = &self.net {
            sys::raise_loopback().during("bring up the loopback interface in", path)?;
            NETWORK_DEFAULTS.iter().try_for_each(|(name, value)| set_sysctl(Path::new("/proc"), name, value, None))?;
        }
        let root = sandbox.root_ids().map(|(user, _)| Uid::from_raw(user));
        for (name, value) in sandbox.linux.iter().flat_map(|linux| &linux.sysctls) {
            if !self.confines(name) {
                return Err(FileError::Invalid(format!("sysctl {name:?} is not in a namespace of the pod's own")));
            }
            let proc = fresh_proc().during("mount", Path::new("/proc"))?;
            set_sysctl(&descriptor_path(&proc), name, value, root)?;
        }
        Ok(())
    }

    /// Admission has judged the name already. This makes sure that no mistake there reaches the node's settings.
    pub(crate) fn confines(&self, sysctl: &str) -> bool {
        let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| sysctl.starts_with(prefix));
        let climbs = sysctl.split('.').any(|part| part == "//");
        let ipc = is(&["kernel.shm", "kernel.msg", "kernel.sem", "fs.mqueue."]);
        !climbs && (self.net.is_some() && is(&["net."]) || self.ipc.is_some() && ipc)
    }
}

/// A `/proc` that is mounted nowhere. The agent's own may hide the pod's settings with the node's, as under systemd's
/// `ProtectKernelTunables`.
fn fresh_proc() -> rustix::io::Result<OwnedFd> {
    let context = fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}

/// Since Linux 6.9 the settings of an IPC namespace belong to the root of its user namespace, and to no one else.
fn set_sysctl(proc: &Path, name: &str, value: &str, pod_root: Option<Uid>) -> Result<(), FileError> {
    let mut path = proc.join("sys");
    path.extend(name.split('.').map(|part| part.replace('/', ".")));
    let write = || io::Write::write_all(&mut File::options().write(true).open(&path)?, value.as_bytes());
    let write_as = |user: Uid| {
        set_thread_res_uid(Uid::ROOT, user, Uid::ROOT)?;
        let outcome = write();
        set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        outcome
    };
    match (write(), pod_root) {
        (Err(error), Some(user)) if error.kind() == io::ErrorKind::PermissionDenied => write_as(user),
        (outcome, _) => outcome,
    }
    .during("set the sysctl", Path::new(name))
}

pub(crate) fn is_pinned(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|mounted| u32::try_from(mounted.f_type) == Ok(NSFS_MAGIC))
}

/// Moves the calling thread into a pinned namespace.
pub(crate) fn enter(path: &Path) -> io::Result<()> {
    Ok(move_into_link_name_space(File::open(path)?.as_fd(), None)?)
}

/// A thread that has changed its namespaces must never go back to a pool.
pub(crate) fn on_throwaway_thread<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let outcome = thread::Builder::new().spawn_scoped(scope, work)?.join();
        Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
