//! The number that sets one run apart from the others on the machine. A run holds it by a lock on its directory, so a
//! directory that is not locked is one that a killed run left behind.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use ferrolet_node::storage::{During, list_dir, make_dirs};

/// Holds the runs' directories, and the images that they share.
pub const HOME: &str = "/var/lib/ferrolet-run";

pub struct Slot {
    pub number: u8,
    _lock: File,
}

impl Slot {
    /// The lowest number that has no directory.
    pub fn claim() -> Result<Self> {
        let _alone = alone()?;
        let number = (0..=u8::MAX).find(|number| !directory(*number).exists()).context("256 runs are under way")?;
        make_dirs(&directory(number))?;
        Self::lock(number).with_context(|| format!("cannot lock {}", directory(number).display()))
    }

    pub fn abandoned() -> Result<Vec<Self>> {
        let _alone = alone()?;
        Ok(numbers()?.filter_map(Self::lock).collect())
    }

    fn lock(number: u8) -> Option<Self> {
        let lock = File::open(directory(number)).ok()?;
        lock.try_lock().ok().map(|()| Self { number, _lock: lock })
    }

    pub fn directory(&self) -> PathBuf {
        directory(self.number)
    }

    /// Its node's root directory.
    pub fn root_dir(&self) -> PathBuf {
        root_dir(self.number)
    }

    /// The name of its cgroup, its network and its firewall rules.
    pub fn name(&self) -> String {
        format!("ferrolet-run-{}", self.number)
    }

    /// Gives up a slot whose directory is empty. If it was the last, `shared` removes what runs have in common.
    pub fn release(self, shared: impl FnOnce() -> Result<()>) -> Result<()> {
        let _alone = alone()?;
        fs::remove_dir(self.directory()).during("remove", &self.directory())?;
        if numbers()?.next().is_none() { shared() } else { Ok(()) }
    }
}

fn directory(number: u8) -> PathBuf {
    Path::new(HOME).join(number.to_string())
}

fn root_dir(number: u8) -> PathBuf {
    directory(number).join("node")
}

/// The root directory of each run's node.
pub fn root_dirs() -> Result<impl Iterator<Item = PathBuf>> {
    Ok(numbers()?.map(root_dir))
}

fn numbers() -> Result<impl Iterator<Item = u8>> {
    Ok(list_dir(Path::new(HOME))?.into_iter().filter_map(|name| name.parse().ok()))
}

/// No slot comes or goes while the result is kept.
fn alone() -> Result<File> {
    let home = Path::new(HOME);
    make_dirs(home)?;
    Ok(File::open(home).and_then(|lock| lock.lock().map(|()| lock)).during("lock", home)?)
}
