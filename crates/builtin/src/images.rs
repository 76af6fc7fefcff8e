//! The image store in the protocol's terms.

use ferrolet_backend::{RegistryCredentials, Result, Timestamp};
use ferrolet_cri::api::{self, AuthConfig, FilesystemIdentifier, FilesystemUsage, Int64Value, UInt64Value};
use ferrolet_images::Image;

use crate::{Core, container::nanoseconds};

impl Core {
    pub(crate) async fn pull(&self, name: &str, auth: Option<AuthConfig>) -> Result<Image> {
        let login = auth.map(|AuthConfig { username, password, identity_token, registry_token }| RegistryCredentials {
            username,
            password,
            identity_token,
            registry_token,
        });
        let observer = |progress| self.pull_observer.get().into_iter().for_each(|observe| observe(name, progress));
        Ok(self.images.pull(name, login.as_ref(), &observer).await?)
    }

    pub(crate) async fn image_usage(&self) -> Result<FilesystemUsage> {
        let used = self.images.usage().await?;
        let mountpoint = self.images.dir().to_string_lossy().into_owned();
        Ok(FilesystemUsage { fs_id: Some(FilesystemIdentifier { mountpoint }), ..usage(used.bytes, used.inodes) })
    }
}

pub fn usage(bytes: u64, inodes: u64) -> FilesystemUsage {
    FilesystemUsage {
        timestamp: nanoseconds(Timestamp::now()),
        fs_id: None,
        used_bytes: Some(UInt64Value { value: bytes }),
        inodes_used: Some(UInt64Value { value: inodes }),
    }
}

pub fn describe(image: Image) -> api::Image {
    let user = image.config.user.split(':').next().unwrap_or_default();
    let uid = user.parse().ok().map(|value| Int64Value { value });
    api::Image {
        username: if uid.is_some() { String::new() } else { user.into() },
        uid,
        id: image.id,
        repo_tags: image.tags,
        repo_digests: image.digests,
        size: image.size,
        pinned: false,
    }
}
