//! Just enough HTTP/1.1: one request on each connection.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
};

pub(crate) trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub(crate) struct Request {
    /// The method and path.
    pub route: String,
    /// By lower-case name.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

pub(crate) struct Reply {
    pub code: u16,
    pub text: String,
    /// What follows the text, sent as it comes.
    pub more: Option<Box<dyn Iterator<Item = Vec<u8>> + Send>>,
}

impl Reply {
    pub(crate) fn text(code: u16, text: impl ToString) -> Self {
        Self { code, text: text.to_string(), more: None }
    }
}

pub(crate) fn serve(stream: Box<dyn Stream>, answer: impl FnOnce(Request) -> Option<Reply>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut lines = (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let route = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?.trim_end_matches(" HTTP/1.1").to_owned();
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
    let length = headers.get("content-length").and_then(|length| length.parse().ok()).unwrap_or(0);
    let mut body = Vec::new();
    (&mut stream).take(length).read_to_end(&mut body)?;

    let Some(Reply { code, text, more }) = answer(Request { route, headers, body }) else { return Ok(()) };
    let stream = stream.get_mut();
    stream
        .write_all(format!("HTTP/1.1 {code} \r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n").as_bytes())?;
    let chunks = [text.into_bytes()].into_iter().chain(more.into_iter().flatten()).filter(|chunk| !chunk.is_empty());
    for chunk in chunks.chain([Vec::new()]) {
        stream.write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"].concat())?;
        stream.flush()?;
    }
    Ok(())
}
