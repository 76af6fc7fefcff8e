//! Which certificates a host may show, and which the node shows it.

use std::{path::Path, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{
        CertificateDer, PrivateKeyDer, ServerName, UnixTime,
        pem::{self, PemObject},
    },
    server::ParsedCertificate,
};
use tower::BoxError;

use super::hosts::Host;

pub(super) type Certificates = Vec<CertificateDer<'static>>;

pub(super) fn config(system: &Certificates, host: Option<&Host>) -> Result<ClientConfig, BoxError> {
    let (mut roots, mut trusted) = (RootCertStore::empty(), system.clone());
    roots.add_parsable_certificates(system.iter().cloned());
    if let Some(path) = host.and_then(|host| host.ca.as_ref()) {
        for certificate in certificates(path)? {
            roots.add(certificate.clone()).map_err(|error| format!("{}: {error}", path.display()))?;
            trusted.push(certificate);
        }
    }
    if roots.is_empty() {
        return Err("this machine trusts no certificate authority: install ca-certificates".into());
    }
    #[expect(deprecated, reason = "ring has no post-quantum key exchange; servers agree on X25519 instead")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { chains, trusted }));
    match host.map(|host| (host.cert.as_ref(), host.key.as_ref())).unwrap_or_default() {
        (None, None) => Ok(builder.with_no_client_auth()),
        (None, Some(key)) => Err(format!("the key {} is given without a cert", key.display()).into()),
        (Some(cert), key) => {
            let path = key.unwrap_or(cert);
            let key = PrivateKeyDer::from_pem_file(path).map_err(|error| unreadable(path, &error, "private key"))?;
            Ok(builder.with_client_auth_cert(certificates(cert)?, key)?)
        }
    }
}

fn certificates(path: &Path) -> Result<Certificates, String> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    read.and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|error| unreadable(path, &error, "certificate"))
}

/// The parser's own message can quote a key, and a pull's error goes into the pod's status and events.
fn unreadable(path: &Path, error: &pem::Error, wanted: &str) -> String {
    match error {
        pem::Error::Io(error) => format!("{}: {error}", path.display()),
        _ => format!("{} holds no PEM {wanted}", path.display()),
    }
}

/// As in Go, a server may show a trusted certificate itself. `openssl req -x509` marks one as an authority's, and
/// rustls alone refuses those.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Certificates,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(shown, intermediates, name, ocsp, now) {
            // The dates are checked before the mark, and have errors of their own.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if self.trusted.contains(shown) => {
                verify_server_name(&ParsedCertificate::try_from(shown)?, name).map(|()| ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, shown, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, shown, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_has_lost_its_line_breaks_is_not_quoted() {
        let directory = tempfile::tempdir().unwrap();
        let [ca, pair] = ["ca.pem", "pair.pem"].map(|name| directory.path().join(name));
        let issued = rcgen::generate_simple_self_signed(["registry".to_owned()]).unwrap();
        std::fs::write(&ca, issued.cert.pem()).unwrap();
        std::fs::write(&pair, issued.signing_key.serialize_pem().replace('\n', " ")).unwrap();

        let host = Host { ca: Some(ca), cert: Some(pair.clone()), ..Host::default() };
        let error = config(&Vec::new(), Some(&host)).unwrap_err().to_string();
        assert_eq!(error, format!("{} holds no PEM private key", pair.display()));
        assert_eq!(certificates(&pair), Err(format!("{} holds no PEM certificate", pair.display())));
    }
}
