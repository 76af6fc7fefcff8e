//! What a server is told at its start.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

/// How to serve. The default lets in only those whom the API server knows and permits.
#[derive(Debug, Clone)]
pub struct ServerSettings {
    /// Where HTTPS is served. `0.0.0.0` takes in IPv6 too, where the host has it, and port 0 picks a free port.
    pub address: SocketAddr,
    /// Where `/healthz` is served in plain HTTP, to anyone.
    pub healthz_address: Option<SocketAddr>,
    /// Where pods, stats and metrics are served in plain HTTP, to anyone.
    pub read_only_address: Option<SocketAddr>,
    /// Where the serving certificate comes from.
    pub certificate: ServingCertificate,
    /// The oldest version of TLS, by its name in Go. Empty, or anything older, means `VersionTLS12`.
    pub tls_min_version: String,
    /// The cipher suites for TLS 1.2, by their names in Go. Empty means all that are supported.
    pub tls_cipher_suites: Vec<String>,
    /// The authorities whose client certificates name a user. The file is read again when it changes.
    pub client_ca_file: Option<PathBuf>,
    /// Whether a request without credentials counts as `system:anonymous`. Otherwise it gets 401.
    pub anonymous: bool,
    /// Whether the API server is asked about bearer tokens.
    pub token_review: bool,
    /// How long a good token is remembered.
    pub token_ttl: Duration,
    /// Whether every user may do everything. Otherwise the API server is asked.
    pub always_allow: bool,
    /// How long a permission is remembered.
    pub allowed_ttl: Duration,
    /// How long a denial is remembered.
    pub denied_ttl: Duration,
    /// Whether logs, exec, attach, port-forward, `/run`, `/runningpods` and `/configz` are served.
    pub debugging_handlers: bool,
    /// The directory that `/logs/` serves.
    pub system_logs: Option<PathBuf>,
    /// How long an exec, attach or port-forward connection may be silent. Zero sets no limit.
    pub stream_idle_timeout: Duration,
    /// The JSON of the `KubeletConfiguration` that `/configz` shows.
    pub configz: Option<String>,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::UNSPECIFIED, 10250).into(),
            healthz_address: None,
            read_only_address: None,
            certificate: ServingCertificate::SelfSigned { host_name: "localhost".into(), directory: None },
            tls_min_version: String::new(),
            tls_cipher_suites: Vec::new(),
            client_ca_file: None,
            anonymous: false,
            token_review: true,
            token_ttl: Duration::from_mins(2),
            always_allow: false,
            allowed_ttl: Duration::from_mins(5),
            denied_ttl: Duration::from_secs(30),
            debugging_handlers: true,
            system_logs: None,
            stream_idle_timeout: Duration::from_hours(4),
            configz: None,
        }
    }
}

/// Where the serving certificate comes from. Files are read again when they change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ServingCertificate {
    /// PEM files, which may be one and the same.
    Files {
        /// The chain, the server's own certificate first.
        certificate: PathBuf,
        /// The private key, in PKCS #1, PKCS #8 or SEC 1 form.
        key: PathBuf,
    },
    /// One PEM file with the chain and the key, which may not exist yet. Handshakes fail until it does.
    Awaited(PathBuf),
    /// Made by the server.
    SelfSigned {
        /// The name or address that it is for.
        host_name: String,
        /// Where it is kept, as `kubelet.crt` and `kubelet.key`. A pair that is already there is used. Without a
        /// directory it lives in memory.
        directory: Option<PathBuf>,
    },
}
