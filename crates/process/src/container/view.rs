//! The files that a container sees: the host's, read-only, with some paths hidden and volumes laid over them.
//!
//! The host's tree is never changed. Where an entry must be added to or taken from a host directory, the directory is
//! *shadowed*: covered with a tmpfs into which each of its entries is bound. A shadow keeps the entries that the
//! directory had at that moment, so a hidden file stays hidden when the host replaces it.

use std::{
    ffi::OsStr,
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::{Component, Path, PathBuf},
};

use ferrolet_storage::{During, descriptor_path, if_present, pin_without_links};
use ferrolet_supervisor::sys;
use rustix::{
    fs::{self as at, Access, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags},
    io::Errno,
    mount::{
        self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
        OpenTreeFlags, UnmountFlags,
    },
    process,
};
use serde::{Deserialize, Serialize};

use super::doing;

/// Changes to the host's tree, in the order in which they are made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct View(pub(crate) Vec<Layer>);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Layer {
    /// A directory looks empty, and anything else is not there.
    Hide(PathBuf),
    /// A path of the host is shown as it is on the host.
    Share(PathBuf),
    /// The same, read-only.
    Show(PathBuf),
    /// Something that belongs to the pod, in which mount points may be made.
    Bind(Bind),
    /// `/proc`, `/dev/pts`, `/dev/shm` and the links in `/dev`.
    Kernel,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Bind {
    /// No element of it is a link.
    pub(crate) source: PathBuf,
    pub(crate) target: PathBuf,
    pub(crate) read_only: bool,
}

impl Layer {
    /// Where it applies.
    pub(crate) fn target(&self) -> &Path {
        match self {
            Self::Hide(path) | Self::Share(path) | Self::Show(path) | Self::Bind(Bind { target: path, .. }) => path,
            Self::Kernel => Path::new("/proc"),
        }
    }

    /// Takes hold of what it shows, while that can still be reached.
    fn source(&self) -> io::Result<Option<OwnedFd>> {
        let (path, read_only) = match self {
            Self::Hide(_) | Self::Kernel => return Ok(None),
            Self::Share(path) => (path, false),
            Self::Show(path) => (path, true),
            Self::Bind(bind) => (&bind.source, bind.read_only),
        };
        let tree = copy_of(&pin_without_links(path)?).during("mount", path)?;
        if read_only {
            sys::make_read_only(tree.as_fd()).during("protect", path)?;
        }
        Ok(Some(tree))
    }
}

impl View {
    /// Makes this the root of the calling process, which must be alone in new mount and PID namespaces.
    pub(super) fn enter(&self, working_dir: &Path, as_other_user: bool) -> io::Result<()> {
        doing(
            "make mounts private",
            mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC),
        )?;
        let sources = self.0.iter().map(Layer::source).collect::<io::Result<Vec<_>>>()?;
        let mut builder = Builder { as_other_user, own_roots: Vec::new(), covers: Vec::new() };
        doing("make a new root", builder.new_root())?;
        for (layer, source) in self.0.iter().zip(sources) {
            match (layer, source) {
                (Layer::Hide(path), _) => builder.hide(path).during("hide", path)?,
                (_, Some(source)) => builder.bind(layer, &source).during("mount at", layer.target())?,
                (_, None) => doing("mount /proc and /dev", builder.kernel())?,
            }
        }
        builder.reach(working_dir, FileType::Directory).during("create", working_dir)?;
        // A cover may have been copied into a later shadow, and this reaches the copies too.
        for cover in builder.covers {
            mount::fsconfig_set_flag(&cover, "ro")?;
            mount::fsconfig_reconfigure(&cover)?;
        }
        Ok(())
    }
}

struct Builder {
    as_other_user: bool,
    /// The device and inode of each mount in which entries may be made.
    own_roots: Vec<(u64, u64)>,
    /// The file system contexts of the tmpfs covers.
    covers: Vec<OwnedFd>,
}

impl Builder {
    fn new_root(&mut self) -> io::Result<()> {
        let old = pin(CWD, "/".as_ref())?;
        sys::make_read_only(old.as_fd())?;
        process::fchdir(self.shadow(&old)?)?;
        process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(process::chdir("/")?)
    }

    fn kernel(&mut self) -> io::Result<()> {
        let plain = MountFlags::NOSUID | MountFlags::NODEV;
        mount::mount("proc", "/proc", "proc", plain | MountFlags::NOEXEC, None)?;
        let file_systems =
            [("/dev/pts", "devpts", MountFlags::NOSUID, c"ptmxmode=666"), ("/dev/shm", "tmpfs", plain, c"")];
        for (path, kind, flags, options) in file_systems {
            self.reach(path.as_ref(), FileType::Directory)?;
            mount::mount(kind, path, kind, flags, options)?;
        }
        let dev = self.own(pin(CWD, "/dev".as_ref())?)?;
        let links = [
            ("ptmx", "pts/ptmx"),
            ("fd", "/proc/self/fd"),
            ("stdin", "/proc/self/fd/0"),
            ("stdout", "/proc/self/fd/1"),
            ("stderr", "/proc/self/fd/2"),
        ];
        links.into_iter().try_for_each(|(name, target)| match at::symlinkat(target, &dev, name) {
            // All of the host's `/dev` is shared.
            Err(Errno::EXIST) => Ok(()),
            outcome => Ok(outcome?),
        })
    }

