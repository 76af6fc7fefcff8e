//! What the machine is and has. Every function here blocks.

use std::path::Path;

use ferrolet_backend::{
    ApiQuantity, ResourceList,
    api::{NodeSwapStatus, NodeSystemInfo},
};
use ferrolet_formats::Quantity;
use ferrolet_rules::resources::{Amounts, CPU, MEMORY};
use ferrolet_storage::{During, FileError, list_dir};

use crate::files;

const CPU_DIRECTORY: &str = "/sys/devices/system/cpu";

/// How much a machine has.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Size {
    /// Logical processors that are online.
    pub cpus: i64,
    /// Bytes of memory.
    pub memory: i64,
    /// Bytes of swap.
    pub swap: i64,
    /// The most processes and threads.
    pub pids: i64,
    /// Each size of huge page that the kernel supports.
    pub huge_pages: Vec<HugePages>,
}

/// The huge pages of one size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HugePages {
    /// Bytes in a page.
    pub page_size: i64,
    /// Bytes in all of them.
    pub bytes: i64,
}

impl HugePages {
    /// The size as cgroup files spell it, such as `2MB`.
    pub(crate) fn kernel_name(&self) -> String {
        let units = [(30, "GB"), (20, "MB")];
        let (shift, unit) = units.into_iter().find(|(shift, _)| self.page_size >> shift > 0).unwrap_or((10, "KB"));
        format!("{}{unit}", self.page_size >> shift)
    }

    /// The amount of this size, however the resource's name spells it.
    pub(crate) fn amount_in(&self, amounts: &Amounts) -> i64 {
        let size = |name: &str| Some(Quantity::parse(name.strip_prefix("hugepages-")?).ok()?.value());
        amounts.iter().find(|(name, _)| size(name) == Some(self.page_size)).map_or(0, |(_, bytes)| *bytes)
    }
}

impl Size {
    /// This machine's.
    pub fn read() -> Result<Self, FileError> {
        let meminfo_path = Path::new("/proc/meminfo");
        let meminfo = files::read(meminfo_path)?;
        let bytes = |key| files::number::<i64>(files::field(&meminfo, key), meminfo_path).map(|kib| kib * 1024);
        Ok(Self {
            cpus: count_cpus(&files::read(Path::new(CPU_DIRECTORY).join("online"))?),
            memory: bytes("MemTotal:")?,
            swap: bytes("SwapTotal:")?,
            pids: files::read_number("/proc/sys/kernel/pid_max")?
                .min(files::read_number("/proc/sys/kernel/threads-max")?),
            huge_pages: huge_pages(Path::new("/sys/kernel/mm/hugepages"))?,
        })
    }

    /// The CPU, memory and huge pages of a Node's capacity.
    pub fn capacity(&self) -> ResourceList {
        let pages = self.huge_pages.iter();
        let pages = pages
            .map(|pages| (format!("hugepages-{}", Quantity::binary(pages.page_size)), Quantity::binary(pages.bytes)));
        let basics = [(CPU.into(), Quantity::decimal(self.cpus)), (MEMORY.into(), Quantity::binary(self.memory))];
        pages.chain(basics).map(|(name, amount)| (name, ApiQuantity(amount.to_string()))).collect()
    }
}

/// Counts a list such as `0-3,8`.
fn count_cpus(list: &str) -> i64 {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<i64>().ok()? - first.parse::<i64>().ok()? + 1)
    };
    list.trim().split(',').filter_map(count).sum()
}

fn huge_pages(directory: &Path) -> Result<Vec<HugePages>, FileError> {
    let read = |name: &String| {
        let kib = name.strip_prefix("hugepages-").and_then(|rest| rest.strip_suffix("kB"));
        let page_size = files::number::<i64>(kib, directory)? * 1024;
        Ok(HugePages { page_size, bytes: page_size * files::read_number(directory.join(name).join("nr_hugepages"))? })
    };
    list_dir(directory)?.iter().map(read).collect()
}

/// How much of something there is, and how much of it is left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Supply {
    /// All of it.
    pub capacity: i64,
    /// What is left.
    pub available: i64,
}

/// The room on a file system.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Disk {
    /// Bytes.
    pub bytes: Supply,
    /// Inodes. A file system that makes them as it goes has a capacity of 0.
    pub inodes: Supply,
}

