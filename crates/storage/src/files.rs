//! Small jobs on the agent's own files.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use crate::{During, FileError, Result, if_present};

/// Makes a directory and its parents, closed to other users as the kubelet's are.
pub fn make_dirs(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o750).create(path).during("create", path)
}

/// The names in a directory, sorted; none if it does not exist. Names that are not UTF-8 are not the agent's, and are
/// left out.
pub fn list_dir(path: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in if_present(fs::read_dir(path)).during("list", path)?.into_iter().flatten() {
        names.extend(entry.during("list", path)?.file_name().into_string());
    }
    names.sort_unstable();
    Ok(names)
}

/// Replaces a file so that readers, also after a power cut, find all of the old content or all of the new. The file
/// gets exactly `mode`.
pub fn replace_file(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(FileError::Invalid(format!("{path:?} does not name a file")));
    };
    let parent = Path::new(".").join(parent);
    let draft = parent.join(OsString::from_iter([".".as_ref(), name, format!(".{:x}", fastrand::u64(..)).as_ref()]));
    let publish = || -> io::Result<()> {
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(&parent)?.sync_all()
    };
    // The first error is the one to report, and the draft may never have been made.
    publish().inspect_err(|_| drop(fs::remove_file(&draft))).during("write", path)
}

/// Reads a state file, if there is one. One that `decode` refuses is renamed to end in `.damaged`, and counts as none.
pub fn read_or_set_aside<T>(path: &Path, decode: impl Fn(&[u8]) -> Option<T>) -> Result<Option<T>> {
    let Some(bytes) = if_present(fs::read(path)).during("read", path)? else { return Ok(None) };
    let decoded = decode(&bytes);
    if decoded.is_none() {
        let aside = path.with_extension("damaged");
        fs::rename(path, &aside).during("set aside", path)?;
        tracing::warn!(file = %aside.display(), "a damaged state file was set aside");
    }
    Ok(decoded)
}

/// Does work on local files away from the runtime's thread. The work runs to its end even if the future is dropped.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Only a runtime that is shutting down cancels blocking work, and it drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}
