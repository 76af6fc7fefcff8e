//! A whole virtual node from a few flags.

pub(crate) mod identity;

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use clap::Parser;
use ferrolet_backend::{Feature, api::Taint, error_chain};
use ferrolet_certificates::{ClientSettings, Renewal, renew_serving, serving_file};
use ferrolet_formats::{GoDuration, names};
use ferrolet_server::ServerError;

use crate::{Backend, Client, ClientOptions, Node, NodeSettings, Server, ServerSettings, ServingCertificate};

const PROVIDER_TAINT: &str = "virtual-kubelet.io/provider";
/// Workloads that were written for virtual-kubelet select on these.
const USUAL_LABELS: [(&str, &str); 3] = [
    ("type", "virtual-kubelet"),
    ("kubernetes.io/role", "agent"),
    ("node.kubernetes.io/exclude-from-external-load-balancers", "true"),
];
/// What the API server grants.
const TOKEN_LIFETIMES: std::ops::RangeInclusive<Duration> = Duration::from_mins(10)..=Duration::from_secs(1 << 32);
/// The control plane gives up on a silent node after 50 s by default.
const SLOWEST_HEARTBEAT: Duration = Duration::from_secs(30);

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
        // This only fails if the program has chosen where to log.
        let _ = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).try_init();
        match settings.run(provider, backend).await {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("{provider}: {}", error_chain(&error));
                ExitCode::FAILURE
            }
        }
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

    fn requests_client_certificate(&self) -> bool {
        self.rotate_certificates || self.bootstrap_kubeconfig.is_some()
    }

    fn requested_credentials(&self) -> Option<ClientSettings> {
        Some(ClientSettings {
            node_name: self.nodename.clone(),
            kubeconfig: self.kubeconfig.clone().filter(|_| self.requests_client_certificate())?,
            bootstrap_kubeconfig: self.bootstrap_kubeconfig.clone(),
            rotate: self.rotate_certificates,
            directory: self.cert_dir.clone()?,
        })
    }

    fn serving_store(&self) -> Option<&Path> {
        self.cert_dir.as_deref().filter(|_| self.rotate_server_certificates)
    }

    fn check(&self, provider: &str) -> Result<(), String> {
        // The name is also the value of the label `kubernetes.io/hostname`.
        names::dns_subdomain(&self.nodename)
            .and_then(|()| names::label_value(&self.nodename))
            .map_err(|error| format!("--nodename: {error}"))?;
        names::label_value(provider).map_err(|error| format!("the provider's name: {error}"))?;
        let intervals = [Some(self.ping_interval), Some(self.status_interval), self.poll_interval];
        let one_of_each_family = match self.node_ip[..] {
            [one, other] => one.is_ipv4() != other.is_ipv4(),
            _ => self.node_ip.len() < 2,
        };
        let faults = [
            (
                self.requests_client_certificate() && self.requested_credentials().is_none(),
                "--bootstrap-kubeconfig and --rotate-certificates need --kubeconfig and --cert-dir",
            ),
            (
                self.rotate_server_certificates && (self.cert_dir.is_none() || self.tls_cert_file.is_some()),
                "--rotate-server-certificates needs --cert-dir, and does not go with --tls-cert-file",
            ),
            (
                self.tls_cert_file.is_some() != self.tls_private_key_file.is_some(),
                "--tls-cert-file and --tls-private-key-file go together",
            ),
            (
                !one_of_each_family || self.node_ip.iter().any(IpAddr::is_unspecified),
                "--node-ip must be one specific address, or an IPv4 and an IPv6 one",
            ),
            (
                intervals.iter().flatten().any(|interval| interval.is_zero() || *interval > Duration::from_hours(24)),
                "--ping-interval, --status-interval and --poll-interval must be above 0 and at most 24h",
            ),
            (
                self.token_lifetime.is_some_and(|lifetime| !TOKEN_LIFETIMES.contains(&lifetime)),
                "--token-lifetime must be between 10m and 136 years",
            ),
        ];
        faults.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, fault)| Err(fault.to_owned()))
    }

    fn warnings(&self, backend: &Backend) -> impl Iterator<Item = &'static str> + use<> {
        let features = backend.capabilities().features;
        let files_go_once = matches!(backend, Backend::Pods(_))
            && features.contains(&Feature::FileVolumes)
            && !features.contains(&Feature::Updates);
        let warnings = [
            (
                self.client_ca_file.is_none(),
                "without --client-ca-file the API server's certificate is refused, so kubectl logs, exec and \
                 port-forward will not work; only bearer tokens are accepted",
            ),
            (
                self.ips().is_empty(),
                "without --node-ip the API server cannot reach this node for logs and exec, unless the backend or DNS \
                 gives its address",
            ),
            (
                files_go_once && self.token_lifetime.is_none(),
                "the provider gets files only once, so service account tokens will expire in running pods; see \
                 --token-lifetime",
            ),
            (
                self.disable_lease && self.ping_interval > SLOWEST_HEARTBEAT,
                "without a Lease, a --ping-interval this long can make the control plane take the node for dead",
            ),
        ];
        warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
    }

    fn ips(&self) -> Vec<IpAddr> {
        let served = (self.node_ip.is_empty() && !self.address.is_unspecified()).then_some(self.address);
        self.node_ip.iter().copied().chain(served).collect()
    }

    fn labels(&self) -> BTreeMap<String, String> {
        let usual = USUAL_LABELS.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
        usual.chain(self.node_labels.iter().cloned()).collect()
    }

    fn node_settings(&self, provider: &str) -> NodeSettings {
        let mut settings = NodeSettings::new(&self.nodename);
        let own_taint = (!self.disable_taint).then(|| Taint {
            key: PROVIDER_TAINT.to_owned(),
            value: Some(provider.to_owned()),
            effect: "NoSchedule".to_owned(),
            time_added: None,
        });
        let heartbeat = &mut settings.heartbeat;
        heartbeat.labels = self.labels().into_iter().filter(|(key, _)| !identity::may_be_forbidden(key)).collect();
        heartbeat.taints = own_taint.into_iter().chain(self.register_with_taints.iter().cloned()).collect();
        heartbeat.ips = self.ips();
        heartbeat.ping_interval = self.ping_interval;
        heartbeat.report_interval = self.status_interval;
        heartbeat.lease_duration.take_if(|_| self.disable_lease);
        settings.poll_period = self.poll_interval;
        settings.resolver.token_lifetime = self.token_lifetime;
        settings
    }

    fn server_settings(&self) -> ServerSettings {
        ServerSettings {
            address: (self.address, self.port).into(),
            certificate: match self.tls_cert_file.clone().zip(self.tls_private_key_file.clone()) {
                Some((certificate, key)) => ServingCertificate::Files { certificate, key },
                None => match self.serving_store() {
                    Some(directory) => ServingCertificate::Awaited(serving_file(directory)),
                    None => ServingCertificate::SelfSigned { host_name: self.nodename.clone(), directory: None },
                },
            },
            client_ca_file: self.client_ca_file.clone(),
            ..ServerSettings::default()
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(flags: &str) -> Result<VirtualNode, String> {
        let words = ["node", "--nodename=n"].into_iter().chain(flags.split_whitespace());
        let node = VirtualNode::try_parse_from(words).map_err(|error| error.to_string())?;
        node.check("test").map(|()| node)
    }

    #[test]
    fn code_and_the_command_line_have_the_same_defaults() {
        assert_eq!(parse(""), Ok(VirtualNode::new("n")));
    }

    #[test]
    fn bad_flags_are_named() {
        for (flags, part) in [
            ("--tls-cert-file=a", "go together"),
            ("--rotate-certificates --kubeconfig=a", "--cert-dir"),
            ("--rotate-server-certificates", "--cert-dir"),
            ("--node-ip=10.0.0.1,10.0.0.2", "--node-ip"),
            ("--node-ip=0.0.0.0", "--node-ip"),
            ("--ping-interval=0s", "above 0"),
            ("--poll-interval=soon", "--poll-interval"),
            ("--token-lifetime=9m", "--token-lifetime"),
            ("--node-labels=a", "KEY=VALUE"),
            ("--node-labels=a=b/c", "--node-labels"),
            ("--register-with-taints=a=b:Never", "NoExecute"),
        ] {
            let error = parse(flags).unwrap_err();
            assert!(error.contains(part), "{flags}: {error}");
        }
        assert!(VirtualNode::new("Big_Node").check("test").unwrap_err().starts_with("--nodename"));
    }

    #[test]
    fn the_node_registers_with_its_taint_and_only_labels_that_a_node_may_set() {
        let flags = "--node-labels=team=a,node-role.kubernetes.io/batch= --register-with-taints=gpu:NoExecute";
        let heartbeat = parse(flags).unwrap().node_settings("test").heartbeat;
        let keys: Vec<_> = heartbeat.labels.keys().collect();
        assert_eq!(keys, ["node.kubernetes.io/exclude-from-external-load-balancers", "team", "type"]);
        let taints: Vec<_> = heartbeat.taints.iter().map(|taint| (&*taint.key, taint.value.as_deref())).collect();
        assert_eq!(taints, [(PROVIDER_TAINT, Some("test")), ("gpu", None)]);

        let bare = parse("--disable-taint --disable-lease --address=10.0.0.1").unwrap().node_settings("test").heartbeat;
        assert_eq!((bare.taints, bare.lease_duration, bare.ips), (vec![], None, vec![[10, 0, 0, 1].into()]));
    }
}
