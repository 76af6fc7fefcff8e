//! Files with holes, in the three forms that GNU tar and bsdtar give them in PAX archives.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
};

use super::tar::{BLOCK, MAX_EXTENSION, Reader, decimal, invalid, within};

/// Where an entry's data goes in its file.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Sparse {
    size: u64,
    /// The offset and the length of each piece.
    map: Vec<u64>,
    /// In version 1.0 the map comes before the data, and not in the records.
    map_is_content: bool,
}

impl Sparse {
    /// Takes a PAX record, whose key is without `GNU.sparse.`.
    pub(super) fn note(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match (key, value) {
            (b"major", b"0" | b"1") => self.map_is_content = value == b"1",
            (b"major", _) => return Err(invalid("a sparse file is of an unknown version")),
            (b"size" | b"realsize", _) => self.size = within(decimal(value)?)?,
            (b"offset" | b"numbytes" | b"map", [_, ..]) => {
                for number in value.split(|byte| *byte == b',') {
                    self.map.push(within(decimal(number)?)?);
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn write(&self, content: &mut Reader<'_>, file: &mut File) -> io::Result<()> {
        let map = if self.map_is_content { &read_map(content)? } else { &self.map };
        let (pieces, []) = map.as_chunks() else { return Err(misfit()) };
        let mut end = 0;
        for &[offset, length] in pieces {
            if offset < end || offset.saturating_add(length) > self.size || length > content.remaining() {
                return Err(misfit());
            }
            file.seek(SeekFrom::Start(offset))?;
            content.copy_part(length, file)?;
            end = offset + length;
        }
        if content.remaining() > 0 {
            return Err(misfit());
        }
        file.set_len(self.size)
    }
}

/// A line with the number of pieces and two for each, padded to whole blocks.
fn read_map(content: &mut Reader<'_>) -> io::Result<Vec<u64>> {
    let (mut text, mut numbers) = (Vec::new(), Vec::<u64>::new());
    let mut line_start = 0;
    while numbers.first().is_none_or(|pieces| (numbers.len() as u64 - 1) / 2 < *pieces) {
        if let Some(length) = text[line_start..].iter().position(|byte| *byte == b'\n') {
            numbers.push(within(decimal(&text[line_start..][..length]).map_err(|_| misfit())?)?);
            line_start += length + 1;
        } else if content.remaining() >= BLOCK as u64 && (text.len() as u64) < MAX_EXTENSION {
            content.copy_part(BLOCK as u64, &mut text)?;
        } else {
            return Err(misfit());
        }
    }
    Ok(numbers.split_off(1))
}

fn misfit() -> io::Error {
    invalid("the map of its holes does not fit its data, or is over the limit of 1 MiB")
}
