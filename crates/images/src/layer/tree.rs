//! Writes a layer's entries into its directory, and nowhere else.
//!
//! The kernel is never allowed to follow a link. Each directory is opened beneath the root by a path that has none,
//! and each entry is made by its last name in such a directory. A link on the way to an entry is resolved here, as the
//! container would see it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use ferrolet_storage::{descriptor_path, remove_tree};
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat, Timespec},
    io::Errno,
};

use super::{
    attributes::{Attributes, is_whiteout, kind_of, make_opaque, set_time},
    lower::covered,
    tar::{Entry, Kind, Reader},
};
use crate::Usage;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";
/// The kernel's own limit on the links in one path.
const MAX_LINKS: usize = 40;
const BLOCK: u64 = 4096;
const PLAIN_DIR: Mode = Mode::from_raw_mode(0o755);

/// A layer that is being unpacked.
pub(crate) struct Tree {
    root: OwnedFd,
    location: PathBuf,
    /// The last entry's directory, and how the archive spelled it. Most entries share it with the one before.
    recent: Option<(PathBuf, Arc<Dir>)>,
    unfinished: BTreeMap<PathBuf, Unfinished>,
    whiteouts: Vec<PathBuf>,
    pub usage: Usage,
    /// The extended attributes that were left out.
    pub skipped: BTreeSet<OsString>,
}

struct Dir {
    fd: OwnedFd,
    /// From the root, without links.
    path: PathBuf,
}

/// What a directory still needs when its last entry has been made.
enum Unfinished {
    /// Its time, which each new entry moves.
    Time(Timespec),
    /// The archive has not listed it, so it keeps the attributes that it has in the lower layers.
    Inheritance,
}

impl Tree {
    pub(super) fn open(location: &Path) -> io::Result<Self> {
        let root = fs::open(location, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self {
            root,
            location: location.into(),
            recent: None,
            unfinished: BTreeMap::new(),
            whiteouts: Vec::new(),
            usage: Usage::default(),
            skipped: BTreeSet::new(),
        })
    }

