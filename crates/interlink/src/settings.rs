//! Where interLink is, and what the node says about it.

use std::{io, path::PathBuf, str::FromStr};

use ferrolet_backend::{Feature, NodeDescription, ResourceList};

/// Which of interLink's two hops the node speaks to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    /// An interLink API server, which relays to its plugin.
    #[default]
    Api,
    /// A plugin itself.
    Plugin,
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "api" => Ok(Self::Api),
            "plugin" => Ok(Self::Plugin),
            _ => Err("expected api or plugin"),
        }
    }
}

/// The settings of an [`Interlink`](crate::Interlink).
#[derive(Debug, Clone)]
pub struct InterlinkSettings {
    /// `http://HOST:PORT` or `https://HOST:PORT`, either with an optional path, or `unix://PATH`.
    pub url: String,
    /// What answers there.
    pub mode: Mode,
    /// A bearer token, which is read anew for each call.
    pub token_file: Option<PathBuf>,
    /// The authorities that may sign the server's certificate, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The files of a client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// The node's size, as far as the plugin does not report one.
    pub capacity: ResourceList,
    /// Whether the Node is created with interLink's taint. Those that the plugin asks for do not depend on this.
    pub tainted: bool,
    /// What the plugin honours. The protocol has no way to ask.
    pub features: Vec<Feature>,
}

impl InterlinkSettings {
    /// No credentials, 100 CPUs, 3000 GiB and 10,000 pods, and the features that plugins commonly have.
    pub fn new(url: impl Into<String>, mode: Mode) -> Self {
        Self {
            url: url.into(),
            mode,
            token_file: None,
            ca_file: None,
            identity: None,
            capacity: NodeDescription::sized("100", "3000Gi", 10_000).capacity,
            tainted: true,
            features: vec![
                Feature::InitContainers,
                Feature::FileVolumes,
                Feature::EmptyDirVolumes,
                Feature::HostPathVolumes,
            ],
        }
    }
}

/// Settings that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    /// The URL has none of the three forms. It is not quoted, since it may hold a password.
    #[error("the interLink URL must be http://HOST:PORT, https://HOST:PORT or unix://PATH, with no user or query")]
    Url,
    /// Certificates were given for a connection that would not use them.
    #[error("certificates for interLink need an https:// URL")]
    NotHttps,
    /// A certificate or key cannot be read.
    #[error("cannot use {}", path.display())]
    File {
        /// Its file.
        path: PathBuf,
        /// Why not.
        source: io::Error,
    },
    /// The certificates and key do not make a TLS client.
    #[error("cannot set up TLS for interLink")]
    Tls(#[from] rustls::Error),
}
