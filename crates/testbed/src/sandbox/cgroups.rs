//! The cgroups that the node sees as its root: one in each of the host's hierarchies.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub(super) const CGROUP_FS: &str = "/sys/fs/cgroup";
/// Where the node's own processes live. On cgroup v2 a group with processes cannot give its children controllers.
const SERVICES: &str = "services";
const NEEDED_CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

pub(super) struct Cgroups {
    pub(super) hierarchies: Vec<Hierarchy>,
    /// The v2 controllers that the host's root has not turned on for its children, and that we need.
    borrowed: Vec<&'static str>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Hierarchy {
    pub(super) mount_point: PathBuf,
    /// What `/proc/self/cgroup` lists for it, such as `cpu,cpuacct`. Empty for cgroup v2.
    pub(super) controllers: String,
    root: PathBuf,
}

impl Cgroups {
    /// Works out the cgroups of a node called `name`, without creating them.
    pub(super) fn plan(name: &OsStr) -> Result<Self> {
        if let Ok(enabled) = fs::read_to_string(Path::new(CGROUP_FS).join("cgroup.subtree_control")) {
            // Not under our own group, which has processes in it.
            let root = Path::new(CGROUP_FS).join(name);
            let is_off = |needed: &&str| !enabled.split_whitespace().any(|on| on == *needed);
            return Ok(Self {
                hierarchies: vec![Hierarchy { mount_point: CGROUP_FS.into(), controllers: String::new(), root }],
                borrowed: NEEDED_CONTROLLERS.into_iter().filter(is_off).collect(),
            });
        }
        let mut hierarchies = v1_hierarchies(&fs::read_to_string("/proc/self/cgroup")?, name);
        hierarchies.retain(|hierarchy| hierarchy.root.parent().is_some_and(Path::exists));
        ensure!(!hierarchies.is_empty(), "no cgroup hierarchy is mounted under {CGROUP_FS}");
        Ok(Self { hierarchies, borrowed: Vec::new() })
    }

    pub(super) fn is_v2(&self) -> bool {
        self.hierarchies.iter().all(|hierarchy| hierarchy.mount_point == Path::new(CGROUP_FS))
    }

    pub(super) fn borrowed(&self) -> &[&str] {
        &self.borrowed
    }

    pub(super) fn roots(&self) -> impl Iterator<Item = &Path> {
        self.hierarchies.iter().map(|hierarchy| hierarchy.root.as_path())
    }

    pub(super) fn create(&self) -> Result<()> {
        enable(Path::new(CGROUP_FS), self.borrowed.iter().copied())?;
        for Hierarchy { root, controllers, .. } in &self.hierarchies {
            for group in [root.clone(), root.join(SERVICES)] {
                fs::create_dir(&group).with_context(|| group.display().to_string())?;
                // A v1 cpuset starts with no processors, and takes no process until it has some.
                if controllers.split(',').any(|controller| controller == "cpuset") {
                    for file in ["cpuset.cpus", "cpuset.mems"] {
                        fs::write(group.join(file), fs::read(group.with_file_name(file))?)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Offers the root's controllers to its children. The first process must have passed through it by now.
    pub(super) fn delegate(&self) -> Result<()> {
        for root in self.roots().filter(|_| self.is_v2()) {
            enable(root, fs::read_to_string(root.join("cgroup.controllers"))?.split_whitespace())?;
        }
        Ok(())
    }

    pub(super) fn open_root_procs(&self) -> Result<Vec<File>> {
        self.roots().map(open_procs).collect()
    }

    pub(super) fn open_service_procs(&self) -> Result<Vec<File>> {
        self.roots().map(|root| open_procs(&root.join(SERVICES))).collect()
    }
}

/// The node's groups go under our own, so that whatever limits us also limits it.
fn v1_hierarchies(own_cgroups: &str, name: &OsStr) -> Vec<Hierarchy> {
    let hierarchy = |line: &str| {
        let (controllers, own) = line.split_once(':')?.1.split_once(":/")?;
        let directory = if controllers.is_empty() { "unified" } else { controllers.trim_start_matches("name=") };
        let mount_point = Path::new(CGROUP_FS).join(directory);
        Some(Hierarchy { root: mount_point.join(own).join(name), mount_point, controllers: controllers.to_owned() })
    };
    own_cgroups.lines().filter_map(hierarchy).collect()
}

fn enable<'a>(group: &Path, controllers: impl Iterator<Item = &'a str>) -> Result<()> {
    for controller in controllers {
        fs::write(group.join("cgroup.subtree_control"), format!("+{controller}"))
            .with_context(|| format!("cannot turn on the {controller} controller in {}", group.display()))?;
    }
    Ok(())
}

fn open_procs(group: &Path) -> Result<File> {
    File::options().write(true).open(group.join("cgroup.procs")).with_context(|| group.display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn v1_groups_nest_under_our_own() {
        let own = "3:cpu,cpuacct:/user.slice\n2:name=systemd:/\n0::/a:b\n";
        let roots: Vec<_> = v1_hierarchies(own, "node".as_ref()).into_iter().map(|hierarchy| hierarchy.root).collect();
        let expected = ["cpu,cpuacct/user.slice/node", "systemd/node", "unified/a:b/node"];
        assert_eq!(roots, expected.map(|path| Path::new(CGROUP_FS).join(path)));
    }
}
