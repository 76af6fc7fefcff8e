//! Calls to the runtime. Each has a deadline, and a lost connection is dialled again by the next call.

use std::{error::Error as _, sync::Arc, time::Duration};

use bytes::Bytes;
use ferrolet_backend::{Error, error_chain};
use ferrolet_formats::GoDuration;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either},
};
use prost::Message;
use tokio::{sync::Notify, time::Instant};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

use crate::{
    CriSettings, Engine, SetupError,
    api::{Call, EngineCall, RunPodSandboxRequest, StartContainerRequest},
    metrics::Operations,
    pace::Pace,
    tether::Tethers,
};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The runtime is down, hung or still starting, so the outcome is unknown.
    #[error("{0}")]
    NoAnswer(String),
    /// The runtime said no.
    #[error("{message}")]
    Refused {
        /// The kind of refusal.
        code: Code,
        /// The runtime's words.
        message: String,
    },
}

impl CallError {
    /// Whether the runtime refused with this code.
    pub fn is(&self, wanted: Code) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }

    fn of_engine(error: Error) -> Self {
        let code = match error {
            Error::Unavailable(message) => return Self::NoAnswer(message),
            Error::NotFound(_) => Code::NotFound,
            Error::Unsupported => Code::Unimplemented,
            Error::Failed { .. } | Error::Rejected { .. } => Code::Unknown,
        };
        Self::Refused { code, message: error.to_string() }
    }

    /// The error of a call that makes something. Whatever the runtime did not find, it is not the thing to be made.
    pub(crate) fn in_making(self, reason: Option<&'static str>) -> Error {
        match self {
            // The call of an agent that was killed holds the name until it has unwound.
            Self::Refused { message, .. } if !message.contains("is reserved") => Error::Failed { reason, message },
            unknown => Error::Unavailable(unknown.to_string()),
        }
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        match error {
            CallError::NoAnswer(message) | CallError::Refused { code: Code::Unavailable, message } => {
                Self::Unavailable(message)
            }
            CallError::Refused { code: Code::NotFound, message } => Self::NotFound(message),
            CallError::Refused { message, .. } => Self::failed(message),
        }
    }
}

/// A connection to the runtime and its image service.
pub struct Client {
    link: Link,
    pace: Pace,
    /// `runtimeRequestTimeout`.
    pub(crate) timeout: Duration,
    /// Signalled by any sign that the runtime is unwell.
    pub(crate) trouble: Notify,
    pub(crate) operations: Operations,
}

enum Link {
    Sockets(Box<Sockets>),
    Engine(Arc<dyn Engine>),
}

struct Sockets {
    runtime: Service,
    images: Service,
    tethers: Tethers,
}

#[derive(Clone)]
struct Service {
    address: String,
    socket: String,
    channel: Channel,
}

impl Service {
    fn new(address: &str) -> Result<Self, SetupError> {
        let path = address.strip_prefix("unix://").unwrap_or(address);
        let endpoint = Endpoint::from_shared(format!("unix://{path}")).ok().filter(|_| path.starts_with('/'));
        let channel = endpoint.ok_or_else(|| SetupError::Endpoint(address.into()))?.connect_lazy();
        Ok(Self { address: address.into(), socket: path.into(), channel })
    }
}

impl Client {
    pub(crate) fn new(settings: &CriSettings) -> Result<Arc<Self>, SetupError> {
        let runtime = Service::new(&settings.endpoint)?;
        let images = settings.image_endpoint.as_deref().map_or_else(|| Ok(runtime.clone()), Service::new)?;
        Ok(Self::over(Link::Sockets(Box::new(Sockets { runtime, images, tethers: Tethers::default() })), settings))
    }

    pub(crate) fn of_engine(engine: Arc<dyn Engine>, settings: &CriSettings) -> Arc<Self> {
        Self::over(Link::Engine(engine), settings)
    }

    fn over(link: Link, settings: &CriSettings) -> Arc<Self> {
        let (pace, trouble, operations) = Default::default();
        Arc::new(Self { link, pace, timeout: settings.request_timeout, trouble, operations })
    }

    /// The runtime, if it is in this process.
    pub(crate) fn engine(&self) -> Option<&dyn Engine> {
        match &self.link {
            Link::Sockets(_) => None,
            Link::Engine(engine) => Some(&**engine),
        }
    }

