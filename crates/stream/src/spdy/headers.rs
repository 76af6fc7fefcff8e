//! Header blocks. All the blocks that one side sends form one zlib stream with a preset dictionary.

use std::io;

use bytes::Buf;
use flate2::{Decompress, FlushDecompress};

use super::dictionary;
use crate::wire::{StreamHeaders, protocol_error};

/// The most that a block may hold once it is inflated.
pub(super) const MAX_BLOCK: usize = 16 * 1024;

pub(super) struct HeaderReader(Decompress);

impl Default for HeaderReader {
    fn default() -> Self {
        Self(Decompress::new(true))
    }
}

impl HeaderReader {
    pub fn read(&mut self, compressed: &[u8]) -> io::Result<StreamHeaders> {
        parse(&self.inflate(compressed)?).ok_or_else(|| protocol_error("a SPDY header block is cut short"))
    }

    fn inflate(&mut self, mut compressed: &[u8]) -> io::Result<Vec<u8>> {
        let mut block = Vec::with_capacity(MAX_BLOCK + 1);
        let before = self.0.total_in();
        let mut outcome = self.0.decompress_vec(compressed, &mut block, FlushDecompress::Sync);
        if outcome.as_ref().is_err_and(|error| error.needs_dictionary().is_some()) {
            let used = usize::try_from(self.0.total_in() - before).map_err(io::Error::other)?;
            compressed = &compressed[used..];
            outcome = self
                .0
                .set_dictionary(&dictionary::bytes())
                .and_then(|_| self.0.decompress_vec(compressed, &mut block, FlushDecompress::Sync));
        }
        outcome.map_err(|error| protocol_error(format!("a SPDY header block does not inflate: {error}")))?;
        if block.len() > MAX_BLOCK {
            return Err(protocol_error(format!("a SPDY header block is longer than {MAX_BLOCK} bytes")));
        }
        Ok(block)
    }
}

fn parse(mut block: &[u8]) -> Option<StreamHeaders> {
    let mut headers = StreamHeaders::default();
    for _ in 0..block.try_get_u32().ok()? {
        let (name, values) = (field(&mut block)?, field(&mut block)?);
        let slot = match name.to_ascii_lowercase().as_slice() {
            b"streamtype" => &mut headers.stream_type,
            b"port" => &mut headers.port,
            b"requestid" => &mut headers.request_id,
            _ => continue,
        };
        *slot = String::from_utf8_lossy(values.split(|byte| *byte == 0).next()?).into_owned();
    }
    Some(headers)
}

fn field<'a>(block: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = block.try_get_u32().ok()?;
    block.split_off(..length as usize)
}

/// Writes blocks without headers, the only kind that a Kubernetes server sends. They are stored and not compressed,
/// which spares each connection a compressor's quarter of a megabyte.
#[derive(Default)]
pub(super) struct HeaderWriter {
    begun: bool,
}

impl HeaderWriter {
    pub fn empty_block(&mut self) -> Vec<u8> {
        const ZLIB_HEADER_WITH_DICTIONARY: [u8; 2] = [0x78, 0xbb];
        const STORED_COUNT_OF_ZERO: [u8; 9] = [0, 4, 0, !4, !0, 0, 0, 0, 0];
        const SYNC_FLUSH: [u8; 5] = [0, 0, 0, !0, !0];

        let mut block = Vec::new();
        if !std::mem::replace(&mut self.begun, true) {
            block.extend(ZLIB_HEADER_WITH_DICTIONARY);
            block.extend(dictionary::ID.to_be_bytes());
        }
        block.extend(STORED_COUNT_OF_ZERO);
        block.extend(SYNC_FLUSH);
        block
    }
}
