//! Brings an image's layers into the store: all at once as far as the unpacking goes, and then from the lowest up.

use std::{
    cell::Cell,
    fs, io, iter,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use ferrolet_storage::{During, blocking};
use futures_util::future::try_join_all;
use tokio::sync::{Notify, Semaphore, mpsc};

use super::{Report, child::Reporter};
use crate::{
    Image, Progress,
    error::{Fault, refuse},
    layer::{self, Tree, is_opaque},
    manifest::{Configuration, Manifest},
    platform::Machine,
    source::{Shelf, Source, verify},
    store::{Disk, Record, Scratch, TREE},
};

const LAYERS_AT_ONCE: usize = 4;
const CHUNKS_AHEAD: usize = 8;
/// How often to look whether another pull has finished a layer that this one needs too.
const SHARED_LAYER_POLL: Duration = Duration::from_millis(20);
const PROGRESS_PERIOD: Duration = Duration::from_millis(100);

struct Installation<'a> {
    disk: &'a Disk,
    source: Source<'a>,
    reporter: &'a Reporter,
    manifest: &'a Manifest,
    configuration: &'a Configuration,
    /// These are by layer, the lowest first.
    names: &'a [String],
    received: Vec<AtomicU64>,
    /// How many layers are in the store, counted from the lowest.
    whole: Cell<usize>,
    grown: Notify,
    turns: Semaphore,
}

pub(super) async fn install(
    disk: &Disk,
    source: Source<'_>,
    manifest: &Manifest,
    image_names: &[String],
    reporter: &Reporter,
) -> Result<Image, Fault> {
    let configuration = &Configuration::parse(&source.document(Shelf::Blobs, &manifest.config).await?)?;
    let (id, names, platform) = (manifest.config.digest, &configuration.layer_names(), &configuration.platform);
    if names.len() != manifest.layers.len() {
        refuse!("the manifest has {} layers and the configuration {}", manifest.layers.len(), names.len());
    }
    if let Some(image) = disk.register(id, None, image_names)? {
        return Ok(image);
    }
    // An emulator may run it, and an image that is a volume need not run at all.
    if !platform.architecture.is_empty() && Machine::this().rank(platform).is_none() {
        reporter.warn(&format!("the image is for {platform}, and this machine is {}", Machine::this()));
    }

    let _pin = disk.pin(names)?;
    let received = names.iter().map(|_| AtomicU64::new(0)).collect();
    let (whole, grown, turns) = (Cell::new(0), Notify::new(), Semaphore::new(LAYERS_AT_ONCE));
    let work = Installation { disk, source, reporter, manifest, configuration, names, received, whole, grown, turns };
    tokio::select! {
        outcome = try_join_all((0..names.len()).map(|index| work.layer(index))) => drop(outcome?),
        () = work.keep_reporting() => {}
    }
    work.report();

    // overlayfs takes no notice of an opaque root, so the layers under one are left out.
    let lowest = names.iter().rposition(|layer| is_opaque(&disk.tree(layer))).unwrap_or(0);
    let layers: Vec<_> = names[lowest..].iter().rev().cloned().collect();
    let size = layers.iter().map(|layer| disk.layer_usage(layer).map(|it| it.bytes)).sum::<Result<_, _>>()?;
    match disk.register(id, Some(&Record { config: configuration.run.clone(), layers, size }), image_names)? {
        Some(image) => Ok(image),
        None => refuse!("a layer was removed from {} by another program", disk.dir.display()),
    }
}

impl Installation<'_> {
    async fn layer(&self, index: usize) -> Result<(), Fault> {
        let part = &self.manifest.layers[index];
        self.provide(index).await.map_err(|fault| fault.about(&format!("layer {}", part.digest)))?;
        self.received[index].store(part.size, Ordering::Relaxed);
        self.whole.set(index + 1);
        self.grown.notify_waiters();
        Ok(())
    }

    async fn provide(&self, index: usize) -> Result<(), Fault> {
        let name = &self.names[index];
        let unpacked = match self.claim(name).await? {
            Some(scratch) => Some(self.unpack(index, scratch).await?),
            None => None,
        };
        while self.whole.get() < index {
            self.grown.notified().await;
        }
        let Some((scratch, mut tree)) = unpacked else { return Ok(()) };
        let lower: Vec<_> = self.names[..index].iter().rev().map(|layer| self.disk.tree(layer)).collect();
        tree.finish(&lower).during("finish", &scratch.path)?;
        if !tree.skipped.is_empty() {
            self.reporter.warn(&format!("the extended attributes {:?} were left out", tree.skipped));
        }
        Ok(self.disk.publish(name, scratch, tree.usage)?)
    }

    /// The place to build a layer in, or None once the layer is in the store. Two pulls never wait for each other in a
    /// circle, because the one that builds a layer waits only for lower ones.
    async fn claim(&self, name: &str) -> Result<Option<Scratch>, Fault> {
        while !self.disk.has_layer(name) {
            match self.disk.claim(name)? {
                Some(scratch) => return Ok((!self.disk.has_layer(name)).then_some(scratch)),
                None => tokio::time::sleep(SHARED_LAYER_POLL).await,
            }
        }
        Ok(None)
    }

    async fn unpack(&self, index: usize, scratch: Scratch) -> Result<(Scratch, Tree), Fault> {
        let _turn = self.turns.acquire().await;
        let (sender, mut receiver) = mpsc::channel(CHUNKS_AHEAD);
        // The thread owns the directory, so that no other process is let in while it may still write.
        let unpack = blocking(move || {
            let root = scratch.path.join(TREE);
            fs::create_dir(&root).during("create", &root)?;
            let (tree, diff_id) = layer::unpack(iter::from_fn(move || receiver.blocking_recv()), &root)?;
            io::Result::Ok((scratch, tree, diff_id))
        });
        let download = self.source.layer(&self.manifest.layers[index], sender, &self.received[index]);
        match tokio::join!(download, unpack) {
            (Ok(()), Ok((scratch, tree, diff_id))) => {
                verify(diff_id, self.configuration.diff_ids[index])
                    .map_err(|fault| fault.about("once decompressed"))?;
                Ok((scratch, tree))
            }
            (Ok(()) | Err(Fault::Unwanted), Err(error)) => refuse!("{error}"),
            (Err(fault), _) => Err(fault),
        }
    }

    async fn keep_reporting(&self) {
        loop {
            self.report();
            tokio::time::sleep(PROGRESS_PERIOD).await;
        }
    }

    fn report(&self) {
        self.reporter.send(Report::Progress(Progress {
            bytes: self.received.iter().map(|count| count.load(Ordering::Relaxed)).fold(0, u64::saturating_add),
            total_bytes: self.manifest.layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add),
            layers: self.whole.get(),
            total_layers: self.names.len(),
        }));
    }
}
