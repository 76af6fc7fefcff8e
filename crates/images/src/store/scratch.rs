//! Directories of work in progress. The kernel's lock on one says whether its owner is alive.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use ferrolet_storage::{During, Result, if_present, list_dir, remove_tree};

use super::{Disk, is_at, try_lock};

/// A directory that is this process's until the value is dropped, and garbage from then on.
pub(crate) struct Scratch {
    pub path: PathBuf,
    _lock: File,
}

impl Scratch {
    /// Takes a directory, unless it is gone or someone else has it.
    fn take(path: &Path) -> io::Result<Option<Self>> {
        let Some(lock) = if_present(File::open(path))? else { return Ok(None) };
        // Its last owner may have renamed or removed it since it was opened.
        let taken = try_lock(&lock)? && is_at(&lock, path)?;
        Ok(taken.then(|| Self { path: path.into(), _lock: lock }))
    }

    pub fn clear(&self) -> Result<()> {
        list_dir(&self.path)?.iter().try_for_each(|name| remove_tree(&self.path.join(name)))
    }
}

impl Disk {
    /// The empty directory of this name, unless another process works in it.
    pub fn claim(&self, name: &str) -> Result<Option<Scratch>> {
        let path = self.scratch().join(name);
        match fs::create_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            outcome => outcome.during("create", &path)?,
        }
        let scratch = Scratch::take(&path).during("lock", &path)?;
        scratch.iter().try_for_each(Scratch::clear)?;
        Ok(scratch)
    }

    pub fn new_scratch(&self) -> Result<Scratch> {
        loop {
            // A sweep can come between making a directory and locking it.
            if let Some(scratch) = self.claim(&unique_name())? {
                return Ok(scratch);
            }
        }
    }

    /// Removes the directories that have no owner.
    pub fn sweep(&self) -> Result<()> {
        for name in list_dir(&self.scratch())? {
            let path = self.scratch().join(name);
            if let Some(garbage) = Scratch::take(&path).during("lock", &path)? {
                remove_tree(&garbage.path)?;
            }
        }
        Ok(())
    }
}

pub(super) fn unique_name() -> String {
    format!("{:016x}", fastrand::u64(..))
}
