//! Images, their names and their holders.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use ferrolet_formats::ImageRef;
use ferrolet_storage::{During, FileError, element, if_present, list_dir, remove_tree, replace_file};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Disk, Lock, TREE, read};
use crate::{Error, Held, Image, ImageConfig, LowerDirs, Result, digest::Digest};

/// The fewest digits that stand for an id.
const SHORTEST_ID: usize = 12;

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub config: ImageConfig,
    /// The topmost first.
    pub layers: Vec<String>,
    pub size: u64,
}

type Names = BTreeMap<String, Digest>;

impl Disk {
    pub fn find(&self, wanted: &str) -> Result<Option<Image>> {
        let names = self.names()?;
        let Some(id) = self.identify(wanted, &names)? else { return Ok(None) };
        Ok(self.image(id, &names)?)
    }

    pub fn list(&self) -> Result<Vec<Image>, FileError> {
        let names = self.names()?;
        self.ids()?.into_iter().filter_map(|id| self.image(id, &names).transpose()).collect()
    }

    /// Points names at an image, which needs a record unless it is present. None if it is not.
    pub fn register(&self, id: Digest, record: Option<&Record>, new: &[String]) -> Result<Option<Image>, FileError> {
        let _lock = self.lock()?;
        match (self.whole_record(id)?, record) {
            (Some(_), _) => {}
            (None, Some(record)) => write_json(&self.record_path(id), serde_json::to_vec(record))?,
            (None, None) => return Ok(None),
        }
        let mut names = self.names()?;
        if new.iter().any(|name| names.get(name) != Some(&id)) {
            names.retain(|_, id| self.record_path(*id).exists());
            names.extend(new.iter().map(|name| (name.clone(), id)));
            write_json(&self.names_path(), serde_json::to_vec(&names))?;
        }
        self.image(id, &names)
    }

    /// Frees the layers before it writes anything, so that a full disk can be emptied.
    pub fn remove(&self, wanted: &str) -> Result<()> {
        let lock = self.lock()?;
        let mut names = self.names()?;
        let Some(id) = self.identify(wanted, &names)? else { return Ok(()) };
        remove_tree(&self.record_path(id))?;
        drop(lock);
        self.collect()?;

        let _lock = self.lock()?;
        names = self.names()?;
        names.retain(|_, id| self.record_path(*id).exists());
        Ok(write_json(&self.names_path(), serde_json::to_vec(&names))?)
    }

