//! The writer of ConfigMap, Secret, downward API and projected volumes (`volumeutil.AtomicWriter`).
//!
//! ```text
//! ..2027_01_04_12_00_00.1234/a   one whole version
//! ..data -> ..2027_01_04_12_00_00.1234
//! a -> ..data/a
//! ```
//!
//! A new version is published by one rename over `..data`. Nothing is synced: each write compares with what is on the
//! disk, so the first one after a crash repairs the volume.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{CStr, CString},
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use ferrolet_backend::{Timestamp, VolumeFile};
use rustix::{
    fs::{self, FileType, Mode, OFlags, Uid},
    io::Errno,
};

use crate::{
    During, FileError, FsGroup, Result,
    fd::{each_entry, ensure_dir, open_below, open_dir},
    ownership::system_id,
    remove::remove_entry,
    sub_path::elements,
    walk::{Visitor, walk},
};

const DATA: &CStr = c"..data";
const NEXT_DATA: &CStr = c"..data_tmp";

/// The files by the elements of their paths.
type Payload<'a> = BTreeMap<Vec<&'a str>, &'a VolumeFile>;

/// Makes the directory `volume` show exactly `files`, all at once, and says whether they changed. Of two files with
/// one path the later wins. `mount_points` are directories to keep for other volumes that are mounted inside this
/// read-only one.
pub fn write_files(
    volume: &Path,
    files: &[VolumeFile],
    group: Option<FsGroup>,
    mount_points: &[String],
) -> Result<bool> {
    let payload = payload(files)?;
    let root = open_dir(volume).during("open", volume)?;
    let writer = Writer { root: root.as_fd(), group: group.map(FsGroup::read_only) };
    writer.share(writer.root).during("apply fsGroup to", volume)?;
    for mount_point in mount_points {
        match writer.make_path(writer.root, &elements(mount_point)?) {
            // A file of the volume has that name, and the other volume will cover it.
            Ok(_) | Err(Errno::NOTDIR | Errno::LOOP) => {}
            Err(error) => return Err(error).during("create", &volume.join(mount_point)),
        }
    }
    writer.write(&payload).during("write the files of", volume)
}

fn payload(files: &[VolumeFile]) -> Result<Payload<'_>> {
    let mut payload = Payload::new();
    for file in files {
        let path = elements(&file.path)?;
        if path.first().is_none_or(|first| first.starts_with("..")) {
            return Err(FileError::Invalid(format!("path {:?} must not be empty or start with '..'", file.path)));
        }
        file.owner.map(system_id).transpose()?;
        payload.insert(path, file);
    }
    match payload.keys().zip(payload.keys().skip(1)).find(|(path, next)| next.starts_with(path)) {
        Some((path, _)) => Err(FileError::Invalid(format!("path {:?} is both a file and a directory", path.join("/")))),
        None => Ok(payload),
    }
}

struct Writer<'a> {
    root: BorrowedFd<'a>,
    group: Option<FsGroup>,
}

