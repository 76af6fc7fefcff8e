//! Where an image's parts come from, and the check that each is the part that was asked for.

use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use tokio::sync::mpsc;

use crate::{
    archive::Archive,
    digest::{Digest, Hasher},
    error::{Fault, refuse},
    manifest::{Descriptor, Document, MAX_DOCUMENT, MAX_NESTING, Manifest, choose},
    platform::Machine,
    registry::Repository,
};

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Registry(&'a Repository<'a>),
    Archive(&'a Archive),
}

/// Registries keep the two kinds apart.
#[derive(Clone, Copy)]
pub(crate) enum Shelf {
    Manifests,
    Blobs,
}

impl Source<'_> {
    /// Follows indexes down to the image for this machine.
    pub async fn manifest(self, mut json: Bytes) -> Result<Manifest, Fault> {
        for _ in 0..=MAX_NESTING {
            match Document::parse(&json)? {
                Document::Manifest(manifest) => return Ok(manifest),
                Document::Index(index) => {
                    json = self.document(Shelf::Manifests, choose(&index, &Machine::this())?).await?
                }
            }
        }
        refuse!("indexes are nested deeper than the limit of {MAX_NESTING}")
    }

    pub async fn document(self, shelf: Shelf, part: &Descriptor) -> Result<Bytes, Fault> {
        if part.size > MAX_DOCUMENT as u64 {
            refuse!("{} is over the limit of {} MiB", part.digest, MAX_DOCUMENT >> 20);
        }
        let json = match self {
            Self::Registry(repository) => repository.document(shelf, &part.digest.to_string()).await?,
            Self::Archive(archive) => archive.document(part.digest)?,
        };
        verify(Digest::of(&json), part.digest)?;
        Ok(json)
    }

    /// Sends a layer's bytes on as they come, and counts them. Success means that they were the right ones.
    pub async fn layer(self, part: &Descriptor, to: mpsc::Sender<Bytes>, count: &AtomicU64) -> Result<(), Fault> {
        count.store(0, Ordering::Relaxed);
        let mut feed = Feed { to, count, size: part.size, hasher: Hasher::new() };
        match self {
            Self::Registry(repository) => repository.stream(part.digest, &mut feed).await?,
            Self::Archive(archive) => archive.stream(part.digest, &mut feed).await?,
        }
        verify(feed.hasher.finish(), part.digest)
    }
}

pub(crate) fn verify(found: Digest, expected: Digest) -> Result<(), Fault> {
    if found != expected {
        refuse!("the content has the digest {found} in place of {expected}");
    }
    Ok(())
}

/// A layer on its way to being unpacked.
pub(crate) struct Feed<'a> {
    to: mpsc::Sender<Bytes>,
    count: &'a AtomicU64,
    size: u64,
    hasher: Hasher,
}

impl Feed<'_> {
    pub fn received(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    pub fn is_complete(&self) -> bool {
        self.received() == self.size
    }

    pub async fn push(&mut self, chunk: Bytes) -> Result<(), Fault> {
        if chunk.len() as u64 > self.size - self.received() {
            refuse!("the content is longer than the {} bytes that the manifest gives", self.size);
        }
        self.count.fetch_add(chunk.len() as u64, Ordering::Relaxed);
        self.hasher.update(&chunk);
        self.to.send(chunk).await.map_err(|_| Fault::Unwanted)
    }
}
