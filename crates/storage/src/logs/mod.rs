//! Container logs in the CRI format: one record on each line, `<time> <stream> <P or F> <text>`. A `P` record is part
//! of a line that goes on in the next.
//!
//! A log is rotated by renaming it to its own name plus a suffix that sorts after earlier ones, and making it anew.

mod reader;
mod record;
mod since;
mod watch;
mod writer;

use std::{
    io,
    path::{Path, PathBuf},
    pin::Pin,
};

use bytes::Bytes;
use ferrolet_backend::{ByteStream, LogOptions};

pub use self::writer::{Limits, Stream, Writer};
use self::{
    reader::{Progress, Reader},
    watch::Watch,
};
use crate::{Result, blocking, list_dir};

/// The output in the log at `path`, as `options` select it; `previous` and `limit_bytes` are the caller's. A followed
/// log goes on across rotations until `exited` has resolved and all is read. A log that cannot be opened makes the
/// first item an error.
pub fn read(
    path: impl Into<PathBuf>,
    options: &LogOptions,
    exited: impl Future<Output = ()> + Send + 'static,
) -> ByteStream {
    stream(path.into(), options.clone(), Box::pin(exited))
}

type Exited = Pin<Box<dyn Future<Output = ()> + Send>>;

fn stream(path: PathBuf, options: LogOptions, exited: Exited) -> ByteStream {
    let open = blocking(move || -> io::Result<Session> {
        // The watch comes first, so that no write falls between the last read and the first wait.
        let following = options.follow.then(|| Watch::new(directory_of(&path))).transpose()?;
        let following = following.map(|watch| (watch, exited));
        Ok(Session { reader: Reader::open(path, &options)?, following, drained: false })
    });
    let chunks = async { Ok::<_, io::Error>(futures_util::stream::try_unfold(open.await?, Session::next)) };
    Box::pin(futures_util::TryFutureExt::try_flatten_stream(chunks))
}

struct Session {
    reader: Reader,
    /// Present while more may be written.
    following: Option<(Watch, Exited)>,
    drained: bool,
}

impl Session {
    async fn next(self) -> io::Result<Option<(Bytes, Self)>> {
        let Self { mut reader, mut following, mut drained } = self;
        loop {
            if drained {
                let Some((watch, exited)) = &mut following else { return Ok(None) };
                tokio::select! {
                    () = watch.changed() => {}
                    () = exited => following = None,
                }
            }
            let growing = following.is_some();
            let (progress, output);
            (progress, reader) = blocking(move || (reader.advance(growing), reader)).await;
            Progress { output, drained } = progress?;
            if !output.is_empty() {
                return Ok(Some((output.into(), Self { reader, following, drained })));
            }
        }
    }
}

/// The last `bytes` bytes of the last `lines` records.
pub(crate) fn last_output(path: &Path, lines: u64, bytes: usize) -> io::Result<Vec<u8>> {
    let mut reader = Reader::open(path.into(), &LogOptions { tail_lines: Some(lines), ..LogOptions::default() })?;
    let mut last = Vec::new();
    loop {
        let Progress { output, drained } = reader.advance(false)?;
        last.extend(output);
        last.drain(..last.len().saturating_sub(bytes));
        if drained {
            return Ok(last);
        }
    }
}

fn directory_of(log: &Path) -> &Path {
    log.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The earlier files of a log that have not been compressed, oldest first.
fn rotated(log: &Path) -> Result<Vec<PathBuf>> {
    let prefix = format!("{}.", log.file_name().unwrap_or_default().display());
    let is_rotated = |name: &String| name.starts_with(&prefix) && !name.ends_with(".gz") && !name.ends_with(".tmp");
    Ok(list_dir(directory_of(log))?.into_iter().filter(is_rotated).map(|name| log.with_file_name(name)).collect())
}
