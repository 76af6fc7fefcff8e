//! Paths within a volume, which must stay within it whatever links its pod has made (`subpath.SafeMakeDir`).

use std::{
    fs::canonicalize,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::fs::{self, Mode, OFlags, ResolveFlags};

use crate::{During, FileError, Result, element, fd::ensure_dir, if_present};

const LONGEST_PATH: usize = 4096;

/// The elements of a relative path that does not climb.
pub(crate) fn elements(path: &str) -> Result<Vec<&str>> {
    if path.len() > LONGEST_PATH {
        return Err(FileError::Invalid(format!("a path must not be longer than {LONGEST_PATH} bytes")));
    }
    if path.starts_with('/') || path.split('/').any(|name| name == "..") {
        return Err(FileError::Invalid(format!("path {path:?} must be relative and must not contain '..'")));
    }
    path.split('/').filter(|name| !matches!(*name, "" | ".")).map(element).collect()
}

/// Holds a file, without opening it for reading, by a path in which nothing may be a link.
pub fn pin_without_links(path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    fs::openat2(fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).during("open", path)
}

/// A file or directory that was found inside its volume.
#[derive(Debug)]
pub struct SubPath {
    /// The file itself, which stays the same if the pod moves things.
    pub file: OwnedFd,
    /// Where it was, with links resolved.
    pub path: PathBuf,
}

impl SubPath {
    /// Finds `sub_path` in `volume`. Missing directories are made, with the mode of the volume's root.
    pub fn open(volume: &Path, sub_path: &str) -> Result<Self> {
        let root = canonicalize(volume).during("resolve", volume)?;
        let mut found = Self { file: pin_without_links(&root)?, path: root.clone() };
        let mode = fs::fstat(&found.file).during("inspect", &root)?.st_mode;
        for name in elements(sub_path)? {
            let next = found.path.join(name);
            found = match if_present(canonicalize(&next)).during("resolve", &next)? {
                // A link that is planted after it was resolved makes the open fail.
                Some(path) if path.starts_with(&root) => Self { file: pin_without_links(&path)?, path },
                Some(_) => return Err(FileError::Invalid(format!("subPath {sub_path:?} leads out of its volume"))),
                None => Self { file: ensure_dir(found.file.as_fd(), name, mode).during("create", &next)?, path: next },
            };
        }
        Ok(found)
    }
}
