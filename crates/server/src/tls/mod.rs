//! The serving certificate, the TLS settings, and the authorities of client certificates.

mod client_ca;
mod policy;
mod reloaded;
mod self_signed;

use std::{path::Path, sync::Arc};

use ferrolet_storage::blocking;
use rustls::{
    InconsistentKeys, ServerConfig,
    crypto::{CryptoProvider, ring::sign::any_supported_type},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{NoServerSessionStorage, ResolvesServerCertUsingSni},
    sign::{CertifiedKey, SingleCertAndKey},
};

use self::reloaded::File;
pub(crate) use self::{
    client_ca::{ClientCa, client_ca, given_client_ca},
    reloaded::Reloaded,
};
use crate::{ServerError, ServerSettings, ServingCertificate};

pub(crate) async fn server_config(settings: &ServerSettings) -> Result<Reloaded<ServerConfig>, ServerError> {
    let builder = policy::builder(&settings.tls_min_version, &settings.tls_cipher_suites)?
        .with_client_cert_verifier(Arc::new(client_ca::AnyHolder::default()));
    let refusing = builder.clone().with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
    let configure = move |certificate: &File, key: &File| {
        let identity = SingleCertAndKey::from(identity(certificate, key)?);
        let mut config = builder.clone().with_cert_resolver(Arc::new(identity));
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        // Kubernetes' clients keep their connections and resume no sessions.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    };
    let paths = match &settings.certificate {
        ServingCertificate::Files { certificate, key } => [certificate.clone(), key.clone()],
        ServingCertificate::Awaited(path) => {
            return Ok(Reloaded::awaited(refusing, path, Box::new(move |files| configure(&files[0], &files[0]))));
        }
        ServingCertificate::SelfSigned { host_name, directory: Some(directory) } => {
            let (host_name, kept_in) = (host_name.clone(), directory.clone());
            blocking(move || self_signed::keep(&host_name, &kept_in)).await?
        }
        ServingCertificate::SelfSigned { host_name, directory: None } => {
            let [certificate, key] = self_signed::generate(host_name, Path::new(""))?;
            return Ok(Reloaded::fixed(configure(&certificate, &key)?));
        }
    };
    Reloaded::load(paths.into(), Box::new(move |files| configure(&files[0], &files[1]))).await
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange; clients agree on an elliptic curve instead")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn identity(certificate: &File, key: &File) -> Result<CertifiedKey, ServerError> {
    let chain = certificates(certificate)?;
    // The parser's own message could quote a line of the key.
    let der = PrivateKeyDer::from_pem_slice(&key.content).map_err(|_| key.problem("no private key in PEM form"))?;
    let identity = CertifiedKey::new(chain, any_supported_type(&der).map_err(|error| key.problem(error))?);
    // Other errors mean only that rustls cannot read the certificate, as with X.509 version 1. Clients may.
    if identity.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        return Err(key.problem(format_args!("not the key of {}", certificate.path.display())));
    }
    Ok(identity)
}

fn certificates(file: &File) -> Result<Vec<CertificateDer<'static>>, ServerError> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&file.content).collect();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| file.problem("no certificate in PEM form"))
}
