//! Steps relative to an open directory. None follows a link or enters a mount, so a pod that rearranges its volume
//! meanwhile cannot lead them elsewhere.

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags},
    io::{Errno, Result},
    path::Arg,
};

/// A path by which calls that take no descriptor reach exactly the file that `fd` holds.
pub fn descriptor_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Opens a directory whose path no pod controls.
pub(crate) fn open_dir(path: &Path) -> Result<OwnedFd> {
    fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// Opens something below `dir`. A mount on the way is `EXDEV`.
pub(crate) fn open_below(dir: BorrowedFd<'_>, path: impl Arg, flags: OFlags) -> Result<OwnedFd> {
    let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    fs::openat2(dir, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode, resolve)
}

/// Opens a directory in `dir`, making it with exactly `mode` if it is missing.
pub(crate) fn ensure_dir(dir: BorrowedFd<'_>, name: &str, mode: u32) -> Result<OwnedFd> {
    let made = match fs::mkdirat(dir, name, Mode::from_raw_mode(mode)) {
        Err(Errno::EXIST) => false,
        other => other.map(|()| true)?,
    };
    let child = open_below(dir, name, OFlags::DIRECTORY)?;
    if made {
        fs::fchmod(&child, Mode::from_raw_mode(mode))?;
    }
    Ok(child)
}

/// Visits each entry of a directory that has not been read through this descriptor before.
pub(crate) fn each_entry(dir: BorrowedFd<'_>, visit: &mut dyn FnMut(&CStr, FileType) -> Result<()>) -> Result<()> {
    let mut buffer = [std::mem::MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name();
        let kind = match entry.file_type() {
            _ if name == c"." || name == c".." => continue,
            FileType::Unknown => match fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                stat => FileType::from_raw_mode(stat?.st_mode),
            },
            known => known,
        };
        visit(name, kind)?;
    }
    Ok(())
}
