//! The ports that the node serves, and who may use them.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::ConfigError;
use crate::values::Values;

/// The HTTPS, read-only and health ports.
#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    /// Where to serve HTTPS, if at all.
    pub https: Option<SocketAddr>,
    /// Where to serve pods and stats with no authentication, if at all.
    pub read_only: Option<SocketAddr>,
    /// Where to serve `/healthz`, if at all.
    pub healthz: Option<SocketAddr>,
    /// The HTTPS port's certificate and protocol.
    pub tls: Tls,
    /// Let in requests that have no credential.
    pub anonymous: bool,
    /// The authorities whose client certificates are accepted.
    pub client_ca_file: Option<PathBuf>,
    /// If bearer tokens are checked with the API server, how long an answer is kept.
    pub token_review_ttl: Option<Duration>,
    /// Who decides what a caller may do.
    pub authorization: Authorization,
    /// Serve logs, exec, attach and port-forward.
    pub debugging_handlers: bool,
    /// Serve the host's log files at `/logs`.
    pub system_log_handler: bool,
    /// How long an exec, attach or port-forward stream may be silent; zero for no limit.
    pub stream_idle_timeout: Duration,
}

/// The HTTPS port's certificate and protocol.
#[derive(Clone, Debug, PartialEq)]
pub struct Tls {
    /// The certificate file and its key file. Without them, a self-signed pair in `cert_dir`.
    pub certificate: Option<(PathBuf, PathBuf)>,
    /// Request the certificate from the cluster. As in the kubelet, this wins over `certificate`.
    pub request_certificate: bool,
    /// Where requested and self-signed certificates are kept.
    pub cert_dir: PathBuf,
    /// The oldest version to offer, by its name in Go, such as `VersionTLS13`.
    pub min_version: Option<String>,
    /// The TLS 1.2 suites to allow, by their names in Go, which the server checks. If empty, all.
    pub cipher_suites: Vec<String>,
}

/// Who decides what a caller may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authorization {
    /// Whoever is let in may do anything.
    AlwaysAllow,
    /// The API server decides.
    Webhook {
        /// How long a permission is kept.
        allowed_ttl: Duration,
        /// How long a denial is kept.
        denied_ttl: Duration,
    },
}

impl Server {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let socket = |ip: IpAddr, port: u16| (port != 0).then_some(SocketAddr::new(ip, port));
        let address = values.take("address")?;
        let enabled: bool = values.take("enableServer")?;
        let token_review_ttl = values.duration("authentication.webhook.cacheTTL")?;
        let webhook = Authorization::Webhook {
            allowed_ttl: values.duration("authorization.webhook.cacheAuthorizedTTL")?,
            denied_ttl: values.duration("authorization.webhook.cacheUnauthorizedTTL")?,
        };
        let always_allow = values.take::<String>("authorization.mode")? == "AlwaysAllow";
        Ok(Self {
            https: socket(address, values.take("port")?).filter(|_| enabled),
            read_only: socket(address, values.take("readOnlyPort")?),
            healthz: socket(values.take("healthzBindAddress")?, values.take("healthzPort")?),
            tls: Tls {
                certificate: values.path_pair(["tlsCertFile", "tlsPrivateKeyFile"])?,
                request_certificate: values.take("serverTLSBootstrap")?,
                cert_dir: values.required_path("cert-dir")?,
                min_version: values.take("tlsMinVersion")?,
                cipher_suites: values.take("tlsCipherSuites")?,
            },
            anonymous: values.take("authentication.anonymous.enabled")?,
            client_ca_file: values.path("authentication.x509.clientCAFile")?,
            token_review_ttl: values.take::<bool>("authentication.webhook.enabled")?.then_some(token_review_ttl),
            authorization: if always_allow { Authorization::AlwaysAllow } else { webhook },
            debugging_handlers: values.take("enableDebuggingHandlers")?,
            system_log_handler: values.take("enableSystemLogHandler")?,
            stream_idle_timeout: values.duration("streamingConnectionIdleTimeout")?,
        })
    }
}