impl Disk {
    /// The file system that holds `path`.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let stat = rustix::fs::statvfs(path).during("measure", path)?;
        let supply = |capacity: u64, available: u64, unit: u64| {
            let amount = |count: u64| count.saturating_mul(unit).try_into().unwrap_or(i64::MAX);
            Supply { capacity: amount(capacity), available: amount(available) }
        };
        Ok(Self {
            bytes: supply(stat.f_blocks, stat.f_bavail, stat.f_frsize),
            inodes: supply(stat.f_files, stat.f_ffree, 1),
        })
    }
}

/// How many processes and threads there are.
pub fn process_count() -> Result<i64, FileError> {
    let path = Path::new("/proc/loadavg");
    files::number(files::read(path)?.split([' ', '/']).nth(4), path)
}

/// The kernel's name for this machine, in lower case, as a Node's name must be.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase()
}

/// The machine's identities and versions. Those that it lacks, as a container may, are empty.
pub fn system_info(size: &Size) -> NodeSystemInfo {
    let first = |paths: &[&str]| {
        let text = paths.iter().find_map(|path| files::read(path).ok()).unwrap_or_default();
        text.trim_matches(|c: char| c.is_whitespace() || c == '\0').to_owned()
    };
    let release = first(&["/etc/os-release", "/usr/lib/os-release"]);
    let os_image = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux");
    NodeSystemInfo {
        machine_id: first(&["/etc/machine-id", "/var/lib/dbus/machine-id"]),
        system_uuid: first(&["/sys/class/dmi/id/product_uuid", "/proc/device-tree/system-id", "/etc/machine-id"]),
        boot_id: first(&["/proc/sys/kernel/random/boot_id"]),
        kernel_version: rustix::system::uname().release().to_string_lossy().into_owned(),
        os_image: os_image.trim_matches(['"', '\'']).into(),
        swap: (size.swap > 0).then_some(NodeSwapStatus { capacity: Some(size.swap) }),
        ..NodeSystemInfo::default()
    }
}

/// The major and minor number of a kernel's version.
pub fn kernel_release(version: &str) -> (u32, u32) {
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// Whether the kernel enforces AppArmor profiles.
pub fn has_apparmor() -> bool {
    Path::new("/sys/kernel/security/apparmor").exists()
        && files::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|enabled| enabled.starts_with('Y'))
}

/// The processors' thermal counters, which tell a container what its neighbours compute.
pub fn thermal_paths() -> Result<Vec<String>, FileError> {
    let paths =
        list_dir(Path::new(CPU_DIRECTORY))?.into_iter().map(|cpu| format!("{CPU_DIRECTORY}/{cpu}/thermal_throttle"));
    Ok(paths.filter(|path| Path::new(path).exists()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_lists_are_counted() {
        for (list, count) in [("0\n", 1), ("0-3\n", 4), ("0-1,4,6-7", 5), ("", 0)] {
            assert_eq!(count_cpus(list), count, "{list}");
        }
    }

    #[test]
    fn huge_pages_become_capacity() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::create_dir(directory.path().join("hugepages-2048kB")).unwrap();
        std::fs::write(directory.path().join("hugepages-2048kB/nr_hugepages"), "512\n").unwrap();
        let size =
            Size { cpus: 2, memory: 4 << 30, huge_pages: huge_pages(directory.path()).unwrap(), ..Size::default() };
        let capacity: Vec<_> =
            size.capacity().into_iter().map(|(name, amount)| format!("{name}={}", amount.0)).collect();
        assert_eq!(capacity, ["cpu=2", "hugepages-2Mi=1Gi", "memory=4Gi"]);
        assert_eq!(size.huge_pages[0].kernel_name(), "2MB");
    }

    #[test]
    fn this_machine_can_be_read() {
        let size = Size::read().unwrap();
        assert!(size.cpus >= 1 && size.memory > 1 << 20);
        assert!((1..size.pids).contains(&process_count().unwrap()));
        let disk = Disk::read(&std::env::temp_dir()).unwrap().bytes;
        assert!(disk.capacity > 0 && disk.available <= disk.capacity);
        assert!(!system_info(&size).boot_id.is_empty());
    }
}
