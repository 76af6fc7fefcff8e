//! Reads ustar, GNU and PAX archives from a stream.
//!
//! The `tar` crate splits PAX records at line feeds, which binary attributes such as file capabilities can hold, and
//! reads long names of any size into memory.

use std::{
    ffi::{OsStr, OsString},
    io::{self, BufRead, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use ferrolet_storage::clean_relative;
use rustix::fs::{FileType, Timespec};

use super::{attributes::Attributes, sparse::Sparse};

pub(super) const BLOCK: usize = 512;
/// Of a long name, or of an entry's PAX records.
pub(super) const MAX_EXTENSION: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
pub(crate) struct Entry {
    /// Relative, and without `.` or `..`. Empty for the root.
    pub path: PathBuf,
    pub kind: Kind,
    pub attributes: Attributes,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Kind {
    /// The size is that in the archive.
    File {
        size: u64,
        sparse: Option<Sparse>,
    },
    Directory,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Special {
        kind: FileType,
        major: u32,
        minor: u32,
    },
}

/// What the headers before an entry say in place of its own.
#[derive(Default)]
struct Extensions {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<i64>,
    uid: Option<i64>,
    gid: Option<i64>,
    modified: Option<Timespec>,
    xattrs: Vec<(OsString, Vec<u8>)>,
    sparse: Option<Sparse>,
    /// The header of a sparse file has a made-up one.
    sparse_path: Option<Vec<u8>>,
}

pub(crate) struct Reader<'a> {
    stream: &'a mut dyn BufRead,
    /// What is left of the present entry.
    content: u64,
    padding: u64,
}

impl<'a> Reader<'a> {
    pub fn new(stream: &'a mut dyn BufRead) -> Self {
        Self { stream, content: 0, padding: 0 }
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut extensions = Extensions::default();
        while let Some(header) = self.next_header()? {
            match header[156] {
                b'L' => extensions.path = Some(text(&self.extension(&header)?).into()),
                b'K' => extensions.link = Some(text(&self.extension(&header)?).into()),
                b'x' => extensions.read_pax(&self.extension(&header)?)?,
                // Go's reader, which defines what layers mean, applies no global records either.
                b'g' => drop(self.extension(&header)?),
                _ => {
                    let entry = extensions.entry(&header)?;
                    self.begin(if let Kind::File { size, .. } = entry.kind { size } else { 0 });
                    return Ok(Some(entry));
                }
            }
        }
        Ok(None)
    }

    /// Writes the content of the last entry.
    pub fn copy_to(&mut self, output: &mut dyn Write) -> io::Result<()> {
        self.copy_part(self.content, output)
    }

    /// How much of the last entry has not been read.
    pub(super) fn remaining(&self) -> u64 {
        self.content
    }

    pub(super) fn copy_part(&mut self, length: u64, output: &mut dyn Write) -> io::Result<()> {
        let rest = self.content.saturating_sub(length);
        while self.content > rest {
            let available = self.stream.fill_buf()?;
            let length = available.len().min(usize::try_from(self.content - rest).unwrap_or(usize::MAX));
            if length == 0 {
                return Err(invalid("the archive ends within a file"));
            }
            output.write_all(&available[..length])?;
            self.stream.consume(length);
            self.content -= length as u64;
        }
        Ok(())
    }

    fn begin(&mut self, size: u64) {
        (self.content, self.padding) = (size, size.wrapping_neg() % BLOCK as u64);
    }

    /// Some builders leave out the last padding and the blocks that mark the end.
    fn next_header(&mut self) -> io::Result<Option<[u8; BLOCK]>> {
        self.copy_to(&mut io::sink())?;
        io::copy(&mut self.stream.take(std::mem::take(&mut self.padding)), &mut io::sink())?;
        let mut header = [0; BLOCK];
        if !self.stream.fill_buf()?.is_empty() {
            self.stream.read_exact(&mut header).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => invalid("not a tar archive, or one that ends within a header"),
                _ => error,
            })?;
        }
        if header == [0; BLOCK] {
            return Ok(None);
        }
        let sum: i64 = header[..148].iter().chain(&[b' '; 8]).chain(&header[156..]).map(|byte| i64::from(*byte)).sum();
        if number(&header[148..156]).ok() != Some(sum) {
            return Err(invalid("not a tar archive, or a damaged one: a header has the wrong checksum"));
        }
        Ok(Some(header))
    }

    fn extension(&mut self, header: &[u8; BLOCK]) -> io::Result<Vec<u8>> {
        let size = within(number(&header[124..136])?)?;
        if size > MAX_EXTENSION {
            return Err(invalid("an entry's name or attributes are over the limit of 1 MiB"));
        }
        self.begin(size);
        let mut content = Vec::new();
        self.copy_to(&mut content)?;
        Ok(content)
    }
}

