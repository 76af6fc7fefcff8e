//! Go clients that dial a socket by its path send that path as `:authority`, and hyper resets such a request as
//! malformed. So the value is overwritten on its way in.
//!
//! The new value takes the same bytes and is no longer once decoded. The server's HPACK table then keeps every entry
//! that the client's does, under the same index.

use std::io;

use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use tokio::{io::AsyncRead, net::unix::OwnedReadHalf};
use tokio_util::{
    codec::{Decoder, FramedRead},
    io::StreamReader,
};

const PREFACE: usize = 24;
const FRAME_HEAD: usize = 9;
const HEADERS: u8 = 1;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// The index of `:authority` in HPACK's static table.
const AUTHORITY: usize = 1;

/// What a client sends, with a plain word for each authority.
pub(crate) fn blanked(input: OwnedReadHalf) -> impl AsyncRead + Unpin {
    StreamReader::new(FramedRead::with_capacity(input, Frames { begun: false }, 512).map_ok(Bytes::from))
}

struct Frames {
    begun: bool,
}

impl Decoder for Frames {
    type Item = BytesMut;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<BytesMut>> {
        if !self.begun {
            self.begun = input.len() >= PREFACE;
            return Ok(self.begun.then(|| input.split_to(PREFACE)));
        }
        let [high, middle, low, kind, flags, ..] = input[..] else { return Ok(None) };
        if high != 0 {
            return Err(io::Error::other("a frame is larger than the server allows"));
        }
        let length = FRAME_HEAD + usize::from(u16::from_be_bytes([middle, low]));
        let mut frame = if input.len() < length { return Ok(None) } else { input.split_to(length) };
        if kind == HEADERS {
            let start = FRAME_HEAD + usize::from(flags & PADDED != 0) + 5 * usize::from(flags & PRIORITY != 0);
            // Whatever else is wrong with the block is for hyper to find.
            blank(&mut frame, start);
        }
        Ok(Some(frame))
    }
}

/// Overwrites the first literal authority among the fields that begin at `at`.
fn blank(block: &mut [u8], mut at: usize) -> Option<()> {
    loop {
        let (prefix, is_literal) = match block.get(at)? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let name = integer(block, &mut at, prefix)?;
        if !is_literal {
            continue;
        }
        if name == 0 {
            let length = integer(block, &mut at, 7)?;
            at += length;
        }
        let (huffman_flag, length) = (at, integer(block, &mut at, 7)?);
        if name == AUTHORITY {
            block.get_mut(at..at + length)?.fill(b'x');
            block[huffman_flag] &= 0x7f;
            return Some(());
        }
        at += length;
    }
}

/// Reads an HPACK integer that starts in the low `prefix` bits of a byte.
fn integer(block: &[u8], at: &mut usize, prefix: u8) -> Option<usize> {
    let mut next = || block.get(*at).map(|byte| usize::from(*byte)).inspect(|_| *at += 1);
    let full = (1 << prefix) - 1;
    let mut value = next()? & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
