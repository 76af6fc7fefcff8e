//! Reading a client's frames.

use std::io;

use bytes::{Buf, BytesMut};
use tokio_util::codec::Decoder;

use super::{
    CONTROL, FLAG_FIN, HEADER_LENGTH, HEADERS, PING, RST_STREAM, SYN_REPLY, SYN_STREAM, headers::HeaderReader,
};
use crate::wire::{CHUNK, Incoming, StreamId, protocol_error};

/// Clients' control frames hold a few dozen bytes.
pub(super) const MAX_CONTROL_FRAME: usize = 16 * 1024;
const STREAM_ID_MASK: u32 = 0x7fff_ffff;

/// Data is passed on as it arrives, so a data frame of any length takes no memory.
#[derive(Default)]
pub(super) struct FrameDecoder {
    /// The stream of the data frame that is being read, and how much of that frame is to come.
    data: Option<(StreamId, usize)>,
    /// The stream that ends with the current frame.
    ending: Option<StreamId>,
    last_opened: StreamId,
    headers: HeaderReader,
}

impl Decoder for FrameDecoder {
    type Item = Incoming;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Incoming>> {
        let message = self.next(buffer)?;
        if message.is_none() {
            buffer.reserve(CHUNK);
        }
        Ok(message)
    }
}

impl FrameDecoder {
    fn next(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Incoming>> {
        loop {
            if let Some((stream, left)) = self.data {
                if buffer.is_empty() {
                    return Ok(None);
                }
                let data = buffer.split_to(left.min(buffer.len())).freeze();
                self.data = (left > data.len()).then(|| (stream, left - data.len()));
                return Ok(Some(Incoming::Data(stream, data)));
            }
            if let Some(stream) = self.ending.take() {
                return Ok(Some(Incoming::End(stream)));
            }
            let Some(&[a, b, c, d, flags, x, y, z]) = buffer.first_chunk() else { return Ok(None) };
            let length = u32::from_be_bytes([0, x, y, z]) as usize;
            let last = flags & FLAG_FIN != 0;
            if a & 0x80 == 0 {
                let stream = u32::from_be_bytes([a, b, c, d]);
                buffer.advance(HEADER_LENGTH);
                self.data = (length > 0).then_some((stream, length));
                self.ending = last.then_some(stream);
                continue;
            }
            if u16::from_be_bytes([a, b]) != CONTROL {
                return Err(protocol_error("a SPDY frame is not of version 3"));
            }
            if length > MAX_CONTROL_FRAME {
                return Err(protocol_error(format!("a SPDY control frame is longer than {MAX_CONTROL_FRAME} bytes")));
            }
            if buffer.len() < HEADER_LENGTH + length {
                return Ok(None);
            }
            let frame = buffer.split_to(HEADER_LENGTH + length);
            if let Some(message) = self.control(u16::from_be_bytes([c, d]), last, &frame[HEADER_LENGTH..])? {
                return Ok(Some(message));
            }
        }
    }

    fn control(&mut self, kind: u16, last: bool, mut body: &[u8]) -> io::Result<Option<Incoming>> {
        // A client that sends GOAWAY hangs up when its streams are done, so that frame needs nothing either.
        if ![SYN_STREAM, SYN_REPLY, HEADERS, RST_STREAM, PING].contains(&kind) {
            return Ok(None);
        }
        let too_short = || protocol_error("a SPDY control frame is too short");
        let word = body.try_get_u32().map_err(|_| too_short())?;
        let stream = word & STREAM_ID_MASK;
        match kind {
            PING => Ok((word % 2 == 1).then_some(Incoming::Ping(word))),
            RST_STREAM => Ok(Some(Incoming::Reset(stream))),
            SYN_STREAM => {
                if stream.is_multiple_of(2) || stream <= self.last_opened {
                    return Err(protocol_error(format!("SPDY stream {stream} is opened out of turn")));
                }
                // Before the headers lie the associated stream, the priority and the credential slot.
                let headers = self.headers.read(body.get(6..).ok_or_else(too_short)?)?;
                self.last_opened = stream;
                self.ending = last.then_some(stream);
                Ok(Some(Incoming::Open(stream, headers)))
            }
            _ => {
                // Further headers mean nothing here, but the next block's compression builds on them.
                self.headers.read(body)?;
                self.ending = last.then_some(stream);
                Ok(None)
            }
        }
    }
}