impl Extensions {
    /// Each record is `LENGTH KEY=VALUE\n`, where the length counts all of that.
    fn read_pax(&mut self, mut records: &[u8]) -> io::Result<()> {
        let damaged = || invalid("a PAX record is damaged");
        while !records.is_empty() {
            let (length, _) = split(records, b' ').ok_or_else(damaged)?;
            let record = records.split_off(..within(decimal(length)?)?).ok_or_else(damaged)?;
            let pair = record.get(length.len() + 1..).and_then(|pair| pair.strip_suffix(b"\n"));
            let (key, value) = pair.and_then(|pair| split(pair, b'=')).ok_or_else(damaged)?;
            match key {
                _ if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") => {
                    self.xattrs.push((OsStr::from_bytes(name).into(), value.into()));
                }
                b"GNU.sparse.name" => self.sparse_path = Some(value.into()),
                _ if let Some(key) = key.strip_prefix(b"GNU.sparse.") => {
                    self.sparse.get_or_insert_default().note(key, value)?;
                }
                _ if value.is_empty() => {}
                b"path" => self.path = Some(value.into()),
                b"linkpath" => self.link = Some(value.into()),
                b"size" => self.size = Some(decimal(value)?),
                b"uid" => self.uid = Some(decimal(value)?),
                b"gid" => self.gid = Some(decimal(value)?),
                b"mtime" => self.modified = Some(time(value)?),
                _ => {}
            }
        }
        Ok(())
    }

    fn entry(self, header: &[u8; BLOCK]) -> io::Result<Entry> {
        let name = self.sparse_path.or(self.path).unwrap_or_else(|| match &header[257..263] {
            b"ustar\0" => [text(&header[345..500]), b"/", text(&header[..100])].concat(),
            _ => text(&header[..100]).into(),
        });
        let path = clean_relative(Path::new(OsStr::from_bytes(&name)));
        let link = Path::new(OsStr::from_bytes(self.link.as_deref().unwrap_or(text(&header[157..257]))));
        let field = |extended: Option<i64>, field| extended.map_or_else(|| number(field), Ok);
        let special = |kind| {
            let (major, minor) = (within(number(&header[329..337])?)?, within(number(&header[337..345])?)?);
            io::Result::Ok(Kind::Special { kind, major, minor })
        };
        let kind = match header[156] {
            0 if name.ends_with(b"/") => Kind::Directory,
            0 | b'0' | b'7' => Kind::File { size: within(field(self.size, &header[124..136])?)?, sparse: self.sparse },
            b'1' => Kind::HardLink(clean_relative(link)),
            b'2' => Kind::Symlink(link.into()),
            b'3' => special(FileType::CharacterDevice)?,
            b'4' => special(FileType::BlockDevice)?,
            b'5' => Kind::Directory,
            b'6' => special(FileType::Fifo)?,
            other => return Err(invalid(format!("{path:?} is of the unsupported type {:?}", char::from(other)))),
        };
        // The highest id means "no change" to the kernel.
        let id = |value: i64| within::<u32>(value.saturating_add(1)).and(within(value));
        let attributes = Attributes {
            mode: within(number(&header[100..108])? & 0o7777)?,
            uid: id(field(self.uid, &header[108..116])?)?,
            gid: id(field(self.gid, &header[116..124])?)?,
            modified: match self.modified {
                Some(time) => time,
                None => Timespec { tv_sec: number(&header[136..148])?, tv_nsec: 0 },
            },
            xattrs: self.xattrs,
        };
        Ok(Entry { path, kind, attributes })
    }
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|byte| *byte == separator).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

fn text(field: &[u8]) -> &[u8] {
    split(field, 0).map_or(field, |(text, _)| text)
}

/// Octal, or GNU's two's complement if the first bit is set.
fn number(field: &[u8]) -> io::Result<i64> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i64::from((first << 1).cast_signed() >> 1);
            rest.iter().try_fold(top, |value, byte| value.checked_mul(256)?.checked_add(i64::from(*byte)))
        }
        _ => text(field)
            .trim_ascii()
            .iter()
            .try_fold(0, |value, digit| Some(value * 8 + i64::from(char::from(*digit).to_digit(8)?))),
    };
    value.ok_or_else(|| invalid("a header has a damaged number"))
}

pub(super) fn decimal(digits: &[u8]) -> io::Result<i64> {
    str::from_utf8(digits)
        .ok()
        .and_then(|it| it.parse().ok())
        .ok_or_else(|| invalid("a PAX record has a damaged number"))
}

/// Seconds with a fraction. One before 1970 loses the fraction.
fn time(value: &[u8]) -> io::Result<Timespec> {
    let (seconds, fraction) = split(value, b'.').unwrap_or((value, b""));
    let nanoseconds: Vec<_> = fraction.iter().copied().chain([b'0'; 9]).take(9).collect();
    let tv_nsec = if seconds.starts_with(b"-") { 0 } else { within::<u32>(decimal(&nanoseconds)?)?.into() };
    Ok(Timespec { tv_sec: decimal(seconds)?, tv_nsec })
}

pub(super) fn within<T: TryFrom<i64>>(value: i64) -> io::Result<T> {
    value.try_into().map_err(|_| invalid(format!("the number {value} in a header is out of range")))
}

pub(super) fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}
