//! A registry that can misbehave, and a proxy.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use parking_lot::Mutex;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::builder::{Built, digest};

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// The query's fields and the form's.
    pub fields: BTreeMap<String, String>,
    headers: BTreeMap<String, String>,
}

impl Request {
    fn read(stream: &mut impl BufRead) -> Option<Self> {
        let mut lines = stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let (method, target) = first.strip_suffix(" HTTP/1.1")?.split_once(' ')?;
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
        let mut form = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut form).ok()?;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let fields = form_urlencoded::parse(query.as_bytes()).chain(form_urlencoded::parse(&form));
        let fields = fields.map(|(name, value)| (name.into(), value.into())).collect();
        Some(Self { method: method.into(), path: path.into(), fields, headers })
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn is_for(&self, blob: &[u8]) -> bool {
        self.path.ends_with(&digest(blob))
    }
}

pub struct Answer {
    pub status: u16,
    headers: String,
    pub body: Vec<u8>,
    /// How many bytes go out, the head's included, and whether the connection then hangs or closes.
    end: Option<(usize, bool)>,
}

impl Answer {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into(), end: None }
    }

    pub fn with(self, name: &str, value: &str) -> Self {
        Self { headers: format!("{}{name}: {value}\r\n", self.headers), ..self }
    }

    pub fn head(&self) -> String {
        format!("HTTP/1.1 {} -\r\ncontent-length: {}\r\n{}\r\n", self.status, self.body.len(), self.headers)
    }

    pub fn cut_at(self, byte: usize) -> Self {
        Self { end: Some((byte, false)), ..self }
    }

    pub fn cut_in_body(self, byte: usize) -> Self {
        Self { end: Some((self.head().len() + byte, false)), ..self }
    }

    pub fn stall_in_body(self, byte: usize) -> Self {
        Self { end: Some((self.head().len() + byte, true)), ..self }
    }
}

/// Gets each request with the honest answer, and gives the one to send.
type Rule = Box<dyn FnMut(&Request, Answer) -> Answer + Send>;

#[derive(Default)]
struct State {
    /// By tag or digest, whatever the repository.
    content: BTreeMap<String, Vec<u8>>,
    requests: Vec<Request>,
    rule: Option<Rule>,
}

#[derive(Clone)]
pub struct Registry {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Registry {
    pub fn start() -> Self {
        Self::start_with(None)
    }

    pub fn start_with(tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let registry = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let server = registry.clone();
        thread::spawn(move || {
            for tcp in listener.incoming().flatten() {
                let (server, tls) = (server.clone(), tls.clone());
                thread::spawn(move || match tls {
                    Some(tls) => server.serve(StreamOwned::new(ServerConnection::new(tls).unwrap(), tcp)),
                    // As Go does, it hangs up on a client that begins with TLS.
                    None if is_tls(&tcp) => {}
                    None => server.serve(tcp),
                });
            }
        });
        registry
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Stores a manifest under a tag, and gives the image's name.
    pub fn tag(&self, tag: &str, manifest: &[u8]) -> String {
        self.add(&[manifest.into()]);
        self.state.lock().content.insert(tag.into(), manifest.into());
        format!("127.0.0.1:{}/team/app:{tag}", self.port)
    }

    pub fn add(&self, parts: &[Vec<u8>]) {
        self.state.lock().content.extend(parts.iter().map(|part| (digest(part), part.clone())));
    }

    pub fn push(&self, tag: &str, image: &Built) -> String {
        self.add(&image.parts());
        self.tag(tag, &image.manifest_json())
    }

    pub fn rule(&self, rule: impl FnMut(&Request, Answer) -> Answer + Send + 'static) {
        self.state.lock().rule = Some(Box::new(rule));
    }

    pub fn behave(&self) {
        self.state.lock().rule = None;
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().requests.clone()
    }

    pub fn fetches_of(&self, blob: &[u8]) -> usize {
        self.requests().iter().filter(|request| request.is_for(blob)).count()
    }

    fn serve(&self, stream: impl Read + Write) {
        let mut stream = BufReader::new(stream);
        while let Some(request) = Request::read(&mut stream) {
            let answer = self.answer(&request);
            let body = if request.method == "HEAD" { &[] } else { &answer.body[..] };
            let mut bytes = [answer.head().as_bytes(), body].concat();
            bytes.truncate(answer.end.map_or(usize::MAX, |(byte, _)| byte));
            let sent = stream.get_mut().write_all(&bytes).and_then(|()| stream.get_mut().flush());
            if sent.is_err() || answer.end.is_some_and(|(_, hangs)| !hangs) {
                return;
            }
        }
    }

    fn answer(&self, request: &Request) -> Answer {
        let mut state = self.state.lock();
        state.requests.push(request.clone());
        let from = request.header("range").trim_start_matches("bytes=").trim_end_matches('-').parse::<usize>();
        let honest = match (state.content.get(request.path.rsplit('/').next().unwrap()), from) {
            (Some(content), Ok(from)) => Answer::new(206, &content[from..]),
            (Some(content), _) => Answer::new(200, &content[..]).with("docker-content-digest", &digest(content)),
            (None, _) if request.path == "/v2/" => Answer::new(200, "{}"),
            (None, _) => {
                Answer::new(404, r#"{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest\nunknown"}]}"#)
            }
        };
        match &mut state.rule {
            Some(rule) => rule(request, honest),
            None => honest,
        }
    }
}

fn is_tls(tcp: &TcpStream) -> bool {
    let mut first = [0];
    tcp.peek(&mut first).is_ok() && first == [0x16]
}

pub fn basic(login: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}

/// Tunnels `registry.test:PORT`, which no name server knows, to that port on this machine. Refuses all else.
pub fn serve_proxy(listener: &TcpListener) {
    let tunnel = |mut client: TcpStream| {
        let request = Request::read(&mut BufReader::new(&client)).ok_or(io::ErrorKind::InvalidData)?;
        let allowed = request.header("proxy-authorization") == basic("proxy-user:proxy-password");
        let Some(port) = request.path.strip_prefix("registry.test:").filter(|_| allowed) else {
            return client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n");
        };
        let server = TcpStream::connect(format!("127.0.0.1:{port}"))?;
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let relay =
            |mut from: &TcpStream, mut to: &TcpStream| io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write));
        thread::scope(|scope| {
            scope.spawn(|| relay(&server, &client));
            relay(&client, &server)
        })
    };
    for client in listener.incoming().flatten() {
        thread::spawn(move || tunnel(client));
    }
}
