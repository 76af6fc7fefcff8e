//! The frame parser against a client's encoder, which the session tests use too.

use std::io;

use bytes::{BufMut, BytesMut};
use flate2::{Compress, Compression, FlushCompress};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tokio_util::codec::Decoder;

use super::{
    CONTROL, FLAG_FIN, HEADERS, PING, RST_STREAM, SYN_STREAM,
    decode::{FrameDecoder, MAX_CONTROL_FRAME},
    dictionary,
    encode::frame,
    headers::{HeaderReader, HeaderWriter, MAX_BLOCK},
};
use crate::wire::{Incoming, StreamHeaders};

/// Writes frames as `moby/spdystream` does.
pub(crate) struct ClientFrames {
    pub bytes: BytesMut,
    deflate: Compress,
}

impl ClientFrames {
    pub fn new() -> Self {
        let mut deflate = Compress::new(Compression::best(), true);
        assert_eq!(deflate.set_dictionary(&dictionary::bytes()).unwrap(), dictionary::ID);
        Self { bytes: BytesMut::new(), deflate }
    }

    pub fn open(&mut self, stream: u32, headers: &[(&str, &str)]) -> &mut Self {
        let body = [&stream.to_be_bytes()[..], &[0; 6], &self.block(headers)].concat();
        self.control(SYN_STREAM, &body)
    }

    pub fn data(&mut self, stream: u32, data: &[u8], last: bool) -> &mut Self {
        frame(&mut self.bytes, stream, if last { FLAG_FIN } else { 0 }, data);
        self
    }

    pub fn reset(&mut self, stream: u32) -> &mut Self {
        self.control(RST_STREAM, &[stream.to_be_bytes(), 5_u32.to_be_bytes()].concat())
    }

    pub fn ping(&mut self, id: u32) -> &mut Self {
        self.control(PING, &id.to_be_bytes())
    }

    fn control(&mut self, kind: u16, body: &[u8]) -> &mut Self {
        frame(&mut self.bytes, u32::from(CONTROL) << 16 | u32::from(kind), 0, body);
        self
    }

    fn block(&mut self, headers: &[(&str, &str)]) -> Vec<u8> {
        let mut plain = Vec::new();
        plain.put_u32(headers.len().try_into().unwrap());
        for text in headers.iter().flat_map(|(name, value)| [name, value]) {
            plain.put_u32(text.len().try_into().unwrap());
            plain.put_slice(text.as_bytes());
        }
        let mut block = Vec::with_capacity(plain.len() + 64);
        self.deflate.compress_vec(&plain, &mut block, FlushCompress::Sync).unwrap();
        block
    }
}

/// Feeds `bytes` in pieces of this size. Data comes out a byte at a time, so that cuts make no difference.
fn decode(bytes: &[u8], piece: usize) -> io::Result<Vec<Incoming>> {
    let (mut decoder, mut buffer, mut messages) = (FrameDecoder::default(), BytesMut::new(), Vec::new());
    for piece in bytes.chunks(piece) {
        buffer.extend_from_slice(piece);
        while let Some(message) = decoder.decode(&mut buffer)? {
            match message {
                Incoming::Data(stream, data) => messages.extend(bytewise(stream, &data)),
                other => messages.push(other),
            }
        }
    }
    Ok(messages)
}

fn bytewise(stream: u32, data: &[u8]) -> impl Iterator<Item = Incoming> {
    data.iter().map(move |byte| Incoming::Data(stream, vec![*byte].into()))
}

/// Each step is a kind of frame, a number, some bytes and a flag.
type Step = (u8, u32, Vec<u8>, bool);

fn steps() -> impl Strategy<Value = Vec<Step>> {
    vec((0..6_u8, 1..0x7fff_ffff_u32, vec(any::<u8>(), 0..40), any::<bool>()), 0..12)
}

fn script(steps: &[Step]) -> (BytesMut, Vec<Incoming>) {
    let (mut frames, mut expected) = (ClientFrames::new(), Vec::new());
    for (fresh, &(kind, number, ref bytes, last)) in (1..).step_by(2).zip(steps) {
        let text = String::from_utf8_lossy(bytes).replace('\0', "");
        match kind {
            0 => {
                let port = number.to_string();
                frames.open(fresh, &[("streamtype", &text), ("other", &text), ("port", &port)]);
                expected.push(Incoming::Open(fresh, StreamHeaders { stream_type: text, port, ..Default::default() }));
            }
            1 => {
                frames.data(number, bytes, last);
                expected.extend(bytewise(number, bytes).chain(last.then_some(Incoming::End(number))));
            }
            2 => {
                frames.reset(number);
                expected.push(Incoming::Reset(number));
            }
            3 => {
                frames.ping(number);
                expected.extend((number % 2 == 1).then_some(Incoming::Ping(number)));
            }
            4 => {
                let body = [&number.to_be_bytes()[..], &frames.block(&[("other", &text)])].concat();
                frames.control(HEADERS, &body);
            }
            // Settings, GOAWAY, window updates and kinds yet unknown.
            _ => _ = frames.control([4, 7, 9, 99][number as usize % 4], bytes),
        }
    }
    (frames.bytes, expected)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(128) })]

    #[test]
    fn frames_are_read_as_written_however_they_are_cut(steps in steps(), piece in 1..100_usize) {
        let (bytes, expected) = script(&steps);
        prop_assert_eq!(decode(&bytes, piece).unwrap(), expected);
    }

    #[test]
    fn damaged_frames_have_one_outcome_however_they_are_cut(
        steps in steps(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..4),
        piece in 1..100_usize,
    ) {
        let (mut bytes, _) = script(&steps);
        bytes.put_u8(0);
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        let outcome = |piece| decode(&bytes, piece).map_err(|error| error.to_string());
        prop_assert_eq!(outcome(piece), outcome(usize::MAX));
    }
}

#[test]
fn bad_and_oversized_frames_are_refused() {
    let refusal = |frames: &mut ClientFrames| decode(&frames.bytes, 1024).unwrap_err().to_string();
    let new = ClientFrames::new;
    assert!(refusal(new().open(2, &[])).contains("out of turn"));
    assert!(refusal(new().open(3, &[]).open(3, &[])).contains("out of turn"));
    assert!(refusal(new().control(PING, &[1])).contains("too short"));
    assert!(refusal(new().control(4, &[0; MAX_CONTROL_FRAME + 1])).contains("control frame is longer"));
    assert!(refusal(new().open(1, &[("a", &"a".repeat(MAX_BLOCK))])).contains("header block is longer"));
    assert!(decode(&[0x80, 2, 0, 6, 0, 0, 0, 0], 8).unwrap_err().to_string().contains("version"));
}

#[test]
fn our_header_blocks_form_one_zlib_stream() {
    let (mut writer, mut reader) = (HeaderWriter::default(), HeaderReader::default());
    for _ in 0..3 {
        assert_eq!(reader.read(&writer.empty_block()).unwrap(), StreamHeaders::default());
    }
}
