//! Which handler a request goes to.

mod files;
mod health;
mod logs;
mod pods;
mod relay;
mod request;
mod stats;
mod streams;
mod target;

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{Error, NodeBackend};
use http::{Method, StatusCode, header::ALLOW};

pub(crate) use self::request::Request;
use crate::{
    PodDirectory, ServerSettings,
    reply::{Answer, JSON, Reply},
};

/// How much a port serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Health,
    ReadOnly,
    Everything,
}

pub(crate) struct Routes {
    settings: ServerSettings,
    node_name: String,
    backend: Arc<dyn NodeBackend>,
    relays_streams: bool,
    directory: Arc<dyn PodDirectory>,
}

const GET: &[Method] = &[Method::GET, Method::HEAD];
const POST: &[Method] = &[Method::POST];
const GET_OR_POST: &[Method] = &[Method::GET, Method::POST];

impl Routes {
    pub fn new(
        settings: ServerSettings,
        node_name: String,
        backend: Arc<dyn NodeBackend>,
        directory: Arc<dyn PodDirectory>,
    ) -> Self {
        Self { settings, node_name, relays_streams: backend.capabilities().relays_streams, backend, directory }
    }

    pub fn stream_idle_timeout(&self) -> Duration {
        self.settings.stream_idle_timeout
    }

    pub async fn answer(&self, mut request: Request, reach: Reach) -> Answer {
        let segments = std::mem::take(&mut request.segments);
        let path: Vec<_> = segments.iter().map(String::as_str).collect();
        match path[..] {
            ["healthz", ref check @ ..] => self.health(check, request.by(GET)?),
            _ if reach == Reach::Health => Err(Reply::not_found()),
            ["pods"] => request.by(GET).map(|_| self.pods()),
            ["stats" | "metrics", ..] => self.stats(&path, request).await,
            [
                "containerLogs" | "exec" | "attach" | "portForward" | "run" | "runningpods" | "logs" | "configz"
                | "checkpoint" | "debug",
                ..,
            ] => {
                if reach != Reach::Everything || !self.settings.debugging_handlers {
                    return Err(Reply::error(StatusCode::METHOD_NOT_ALLOWED, "Debug endpoints are disabled.\n"));
                }
                self.debugging(&path, request).await
            }
            _ => Err(Reply::not_found()),
        }
    }

    async fn debugging(&self, path: &[&str], request: Request) -> Answer {
        match *path {
            ["containerLogs", namespace, pod, container] => {
                self.container_logs(namespace, pod, container, request.by(GET)?).await
            }
            ["exec", ref pod @ .., container] => self.exec(pod, container, request.by(GET_OR_POST)?).await,
            ["attach", ref pod @ .., container] => self.attach(pod, container, request.by(GET_OR_POST)?).await,
            ["portForward", ref pod @ ..] => self.port_forward(pod, request.by(GET_OR_POST)?).await,
            ["run", ref pod @ .., container] => self.run(pod, container, request.by(POST)?.with_form().await?).await,
            ["runningpods"] => request.by(GET).map(|_| self.running_pods()),
            ["logs", ref file @ ..] => match &self.settings.system_logs {
                Some(root) => files::serve(root, file, request.by(GET)?).await,
                None => Err(Reply::error(StatusCode::METHOD_NOT_ALLOWED, "logs endpoint is disabled.\n")),
            },
            ["configz"] => {
                request.by(GET)?;
                let configuration = self.settings.configz.as_ref().ok_or(Error::Unsupported)?;
                Ok(Reply::whole(JSON, format!(r#"{{"kubeletconfig":{configuration}}}"#)))
            }
            ["checkpoint" | "debug", ..] => Err(Error::Unsupported.into()),
            _ => Err(Reply::not_found()),
        }
    }
}

impl Request {
    /// Refuses any other method.
    fn by(self, methods: &[Method]) -> Answer<Self> {
        if methods.contains(&self.head.method) {
            return Ok(self);
        }
        let allowed: Vec<_> = methods.iter().map(Method::as_str).collect();
        Err(Reply::error(StatusCode::METHOD_NOT_ALLOWED, "405: Method Not Allowed").header(ALLOW, allowed.join(", ")))
    }
}
