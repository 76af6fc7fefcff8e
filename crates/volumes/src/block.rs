//! Giving a block device to a pod, as the stock kubelet does (`MapBlockVolume`). All of it blocks, and may be repeated.

use std::{
    fs::{self, File},
    os::unix::fs::{FileTypeExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use ferrolet_backend::{Error, Result};
use ferrolet_storage::{During, Plugin, PodDirs, element, if_present, list_dir, make_dirs};

use crate::mount::{is_mounted, run, unmount};

/// The two places where one pod has one device.
#[derive(Debug, Clone)]
pub struct BlockMap {
    /// The link in the pod's directory, which containers are given.
    pub link: PathBuf,
    /// A bind mount of the device. A loop device keeps it open, so that its name cannot pass to another disk.
    pub pin: PathBuf,
}

impl BlockMap {
    pub(crate) fn of_local(dirs: &PodDirs, pod: &str, name: &str) -> Result<Self> {
        let all = dirs.path().with_file_name("plugins").join(Plugin::Local.directory()).join("volumeDevices");
        Ok(Self { link: dirs.pod(pod)?.device(Plugin::Local, name)?, pin: all.join(element(name)?).join(pod) })
    }

    /// Makes the link.
    pub fn link_to(&self, device: &Path) -> Result<()> {
        if fs::read_link(&self.link).is_ok_and(|target| target == device) {
            return Ok(());
        }
        self.link.parent().map(make_dirs).transpose()?;
        if_present(fs::remove_file(&self.link)).and_then(|_| symlink(device, &self.link)).during("link", &self.link)?;
        Ok(())
    }

    /// Pins the device.
    pub fn hold(&self, device: &Path) -> Result<()> {
        if !device.metadata().during("inspect", device)?.file_type().is_block_device() {
            return Err(Error::failed(format!("{} is not a block device", device.display())));
        }
        if !is_mounted(&self.pin)? {
            self.pin.parent().map(make_dirs).transpose()?;
            File::create(&self.pin).during("create", &self.pin)?;
            rustix::mount::mount_bind(device, &self.pin).during("mount", device)?;
        }
        if self.loop_devices()?.is_empty() {
            run(Command::new("losetup").arg("-f").arg(&self.pin), "hold", &self.pin)?;
        }
        Ok(())
    }

    /// Removes the pin.
    pub fn release(&self) -> Result<()> {
        for device in self.loop_devices()? {
            run(Command::new("losetup").arg("-d").arg(&device), "detach", &device)?;
        }
        unmount(&self.pin)?;
        Ok(if_present(fs::remove_file(&self.pin)).map(drop).during("remove", &self.pin)?)
    }

    fn loop_devices(&self) -> Result<Vec<PathBuf>> {
        let Some(pin) = if_present(self.pin.canonicalize()).during("resolve", &self.pin)? else {
            return Ok(Vec::new());
        };
        let all = Path::new("/sys/block");
        let holds = |name: &&String| {
            let backing = fs::read_to_string(all.join(name).join("loop/backing_file"));
            backing.is_ok_and(|backing| Path::new(backing.trim_end().trim_end_matches(" (deleted)")) == pin)
        };
        Ok(list_dir(all)?.iter().filter(holds).map(|name| Path::new("/dev").join(name)).collect())
    }
}
