//! A whole virtual node from a few flags.

mod check;
pub(crate) mod identity;
#[cfg(test)]
mod tests;
mod translate;

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use clap::Parser;
use ferrolet_backend::{api::Taint, error_chain};
use ferrolet_certificates::{Renewal, renew_serving};
use ferrolet_formats::GoDuration;
use ferrolet_server::ServerError;
use tracing::Level;
use tracing_subscriber::filter::Targets;

use crate::{
    Backend, Client, ClientOptions, Node, Server,
    logging::{self, LogError},
};

/// The settings of a virtual node, from the command line or from code.
///
/// [`VirtualNode::main`] is a whole program. To add flags of your own, flatten this into your [`clap`] parser and call
/// [`run`](Self::run). To act on the node while it runs, call [`build`](Self::build).
#[derive(Parser, Debug, Clone, PartialEq)]
#[command(about = "Runs a virtual Kubernetes node", long_about = None)]
#[non_exhaustive]
pub struct VirtualNode {
    /// The name of the Node.
    #[arg(long, value_name = "NAME")]
    pub nodename: String,
    /// The credentials. By default those of $KUBECONFIG, ~/.kube/config or the pod's service account.
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Credentials for requesting a client certificate, used when --kubeconfig has no working one. That file is then written.
    #[arg(long, value_name = "FILE")]
    pub bootstrap_kubeconfig: Option<PathBuf>,
    /// Request a new client certificate as each nears its end.
    #[arg(long)]
    pub rotate_certificates: bool,
    /// Request the serving certificate from the cluster, and renew it. Each request needs approval.
    #[arg(long)]
    pub rotate_server_certificates: bool,
    /// Where requested certificates are kept. Each node needs its own.
    #[arg(long, value_name = "DIR")]
    pub cert_dir: Option<PathBuf>,
    /// Where to serve logs, exec and stats.
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    pub address: IpAddr,
    /// The HTTPS port; 0 picks a free one.
    #[arg(long, default_value_t = 10250)]
    pub port: u16,
    /// The address at which the API server reaches this program, or one of each family.
    #[arg(long, value_name = "IP", value_delimiter = ',')]
    pub node_ip: Vec<IpAddr>,
    /// The authority that signs the API server's client certificate, usually the cluster's.
    #[arg(long, value_name = "FILE")]
    pub client_ca_file: Option<PathBuf>,
    /// The serving certificate. By default one is self-signed.
    #[arg(long, value_name = "FILE")]
    pub tls_cert_file: Option<PathBuf>,
    /// The serving certificate's key.
    #[arg(long, value_name = "FILE")]
    pub tls_private_key_file: Option<PathBuf>,
    /// Labels for the Node, beside virtual-kubelet's.
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = identity::parse_label)]
    pub node_labels: Vec<(String, String)>,
    /// Taints that the Node is created with, beside the provider's.
    #[arg(long, value_name = "KEY[=VALUE]:EFFECT", value_delimiter = ',', value_parser = identity::parse_taint)]
    pub register_with_taints: Vec<Taint>,
    /// Leave out the provider's taint, so that any pod can be scheduled here.
    #[arg(long)]
    pub disable_taint: bool,
    /// Keep no Lease. The Node's status is then the heartbeat, and is written at each ping.
    #[arg(long)]
    pub disable_lease: bool,
    /// How often the backend is asked whether it works.
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    pub ping_interval: Duration,
    /// How often an unchanged status is written, with a Lease.
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = parse_duration)]
    pub status_interval: Duration,
    /// How often a backend that does not notify is asked about its pods. By default 5s for whole pods, else 1s.
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub poll_interval: Option<Duration>,
    /// The lifetime of every service account token, for a provider that gets files only once.
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub token_lifetime: Option<Duration>,
    /// Calls a second to the API server; 0 for no limit.
    #[arg(long, value_name = "N", default_value_t = ClientOptions::default().qps)]
    pub kube_api_qps: u32,
    /// Calls that may be made at once after a quiet spell.
    #[arg(long, value_name = "N", default_value_t = ClientOptions::default().burst)]
    pub kube_api_burst: u32,
}

