//! What a node's pods share of their provider: limits on calls, and batches for their questions.

use std::{collections::HashMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use ferrolet_backend::{Error, Observed, PodExt, PodProvider, PodUid, Result, SubmittedPod};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::shared::{Shared, within};

/// The most pods in one call for statuses.
const BATCH: usize = 500;
/// The most calls for statuses at one time. With only one, a call that hangs would hold up every pod.
const PARALLEL_BATCHES: usize = 4;
/// The most calls to create or update at one time.
const PARALLEL_CALLS: usize = 32;
/// The most calls to delete at one time. Each may spend a grace period waiting.
const PARALLEL_DELETIONS: usize = 256;

type Question = (SubmittedPod, oneshot::Sender<Result<Observed>>);

/// A provider, as all of a node's pods share it.
pub(crate) struct Poller {
    pub(super) provider: Arc<dyn PodProvider>,
    pub(super) calls: Semaphore,
    pub(super) deletions: Semaphore,
    /// Each pod asks one question at a time, which bounds the queue.
    questions: mpsc::UnboundedSender<Question>,
    epoch: Instant,
    _task: AbortOnDropHandle<()>,
}

impl Poller {
    pub fn new(shared: &Shared, provider: Arc<dyn PodProvider>) -> Self {
        let (questions, queue) = mpsc::unbounded_channel();
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(serve(Arc::clone(&provider), queue, shared.backend_timeout))),
            provider,
            calls: Semaphore::new(PARALLEL_CALLS),
            deletions: Semaphore::new(PARALLEL_DELETIONS),
            questions,
            epoch: Instant::now(),
        }
    }

    /// The next moment at which every pod with this period asks, so that their questions travel together.
    pub(super) fn next_round(&self, period: Duration) -> Instant {
        let period = period.as_nanos().max(1);
        self.epoch + Duration::from_nanos_u128((self.epoch.elapsed().as_nanos() / period + 1) * period)
    }

    pub(super) async fn status(&self, pod: SubmittedPod) -> Result<Observed> {
        let (reply, answer) = oneshot::channel();
        // If the queue is closed, so is the reply.
        let _ = self.questions.send((pod, reply));
        answer.await.unwrap_or_else(|_| Err(Error::Unavailable("the node is stopping".into())))
    }
}

/// A call that panics has an unknown outcome, like one that gets no answer.
pub(super) async fn guarded<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(call).catch_unwind().await.unwrap_or_else(|_| Err(panicked()))
}

fn panicked() -> Error {
    Error::Unavailable("the provider panicked".into())
}

async fn serve(provider: Arc<dyn PodProvider>, queue: mpsc::UnboundedReceiver<Question>, timeout: Duration) {
    let batches = stream::unfold(queue, async |mut queue| {
        let first = queue.recv().await?;
        // The other pods of this round have been woken and are about to ask.
        tokio::task::yield_now().await;
        let rest = std::iter::from_fn(|| queue.try_recv().ok());
        Some((std::iter::once(first).chain(rest).take(BATCH).collect(), queue))
    });
    batches.for_each_concurrent(PARALLEL_BATCHES, |batch| answer(&*provider, batch, timeout)).await;
}

async fn answer(provider: &dyn PodProvider, batch: Vec<Question>, timeout: Duration) {
    let mut parts = vec![batch];
    while let Some(part) = parts.pop() {
        let (pods, replies): (Vec<_>, Vec<_>) = part.into_iter().unzip();
        let answers = within(timeout, guarded(provider.status(&pods))).await;
        // A pod that trips the provider would otherwise cost all the others their status, in every round.
        if pods.len() > 1 && answers.as_ref().is_err_and(|error| *error == panicked()) {
            let mut part: Vec<_> = pods.into_iter().zip(replies).collect();
            parts.extend([part.split_off(part.len() / 2), part]);
            continue;
        }
        let mut answers: Result<HashMap<PodUid, Observed>> = answers.map(HashMap::from_iter);
        for (submitted, reply) in pods.iter().zip(replies) {
            let answer = answers.as_mut().map(|all| all.remove(submitted.pod.uid()).unwrap_or(Observed::Unknown));
            // The pod may have stopped listening.
            let _ = reply.send(answer.map_err(|error| error.clone()));
        }
    }
}
