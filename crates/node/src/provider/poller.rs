//! Gathers the pods' questions to a provider into batches.

use std::{collections::HashMap, sync::Arc, time::Duration};

use ferrolet_backend::{Error, Observed, PodExt, PodProvider, Result, SubmittedPod};
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::shared::{Shared, within};

/// The most pods in one call for statuses.
const BATCH: usize = 500;
/// The most calls to create, update or delete at one time.
const PARALLEL_CALLS: usize = 32;

type Question = (SubmittedPod, oneshot::Sender<Result<Observed>>);

/// A provider, as all of a node's pods share it.
pub(crate) struct Poller {
    pub provider: Arc<dyn PodProvider>,
    pub calls: Semaphore,
    /// Each pod asks one question at a time, which bounds the queue.
    questions: mpsc::UnboundedSender<Question>,
    epoch: Instant,
    period: Duration,
    _task: AbortOnDropHandle<()>,
}

impl Poller {
    pub fn new(shared: &Shared, provider: Arc<dyn PodProvider>) -> Self {
        let (questions, queue) = mpsc::unbounded_channel();
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(answer(Arc::clone(&provider), queue, shared.backend_timeout))),
            provider,
            calls: Semaphore::new(PARALLEL_CALLS),
            questions,
            epoch: Instant::now(),
            period: if shared.capabilities().notifies { shared.resync_period } else { shared.poll_period },
        }
    }

    /// The next moment at which every pod asks, so that their questions travel together.
    pub fn next_round(&self) -> Instant {
        let into_round = self.epoch.elapsed().as_nanos() % self.period.as_nanos().max(1);
        Instant::now() + (self.period - Duration::from_nanos_u128(into_round))
    }

    pub async fn status(&self, pod: SubmittedPod) -> Result<Observed> {
        let (reply, answer) = oneshot::channel();
        // If the queue is closed, so is the reply.
        let _ = self.questions.send((pod, reply));
        answer.await.unwrap_or_else(|_| Err(Error::Unavailable("the provider failed".into())))
    }
}

async fn answer(provider: Arc<dyn PodProvider>, mut queue: mpsc::UnboundedReceiver<Question>, timeout: Duration) {
    while let Some(first) = queue.recv().await {
        // The other pods of this round have been woken and are about to ask.
        tokio::task::yield_now().await;
        let rest = std::iter::from_fn(|| queue.try_recv().ok());
        let (pods, replies): (Vec<_>, Vec<_>) = std::iter::once(first).chain(rest).take(BATCH).unzip();
        let provider = Arc::clone(&provider);
        // A task of its own, so that a panic in the provider costs this batch only.
        let batch = tokio::spawn(async move {
            let mut answers: Result<HashMap<_, _>> =
                within(timeout, provider.status(&pods)).await.map(HashMap::from_iter);
            for (submitted, reply) in pods.iter().zip(replies) {
                let answer =
                    answers.as_mut().map(|answers| answers.remove(submitted.pod.uid()).unwrap_or(Observed::Unknown));
                // The pod may have stopped listening.
                let _ = reply.send(answer.map_err(|error| error.clone()));
            }
        });
        if AbortOnDropHandle::new(batch).await.is_err() {
            tracing::error!("the provider panicked when asked for statuses");
        }
    }
}
