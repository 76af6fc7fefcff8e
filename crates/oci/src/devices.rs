//! The device files that a container gets beyond the runtime's standard few, and the rules that let it open them.

use std::{
    fs::{self, Metadata},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use ferrolet_cri::api;
use ferrolet_storage::{During, FileError, Result, clean_absolute, if_present};
use rustix::fs::{major, minor};

use crate::spec::{Device, DeviceRule};

/// What the runtime sets up itself, and what belongs to other containers.
const NOT_COPIED: [&str; 9] = ["pts", "ptmx", "shm", "fd", "mqueue", "console", ".lxc", ".lxd-mounts", ".udev"];

pub struct Devices {
    pub files: Vec<Device>,
    pub rules: Vec<DeviceRule>,
}

impl Devices {
    /// A privileged container has all of the node's devices.
    pub fn new(privileged: bool) -> Result<Self> {
        let every = DeviceRule { allow: privileged, access: "rwm".into(), ..DeviceRule::default() };
        let files = if privileged { under(Path::new("/dev"), Path::new("/dev"))? } else { Vec::new() };
        Ok(Self { files, rules: vec![every] })
    }

    /// Adds one device, or all that are in a directory.
    pub fn grant(&mut self, asked: &api::Device) -> Result<()> {
        let (source, target) = (Path::new(&asked.host_path), clean_absolute(&asked.container_path));
        let found = if source.is_dir() { under(source, &target)? } else { vec![at(source, target)?] };
        found.into_iter().for_each(|device| self.add(device, &asked.permissions));
        Ok(())
    }

    /// `access` is made of `r`, `w` and `m`; with none, the file is only seen.
    pub fn add(&mut self, device: Device, access: &str) {
        if device.r#type != 'p' && !access.is_empty() {
            let (r#type, major, minor) = (Some(device.r#type), Some(device.major), Some(device.minor));
            self.rules.push(DeviceRule { allow: true, r#type, major, minor, access: access.into() });
        }
        self.files.retain(|earlier| earlier.path != device.path);
        self.files.push(device);
    }
}

/// The node's device at `source`, to be made at `target`.
pub fn at(source: &Path, target: PathBuf) -> Result<Device> {
    let metadata = fs::metadata(source).during("find the device", source)?;
    describe(&metadata, target).ok_or_else(|| FileError::Invalid(format!("{} is not a device", source.display())))
}

fn describe(metadata: &Metadata, path: PathBuf) -> Option<Device> {
    let r#type = match metadata.file_type() {
        kind if kind.is_char_device() => 'c',
        kind if kind.is_block_device() => 'b',
        kind if kind.is_fifo() => 'p',
        _ => return None,
    };
    let (major, minor, file_mode) = (major(metadata.rdev()), minor(metadata.rdev()), metadata.mode() & 0o777);
    Some(Device { path, r#type, major, minor, file_mode, uid: metadata.uid(), gid: metadata.gid() })
}

fn under(source: &Path, target: &Path) -> Result<Vec<Device>> {
    let mut found = Vec::new();
    // Devices come and go while this looks.
    for entry in if_present(fs::read_dir(source)).during("list", source)?.into_iter().flatten().flatten() {
        let (name, Ok(metadata)) = (entry.file_name(), entry.metadata()) else { continue };
        if name.to_str().is_none_or(|name| NOT_COPIED.contains(&name)) {
            continue;
        }
        match metadata.is_dir() {
            true => found.extend(under(&entry.path(), &target.join(name))?),
            false => found.extend(describe(&metadata, target.join(name)).filter(|device| device.r#type != 'p')),
        }
    }
    Ok(found)
}
