//! What is mounted in a container: the kernel's file systems, the pod's files, the image's volumes and the pod's.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use ferrolet_cri::api::{self, LinuxContainerSecurityContext, MountPropagation};
use ferrolet_storage::{During, FileError, Result, clean_absolute, descriptor_path, if_present};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::{
    Inputs, pod_files, rootfs,
    spec::{Mount, id_mappings},
};

/// All mounts, each after those that it lies in. The `extra` ones replace any other at the same place.
pub fn all(inputs: &Inputs<'_>, security: &LinuxContainerSecurityContext, extra: Vec<Mount>) -> Result<Vec<Mount>> {
    let mut given = inputs.container.mounts.iter().map(volume).collect::<Result<Vec<_>>>()?;
    given.retain(|mount| !is_taken(&extra, &mount.destination));
    given.extend(extra);
    for (index, path) in inputs.image.volumes.iter().enumerate() {
        let path = clean_absolute(path);
        if !is_taken(&given, &path) && path != Path::new("/") {
            given.extend(image_volume(inputs, &inputs.scratch.join(format!("volume-{index}")), path)?);
        }
    }
    let has_own_dev = is_taken(&given, Path::new("/dev"));
    let mut mounts = kernel(security.privileged);
    mounts.retain(|mount| !(has_own_dev && mount.destination.starts_with("/dev")));
    mounts.extend(shared(inputs, security.readonly_rootfs));
    mounts.retain(|mount| !is_taken(&given, &mount.destination));
    mounts.extend(given);
    mounts.sort_by_key(|mount| mount.destination.components().count());
    Ok(mounts)
}

/// The root must let through as much as any volume does.
pub fn root_propagation(mounts: &[api::Mount]) -> &'static str {
    let any = |mode| mounts.iter().any(|mount| mount.propagation() == mode);
    if any(MountPropagation::PropagationBidirectional) { "rshared" } else { "rslave" }
}

fn is_taken(mounts: &[Mount], path: &Path) -> bool {
    mounts.iter().any(|mount| mount.destination == path)
}

fn mount(destination: impl Into<PathBuf>, kind: &str, source: impl Into<PathBuf>, options: &str) -> Mount {
    let options = options.split(',').map(String::from).collect();
    Mount { destination: destination.into(), r#type: kind.into(), source: source.into(), options, ..Mount::default() }
}

fn kernel(privileged: bool) -> Vec<Mount> {
    let (inert, access) = ("nosuid,noexec,nodev", if privileged { "rw" } else { "ro" });
    vec![
        mount("/proc", "proc", "proc", inert),
        mount("/dev", "tmpfs", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
        mount("/dev/pts", "devpts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
        mount("/dev/mqueue", "mqueue", "mqueue", inert),
        mount("/sys", "sysfs", "sysfs", &format!("{inert},{access}")),
        mount("/sys/fs/cgroup", "cgroup", "cgroup", &format!("{inert},relatime,{access}")),
    ]
}

fn shared(inputs: &Inputs<'_>, read_only: bool) -> [Mount; 3] {
    let (files, options) = (inputs.pod_files, if read_only { "rbind,rprivate,ro" } else { "rbind,rprivate,rw" });
    let memory = if pod_files::has_node_ipc(inputs.sandbox) { Path::new("/dev/shm") } else { &files.shared_memory };
    [
        mount("/etc/hostname", "bind", &files.host_name, options),
        mount("/etc/resolv.conf", "bind", &files.resolver, options),
        mount("/dev/shm", "bind", memory, "rbind,rprivate,rw,nosuid,nodev,noexec"),
    ]
}

fn volume(asked: &api::Mount) -> Result<Mount> {
    let path = Path::new(&asked.host_path);
    // A `hostPath` of no type is made on demand.
    if if_present(fs::metadata(path)).during("find", path)?.is_none() {
        fs::create_dir_all(path).during("create", path)?;
    }
    let source = fs::canonicalize(path).during("find", path)?;
    let propagation = match asked.propagation() {
        MountPropagation::PropagationPrivate => "rprivate",
        MountPropagation::PropagationHostToContainer => {
            require_peers(&source, &["shared:", "master:"]).and(Ok("rslave"))?
        }
        MountPropagation::PropagationBidirectional => require_peers(&source, &["shared:"]).and(Ok("rshared"))?,
    };
    let access = match (asked.readonly, asked.recursive_read_only) {
        (false, _) => "rw",
        (true, false) => "ro",
        (true, true) => "ro,rro",
    };
    Ok(Mount {
        uid_mappings: id_mappings(&asked.uid_mappings),
        gid_mappings: id_mappings(&asked.gid_mappings),
        ..mount(clean_absolute(&asked.container_path), "bind", source, &format!("rbind,{propagation},{access}"))
    })
}

/// Without one of these tags on the source's mount, the container would start and nothing would propagate.
fn require_peers(source: &Path, tags: &[&str]) -> Result<()> {
    let id = statx(CWD, source, AtFlags::empty(), StatxFlags::MNT_ID).during("find the mount of", source)?.stx_mnt_id;
    let (table, start) = (Path::new("/proc/self/mountinfo"), format!("{id} "));
    let table = fs::read(table).during("read", table)?;
    let table = String::from_utf8_lossy(&table);
    let row = table.lines().find(|row| row.starts_with(&start)).unwrap_or_default();
    let mut fields = row.split(' ').skip(6).take_while(|field| *field != "-");
    match fields.any(|field| tags.iter().any(|tag| field.starts_with(tag))) {
        true => Ok(()),
        false => {
            Err(FileError::Invalid(format!("mounts cannot propagate: {} is not on a shared mount", source.display())))
        }
    }
}

/// An image's volume is writable under a read-only root. An empty one is a directory of the node's, since a nested
/// runtime cannot stack its overlays on ours. One with content is mounted onto itself, which saves the copy.
fn image_volume(inputs: &Inputs<'_>, directory: &Path, path: PathBuf) -> Result<Option<Mount>> {
    let (mut owner, mut mode) = (inputs.sandbox.root_ids().unwrap_or_default(), 0o755);
    if let Some(found) = rootfs::find(inputs.rootfs, &path)? {
        let inside = descriptor_path(&found);
        let metadata = fs::metadata(&inside).during("read the image's", &path)?;
        if !metadata.is_dir() {
            return Ok(None);
        }
        if fs::read_dir(&inside).during("read the image's", &path)?.next().is_some() {
            let source = fs::read_link(&inside).during("read the image's", &path)?;
            return Ok(Some(mount(path, "bind", source, "bind,rprivate,rw")));
        }
        (owner, mode) = ((metadata.uid(), metadata.gid()), metadata.mode());
    }
    fs::create_dir_all(directory)
        .and_then(|()| chown(directory, Some(owner.0), Some(owner.1)))
        .and_then(|()| fs::set_permissions(directory, Permissions::from_mode(mode)))
        .during("create", directory)?;
    Ok(Some(mount(path, "bind", directory, "rbind,rprivate,rw")))
}
