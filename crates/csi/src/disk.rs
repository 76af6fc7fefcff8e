//! The directories and records of CSI volumes, which are the stock kubelet's. All that is not a path blocks.
//!
//! A directory that a driver mounts on is only ever removed with `rmdir`, which fails while anything is mounted or left there.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use ferrolet_backend::{Error, Result};
use ferrolet_storage::{During, Plugin, PodDirs, element, if_present, list_dir, make_dirs, replace_file};
use ferrolet_volumes::BlockMap;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::book::{Book, Form, User, VolumeId};

const RECORD: &str = "vol_data.json";
const DEVICES: &str = "volumeDevices";

pub fn sha256(parts: &[&str]) -> String {
    digest(&SHA256, parts.concat().as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The name of the volume's VolumeAttachment.
pub fn attachment_name(id: &VolumeId, node: &str) -> String {
    format!("csi-{}", sha256(&[&id.handle, &id.driver, node]))
}

pub struct Disk {
    pods: PodDirs,
    plugin: PathBuf,
}

/// Where a volume is staged.
#[derive(Clone)]
pub struct Staging {
    path: PathBuf,
    /// The directory of its record.
    home: PathBuf,
    /// A block volume's other directories, innermost first.
    others: Vec<PathBuf>,
}

/// Where a volume is published for one pod.
#[derive(Clone)]
pub struct Place {
    pub target: PathBuf,
    /// The directory of its record, which a block volume shares with its staging.
    home: PathBuf,
    pub block: Option<BlockMap>,
}

impl Disk {
    /// Links in `root` stay, because drivers see the directory under the name that it was given.
    pub fn new(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root).during("resolve", root)?;
        Ok(Self { plugin: root.join("plugins/kubernetes.io/csi"), pods: PodDirs::new(root) })
    }

    pub fn staging(&self, id: &VolumeId) -> Result<Staging> {
        if let Form::Block(name) = &id.form {
            let (all, name) = (self.plugin.join(DEVICES), element(name)?);
            let (own, path) = (all.join(name), all.join("staging").join(name));
            let home = own.join("data");
            return Ok(Staging { path, home, others: vec![all.join("publish").join(name), own.join("dev"), own] });
        }
        let home = self.plugin.join(element(&id.driver)?).join(sha256(&[&id.handle]));
        Ok(Staging { path: home.join("globalmount"), home, others: Vec::new() })
    }

    pub fn place(&self, user: &User, is_block: bool) -> Result<Place> {
        let pod = self.pods.pod(&user.pod)?;
        if !is_block {
            let home = pod.volume(Plugin::Csi, &user.name)?.path().to_owned();
            return Ok(Place { target: home.join("mount"), home, block: None });
        }
        let (link, all) = (pod.device(Plugin::Csi, &user.name)?, self.plugin.join(DEVICES));
        let (own, target) = (all.join(&user.name), all.join("publish").join(&user.name).join(&*user.pod));
        Ok(Place {
            target,
            home: own.join("data"),
            block: Some(BlockMap { link, pin: own.join("dev").join(&*user.pod) }),
        })
    }

    /// All that may be staged or published. It looks at no mount, so a dead server cannot hold it up.
    pub fn recover(&self) -> Result<Book> {
        let mut book = Book::default();
        for group in list_dir(&self.plugin)?.iter().filter(|group| self.plugin.join(group).is_dir()) {
            for name in list_dir(&self.plugin.join(group))? {
                let home = self.plugin.join(group).join(&name);
                let found = if group == DEVICES { read(&home.join("data"), Some(&name)) } else { read(&home, None) };
                book.volumes.extend(found.map(|id| (id, Default::default())));
            }
        }
        // The stock kubelet links a pod to its device after publishing it, and removes the link before unpublishing.
        let (mut devices, publish) = (BTreeMap::<_, Vec<_>>::new(), self.plugin.join(DEVICES).join("publish"));
        for name in list_dir(&publish)? {
            for pod in list_dir(&publish.join(&name))? {
                devices.entry(pod).or_default().push(name.clone());
            }
        }
        for pod in self.pods.list()? {
            let (home, published) = (self.pods.pod(&pod)?, devices.remove(&*pod).unwrap_or_default());
            for (directory, more, is_block) in [(home.volumes(), Vec::new(), false), (home.devices(), published, true)]
            {
                for name in list_dir(&directory.join(Plugin::Csi.directory()))?.into_iter().chain(more) {
                    let user = User { pod: pod.clone(), name };
                    match read(&self.place(&user, is_block)?.home, is_block.then_some(&user.name)) {
                        Some(id) => book.enter(&id, &user, false),
                        None => {
                            tracing::warn!(%pod, volume = user.name, "a CSI volume has no readable {RECORD}");
                            book.nameless.insert(user)
                        }
                    };
                }
            }
        }
        Ok(book)
    }
}

fn read(home: &Path, block: Option<&String>) -> Option<VolumeId> {
    let record: Value = serde_json::from_slice(&fs::read(home.join(RECORD)).ok()?).ok()?;
    let field = |key: &str| record[key].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let files = if record["volumeLifecycleMode"] == "Ephemeral" { Form::Inline } else { Form::Files };
    let form = block.cloned().map_or(files, Form::Block);
    Some(VolumeId { driver: field("driverName")?, handle: field("volumeHandle")?, form })
}

fn write(home: &Path, id: &VolumeId, mut record: Value, label: Option<&str>) -> Result<()> {
    (record["driverName"], record["volumeHandle"]) = (json!(id.driver), json!(id.handle));
    if let Some(label) = label {
        record["seLinuxMountContext"] = json!(label);
    }
    let (path, text) = (home.join(RECORD), format!("{record}\n"));
    if !fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
        make_dirs(home)?;
        replace_file(&path, text.as_bytes(), 0o644)?;
    }
    Ok(())
}

