//! A walk that shares a large tree's files among a few threads. The work on each is the kernel's, or a file server's.

use std::{
    ffi::{CStr, CString},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel},
    thread,
};

use parking_lot::Mutex;
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use crate::walk::{Visitor, named, walk};

/// A tree with no more files than this costs no thread.
const FILES_ALONE: usize = 500;
const BATCH_FILES: usize = 128;
const HELPERS: usize = 3;
/// Helpers yield to the rest of the agent and to the runtime.
const HELPER_NICENESS: i32 = 10;

/// Files of one directory.
struct Batch {
    dir: OwnedFd,
    names: Vec<CString>,
}

/// As [`walk`], but a directory may be left before its files have been visited.
pub(crate) fn walk_in_parallel(root: OwnedFd, visitor: impl Visitor + Clone + Send) -> io::Result<()> {
    let (queue, batches) = sync_channel(HELPERS);
    let (batches, failure) = (Mutex::new(batches), Mutex::new(None));
    let walked = thread::scope(|scope| {
        let mut hire = || {
            for _ in 0..HELPERS {
                let (mut visitor, batches, failure) = (visitor.clone(), &batches, &failure);
                let work = move || {
                    rustix::process::nice(HELPER_NICENESS).ok();
                    help(batches, &mut visitor, failure);
                };
                // Work that no helper takes is done by this thread.
                thread::Builder::new().name("walk".into()).spawn_scoped(scope, work).ok();
            }
        };
        let visitor = &mut visitor.clone();
        let mut dealer = Dealer { visitor, hire: &mut hire, files: 0, batch: None, queue, failure: &failure };
        let walked = walk(root, &mut dealer).and_then(|()| Ok(dealer.deal()?));
        drop(dealer);
        help(&batches, visitor, &failure);
        walked
    });
    failure.into_inner().map_or(walked, Err)
}

/// Returns once the queue is empty and closed.
fn help(batches: &Mutex<Receiver<Batch>>, visitor: &mut dyn Visitor, failure: &Mutex<Option<io::Error>>) {
    let next = || batches.lock().recv();
    while let Ok(batch) = next() {
        batch.visit(visitor, failure);
    }
}

impl Batch {
    fn visit(self, visitor: &mut dyn Visitor, failure: &Mutex<Option<io::Error>>) {
        if let Err(error) = self.names.iter().try_for_each(|name| named(name, visitor.leaf(self.dir.as_fd(), name))) {
            failure.lock().get_or_insert(error);
        }
    }
}

struct Dealer<'a> {
    visitor: &'a mut dyn Visitor,
    hire: &'a mut dyn FnMut(),
    files: usize,
    batch: Option<Batch>,
    queue: SyncSender<Batch>,
    failure: &'a Mutex<Option<io::Error>>,
}

impl Dealer<'_> {
    /// Passes the open batch on, and ends the walk if any batch has failed.
    fn deal(&mut self) -> Result<(), Errno> {
        if let Some(Err(TrySendError::Full(batch))) = self.batch.take().map(|batch| self.queue.try_send(batch)) {
            batch.visit(self.visitor, self.failure);
        }
        if self.failure.lock().is_some() { Err(Errno::CANCELED) } else { Ok(()) }
    }
}

impl Visitor for Dealer<'_> {
    fn enter(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<Option<OwnedFd>, Errno> {
        self.deal()?;
        self.visitor.enter(parent, name)
    }

    fn leaf(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
        self.files += 1;
        if self.files == FILES_ALONE {
            (self.hire)();
        }
        if self.files <= FILES_ALONE {
            return self.visitor.leaf(parent, name);
        }
        let batch = match &mut self.batch {
            Some(batch) => batch,
            None => self.batch.insert(Batch { dir: fcntl_dupfd_cloexec(parent, 0)?, names: Vec::new() }),
        };
        batch.names.push(name.into());
        if batch.names.len() < BATCH_FILES { Ok(()) } else { self.deal() }
    }

    fn leave(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
        self.deal()?;
        self.visitor.leave(parent, name)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::fd::open_dir;

    /// Notes the files that it finds where it is told that they are, and fails at one name.
    #[derive(Clone)]
    struct Noting<'a>(&'a Mutex<Vec<CString>>, &'a CStr);

    impl Visitor for Noting<'_> {
        fn leaf(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
            rustix::fs::statat(parent, name, rustix::fs::AtFlags::empty())?;
            self.0.lock().push(name.into());
            if name == self.1 { Err(Errno::PERM) } else { Ok(()) }
        }
    }

    #[test]
    fn each_file_is_visited_once_and_a_failure_names_its_file() {
        let (root, mut expected) = (tempfile::tempdir().unwrap(), Vec::new());
        for (dir, files) in [("", FILES_ALONE + 1), ("a", 3 * BATCH_FILES), ("a/b", 1), ("c", BATCH_FILES + 1)] {
            fs::create_dir_all(root.path().join(dir)).unwrap();
            for _ in 0..files {
                let name = expected.len().to_string();
                fs::write(root.path().join(dir).join(&name), "").unwrap();
                expected.push(CString::new(name).unwrap());
            }
        }
        let (seen, last) = (Mutex::default(), expected.last().unwrap().clone());
        let walk = |failing| walk_in_parallel(open_dir(root.path()).unwrap(), Noting(&seen, failing));
        walk(c"").unwrap();
        seen.lock().sort();
        expected.extend([c"a", c"b", c"c"].map(CString::from));
        expected.sort();
        assert!(*seen.lock() == expected);
        assert!(walk(&last).unwrap_err().to_string().starts_with(&format!("{last:?}: ")));
    }
}
