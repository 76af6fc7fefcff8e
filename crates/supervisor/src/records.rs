//! The files in a container's directory, from which a new supervisor learns what an earlier one did. All of it blocks.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use ferrolet_storage::{During, FileError, if_present};
use serde::de::DeserializeOwned;

use crate::{Ended, Outcome, Started, Status, procfs::is_alive};

pub(crate) const LAUNCHED: &str = "launched";
pub(crate) const STARTED: &str = "started";
pub(crate) const ENDED: &str = "ended";

/// Writes a file so that no process, whenever it is killed, finds half of it. Nothing waits for the disk, so this is for
/// what matters little after a power cut.
pub fn publish(path: &Path, content: &[u8]) -> Result<(), FileError> {
    let draft = path.with_added_extension("new");
    let write = || {
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?.write_all(content)?;
        fs::rename(&draft, path)
    };
    write().during("write", path)
}

pub(crate) fn load<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    Ok(if_present(fs::read(path))?.map(|content| serde_json::from_slice(&content)).transpose()?)
}

/// A container's status by its files alone, for one who may start no supervisor.
pub fn peek(dir: &Path) -> io::Result<Status> {
    if let Some(ended) = load(&dir.join(ENDED))? {
        return Ok(Status::Ended(ended));
    }
    Ok(match load::<Started>(&dir.join(STARTED))? {
        None => Status::Absent,
        Some(started) if is_alive(&started)? => Status::Running(started),
        Some(started) => Status::Ended(Ended::now(Some(started.time), Outcome::Lost)),
    })
}
