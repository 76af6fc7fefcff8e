//! Reading thousands of the kernel's small files in a row: three system calls for each, and no allocation.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    str::FromStr,
};

use ferrolet_storage::{During, FileError};
use rustix::{
    fs::{CWD, Mode, OFlags, openat},
    io::{Errno, read},
};

/// The kernel hands over whole lines up to a page at a time, so a read of less than this was the last.
const FULL_READ: usize = 2048;
const ROOM: usize = 8192;

/// The open directories on the way down to the last one that was reached. The kernel takes a lock for each name in a
/// cgroup's path, which would otherwise be a third of a scrape.
#[derive(Default)]
pub(crate) struct Trail(Vec<(String, OwnedFd)>);

impl Trail {
    fn reach<'a>(&'a mut self, root: BorrowedFd<'a>, path: &str) -> Result<BorrowedFd<'a>, Errno> {
        let names = path.split('/').filter(|name| !name.is_empty());
        let shared = names.clone().zip(&self.0).take_while(|(name, (open, _))| name == open).count();
        self.0.truncate(shared);
        for name in names.skip(shared) {
            let directory = openat(self.end(root), name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            self.0.push((name.to_owned(), directory));
        }
        Ok(self.end(root))
    }

    fn end<'a>(&'a self, root: BorrowedFd<'a>) -> BorrowedFd<'a> {
        self.0.last().map_or(root, |(_, directory)| directory.as_fd())
    }
}

#[derive(Default)]
pub(crate) struct Reader {
    buffer: Vec<u8>,
    /// The first failure other than that something had gone.
    pub failure: Option<FileError>,
}

impl Reader {
    /// The text of a file, unless it cannot be read.
    pub fn text(&mut self, path: &str) -> Option<&str> {
        let length = self.fill(CWD, path);
        self.finish(length, &|| path.into())
    }

    /// The same for `directory/file` under `root`, which must always be reached by this `trail`.
    pub fn text_along(&mut self, trail: &mut Trail, root: BorrowedFd<'_>, directory: &str, file: &str) -> Option<&str> {
        let length = trail.reach(root, directory).and_then(|directory| self.fill(directory, file));
        self.finish(length, &|| Path::new(directory).join(file))
    }

    fn finish(&mut self, length: Result<usize, Errno>, path: &dyn Fn() -> PathBuf) -> Option<&str> {
        match length {
            Ok(length) => str::from_utf8(&self.buffer[..length]).ok(),
            Err(Errno::NOENT | Errno::NODEV | Errno::SRCH | Errno::OPNOTSUPP) => None,
            Err(errno) => {
                if self.failure.is_none() {
                    self.failure = Err::<(), _>(errno).during("read", &path()).err();
                }
                None
            }
        }
    }

    fn fill(&mut self, directory: BorrowedFd<'_>, file: &str) -> Result<usize, Errno> {
        let (file, mut length) = (openat(directory, file, OFlags::CLOEXEC, Mode::empty())?, 0);
        loop {
            if self.buffer.len() < length + ROOM {
                self.buffer.resize(length + ROOM, 0);
            }
            let count = read(&file, &mut self.buffer[length..])?;
            length += count;
            if count < FULL_READ {
                return Ok(length);
            }
        }
    }
}

/// The numbers after `keys` in a file of one pair a line, such as `memory.stat`.
pub(crate) fn fields<const N: usize>(text: &str, keys: [&str; N]) -> [Option<u64>; N] {
    let mut values = [None; N];
    let mut words = text.split_ascii_whitespace();
    while let (Some(key), Some(value)) = (words.next(), words.next()) {
        if let Some(index) = keys.iter().position(|wanted| *wanted == key) {
            values[index] = value.parse().ok();
        }
    }
    values
}

/// The value of `key` in a line of `key=value` words.
pub(crate) fn assigned<T: FromStr>(line: &str, key: &str) -> Option<T> {
    line.split_ascii_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
}
