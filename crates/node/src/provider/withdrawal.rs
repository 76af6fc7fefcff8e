//! Taking a pod back from the provider.

use std::time::Duration;

use ferrolet_backend::{Error, Observed, Result};
use ferrolet_rules::time::Backoff;
use tokio::time::{Instant, timeout};

use super::{Board, Courier, poller::guarded};
use crate::{clock::jittered, shared::within};

impl Courier<'_> {
    /// A pod that ended by itself stays with the provider, for its logs, until it is deleted.
    pub(super) async fn wait_for_withdrawal(&self) {
        let is_due = |board: &Board| {
            let deleted = self.pod.borrow().metadata.deletion_timestamp.is_some();
            board.stop.as_ref().is_some_and(|stop| stop.forget || deleted || !board.known.is_ended())
        };
        let (mut board, mut pods) = (self.board.subscribe(), self.pod.clone());
        while !is_due(&board.borrow_and_update()) {
            tokio::select! {
                _ = board.changed() => {}
                Ok(()) = pods.changed() => {}
            }
        }
    }

    /// Deletes the pod from the provider, however long that takes. That goes even for a pod that was never submitted: it
    /// may have addresses reserved, or a call still on its way.
    pub(super) async fn withdraw(&self) {
        let grace_of = |board: &Board| board.stop.as_ref().map(|stop| stop.grace).unwrap_or_default();
        let mut board = self.board.subscribe();
        let mut deadline = Instant::now() + grace_of(&board.borrow());
        loop {
            let grace = grace_of(&board.borrow());
            deadline = deadline.min(Instant::now() + grace);
            tokio::select! {
                () = self.delete_by(deadline) => break,
                _ = async { board.wait_for(|board| grace_of(board) < grace).await.is_ok() } => {}
            }
        }
        // The provider may still be able to say how the containers ended.
        let running = self.board.borrow().known.is_running();
        let last_word = if running { self.poller.status(self.submitted()).await.ok() } else { None };
        let now = self.shared.clock.now().wall;
        self.board.send_modify(|board| {
            if let Some(Observed::Present(present)) = last_word {
                board.known.take(&self.pod(), present, now);
            }
            board.known.end(now);
            board.withdrawn = true;
        });
    }

    async fn delete_by(&self, deadline: Instant) {
        let mut failures = 0_u32;
        loop {
            match self.try_delete_by(deadline).await {
                Ok(()) | Err(Error::NotFound(_)) => return,
                Err(error) => self.warn("ProviderDeleteFailed", error.to_string()),
            }
            failures = failures.saturating_add(1);
            // Either way it is time for another try.
            let _ = timeout(jittered(Backoff::STEP.after(failures)), self.cell.recovered.notified()).await;
        }
    }

    async fn try_delete_by(&self, deadline: Instant) -> Result<()> {
        let _turn = self.poller.deletions.acquire().await;
        // Whole seconds, as the pod states them.
        let left = deadline.saturating_duration_since(Instant::now());
        let grace = Duration::from_secs(left.as_secs() + u64::from(left.subsec_nanos() > 0));
        let pod = self.submitted();
        within(grace + self.shared.backend_timeout, guarded(self.poller.provider.delete(&pod, grace))).await
    }
}
