//! Drives one pod on a provider. The [`Courier`] talks to the provider, one call at a time, while [`attend`] listens
//! for wishes and publishes what is known, so that neither waits for the other.

mod courier;
mod poller;
mod supplies;
mod withdrawal;

use std::sync::Arc;

use courier::Courier;
use ferrolet_api::Subject;
use ferrolet_backend::{Feature, PodExt, api::Pod};
use ferrolet_rules::{
    provided::{Provided, Submission},
    status::is_terminal,
    stop::Stop,
};
pub(crate) use poller::Poller;
use tokio::sync::watch;

use crate::pod::{Arrival, Tenancy};

/// What the two halves share.
struct Board {
    known: Provided,
    /// Why the pod has not been submitted, as a reason and a message.
    obstacle: Option<(String, String)>,
    stop: Option<Stop>,
    /// Whether the provider is known to hold nothing of the pod any more.
    withdrawn: bool,
}

/// Returns when the provider has let go of the pod, and its source has too.
pub(crate) async fn drive(poller: &Poller, mut tenancy: Tenancy, arrival: Arrival) {
    let board = watch::Sender::new(recall(&mut tenancy, arrival));
    let courier = Courier {
        shared: Arc::clone(&tenancy.shared),
        cell: Arc::clone(&tenancy.cell),
        poller,
        pod: tenancy.pod.subscribe(),
        board: &board,
    };
    let errands = async {
        courier.keep().await;
        courier.wait_for_withdrawal().await;
        Box::pin(courier.withdraw()).await;
    };
    tokio::join!(attend(&mut tenancy, &board), errands);
}

fn recall(tenancy: &mut Tenancy, arrival: Arrival) -> Board {
    let orders = tenancy.refresh();
    let submission = if arrival.seen || arrival.predates_agent { Submission::Maybe } else { Submission::No };
    let mut known = Provided::new(&orders.pod, submission, &tenancy.shared.capabilities().features);
    if orders.pod.status.as_ref().is_some_and(is_terminal) && !known.is_running() {
        known.end(tenancy.shared.clock.now().wall);
    }
    Board { known, obstacle: None, stop: orders.stop, withdrawn: false }
}

async fn attend(tenancy: &mut Tenancy, board: &watch::Sender<Board>) {
    let mut changes = board.subscribe();
    let capabilities = Arc::clone(tenancy.shared.capabilities());
    loop {
        {
            let earlier = tenancy.granted();
            let orders = tenancy.refresh();
            if let Some(stop) = &orders.stop {
                tenancy.mark_leaving();
                board.send_if_modified(|board| {
                    stop.failure.iter().for_each(|failure| board.known.fail(failure.clone()));
                    board.stop.replace(stop.clone()).as_ref() != Some(stop)
                });
            }
            let board = changes.borrow_and_update();
            let out_of_reach =
                board.known.submission != Submission::No && !capabilities.features.contains(&Feature::Updates);
            if out_of_reach && !images(&earlier).eq(images(&orders.pod)) {
                let message = "the provider cannot change a pod that it has taken, so the old image stays";
                tenancy.shared.recorder.warning(&Subject::pod(&orders.pod), "ProviderUpdateFailed", message);
            }
            let view = board.known.view(&orders.pod, &capabilities.runtime_name, board.obstacle.as_ref());
            tenancy.publish(&view, board.obstacle.as_ref(), board.withdrawn);
            if board.withdrawn && orders.stop.is_some_and(|stop| stop.forget) {
                return;
            }
        }
        tokio::select! {
            () = tenancy.changed() => {}
            _ = changes.changed() => {}
        }
    }
}

fn images(pod: &Pod) -> impl Iterator<Item = &Option<String>> {
    pod.declared_containers().map(|container| &container.image)
}
