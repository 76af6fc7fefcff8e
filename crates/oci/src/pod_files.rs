//! The files that all of a pod's containers see: its host name, its resolver and its shared memory.

use std::{
    ffi::CString,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
};

use ferrolet_cri::api::{DnsConfig, NamespaceMode, PodSandboxConfig};
use ferrolet_storage::{During, Result, if_present};
use rustix::{
    io::Errno,
    mount::{MountFlags, UnmountFlags, mount, unmount},
};

/// One pod's shared files. Methods block.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PodFiles {
    pub(crate) host_name: PathBuf,
    pub(crate) resolver: PathBuf,
    pub(crate) shared_memory: PathBuf,
}

impl PodFiles {
    /// The files in a directory that exists.
    pub fn at(directory: &Path) -> Self {
        let [host_name, resolver, shared_memory] = ["hostname", "resolv.conf", "shm"].map(|name| directory.join(name));
        Self { host_name, resolver, shared_memory }
    }

    /// Makes them. After an error, call [`Self::remove`].
    pub fn create(&self, sandbox: &PodSandboxConfig) -> Result<()> {
        let (uid, gid) = sandbox.root_ids().unwrap_or_default();
        let resolver = sandbox.dns_config.as_ref().map(resolver).unwrap_or_default();
        for (path, content) in [(&self.host_name, host_name(sandbox) + "\n"), (&self.resolver, resolver)] {
            fs::write(path, content)
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o644)))
                .and_then(|()| chown(path, Some(uid), Some(gid)))
                .during("write", path)?;
        }
        if !has_node_ipc(sandbox) {
            let (path, flags) = (&self.shared_memory, MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC);
            let options = CString::new(format!("mode=1777,size=65536k,uid={uid},gid={gid}")).unwrap_or_default();
            fs::create_dir_all(path).during("create", path)?;
            mount("shm", path, "tmpfs", flags, options.as_c_str()).during("mount", path)?;
        }
        Ok(())
    }

    /// Removes those that exist.
    pub fn remove(&self) -> Result<()> {
        let path = &self.shared_memory;
        match unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Err(Errno::INVAL | Errno::NOENT) => {}
            outcome => outcome.during("unmount", path)?,
        }
        if_present(fs::remove_dir(path)).during("remove", path)?;
        for path in [&self.host_name, &self.resolver] {
            if_present(fs::remove_file(path)).during("remove", path)?;
        }
        Ok(())
    }
}

pub fn resolver(dns: &DnsConfig) -> String {
    let line =
        |key, words: &[String]| if words.is_empty() { String::new() } else { format!("{key} {}\n", words.join(" ")) };
    let servers: String = dns.servers.chunks(1).map(|server| line("nameserver", server)).collect();
    [line("search", &dns.searches), servers, line("options", &dns.options)].concat()
}

/// A pod on the node's network has the node's name.
pub fn host_name(sandbox: &PodSandboxConfig) -> String {
    match sandbox.hostname.as_str() {
        "" => rustix::system::uname().nodename().to_string_lossy().into_owned(),
        name => name.into(),
    }
}

pub fn has_node_ipc(sandbox: &PodSandboxConfig) -> bool {
    sandbox.namespace_options().is_some_and(|options| options.ipc() == NamespaceMode::Node)
}
