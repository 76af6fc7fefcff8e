//! The node's HTTP servers: the authenticated HTTPS port, the health port and the optional read-only port.
//!
//! Each connection is one task, upgraded streams included, and all of them belong to the future that
//! [`Server::serve`] returns. A request is authenticated, then authorized, and only then routed. Pods come from a
//! [`PodDirectory`], and everything inside them from the [`NodeBackend`]. An idle server sets no timer.

mod auth;
mod connection;
mod directory;
mod error;
mod idle;
mod last_chunk;
mod listener;
mod read_ahead;
mod reply;
mod routes;
mod settings;
mod tls;

use std::{convert::Infallible, sync::Arc};

use ferrolet_api::Client;
use ferrolet_backend::NodeBackend;
use futures_util::{FutureExt, future::select_all};

use self::{auth::Guard, connection::Door, listener::Listener, routes::Routes, tls::Reloaded};
pub use self::{
    directory::{MetricsPage, PodDirectory},
    error::ServerError,
    settings::{ServerSettings, ServingCertificate},
};

/// A server that holds its ports and certificates, and does not answer yet.
pub struct Server {
    settings: ServerSettings,
    secure: Listener,
    healthz: Option<Listener>,
    read_only: Option<Listener>,
    tls: Reloaded<rustls::ServerConfig>,
    client_ca: Option<Reloaded<tls::ClientCa>>,
}

impl Server {
    /// Takes the ports and loads the certificates, so that what is wrong with either shows at the start.
    pub async fn bind(settings: ServerSettings) -> Result<Self, ServerError> {
        let secure = Listener::bind(settings.address).await?;
        let optional = |address: Option<_>| futures_util::future::OptionFuture::from(address.map(Listener::bind));
        let healthz = optional(settings.healthz_address).await.transpose()?;
        let read_only = optional(settings.read_only_address).await.transpose()?;
        let tls = tls::server_config(&settings).await?;
        let client_ca = match &settings.client_ca_file {
            Some(path) => Some(tls::client_ca(path).await?),
            None => None,
        };
        Ok(Self { settings, secure, healthz, read_only, tls, client_ca })
    }

    /// Lets the authorities in `pem` vouch for clients, in place of [`ServerSettings::client_ca_file`]. Errors name `origin`.
    pub fn trust(&mut self, origin: &str, pem: &str) -> Result<(), ServerError> {
        self.client_ca = Some(tls::given_client_ca(origin, pem)?);
        Ok(())
    }

    /// A server for one more node, on a free HTTPS port of the same address. The two share their certificates.
    pub async fn another(&self) -> Result<Self, ServerError> {
        Ok(Self {
            secure: Listener::bind((self.settings.address.ip(), 0).into()).await?,
            healthz: None,
            read_only: None,
            settings: self.settings.clone(),
            tls: self.tls.clone(),
            client_ca: self.client_ca.clone(),
        })
    }

    /// Finds what is wrong with the TLS settings and the files that they name. It takes no port and writes nothing.
    pub async fn check(mut settings: ServerSettings) -> Result<(), ServerError> {
        if let ServingCertificate::SelfSigned { directory, .. } = &mut settings.certificate {
            *directory = None;
        }
        tls::server_config(&settings).await?;
        match &settings.client_ca_file {
            Some(path) => tls::client_ca(path).await.map(drop),
            None => Ok(()),
        }
    }

    /// The HTTPS port.
    pub fn port(&self) -> u16 {
        self.secure.port()
    }

    /// Answers until it is dropped, which closes every connection. Tokens and permissions are reviewed through
    /// `client`; without one, only [`ServerSettings::always_allow`] lets anyone in.
    pub fn serve(
        self,
        node_name: String,
        client: Option<Client>,
        backend: Arc<dyn NodeBackend>,
        directory: Arc<dyn PodDirectory>,
    ) -> impl Future<Output = Infallible> {
        let guard = Guard::new(&self.settings, node_name.clone(), client, self.client_ca);
        let routes = Arc::new(Routes::new(self.settings, node_name, backend, directory));
        let secure = Door::Secure(Box::new((self.tls, guard)));
        let doors = [(Some(self.secure), secure), (self.healthz, Door::Healthz), (self.read_only, Door::ReadOnly)];
        let run =
            |(listener, door): (Option<Listener>, _)| Some(Box::pin(listener?.run(Arc::new(door), routes.clone())));
        select_all(doors.into_iter().filter_map(run)).map(|(never, ..)| never)
    }
}
