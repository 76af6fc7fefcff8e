//! The kernel's word on when manifests change, and on which of them are half written.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrolet_storage::blocking;
use futures_util::{FutureExt, StreamExt};
use inotify::{EventMask, EventOwned, EventStream, Inotify, WatchDescriptor, WatchMask};
use tokio::task::{unconstrained, yield_now};
use tokio::time::{Instant, timeout};

/// Editors save in several steps, such as a rename and then a write. This much quiet ends one save.
const QUIET: Duration = Duration::from_millis(50);
/// A directory that is never quiet is read after this long.
const MAX_SETTLING: Duration = Duration::from_secs(1);
/// A writer that has not closed its file this long after its last write is no longer waited for.
const MAX_WRITER_PAUSE: Duration = Duration::from_secs(30);

pub(crate) struct Changes {
    events: EventStream<Vec<u8>>,
    path: PathBuf,
    watch: Option<WatchDescriptor>,
    /// The one name of interest, when the watch is on the path's parent.
    only: Option<OsString>,
    /// Files that were written and are not closed yet, with the time of the last write.
    open: BTreeMap<OsString, Instant>,
    /// Files with any event since the last settling.
    touched: BTreeSet<OsString>,
    /// The file that the last event renamed into place, if it did.
    arrived: Option<OsString>,
}

impl Changes {
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        Ok(Self {
            events: Inotify::init()?.into_event_stream(vec![0; 1024])?,
            path: path.to_owned(),
            watch: None,
            only: None,
            open: BTreeMap::new(),
            touched: BTreeSet::new(),
            arrived: None,
        })
    }

    /// Watches what the path is now: a directory itself, and otherwise its parent, to see it replaced or made.
    pub(crate) async fn rewatch(&mut self) -> io::Result<()> {
        let (mut watches, path) = (self.events.watches(), self.path.clone());
        let added = blocking(move || {
            let writes = WatchMask::MODIFY | WatchMask::CLOSE_WRITE;
            let mask = writes | WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::MOVE_SELF;
            match path.parent() {
                Some(parent) if !path.is_dir() => {
                    Ok((watches.add(parent, mask)?, path.file_name().map(OsString::from)))
                }
                _ => io::Result::Ok((watches.add(&path, mask)?, None)),
            }
        });
        let (watch, only) = added.await?;
        self.only = only;
        if let Some(old) = self.watch.replace(watch.clone()).filter(|old| *old != watch) {
            self.open.clear();
            // It fails only if the kernel has dropped the watch already, with its directory.
            drop(self.events.watches().remove(old));
        }
        Ok(())
    }

    /// Returns once something has changed and the directory is quiet again, or else after `period`.
    pub(crate) async fn settled(&mut self, period: Duration) {
        if !self.touched.is_empty() || timeout(period, self.next_event()).await.is_ok() {
            let deadline = Instant::now() + MAX_SETTLING;
            while !self.is_whole() && Instant::now() < deadline && timeout(QUIET, self.next_event()).await.is_ok() {}
        }
        self.touched.clear();
    }

    /// Whether the change was one manifest renamed into place, from a hidden draft or from elsewhere. That is a whole save.
    fn is_whole(&self) -> bool {
        self.arrived.is_some() && self.touched.iter().filter(|name| !is_hidden(name)).eq(&self.arrived)
    }

    /// The files whose content, read since the last settling, cannot be trusted.
    pub(crate) async fn unsettled(&mut self) -> BTreeSet<OsString> {
        // Yielding lets the runtime notice events that came during the read.
        yield_now().await;
        while let Some(Some(Ok(event))) = unconstrained(self.events.next()).now_or_never() {
            self.note(event);
        }
        self.open.retain(|_, written| written.elapsed() < MAX_WRITER_PAUSE);
        self.open.keys().chain(&self.touched).cloned().collect()
    }

    /// Returns at the next event that matters. Should events fail, the caller's timeout is the poll.
    async fn next_event(&mut self) {
        while let Some(Ok(event)) = self.events.next().await {
            if self.note(event) {
                return;
            }
        }
        std::future::pending().await
    }

    /// Takes in an event, and says whether it matters.
    fn note(&mut self, event: EventOwned) -> bool {
        // An event with no name is about the directory itself, or says that events were lost.
        let name = event.name.unwrap_or_default();
        if name.is_empty() {
            self.open.clear();
        } else if self.only.as_ref().is_some_and(|only| *only != name) {
            return false;
        } else if event.mask.contains(EventMask::MODIFY) {
            self.open.insert(name.clone(), Instant::now());
        } else {
            self.open.remove(&name);
        }
        self.arrived = event.mask.contains(EventMask::MOVED_TO).then(|| name.clone());
        self.touched.insert(name);
        true
    }
}

/// Whether a directory's file of this name is never read.
pub(crate) fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[tokio::test]
    async fn only_a_manifest_renamed_into_place_needs_no_quiet() {
        for (from, to, is_whole) in [
            (".draft", "a.yaml", true),
            ("../draft", "a.yaml", true),
            ("a.yaml", "a.yaml~", false),
            ("a.yaml", ".a.yaml", false),
            ("..new", "..data", false),
        ] {
            let root = tempfile::tempdir().unwrap();
            let directory = root.path().join("manifests");
            fs::create_dir(&directory).unwrap();
            fs::write(directory.join(from), "").unwrap();
            let mut changes = Changes::new(&directory).unwrap();
            changes.rewatch().await.unwrap();
            fs::rename(directory.join(from), directory.join(to)).unwrap();
            while !changes.touched.contains(OsStr::new(to)) {
                changes.next_event().await;
            }
            assert_eq!(changes.is_whole(), is_whole, "{from} to {to}");
        }
    }
}
