//! `hostPath` volumes, which are only checked: containers mount the host's path itself.

use std::{
    fs::{self, DirBuilder, File, FileType},
    os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt},
    path::{Component, Path, PathBuf},
};

use ferrolet_backend::{Error, Result};
use ferrolet_storage::{During, if_present};

/// A path of the host, as a pod or a persistent volume gives it.
pub(crate) fn parse(path: &str) -> Result<PathBuf> {
    if path.is_empty() || Path::new(path).components().any(|part| part == Component::ParentDir) {
        return Err(Error::failed(format!("host path {path:?} must not be empty or contain '..'")));
    }
    Ok(Path::new("/").join(path))
}

/// Checks that `path` is of the `kind` that the volume declares, after making it if that kind allows.
pub(crate) fn check(path: &Path, kind: &str) -> Result<()> {
    let (matches, noun): (fn(&FileType) -> bool, _) = match kind {
        "" => return Ok(()),
        "Directory" | "DirectoryOrCreate" => (FileType::is_dir, "directory"),
        "File" | "FileOrCreate" => (FileType::is_file, "file"),
        "Socket" => (FileType::is_socket, "socket file"),
        "CharDevice" => (FileType::is_char_device, "character device"),
        "BlockDevice" => (FileType::is_block_device, "block device"),
        _ => return Err(Error::failed(format!("{kind:?} is not a type of hostPath"))),
    };
    match (if_present(fs::metadata(path)).during("inspect", path)?, kind) {
        (Some(found), _) if matches(&found.file_type()) => Ok(()),
        (None, "DirectoryOrCreate") => {
            Ok(DirBuilder::new().recursive(true).mode(0o755).create(path).during("create", path)?)
        }
        (None, "FileOrCreate") => {
            Ok(File::options().append(true).create(true).mode(0o644).open(path).map(drop).during("create", path)?)
        }
        _ => Err(Error::failed(format!("hostPath type check failed: {} is not a {noun}", path.display()))),
    }
}
