//! Just enough of protobuf and gRPC for one blocking call at a time, so that a floor shares no code with the agent.

use std::io::{BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ferrolet_testbed::PATIENCE;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACKNOWLEDGED: u8 = 1;
const END_HEADERS: u8 = 4;

/// A protobuf message.
#[derive(Clone, Default)]
pub struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    /// Adds a string or a message.
    pub fn with(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(value.as_ref().len() as u64);
        message.0.extend(value.as_ref());
        message
    }

    pub fn with_each(self, field: u64, values: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.with(field, value))
    }

    pub fn with_number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value.to_le_bytes()[0] | 0x80);
            value >>= 7;
        }
        self.0.push(value.to_le_bytes()[0]);
        self
    }
}

pub struct Connection {
    socket: BufReader<UnixStream>,
    stream: u32,
}

impl Connection {
    pub fn open(path: &Path) -> Result<Self> {
        let mut socket = UnixStream::connect(path).with_context(|| format!("cannot connect to {}", path.display()))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let room = frame(WINDOW_UPDATE, 0, 0, &(1_u32 << 30).to_be_bytes())?;
        socket.write_all(&[PREFACE, &frame(SETTINGS, 0, 0, &[])?, &room].concat())?;
        Ok(Self { socket: BufReader::new(socket), stream: 1 })
    }

    /// Calls a method of the CRI's runtime service, and gives the encoded answer.
    pub fn call(&mut self, method: &str, request: &Message) -> Result<Vec<u8>> {
        let (stream, path) = (self.stream, format!("/runtime.v1.RuntimeService/{method}"));
        self.stream += 2;
        let mut headers = Vec::new();
        let start = [(":method", "POST"), (":scheme", "http"), (":path", &path), (":authority", "localhost")];
        for (name, value) in start.into_iter().chain([("content-type", "application/grpc")]) {
            let [name_length, value_length] = [name, value].map(|text| u8::try_from(text.len()));
            headers.extend([&[0, name_length?], name.as_bytes(), &[value_length?], value.as_bytes()].concat());
        }
        let body = [&[0][..], &u32::try_from(request.0.len())?.to_be_bytes(), &request.0].concat();
        let frames = [frame(HEADERS, END_HEADERS, stream, &headers)?, frame(DATA, END_STREAM, stream, &body)?];
        self.socket.get_mut().write_all(&frames.concat())?;

        let mut answer = Vec::new();
        loop {
            let mut head = [0; 9];
            self.socket.read_exact(&mut head)?;
            let [high, middle, low, kind, flags, id @ ..] = head;
            let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]).try_into()?];
            self.socket.read_exact(&mut payload)?;
            match kind {
                SETTINGS if flags == 0 => self.socket.get_mut().write_all(&frame(kind, ACKNOWLEDGED, 0, &[])?)?,
                PING if flags == 0 => self.socket.get_mut().write_all(&frame(kind, ACKNOWLEDGED, 0, &payload)?)?,
                _ if u32::from_be_bytes(id) != stream => {}
                DATA => answer.extend(payload),
                HEADERS if flags & END_STREAM != 0 => break,
                RESET => bail!("{method} was cut off"),
                _ => {}
            }
        }
        // A refusal has only headers.
        ensure!(answer.len() >= 5, "{method} was refused, and the runtime's log says why");
        Ok(answer.split_off(5))
    }
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Result<Vec<u8>> {
    let length = u32::try_from(payload.len())?.to_be_bytes();
    Ok([&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat())
}
