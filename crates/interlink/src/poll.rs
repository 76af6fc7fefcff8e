//! Getting a fresh report on each pod, from plugins that may answer for only the first, or repeat an old answer.

use std::collections::BTreeMap;

use ferrolet_backend::{PodExt, api::Pod};
use futures_util::future::join_all;
use http::Method;

use crate::{
    Interlink, Mode,
    client::{Failure, encode},
    report::Report,
    submission::mention,
};

/// How many pods are asked about at once, when each needs a call of its own.
const PARALLEL: usize = 8;

impl Interlink {
    /// One call. A plugin that does not know the first pod may answer 404.
    pub(crate) async fn ask(&self, pods: &[&Pod]) -> Result<Vec<Report>, Failure> {
        let body = encode(&pods.iter().map(|pod| mention(pod)).collect::<Vec<_>>());
        match self.client.call(Method::GET, "/status", body).await {
            Ok((_, reply)) => serde_json::from_slice(&reply)
                .map(Option::unwrap_or_default)
                .map_err(|error| Failure::unreadable(&error)),
            Err(failure) if failure.code() == Some(404) => Ok(Vec::new()),
            Err(failure) => Err(failure),
        }
    }

    /// The reports by UID. Pods that come first are the first to be asked about singly.
    pub(crate) async fn poll(&self, pods: &[&Pod]) -> Result<BTreeMap<String, Report>, Failure> {
        let mut reports = self.ask_together(pods).await?;
        let missing: Vec<&Pod> = pods.iter().copied().filter(|pod| !reports.contains_key(pod.uid())).collect();
        let mut refusal = None;
        for group in missing.chunks(PARALLEL) {
            let mut replayed = false;
            for (pod, answer) in group.iter().zip(join_all(group.chunks(1).map(|pod| self.ask(pod))).await) {
                match answer {
                    Ok(answer) => {
                        replayed |= answer.iter().any(|report| report.uid != pod.uid());
                        reports.extend(by_uid(answer));
                    }
                    Err(failure) if failure.code() == Some(500) => refusal = Some(failure),
                    Err(failure) => return Err(failure),
                }
            }
            // A 500 is either an outage or a plugin that trips over one pod. Only a report on another pod tells which.
            if replayed || (refusal.is_some() && reports.is_empty()) {
                break;
            }
        }
        refusal.filter(|_| reports.is_empty()).map_or(Ok(reports), Err)
    }

    async fn ask_together(&self, pods: &[&Pod]) -> Result<BTreeMap<String, Report>, Failure> {
        let [_, .., last] = pods else { return Ok(BTreeMap::new()) };
        // An API server fills the gaps in its plugin's answer from a cache. With the last pod dropped from that, a report
        // on it shows that the plugin went past the first.
        let cached = self.settings.mode == Mode::Api;
        if cached {
            self.client.call(Method::POST, "/updateCache", last.uid().into()).await?;
        }
        match self.ask(pods).await {
            Ok(answer) if cached && answer.iter().all(|report| report.uid != last.uid()) => Ok(BTreeMap::new()),
            Ok(answer) => Ok(by_uid(answer).collect()),
            Err(failure) if failure.code() == Some(500) => Ok(BTreeMap::new()),
            Err(failure) => Err(failure),
        }
    }
}

fn by_uid(reports: Vec<Report>) -> impl Iterator<Item = (String, Report)> {
    reports.into_iter().map(|report| (report.uid.clone(), report))
}
