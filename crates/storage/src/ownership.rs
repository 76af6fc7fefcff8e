//! `fsGroup`: giving a volume to a pod's group (`volume.VolumeOwnership`).

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use ferrolet_backend::{PodExt, api::Pod};
use parking_lot::Mutex;
use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat},
    io::Errno,
    path::DecInt,
};

use crate::{
    During, FileError, Result,
    fd::{open_below, open_dir},
    parallel::walk_in_parallel,
    walk::Visitor,
};

const SET_ID: u32 = 0o6000;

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
    pub fn apply(self, volume: &Path) -> Result<()> {
        let root = open_dir(volume).during("open", volume)?;
        let descriptors = Path::new("/proc/self/fd");
        let descriptors = open_dir(descriptors).during("open", descriptors)?;
        let giver =
            Giver { group: self, descriptors: descriptors.as_fd(), linked: &Mutex::new(()), last_was_owned: true };
        // The root comes last, so that `owns_root` is false after an interrupted walk.
        root.try_clone()
            .and_then(|root| walk_in_parallel(root, giver))
            .and_then(|()| Ok(self.take(root.as_fd())?))
            .during("apply fsGroup to", volume)
    }

    /// Gives one open file to the group.
    pub(crate) fn take(self, file: BorrowedFd<'_>) -> Result<(), Errno> {
        self.take_with(file, &fs::fstat(file)?, &|mode| fs::fchmod(file, mode)).map(drop)
    }

    /// Says whether the file was the group's already.
    fn take_with(
        self,
        file: BorrowedFd<'_>,
        stat: &Stat,
        set_mode: &dyn Fn(Mode) -> Result<(), Errno>,
    ) -> Result<bool, Errno> {
        if self.owns(stat) {
            return Ok(true);
        }
        if stat.st_gid != self.gid.as_raw() {
            fs::chownat(file, c"", None, Some(self.gid), AtFlags::EMPTY_PATH)?;
        }
        // A change of group clears a file's set-id bits, which the stock kubelet puts back.
        let mode = stat.st_mode | self.bits(stat);
        if mode != stat.st_mode || mode & SET_ID != 0 {
            set_mode(Mode::from_raw_mode(mode))?;
        }
        Ok(false)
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

#[derive(Clone)]
struct Giver<'a> {
    group: FsGroup,
    /// `/proc/self/fd`, the only way to set the mode of a file that is pinned and not opened.
    descriptors: BorrowedFd<'a>,
    /// Held while a file with several names is changed. A thread that met it by another name in the midst of that would
    /// find its set-id bits cleared, and keep them so.
    linked: &'a Mutex<()>,
    /// A volume tends to have its group throughout, from an earlier pod, or not at all.
    last_was_owned: bool,
}

impl Visitor for Giver<'_> {
    fn leaf(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        if self.last_was_owned && self.group.owns(&fs::statat(parent, name, flags)?) {
            return Ok(());
        }
        let file = match open_below(parent, name, OFlags::PATH) {
            Err(Errno::XDEV) => return Ok(()),
            file => file?,
        };
        let mut stat = fs::fstat(&file)?;
        let is_linked = stat.st_nlink > 1 && FileType::from_raw_mode(stat.st_mode) != FileType::Directory;
        let turn = is_linked.then(|| self.linked.lock());
        if turn.is_some() {
            stat = fs::fstat(&file)?;
        }
        let set_mode = |mode| fs::chmodat(self.descriptors, DecInt::from_fd(&file), mode, AtFlags::empty());
        self.last_was_owned = self.group.take_with(file.as_fd(), &stat, &set_mode)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, Permissions},
        os::unix::fs::{MetadataExt, PermissionsExt},
    };

    use super::*;

    #[test]
    fn a_file_that_threads_meet_by_several_names_keeps_its_set_id_bits() {
        // Only root can give a file to a group that is not its own.
        let gid = if rustix::process::geteuid().is_root() { Gid::from_raw(2000) } else { rustix::process::getegid() };
        let (root, mut files) = (tempfile::tempdir().unwrap(), Vec::new());
        for set in 0..40 {
            let dirs = ["a", "b", "c", "d"].map(|name| root.path().join(set.to_string()).join(name));
            dirs.iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
            for name in 0..50 {
                let [file, links @ ..] = dirs.each_ref().map(|dir| dir.join(name.to_string()));
                fs::write(&file, "").unwrap();
                fs::set_permissions(&file, Permissions::from_mode(0o6755)).unwrap();
                links.iter().for_each(|link| fs::hard_link(&file, link).unwrap());
                files.push(file);
            }
        }
        FsGroup { gid, access: 0o660 }.apply(root.path()).unwrap();
        for file in files {
            let found = fs::metadata(&file).unwrap();
            assert_eq!((found.gid(), found.mode() & 0o7777), (gid.as_raw(), 0o6775), "{file:?}");
        }
    }
}
