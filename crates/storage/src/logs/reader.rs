//! Reads a log one block at a time, and finds its way from a rotated file to the next. All of it blocks.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use ferrolet_backend::LogOptions;

use super::{
    record::{Printer, Text},
    rotated,
};
use crate::{During, if_present};

const BLOCK: usize = 64 * 1024;
/// About the most output of one step. Each step is a trip to another thread, and a slow client holds on to its output.
const STEP: usize = 4 * BLOCK;
/// How many blocks one step reads at most before it gives its thread back.
const BLOCKS_IN_A_STEP: usize = 64;

pub(super) struct Progress {
    /// It is empty if nothing was read, or none of it was wanted.
    pub output: Vec<u8>,
    /// There is no more for now.
    pub drained: bool,
}

pub(super) struct Reader {
    path: PathBuf,
    follow: bool,
    printer: Printer,
    current: Source,
    /// The file before the last rotation. A runtime may flush its last lines there after it has begun the next.
    previous: Option<Source>,
}

impl Reader {
    pub(super) fn open(path: PathBuf, options: &LogOptions) -> io::Result<Self> {
        // In the midst of a rotation there is only the renamed file.
        let mut current = match if_present(Source::open(&path)).during("open", &path)? {
            Some(live) => live,
            None => Source::open(rotated(&path)?.last().unwrap_or(&path)).during("open", &path)?,
        };
        let length = current.file.metadata()?.len();
        if let Some(lines) = options.tail_lines {
            current.offset = start_of_tail(&current.file, length, lines).during("read", &path)?;
        }
        if !options.follow {
            current.end = length;
        }
        Ok(Self { path, follow: options.follow, printer: Printer::new(options), current, previous: None })
    }

    /// Reads on. While the log is `growing`, a record that lacks its newline is left for later.
    pub(super) fn advance(&mut self, growing: bool) -> io::Result<Progress> {
        let (mut block, mut output) = (vec![0; BLOCK], Vec::new());
        for _ in 0..BLOCKS_IN_A_STEP {
            if !self.read_block(growing, &mut block, &mut output).during("read", &self.path)? {
                return Ok(Progress { output, drained: true });
            }
            if output.len() + BLOCK > STEP {
                break;
            }
        }
        Ok(Progress { output, drained: false })
    }

    fn read_block(&mut self, growing: bool, block: &mut [u8], output: &mut Vec<u8>) -> io::Result<bool> {
        for source in self.previous.iter_mut().chain([&mut self.current]) {
            if source.read(growing, block, &mut self.printer, output)? {
                return Ok(true);
            }
        }
        if !self.follow {
            return Ok(false);
        }
        if self.current.file.metadata()?.len() < self.current.offset {
            // An outside tool copied the log and truncated it.
            (self.current.offset, self.current.begun) = (0, None);
            return Ok(true);
        }
        let Some(next) = self.successor()? else { return Ok(false) };
        self.previous = Some(std::mem::replace(&mut self.current, next));
        Ok(true)
    }

    /// The file after the current one. A slow client may be several rotations behind.
    fn successor(&self) -> io::Result<Option<Source>> {
        let live = if_present(Source::open(&self.path))?;
        if live.as_ref().is_some_and(|live| live.inode == self.current.inode) {
            return Ok(None);
        }
        let earlier = rotated(&self.path)?;
        let is_current = |path: &PathBuf| fs::metadata(path).is_ok_and(|file| file.ino() == self.current.inode);
        // Files go oldest first, so if the current one has gone, all that are left are later.
        let later = earlier.iter().position(is_current).map_or(0, |position| position + 1);
        for path in &earlier[later..] {
            if let Some(next) = if_present(Source::open(path))? {
                return Ok(Some(next));
            }
        }
        Ok(live)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.printer.malformed > 0 {
            let (path, lines) = (self.path.display(), self.printer.malformed);
            tracing::warn!(%path, lines, "left out lines that are not CRI log records");
        }
    }
}

struct Source {
    file: File,
    inode: u64,
    offset: u64,
    end: u64,
    begun: Option<Text>,
}

impl Source {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { inode: file.metadata()?.ino(), file, offset: 0, end: u64::MAX, begun: None })
    }

    /// Prints the records of one block, and says whether it got further.
    fn read(
        &mut self,
        growing: bool,
        block: &mut [u8],
        printer: &mut Printer,
        output: &mut Vec<u8>,
    ) -> io::Result<bool> {
        let wanted = at_most_a_block(self.end.saturating_sub(self.offset));
        let length = self.file.read_at(&mut block[..wanted], self.offset)?;
        let block = &block[..length];
        output.reserve(if length == BLOCK { STEP - output.len() } else { length });
        let mut used = 0;
        for newline in memchr::memchr_iter(b'\n', block) {
            printer.print(&block[used..newline], true, &mut self.begun, output);
            used = newline + 1;
        }
        if used == 0 && length > 0 && (length == BLOCK || !growing) {
            printer.print(block, false, &mut self.begun, output);
            used = length;
        }
        self.offset += used as u64;
        Ok(used > 0)
    }
}

fn at_most_a_block(length: u64) -> usize {
    usize::try_from(length).map_or(BLOCK, |length| length.min(BLOCK))
}

/// Where the last `lines` whole records begin.
fn start_of_tail(file: &File, length: u64, mut lines: u64) -> io::Result<u64> {
    let (mut block, mut start) = (vec![0; BLOCK], length);
    while start > 0 {
        let block = &mut block[..at_most_a_block(start)];
        start -= block.len() as u64;
        file.read_exact_at(block, start)?;
        for newline in memchr::memrchr_iter(b'\n', block) {
            if lines == 0 {
                return Ok(start + newline as u64 + 1);
            }
            lines -= 1;
        }
    }
    Ok(0)
}