    /// Takes no lock: the link can be made only while the record exists, and a collection reads records first.
    pub fn hold(&self, holder: &str, image: &str) -> Result<Held> {
        let (link, missing) = (self.hold_path(holder)?, || Error::NotFound(image.to_owned()));
        let record = self.record_path(image.parse().map_err(|_| missing())?);
        let mut linked = fs::hard_link(&record, &link);
        if linked.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists) {
            linked = fs::remove_file(&link).and_then(|()| fs::hard_link(&record, &link));
        }
        if_present(linked).during("create", &link)?.ok_or_else(missing)?;
        match read_record(&link)?.filter(|record| self.is_whole(record)) {
            Some(record) => Ok(Held { lower: self.lower_dirs(&record), config: record.config }),
            None => Err(remove_tree(&link).map_or_else(Error::from, |()| missing())),
        }
    }

    pub fn release(&self, holder: &str) -> Result<(), FileError> {
        let link = self.hold_path(holder)?;
        let Some(record) = if_present(fs::File::open(&link)).during("open", &link)? else { return Ok(()) };
        if_present(fs::remove_file(&link)).during("remove", &link)?;
        let was_last_user = record.metadata().during("read", &link)?.nlink() == 0;
        if was_last_user { self.collect() } else { Ok(()) }
    }

    /// The layers of images and holders, or None if that cannot be known. Removes what is not a whole image's record.
    pub(super) fn layers_in_use(&self, _: &Lock) -> Result<Option<BTreeSet<String>>, FileError> {
        let mut layers = BTreeSet::new();
        for name in list_dir(&self.images())? {
            match Digest::from_hex(&name).map(|id| self.whole_record(id)).transpose()?.flatten() {
                Some(record) => layers.extend(record.layers),
                None => remove_tree(&self.images().join(name))?,
            }
        }
        for draft in list_dir(&self.dir)?.iter().filter(|name| name.starts_with(".names.")) {
            remove_tree(&self.dir.join(draft))?;
        }
        for holder in list_dir(&self.holds())? {
            let link = self.holds().join(&holder);
            match read_record(&link)? {
                Some(record) => layers.extend(record.layers),
                None if link.exists() => {
                    warn!(holder, "no layer is collected until the container with a damaged image record is removed");
                    return Ok(None);
                }
                None => {}
            }
        }
        Ok(Some(layers))
    }

    fn identify(&self, wanted: &str, names: &Names) -> Result<Option<Digest>> {
        let hex = wanted.strip_prefix("sha256:").unwrap_or(wanted);
        if let Some(id) = Digest::from_hex(hex) {
            return Ok(Some(id));
        }
        let named = names.get(&full_name(&ImageRef::parse(wanted)?)).copied();
        if named.is_some() || hex.len() < SHORTEST_ID || !hex.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Ok(named);
        }
        let mut ids = self.ids()?;
        ids.retain(|id| id.hex().starts_with(hex));
        Ok(ids.pop().filter(|_| ids.is_empty()))
    }

    fn image(&self, id: Digest, names: &Names) -> Result<Option<Image>, FileError> {
        let Some(record) = self.whole_record(id)? else { return Ok(None) };
        let own = names.iter().filter(|(_, it)| **it == id).map(|(name, _)| name.clone());
        let (digests, tags) = own.partition(|name| name.contains('@'));
        let lower = self.lower_dirs(&record);
        Ok(Some(Image { id: id.to_string(), tags, digests, size: record.size, config: record.config, lower }))
    }

    fn lower_dirs(&self, record: &Record) -> LowerDirs {
        LowerDirs { base: self.layers(), dirs: record.layers.iter().map(|layer| format!("{layer}/{TREE}")).collect() }
    }

    fn ids(&self) -> Result<Vec<Digest>, FileError> {
        Ok(list_dir(&self.images())?.iter().filter_map(|name| Digest::from_hex(name)).collect())
    }

    fn whole_record(&self, id: Digest) -> Result<Option<Record>, FileError> {
        Ok(read_record(&self.record_path(id))?.filter(|record| self.is_whole(record)))
    }

    fn is_whole(&self, record: &Record) -> bool {
        record.layers.iter().all(|layer| self.has_layer(layer))
    }

    /// Without its names an image is pulled again, which finds the layers present.
    fn names(&self) -> Result<Names, FileError> {
        let path = self.names_path();
        Ok(read(&path)?.and_then(|json| unless_damaged(&path, serde_json::from_slice(&json))).unwrap_or_default())
    }

    fn names_path(&self) -> PathBuf {
        self.dir.join("names")
    }

    fn record_path(&self, id: Digest) -> PathBuf {
        self.images().join(id.hex())
    }

    fn hold_path(&self, holder: &str) -> Result<PathBuf, FileError> {
        Ok(self.holds().join(element(holder)?))
    }
}

/// The name that the store knows an image by. A digest outranks a tag.
pub(crate) fn full_name(image: &ImageRef) -> String {
    match image.digest() {
        Some(digest) => name_by_digest(image, digest),
        None => format!("{}/{}:{}", image.registry(), image.repository(), image.tag().unwrap_or("latest")),
    }
}

pub(crate) fn name_by_digest(image: &ImageRef, digest: &str) -> String {
    format!("{}/{}@{digest}", image.registry(), image.repository())
}

fn read_record(path: &Path) -> Result<Option<Record>, FileError> {
    Ok(read(path)?.and_then(|json| unless_damaged(path, serde_json::from_slice(&json))))
}

fn unless_damaged<T>(path: &Path, parsed: serde_json::Result<T>) -> Option<T> {
    parsed
        .inspect_err(|error| warn!(path = %path.display(), %error, "passing over a damaged file of the image store"))
        .ok()
}

fn write_json(path: &Path, json: serde_json::Result<Vec<u8>>) -> Result<(), FileError> {
    replace_file(path, &json.during("write", path)?, 0o600)
}
