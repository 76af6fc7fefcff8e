//! The resize stream: JSON objects, one after another, cut anywhere.

use std::io;

use ferrolet_backend::TerminalSize;
use serde::Deserialize;

use crate::wire::protocol_error;

/// One size takes about thirty bytes.
const MAX_PENDING: usize = 4096;

/// Go reads field names in any case, and clients use both of these.
#[derive(Deserialize)]
struct Size {
    #[serde(default, alias = "Width")]
    width: u16,
    #[serde(default, alias = "Height")]
    height: u16,
}

#[derive(Default)]
pub(crate) struct SizeReader {
    pending: Vec<u8>,
}

impl SizeReader {
    /// Gives the last size that `data` completes.
    pub fn read(&mut self, data: &[u8]) -> io::Result<Option<TerminalSize>> {
        self.pending.extend(data);
        let mut sizes = serde_json::Deserializer::from_slice(&self.pending).into_iter();
        let mut latest = None;
        for size in &mut sizes {
            match size {
                Ok(Size { width, height }) => latest = Some(TerminalSize { width, height }),
                Err(error) if error.is_eof() => break,
                Err(error) => return Err(protocol_error(format!("bad terminal size: {error}"))),
            }
        }
        let used = sizes.byte_offset();
        self.pending.drain(..used);
        if self.pending.len() > MAX_PENDING {
            return Err(protocol_error(format!("a terminal size is longer than {MAX_PENDING} bytes")));
        }
        Ok(latest)
    }
}
