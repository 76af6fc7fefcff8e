//! The step that finds or fetches a container's image.

use std::{sync::Arc, time::Duration};

use ferrolet_api::{Limiter, Subject};
use ferrolet_backend::{Error, Image, RegistryCredentials, Result, SandboxSpec, api::Container};
use ferrolet_formats::{GoDuration, ImageRef, go_quote};
use ferrolet_rules::lifecycle::Done;
use tokio::{sync::Semaphore, time::Instant};

use super::steps::Site;
use crate::PullSettings;

/// The node's limits on pulls.
pub(crate) struct PullQueue {
    slots: Semaphore,
    rate: Option<Limiter>,
}

impl PullQueue {
    pub fn new(settings: PullSettings) -> Self {
        let slots = settings.parallel.unwrap_or(usize::MAX).clamp(1, Semaphore::MAX_PERMITS);
        Self {
            slots: Semaphore::new(slots),
            rate: settings.rate.map(|(per_second, burst)| Limiter::new(per_second, burst)),
        }
    }
}

struct Fetch {
    site: Arc<Site>,
    sandbox: SandboxSpec,
    subject: Subject,
    /// The image as the pod names it, quoted for messages.
    quoted: String,
}

pub(super) async fn fetch(
    site: Arc<Site>,
    sandbox: SandboxSpec,
    container: Container,
    subject: Subject,
) -> Result<Done> {
    let image = container.image.unwrap_or_default();
    let fetch = Fetch { site, sandbox, subject, quoted: go_quote(&image) };
    let found = fetch.by_policy(&image, container.image_pull_policy.as_deref()).await?;
    Ok(Done::Image(Box::new(found)))
}

impl Fetch {
    async fn by_policy(&self, image: &str, policy: Option<&str>) -> Result<Image> {
        let Self { site, quoted, .. } = self;
        let name = ImageRef::with_default_tag(image).map_err(|error| {
            self.fail(
                "InspectFailed",
                "InvalidImageName",
                format!("Failed to apply default image tag {quoted}: {error}"),
            )
        })?;
        let reuse = policy != Some("Always");
        if reuse && let Some(image) = self.present(&name).await? {
            return Ok(image);
        }
        if policy == Some("Never") {
            let message = format!("Container image {quoted} is not present with pull policy of Never");
            return Err(self.fail("ErrImageNeverPull", "ErrImageNeverPull", message));
        }

        let queued = Instant::now();
        site.shared.recorder.normal(&self.subject, "Pulling", format!("Pulling image {quoted}"));
        let logins = site.shared.resolver.credentials(&self.sandbox.pod, &name).await;
        let _slot = site.shared.pulls.slots.acquire().await;
        // The replicas of a workload queue up together, and only the first need pull.
        if reuse && let Some(image) = self.present(&name).await? {
            return Ok(image);
        }
        if let Some(rate) = &site.shared.pulls.rate {
            rate.take().await;
        }
        self.pull(&name, &logins, queued).await
    }

    /// Tries each login in turn, or none if there is none.
    async fn pull(&self, name: &str, logins: &[RegistryCredentials], queued: Instant) -> Result<Image> {
        let Self { site, quoted, .. } = self;
        let began = Instant::now();
        let mut errors = Vec::new();
        for login in logins.iter().map(Some).chain(logins.is_empty().then_some(None)) {
            match site.runtime.pull(&self.sandbox, name, login).await {
                Ok(image) => {
                    let (took, in_all, size) = (since(began), since(queued), image.size);
                    let message = format!(
                        "Successfully pulled image {quoted} in {took} ({in_all} including waiting). Image size: {size} bytes."
                    );
                    site.shared.recorder.normal(&self.subject, "Pulled", message);
                    return Ok(image);
                }
                Err(outage @ Error::Unavailable(_)) => return Err(outage),
                Err(error) => errors.push(error),
            }
        }
        errors.dedup();
        let error = match &errors[..] {
            [only] => only.clone(),
            all => Error::failed(format!("[{}]", all.iter().map(Error::to_string).collect::<Vec<_>>().join(", "))),
        };
        site.shared.recorder.warning(&self.subject, "Failed", format!("Failed to pull image {quoted}: {error}"));
        Err(error)
    }

    async fn present(&self, name: &str) -> Result<Option<Image>> {
        let quoted = &self.quoted;
        let image = self.site.runtime.image(&self.sandbox, name).await.map_err(|error| match error {
            Error::Unavailable(_) => error,
            _ => self.fail("InspectFailed", "ImageInspectError", format!("Failed to inspect image {quoted}: {error}")),
        })?;
        if image.is_some() {
            self.site.shared.recorder.normal(
                &self.subject,
                "Pulled",
                format!("Container image {quoted} already present on machine"),
            );
        }
        Ok(image)
    }

    fn fail(&self, event: &str, waiting: &'static str, message: String) -> Error {
        self.site.shared.recorder.warning(&self.subject, event, &message);
        Error::waiting(waiting, message)
    }
}

/// The time since `start`, to the millisecond.
fn since(start: Instant) -> GoDuration {
    let elapsed = start.elapsed();
    GoDuration(Duration::new(elapsed.as_secs(), elapsed.subsec_millis() * 1_000_000))
}