    pub(super) fn add(&mut self, entry: &Entry, content: &mut Reader<'_>) -> io::Result<()> {
        // The root's attributes are those of a container's own layer.
        let Some((parent, name)) = split(&entry.path) else { return Ok(()) };
        let dir = self.parent(parent)?;
        if name == OPAQUE_WHITEOUT {
            return Ok(make_opaque(dir.fd.as_fd(), ".".as_ref())?);
        }
        if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT) {
            return self.white_out(&dir, OsStr::from_bytes(hidden));
        }
        let (fd, mode) = (dir.fd.as_fd(), Mode::from_raw_mode(entry.attributes.mode & 0o777));
        match &entry.kind {
            Kind::Directory => {
                self.make_dir(&dir, name)?;
                self.unfinished.insert(dir.path.join(name), Unfinished::Time(entry.attributes.modified));
            }
            Kind::File { size, sparse } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(self.create(&dir, name, &|| fs::openat(fd, name, flags, mode))?);
                match sparse {
                    Some(sparse) => sparse.write(content, &mut file)?,
                    None => content.copy_to(&mut file)?,
                }
                self.count(*size);
            }
            Kind::Symlink(target) => {
                self.create(&dir, name, &|| fs::symlinkat(target, fd, name))?;
                self.count(0);
            }
            Kind::Special { kind: FileType::CharacterDevice, major: 0, minor: 0 } => return self.white_out(&dir, name),
            Kind::Special { kind, major, minor } => {
                self.create(&dir, name, &|| fs::mknodat(fd, name, *kind, mode, fs::makedev(*major, *minor)))?;
                self.count(0);
            }
            Kind::HardLink(target) => self.link(&dir, name, target)?,
        }
        Ok(entry.attributes.apply(fd, name, &mut self.skipped)?)
    }

    /// Does what depends on the layers below, of which the topmost comes first.
    pub fn finish(&mut self, lower: &[PathBuf]) -> io::Result<()> {
        // In a directory that no lower layer has, overlayfs would list a whiteout as a file that cannot be opened.
        for path in &self.whiteouts {
            if let Some((dir, name, stat)) = self.look_up(path)?
                && is_whiteout(&stat)
                && covered(&self.location, lower, path)?.is_none()
            {
                fs::unlinkat(&dir.fd, name, AtFlags::empty())?;
            }
        }
        for (path, unfinished) in &self.unfinished {
            let found = self.look_up(path)?.filter(|(.., stat)| kind_of(stat) == FileType::Directory);
            let Some((dir, name, _)) = found else { continue };
            match unfinished {
                Unfinished::Time(time) => set_time(dir.fd.as_fd(), name, *time)?,
                Unfinished::Inheritance => {
                    if let Some((original, FileType::Directory)) = covered(&self.location, lower, path)? {
                        Attributes::of(&original)?.apply(dir.fd.as_fd(), name, &mut self.skipped)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn count(&mut self, size: u64) {
        self.usage.bytes += size.next_multiple_of(BLOCK);
        self.usage.inodes += 1;
    }

    /// Makes an entry, in place of any that the archive had under that name.
    fn create<T>(&mut self, dir: &Dir, name: &OsStr, make: &dyn Fn() -> Result<T, Errno>) -> io::Result<T> {
        match make() {
            Err(Errno::EXIST) => self.remove(dir, name).and_then(|()| Ok(make()?)),
            outcome => Ok(outcome?),
        }
    }

    fn remove(&mut self, dir: &Dir, name: &OsStr) -> io::Result<()> {
        self.recent = None;
        Ok(remove_tree(&descriptor_path(&dir.fd).join(name))?)
    }

    /// Leaves a directory as it is. In place of anything else, which hid the lower layers, it makes one that does too.
    fn make_dir(&mut self, dir: &Dir, name: &OsStr) -> io::Result<()> {
        match fs::mkdirat(&dir.fd, name, PLAIN_DIR) {
            Err(Errno::EXIST) if kind_of(&stat(dir, name)?) == FileType::Directory => return Ok(()),
            Err(Errno::EXIST) => {
                self.remove(dir, name)?;
                fs::mkdirat(&dir.fd, name, PLAIN_DIR)?;
                make_opaque(dir.fd.as_fd(), name)?;
            }
            outcome => outcome?,
        }
        self.count(BLOCK);
        Ok(())
    }

    /// A whiteout hides only what lower layers have, wherever it comes in the archive.
    fn white_out(&mut self, dir: &Dir, name: &OsStr) -> io::Result<()> {
        if matches!(name.as_bytes(), b"" | b"." | b"..") {
            return Err(io::Error::other("the whiteout names no file"));
        }
        let path = dir.path.join(name);
        match fs::mknodat(&dir.fd, name, FileType::CharacterDevice, Mode::empty(), 0) {
            Ok(()) => self.whiteouts.push(path),
            Err(Errno::EXIST) if kind_of(&stat(dir, name)?) == FileType::Directory => {
                make_opaque(dir.fd.as_fd(), name)?;
                if let Some(Unfinished::Inheritance) = self.unfinished.get(&path) {
                    self.unfinished.remove(&path);
                }
            }
            Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn link(&mut self, dir: &Dir, name: &OsStr, target: &Path) -> io::Result<()> {
        let missing = || io::Error::other(format!("it is a hard link to {target:?}, which this layer does not have"));
        let (parent, original) = split(target).ok_or_else(missing)?;
        let from = self.resolve(parent, false).map_err(|_| missing())?;
        if !stat(&from, original).is_ok_and(|stat| !is_whiteout(&stat)) {
            return Err(missing());
        }
        // GNU tar writes a file that it is given twice as a link to itself.
        if (&from.path, original) == (&dir.path, name) {
            return Ok(());
        }
        self.create(dir, name, &|| fs::linkat(&from.fd, original, &dir.fd, name, AtFlags::empty()))
    }

    fn parent(&mut self, spelling: &Path) -> io::Result<Arc<Dir>> {
        if let Some((_, dir)) = self.recent.as_ref().filter(|(recent, _)| recent.as_os_str() == spelling.as_os_str()) {
            return Ok(dir.clone());
        }
        let dir = Arc::new(self.resolve(spelling, true)?);
        self.recent = Some((spelling.into(), dir.clone()));
        Ok(dir)
    }

    /// Opens a directory by a path that may have links, and with `create` makes what is missing of it.
    fn resolve(&mut self, spelling: &Path, create: bool) -> io::Result<Dir> {
        match self.open_dir(spelling) {
            Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR) => {}
            outcome => return Ok(outcome?),
        }
        let mut ahead: Vec<OsString> = spelling.iter().rev().map(Into::into).collect();
        let (mut path, mut links) = (PathBuf::new(), 0);
        while let Some(name) = ahead.pop() {
            match name.as_bytes() {
                b"/" => path.clear(),
                b"." => {}
                b".." => drop(path.pop()),
                _ => {
                    let dir = self.open_dir(&path)?;
                    match stat(&dir, &name) {
                        Ok(stat) if kind_of(&stat) == FileType::Symlink => {
                            links += 1;
                            if links > MAX_LINKS {
                                return Err(Errno::LOOP.into());
                            }
                            let target = fs::readlinkat(&dir.fd, &name, Vec::new())?;
                            ahead.extend(Path::new(OsStr::from_bytes(target.as_bytes())).iter().rev().map(Into::into));
                            continue;
                        }
                        Ok(stat) if create && is_whiteout(&stat) => {
                            self.make_dir(&dir, &name)?;
                            self.unfinished.remove(&path.join(&name));
                        }
                        Err(Errno::NOENT) if create => {
                            self.make_dir(&dir, &name)?;
                            self.unfinished.insert(path.join(&name), Unfinished::Inheritance);
                        }
                        found => drop(found?),
                    }
                    path.push(name);
                }
            }
        }
        Ok(self.open_dir(&path)?)
    }

    fn open_dir(&self, path: &Path) -> Result<Dir, Errno> {
        let (flags, resolve) = (OFlags::PATH | OFlags::DIRECTORY, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        let fd = fs::openat2(&self.root, Path::new(".").join(path), flags | OFlags::CLOEXEC, Mode::empty(), resolve)?;
        Ok(Dir { fd, path: path.into() })
    }

    /// What is at a path now, unless a later entry has replaced the way to it.
    fn look_up<'a>(&self, path: &'a Path) -> io::Result<Option<(Dir, &'a OsStr, Stat)>> {
        let Some((parent, name)) = split(path) else { return Ok(None) };
        match self.open_dir(parent).and_then(|dir| stat(&dir, name).map(|stat| (dir, name, stat))) {
            Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR) => Ok(None),
            found => Ok(Some(found?)),
        }
    }
}

fn split(path: &Path) -> Option<(&Path, &OsStr)> {
    path.parent().zip(path.file_name())
}

fn stat(dir: &Dir, name: &OsStr) -> Result<Stat, Errno> {
    fs::statat(&dir.fd, name, AtFlags::SYMLINK_NOFOLLOW)
}
