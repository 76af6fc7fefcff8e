//! Client certificates. The handshake proves only that the client holds its certificate's key. The chain is checked
//! with each request, so an expiry or a change of authorities reaches open connections, and a client whose certificate
//! means nothing here can still show a token.

use std::{path::Path, sync::Arc};

use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, UnixTime},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};

use super::{File, Reloaded, certificates, provider};
use crate::ServerError;

/// The authorities that may vouch for a client.
pub(crate) struct ClientCa(Arc<dyn ClientCertVerifier>);

impl ClientCa {
    pub fn verify(&self, leaf: &CertificateDer<'_>, intermediates: &[CertificateDer<'_>]) -> Result<(), Error> {
        self.0.verify_client_cert(leaf, intermediates, UnixTime::now()).map(drop)
    }

    fn parse(file: &File) -> Result<Self, ServerError> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(file)? {
            roots.add(certificate).map_err(|error| file.problem(error))?;
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider().into()).build();
        verifier.map(Self).map_err(|error| file.problem(error))
    }
}

pub(crate) async fn client_ca(path: &Path) -> Result<Reloaded<ClientCa>, ServerError> {
    Reloaded::load(vec![path.into()], Box::new(|files| ClientCa::parse(&files[0]))).await
}

/// `origin` stands for a file's path in errors.
pub(crate) fn given_client_ca(origin: &str, pem: &str) -> Result<Reloaded<ClientCa>, ServerError> {
    ClientCa::parse(&File { path: origin.into(), content: pem.into() }).map(Reloaded::fixed)
}

/// Asks for a certificate, requires none, and takes any whose key the client holds.
#[derive(Debug)]
pub(super) struct AnyHolder(WebPkiSupportedAlgorithms);

impl Default for AnyHolder {
    fn default() -> Self {
        Self(provider().signature_verification_algorithms)
    }
}

impl ClientCertVerifier for AnyHolder {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
