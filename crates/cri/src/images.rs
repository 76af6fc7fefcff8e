//! Finding and pulling images.

use std::time::Duration;

use ferrolet_backend::{Error, Image, ImageUser, RegistryCredentials, Result, SandboxSpec};
use ferrolet_storage::blocking;
use tokio::time::Instant;

use crate::{
    CallError, CriRuntime,
    api::{AuthConfig, ImageSpec, ImageStatusRequest, PullImageRequest},
};

/// A runtime begins its message with one of these to choose the container's waiting reason.
const PULL_REASONS: [&str; 2] = ["RegistryUnavailable", "SignatureValidationFailed"];

impl CriRuntime {
    pub(crate) async fn find_image(&self, sandbox: &SandboxSpec, name: &str) -> Result<Option<Image>> {
        let found = self.client.call(ImageStatusRequest { image: Some(image_spec(sandbox, name)) }).await?.image;
        self.images_asked_for.lock().extend(found.iter().map(|image| (image.id.clone(), Instant::now())));
        Ok(found.map(|image| Image {
            id: image.id,
            size: image.size,
            user: match image.uid {
                None if !image.username.is_empty() => ImageUser::Name(image.username),
                uid => ImageUser::Id(uid.unwrap_or_default().value),
            },
        }))
    }

    pub(crate) async fn pull_image(
        &self,
        sandbox: &SandboxSpec,
        name: &str,
        login: Option<&RegistryCredentials>,
    ) -> Result<Image> {
        let (site, spec) = (self.site(sandbox).await?, sandbox.clone());
        let config =
            blocking(move || site.translator(&site.survey(&spec.pod)?).sandbox(&spec).map_err(Error::failed)).await?;
        let auth = login.cloned().map(|RegistryCredentials { username, password, identity_token, registry_token }| {
            AuthConfig { username, password, identity_token, registry_token }
        });
        let request = PullImageRequest { image: Some(image_spec(sandbox, name)), auth, sandbox_config: Some(config) };
        let pulled = self.client.call_within(request, Duration::MAX).await.map_err(|error| match error {
            // Whatever the code, the runtime has answered, and speaks of the registry.
            CallError::Refused { message, .. } => {
                Error::Failed { reason: PULL_REASONS.into_iter().find(|reason| message.starts_with(reason)), message }
            }
            unanswered => unanswered.into(),
        })?;
        let image = self.find_image(sandbox, &pulled.image_ref).await?;
        image.ok_or_else(|| Error::failed(format!("image {name} was removed as soon as it was pulled")))
    }
}

fn image_spec(sandbox: &SandboxSpec, name: &str) -> ImageSpec {
    let annotations = sandbox.pod.metadata.annotations.clone().unwrap_or_default();
    ImageSpec { image: name.into(), annotations, user_specified_image: name.into() }
}
