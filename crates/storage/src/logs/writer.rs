//! Writes a container's output as records, and keeps the log within its size. All of it blocks.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use ferrolet_backend::Timestamp;

use super::rotated;
use crate::{During, Result};

/// The most text in one record, as under containerd.
const LONGEST_TEXT: usize = 16 * 1024;

/// Where a container wrote something.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// Its output, or its terminal.
    Stdout,
    /// Its errors.
    Stderr,
}

/// How much of a log is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// A file that has reached this size is rotated.
    pub file_bytes: u64,
    /// How many files are kept, the live one included.
    pub files: usize,
}

impl Default for Limits {
    /// The kubelet's defaults.
    fn default() -> Self {
        Self { file_bytes: 10 << 20, files: 5 }
    }
}

/// The writing end of one log.
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    limits: Limits,
    file: File,
    length: u64,
}

impl Writer {
    /// Opens a log to add to it, making it if need be.
    pub fn open(path: &Path, limits: Limits) -> Result<Self> {
        let file = File::options().append(true).create(true).mode(0o640).open(path).during("open", path)?;
        let length = file.metadata().during("inspect", path)?.len();
        Ok(Self { path: path.into(), limits, file, length })
    }

    /// Adds output. An unfinished line is written too, so that followers see a prompt at once.
    pub fn write(&mut self, stream: Stream, output: &[u8]) -> Result<()> {
        if self.length >= self.limits.file_bytes {
            self.rotate()?;
        }
        let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
        let head = format!("{:.9} {stream} ", Timestamp::now());
        let lines = memchr::memchr_iter(b'\n', output).count() + 1;
        let mut records = Vec::with_capacity(output.len() + lines * (head.len() + "P \n".len()));
        let mut rest = output;
        while !rest.is_empty() {
            let longest = rest.len().min(LONGEST_TEXT);
            let newline = memchr::memchr(b'\n', &rest[..longest]);
            let text;
            (text, rest) = rest.split_at(newline.map_or(longest, |newline| newline + 1));
            records.extend_from_slice(head.as_bytes());
            records.extend_from_slice(if newline.is_some() { b"F " } else { b"P " });
            records.extend_from_slice(text);
            if newline.is_none() {
                records.push(b'\n');
            }
        }
        // On a full disk, half a record would swallow the one after it.
        let written = self.file.write_all(&records).inspect_err(|_| drop(self.file.set_len(self.length)));
        written.during("write", &self.path)?;
        self.length += records.len() as u64;
        Ok(())
    }

    fn rotate(&mut self) -> Result<()> {
        let mut earlier = rotated(&self.path)?;
        // Numbers keep their order when the clock is set back.
        let last = earlier.last().and_then(|path| path.extension()?.to_str()?.parse::<u64>().ok());
        let next = self.path.with_added_extension(format!("{:010}", last.map_or(0, |last| last + 1)));
        if crate::if_present(fs::rename(&self.path, &next)).during("rotate", &self.path)?.is_some() {
            earlier.push(next);
        }
        *self = Self::open(&self.path, self.limits)?;
        let excess = (earlier.len() + 1).saturating_sub(self.limits.files);
        earlier.iter().take(excess).try_for_each(|path| fs::remove_file(path).during("remove", path))
    }
}
