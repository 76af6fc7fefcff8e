//! The one task that owns a pod: it admits the pod, has it driven on the backend, and writes its status.

mod admit;
mod reporter;
mod tenancy;

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use ferrolet_backend::{ContainerRuntime, PodUid};
use futures_util::FutureExt;
pub(crate) use reporter::delete_object;
pub(crate) use tenancy::Tenancy;

use crate::{
    containers,
    pods::{PodCell, Published},
    provider,
    shared::Shared,
    trace,
};

/// How long a pod whose task panicked waits for a new one.
const PANIC_PAUSE: Duration = Duration::from_secs(10);

/// The backend, with what its level needs for the whole node.
#[derive(Clone)]
pub(crate) enum Driver {
    Containers(Arc<dyn ContainerRuntime>),
    Pods(Arc<provider::Poller>),
}

/// What was known of a pod when it arrived.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Arrival {
    /// It has a start time, or the backend holds something of it, so it is not admitted again.
    pub seen: bool,
    /// It existed before this agent did, so an earlier one may have acted on it without leaving a trace.
    pub predates_agent: bool,
}

/// How a pod's life in one task ends.
enum Parting {
    /// Nothing is left of it.
    Gone,
    /// Nothing is happening to it, as of this published version.
    Settled(Arc<Published>),
}

/// The pod's task, which gives the UID of a pod that has gone, and nothing for one that rests. The first try at
/// admission is made before this returns, so pods are judged in the caller's order.
pub(crate) fn task(
    shared: Arc<Shared>,
    driver: Driver,
    cell: Arc<PodCell>,
    mut arrival: Arrival,
) -> impl Future<Output = Option<PodUid>> {
    cell.trace.begin(&shared, arrival.seen);
    admit::at_once(&shared, &cell, arrival);
    async move {
        loop {
            let life = async {
                tokio::select! {
                    biased;
                    parting = live(&shared, &driver, &cell, arrival) => parting,
                    () = reporter::run(&shared, &cell) => Parting::Gone,
                    () = trace::tell(&shared, &cell) => Parting::Gone,
                }
            };
            match AssertUnwindSafe(life).catch_unwind().await.map_err(drop) {
                Ok(Parting::Gone) => return Some(cell.id.uid.clone()),
                Ok(Parting::Settled(version)) if shared.pods.rest(&cell, &version) => return None,
                Ok(Parting::Settled(_)) => tokio::task::yield_now().await,
                Err(()) => {
                    // A fault, perhaps in a backend, must not cost the node or the pod: start over as after a restart.
                    tracing::error!(pod = %cell.id, "a pod's task panicked and will be started again");
                    tokio::time::sleep(PANIC_PAUSE).await;
                }
            }
            cell.start_over();
            arrival.predates_agent = true;
        }
    }
}

/// Each phase is boxed, so that a pod holds the memory of the one that it is in.
async fn live(shared: &Arc<Shared>, driver: &Driver, cell: &Arc<PodCell>, arrival: Arrival) -> Parting {
    if !Box::pin(admit::wait(shared, cell)).await {
        cell.trace.refused();
        // An error means that the cell is gone, and this task holds it.
        let _ = cell.wish.subscribe().wait_for(|wish| wish.removed).await;
        return Parting::Gone;
    }
    cell.trace.admitted(shared);
    let tenancy = || Tenancy::new(Arc::clone(shared), Arc::clone(cell));
    match driver {
        Driver::Containers(runtime) => {
            containers::drive(Arc::clone(runtime), tenancy()).await.map_or(Parting::Gone, Parting::Settled)
        }
        Driver::Pods(poller) => {
            Box::pin(provider::drive(poller, tenancy(), arrival)).await;
            Parting::Gone
        }
    }
}
