//! A file's owner, mode, time and extended attributes, and the marks that overlayfs reads.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    os::{fd::BorrowedFd, unix::ffi::OsStrExt},
    path::Path,
};

use ferrolet_storage::descriptor_path;
use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags},
    io::{Errno, Result},
};

const OPAQUE: &str = "trusted.overlay.opaque";
/// The kernel's limit, for a value and for a list of names.
const MAX_XATTR: usize = 64 << 10;

#[derive(Debug, PartialEq)]
pub(crate) struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: Timespec,
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

impl Attributes {
    /// Those of a file in a finished layer, without the marks of overlayfs.
    pub fn of(path: &Path) -> Result<Self> {
        let stat = fs::lstat(path)?;
        let (mut names, mut value, mut xattrs) = (vec![0; MAX_XATTR], vec![0; MAX_XATTR], Vec::new());
        let length = fs::llistxattr(path, &mut names[..])?;
        for name in names[..length].split(|byte| *byte == 0).map(OsStr::from_bytes) {
            if !name.is_empty() && !is_trusted(name) {
                let length = fs::lgetxattr(path, name, &mut value[..])?;
                xattrs.push((name.into(), value[..length].into()));
            }
        }
        let modified = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec.try_into().unwrap_or(0) };
        Ok(Self { mode: stat.st_mode & 0o7777, uid: stat.st_uid, gid: stat.st_gid, modified, xattrs })
    }

    /// Gives them to `name` itself, even if that is a link. Extended attributes that are left out go into `skipped`.
    pub fn apply(&self, dir: BorrowedFd<'_>, name: &OsStr, skipped: &mut BTreeSet<OsString>) -> Result<()> {
        // Most files are right already, and looking costs less than a change, which is journalled.
        let stat = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let new_owner = (stat.st_uid, stat.st_gid) != (self.uid, self.gid);
        if new_owner {
            let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
            fs::chownat(dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        // These come second because a new owner clears the set-id bits and the capabilities.
        if kind_of(&stat) != FileType::Symlink && (new_owner || stat.st_mode & 0o7777 != self.mode) {
            fs::chmodat(dir, name, Mode::from_raw_mode(self.mode), AtFlags::empty())?;
        }
        for (key, value) in &self.xattrs {
            // With these an image could steer overlayfs.
            let outcome = match is_trusted(key) {
                true => Err(Errno::PERM),
                false => fs::lsetxattr(descriptor_path(dir).join(name), key, value, XattrFlags::empty()),
            };
            match outcome {
                Err(Errno::NOTSUP | Errno::PERM) => drop(skipped.insert(key.clone())),
                other => other?,
            }
        }
        set_time(dir, name, self.modified)
    }
}

fn is_trusted(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b"trusted.")
}

pub(super) fn set_time(dir: BorrowedFd<'_>, name: &OsStr, time: Timespec) -> Result<()> {
    fs::utimensat(dir, name, &Timestamps { last_access: time, last_modification: time }, AtFlags::SYMLINK_NOFOLLOW)
}

pub(super) fn kind_of(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Whether this hides the lower layers' file of the same name.
pub(super) fn is_whiteout(stat: &Stat) -> bool {
    kind_of(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}

/// Whether a directory hides what the lower layers have in it.
pub(crate) fn is_opaque(dir: &Path) -> bool {
    fs::lgetxattr(dir, OPAQUE, &mut [0; 1][..]).is_ok()
}

pub(super) fn make_opaque(parent: BorrowedFd<'_>, name: &OsStr) -> Result<()> {
    fs::lsetxattr(descriptor_path(parent).join(name), OPAQUE, b"y", XattrFlags::empty())
}
