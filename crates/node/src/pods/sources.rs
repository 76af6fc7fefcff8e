//! Follows the pod sources and what the backend holds, and brings each piece of news to the manager.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use ferrolet_backend::{Error, HeldPod};
use ferrolet_rules::time::Backoff;
use futures_util::{FutureExt, StreamExt, stream};

use super::manager::{Manager, News};
use crate::{StaticSource, clock::jittered, shared::Shared};

/// How long the other sources wait for the manifest files, whose running pods should be charged first.
const HEAD_START: Duration = Duration::from_secs(2);

pub(crate) async fn manage(shared: &Arc<Shared>, sources: Vec<StaticSource>) {
    shared.resolver.warm();
    // Recover first, then act: nothing is decided before the backend has said what it holds.
    let held = list_held(shared).await;
    if shared.node.view().wait_for(Option::is_some).await.is_err() {
        return;
    }
    let mut manager = Manager::new(shared, &sources);
    let mut sources: Vec<_> = sources.into_iter().map(|source| (source.name, (source.open)(&held))).collect();
    manager.hear(News::Held(held));
    for (name, source) in sources.iter_mut().filter(|(name, _)| *name == "file") {
        if let Ok(Some(pods)) = tokio::time::timeout(HEAD_START, source.next()).await {
            manager.hear(News::Static(name, pods));
        }
    }

    let sweeps = stream::repeat(()).then(async |()| {
        tokio::time::sleep(jittered(shared.resync_period)).await;
        News::Held(list_held(shared).await)
    });
    let statics = sources.into_iter().map(|(name, source)| source.map(move |pods| News::Static(name, pods)).boxed());
    let api = shared.client.iter().map(|client| {
        let changes = stream::once(registered(shared)).flat_map(|()| client.watch_pods(&shared.name));
        changes.map(|change| News::Api(Box::new(change))).boxed()
    });
    let mut news = stream::select_all(statics.chain(api).chain([sweeps.boxed()]).collect::<Vec<_>>());
    loop {
        tokio::select! {
            Some(news) = news.next() => manager.hear(news),
            () = manager.tend_tasks() => {}
        }
    }
}

/// Until the server's Node has been read, its labels, taints and resources are guesses, and no ground for a refusal.
async fn registered(shared: &Shared) {
    // An error means that the heartbeat is gone, and the node holds it.
    let _ = shared.node.view().wait_for(|view| view.as_ref().is_some_and(|view| view.uid.is_some())).await;
}

async fn list_held(shared: &Shared) -> Vec<HeldPod> {
    let mut failures = 0;
    loop {
        let held = AssertUnwindSafe(shared.backend.held()).catch_unwind();
        match shared.ask(held.map(|held| held.unwrap_or_else(|_| Err(Error::failed("the backend panicked"))))).await {
            Ok(held) => return held,
            Err(error) if failures == 0 => tracing::warn!(%error, "cannot list the backend's pods"),
            Err(_) => {}
        }
        failures += 1;
        tokio::time::sleep(jittered(Backoff::OUTAGE.after(failures))).await;
    }
}
