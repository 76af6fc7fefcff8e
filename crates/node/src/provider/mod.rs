//! Drives one pod on a provider. One half talks to the provider, one call at a time; the other listens for wishes and
//! publishes what is known, so that neither waits for the other.

mod poller;
mod supplies;

use std::sync::Arc;

use ferrolet_api::Subject;
use ferrolet_backend::{Error, Observed, ResolvedPod, Result, SubmittedPod, api::Pod};
use ferrolet_rules::{
    provided::{Provided, Submission},
    status::is_terminal,
    stop::{Failure, Stop},
    time::Backoff,
};
pub(crate) use poller::Poller;
use supplies::Supplies;
use tokio::{
    sync::watch,
    time::{sleep, sleep_until, timeout},
};

use crate::{
    clock::jittered,
    pod::{Arrival, Tenancy},
    pods::PodCell,
    shared::{Shared, within},
};

/// What the two halves share.
struct Board {
    known: Provided,
    /// Why the pod has not been submitted, as a reason and a message.
    obstacle: Option<(String, String)>,
    stop: Option<Stop>,
    /// Whether the provider is known to hold nothing of the pod any more.
    withdrawn: bool,
}

struct Courier<'a> {
    shared: Arc<Shared>,
    cell: Arc<PodCell>,
    poller: &'a Poller,
    pod: watch::Receiver<Arc<Pod>>,
    board: &'a watch::Sender<Board>,
}

/// Returns when the provider has let go of the pod, and its source has too.
pub(crate) async fn drive(poller: &Poller, mut tenancy: Tenancy, arrival: Arrival) {
    let orders = tenancy.refresh();
    let submission = if arrival.seen || arrival.predates_agent { Submission::Maybe } else { Submission::No };
    let mut known = Provided::new(&orders.pod, submission);
    if orders.pod.status.as_ref().is_some_and(is_terminal) && !known.is_running() {
        known.end(tenancy.shared.clock.now().wall);
    }
    let board = watch::Sender::new(Board { known, obstacle: None, stop: orders.stop, withdrawn: false });
    let courier = Courier {
        shared: Arc::clone(&tenancy.shared),
        cell: Arc::clone(&tenancy.cell),
        poller,
        pod: tenancy.pod.subscribe(),
        board: &board,
    };
    tokio::join!(attend(tenancy, &board), courier.run());
}

async fn attend(mut tenancy: Tenancy, board: &watch::Sender<Board>) {
    let mut changes = board.subscribe();
    loop {
        let orders = tenancy.refresh();
        if let Some(stop) = &orders.stop {
            tenancy.mark_leaving();
            board.send_if_modified(|board| {
                stop.failure.iter().for_each(|failure| board.known.fail(failure.clone()));
                board.stop.replace(stop.clone()).as_ref() != Some(stop)
            });
        }
        {
            let (board, capabilities) = (changes.borrow_and_update(), Arc::clone(tenancy.shared.capabilities()));
            let view = board.known.view(&orders.pod, &capabilities.runtime_name, board.obstacle.as_ref());
            tenancy.publish(&view, board.obstacle.as_ref(), board.withdrawn);
            if board.withdrawn && orders.stop.is_some_and(|stop| stop.forget) {
                return;
            }
        }
        drop(orders.pod);
        tokio::select! {
            () = tenancy.changed() => {}
            _ = changes.changed() => {}
        }
    }
}

