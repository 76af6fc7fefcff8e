//! Removes a pod's volumes, knowing only what is on the disk, which the stock kubelet may have put there.

use std::{fs, path::Path};

use ferrolet_backend::{Error, Result};
use ferrolet_storage::{During, Plugin, PodDir, PodDirs, if_present, list_dir, remove_tree};

use crate::{
    BlockMap,
    mount::{is_mounted, unmount},
};

const CSI_RECORD: &str = "vol_data.json";

/// Removes all but the volumes of CSI drivers. One that will not go does not keep the others, secrets among them. The
/// first error is reported.
pub(crate) fn own_volumes(dirs: &PodDirs, uid: &str) -> Result<()> {
    let pod = dirs.pod(uid)?;
    let mut outcome = unmount_below(&pod.sub_paths(), 3);
    let mut plugins = list_dir(&pod.volumes())?;
    // Those that may hang come last.
    plugins.sort_by_key(|name| !known(name).is_some_and(Plugin::holds_files));
    for plugin in plugins.iter().filter(|name| known(name) != Some(Plugin::Csi)) {
        outcome = outcome.and(remove_volumes_of(&pod, plugin));
    }
    for name in list_dir(&pod.devices().join(Plugin::Local.directory()))? {
        outcome = outcome.and(remove_local_device(&BlockMap::of_local(dirs, uid, &name)?));
    }
    outcome
}

/// Removes everything, provided that no driver has anything left.
pub(crate) fn tear_down(dirs: &PodDirs, uid: &str) -> Result<()> {
    let pod = dirs.pod(uid)?;
    own_volumes(dirs, uid)?;
    remove_volumes_of(&pod, Plugin::Csi.directory())?;
    for plugin in list_dir(&pod.devices())? {
        let links = pod.devices().join(plugin);
        if let Some(link) = list_dir(&links)?.iter().map(|name| links.join(name)).find(|link| link.exists()) {
            return Err(still_mounted(&link));
        }
    }
    Ok(pod.remove_volumes()?)
}

fn remove_volumes_of(pod: &PodDir, plugin: &str) -> Result<()> {
    let directory = pod.volumes().join(plugin);
    list_dir(&directory)?
        .iter()
        .map(|volume| remove_volume(known(plugin), &directory.join(volume)))
        .fold(Ok(()), Result::and)
}

fn remove_local_device(map: &BlockMap) -> Result<()> {
    map.release()?;
    // It stays while other pods have the device.
    map.pin.parent().map(fs::remove_dir);
    Ok(fs::remove_file(&map.link).during("remove", &map.link)?)
}

fn still_mounted(path: &Path) -> Error {
    Error::failed(format!("{} is still mounted, by a volume plugin that this agent lacks", path.display()))
}

fn known(directory: &str) -> Option<Plugin> {
    Plugin::ALL.into_iter().find(|plugin| plugin.directory() == directory)
}

fn unmount_below(path: &Path, depth: u8) -> Result<()> {
    let Some(deeper) = depth.checked_sub(1) else { return Ok(unmount(path)?) };
    list_dir(path)?.iter().map(|name| unmount_below(&path.join(name), deeper)).fold(Ok(()), Result::and)
}

fn remove_volume(plugin: Option<Plugin>, path: &Path) -> Result<()> {
    match plugin.filter(|plugin| *plugin != Plugin::Csi) {
        // What is in such a directory is never the pod's to lose.
        Some(Plugin::Nfs | Plugin::Local) => {
            unmount(path)?;
            fs::remove_dir(path).during("remove", path)?;
        }
        Some(_) => {
            unmount(path)?;
            remove_tree(path)?;
        }
        // A CSI volume is mounted one level down, beside the record that is needed to unmount it.
        None if is_mounted(path)? || is_mounted(&path.join("mount"))? => return Err(still_mounted(path)),
        // Files that are left there may be a persistent volume's only copy, so only empty directories go.
        None => {
            let mount = path.join("mount");
            if_present(fs::remove_dir(&mount)).during("remove", &mount)?;
            if list_dir(path)? == [CSI_RECORD] {
                remove_tree(&path.join(CSI_RECORD))?;
            }
            fs::remove_dir(path).during("remove", path)?;
        }
    }
    Ok(())
}
