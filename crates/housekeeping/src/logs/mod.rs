//! Log rotation. A quiet log costs one inotify watch and no timer. The first write spends the watch; the log is then
//! looked at on a timer, sooner the faster it fills, until it is found unchanged and gets a watch again.

mod files;
mod pace;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ferrolet_backend::{ContainerId, PodUid, Result, Timestamp};
use ferrolet_storage::{During, blocking};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::{self, FuturesUnordered},
};
use inotify::{EventMask, EventOwned, Inotify, WatchDescriptor, WatchMask, Watches};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep_until},
};
use tracing::warn;

use crate::Logs;

/// Files are compressed once their log has gone this long without a rotation. Followers cannot read a compressed file,
/// and the files of a flood are soon removed anyway.
const COMPRESSION_DELAY: Duration = Duration::from_secs(10);

/// How much of each container's log is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogPolicy {
    /// `containerLogMaxSize`.
    pub max_bytes: u64,
    /// `containerLogMaxFiles`.
    pub max_files: usize,
    /// `containerLogMonitorInterval`.
    pub longest_pause: Duration,
}

type Listing = BTreeMap<ContainerId, Arc<Path>>;

/// The logs of the containers that run, kept up to date by their runtime.
#[derive(Debug, Default)]
pub struct LiveLogs(watch::Sender<HashMap<PodUid, Listing>>);

impl LiveLogs {
    /// Replaces those of one pod.
    pub fn set(&self, pod: &PodUid, logs: Vec<(ContainerId, PathBuf)>) {
        let logs: Listing = logs.into_iter().map(|(id, path)| (id, path.into())).collect();
        self.0.send_if_modified(|pods| match logs.is_empty() {
            true => pods.remove(pod).is_some(),
            false => pods.insert(pod.clone(), logs.clone()).is_none_or(|before| before != logs),
        });
    }
}

struct Log {
    path: Arc<Path>,
    state: State,
    /// Its size at the last look, and when that was.
    size: u64,
    looked: Instant,
    compress_at: Option<Instant>,
}

enum State {
    Watched(WatchDescriptor),
    Due(Instant),
    /// It is being rotated.
    Busy,
}

enum Finding {
    Quiet(WatchDescriptor),
    Unwatchable,
    Size(u64),
    Missing,
}

struct Rotator<'a> {
    policy: LogPolicy,
    runtime: &'a dyn Logs,
    watches: Option<Watches>,
    logs: HashMap<ContainerId, Log>,
    /// Each gives its container, and whether it went well.
    rotations: FuturesUnordered<BoxFuture<'a, (ContainerId, bool)>>,
    compressions: FuturesUnordered<BoxFuture<'a, ()>>,
    /// One log is compressed at a time, which leaves the other threads and cores to the node.
    compressor: &'a Semaphore,
}

pub(crate) async fn rotate(policy: LogPolicy, runtime: &dyn Logs) {
    let events = Inotify::init().and_then(|inotify| inotify.into_event_stream([0; 1024]));
    let events = events.inspect_err(|error| warn!(%error, "cannot watch container logs, so they are polled")).ok();
    let (watches, compressor) = (events.as_ref().map(|events| events.watches()), Semaphore::new(1));
    let mut events = stream::iter(events).flatten();
    let (logs, rotations, compressions) = Default::default();
    let mut rotator = Rotator { policy, runtime, watches, logs, rotations, compressions, compressor: &compressor };
    let mut live = runtime.live_logs().0.subscribe();
    live.mark_changed();
    loop {
        let next = rotator.logs.values().flat_map(|log| [log.due(), log.compress_at]).flatten().min();
        tokio::select! {
            Ok(()) = live.changed() => rotator.follow(&live.borrow_and_update()),
            Some(event) = events.next() => rotator.hear(event.ok()),
            Some((id, well)) = rotator.rotations.next() => rotator.rotated(&id, well),
            Some(()) = rotator.compressions.next() => {}
            Some(()) = OptionFuture::from(next.map(sleep_until)) => {
                rotator.look().await;
                rotator.compress();
            }
        }
    }
}

impl Log {
    fn due(&self) -> Option<Instant> {
        if let State::Due(time) = self.state { Some(time) } else { None }
    }
}

