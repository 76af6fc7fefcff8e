//! SPDY/3.1 framing, for a server that opens no streams of its own.
//!
//! Like `moby/spdystream`, which every Kubernetes client uses, it neither sends nor heeds settings and window updates.

mod decode;
mod dictionary;
mod encode;
mod headers;
#[cfg(test)]
pub(crate) mod tests;

use ferrolet_backend::Duplex;
use tokio_util::codec::{FramedRead, FramedWrite};

use crate::wire::{CHUNK, Reader, Writer};

/// The id of our own pings. A server's are even, so that their echoes are not echoed again.
pub(crate) const SERVER_PING: u32 = 2;

/// The first half of a control frame's first word: the control bit and version 3.
const CONTROL: u16 = 0x8003;
const HEADER_LENGTH: usize = 8;
const FLAG_FIN: u8 = 1;

const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const HEADERS: u16 = 8;

pub(crate) fn open(connection: Box<dyn Duplex>) -> (Reader, Writer) {
    let (read, write) = tokio::io::split(connection);
    let mut writer = FramedWrite::new(write, encode::FrameEncoder::default());
    writer.set_backpressure_boundary(2 * CHUNK);
    (Box::pin(FramedRead::new(read, decode::FrameDecoder::default())), Box::pin(writer))
}
