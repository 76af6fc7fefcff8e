//! Follows the directory. An event only says that something changed, and all of it is read again.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ferrolet_grpc::Socket;
use ferrolet_storage::{During, Result, blocking, if_present, list_dir, make_dirs};
use futures_util::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask, Watches};
use tokio::{sync::oneshot, task::JoinHandle, time::timeout};

use crate::{Registry, registration::attend};

const DEEPEST: u8 = 8;
const RETRY: Duration = Duration::from_secs(5);

/// Tells a socket from an earlier one at its path, whose inode number it may have.
type Identity = (u64, i64, i64);

pub(crate) struct Watcher {
    directory: Arc<Path>,
    registry: Arc<Registry>,
    events: EventStream<Vec<u8>>,
    sockets: BTreeMap<String, Attended>,
}

struct Attended {
    /// Dropped to tell the task that its socket has gone.
    present: Option<(Identity, oneshot::Sender<()>)>,
    task: JoinHandle<()>,
}

impl Watcher {
    pub(crate) fn new(directory: PathBuf, registry: Registry) -> Result<Self> {
        make_dirs(&directory)?;
        let events = Inotify::init().and_then(|inotify| inotify.into_event_stream(vec![0; 512]));
        let events = events.during("watch", &directory)?;
        Ok(Self { directory: directory.into(), registry: Arc::new(registry), events, sockets: BTreeMap::new() })
    }

    pub(crate) async fn run(mut self) {
        loop {
            let (directory, mut watches) = (self.directory.clone(), self.events.watches());
            let (found, outcome) = blocking(move || {
                let mut found = BTreeMap::new();
                let outcome = make_dirs(&directory).and_then(|()| scan(&directory, DEEPEST, &mut watches, &mut found));
                (found, outcome)
            })
            .await;
            self.reconcile(found, outcome.is_ok());
            let patience = outcome.map_or_else(
                |error| {
                    tracing::warn!(%error, "cannot follow all plugins");
                    RETRY
                },
                |()| Duration::MAX,
            );
            if let Ok(None | Some(Err(_))) = timeout(patience, self.events.next()).await {
                tokio::time::sleep(RETRY).await;
            }
            while let Some(Some(Ok(_))) = self.events.next().now_or_never() {}
        }
    }

    /// A scan that is not `complete` proves nothing gone.
    fn reconcile(&mut self, found: BTreeMap<String, Identity>, complete: bool) {
        self.sockets.retain(|path, attended| {
            attended.present.take_if(|(known, _)| found.get(path).map_or(complete, |seen| seen != known));
            !attended.task.is_finished()
        });
        for (path, identity) in found {
            if self.sockets.get(&path).is_some_and(|attended| attended.present.is_some()) {
                continue;
            }
            let (earlier, (present, gone)) = (self.sockets.remove(&path), oneshot::channel());
            let (registry, socket) = (self.registry.clone(), Socket::new(&path));
            let task = tokio::spawn(async move {
                if let Some(earlier) = earlier {
                    earlier.task.await.ok();
                }
                attend(&registry, socket, gone).await;
            });
            self.sockets.insert(path, Attended { present: Some((identity, present)), task });
        }
    }
}

/// Watches each directory before it lists it, so that nothing falls between. It goes on past an error.
fn scan(directory: &Path, depth: u8, watches: &mut Watches, found: &mut BTreeMap<String, Identity>) -> Result<()> {
    let changes = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::MOVE_SELF;
    let mut outcome = if_present(watches.add(directory, changes)).during("watch", directory).map(drop);
    for name in list_dir(directory)?.iter().filter(|name| !name.starts_with('.')) {
        let path = directory.join(name);
        // A link to a socket counts; a link to a directory does not.
        let Ok(file) = fs::metadata(&path) else { continue };
        if file.file_type().is_socket() {
            found.insert(path.to_string_lossy().into_owned(), (file.ino(), file.mtime(), file.mtime_nsec()));
        } else if file.is_dir() && depth > 0 && !path.is_symlink() {
            outcome = outcome.and(scan(&path, depth - 1, watches, found));
        }
    }
    outcome
}
