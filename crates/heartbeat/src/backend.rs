//! The loops that talk to the backend. Each has its own timer and one call in flight, so none delays another.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use ferrolet_backend::{Error, NodeBackend};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use crate::{
    jittered,
    rules::{Facts, Reading, node},
    state::State,
};

/// A backend that is unwell is asked again after an eighth of the time that it has been so, and no sooner than this. A
/// network that comes up just after the start is noticed at once, and a long outage costs no more than health does.
const SHORTEST_RETRY: Duration = Duration::from_millis(50);

pub(crate) async fn keep_pinging(state: &State, backend: &dyn NodeBackend) {
    let ask = || answer(state, backend.ping());
    keep_asking(state, "ping", ask, |facts| &mut facts.health, |health| health.network_problem.is_none()).await;
}

pub(crate) async fn keep_describing(state: &State, backend: &dyn NodeBackend) {
    let ask = || async { node::normalize(answer(state, backend.describe()).await?, &state.settings).map(Arc::new) };
    keep_asking(state, "describe", ask, |facts| &mut facts.description, |_| true).await;
}

async fn keep_asking<T, Answer: Future<Output = Result<T, String>>>(
    state: &State,
    question: &'static str,
    ask: impl Fn() -> Answer,
    reading: fn(&mut Facts) -> &mut Reading<T>,
    is_well: fn(&T) -> bool,
) {
    let settings = &state.settings;
    let mut refresh = state.refresh.subscribe();
    let (mut last_answer, mut unwell_since, mut failure) = (None::<Instant>, None, None);
    loop {
        let asked = Instant::now();
        let answer = Box::pin(ask()).await;
        let well = answer.as_ref().is_ok_and(is_well);
        match answer {
            Ok(value) => {
                if failure.take().is_some() {
                    info!(node = settings.name, question, "the backend answers again");
                }
                last_answer = Some(Instant::now());
                state.update_facts(|facts| *reading(facts) = Reading { value: Some(value), failure: None });
            }
            Err(cause) => {
                if failure.is_none() {
                    warn!(node = settings.name, question, cause, "the backend fails");
                }
                // The first cause stands. One that differed at each try would have the status written each time.
                let cause = failure.get_or_insert(cause);
                if last_answer.is_none_or(|last| last.elapsed() >= settings.backend_grace) {
                    state.update_facts(|facts| reading(facts).failure = Some(cause.clone()));
                }
            }
        }
        unwell_since = (!well).then(|| unwell_since.unwrap_or(asked));
        let soon = unwell_since.map_or(Duration::MAX, |since| (since.elapsed() / 8).max(SHORTEST_RETRY));
        let _ = timeout_at(asked + jittered(settings.ping_interval).min(soon), refresh.changed()).await;
    }
}

/// Tells the backend the pods' address ranges whenever they change, until it has taken them.
pub(crate) async fn keep_pod_cidrs(state: &State, backend: &dyn NodeBackend) {
    let mut on_server = state.on_server.subscribe();
    let mut wanted = state.settings.pod_cidrs.clone();
    let mut taken = Vec::new();
    loop {
        if let Some(cidrs) =
            on_server.borrow_and_update().node().and_then(|node| node.spec.as_ref()?.pod_cidrs.as_ref())
        {
            wanted.clone_from(cidrs);
        }
        if wanted == taken {
            let _ = on_server.changed().await;
        } else if let Err(cause) = answer(state, backend.set_pod_cidrs(&wanted)).await {
            warn!(node = state.settings.name, cause, "cannot give the backend the pod CIDRs; will try again");
            sleep(state.settings.ping_interval).await;
        } else {
            taken.clone_from(&wanted);
            // The network may have been waiting for exactly this.
            state.refresh.send_replace(());
        }
    }
}

async fn answer<T>(state: &State, call: impl Future<Output = Result<T, Error>>) -> Result<T, String> {
    let limit = state.settings.backend_timeout;
    let answer = timeout(limit, AssertUnwindSafe(call).catch_unwind()).await;
    let answer = answer.map_err(|_| format!("no answer within {limit:?}"))?;
    answer.map_err(|_| "the backend panicked")?.map_err(|error| error.to_string())
}