    fn hide(&mut self, path: &Path) -> io::Result<()> {
        if fs::symlink_metadata(path).is_ok_and(|found| found.is_dir()) {
            return self.cover(&pin(CWD, path.as_ref())?, 0o755).map(drop);
        }
        // What does not exist yet must not appear later.
        let Some(above) = path.ancestors().skip(1).find(|above| above.is_dir()) else { return Ok(()) };
        self.own(pin(CWD, above.as_ref())?)?;
        if fs::symlink_metadata(path).is_ok() {
            match mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
                Ok(()) | Err(Errno::INVAL) => fs::remove_file(path)?,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn bind(&mut self, layer: &Layer, source: &OwnedFd) -> io::Result<()> {
        if layer.target().components().all(|part| !matches!(part, Component::Normal(_))) {
            return Err(io::Error::other("the root cannot be replaced"));
        }
        let stat = at::fstat(source)?;
        attach(source, &self.reach(layer.target(), FileType::from_raw_mode(stat.st_mode))?)?;
        if matches!(layer, Layer::Bind(_)) {
            self.own_roots.push((stat.st_dev, stat.st_ino));
        }
        Ok(())
    }

    /// Opens `path`, making what is missing of it. Links resolve within the view, and each step works on a descriptor,
    /// so a pod that rearranges its volume meanwhile cannot have anything made on the host.
    fn reach(&mut self, path: &Path, kind: FileType) -> io::Result<OwnedFd> {
        let mut place = pin(CWD, "/".as_ref())?;
        let mut names =
            path.components().filter(|part| *part != Component::RootDir).map(Component::as_os_str).peekable();
        while let Some(name) = names.next() {
            let found = if self.is_open_to_pod(&place)? { if_present(pin(&place, name))? } else { None };
            place = match found {
                Some(found) => found,
                None => make_entry(&self.own(place)?, name, names.peek().map_or(kind, |_| FileType::Directory))?,
            };
        }
        Ok(place)
    }

    fn is_open_to_pod(&self, dir: &OwnedFd) -> io::Result<bool> {
        let stat = at::fstat(dir)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::Directory {
            return Err(Errno::NOTDIR.into());
        }
        if self.as_other_user {
            return Ok(stat.st_mode & 0o001 != 0 || self.is_own(dir)?);
        }
        Ok(at::accessat(dir, ".", Access::EXEC_OK, AtFlags::empty()).is_ok())
    }

    fn is_own(&self, dir: &OwnedFd) -> io::Result<bool> {
        let mut above = dir.try_clone()?;
        let flags = AtFlags::EMPTY_PATH;
        while !at::statx(&above, "", flags, StatxFlags::empty())?.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            above = match pin(&above, "..".as_ref()) {
                Err(Errno::ACCESS) => return Ok(false),
                parent => parent?,
            };
        }
        let root = at::fstat(above)?;
        Ok(self.own_roots.contains(&(root.st_dev, root.st_ino)))
    }

    /// Gives `dir` in a form in which entries can be made without touching the host.
    fn own(&mut self, dir: OwnedFd) -> io::Result<OwnedFd> {
        if self.is_own(&dir)? { Ok(dir) } else { self.shadow(&dir) }
    }

    fn shadow(&mut self, dir: &OwnedFd) -> io::Result<OwnedFd> {
        // A shadow shows no more than its directory would have.
        let names = match self.is_open_to_pod(dir)?.then(|| fs::read_dir(descriptor_path(dir))) {
            Some(Ok(entries)) => entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?,
            Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
            _ => Vec::new(),
        };
        let is_unlisted = self.as_other_user && !names.is_empty() && at::fstat(dir)?.st_mode & 0o004 == 0;
        let cover = self.cover(dir, if is_unlisted { 0o711 } else { 0o755 })?;
        for name in names {
            match carry_over(dir, &name, &cover) {
                // It has gone meanwhile, or is a mount that the pod could not use anyway.
                Ok(()) | Err(Errno::NOENT | Errno::ACCESS | Errno::STALE | Errno::NOTCONN) => {}
                Err(error) => return Err(error).during("carry over", name.as_ref())?,
            }
        }
        Ok(cover)
    }

    fn cover(&mut self, dir: &OwnedFd, mode: u32) -> io::Result<OwnedFd> {
        let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "mode", format!("{mode:o}"))?;
        mount::fsconfig_create(&context)?;
        let cover = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NOSUID)?;
        attach(&cover, dir)?;
        self.own_roots.push(at::fstat(&cover).map(|root| (root.st_dev, root.st_ino))?);
        self.covers.push(context);
        Ok(cover)
    }
}

fn carry_over(dir: &OwnedFd, name: &OsStr, cover: &OwnedFd) -> Result<(), Errno> {
    let entry = at::openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    // A dead file server must not be asked.
    let stat = at::statx(&entry, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)?;
    match FileType::from_raw_mode(stat.stx_mode.into()) {
        FileType::Symlink => at::symlinkat(at::readlinkat(&entry, "", Vec::new())?, cover, name),
        kind => attach(&copy_of(&entry)?, &make_entry(cover, name, kind)?),
    }
}

fn pin(dir: impl AsFd, path: &OsStr) -> Result<OwnedFd, Errno> {
    at::openat2(dir, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
}

/// Makes a mount point for something of this kind. Another container of the pod may be making the same one.
fn make_entry(dir: &OwnedFd, name: &OsStr, kind: FileType) -> Result<OwnedFd, Errno> {
    let made = match kind {
        FileType::Directory => at::mkdirat(dir, name, Mode::from_raw_mode(0o755)),
        _ => at::mknodat(dir, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
    };
    match made {
        Ok(()) | Err(Errno::EXIST) => pin(dir, name),
        Err(error) => Err(error),
    }
}

fn copy_of(tree: &OwnedFd) -> Result<OwnedFd, Errno> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    mount::open_tree(tree, "", flags | OpenTreeFlags::AT_EMPTY_PATH)
}

fn attach(tree: &OwnedFd, target: &OwnedFd) -> Result<(), Errno> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    mount::move_mount(tree, "", target, "", flags)
}