impl Writer<'_> {
    fn write(&self, payload: &Payload<'_>) -> io::Result<bool> {
        // A version that cannot be read is replaced like one that differs.
        let current = fs::readlinkat(self.root, DATA, Vec::new()).ok();
        let current = current.filter(|version| self.holds(version, payload).unwrap_or(false));
        let changed = current.is_none();
        let version = current.map_or_else(|| self.publish(payload), Ok)?;
        self.link_and_sweep(&version, payload)?;
        Ok(changed)
    }

    fn holds(&self, version: &CStr, payload: &Payload<'_>) -> io::Result<bool> {
        let version = open_below(self.root, version, OFlags::DIRECTORY)?;
        let mut found = Vec::new();
        for (path, wanted) in payload {
            let file = File::from(open_below(version.as_fd(), path.join("/"), OFlags::NONBLOCK)?);
            found.clear();
            found.reserve(wanted.data.len() + 1);
            file.take(wanted.data.len() as u64 + 1).read_to_end(&mut found)?;
            if found != wanted.data {
                return Ok(false);
            }
        }
        let mut count = FileCount(0);
        walk(version, &mut count)?;
        Ok(count.0 == payload.len())
    }

    fn publish(&self, payload: &Payload<'_>) -> io::Result<CString> {
        let name = format!("..{}.{}", Timestamp::now().strftime("%Y_%m_%d_%H_%M_%S"), fastrand::u32(..));
        let version = CString::new(name.as_str())?;
        let publish = || -> io::Result<()> {
            let dir = self.make_dir(self.root, &name)?;
            payload.iter().try_for_each(|(path, file)| self.make_file(dir.as_fd(), path, file))?;
            remove_entry(self.root, NEXT_DATA)?;
            fs::symlinkat(&version, self.root, NEXT_DATA)?;
            Ok(fs::renameat(self.root, NEXT_DATA, self.root, DATA)?)
        };
        // If the draft cannot be removed either, the next write that succeeds sweeps it.
        publish().inspect_err(|_| drop(remove_entry(self.root, &version)))?;
        Ok(version)
    }

    /// Gives each top-level name its link, and removes old links and versions. Anything else is a mount point.
    fn link_and_sweep(&self, version: &CStr, payload: &Payload<'_>) -> io::Result<()> {
        let mut missing: BTreeSet<&str> = payload.keys().filter_map(|path| path.first().copied()).collect();
        let mut stale = Vec::new();
        each_entry(self.root, &mut |name, kind| {
            let wanted = name == DATA || name == version || name.to_str().is_ok_and(|name| missing.remove(name));
            if !wanted && (kind == FileType::Symlink || name.to_bytes().starts_with(b"..")) {
                stale.push(name.to_owned());
            }
            Ok(())
        })?;
        for name in missing {
            fs::symlinkat(format!("..data/{name}"), self.root, name)?;
        }
        stale.iter().try_for_each(|name| remove_entry(self.root, name))
    }

    fn make_file(&self, version: BorrowedFd<'_>, path: &[&str], file: &VolumeFile) -> io::Result<()> {
        let Some((name, parents)) = path.split_last() else { return Ok(()) };
        let parent = self.make_path(version, parents)?;
        let parent = parent.as_ref().map_or(version, AsFd::as_fd);
        let mut created = File::from(open_below(parent, *name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
        created.write_all(&file.data)?;
        if let Some(owner) = file.owner {
            fs::fchown(&created, Some(Uid::from_raw(system_id(owner)?)), None)?;
        }
        fs::fchmod(&created, Mode::from_raw_mode(file.mode & 0o777))?;
        Ok(self.share(created.as_fd())?)
    }

    /// Opens the last directory of `path`, if it has any.
    fn make_path(&self, start: BorrowedFd<'_>, path: &[&str]) -> Result<Option<OwnedFd>, Errno> {
        path.iter().try_fold(None, |parent: Option<OwnedFd>, name| {
            self.make_dir(parent.as_ref().map_or(start, AsFd::as_fd), name).map(Some)
        })
    }

    fn make_dir(&self, parent: BorrowedFd<'_>, name: &str) -> Result<OwnedFd, Errno> {
        let dir = ensure_dir(parent, name, 0o755)?;
        self.share(dir.as_fd())?;
        Ok(dir)
    }

    fn share(&self, file: BorrowedFd<'_>) -> Result<(), Errno> {
        self.group.map_or(Ok(()), |group| group.take(file))
    }
}

struct FileCount(usize);

impl Visitor for FileCount {
    fn leaf(&mut self, _parent: BorrowedFd<'_>, _name: &CStr) -> Result<(), Errno> {
        self.0 += 1;
        Ok(())
    }

    fn leave(&mut self, _parent: BorrowedFd<'_>, _name: &CStr) -> Result<(), Errno> {
        Ok(())
    }
}
