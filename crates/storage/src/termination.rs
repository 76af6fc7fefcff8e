//! A container's last words (`getTerminationMessage`).

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use rustix::fs::{Mode, OFlags};

use crate::{if_present, logs};

const FILE_BYTES: u64 = 4096;
const LOG_LINES: u64 = 80;
const LOG_BYTES: usize = 2048;

/// The end of the container's termination message `file`, or if that is empty or missing, the end of `fallback_log`.
/// Give the log only under `FallbackToLogsOnError` and for a container that failed. A file that cannot be read yields
/// a message that says so. This blocks.
pub fn termination_message(file: Option<&Path>, fallback_log: Option<&Path>) -> String {
    let mut message = Vec::new();
    if let Some(file) = file {
        match if_present(end_of(file)) {
            Ok(end) => message = end.unwrap_or_default(),
            Err(error) => return format!("Error on reading termination log {}: {error}", file.display()),
        }
    }
    if let Some(log) = fallback_log.filter(|_| message.is_empty()) {
        match logs::last_output(log, LOG_LINES, LOG_BYTES) {
            Ok(end) => message = end,
            Err(error) => return format!("Error on reading termination message from logs: {error}"),
        }
    }
    String::from_utf8_lossy(&message).into_owned()
}

fn end_of(path: &Path) -> io::Result<Vec<u8>> {
    let file =
        File::from(rustix::fs::open(path, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
    let length = file.metadata()?.len();
    let start = length.saturating_sub(FILE_BYTES);
    let mut end = vec![0; usize::try_from(length - start).map_err(io::Error::other)?];
    file.read_exact_at(&mut end, start)?;
    Ok(end)
}
