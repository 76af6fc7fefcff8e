//! Keeps work on one pod's volumes from overlapping.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Hands out turns. Work on different volumes runs side by side, and work on a whole pod runs alone.
#[derive(Debug, Clone, Default)]
pub struct Turns(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    taken: Mutex<Vec<Scope>>,
    freed: Notify,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Scope {
    pod: String,
    volume: Option<String>,
}

impl Scope {
    fn overlaps(&self, other: &Self) -> bool {
        self.pod == other.pod && (self.volume.is_none() || other.volume.is_none() || self.volume == other.volume)
    }
}

/// The right to work. Move it to the thread that works, so that it lasts even if the caller stops waiting.
#[derive(Debug)]
pub struct Turn {
    shared: Arc<Shared>,
    scope: Scope,
}

impl Turns {
    /// Waits for a turn at one volume.
    pub async fn volume(&self, pod: &str, volume: &str) -> Turn {
        self.take(Scope { pod: pod.into(), volume: Some(volume.into()) }).await
    }

    /// Waits for a turn at all of a pod's volumes.
    pub async fn pod(&self, pod: &str) -> Turn {
        self.take(Scope { pod: pod.into(), volume: None }).await
    }

    async fn take(&self, scope: Scope) -> Turn {
        loop {
            let freed = self.0.freed.notified();
            {
                let mut taken = self.0.taken.lock();
                if !taken.iter().any(|other| other.overlaps(&scope)) {
                    taken.push(scope.clone());
                    return Turn { shared: self.0.clone(), scope };
                }
            }
            freed.await;
        }
    }
}

impl Turn {
    /// Does the work, then ends the turn.
    pub fn spend<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.shared.taken.lock().retain(|scope| *scope != self.scope);
        self.shared.freed.notify_waiters();
    }
}
