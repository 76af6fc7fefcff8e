//! How much room files take. A pod controls what is in its volumes, so no link is followed and no mount is entered.

use std::{collections::HashSet, ffi::CStr, os::fd::BorrowedFd, path::Path};

use ferrolet_backend::{Timestamp, stats::FsStats};
use ferrolet_storage::{During, FileError, Visitor, if_present, walk};
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxAttributes, StatxFlags},
    io::Errno,
};

use crate::disks::DiskUsage;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// The file system that holds `path`.
pub(crate) fn file_system(path: &Path) -> Result<FsStats, FileError> {
    let stat = fs::statvfs(path).during("measure", path)?;
    let bytes = |blocks: u64| Some(blocks.saturating_mul(stat.f_frsize));
    Ok(FsStats {
        time: Timestamp::now(),
        available_bytes: bytes(stat.f_bavail),
        capacity_bytes: bytes(stat.f_blocks),
        used_bytes: bytes(stat.f_blocks.saturating_sub(stat.f_bfree)),
        inodes_free: Some(stat.f_ffree),
        inodes: Some(stat.f_files),
        inodes_used: Some(stat.f_files.saturating_sub(stat.f_ffree)),
    })
}

/// The room that the content of a directory takes. It blocks.
pub fn disk_usage(directory: &Path) -> Result<DiskUsage, FileError> {
    Ok(Tally::new().content(directory)?.finish())
}

/// Adds up files, each once however many names it has.
pub(crate) struct Tally {
    usage: DiskUsage,
    linked: HashSet<u64>,
}

impl Tally {
    pub fn new() -> Self {
        Self { usage: DiskUsage { time: Timestamp::now(), bytes: 0, inodes: 0 }, linked: HashSet::new() }
    }

    /// Counts a file, or a directory without what it holds. What does not exist takes no room.
    pub fn itself(mut self, path: &Path) -> Result<Self, FileError> {
        if let Some(stat) = if_present(stat(fs::CWD, path)).during("measure", path)? {
            self.count(&stat);
        }
        Ok(self)
    }

    /// Counts all that a directory holds.
    pub fn content(mut self, path: &Path) -> Result<Self, FileError> {
        if let Some(root) = if_present(fs::open(path, DIRECTORY, Mode::empty())).during("measure", path)? {
            walk(root, &mut self).during("measure", path)?;
        }
        Ok(self)
    }

    pub fn finish(self) -> DiskUsage {
        self.usage
    }

    fn count(&mut self, stat: &Statx) {
        if stat.stx_nlink <= 1 || is_directory(stat) || self.linked.insert(stat.stx_ino) {
            self.usage.bytes += stat.stx_blocks * 512;
            self.usage.inodes += 1;
        }
    }
}

impl Visitor for Tally {
    fn leaf(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
        let stat = stat(parent, name)?;
        if !stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            self.count(&stat);
        }
        Ok(())
    }
}

/// It asks no server, should `name` be a mount of one.
fn stat(parent: BorrowedFd<'_>, name: impl rustix::path::Arg) -> Result<Statx, Errno> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    fs::statx(parent, name, flags, StatxFlags::TYPE | StatxFlags::NLINK | StatxFlags::INO | StatxFlags::BLOCKS)
}

fn is_directory(stat: &Statx) -> bool {
    FileType::from_raw_mode(stat.stx_mode.into()) == FileType::Directory
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        os::{fd::OwnedFd, unix::fs::symlink},
    };

    use super::*;

    #[test]
    fn a_file_counts_once_and_a_link_leads_nowhere() {
        let scratch = tempfile::tempdir().unwrap();
        let path = |name: &str| scratch.path().join(name);
        fs::create_dir_all(path("volume/a/b")).unwrap();
        fs::create_dir(path("outside")).unwrap();
        fs::write(path("outside/big"), vec![1; 4 << 20]).unwrap();
        fs::write(path("volume/a/b/file"), vec![1; 1 << 20]).unwrap();
        fs::hard_link(path("volume/a/b/file"), path("volume/again")).unwrap();
        symlink(path("outside"), path("volume/link")).unwrap();

        let usage = Tally::new().content(&path("volume")).unwrap().finish();
        assert_eq!(usage.inodes, 4);
        assert!(usage.bytes < 2 << 20, "{usage:?}");
        assert_eq!(Tally::new().content(&path("gone")).unwrap().finish().inodes, 0);
    }

    #[test]
    fn no_depth_hides_a_file() {
        let scratch = tempfile::tempdir().unwrap();
        let mut directory = OwnedFd::from(fs::File::open(scratch.path()).unwrap());
        for _ in 0..2100 {
            rustix::fs::mkdirat(&directory, "d", Mode::RWXU).unwrap();
            directory = rustix::fs::openat(&directory, "d", DIRECTORY, Mode::empty()).unwrap();
        }
        drop(directory);
        let usage = disk_usage(scratch.path());
        ferrolet_storage::remove_tree(scratch.path()).unwrap();
        assert_eq!(usage.unwrap().inodes, 2100);
    }

    #[test]
    fn mounts_are_not_entered() {
        let (mut tally, root) = (Tally::new(), fs::File::open("/").unwrap());
        assert!(tally.enter(std::os::fd::AsFd::as_fd(&root), c"proc").unwrap().is_none());
        assert_eq!(tally.finish().inodes, 0);
    }
}
