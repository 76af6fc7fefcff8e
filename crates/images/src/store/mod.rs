//! The store's directory. Everything here blocks, and is safe beside other processes that do the same.
//!
//! ```text
//! format           the version of this layout
//! boot             the boot in which the store was last opened
//! lock             held for the moment of a change
//! names            each tag and manifest digest, and the image that it stands for
//! images/ID        an image's record, which never changes
//! holds/HOLDER     a hard link to the record of the image that a container uses
//! layers/NAME/     `fs` is the tree, `usage` its size, and `synced` says that it has reached the disk
//! scratch/NAME/    work in progress while a process has it locked, and garbage otherwise
//! ```
//!
//! A layer is renamed into `layers` once it is whole and verified, but nobody waits for the disk: that follows, and
//! leaves `synced`. The first opening after a boot discards the layers without it. An image is present only while all
//! of its layers are.

mod catalogue;
mod layers;
mod scratch;

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use ferrolet_storage::{During, FileError, if_present, replace_file};

pub(crate) use self::{
    catalogue::{Record, full_name, name_by_digest},
    layers::TREE,
    scratch::Scratch,
};
use crate::{Error, Result};

const FORMAT: u32 = 1;
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const LOCK_POLL: Duration = Duration::from_millis(2);
/// A minute in all. A process that was suspended with the lock must not keep the agent's threads for ever.
const LOCK_TRIES: u32 = 30_000;

#[derive(Debug, Clone)]
pub(crate) struct Disk {
    pub dir: PathBuf,
}

/// The right to change names, records and the set of layers.
struct Lock {
    _file: File,
}

impl Disk {
    pub fn open(dir: &Path) -> Result<Self> {
        let disk = Self { dir: std::path::absolute(dir).during("find", dir)? };
        let format = disk.dir.join("format");
        let found = read(&format)?.and_then(|text| String::from_utf8_lossy(&text).trim().parse().ok());
        if let Some(found) = found.filter(|found| *found != FORMAT) {
            return Err(Error::Format { dir: disk.dir, found });
        }
        if let Some(parent) = disk.dir.parent() {
            fs::create_dir_all(parent).during("create", parent)?;
        }
        // Layers hold set-user-id programs and devices, which no other user may reach.
        for part in [disk.images(), disk.holds(), disk.layers(), disk.scratch()] {
            DirBuilder::new().recursive(true).mode(0o700).create(&part).during("create", &part)?;
        }
        let lock = disk.lock()?;
        if found.is_none() {
            replace_file(&format, format!("{FORMAT}\n").as_bytes(), 0o600)?;
        }
        let (boot, last_boot) = (fs::read(BOOT_ID).during("read", BOOT_ID.as_ref())?, disk.dir.join("boot"));
        if read(&last_boot)?.as_ref() != Some(&boot) {
            disk.discard_unsynced(&lock)?;
            // Written in place, which a full disk allows. A torn write only repeats this step.
            let file = File::options().write(true).create(true).truncate(false).open(&last_boot);
            let write = |mut file: File| io::Write::write_all(&mut file, &boot).and(file.set_len(boot.len() as u64));
            file.and_then(write).during("write", &last_boot)?;
        }
        Ok(disk)
    }

    fn images(&self) -> PathBuf {
        self.dir.join("images")
    }

    fn holds(&self) -> PathBuf {
        self.dir.join("holds")
    }

    fn layers(&self) -> PathBuf {
        self.dir.join("layers")
    }

    fn scratch(&self) -> PathBuf {
        self.dir.join("scratch")
    }

    fn lock(&self) -> Result<Lock, FileError> {
        let path = self.dir.join("lock");
        let file = File::options().append(true).create(true).open(&path).during("open", &path)?;
        for _ in 0..LOCK_TRIES {
            if try_lock(&file).during("lock", &path)? {
                return Ok(Lock { _file: file });
            }
            std::thread::sleep(LOCK_POLL);
        }
        Err(io::Error::other("another process has held it for a minute")).during("lock", &path)
    }
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn read(path: &Path) -> Result<Option<Vec<u8>>, FileError> {
    if_present(fs::read(path)).during("read", path)
}

/// Whether `path` still names what was opened.
fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    Ok(if_present(fs::metadata(path))?.map(|it| it.ino()) == Some(file.metadata()?.ino()))
}
