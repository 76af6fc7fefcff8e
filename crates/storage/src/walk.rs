//! A walk over a tree that a pod controls. It holds two descriptors and no stack frames, whatever the depth.

use std::{
    ffi::{CStr, CString},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    fs::{self, FileType, Mode, OFlags},
    io::Errno,
};

use crate::{
    fd::{each_entry, open_below},
    if_present,
};

/// What a walk does. An entry that vanishes meanwhile (`ENOENT`) is passed over.
pub trait Visitor {
    /// Opens a directory to walk it, or passes it over: by default a mount point, or what a pod has put in its place.
    fn enter(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<Option<OwnedFd>, Errno> {
        match open_below(parent, name, OFlags::DIRECTORY) {
            Err(Errno::XDEV | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// Visits anything but a directory.
    fn leaf(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno>;

    /// Visits a directory after all that it holds, by default as a leaf.
    fn leave(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
        self.leaf(parent, name)
    }
}

/// A directory above the current one.
struct Ancestor {
    identity: (u64, u64),
    /// The entry through which the walk went down.
    entered: CString,
    waiting: Vec<CString>,
}

/// Visits everything below `root`, which must be freshly opened.
pub fn walk(root: OwnedFd, visitor: &mut dyn Visitor) -> io::Result<()> {
    let mut ancestors = Vec::<Ancestor>::new();
    let mut current = root;
    let mut waiting = visit_leaves(current.as_fd(), visitor)?;
    loop {
        if let Some(name) = waiting.pop() {
            let Some(child) = named(&name, visitor.enter(current.as_fd(), &name))? else { continue };
            ancestors.push(Ancestor { identity: identity(&current)?, entered: name, waiting });
            current = child;
            waiting = visit_leaves(current.as_fd(), visitor)?;
        } else if let Some(parent) = ancestors.pop() {
            current = fs::openat(&current, c"..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            if identity(&current)? != parent.identity {
                return Err(io::Error::other(format!("{:?} was moved meanwhile", parent.entered)));
            }
            named(&parent.entered, visitor.leave(current.as_fd(), &parent.entered))?;
            waiting = parent.waiting;
        } else {
            return Ok(());
        }
    }
}

/// Gives the names of the directories that are left to visit.
fn visit_leaves(dir: BorrowedFd<'_>, visitor: &mut dyn Visitor) -> io::Result<Vec<CString>> {
    let (mut directories, mut outcome) = (Vec::new(), Ok(()));
    let listed = each_entry(dir, &mut |name, kind| {
        if kind == FileType::Directory {
            directories.push(name.into());
            return Ok(());
        }
        outcome = named(name, visitor.leaf(dir, name));
        if outcome.is_ok() { Ok(()) } else { Err(Errno::CANCELED) }
    });
    outcome?;
    // A directory that has been removed since it was opened holds nothing.
    if_present(listed)?;
    Ok(directories)
}

fn identity(dir: &OwnedFd) -> io::Result<(u64, u64)> {
    Ok(fs::fstat(dir).map(|stat| (stat.st_dev, stat.st_ino))?)
}

/// Puts the entry's name in a visitor's error.
pub(crate) fn named<T: Default>(name: &CStr, result: Result<T, Errno>) -> io::Result<T> {
    match result {
        Ok(value) => Ok(value),
        Err(Errno::NOENT) => Ok(T::default()),
        Err(Errno::XDEV | Errno::BUSY) => {
            Err(io::Error::new(io::ErrorKind::ResourceBusy, format!("{name:?} is a mount point")))
        }
        Err(errno) => Err(io::Error::new(errno.kind(), format!("{name:?}: {errno}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Removes each directory just as it enters it, as a pod might.
    struct Vanishing(usize);

    impl Visitor for Vanishing {
        fn enter(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<Option<OwnedFd>, Errno> {
            let opened = open_below(parent, name, OFlags::DIRECTORY)?;
            fs::unlinkat(parent, name, fs::AtFlags::REMOVEDIR).map(|()| Some(opened))
        }

        fn leaf(&mut self, _: BorrowedFd<'_>, _: &CStr) -> Result<(), Errno> {
            Ok(())
        }

        fn leave(&mut self, _: BorrowedFd<'_>, _: &CStr) -> Result<(), Errno> {
            self.0 += 1;
            Ok(())
        }
    }

    #[test]
    fn a_directory_that_vanishes_once_entered_does_not_end_the_walk() {
        let (root, mut visitor) = (tempfile::tempdir().unwrap(), Vanishing(0));
        for name in ["a", "b"] {
            std::fs::create_dir(root.path().join(name)).unwrap();
        }
        walk(crate::fd::open_dir(root.path()).unwrap(), &mut visitor).unwrap();
        assert_eq!(visitor.0, 2);
    }
}
