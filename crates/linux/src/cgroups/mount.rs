//! The cgroup file system, and all that differs between its two versions.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use ferrolet_rules::resources::{Amounts, CPU, MEMORY};
use ferrolet_storage::{During, FileError, list_dir};
use rustix::process::{Pid, Signal, kill_process};

use crate::{
    files::{self, failed_with, unless_missing},
    spec::{Limits, cpu_shares},
};

const CONTROLLERS: [&str; 6] = ["cpu", "cpuset", "io", "memory", "hugetlb", "pids"];
const REMOVAL_TRIES: u32 = 20;

/// The mounted cgroup hierarchies. A cgroup is named by its path from their root. Every method blocks.
#[derive(Debug, Clone)]
pub struct CgroupMount {
    root: PathBuf,
    unified: bool,
    hierarchies: Vec<PathBuf>,
    controllers: Vec<&'static str>,
}

impl CgroupMount {
    /// Looks at what is mounted at `root`, which is `/sys/fs/cgroup` on a host.
    pub fn open(root: &Path) -> Result<Self, FileError> {
        let offered = unless_missing(files::read(root.join("cgroup.controllers")))?;
        let has = |name: &&str| match &offered {
            Some(offered) => offered.split_whitespace().any(|word| word == *name),
            None => root.join(name).is_dir(),
        };
        let controllers: Vec<_> = CONTROLLERS.into_iter().filter(has).collect();
        if let Some(missing) = ["cpu", "memory"].into_iter().find(|needed| !controllers.contains(needed)) {
            return Err(FileError::Invalid(format!("{} has no {missing} controller", root.display())));
        }
        let hierarchies = match offered {
            Some(_) => vec![root.to_owned()],
            // Controllers that share a hierarchy are links to it.
            None => list_dir(root)?
                .iter()
                .map(|name| root.join(name))
                .filter(|path| !path.is_symlink() && path.join("cgroup.procs").exists())
                .collect(),
        };
        Ok(Self { root: root.into(), unified: offered.is_some(), hierarchies, controllers })
    }

    /// Whether this is cgroup v2.
    pub fn is_unified(&self) -> bool {
        self.unified
    }

    /// Where a controller keeps a cgroup's files.
    pub fn directory(&self, controller: &str, cgroup: &str) -> PathBuf {
        within(&if self.unified { self.root.clone() } else { self.root.join(controller) }, cgroup)
    }

    /// The memory that a cgroup uses and the kernel cannot readily take back, in bytes.
    pub fn working_set(&self, cgroup: &str) -> Result<i64, FileError> {
        Ok(self.usage_and_working_set(cgroup)?.1)
    }

    /// All the memory that is charged to a cgroup, and its working set.
    pub(crate) fn usage_and_working_set(&self, cgroup: &str) -> Result<(i64, i64), FileError> {
        let directory = self.directory("memory", cgroup);
        let stat_path = directory.join("memory.stat");
        let stat = files::read(&stat_path)?;
        let stat = |key| files::number::<i64>(files::field(&stat, key), &stat_path);
        let (usage, inactive) = match self.unified {
            true => ("memory.current", "inactive_file"),
            false => ("memory.usage_in_bytes", "total_inactive_file"),
        };
        let usage = match unless_missing(files::read_number(directory.join(usage)))? {
            Some(usage) => usage,
            // The root of a v2 hierarchy has no counter.
            None => stat("anon")? + stat("file")?,
        };
        Ok((usage, (usage - stat(inactive)?).max(0)))
    }

    /// Holds a cgroup of the host's to those of `cpu`, `memory` and `pid` that are reserved for it.
    pub(super) fn reserve(&self, cgroup: &str, reserved: &Amounts) -> Result<(), FileError> {
        reserved.iter().try_for_each(|(resource, amount)| match resource.as_str() {
            CPU => self.set_shares(cgroup, cpu_shares(*amount)),
            MEMORY => self.set(cgroup, &format!("memory.{}", self.limit_file()), &amount.to_string()),
            "pid" => self.set(cgroup, "pids.max", &amount.to_string()),
            _ => Ok(()),
        })
    }

    /// Whether a cgroup's use of swap can be limited.
    pub(super) fn limits_swap(&self, cgroup: &str) -> bool {
        let file = if self.unified { "memory.swap.max" } else { "memory.memsw.limit_in_bytes" };
        self.directory("memory", cgroup).join(file).exists()
    }

    pub(super) fn create(&self, cgroup: &str) -> Result<(), FileError> {
        self.directories(cgroup).try_for_each(|path| fs::create_dir_all(&path).during("create", &path))
    }

    /// Creates a cgroup whose children have every controller.
    pub(super) fn create_parent(&self, cgroup: &str) -> Result<(), FileError> {
        self.create(cgroup)?;
        if self.unified {
            let wanted: Vec<_> = self.controllers.iter().map(|name| format!("+{name}")).collect();
            for end in cgroup.match_indices('/').map(|(end, _)| end).chain([cgroup.len()]) {
                files::write(&within(&self.root, &cgroup[..end]).join("cgroup.subtree_control"), &wanted.join(" "))?;
            }
        }
        Ok(())
    }

