//! Reading thousands of the kernel's small files in a row: three system calls for each, and no allocation.

use std::{os::fd::BorrowedFd, path::Path, str::FromStr};

use ferrolet_storage::{During, FileError};
use rustix::{
    fs::{Mode, OFlags, openat},
    io::{Errno, read},
};

/// The kernel hands over whole lines up to a page at a time, so a read of less than this was the last.
const FULL_READ: usize = 2048;
const ROOM: usize = 8192;

#[derive(Default)]
pub(crate) struct Reader {
    path: String,
    buffer: Vec<u8>,
    /// The first failure other than that something had gone.
    pub failure: Option<FileError>,
}

impl Reader {
    /// The text of `directory/file` under `base`, unless it cannot be read.
    pub fn text(&mut self, base: BorrowedFd<'_>, directory: &str, file: &str) -> Option<&str> {
        self.path.clear();
        self.path.extend([directory, if directory.is_empty() { "" } else { "/" }, file]);
        match self.fill(base) {
            Ok(length) => str::from_utf8(&self.buffer[..length]).ok(),
            Err(Errno::NOENT | Errno::NODEV | Errno::SRCH | Errno::OPNOTSUPP) => None,
            Err(errno) => {
                if self.failure.is_none() {
                    self.failure = Err::<(), _>(errno).during("read", Path::new(&self.path)).err();
                }
                None
            }
        }
    }

    fn fill(&mut self, base: BorrowedFd<'_>) -> Result<usize, Errno> {
        let (file, mut length) = (openat(base, &self.path, OFlags::CLOEXEC, Mode::empty())?, 0);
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
