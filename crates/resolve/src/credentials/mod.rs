//! Logins for image pulls: the pod's secrets, the node's Docker configuration, and credential providers.

mod config;
mod keyring;
mod provider;

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use ferrolet_api::Subject;
use ferrolet_backend::{
    OrEmpty, PodExt, RegistryCredentials,
    api::{Pod, Secret},
};
use ferrolet_formats::ImageRef;
use tokio::io::{AsyncRead, AsyncReadExt};

use self::keyring::{Format, Keyring};
pub use self::{config::ProviderConfigError, provider::CredentialProviders};
use crate::{
    Resolver,
    source::{Kind, Object, Source},
};

/// The most that is read of a Docker configuration or a provider's answer.
const MAX_BYTES: u64 = 10 << 20;

pub(crate) fn pull_secrets(pod: &Pod) -> impl Iterator<Item = Source<'_>> {
    let named = pod.spec().image_pull_secrets.or_empty().iter().filter(|secret| !secret.name.is_empty());
    named.map(|secret| Source::new(Kind::Secret, &secret.name, None))
}

/// Where a kubelet with this root directory looks for the node's Docker configuration, in order.
pub fn kubelet_docker_config_files(root: &Path) -> Vec<PathBuf> {
    let homes = || std::env::home_dir().into_iter().chain(["/".into()]);
    let near = || [root.to_owned(), ".".into()].into_iter();
    let current = near().chain(homes().map(|home| home.join(".docker"))).map(|directory| directory.join("config.json"));
    current.chain(near().chain(homes()).map(|directory| directory.join(".dockercfg"))).collect()
}

impl Resolver {
    /// The logins to try for an image, in order. A source that fails is reported and passed over.
    pub async fn credentials(&self, pod: &Pod, image: &str) -> Vec<RegistryCredentials> {
        // The pull reports a bad name.
        let Ok(image) = ImageRef::parse(image) else { return Vec::new() };
        let settings = &self.0.settings;
        let mut logins = self.pod_keyring(pod).await.lookup(&image);
        logins.extend(node_keyring(&settings.docker_config_files).await.lookup(&image));
        let client = self.0.cluster.as_ref().map(|cluster| &cluster.client);
        for provider in settings.credential_providers.matching(&image) {
            match Box::pin(provider.logins(client, pod, &image)).await {
                Ok(keyring) => logins.extend(keyring.lookup(&image)),
                Err(error) => {
                    tracing::warn!(pod = %pod.to_ref(), %image, "credential provider {}: {error}", provider.name())
                }
            }
        }
        logins
    }

    async fn pod_keyring(&self, pod: &Pod) -> Keyring {
        let (found, errors) = self.open(pod, &mut pull_secrets(pod)).fetch().await;
        errors.iter().for_each(|error| tracing::warn!(pod = %pod.to_ref(), "image pull secret: {error}"));
        let warn = |message| self.0.recorder.warning(&Subject::pod(pod), "FailedToRetrieveImagePullSecret", message);
        let (mut keyring, mut missing) = (Keyring::default(), Vec::new());
        for source in pull_secrets(pod) {
            let Ok(Some(Object::Secret(secret))) = found.get(source) else {
                missing.push(source.name);
                continue;
            };
            if let Err(flaw) = add_secret(&mut keyring, secret) {
                warn(format!("Unable to use image pull secret {}: {flaw}", source.name));
            }
        }
        if !missing.is_empty() {
            let names = missing.join(", ");
            warn(format!(
                "Unable to retrieve some image pull secrets ({names}); attempting to pull the image may not succeed."
            ));
        }
        keyring
    }
}

fn add_secret(keyring: &mut Keyring, secret: &Secret) -> Result<(), String> {
    let (format, key) = match secret.type_.as_deref() {
        Some("kubernetes.io/dockerconfigjson") => (Format::ConfigJson, ".dockerconfigjson"),
        Some("kubernetes.io/dockercfg") => (Format::Dockercfg, ".dockercfg"),
        _ => return Err("its type is not kubernetes.io/dockerconfigjson".into()),
    };
    let content = secret.data.as_ref().and_then(|data| data.get(key)).ok_or_else(|| format!("it has no key {key}"))?;
    keyring.add_file(format, &content.0)
}

/// The first of the files that can be used. They are read for each pull, so a rewritten one counts at once.
async fn node_keyring(files: &[PathBuf]) -> Keyring {
    for path in files {
        let format = if path.ends_with(".dockercfg") { Format::Dockercfg } else { Format::ConfigJson };
        let mut keyring = Keyring::default();
        let added = match async { read_bounded(&mut tokio::fs::File::open(path).await?).await }.await {
            Ok(bytes) => keyring.add_file(format, &bytes),
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) => Err(error.to_string()),
        };
        match added {
            Ok(()) => return keyring,
            Err(error) => tracing::warn!("cannot use the registry logins in {}: {error}", path.display()),
        }
    }
    Keyring::default()
}

async fn read_bounded(reader: &mut (dyn AsyncRead + Send + Unpin)) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if reader.take(MAX_BYTES + 1).read_to_end(&mut bytes).await? as u64 > MAX_BYTES {
        return Err(std::io::Error::other(format!("more than {} MiB", MAX_BYTES >> 20)));
    }
    Ok(bytes)
}