/// Removes a record, any draft of it that a crash left, and their directory.
fn erase(home: &Path) -> Result<()> {
    for name in list_dir(home)?.iter().filter(|name| name.trim_start_matches('.').starts_with(RECORD)) {
        fs::remove_file(home.join(name)).during("remove", &home.join(name))?;
    }
    remove_empty(home)
}

fn remove_empty(directory: &Path) -> Result<()> {
    Ok(if_present(fs::remove_dir(directory)).map(drop).during("remove", directory)?)
}

/// Asks the parent, because a mount whose server has died answers nothing.
fn is_listed(path: &Path) -> Result<bool> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(false) };
    Ok(list_dir(parent)?.iter().any(|listed| name == &**listed))
}

impl Staging {
    pub fn text(&self) -> String {
        self.path.to_string_lossy().into_owned()
    }

    /// Whether a driver may have been asked to stage the volume.
    pub fn is_begun(&self) -> Result<bool> {
        is_listed(&self.path)
    }

    /// Prepares for `NodeStageVolume`, and says whether this is the first try.
    pub fn begin(&self, id: &VolumeId, label: Option<&str>) -> Result<bool> {
        if id.form == Form::Files {
            write(&self.home, id, json!({}), label)?;
        }
        let is_first = !self.is_begun()?;
        if is_first {
            make_dirs(&self.path)?;
        }
        Ok(is_first)
    }

    /// Notes that nothing is staged.
    pub fn end(&self) -> Result<()> {
        remove_empty(&self.path)
    }

    /// Removes all that is left of a volume with no users.
    pub fn clear(&self) -> Result<()> {
        self.end()?;
        erase(&self.home)?;
        self.others.iter().try_for_each(|directory| remove_empty(directory))
    }
}

impl Place {
    pub fn target_text(&self) -> String {
        self.target.to_string_lossy().into_owned()
    }

    /// Whether a driver may have been asked to publish the volume.
    pub fn is_begun(&self) -> Result<bool> {
        match &self.block {
            Some(block) => Ok(is_listed(&block.link)? || self.has_target()?),
            None => is_listed(&self.home),
        }
    }

