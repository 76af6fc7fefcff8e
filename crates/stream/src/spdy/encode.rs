//! Writing the server's frames.

use std::io;

use bytes::{BufMut, BytesMut};
use tokio_util::codec::Encoder;

use super::{CONTROL, FLAG_FIN, PING, RST_STREAM, SYN_REPLY, headers::HeaderWriter};
use crate::wire::{CHUNK, Outgoing};

const REFUSED_STREAM: u32 = 3;

#[derive(Default)]
pub(super) struct FrameEncoder {
    headers: HeaderWriter,
}

impl Encoder<Outgoing> for FrameEncoder {
    type Error = io::Error;

    fn encode(&mut self, message: Outgoing, buffer: &mut BytesMut) -> io::Result<()> {
        match message {
            Outgoing::Accept(stream) => control(buffer, SYN_REPLY, stream, &self.headers.empty_block()),
            Outgoing::Refuse(stream) => control(buffer, RST_STREAM, stream, &REFUSED_STREAM.to_be_bytes()),
            Outgoing::Ping(id) => control(buffer, PING, id, &[]),
            Outgoing::Data(stream, data) => data.chunks(CHUNK).for_each(|chunk| frame(buffer, stream, 0, chunk)),
            Outgoing::End(stream) => frame(buffer, stream, FLAG_FIN, &[]),
            // The client hangs up once it has read every stream to its end.
            Outgoing::Goodbye => {}
        }
        Ok(())
    }
}

fn control(buffer: &mut BytesMut, kind: u16, id: u32, rest: &[u8]) {
    frame(buffer, u32::from(CONTROL) << 16 | u32::from(kind), 0, &[&id.to_be_bytes(), rest].concat());
}

pub(super) fn frame(buffer: &mut BytesMut, first_word: u32, flags: u8, body: &[u8]) {
    buffer.put_u32(first_word);
    buffer.put_u8(flags);
    buffer.put_uint(body.len() as u64, 3);
    buffer.put_slice(body);
}
