//! `fsGroup`: giving a volume to a pod's group (`volume.VolumeOwnership`).

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use ferrolet_backend::{PodExt, api::Pod};
use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat},
    io::Errno,
};

use crate::{
    During, FileError, Result, descriptor_path,
    fd::{open_below, open_dir},
    walk::{Visitor, walk},
};

/// A user or group id of the API as one of the system.
pub(crate) fn system_id(id: i64) -> Result<u32> {
    let valid = u32::try_from(id).ok().filter(|id| *id != u32::MAX);
    valid.ok_or_else(|| FileError::Invalid(format!("{id} is not a user or group id")))
}

/// The group that is to have access to a volume.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FsGroup {
    gid: Gid,
    access: u32,
}

impl FsGroup {
    /// The pod's `fsGroup`, with access to read and write.
    pub fn of(pod: &Pod) -> Result<Option<Self>> {
        let declared = pod.spec().security_context.as_ref().and_then(|context| context.fs_group);
        declared.map(|id| Ok(Self { gid: Gid::from_raw(system_id(id)?), access: 0o660 })).transpose()
    }

    /// The group's id.
    pub fn id(self) -> u32 {
        self.gid.as_raw()
    }

    pub(crate) fn read_only(self) -> Self {
        Self { access: 0o440, ..self }
    }

    /// Whether a volume's root shows that it has been given to the group, which is all that `OnRootMismatch` asks.
    pub fn owns_root(self, volume: &Path) -> Result<bool> {
        Ok(self.owns(&fs::stat(volume).during("inspect", volume)?))
    }

    /// Gives a volume and all in it to the group. Mounts within it are other volumes, and are left alone.
    pub fn apply(mut self, volume: &Path) -> Result<()> {
        let root = open_dir(volume).during("open", volume)?;
        // The root comes last, so that `owns_root` is false after an interrupted walk.
        root.try_clone()
            .and_then(|root| walk(root, &mut self))
            .and_then(|()| Ok(self.take(root.as_fd())?))
            .during("apply fsGroup to", volume)
    }

    /// Gives one open file to the group.
    pub(crate) fn take(self, file: BorrowedFd<'_>) -> Result<(), Errno> {
        let stat = fs::fstat(file)?;
        if self.owns(&stat) {
            return Ok(());
        }
        fs::chownat(file, c"", None, Some(self.gid), AtFlags::EMPTY_PATH)?;
        match self.bits(&stat) {
            0 => Ok(()),
            bits => fs::chmod(descriptor_path(file), Mode::from_raw_mode(stat.st_mode | bits)),
        }
    }

    fn owns(self, stat: &Stat) -> bool {
        stat.st_gid == self.gid.as_raw() && stat.st_mode & self.bits(stat) == self.bits(stat)
    }

    fn bits(self, stat: &Stat) -> u32 {
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => 0,
            FileType::Directory => self.access | 0o2110,
            _ => self.access,
        }
    }
}

fn unless_mounted(opened: Result<OwnedFd, Errno>) -> Result<Option<OwnedFd>, Errno> {
    match opened {
        Err(Errno::XDEV) => Ok(None),
        other => other.map(Some),
    }
}

impl Visitor for FsGroup {
    fn enter(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<Option<OwnedFd>, Errno> {
        unless_mounted(open_below(parent, name, OFlags::DIRECTORY))
    }

    fn leaf(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
        unless_mounted(open_below(parent, name, OFlags::PATH))?.map_or(Ok(()), |file| self.take(file.as_fd()))
    }

    fn leave(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
        self.leaf(parent, name)
    }
}
