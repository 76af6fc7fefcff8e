//! A strict interLink server for tests: a plugin that runs each container as a process of this machine, with or without an
//! API server in front. It has threads of its own, and shares no code with the client.
//!
//! A container's files are under the directory in its variable `ROOT`, at their mount paths. Jobs move on when they are
//! asked about. A request that a real server would misread is refused and noted in [`StandIn::complaints`].

mod api;
mod http;
mod job;
mod plugin;

use std::{
    collections::BTreeMap,
    io,
    net::{TcpListener, TcpStream},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

use self::{
    http::{Reply, Request, Stream},
    plugin::Plugin,
};

/// What the client speaks to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hop {
    /// An API server.
    Api,
    /// The plugin itself.
    Plugin,
}

/// The ways in which real servers differ or fail. All are off by default.
#[derive(Debug, Clone, Default)]
pub struct Quirks {
    /// Calls without this bearer token get 401.
    pub token: Option<String>,
    /// The answer to a ping, in place of plain text.
    pub ping_answer: Option<Value>,
    /// The plugin drops every connection. Its jobs run on.
    pub outage: bool,
    /// New jobs stay in the queue.
    pub hold_queue: bool,
    /// A create makes its job, and then drops the connection.
    pub lose_create_reply: bool,
    /// A create makes no job, and gets this code with an empty body. It may be 200.
    pub refuse_create: Option<u16>,
    /// A create is answered with 201, as by the HTCondor plugin.
    pub created_201: bool,
    /// A status covers only the first pod, as with HTCondor and the Python SDK.
    pub first_pod_only: bool,
    /// A ping gets 500, as with the Python SDK.
    pub ping_raises: bool,
    /// A status is repeated for this long, whatever pods are asked for, as by the Slurm plugin.
    pub replay: Duration,
    /// A status has no init containers, readiness or times.
    pub sparse_status: bool,
    /// The code for a status or delete of an unknown pod. Without one, as with Slurm, the status has empty states and the
    /// delete drops the connection.
    pub unknown_pod: Option<u16>,
}

/// The server. Dropping it closes its sockets and kills its jobs.
pub struct StandIn {
    state: Arc<Mutex<Option<State>>>,
    /// Each makes one listener look at the state.
    wakers: Vec<Box<dyn Fn() + Send + Sync>>,
}

struct State {
    hop: Hop,
    plugin: Plugin,
    /// The API server's statuses by UID.
    cache: BTreeMap<String, Value>,
    calls: Vec<String>,
    complaints: Vec<String>,
}

impl StandIn {
    /// A server that does not listen yet.
    pub fn new(hop: Hop, quirks: Quirks) -> Self {
        let state = State {
            hop,
            plugin: Plugin::new(quirks),
            cache: BTreeMap::new(),
            calls: Vec::new(),
            complaints: Vec::new(),
        };
        Self { state: Arc::new(Mutex::new(Some(state))), wakers: Vec::new() }
    }

    /// Listens on a free port of the loopback interface, and gives the URL.
    pub fn listen(&mut self, tls: Option<Arc<ServerConfig>>) -> io::Result<String> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        self.wakers.push(Box::new(move || drop(TcpStream::connect(address))));
        self.accept(move || {
            let stream = listener.accept()?.0;
            let Some(tls) = tls.clone() else { return Ok(Box::new(stream)) };
            Ok(Box::new(StreamOwned::new(ServerConnection::new(tls).map_err(io::Error::other)?, stream)))
        });
        Ok(url)
    }

    /// Listens on a new socket file, and gives the URL.
    pub fn listen_unix(&mut self, path: &Path) -> io::Result<String> {
        let (listener, socket) = (UnixListener::bind(path)?, path.to_owned());
        self.wakers.push(Box::new(move || drop(UnixStream::connect(&socket))));
        self.accept(move || Ok(Box::new(listener.accept()?.0)));
        Ok(format!("unix://{}", path.display()))
    }

    fn accept(&self, next: impl Fn() -> io::Result<Box<dyn Stream>> + Send + 'static) {
        let state = self.state.clone();
        thread::spawn(move || {
            while let Ok(stream) = next()
                && state.lock().is_some()
            {
                let state = state.clone();
                thread::spawn(move || {
                    http::serve(stream, |request| state.lock().as_mut().and_then(|state| state.answer(&request)))
                });
            }
        });
    }

    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        act(self.state.lock().as_mut().expect("the state goes only with the server"))
    }

    /// Changes the quirks from now on.
    pub fn set(&self, change: impl FnOnce(&mut Quirks)) {
        self.with(|state| change(&mut state.plugin.quirks));
    }

    /// What the plugin was sent for each job that it has made for a pod, cancelled ones included.
    pub fn submissions(&self, uid: &str) -> Vec<Value> {
        self.with(|state| {
            state.plugin.submissions.iter().filter(|sent| plugin::uid(&sent["pod"]) == uid).cloned().collect()
        })
    }

    /// Ends the running containers of a pod's job with this exit code. False if it has no job.
    pub fn finish(&self, uid: &str, code: i32) -> bool {
        self.with(|state| state.plugin.jobs.get_mut(uid).map(|job| job.finish(code)).is_some())
    }

    /// How many deletes of a pod have reached the plugin.
    pub fn deletes(&self, uid: &str) -> usize {
        self.with(|state| state.plugin.deletes.iter().filter(|deleted| *deleted == uid).count())
    }

    /// The UIDs of the pods that have a job, ended or not.
    pub fn jobs(&self) -> Vec<String> {
        self.with(|state| state.plugin.jobs.keys().cloned().collect())
    }

    /// Every call so far, such as `GET /status`.
    pub fn calls(&self) -> Vec<String> {
        self.with(|state| state.calls.clone())
    }

    /// What was wrong with the requests so far.
    pub fn complaints(&self) -> Vec<String> {
        self.with(|state| state.complaints.clone())
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        *self.state.lock() = None;
        self.wakers.iter().for_each(|wake| wake());
    }
}

impl State {
    /// Without a reply, the connection is dropped.
    fn answer(&mut self, request: &Request) -> Option<Reply> {
        self.calls.push(request.route.clone());
        let bearer = request.headers.get("authorization").and_then(|value| value.strip_prefix("Bearer "));
        if self.plugin.quirks.token.as_deref().is_some_and(|token| bearer != Some(token)) {
            return Some(Reply::text(401, "Unauthorized"));
        }
        let body = serde_json::from_slice(&request.body).unwrap_or_default();
        let reply = match self.hop {
            _ if request.headers.get("content-type").is_none_or(|kind| kind != "application/json") => {
                Err("the content type is not JSON".into())
            }
            Hop::Api => api::answer(&mut self.plugin, &mut self.cache, request, &body),
            Hop::Plugin => self.plugin.answer(&request.route, &body),
        };
        reply.unwrap_or_else(|complaint| {
            self.complaints.push(format!("{}: {complaint}", request.route));
            Some(Reply::text(422, complaint))
        })
    }
}
