//! The file that gives registries their mirrors and certificates.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use ferrolet_formats::document::{Document, DocumentError, decode};
use serde::Deserialize;

use crate::error::{Fault, refuse};

/// By `host` or `host:port`, as images and URLs spell it.
pub(crate) type Hosts = BTreeMap<String, Host>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Host {
    pub mirrors: Vec<Mirror>,
    /// Authorities to trust for this host, beside the system's.
    pub ca: Option<PathBuf>,
    /// The node's certificate for this host.
    pub cert: Option<PathBuf>,
    /// Its key, unless that is in the same file.
    pub key: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Mirror {
    pub url: String,
    /// Whether the mirror may see a login that is meant for the registry.
    #[serde(default)]
    pub forward_login: bool,
}

pub(crate) fn read(path: &Path) -> Result<Hosts, Fault> {
    let document = match Document::read(path) {
        Err(DocumentError::Io(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(Hosts::new()),
        Err(error) => refuse!("{}: {error}", path.display()),
        Ok(document) => document,
    };
    if let Some(warning) = document.warnings.first() {
        refuse!("{}: {warning}", path.display());
    }
    match decode::<Option<Hosts>>(&document.value) {
        Ok(hosts) => Ok(hosts.value.unwrap_or_default()),
        Err(error) => refuse!("{}: {error}", path.display()),
    }
}
