//! Layers: their arrival, their way to the disk, and their collection.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::PathBuf,
};

use ferrolet_storage::{During, Result, if_present, list_dir};

use super::{Disk, Lock, Scratch, is_at, read, scratch::unique_name};
use crate::Usage;

/// The directory in a layer that holds its files.
pub(crate) const TREE: &str = "fs";
const USAGE: &str = "usage";
const SYNCED: &str = "synced";
/// In a pull's scratch directory, the layers that it builds on.
const PINS: &str = "pins";

impl Disk {
    pub fn tree(&self, layer: &str) -> PathBuf {
        self.layers().join(layer).join(TREE)
    }

    pub fn has_layer(&self, layer: &str) -> bool {
        self.tree(layer).is_dir()
    }

    /// Keeps layers, present or to come, from collection while the result lives.
    pub fn pin(&self, layers: &[String]) -> Result<Scratch> {
        let scratch = self.new_scratch()?;
        let (_lock, path) = (self.lock()?, scratch.path.join(PINS));
        fs::write(&path, layers.join("\n")).during("write", &path)?;
        Ok(scratch)
    }

    /// Gives a whole and verified layer its name.
    pub fn publish(&self, layer: &str, built: Scratch, usage: Usage) -> Result<()> {
        let (path, home) = (built.path.join(USAGE), self.layers().join(layer));
        serde_json::to_vec(&usage)
            .map_err(Into::into)
            .and_then(|json| fs::write(&path, json))
            .during("write", &path)?;
        if home.exists() {
            // What is left of a layer that has lost its tree.
            self.discard(&self.lock()?, &[layer.to_owned()])?;
        }
        fs::rename(&built.path, &home).during("create", &home)
    }

    /// Nothing for a layer that is gone or has lost the figure.
    pub fn layer_usage(&self, layer: &str) -> Result<Usage> {
        let json = read(&self.layers().join(layer).join(USAGE))?;
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
    }

    pub fn usage(&self) -> Result<Usage> {
        list_dir(&self.layers())?.iter().try_fold(Usage::default(), |sum, layer| {
            let Usage { bytes, inodes } = self.layer_usage(layer)?;
            Ok(Usage { bytes: sum.bytes.saturating_add(bytes), inodes: sum.inodes.saturating_add(inodes) })
        })
    }

    fn unsynced(&self) -> Result<Vec<String>> {
        let mut layers = list_dir(&self.layers())?;
        layers.retain(|layer| !self.layers().join(layer).join(SYNCED).exists());
        Ok(layers)
    }

    /// Waits until every layer is on the disk, and marks it so.
    pub fn sync(&self) -> Result<()> {
        let layers = self.layers();
        // Held open, so that the mark cannot land on a later layer of the same name.
        let mut waiting = Vec::new();
        for layer in self.unsynced()? {
            let dir = if_present(File::open(layers.join(&layer))).during("open", &layers)?;
            waiting.extend(dir.map(|dir| (layer, dir)));
        }
        let Some((_, any)) = waiting.first() else { return Ok(()) };
        rustix::fs::syncfs(any).during("sync", &layers)?;
        let lock = self.lock()?;
        for (layer, dir) in &waiting {
            let path = layers.join(layer);
            if is_at(dir, &path).during("find", &path)? {
                File::create(path.join(SYNCED)).during("mark", &path)?;
            }
        }
        drop(lock);
        waiting.iter().try_for_each(|(_, dir)| dir.sync_all()).during("sync", &layers)
    }

    pub(super) fn discard_unsynced(&self, lock: &Lock) -> Result<()> {
        self.discard(lock, &self.unsynced()?)
    }

    /// Removes the layers that no image, holder or pull needs, and what dead processes have left.
    pub fn collect(&self) -> Result<()> {
        self.sweep()?;
        let lock = self.lock()?;
        if let Some(mut needed) = self.layers_in_use(&lock)? {
            needed.extend(self.pinned()?);
            let mut layers = list_dir(&self.layers())?;
            layers.retain(|layer| !needed.contains(layer));
            self.discard(&lock, &layers)?;
        }
        drop(lock);
        self.sweep()
    }

    fn pinned(&self) -> Result<BTreeSet<String>> {
        let mut layers = BTreeSet::new();
        for name in list_dir(&self.scratch())? {
            let pins = read(&self.scratch().join(name).join(PINS))?.unwrap_or_default();
            layers.extend(String::from_utf8_lossy(&pins).lines().map(str::to_owned));
        }
        Ok(layers)
    }

    /// Turns layers into garbage, for the next sweep.
    fn discard(&self, _: &Lock, layers: &[String]) -> Result<()> {
        for layer in layers {
            let path = self.layers().join(layer);
            // The mark goes first and for good, or a power cut could bring back a layer that has lost files.
            if path.join(SYNCED).exists() {
                fs::remove_file(path.join(SYNCED))
                    .and_then(|()| File::open(&path)?.sync_all())
                    .during("remove", &path)?;
            }
            fs::rename(&path, self.scratch().join(unique_name())).during("remove", &path)?;
        }
        Ok(())
    }
}
