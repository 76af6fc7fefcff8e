//! What `/proc` says of processes. All of it blocks, briefly.

use std::{fs, io};

use rustix::process::WaitStatus;

use crate::Started;

/// The fields of `/proc/<pid>/stat` that are of use here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process {
    /// Its id.
    pub pid: i32,
    /// Its parent's id.
    pub parent: i32,
    /// Processor time, with that of the children that it has waited for.
    pub ticks: u64,
    /// When it began, in ticks since boot. This tells it from a later process with the same id.
    pub born: u64,
    /// Its resident memory.
    pub resident_pages: u64,
}

impl Process {
    /// The process with this id, if there is one.
    pub fn read(pid: i32) -> Option<Self> {
        Self::parse(pid, &String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
    }

    /// Every process that can be seen.
    pub fn all() -> io::Result<Vec<Self>> {
        Ok(fs::read_dir("/proc")?
            .filter_map(|entry| Self::read(entry.ok()?.file_name().to_str()?.parse().ok()?))
            .collect())
    }

    fn parse(pid: i32, stat: &str) -> Option<Self> {
        // The second field is the name, which the process chooses.
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid,
            parent: field(4)?.try_into().ok()?,
            ticks: (14..=17).map(field).sum::<Option<u64>>()?,
            born: field(22)?,
            resident_pages: field(24)?,
        })
    }
}

/// What tells this boot of the machine from others.
pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

/// Whether the process of a record is still there.
pub(crate) fn is_alive(started: &Started) -> io::Result<bool> {
    Ok(started.boot_id == boot_id()? && Process::read(started.pid).is_some_and(|process| process.born == started.born))
}

/// An exit code as a shell gives it.
pub fn exit_code(status: WaitStatus) -> i32 {
    status.exit_status().unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_other_fields() {
        let stat = "7 (a) S 9 (b) S 1 7 7 0 -1 4194304 100 0 0 0 1 20 300 4000 20 0 1 0 555 8192 66 0 0\n";
        let expected = Process { pid: 7, parent: 1, ticks: 4321, born: 555, resident_pages: 66 };
        assert_eq!(Process::parse(7, stat), Some(expected));
        assert_eq!(Process::parse(7, "7 (a) S 1"), None);
    }
}