impl Courier<'_> {
    async fn run(self) {
        self.keep().await;
        // A pod that ended by itself stays with the provider, for its logs, until it is deleted.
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
        Box::pin(self.withdraw()).await;
    }

    /// Submits the pod and follows it, until it ends or is to stop.
    async fn keep(&self) {
        let mut supplies = None;
        let mut failures = 0;
        let mut updates = true;
        while self.is_wanted() {
            if updates || self.submission() != Submission::Yes {
                supplies.get_or_insert_with(|| Supplies::new(&self.shared, self.pod.clone()));
            } else {
                supplies = None;
            }
            match (self.submission(), &mut supplies) {
                (Submission::No, Some(supplies)) => {
                    if !Box::pin(self.submit(supplies)).await {
                        failures += 1;
                        self.unless_stopped(timeout(jittered(Backoff::STEP.after(failures)), supplies.changed())).await;
                    }
                }
                (_, supplies) => drop(self.unless_stopped(self.follow(supplies.as_mut(), &mut updates)).await),
            }
        }
    }

    /// Asks for the status, then waits for a reason to ask again, delivering changes meanwhile.
    async fn follow(&self, supplies: Option<&mut Supplies>, updates: &mut bool) {
        let answer = self.poller.status(self.submitted()).await;
        let (pod, now, answered) = (self.pod(), self.shared.clock.now(), answer.is_ok());
        self.board.send_modify(|board| match answer {
            Ok(observed) => {
                board.obstacle.take_if(|_| matches!(observed, Observed::Present(_)));
                board.known.observe(&pod, observed, now);
            }
            Err(error) => {
                tracing::debug!(pod = %self.cell.id, %error, "the provider gave no status");
                board.known.outage();
            }
        });
        drop(pod);
        let settled = self.submission() == Submission::Yes;
        if self.submission() == Submission::No || !self.is_wanted() {
            return;
        }
        let again_at = self.poller.next_round();
        let again_at = if answered && settled { again_at } else { again_at.min(now.instant + self.shared.poll_period) };
        let ask_again = async {
            tokio::select! {
                () = sleep_until(again_at) => {}
                () = self.cell.hint.notified() => {}
                () = self.cell.recovered.notified() => {}
            }
        };
        let Some(supplies) = supplies.filter(|_| settled) else { return ask_again.await };
        tokio::select! {
            () = ask_again => {}
            () = supplies.changed() => *updates = Box::pin(self.update(supplies)).await,
        }
    }

    /// One try at handing the pod over. Once the provider has been called, the call runs to its end.
    async fn submit(&self, supplies: &mut Supplies) -> bool {
        let prepared = async { Ok((self.resolve(supplies).await?, self.poller.calls.acquire().await)) };
        let (resolved, _turn) = match self.unless_stopped(prepared).await {
            None => return false,
            Some(Ok(prepared)) => prepared,
            Some(Err(error)) => return self.stumble("Failed", error),
        };
        self.board.send_modify(|board| board.known.submission = Submission::Maybe);
        let _agent_stays = self.shared.creating.read().await;
        match self.shared.ask(self.poller.provider.create(&resolved)).await {
            Ok(handle) => {
                self.board.send_modify(|board| {
                    (board.known.submission, board.known.handle, board.obstacle) = (Submission::Yes, handle, None)
                });
                self.shared.recorder.normal(&self.subject(), "ProviderCreateSuccess", "The provider took the pod");
                true
            }
            Err(error) => self.stumble("ProviderCreateFailed", error),
        }
    }

    async fn resolve(&self, supplies: &mut Supplies) -> Result<ResolvedPod> {
        if self.board.borrow().known.ips.is_empty() {
            let ips = self.shared.ask(self.poller.provider.reserve(&self.pod())).await?;
            self.board.send_modify(|board| board.known.ips = ips);
        }
        let ips = self.board.borrow().known.ips.clone();
        supplies.gather(&self.shared, &ips).await
    }

    /// Shows why a submission failed. Only a refusal ends the pod.
    fn stumble(&self, event: &str, error: Error) -> bool {
        self.shared.recorder.warning(&self.subject(), event, error.to_string());
        self.board.send_modify(|board| match error {
            Error::Rejected { reason, message } => {
                board.known.fail(Failure::new(reason, message));
                board.known.end(self.shared.clock.now().wall);
            }
            Error::Failed { reason: Some(reason), message } => board.obstacle = Some((reason.into(), message)),
            other => board.obstacle = Some(("ProviderFailed".into(), other.to_string())),
        });
        false
    }

    /// Delivers a change, and says whether the provider takes changes at all.
    async fn update(&self, supplies: &mut Supplies) -> bool {
        let ips = self.board.borrow().known.ips.clone();
        let delivery = async {
            let resolved = supplies.gather(&self.shared, &ips).await?;
            let _turn = self.poller.calls.acquire().await;
            self.shared.ask(self.poller.provider.update(&resolved)).await
        };
        match delivery.await {
            Ok(()) => supplies.delivered(),
            Err(Error::Unsupported) => {
                self.shared.recorder.warning(
                    &self.subject(),
                    "ProviderUpdateFailed",
                    "the provider cannot change a pod that it has taken",
                );
                return false;
            }
            Err(error) => {
                self.shared.recorder.warning(&self.subject(), "ProviderUpdateFailed", error.to_string());
                supplies.undelivered();
            }
        }
        true
    }

    /// Deletes the pod from the provider, however long that takes.
    async fn withdraw(&self) {
        let mut failures = 0;
        // Even a pod that was never submitted is deleted: it may have addresses reserved, or a call still on its way.
        loop {
            let grace = self.board.borrow().stop.as_ref().map(|stop| stop.grace).unwrap_or_default();
            let submitted = self.submitted();
            let mut board = self.board.subscribe();
            let deletion = within(grace + self.shared.backend_timeout, self.poller.provider.delete(&submitted, grace));
            let hurried = async {
                board.wait_for(|board| board.stop.as_ref().is_some_and(|stop| stop.grace < grace)).await.is_ok()
            };
            match tokio::select! { outcome = deletion => outcome, _ = hurried => continue } {
                Ok(()) | Err(Error::NotFound(_)) => break,
                Err(error) => self.shared.recorder.warning(&self.subject(), "ProviderDeleteFailed", error.to_string()),
            }
            failures += 1;
            sleep(jittered(Backoff::STEP.after(failures))).await;
        }
        // The provider may still be able to say how the containers ended.
        let running = self.board.borrow().known.is_running();
        let last_word = if running { self.poller.status(self.submitted()).await.ok() } else { None };
        self.board.send_modify(|board| {
            if let Some(Observed::Present(present)) = last_word {
                board.known.take(&self.pod(), present);
            }
            board.known.end(self.shared.clock.now().wall);
            board.withdrawn = true;
        });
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

    fn submitted(&self) -> SubmittedPod {
        SubmittedPod { pod: self.pod(), handle: self.board.borrow().known.handle.clone() }
    }

    fn pod(&self) -> Arc<Pod> {
        Arc::clone(&self.pod.borrow())
    }

    fn subject(&self) -> Subject {
        Subject::pod(&self.pod.borrow())
    }
}
