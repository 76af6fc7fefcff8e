//! Submitting, following and cancelling jobs.

use std::time::Duration;

use ferrolet_backend::{
    Error, Observed, PodExt, PodProvider, PodUid, ResolvedPod, Result, SubmittedPod, Timestamp, api::Pod, async_trait,
};
use http::{Method, StatusCode};
use serde::Deserialize;
use tokio::time::Instant;

use crate::{
    Interlink, Mode, REFUSED,
    client::{Failure, encode},
    report::Sightings,
    submission,
};

/// How long a delete may fail for a pod that a healthy plugin does not know. It outlasts a replayed status.
const DELETE_PATIENCE: Duration = Duration::from_secs(15);

/// What is remembered about a pod until it is deleted. None of it need outlive the agent.
#[derive(Default)]
pub(crate) struct Memory {
    /// The last create cannot have reached the plugin.
    unsent: bool,
    sightings: Option<Sightings>,
    undeletable_since: Option<Instant>,
}

#[derive(Deserialize)]
struct Created {
    #[serde(rename = "PodJID")]
    job: String,
}

#[async_trait]
impl PodProvider for Interlink {
    async fn create(&self, resolved: &ResolvedPod) -> Result<Option<String>> {
        let (uid, body) = (resolved.pod.uid(), submission::body(self.settings.mode, resolved)?);
        self.memory.lock().remove(uid);
        if resolved.credentials.values().any(|logins| !logins.is_empty())
            && let Some(notifier) = self.notifier.lock().clone()
        {
            notifier.warn(
                uid,
                "ImagePullSecretsIgnored",
                "interLink cannot carry registry logins; the plugin uses its own",
            );
        }
        let (status, reply) = match self.client.call(Method::POST, "/create", body).await {
            Ok(reply) => reply,
            Err(failure) if matches!(failure.code(), Some(400 | 413 | 422)) => {
                return Err(Error::rejected(REFUSED, failure.to_string()));
            }
            Err(failure) => {
                if matches!(failure, Failure::NotSent(_)) || matches!(failure.code(), Some(401 | 403 | 429)) {
                    self.memory.lock().entry(uid.into()).or_default().unsent = true;
                }
                return Err(failure.into());
            }
        };
        match serde_json::from_slice(&reply) {
            Ok(Created { job }) => Ok(Some(job).filter(|job| !job.is_empty())),
            // An API server passes a plugin's 201 on with an error text for a body.
            Err(_) if status == StatusCode::CREATED => Ok(None),
            Err(error) => Err(Failure::unreadable(&error).into()),
        }
    }

    /// The protocol carries no grace period apart from the pod's own.
    async fn delete(&self, SubmittedPod { pod, .. }: &SubmittedPod, _: Duration) -> Result<()> {
        if self.take_unsent(pod.uid()) {
            return Ok(());
        }
        let method = if self.settings.mode == Mode::Api { Method::DELETE } else { Method::POST };
        if let Err(failure) = self.client.call(method, "/delete", encode(&submission::mention(pod))).await
            && !self.is_absent(pod, &failure).await
        {
            return Err(failure.into());
        }
        self.memory.lock().remove(pod.uid());
        Ok(())
    }

    async fn status(&self, pods: &[SubmittedPod]) -> Result<Vec<(PodUid, Observed)>> {
        let (unsent, mut sent): (Vec<_>, Vec<_>) =
            pods.iter().partition(|submitted| self.is_unsent(submitted.pod.uid()));
        // To overlook a pod whose submission is in doubt is to risk a second job.
        sent.sort_by_key(|submitted| submitted.handle.is_some());
        let sent: Vec<&Pod> = sent.iter().map(|submitted| &*submitted.pod).collect();
        let reports = self.poll(&sent).await?;

        let gone = unsent.iter().map(|submitted| submitted.pod.uid()).filter(|uid| self.take_unsent(uid));
        let mut observed: Vec<_> = gone.map(|uid| (uid.into(), Observed::Gone)).collect();
        let (mut memory, now) = (self.memory.lock(), Timestamp::now());
        for pod in sent {
            let present = reports.get(pod.uid()).filter(|report| report.knows_pod()).map(|report| {
                let sightings = &mut memory.entry(pod.uid().into()).or_default().sightings;
                report.interpret(pod, sightings.get_or_insert_with(|| Sightings::published(pod)), now)
            });
            observed.push((pod.uid().into(), present.map_or(Observed::Unknown, Observed::Present)));
        }
        Ok(observed)
    }
}

impl Interlink {
    fn is_unsent(&self, uid: &str) -> bool {
        self.memory.lock().get(uid).is_some_and(|memory| memory.unsent)
    }

    fn take_unsent(&self, uid: &str) -> bool {
        self.is_unsent(uid) && self.memory.lock().remove(uid).is_some()
    }

    /// Whether a delete failed only because there is nothing to delete. Some plugins answer 404, and some just crash.
    async fn is_absent(&self, pod: &Pod, failure: &Failure) -> bool {
        let said_so = failure.code() == Some(404);
        let unknown = async || match self.ask(&[pod]).await {
            Ok(reports) => !reports.iter().any(|report| report.uid == pod.uid() && report.knows_pod()),
            Err(failure) => failure.code() == Some(500),
        };
        // A proxy with nothing behind it says 404 too.
        let absent = (said_so || unknown().await) && self.check().await.is_ok();
        let mut memory = self.memory.lock();
        let since = &mut memory.entry(pod.uid().into()).or_default().undeletable_since;
        *since = since.or(Some(Instant::now())).filter(|_| absent);
        since.is_some_and(|since| said_so || since.elapsed() >= DELETE_PATIENCE)
    }
}
