//! Looking into a container's root file system before it starts.

use std::{fs::File, io::Read, os::fd::OwnedFd, path::Path};

use ferrolet_storage::{During, FileError, Result, descriptor_path};
use rustix::{
    fs::{FileType, Mode, OFlags, ResolveFlags, fstat, open, openat2},
    io::Errno,
};

const LARGEST_FILE: u64 = 16 << 20;

/// Finds a path as the container would, without opening what is there. `None` if nothing is.
pub fn find(rootfs: &Path, path: &Path) -> Result<Option<OwnedFd>> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let root = open(rootfs, flags | OFlags::DIRECTORY, Mode::empty()).during("open", rootfs)?;
    loop {
        match openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS) {
            // A mount or a rename anywhere on the machine spoils a walk through `..`.
            Err(Errno::AGAIN) => {}
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            outcome => return outcome.map(Some).during("find the image's", path),
        }
    }
}

/// A text file, which is empty if it is missing. A device or a FIFO is never opened.
pub fn read(rootfs: &Path, path: &str) -> Result<String> {
    let (path, mut content) = (Path::new(path), Vec::new());
    if let Some(found) = find(rootfs, path)? {
        let stat = fstat(&found).during("read the image's", path)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile || stat.st_size.unsigned_abs() > LARGEST_FILE
        {
            let limit = LARGEST_FILE >> 20;
            return Err(FileError::Invalid(format!(
                "the image's {} is not a file of up to {limit} MiB",
                path.display()
            )));
        }
        let file = File::open(descriptor_path(&found));
        file.and_then(|mut file| file.read_to_end(&mut content)).during("read the image's", path)?;
    }
    Ok(String::from_utf8_lossy(&content).into_owned())
}
