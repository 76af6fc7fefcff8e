//! Static pods from a manifest file, or from a directory of them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ferrolet_formats::document::Document;
use ferrolet_storage::blocking;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use crate::catalog::{Catalog, Outcome, Reading};
use crate::changes::{Changes, is_hidden};
use crate::manifest::{self, MAX_PODS};
use crate::{Host, Source, StaticPods};

const EXTENSIONS: [&str; 4] = [".yaml", ".yml", ".json", ".manifest"];
const COPY_ENDINGS: [&str; 10] = ["~", "#", ".bak", ".backup", ".old", ".orig", ".save", ".swp", ".tmp", ".disabled"];

/// The pods of a manifest, or of the manifests in a directory. A path that does not exist has none.
///
/// The kernel reports changes at once. The path is also read every `period`, for those that it cannot see, such as
/// to the target of a link.
pub fn watch_path(path: PathBuf, period: Duration, host: Host) -> StaticPods {
    let start = async move {
        let changes = Changes::new(&path).inspect_err(|error| warn_unwatched(&path, error)).ok();
        let catalog = blocking(|| Catalog::open(Source::File, host)).await;
        let watcher = Watcher { path, period, changes, is_watched: true, has_read: false };
        stream::unfold((watcher, catalog), |(mut watcher, catalog)| async move {
            let (pods, catalog) = watcher.pass(catalog).await;
            Some((stream::iter(pods), (watcher, catalog)))
        })
    };
    stream::once(start).flatten().flatten().boxed()
}

struct Watcher {
    path: PathBuf,
    period: Duration,
    changes: Option<Changes>,
    is_watched: bool,
    has_read: bool,
}

impl Watcher {
    async fn pass(&mut self, mut catalog: Catalog) -> (Option<Vec<Arc<Pod>>>, Catalog) {
        if std::mem::replace(&mut self.has_read, true) {
            match &mut self.changes {
                Some(changes) => changes.settled(self.period).await,
                None => tokio::time::sleep(self.period).await,
            }
        }
        if let Some(changes) = &mut self.changes {
            let watched = changes.rewatch().await;
            if let (Err(error), true) = (&watched, self.is_watched) {
                warn_unwatched(&self.path, error);
            }
            self.is_watched = watched.is_ok();
        }
        let (path, node_name) = (self.path.clone(), catalog.node_name().to_owned());
        let mut scan = blocking(move || Scan::of(&path, &node_name)).await;
        if let (Ok(scan), Some(changes)) = (&mut scan, &mut self.changes) {
            scan.distrust(&changes.unsettled().await);
        }
        blocking(move || (catalog.update(scan.map(|scan| scan.readings)), catalog)).await
    }
}

fn warn_unwatched(path: &Path, error: &io::Error) {
    tracing::warn!("static pods: {} cannot be watched, so it is only polled: {error}", path.display());
}

/// What a path holds, with the likeliest originals first.
pub(crate) struct Scan {
    directory: PathBuf,
    pub readings: Vec<Reading>,
}

impl Scan {
    pub(crate) fn of(path: &Path, node_name: &str) -> Result<Self, String> {
        let mut names = match list(path) {
            Ok(names) if names.len() <= MAX_PODS => names,
            Ok(_) => return Err(format!("{}: holds more than {MAX_PODS} files, so none is read", path.display())),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                let readings = read(path, node_name).into_iter().collect();
                return Ok(Self { directory: path.parent().unwrap_or(path).to_owned(), readings });
            }
            Err(error) => return Err(format!("{}: {error}", path.display())),
        };
        names.retain(|name| !is_hidden(name));
        // A copy's name is usually the original's with something added.
        names.sort_by_cached_key(|name| (!has_extension(&name.to_string_lossy()), name.len(), name.clone()));
        let read_entry = |name: &OsString| {
            let mut reading = read(&path.join(name), node_name)?;
            if is_copy(&name.to_string_lossy()) {
                let manifests =
                    if let Outcome::Good(contents) = reading.outcome { contents.manifests } else { Vec::new() };
                reading.outcome = Outcome::Copy(manifests);
            }
            Some(reading)
        };
        Ok(Self { directory: path.to_owned(), readings: names.iter().filter_map(read_entry).collect() })
    }

    /// Disregards what was read of these files, and their absence too.
    fn distrust(&mut self, names: &BTreeSet<OsString>) {
        for name in names {
            let origin = self.directory.join(name).display().to_string();
            self.readings.retain(|reading| reading.origin != origin);
            self.readings.push(Reading { origin, changed: None, outcome: Outcome::Unsettled });
        }
    }
}

fn list(directory: &Path) -> io::Result<Vec<OsString>> {
    fs::read_dir(directory)?.take(MAX_PODS + 1).map(|entry| Ok(entry?.file_name())).collect()
}

fn has_extension(name: &str) -> bool {
    EXTENSIONS.iter().any(|extension| name.ends_with(extension))
}

fn is_copy(name: &str) -> bool {
    !has_extension(name)
        && (EXTENSIONS.iter().any(|extension| name.contains(extension))
            || COPY_ENDINGS.iter().any(|ending| name.ends_with(ending)))
}

/// Reads one file; nothing if it is not there.
fn read(path: &Path, node_name: &str) -> Option<Reading> {
    let link = fs::symlink_metadata(path);
    if link.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return None;
    }
    let contents = match fs::metadata(path) {
        // Opening a FIFO would wait for ever.
        Ok(metadata) if !metadata.is_file() => Err("skipped, as it is not a regular file".to_owned()),
        _ => Document::read(path)
            .map_err(|error| error.to_string())
            .and_then(|document| manifest::read(document, Source::File, node_name)),
    };
    // The inode's change time, because `mv` and `cp -p` put an old modification time on new content.
    let changed_at = |metadata: io::Result<fs::Metadata>| {
        let metadata = metadata.ok()?;
        Timestamp::new(metadata.ctime(), metadata.ctime_nsec().try_into().ok()?).ok()
    };
    Some(Reading {
        origin: path.display().to_string(),
        changed: changed_at(link).max(changed_at(fs::metadata(path))),
        outcome: contents.map_or_else(Outcome::Bad, Outcome::Good),
    })
}
