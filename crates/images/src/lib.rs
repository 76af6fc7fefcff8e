//! The built-in runtime's images: a [`Store`] of unpacked layers, filled from registries and archives.
//!
//! The store keeps nothing in memory, and several processes may use one at once. Each pull or import runs in a child
//! process, which takes its buffers, threads and certificates with it when it ends. That child is this same program,
//! so `main` must start with [`helper_main`]. Unpacking needs root.

mod archive;
mod digest;
mod error;
mod image;
mod layer;
mod manifest;
mod platform;
mod registry;
mod source;
mod store;
mod worker;

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ferrolet_backend::RegistryCredentials;
use ferrolet_formats::ImageRef;
use ferrolet_storage::blocking;

pub use crate::{
    error::{Error, Result},
    image::{Held, Image, ImageConfig, LowerDirs, Progress, Usage},
    worker::helper_main,
};
use crate::{
    store::Disk,
    worker::{Job, Order},
};

/// The images in one directory.
#[derive(Debug, Clone)]
pub struct Store {
    disk: Arc<Disk>,
    settings: Arc<PullSettings>,
}

/// How a store reaches registries.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct PullSettings {
    /// The file of mirrors and certificates. It is read for each pull, and need not exist.
    pub registries: PathBuf,
    /// How long a registry may stay silent before the request counts as failed.
    pub stall_timeout: Duration,
    /// The wait before a failed request is repeated. It doubles each time.
    pub retry_delay: Duration,
}

impl Default for PullSettings {
    fn default() -> Self {
        Self {
            registries: "/etc/ferrolet/registries.yaml".into(),
            stall_timeout: Duration::from_secs(60),
            retry_delay: Duration::from_millis(250),
        }
    }
}

impl Store {
    /// Where a node with this `--root-dir` keeps its images.
    pub fn dir_under(root_dir: &Path) -> PathBuf {
        root_dir.join("builtin/images")
    }

    /// Opens the store in `dir`, or makes one. What a power cut may have spoiled is dropped.
    pub async fn open(dir: &Path) -> Result<Self> {
        let dir = dir.to_owned();
        Ok(Self { disk: Arc::new(blocking(move || Disk::open(&dir)).await?), settings: Arc::default() })
    }

    /// The same store, with other settings than the default.
    pub fn with_settings(self, settings: PullSettings) -> Self {
        Self { settings: Arc::new(settings), ..self }
    }

    /// The store's directory.
    pub fn dir(&self) -> &Path {
        &self.disk.dir
    }

    /// Finds an image by tag, by manifest digest, or by its id or the first twelve or more digits of that.
    pub async fn find(&self, image: &str) -> Result<Option<Image>> {
        let (disk, image) = (self.disk.clone(), image.to_owned());
        blocking(move || disk.find(&image)).await
    }

    /// Every image.
    pub async fn list(&self) -> Result<Vec<Image>> {
        let disk = self.disk.clone();
        Ok(blocking(move || disk.list()).await?)
    }

    /// Asks the registry what the name stands for, and fetches what is missing. Dropping the future stops the pull.
    pub async fn pull(
        &self,
        name: &str,
        login: Option<&RegistryCredentials>,
        observer: &(dyn Fn(Progress) + Sync),
    ) -> Result<Image> {
        let failed = |cause| Error::Transfer { job: format!("pull {name:?}"), cause };
        ImageRef::parse(name)?;
        let settings = (*self.settings).clone();
        let job = Job::Pull { name: name.to_owned(), login: login.cloned().unwrap_or_default().into(), settings };
        let mut images = worker::run(&Order { store: self.dir().into(), job }, None, observer).await.map_err(failed)?;
        images.pop().ok_or_else(|| Error::NotFound(name.to_owned()))
    }

    /// Adds the images of a `docker save` or OCI archive, which may be compressed and may be a pipe. With `name`, the
    /// archive must hold one image, which gets that name too.
    pub async fn import(&self, archive: File, name: Option<&str>) -> Result<Vec<Image>> {
        name.map(ImageRef::parse).transpose()?;
        let order = Order { store: self.dir().into(), job: Job::Import { name: name.map(str::to_owned) } };
        let outcome = worker::run(&order, Some(archive), &|_| {}).await;
        outcome.map_err(|cause| Error::Transfer { job: "import the archive".into(), cause })
    }

    /// Removes an image with all of its names, and the layers that nothing else needs. An absent image is success.
    pub async fn remove(&self, image: &str) -> Result<()> {
        let (disk, image) = (self.disk.clone(), image.to_owned());
        blocking(move || disk.remove(&image)).await
    }

    /// Keeps the layers of the image with this id until `holder` is released, across restarts and [`Self::remove`].
    /// A holder is a file name, and holds one image.
    pub async fn hold(&self, holder: &str, image_id: &str) -> Result<Held> {
        let (disk, holder, image) = (self.disk.clone(), holder.to_owned(), image_id.to_owned());
        blocking(move || disk.hold(&holder, &image)).await
    }

    /// Ends a hold, once its layers are no longer mounted. An unknown holder is success.
    pub async fn release(&self, holder: &str) -> Result<()> {
        let (disk, holder) = (self.disk.clone(), holder.to_owned());
        Ok(blocking(move || disk.release(&holder)).await?)
    }

    /// What all layers take on disk. No tree is walked.
    pub async fn usage(&self) -> Result<Usage> {
        let disk = self.disk.clone();
        Ok(blocking(move || disk.usage()).await?)
    }

    /// Finishes what killed processes have left: removes their garbage, and waits until their layers are on the disk.
    /// Each pull does the same when it ends.
    pub async fn collect(&self) -> Result<()> {
        let disk = self.disk.clone();
        Ok(blocking(move || disk.collect().and_then(|()| disk.sync())).await?)
    }
}
