//! Removes a pod's volumes, knowing only what is on the disk, which the stock kubelet may have put there.

use std::{fs, path::Path};

use ferrolet_backend::{Error, Result};
use ferrolet_storage::{During, Plugin, PodDir, if_present, list_dir, remove_tree};

use crate::mount::{is_mounted, unmount};

const CSI_RECORD: &str = "vol_data.json";

/// A volume that will not go does not keep the others, secrets among them. The first error is reported.
pub(crate) fn tear_down(pod: &PodDir) -> Result<()> {
    let mut outcome = unmount_below(&pod.sub_paths(), 3);
    let mut plugins = list_dir(&pod.volumes())?;
    // Those that may hang come last.
    plugins.sort_by_key(|name| !known(name).is_some_and(Plugin::holds_files));
    for plugin in plugins {
        let directory = pod.volumes().join(&plugin);
        for volume in list_dir(&directory)? {
            outcome = outcome.and(remove_volume(known(&plugin), &directory.join(volume)));
        }
    }
    outcome?;
    Ok(pod.remove_volumes()?)
}

fn known(directory: &str) -> Option<Plugin> {
    Plugin::ALL.into_iter().find(|plugin| plugin.directory() == directory)
}

fn unmount_below(path: &Path, depth: u8) -> Result<()> {
    let Some(deeper) = depth.checked_sub(1) else { return Ok(unmount(path)?) };
    list_dir(path)?.iter().map(|name| unmount_below(&path.join(name), deeper)).fold(Ok(()), Result::and)
}

fn remove_volume(plugin: Option<Plugin>, path: &Path) -> Result<()> {
    match plugin {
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
        None if is_mounted(path)? || is_mounted(&path.join("mount"))? => {
            let path = path.display();
            return Err(Error::failed(format!("{path} is still mounted, by a volume plugin that this agent lacks")));
        }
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