    /// The names of a cgroup's children in any hierarchy, with repeats.
    pub(super) fn children(&self, cgroup: &str) -> Result<Vec<String>, FileError> {
        let mut children = Vec::new();
        for directory in self.directories(cgroup) {
            children.extend(subdirectories(&directory)?);
        }
        Ok(children)
    }

    pub(super) fn has_children(&self, cgroup: &str) -> Result<bool, FileError> {
        Ok(!subdirectories(&self.directory("memory", cgroup))?.is_empty())
    }

    /// Removes a cgroup and those under it, and kills whatever is left in them.
    pub fn remove(&self, cgroup: &str) -> Result<(), FileError> {
        self.directories(cgroup).try_for_each(|directory| remove_tree(&directory))
    }

    pub(super) fn set_shares(&self, cgroup: &str, shares: i64) -> Result<(), FileError> {
        match self.unified {
            true => self.set(cgroup, "cpu.weight", &cpu_weight(shares).to_string()),
            false => self.set(cgroup, "cpu.shares", &shares.to_string()),
        }
    }

    /// Writes every limit; one that is absent is lifted.
    pub(super) fn set_limits(&self, cgroup: &str, limits: &Limits) -> Result<(), FileError> {
        self.set_shares(cgroup, limits.cpu_shares)?;
        let unlimited = if self.unified { "max" } else { "-1" };
        let text = |limit: Option<i64>| limit.map_or(unlimited.into(), |limit| limit.to_string());
        if self.unified {
            self.set(cgroup, "cpu.max", &format!("{} {}", text(limits.cpu_quota), limits.cpu_period))?;
        } else {
            self.set(cgroup, "cpu.cfs_period_us", &limits.cpu_period.to_string())?;
            self.set(cgroup, "cpu.cfs_quota_us", &text(limits.cpu_quota))?;
        }
        if let Some(pids) = limits.pids {
            self.set(cgroup, "pids.max", &pids.to_string())?;
        }
        for (size, bytes) in &limits.huge_pages {
            self.set(cgroup, &format!("hugetlb.{size}.{}", self.limit_file()), &bytes.to_string())?;
        }
        self.set(cgroup, &format!("memory.{}", self.limit_file()), &text(limits.memory))
    }

    /// The CPU quota and the memory limit that are in force.
    pub(super) fn quota_and_memory(&self, cgroup: &str) -> Result<[Option<i64>; 2], FileError> {
        let limit = |controller, file: &str| {
            let text = files::read(self.directory(controller, cgroup).join(file))?;
            Ok(text.split_whitespace().next().and_then(|word| word.parse().ok()).filter(|limit| *limit >= 0))
        };
        let quota = if self.unified { "cpu.max" } else { "cpu.cfs_quota_us" };
        Ok([limit("cpu", quota)?, limit("memory", &format!("memory.{}", self.limit_file()))?])
    }

    fn limit_file(&self) -> &'static str {
        if self.unified { "max" } else { "limit_in_bytes" }
    }

    /// Kernels are built without the huge page or process controller, and then have no such limit.
    fn set(&self, cgroup: &str, file: &str, value: &str) -> Result<(), FileError> {
        match self.controllers.iter().find(|name| file.split('.').next() == Some(name)) {
            Some(controller) => files::write(&self.directory(controller, cgroup).join(file), value),
            None => Ok(()),
        }
    }

    fn directories(&self, cgroup: &str) -> impl Iterator<Item = PathBuf> {
        self.hierarchies.iter().map(move |hierarchy| within(hierarchy, cgroup))
    }
}

/// Shares on the scale of cgroup v2.
pub(super) fn cpu_weight(shares: i64) -> i64 {
    1 + (shares - 2) * 9999 / 262_142
}

fn within(hierarchy: &Path, cgroup: &str) -> PathBuf {
    hierarchy.join(cgroup.trim_start_matches('/'))
}

fn subdirectories(directory: &Path) -> Result<Vec<String>, FileError> {
    let entries = unless_missing(fs::read_dir(directory).during("list", directory))?.into_iter().flatten().flatten();
    let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(directories.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}

fn remove_tree(directory: &Path) -> Result<(), FileError> {
    let remove = || unless_missing(fs::remove_dir(directory).during("remove", directory)).map(drop);
    for tries in 0..REMOVAL_TRIES {
        if !failed_with(&remove(), io::ErrorKind::ResourceBusy) {
            break;
        }
        // A runtime whose caller went away in the middle of a start can leave a process behind.
        let members = unless_missing(files::read(directory.join("cgroup.procs")))?.unwrap_or_default();
        for pid in members.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
            // It may be gone already, and if it stays the removal fails.
            kill_process(pid, Signal::KILL).ok();
        }
        subdirectories(directory)?.iter().try_for_each(|child| remove_tree(&directory.join(child)))?;
        std::thread::sleep(Duration::from_millis(1) * tries);
    }
    remove()
}
