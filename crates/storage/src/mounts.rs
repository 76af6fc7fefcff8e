//! What a pod's volume mounts mean for any kind of storage.

use std::path::PathBuf;

use ferrolet_backend::{
    Error, OrEmpty, PodExt,
    api::{Container, Pod, Volume, VolumeMount},
};

use crate::clean_absolute;

/// The error with which a container waits when one of its mounts cannot be prepared.
pub fn mount_error(container: &str, mount: &VolumeMount, cause: &dyn std::fmt::Display) -> Error {
    let part = if mount.sub_path.is_some() || mount.sub_path_expr.is_some() { "subPath for " } else { "" };
    let message = format!("failed to prepare {part}volumeMount {:?} of container {container:?}: {cause}", mount.name);
    Error::waiting("CreateContainerConfigError", message)
}

/// One mount of a container, with what it refers to.
#[derive(Debug, Clone, Copy)]
pub struct WantedMount<'a> {
    /// The mount.
    pub declared: &'a VolumeMount,
    /// Its volume.
    pub volume: &'a Volume,
    /// The path within the volume, unless all of it is meant.
    pub sub_path: Option<&'a str>,
}

/// A container's mounts in its order, given the arguments of `PodStorage::mounts`.
pub fn wanted_mounts<'a>(
    pod: &'a Pod,
    container: &'a Container,
    sub_paths: &'a [String],
) -> Result<Vec<WantedMount<'a>>, Error> {
    let want = |(index, declared): (usize, &'a VolumeMount)| {
        let volume = pod.volumes().iter().find(|volume| volume.name == declared.name);
        let volume = volume.ok_or_else(|| mount_error(&container.name, declared, &"the pod has no such volume"))?;
        let sub_path = sub_paths.get(index).map(String::as_str).filter(|path| !path.is_empty());
        Ok(WantedMount { declared, volume, sub_path })
    };
    container.volume_mounts.or_empty().iter().enumerate().map(want).collect()
}

/// Where, relative to `volume`, containers mount other volumes directly inside it (`getNestedMountpoints`).
pub fn nested_mount_points(pod: &Pod, volume: &str) -> Vec<String> {
    let ephemeral = pod.spec().ephemeral_containers.or_empty().iter().map(|container| &container.volume_mounts);
    let mut nested = Vec::new();
    for mounts in pod.declared_containers().map(|container| &container.volume_mounts).chain(ephemeral) {
        // In path order, whatever lies inside a mount follows it directly.
        let mut places: Vec<_> =
            mounts.or_empty().iter().map(|mount| (clean_absolute(&mount.mount_path), mount.name == volume)).collect();
        places.sort_unstable();
        let mut enclosing: Vec<&(PathBuf, bool)> = Vec::new();
        for entry @ (path, _) in &places {
            while enclosing.pop_if(|(outer, _)| !path.starts_with(outer)).is_some() {}
            let inside = enclosing.last().filter(|(outer, ours)| *ours && outer != path);
            nested.extend(inside.and_then(|(outer, _)| path.strip_prefix(outer).ok()?.to_str()).map(str::to_owned));
            enclosing.push(entry);
        }
    }
    nested.sort_unstable();
    nested.dedup();
    nested
}
