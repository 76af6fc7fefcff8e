//! Reading an HTTP/1.1 response.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result};

#[derive(Debug)]
pub(super) struct Head {
    pub(super) status: u16,
    headers: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Length(u64),
    Chunked,
    UntilClosed,
}

impl Head {
    pub(super) fn read(source: &mut impl BufRead) -> Result<Self> {
        let first = read_line(source)?;
        let status = first.split(' ').nth(1).and_then(|code| code.parse().ok());
        let status = status.with_context(|| format!("{first:?} is not an HTTP status line"))?;
        let mut headers = Vec::new();
        while let Some((name, value)) = read_line(source)?.split_once(':') {
            headers.push((name.to_owned(), value.trim().to_owned()));
        }
        Ok(Self { status, headers })
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    pub(super) fn keeps_connection(&self) -> bool {
        self.status != 101 && self.framing() != Framing::UntilClosed && self.header("connection") != Some("close")
    }

    fn framing(&self) -> Framing {
        if matches!(self.status, 101 | 204 | 304) {
            Framing::Length(0)
        } else if self.header("transfer-encoding") == Some("chunked") {
            Framing::Chunked
        } else {
            self.header("content-length")
                .and_then(|length| length.parse().ok())
                .map_or(Framing::UntilClosed, Framing::Length)
        }
    }
}

/// A response's body, without its framing.
pub(super) struct Body<R> {
    source: R,
    framing: Framing,
    /// What is left of the body, or of the current chunk.
    left: u64,
}

impl<R: BufRead> Body<R> {
    pub(super) fn new(head: &Head, source: R) -> Self {
        let framing = head.framing();
        Self { source, framing, left: if let Framing::Length(length) = framing { length } else { 0 } }
    }

    fn begin_chunk(&mut self) -> io::Result<()> {
        let mut size = read_line(&mut self.source)?;
        if size.is_empty() {
            // That was the end of the chunk before.
            size = read_line(&mut self.source)?;
        }
        self.left = u64::from_str_radix(&size, 16).map_err(io::Error::other)?;
        if self.left == 0 {
            while !read_line(&mut self.source)?.is_empty() {}
            self.framing = Framing::Length(0);
        }
        Ok(())
    }
}

impl<R: BufRead> Read for Body<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.framing {
            Framing::UntilClosed => return self.source.read(buffer),
            Framing::Chunked if self.left == 0 => self.begin_chunk()?,
            _ => {}
        }
        let count = self.source.by_ref().take(self.left).read(buffer)?;
        if count == 0 && self.left > 0 && !buffer.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.left -= count as u64;
        Ok(count)
    }
}

fn read_line(source: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    match source.read_line(&mut line)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(line.trim_end().to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bodies_end_where_their_framing_says() {
        for (response, body, rest) in [
            ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokNEXT", Some("ok"), "NEXT"),
            (
                "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n2\r\nb\n\r\n0\r\n\r\nNEXT",
                Some("ab\n"),
                "NEXT",
            ),
            ("HTTP/1.0 200 OK\r\n\r\nall of it", Some("all of it"), ""),
            ("HTTP/1.1 101 Switching Protocols\r\n\r\nframes", Some(""), "frames"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", None, ""),
            ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n", None, ""),
        ] {
            let mut source = response.as_bytes();
            let head = Head::read(&mut source).unwrap();
            assert_eq!(io::read_to_string(Body::new(&head, &mut source)).ok().as_deref(), body, "{response:?}");
            assert_eq!(source, rest.as_bytes(), "{response:?}");
        }
    }
}
