//! What a pod's volume mounts mean for any kind of storage.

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
        let own = mounts.or_empty().iter().filter(|mount| mount.name == volume);
        for outer in own.map(|mount| clean_absolute(&mount.mount_path)) {
            // This runs for each volume, so most mounts are ruled out before their paths are parsed.
            let last = outer.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            let near = mounts.or_empty().iter().filter(|mount| mount.mount_path.contains(last));
            let places = near.map(|mount| clean_absolute(&mount.mount_path));
            let mut inside: Vec<_> = places.filter(|place| place.starts_with(&outer) && *place != outer).collect();
            // In path order, whatever lies inside a mount follows it directly.
            inside.sort_unstable();
            inside.dedup_by(|later, earlier| later.starts_with(earlier));
            nested
                .extend(inside.iter().filter_map(|place| place.strip_prefix(&outer).ok()?.to_str()).map(str::to_owned));
        }
    }
    nested.sort_unstable();
    nested.dedup();
    nested
}
