//! Letting a pod in, making it wait, or refusing it.

use std::{sync::Arc, time::Duration};

use ferrolet_api::Subject;
use ferrolet_backend::{Error, PodExt, api::Pod};
use ferrolet_heartbeat::NodeView;
use ferrolet_rules::{
    admission::{Charge, Fit, Rejection, check_placement, check_pressure, check_support},
    resize::recall_allocation,
    resources::amounts,
    status::{is_terminal, unadmitted},
    stop::Failure,
};

use super::Arrival;
use crate::{
    pods::{PodCell, Report, Wish},
    shared::{Shared, as_host},
};

/// How often a backend that has put a pod off is asked again.
const ASK_AGAIN: Duration = Duration::from_secs(30);

enum Verdict {
    Admitted,
    /// What it needs is about to be given back.
    Late,
    /// The backend will not have it for now.
    PutOff(String),
    Rejected(Rejection),
}

/// Whether the pod is only here to be taken down.
fn is_over(wish: &Wish) -> bool {
    wish.removed
        || wish.eviction.is_some()
        || wish.pod.metadata.deletion_timestamp.is_some()
        || wish.pod.status.as_ref().is_some_and(is_terminal)
}

/// Charges a pod that was seen before, or a new one that is welcome as things stand.
pub(super) fn at_once(shared: &Shared, cell: &PodCell, arrival: Arrival) {
    let wish = cell.wish.borrow().clone();
    if wish.pod.status.as_ref().is_some_and(is_terminal) {
        return;
    }
    if arrival.seen {
        let mut ledger = shared.ledger.lock();
        ledger.charge(cell.id.uid.clone(), Charge::of(recall_allocation(&wish.pod).as_ref().unwrap_or(&wish.pod)));
        if is_over(&wish) {
            ledger.mark_leaving(&cell.id.uid);
        }
    } else if !is_over(&wish) {
        judge(shared, &wish.pod, &shared.view());
    }
}

/// Waits until the pod is to be driven, which a deleted one is too. False if it is refused.
pub(super) async fn wait(shared: &Shared, cell: &PodCell) -> bool {
    let (mut wishes, mut room) = (cell.wish.subscribe(), shared.room.subscribe());
    let mut views = shared.node.view();
    loop {
        let wish = wishes.borrow_and_update().clone();
        if is_over(&wish) || shared.ledger.lock().holds(&cell.id.uid) {
            return true;
        }
        let mut verdict = judge(shared, &wish.pod, &shared.view());
        if let Verdict::Rejected(_) = verdict {
            // The scheduler may have acted on a label or a resource that has not reached us yet.
            let fresh = tokio::select! {
                biased;
                _ = wishes.changed() => continue,
                fresh = shared.node.fresh_view() => fresh.unwrap_or_else(|| shared.view()),
            };
            verdict = judge(shared, &wish.pod, &fresh);
        }
        match verdict {
            Verdict::Admitted => return true,
            Verdict::Late => {}
            Verdict::PutOff(message) => show(shared, cell, "NotAdmitted", &message, false),
            Verdict::Rejected(Rejection { reason, message }) => {
                show(shared, cell, &reason, &message, true);
                return false;
            }
        }
        tokio::select! {
            _ = wishes.changed() => {}
            _ = room.changed() => {}
            Ok(()) = views.changed() => {}
            () = tokio::time::sleep(ASK_AGAIN) => {}
        }
    }
}

fn judge(shared: &Shared, pod: &Pod, node: &NodeView) -> Verdict {
    // The backend goes first: a pod that it puts off would otherwise be failed, and made again, over and over.
    match shared.backend.admit(pod) {
        Ok(()) => {}
        Err(Error::Rejected { reason, message }) => return Verdict::Rejected(Rejection { reason, message }),
        Err(other) => return Verdict::PutOff(other.to_string()),
    }
    let checks = check_pressure(pod, node.pressure)
        .and_then(|()| check_support(pod, &shared.capabilities().features))
        .and_then(|()| check_placement(pod, as_host(node)));
    if let Err(rejection) = checks {
        return Verdict::Rejected(rejection);
    }

    let charge = Charge::of(pod);
    let mut ledger = shared.ledger.lock();
    match ledger.fit(&charge, &amounts(&node.allocatable)) {
        Fit::Now => {
            ledger.charge(pod.uid().into(), charge);
            Verdict::Admitted
        }
        Fit::Soon => Verdict::Late,
        Fit::AfterPreempting(victims) => {
            drop(ledger);
            let failure =
                Failure { disruption: true, ..Failure::new("Preempting", "Preempted in order to admit critical pod") };
            victims.iter().for_each(|victim| shared.fail_pod(victim, failure.clone(), None));
            Verdict::Late
        }
        Fit::Never(rejection) => Verdict::Rejected(rejection),
    }
}

fn show(shared: &Shared, cell: &PodCell, reason: &str, message: &str, failed: bool) {
    let pod = cell.pod();
    let shown = if failed { format!("Pod was rejected: {message}") } else { message.to_owned() };
    let status = Some(Arc::new(unadmitted(&pod, reason, shown, failed, shared.clock.now().wall)));
    if cell.report.borrow().status != status {
        shared.recorder.warning(&Subject::pod(&pod), reason, message);
        cell.report.send_replace(Report { status, informed: true, finished: failed });
    }
}