/// Why a virtual node cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// A setting cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// There are no usable credentials.
    #[error("cannot make a client for the API server (see --kubeconfig)")]
    Client(#[source] ferrolet_api::Error),
    /// The client certificate or its store cannot be used.
    #[error("cannot set up the client certificate")]
    Certificate(#[from] ferrolet_certificates::Error),
    /// The port or a certificate cannot be used.
    #[error(transparent)]
    Server(#[from] ServerError),
    /// Signals cannot be caught.
    #[error("cannot listen for signals")]
    Signals(#[source] io::Error),
}

impl VirtualNode {
    /// The settings that `--nodename` alone gives.
    pub fn new(nodename: impl Into<String>) -> Self {
        let ClientOptions { qps, burst, .. } = ClientOptions::default();
        Self {
            nodename: nodename.into(),
            kubeconfig: None,
            bootstrap_kubeconfig: None,
            rotate_certificates: false,
            rotate_server_certificates: false,
            cert_dir: None,
            address: Ipv4Addr::UNSPECIFIED.into(),
            port: 10250,
            node_ip: Vec::new(),
            client_ca_file: None,
            tls_cert_file: None,
            tls_private_key_file: None,
            node_labels: Vec::new(),
            register_with_taints: Vec::new(),
            disable_taint: false,
            disable_lease: false,
            ping_interval: Duration::from_secs(10),
            status_interval: Duration::from_mins(1),
            poll_interval: None,
            token_lifetime: None,
            kube_api_qps: qps,
            kube_api_burst: burst,
        }
    }

    /// A whole `main`: reads the command line, logs to standard error unless a `tracing` subscriber is set, and
    /// [runs](Self::run) the node.
    pub async fn main(provider: &str, backend: Backend) -> ExitCode {
        let settings = Self::parse();
        let outcome = match logging::start_for(logging::Format::Text, Targets::new().with_default(Level::INFO)) {
            // The program may have chosen where to log.
            Ok(()) | Err(LogError::Taken) => settings.run(provider, backend).await.map_err(|error| error_chain(&error)),
            Err(error) => Err(error_chain(&error)),
        };
        logging::conclude(provider, outcome.map(|()| ExitCode::SUCCESS))
    }

    /// Runs the node until `SIGTERM` or `SIGINT`. The Node and its pods stay, for the next run to adopt.
    pub async fn run(&self, provider: &str, backend: Backend) -> Result<(), StartError> {
        let node = self.build(provider, backend).await?;
        node.run_until(crate::exit_signal().map_err(StartError::Signals)?).await;
        Ok(())
    }

    /// Reads the credentials, opens the port, and logs what will not work. `provider` is the value of the Node's taint.
    pub async fn build(&self, provider: &str, backend: Backend) -> Result<Node, StartError> {
        let options = ClientOptions { qps: self.kube_api_qps, burst: self.kube_api_burst, ..ClientOptions::default() };
        if let Some(credentials) = self.requested_credentials() {
            self.check(provider).map_err(StartError::Invalid)?;
            let (client, renewal) = ferrolet_certificates::connect(credentials, options).await?;
            let node = self.build_with(client, provider, backend).await?;
            renew_while_it_lives(&node, renewal);
            return Ok(node);
        }
        let client = match &self.kubeconfig {
            Some(file) => Client::from_kubeconfig(file, options).await,
            None => Client::infer(options).await,
        };
        self.build_with(client.map_err(StartError::Client)?, provider, backend).await
    }

    /// As [`build`](Self::build), with a client of your own.
    pub async fn build_with(&self, client: Client, provider: &str, backend: Backend) -> Result<Node, StartError> {
        self.check(provider).map_err(StartError::Invalid)?;
        let server = Server::bind(self.server_settings()).await?;
        tracing::info!(node = self.nodename, provider, port = server.port(), "starting a virtual node");
        self.warnings(&backend).for_each(|warning| tracing::warn!("{warning}"));

        let settings = self.node_settings(provider);
        let taints = settings.heartbeat.taints.clone();
        let node = Node::new(backend, Some(client.clone()), Some(server), settings);
        if let Some(directory) = self.serving_store() {
            renew_while_it_lives(&node, renew_serving(client.clone(), self.nodename.clone(), directory));
        }
        tokio::spawn(identity::complete(client, node.control().node().view(), self.labels(), taints));
        Ok(node)
    }
}

fn renew_while_it_lives(node: &Node, Renewal { work, metrics }: Renewal) {
    node.control().add_metrics(move |page| metrics.write(page));
    let mut views = node.control().node().view();
    tokio::spawn(async move {
        tokio::select! {
            () = work => {}
            _ = async { views.wait_for(|_| false).await.is_ok() } => {}
        }
    });
}

fn parse_duration(text: &str) -> Result<Duration, ferrolet_formats::DurationError> {
    text.parse().map(|GoDuration(duration)| duration)
}