impl Rotator<'_> {
    fn follow(&mut self, live: &HashMap<PodUid, Listing>) {
        let (mut gone, now) = (std::mem::take(&mut self.logs), Instant::now());
        for (id, path) in live.values().flatten() {
            let new = || Log { path: path.clone(), state: State::Due(now), size: 0, looked: now, compress_at: None };
            self.logs.insert(id.clone(), gone.remove(id).unwrap_or_else(new));
        }
        for log in gone.into_values() {
            if let (State::Watched(watch), Some(watches)) = (log.state, &mut self.watches) {
                // It may have just been spent.
                watches.remove(watch).ok();
            }
        }
    }

    /// After an error or an overflow, any log may have been written.
    fn hear(&mut self, event: Option<EventOwned>) {
        let spent = event.filter(|event| !event.mask.contains(EventMask::Q_OVERFLOW)).map(|event| event.wd);
        for log in self.logs.values_mut() {
            if matches!(&log.state, State::Watched(watch) if spent.as_ref().is_none_or(|spent| spent == watch)) {
                // It was as large as before until now, which is what its rate is measured from.
                log.looked = Instant::now();
                log.state = State::Due(log.looked + pace::SHORTEST);
            }
        }
    }

    /// Looks at the logs that are due. Those that are half way there come along, so that many share one wake-up.
    async fn look(&mut self) {
        let now = Instant::now();
        let is_ripe = |log: &Log| log.due().is_some_and(|due| due - now <= now - log.looked);
        let ripe = self.logs.iter().filter(|(_, log)| is_ripe(log));
        let ripe: Vec<_> = ripe.map(|(id, log)| (id.clone(), log.path.clone(), log.size)).collect();
        let (mut watches, limit) = (self.watches.clone(), self.policy.max_bytes);
        let inspect_all = move || {
            ripe.into_iter()
                .map(|(id, path, size)| (id, inspect(&path, size, limit, watches.as_mut())))
                .collect::<Vec<_>>()
        };
        for (id, finding) in blocking(inspect_all).await {
            let Some(log) = self.logs.get_mut(&id) else { continue };
            let elapsed = now - std::mem::replace(&mut log.looked, now);
            log.state = match finding {
                Finding::Quiet(watch) => State::Watched(watch),
                Finding::Unwatchable => State::Due(now + self.policy.longest_pause),
                Finding::Size(size) if size < limit || size == 0 => {
                    let growth = size.saturating_sub(std::mem::replace(&mut log.size, size));
                    State::Due(now + pace::pause(&self.policy, size, growth, elapsed))
                }
                Finding::Size(_) | Finding::Missing => {
                    let (runtime, path, max_files) = (self.runtime, log.path.clone(), self.policy.max_files);
                    let exists = matches!(finding, Finding::Size(_));
                    self.rotations.push(Box::pin(async move {
                        let outcome = replace(runtime, &id, path.clone(), exists, max_files).await;
                        (id, outcome.inspect_err(|error| warn!(%error, ?path, "cannot rotate a log")).is_ok())
                    }));
                    State::Busy
                }
            };
        }
    }

    fn rotated(&mut self, id: &ContainerId, well: bool) {
        let (Some(log), now) = (self.logs.get_mut(id), Instant::now()) else { return };
        log.state = State::Due(now + if well { pace::SHORTEST } else { self.policy.longest_pause });
        (log.size, log.looked, log.compress_at) = (0, now, Some(now + COMPRESSION_DELAY));
    }

    fn compress(&mut self) {
        let (now, compressor) = (Instant::now(), self.compressor);
        for log in self.logs.values_mut() {
            if log.compress_at.take_if(|time| *time <= now).is_some() {
                let path = log.path.clone();
                let compression = async move {
                    let _turn = compressor.acquire().await;
                    let work = move || files::remove_drafts(&path).and_then(|()| files::compress(&path));
                    if let Err(error) = blocking(work).await {
                        warn!(%error, "cannot compress a log");
                    }
                };
                self.compressions.push(compression.boxed());
            }
        }
    }
}

/// Measures a log, and watches it if it still has the size it had. It blocks.
fn inspect(path: &Path, before: u64, limit: u64, watches: Option<&mut Watches>) -> Finding {
    let change = || match fs::metadata(path).map(|file| file.len()) {
        Ok(size) if size == before && size < limit.max(1) => None,
        Ok(size) => Some(Finding::Size(size)),
        Err(_) => Some(Finding::Missing),
    };
    change().unwrap_or_else(|| {
        // A file that is unlinked while it is open shows only as a change of its attributes.
        let events = WatchMask::MODIFY | WatchMask::ATTRIB | WatchMask::MOVE_SELF | WatchMask::ONESHOT;
        let unwatchable = |error: &_| warn!(%error, ?path, "cannot watch a log, so it is polled");
        let watch = watches.and_then(|watches| watches.add(path, events).inspect_err(unwatchable).ok());
        // A write may have come just before the watch.
        change().unwrap_or(watch.map_or(Finding::Unwatchable, Finding::Quiet))
    })
}

/// Gives a container a new file. The old one is missing if someone removed it, or an agent was killed half way.
async fn replace(runtime: &dyn Logs, id: &ContainerId, log: Arc<Path>, exists: bool, max_files: usize) -> Result<()> {
    let path = log.clone();
    let aside = blocking(move || exists.then(|| files::set_aside(&path, Timestamp::now())).transpose()).await?;
    let reopened = runtime.reopen_log(id).await;
    blocking(move || {
        match (&reopened, aside) {
            (Err(_), Some(aside)) => files::put_back(&aside, &log)?,
            _ => files::prune(&log, max_files)?,
        }
        reopened?;
        // A runtime that writes somewhere else must not be asked over and over.
        Ok(fs::metadata(&log).map(drop).during("find", &log)?)
    })
    .await
}
