//! Wakes the followers of a log when its directory changes.
//!
//! The kernel allows a user 128 inotify instances by default, and root's are shared with the containers. So the
//! process has one, however many nodes and followers it holds. It and its thread last only while someone follows.

use std::{collections::BTreeMap, io, mem::MaybeUninit, os::fd::OwnedFd, path::Path, sync::Arc};

use parking_lot::Mutex;
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};
use tokio::sync::Notify;

use crate::During;

static INSTANCE: Mutex<Option<Instance>> = Mutex::new(None);

struct Instance {
    inotify: Arc<OwnedFd>,
    followers: BTreeMap<i32, Vec<Arc<Notify>>>,
}

pub(super) struct Watch {
    descriptor: i32,
    changed: Arc<Notify>,
}

impl Watch {
    pub(super) fn new(directory: &Path) -> io::Result<Self> {
        let add = |inotify: &OwnedFd| {
            let events = WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::MOVED_TO;
            inotify::add_watch(inotify, directory, events).during("watch", directory)
        };
        let mut slot = INSTANCE.lock();
        let (descriptor, instance) = match &mut *slot {
            Some(instance) => (add(&instance.inotify)?, instance),
            empty => {
                let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC).during("watch", directory)?);
                let (descriptor, events) = (add(&inotify)?, inotify.clone());
                std::thread::Builder::new().name("log-watch".into()).spawn(move || deliver(&events))?;
                (descriptor, empty.insert(Instance { inotify, followers: BTreeMap::new() }))
            }
        };
        let changed = Arc::new(Notify::new());
        instance.followers.entry(descriptor).or_default().push(changed.clone());
        Ok(Self { descriptor, changed })
    }

    /// Returns at once if something changed since the last call.
    pub(super) async fn changed(&self) {
        self.changed.notified().await;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut slot = INSTANCE.lock();
        let Some(instance) = &mut *slot else { return };
        let Some(followers) = instance.followers.get_mut(&self.descriptor) else { return };
        followers.retain(|follower| !Arc::ptr_eq(follower, &self.changed));
        if followers.is_empty() {
            instance.followers.remove(&self.descriptor);
            // This sends the event that lets the thread see whether it is still needed. It fails only if the
            // directory has gone, which sent that event too.
            let _ = inotify::remove_watch(&instance.inotify, self.descriptor);
        }
    }
}

fn deliver(inotify: &OwnedFd) {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    loop {
        let event = events.next();
        let mut slot = INSTANCE.lock();
        let Some(instance) = &mut *slot else { return };
        let wake = |followers: &Vec<Arc<Notify>>| followers.iter().for_each(|follower| follower.notify_one());
        match event {
            Ok(event) if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                instance.followers.values().for_each(wake)
            }
            Ok(event) if event.events().contains(ReadFlags::IGNORED) => drop(instance.followers.remove(&event.wd())),
            Ok(event) => instance.followers.get(&event.wd()).into_iter().for_each(wake),
            Err(Errno::INTR) => {}
            Err(error) => {
                tracing::error!(%error, "cannot watch container logs");
                instance.followers.clear();
            }
        }
        if instance.followers.is_empty() {
            *slot = None;
            return;
        }
    }
}
