//! What the driver does to volumes. All of it may be repeated.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use ferrolet_csi::api::*;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount};
use serde_json::{Value, json};

use crate::Driver;

impl Driver {
    pub fn stage(&self, call: NodeStageVolumeRequest) -> Result<()> {
        if is_block(call.volume_capability.as_ref()) {
            return self.device(&call.volume_id).map(drop);
        }
        bind(&self.files(&call.volume_id)?, &call.staging_target_path)
    }

    pub fn publish(&self, call: NodePublishVolumeRequest) -> Result<()> {
        let (staging, target) = (&call.staging_target_path, &call.target_path);
        let source = if is_block(call.volume_capability.as_ref()) {
            self.device(&call.volume_id)?
        } else if staging.is_empty() {
            self.files(&call.volume_id)?
        } else {
            ensure!(is_mounted(staging)?, "the volume is not staged");
            staging.into()
        };
        // Making the parent is the node's job.
        match source.is_dir() {
            _ if Path::new(target).exists() => {}
            true => fs::create_dir(target)?,
            false => drop(File::create(target)?),
        }
        bind(&source, target)?;
        if call.readonly {
            mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        Ok(())
    }

    fn files(&self, handle: &str) -> Result<PathBuf> {
        let path = self.directory.join("volumes").join(handle);
        fs::create_dir_all(&path)?;
        Ok(path)
    }

    /// A link, in the volume's directory, to a loop device.
    fn device(&self, handle: &str) -> Result<PathBuf> {
        let link = self.files(handle)?.join("device");
        if !link.exists() {
            // The testbed finds the devices of a node that was killed by these files.
            let disks = Path::new("/var/lib/kubelet/plugins").join(&self.name);
            let image = disks.join(format!("{handle}.disk"));
            fs::create_dir_all(disks)?;
            File::create(&image)?.set_len(1 << 20)?;
            let device = losetup(&["--find", "--show", &image.to_string_lossy()])?;
            self.devices.lock().push(File::open(&device)?);
            // A device that is open is detached when it is last closed.
            losetup(&["--detach", &device])?;
            symlink(device, &link)?;
        }
        Ok(link)
    }
}

pub fn unpublish(call: &NodeUnpublishVolumeRequest) -> Result<()> {
    let target = Path::new(&call.target_path);
    unmount(&call.target_path)?;
    match target.is_dir() {
        _ if !target.exists() => Ok(()),
        true => Ok(fs::remove_dir(target)?),
        false => Ok(fs::remove_file(target)?),
    }
}

pub fn unmount(path: &str) -> Result<()> {
    if is_mounted(path)? {
        rustix::mount::unmount(path, UnmountFlags::empty()).with_context(|| format!("cannot unmount {path}"))?;
    }
    Ok(())
}

fn bind(source: &Path, target: &str) -> Result<()> {
    if !is_mounted(target)? {
        mount_bind(source, target).with_context(|| format!("cannot mount on {target}"))?;
    }
    Ok(())
}

fn is_mounted(path: &str) -> Result<bool> {
    Ok(fs::read_to_string("/proc/self/mountinfo")?.lines().any(|line| line.split(' ').nth(4) == Some(path)))
}

fn is_block(capability: Option<&VolumeCapability>) -> bool {
    capability.is_some_and(|capability| capability.block.is_some())
}

fn losetup(arguments: &[&str]) -> Result<String> {
    let output = Command::new("losetup").args(arguments).output()?;
    ensure!(output.status.success(), "losetup: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

fn describe(capability: Option<&VolumeCapability>) -> Value {
    let mode = capability.and_then(|capability| capability.access_mode.as_ref()).map(|mode| mode.mode().as_str_name());
    let mount = capability.and_then(|capability| capability.mount.clone()).unwrap_or_default();
    json!({"mode": mode, "type": mount.fs_type, "flags": mount.mount_flags, "group": mount.volume_mount_group})
}

pub fn describe_stage(call: &NodeStageVolumeRequest) -> Value {
    json!({
        "handle": call.volume_id,
        "capability": describe(call.volume_capability.as_ref()),
        "attachment": call.publish_context,
        "secrets": call.secrets,
        "context": call.volume_context,
    })
}

pub fn describe_publish(call: &NodePublishVolumeRequest) -> Value {
    json!({
        "handle": call.volume_id,
        "capability": describe(call.volume_capability.as_ref()),
        "attachment": call.publish_context,
        "secrets": call.secrets,
        "context": call.volume_context,
        "readOnly": call.readonly,
    })
}

pub fn describe_expand(call: &NodeExpandVolumeRequest) -> Value {
    json!({"bytes": call.capacity_range.as_ref().map(|range| range.required_bytes), "path": call.volume_path})
}
