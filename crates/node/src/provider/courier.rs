//! Submitting a pod to the provider exactly once, and following it there.

use std::{net::IpAddr, sync::Arc};

use ferrolet_api::Subject;
use ferrolet_backend::{Error, Feature, Observed, Result, SubmittedPod, api::Pod};
use ferrolet_rules::{provided::Submission, stop::Failure, time::Backoff};
use futures_util::future::OptionFuture;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{Board, Poller, poller::guarded, supplies::Supplies};
use crate::{clock::jittered, pods::PodCell, shared::Shared};

/// The reason of a pod that waits for its provider, as under virtual-kubelet.
const PROVIDER_FAILED: &str = "ProviderFailed";
const CREATE_FAILED: &str = "ProviderCreateFailed";

/// What a submission that failed is waiting for.
#[derive(PartialEq)]
enum Awaited {
    Provider,
    /// Something that the pod refers to, whose arrival cuts the wait short.
    Supplies,
}

/// The half of a pod's task that calls the provider.
pub(super) struct Courier<'a> {
    pub shared: Arc<Shared>,
    pub cell: Arc<PodCell>,
    pub poller: &'a Poller,
    pub pod: watch::Receiver<Arc<Pod>>,
    pub board: &'a watch::Sender<Board>,
}

impl Courier<'_> {
    /// Submits the pod and follows it, until it ends or is to stop.
    pub async fn keep(&self) {
        let takes_updates = self.shared.capabilities().features.contains(&Feature::Updates);
        let open_supplies = || Box::new(Supplies::new(&self.shared, self.pod.clone()));
        let (mut supplies, mut failures) = (None, 0);
        while self.is_wanted() {
            if self.submission() == Submission::No {
                let supplies = supplies.get_or_insert_with(open_supplies);
                if let Err(awaited) = Box::pin(self.submit(supplies)).await {
                    failures += 1;
                    let again_at = Instant::now() + jittered(Backoff::STEP.after(failures));
                    self.rest(again_at, (awaited == Awaited::Supplies).then_some(supplies)).await;
                }
                continue;
            }
            let Some(Some(again_at)) = self.unless_stopped(self.look()).await else { continue };
            if self.submission() != Submission::Yes {
                self.rest(again_at, None).await;
            } else if takes_updates {
                let supplies = supplies.get_or_insert_with(open_supplies);
                supplies.forget_variables();
                if self.rest(again_at, Some(supplies)).await {
                    self.unless_stopped(Box::pin(self.update(supplies))).await;
                }
            } else {
                supplies = None;
                self.rest(again_at, None).await;
            }
        }
    }

    /// Asks for the pod's status, and says when to ask again, if there is nothing else to do by then.
    async fn look(&self) -> Option<Instant> {
        let answer = self.poller.status(self.submitted()).await.and_then(|observed| {
            // Only a healthy provider's ignorance counts towards absence.
            let problem = (observed == Observed::Unknown).then(|| self.shared.view().runtime_problem.clone());
            problem.flatten().map_or(Ok(observed), |problem| Err(Error::Unavailable(problem)))
        });
        let (pod, now, present) = (self.pod(), self.shared.clock.now(), matches!(answer, Ok(Observed::Present(_))));
        self.board.send_if_modified(|board| match answer {
            Ok(observed) => board.obstacle.take_if(|_| present).is_some() | board.known.observe(&pod, observed, now),
            Err(error) => {
                board.known.outage();
                let unexplained = board.known.submission != Submission::Yes && board.obstacle.is_none();
                if unexplained {
                    board.obstacle = Some((PROVIDER_FAILED.into(), error.to_string()));
                }
                unexplained
            }
        });
        if self.board.borrow().known.misses_a_restart(&pod) {
            self.warn("NotRestarted", "the provider does not restart containers, so the pod ends despite its policy");
        }
        // A provider that notifies is only trusted to do so about a pod that it has shown.
        let notifies = present && self.shared.capabilities().notifies;
        let period = if notifies { self.shared.resync_period } else { self.shared.poll_period };
        (self.is_wanted() && self.submission() != Submission::No).then(|| self.poller.next_round(period))
    }

    /// Waits for a reason to act again. True if that is a change in the supplies.
    async fn rest(&self, until: Instant, supplies: Option<&mut Supplies>) -> bool {
        let reason = async {
            tokio::select! {
                // A flood of hints must not keep a token from being renewed.
                biased;
                Some(()) = OptionFuture::from(supplies.map(|supplies| Box::pin(supplies.changed()))) => true,
                () = sleep_until(until) => false,
                () = self.cell.hint.notified(), if self.submission() == Submission::Yes => false,
                () = self.cell.recovered.notified() => false,
            }
        };
        self.unless_stopped(reason).await == Some(true)
    }

    /// One try at handing the pod over. Once the provider has been called, the call runs to its end.
    async fn submit(&self, supplies: &mut Supplies) -> Result<(), Awaited> {
        let prepared = async {
            let ips = self.addresses().await.map_err(|error| self.stumble(CREATE_FAILED, error, Awaited::Provider))?;
            let (resolved, problem) = supplies.gather(&self.shared, &ips).await;
            problem.map_or(Ok(()), |error| Err(self.stumble("Failed", error, Awaited::Supplies)))?;
            Ok((resolved, self.poller.calls.acquire().await, self.shared.creating.read().await))
        };
        let (resolved, _turn, _agent_stays) = self.unless_stopped(prepared).await.ok_or(Awaited::Provider)??;
        self.board.send_if_modified(|board| {
            board.known.submission = Submission::Maybe;
            false
        });
        // Whatever the answer, this is the version that the provider may hold.
        supplies.delivered(&resolved);
        let handle = self.call(self.poller.provider.create(&resolved)).await;
        let handle = handle.map_err(|error| self.stumble(CREATE_FAILED, error, Awaited::Provider))?;
        self.board.send_modify(|board| {
            board.known.accept(handle, Instant::now());
            board.obstacle = None;
        });
        self.shared.recorder.normal(&self.subject(), "ProviderCreateSuccess", "The provider took the pod");
        Ok(())
    }

    /// The pod's own addresses, which are reserved if it has none yet.
    async fn addresses(&self) -> Result<Vec<IpAddr>> {
        let mut ips = self.board.borrow().known.ips.clone();
        if ips.is_empty() {
            ips = self.call(self.poller.provider.reserve(&self.pod())).await?;
            self.board.send_if_modified(|board| {
                board.known.ips.clone_from(&ips);
                !ips.is_empty()
            });
        }
        Ok(ips)
    }

    /// Shows why a submission failed. Only a refusal ends the pod.
    fn stumble(&self, event: &str, error: Error, awaited: Awaited) -> Awaited {
        self.warn(event, error.to_string());
        self.board.send_modify(|board| match error {
            Error::Rejected { reason, message } => {
                board.known.fail(Failure::new(reason, message));
                board.known.end(self.shared.clock.now().wall);
            }
            Error::Failed { reason: Some(reason), message } => board.obstacle = Some((reason.into(), message)),
            other => board.obstacle = Some((PROVIDER_FAILED.into(), other.to_string())),
        });
        awaited
    }

    /// Delivers what has changed. One source that is missing does not hold up the others, or a token.
    async fn update(&self, supplies: &mut Supplies) {
        let ips = self.board.borrow().known.ips.clone();
        let (resolved, problem) = supplies.gather(&self.shared, &ips).await;
        if let Some(problem) = problem {
            self.warn("Failed", problem.to_string());
        }
        if supplies.is_delivered(&resolved) {
            return;
        }
        let _turn = self.poller.calls.acquire().await;
        match self.call(self.poller.provider.update(&resolved)).await {
            Ok(()) => supplies.delivered(&resolved),
            Err(error) => {
                self.warn("ProviderUpdateFailed", error.to_string());
                supplies.undelivered();
            }
        }
    }

    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.shared.ask(guarded(call)).await
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut board = self.board.subscribe();
        tokio::select! {
            biased;
            _ = async { board.wait_for(|board| board.stop.is_some()).await.is_ok() } => None,
            outcome = work => Some(outcome),
        }
    }

    fn is_wanted(&self) -> bool {
        let board = self.board.borrow();
        board.stop.is_none() && !board.known.is_ended()
    }

    fn submission(&self) -> Submission {
        self.board.borrow().known.submission
    }

    pub fn submitted(&self) -> SubmittedPod {
        SubmittedPod { pod: self.pod(), handle: self.board.borrow().known.handle.clone() }
    }

    pub fn pod(&self) -> Arc<Pod> {
        Arc::clone(&self.pod.borrow())
    }

    pub fn warn(&self, reason: &str, message: impl Into<String>) {
        self.shared.recorder.warning(&self.subject(), reason, message.into());
    }

    fn subject(&self) -> Subject {
        Subject::pod(&self.pod.borrow())
    }
}
