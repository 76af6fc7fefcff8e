//! The transport to a real API server. `kube` reads the configuration and supplies credentials; the connections are ours,
//! because its own speak only HTTP/1.1 and would cost a TLS session for each watch.

mod dial;
mod pool;

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use ferrolet_backend::error_chain;
use http::{Request, Response};
use http_body_util::Full;
use kube::{
    Config,
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use self::{dial::Dialer, pool::Pool};
use crate::{Body, Client, ClientOptions, Error, Lane, Transport};

type Outgoing = Request<Full<Bytes>>;

impl Client {
    /// A client for the current context of the kubeconfig at `path`. Nothing is dialled until the first call.
    pub async fn from_kubeconfig(path: impl AsRef<Path>, options: ClientOptions) -> Result<Self, Error> {
        let path = path.as_ref();
        let named = |error| Error::Config(format!("kubeconfig {}: {error}", path.display()));
        Ok(Self::new(transport_for(read_kubeconfig(path)?).await.map_err(named)?, options))
    }

    /// A client from `$KUBECONFIG`, `~/.kube/config` or, inside a pod, its service account.
    pub async fn infer(options: ClientOptions) -> Result<Self, Error> {
        let transport = async { connect(Config::infer().await?).await };
        Ok(Self::new(transport.await.map_err(unusable)?, options))
    }
}

/// Reads a kubeconfig, and makes the paths in it absolute. It blocks.
pub fn read_kubeconfig(path: &Path) -> Result<Kubeconfig, Error> {
    Kubeconfig::read_from(path).map_err(|error| {
        let cause = match error {
            // The parser's own message quotes the lines around the fault, and those may hold a key or a token.
            KubeconfigError::Parse(error) => match error.location() {
                Some(place) => format!("line {} is malformed", place.line()),
                None => "it is malformed".to_owned(),
            },
            KubeconfigError::ReadConfig(error, _) => error.to_string(),
            error => error_chain(&error),
        };
        Error::Config(format!("kubeconfig {}: {cause}", path.display()))
    })
}

/// Connections to the server of a kubeconfig's current context. Nothing is dialled until the first call.
pub async fn transport_for(file: Kubeconfig) -> Result<Arc<dyn Transport>, Error> {
    let transport = async { connect(Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?).await };
    transport.await.map_err(unusable)
}

async fn connect(config: Config) -> Result<Arc<dyn Transport>, BoxError> {
    // A credential plugin is a program, and may take its time.
    Ok(Arc::new(tokio::task::spawn_blocking(move || Connections::new(config)).await??))
}

fn unusable(error: BoxError) -> Error {
    Error::Config(error_chain(&*error))
}

struct Connections {
    /// Adds the server's address and the credentials to a request, and hands it back as the body of a reply.
    prepare: BoxCloneSyncService<Outgoing, Response<Outgoing>, BoxError>,
    dialer: Dialer,
    calls: Pool,
    watches: Pool,
}

impl Connections {
    fn new(config: Config) -> Result<Self, BoxError> {
        let prepare = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .service_fn(|request: Outgoing| std::future::ready(Ok::<_, BoxError>(Response::new(request))));
        Ok(Self {
            prepare: BoxCloneSyncService::new(prepare),
            dialer: Dialer::new(config)?,
            calls: Pool::default(),
            watches: Pool::default(),
        })
    }
}

#[async_trait]
impl Transport for Connections {
    async fn send(&self, lane: Lane, request: Request<Bytes>) -> Result<Response<Body>, Error> {
        let prepared = self.prepare.clone().oneshot(request.map(Full::new)).await.map(Response::into_body);
        let request = prepared.map_err(|error| Error::Config(format!("no credentials: {}", error_chain(&*error))))?;
        match lane {
            Lane::Call => self.calls.send(&self.dialer, request).await,
            Lane::Watch => self.watches.send(&self.dialer, request).await,
        }
    }

    fn distrust_connections(&self) {
        self.calls.retire_all();
    }
}