    /// Whether the driver has made the target.
    pub fn has_target(&self) -> Result<bool> {
        is_listed(&self.target)
    }

    /// Lets go of a block volume's device.
    pub fn release(&self) -> Result<()> {
        self.block.as_ref().map_or(Ok(()), BlockMap::release)
    }

    /// Writes the record. A block volume needs it before it is staged.
    pub fn record(&self, id: &VolumeId, name: &str, node: &str, label: Option<&str>) -> Result<()> {
        let mut record = json!({"specVolID": name, "nodeName": node, "attachmentID": attachment_name(id, node)});
        match id.form {
            Form::Files => record["volumeLifecycleMode"] = json!("Persistent"),
            Form::Inline => record["volumeLifecycleMode"] = json!("Ephemeral"),
            Form::Block(_) => {}
        }
        write(&self.home, id, record, label)
    }

    /// Prepares for `NodePublishVolume`, whose target the driver makes.
    pub fn begin(&self) -> Result<()> {
        self.target.parent().map(make_dirs).transpose()?;
        self.block.as_ref().map_or(Ok(()), |block| block.link_to(&self.target))
    }

    /// Removes what is left once nothing is published, and fails if something still is.
    pub fn clear(&self) -> Result<()> {
        let removed = match &self.block {
            Some(_) if !self.target.is_dir() => fs::remove_file(&self.target),
            _ => fs::remove_dir(&self.target),
        };
        if let Err(error) = if_present(removed) {
            return Err(Error::failed(format!("{} is still mounted or not empty: {error}", self.target.display())));
        }
        match &self.block {
            Some(block) => Ok(if_present(fs::remove_file(&block.link)).map(drop).during("remove", &block.link)?),
            None => erase(&self.home),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_book_is_read_back_from_the_disk() {
        let root = tempfile::tempdir().unwrap();
        let disk = Disk::new(root.path()).unwrap();
        let id = |handle: &str, form| VolumeId { driver: "d".into(), handle: handle.into(), form };
        let user = |name: &str| User { pod: "pod".into(), name: name.into() };
        let mounts = [
            (user("files"), id("1", Form::Files)),
            (user("inline"), id("2", Form::Inline)),
            (user("raw"), id("3", Form::Block("raw".into()))),
            (user("damaged"), id("4", Form::Files)),
        ];
        let place = |(user, id): &(User, VolumeId)| disk.place(user, matches!(id.form, Form::Block(_))).unwrap();
        for mount in &mounts {
            assert!(!place(mount).is_begun().unwrap());
            place(mount).record(&mount.1, &mount.0.name, "node", None).unwrap();
            place(mount).begin().unwrap();
        }
        fs::write(place(&mounts[3]).home.join(RECORD), "{\"driverN").unwrap();
        let orphan = id("5", Form::Files);
        assert!(disk.staging(&orphan).unwrap().begin(&orphan, None).unwrap());

        let book = disk.recover().unwrap();
        let expected = mounts.clone().map(|(user, id)| (user, Some(id).filter(|id| id.handle != "4")));
        assert_eq!((book.of_pod(&"pod".into()), book.unused()), (expected.into(), vec![orphan.clone()]));

        // What a driver leaves behind may be the only copy.
        let left = place(&mounts[0]).target.join("data");
        fs::create_dir_all(&left).unwrap();
        assert!(place(&mounts[0]).clear().is_err() && disk.recover().unwrap().volumes.contains_key(&mounts[0].1));
        fs::remove_dir(left).unwrap();
        mounts.iter().for_each(|mount| place(mount).clear().unwrap());
        [&orphan, &mounts[2].1].iter().for_each(|id| disk.staging(id).unwrap().clear().unwrap());
        let book = disk.recover().unwrap();
        assert!(book.volumes.is_empty() && book.nameless.is_empty());
    }
}
