//! A container's root: its own writable layer over its image's. All of it blocks.

use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{MetadataExt, chown},
    },
    path::{Path, PathBuf},
};

use ferrolet_images::LowerDirs;
use ferrolet_storage::{During, FileError, descriptor_path};
use ferrolet_supervisor::sys;
use rustix::{
    fs::{CWD, Mode, OFlags},
    io::Errno,
    mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags},
};

use crate::layout::{Home, set_mode};

const ROOT: &str = "rootfs";
/// Where the image's layers show the ids of a user namespace while the overlay is made.
const MAPPED: &str = "layers";

pub fn writable_layer(home: &Home) -> PathBuf {
    home.state.join("upper")
}

/// Gives the mount point. `users` is the pod's user namespace, with the node's ids for its root.
pub fn mount(home: &Home, lower: &LowerDirs, users: Option<(&Path, (u32, u32))>) -> Result<PathBuf, FileError> {
    let (root, upper, work) = (home.run.join(ROOT), writable_layer(home), home.state.join("work"));
    [&root, &upper, &work].into_iter().try_for_each(|dir| fs::create_dir(dir).during("create", dir))?;
    let base = match users {
        Some((namespace, _)) => {
            let mapped = home.run.join(MAPPED);
            map_ids(&lower.base, namespace, &mapped).during("map the owners of", &lower.base).map(|()| mapped)?
        }
        None => lower.base.clone(),
    };

    // The overlay's root is the writable layer's, so that takes the owner of the image's.
    let top = lower.base.join(lower.dirs.first().map_or("", String::as_str));
    let (image, (user, group)) = (top.metadata().during("inspect", &top)?, users.map_or((0, 0), |(_, root)| root));
    let owner = [user.saturating_add(image.uid()), group.saturating_add(image.gid())];
    chown(&upper, Some(owner[0]), Some(owner[1])).during("set the owner of", &upper)?;
    set_mode(&upper, 0o755)?;

    // Named by descriptors, the most layers that an image has fit in the kernel's one page, and need no escaping.
    let layers = lower.dirs.iter().map(|dir| open(&base.join(dir))).collect::<Result<Vec<_>, _>>()?;
    let (upper, work, name) = (open(&upper)?, open(&work)?, |fd| descriptor_path(fd).display().to_string());
    let lower = layers.iter().map(name).collect::<Vec<_>>().join(":");
    // A container is never started again, so its layer need not survive a power cut. Without `volatile`, each unmount
    // would sync the node's whole file system.
    let options = format!("lowerdir={lower},upperdir={},workdir={},index=off,volatile", name(&upper), name(&work));
    let options = CString::new(options).during("mount", &root)?;
    mount::mount("overlay", &root, "overlay", MountFlags::empty(), &*options).during("mount an overlay on", &root)?;
    users.map_or(Ok(()), |_| detach(&base)).map(|()| root)
}

/// Whatever runs in it keeps it.
pub fn unmount(home: &Home) -> Result<(), FileError> {
    [ROOT, MAPPED].into_iter().try_for_each(|name| detach(&home.run.join(name)))
}

fn detach(point: &Path) -> Result<(), FileError> {
    match mount::unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Err(Errno::NOENT | Errno::INVAL) => Ok(()),
        outcome => outcome.during("unmount", point),
    }
}

fn map_ids(source: &Path, namespace: &Path, target: &Path) -> io::Result<()> {
    let tree = mount::open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    sys::map_ids(tree.as_fd(), File::open(namespace)?.as_fd())?;
    sys::make_read_only(tree.as_fd())?;
    fs::create_dir(target)?;
    Ok(mount::move_mount(&tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn open(dir: &Path) -> Result<OwnedFd, FileError> {
    rustix::fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).during("open", dir)
}
