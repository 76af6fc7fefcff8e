//! The TLS client, with an optional certificate of its own.

use std::{io, path::Path, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{
        CertificateDer, PrivateKeyDer,
        pem::{self, PemObject},
    },
};
use tokio_rustls::TlsConnector;

use crate::{InterlinkSettings, SettingsError};

pub(crate) fn connector(settings: &InterlinkSettings) -> Result<TlsConnector, SettingsError> {
    let mut roots = RootCertStore::empty();
    match &settings.ca_file {
        Some(path) => certificates(path)?.into_iter().try_for_each(|certificate| roots.add(certificate))?,
        None => _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
    }
    #[expect(deprecated, reason = "ring has no post-quantum key exchange; servers agree on a classic one instead")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let config = match &settings.identity {
        Some((certificate, key)) => {
            let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, error, "private key"))?;
            builder.with_client_auth_cert(certificates(certificate)?, key)?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, SettingsError> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    read.and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) })
        .map_err(|error| unusable(path, error, "certificate"))
}

/// The parser's own message could quote a line of a key.
fn unusable(path: &Path, error: pem::Error, wanted: &str) -> SettingsError {
    let source = match error {
        pem::Error::Io(error) => error,
        _ => io::Error::other(format!("it holds no {wanted} in PEM form")),
    };
    SettingsError::File { path: path.to_owned(), source }
}