    /// Makes a call with the usual deadline.
    pub fn call<C: EngineCall>(&self, request: C) -> impl Future<Output = Result<C::Answer, CallError>> + use<'_, C> {
        self.call_within(request, self.timeout)
    }

    /// Makes a call that may take as long as `limit`. `Duration::MAX` is no limit.
    pub fn call_within<C: EngineCall>(
        &self,
        request: C,
        limit: Duration,
    ) -> impl Future<Output = Result<C::Answer, CallError>> + use<'_, C> {
        let unreadable = |error| CallError::NoAnswer(format!("the answer to {} is unreadable: {error}", C::PATH));
        match &self.link {
            Link::Sockets(sockets) => Either::Left(
                self.send(sockets, C::PATH, request.encode_to_vec(), limit)
                    .map(move |answer| C::Answer::decode(answer?).map_err(unreadable)),
            ),
            Link::Engine(engine) => Either::Right(self.await_engine(C::PATH, request.ask(&**engine), limit)),
        }
    }

    fn await_engine<'a, T: 'static>(
        &'a self,
        path: &'static str,
        work: BoxFuture<'a, Result<T, Error>>,
        limit: Duration,
    ) -> BoxFuture<'a, Result<T, CallError>> {
        self.paced(path, async move {
            let begun = Instant::now();
            let outcome = tokio::time::timeout(limit, work).await;
            self.operations.count(method(path), begun.elapsed(), !matches!(outcome, Ok(Ok(_))));
            outcome.map_err(|_| late(path, limit))?.map_err(CallError::of_engine)
        })
    }

    /// All calls share this one copy of the gRPC machinery.
    fn send<'a>(
        &'a self,
        sockets: &'a Sockets,
        path: &'static str,
        request: Vec<u8>,
        limit: Duration,
    ) -> BoxFuture<'a, Result<Bytes, CallError>> {
        let service = if path.contains("ImageService") { &sockets.images } else { &sockets.runtime };
        self.paced(path, async move {
            let exchange = async {
                let tether = match path {
                    StartContainerRequest::PATH => Some(sockets.tethers.get(&service.socket).await),
                    _ => None,
                };
                let tether = tether.transpose().map_err(|error| {
                    let mut status = Status::unavailable("");
                    status.set_source(Arc::new(error));
                    status
                })?;
                let channel = tether.as_ref().map_or(&service.channel, |tether| &tether.channel);
                ferrolet_grpc::exchange(channel.clone(), path, tonic::Request::new(request)).await
            };
            let (method, begun) = (method(path), Instant::now());
            let outcome = tokio::time::timeout(limit, exchange).await;
            self.operations.count(method, begun.elapsed(), !matches!(outcome, Ok(Ok(_))));
            let cause = match outcome {
                Ok(Ok(answer)) => return Ok(answer),
                // Only a status that was made on this side has a source.
                Ok(Err(status)) => match (status.source(), status.message()) {
                    (Some(cause), _) => error_chain(cause),
                    (None, starting) if starting.ends_with("server is not initialized yet") => starting.into(),
                    (None, message) => return Err(CallError::Refused { code: status.code(), message: message.into() }),
                },
                Err(_) => format!("timed out after {}", GoDuration(limit)),
            };
            self.trouble.notify_one();
            Err(CallError::NoAnswer(format!("no answer to {method} from {}: {cause}", service.address)))
        })
    }

    /// The wait for a turn does not count against a call's deadline.
    fn paced<'a, T: 'a>(&'a self, path: &str, call: impl Future<Output = T> + Send + 'a) -> BoxFuture<'a, T> {
        let call: BoxFuture<'a, T> = Box::pin(call);
        if path == RunPodSandboxRequest::PATH { Box::pin(self.pace.in_turn(call)) } else { call }
    }
}

fn method(path: &'static str) -> &'static str {
    path.rsplit('/').next().unwrap_or(path)
}

fn late(path: &'static str, limit: Duration) -> CallError {
    CallError::NoAnswer(format!("{} timed out after {}", method(path), GoDuration(limit)))
}

/// A time limit in the protocol's unit, rounded up, since 0 means "at once" or "never".
pub fn whole_seconds(limit: Duration) -> i64 {
    limit.as_nanos().div_ceil(1_000_000_000).try_into().unwrap_or(i64::MAX)
}
