//! Removal of a tree. `std::fs::remove_dir_all` would empty a volume that is still mounted in it.

use std::{
    ffi::{CStr, CString},
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, Mode, OFlags},
    io::Errno,
};

use crate::{
    During, FileError, Result, descriptor_path,
    fd::{open_below, open_dir},
    if_present,
    parallel::walk_in_parallel,
    walk::{Visitor, named, walk},
};

/// Removes a file, or a directory and all that it holds. Links are removed and never followed. A mount point, be it
/// `path` itself or a bind mount of the same file system, is an error, and nothing in it is touched. A path that does
/// not exist is success.
pub fn remove_tree(path: &Path) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name().and_then(|it| CString::new(it.as_bytes()).ok()))
    else {
        return Err(FileError::Invalid(format!("{path:?} does not name something to remove")));
    };
    match if_present(open_dir(&Path::new(".").join(parent))).during("remove", path)? {
        Some(parent) => remove_entry(parent.as_fd(), &name).during("remove", path),
        None => Ok(()),
    }
}

pub(crate) fn remove_entry(parent: BorrowedFd<'_>, name: &CStr) -> io::Result<()> {
    let (mut hasty, mut thorough) = (Remover { skips_full: true }, Remover { skips_full: false });
    match thorough.leaf(parent, name) {
        Err(Errno::ISDIR) => {}
        outcome => return named(name, outcome),
    }
    if let Some(dir) = named(name, hasty.enter(parent, name))? {
        walk_in_parallel(dir, hasty)?;
    }
    match thorough.leave(parent, name) {
        Err(Errno::NOTEMPTY | Errno::EXIST) => {}
        outcome => return named(name, outcome),
    }
    if let Some(dir) = named(name, thorough.enter(parent, name))? {
        walk(dir, &mut thorough)?;
    }
    named(name, thorough.leave(parent, name))
}

#[derive(Clone, Copy)]
struct Remover {
    /// Leaves a directory that another thread is still emptying to a second walk.
    skips_full: bool,
}

impl Visitor for Remover {
    fn enter(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<Option<OwnedFd>, Errno> {
        let pinned = open_below(parent, name, OFlags::PATH | OFlags::DIRECTORY)?;
        // Without root, a directory that its pod made read-only can be emptied only after this.
        if !Mode::from_raw_mode(fs::fstat(&pinned)?.st_mode).contains(Mode::RWXU) {
            fs::chmod(descriptor_path(&pinned), Mode::RWXU)?;
        }
        open_below(pinned.as_fd(), c".", OFlags::DIRECTORY).map(Some)
    }

    fn leaf(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
        fs::unlinkat(parent, name, AtFlags::empty())
    }

    fn leave(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
        match fs::unlinkat(parent, name, AtFlags::REMOVEDIR) {
            Err(Errno::NOTEMPTY | Errno::EXIST) if self.skips_full => Ok(()),
            outcome => outcome,
        }
    }
}
