//! Client certificates. The handshake proves only that the client holds its certificate's key. The chain is checked
//! with each request, so an expiry or a change of authorities reaches open connections, and a client whose certificate
//! means nothing here can still show a token.

use std::{collections::VecDeque, ops::RangeInclusive, path::Path, sync::Arc};

use parking_lot::Mutex;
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
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{File, Reloaded, certificates, provider};
use crate::ServerError;

/// A node has few clients: the API servers, and a scraper or two.
const REMEMBERED: usize = 8;

/// The authorities that may vouch for a client.
pub(crate) struct ClientCa {
    verifier: Arc<dyn ClientCertVerifier>,
    /// The chains that passed last. Their signatures cost more than most answers, and only time changes the verdict.
    passed: Mutex<VecDeque<Passed>>,
}

struct Passed {
    chain: Vec<CertificateDer<'static>>,
    /// The Unix times at which every certificate of the chain is valid.
    valid: RangeInclusive<i64>,
}

impl Passed {
    fn new(chain: &[CertificateDer<'static>]) -> Option<Self> {
        let (mut from, mut until) = (i64::MIN, i64::MAX);
        for der in chain {
            let (_, certificate) = X509Certificate::from_der(der).ok()?;
            from = from.max(certificate.validity().not_before.timestamp());
            until = until.min(certificate.validity().not_after.timestamp());
        }
        Some(Self { chain: chain.into(), valid: from..=until })
    }
}

impl ClientCa {
    /// The client's own certificate comes first in `chain`.
    pub fn verify(&self, chain: &[CertificateDer<'static>], now: UnixTime) -> Result<(), Error> {
        let mut passed = self.passed.lock();
        if passed.iter().any(|known| known.chain == chain && known.valid.contains(&now.as_secs().cast_signed())) {
            return Ok(());
        }
        let (leaf, intermediates) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
        self.verifier.verify_client_cert(leaf, intermediates, now)?;
        passed.extend(Passed::new(chain));
        if passed.len() > REMEMBERED {
            passed.pop_front();
        }
        Ok(())
    }

    fn parse(file: &File) -> Result<Self, ServerError> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(file)? {
            roots.add(certificate).map_err(|error| file.problem(error))?;
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider().into()).build();
        Ok(Self { verifier: verifier.map_err(|error| file.problem(error))?, passed: Mutex::default() })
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd};

    use super::*;

    #[test]
    fn a_chain_that_passed_is_good_only_for_itself_and_while_it_is_valid() {
        let authority = || {
            let mut params = CertificateParams::default();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
        };
        let (trusted, other) = (authority(), authority());
        let mut params = CertificateParams::default();
        (params.not_before, params.not_after) = (date_time_ymd(2020, 1, 1), date_time_ymd(2021, 1, 1));
        let key = KeyPair::generate().unwrap();
        let [good, foreign] = [&trusted, &other].map(|issuer| [params.signed_by(&key, issuer).unwrap().der().clone()]);
        let ca = ClientCa::parse(&File { path: "ca.crt".into(), content: trusted.pem().into() }).unwrap();

        let [first, last] = [params.not_before, params.not_after].map(|time| time.unix_timestamp().cast_unsigned());
        let passes = |chain, time| ca.verify(chain, UnixTime::since_unix_epoch(Duration::from_secs(time))).is_ok();
        assert_eq!([first, last, last + 1, first - 1].map(|time| passes(&good, time)), [true, true, false, false]);
        assert!(!passes(&foreign, first));
        assert_eq!(ca.passed.lock().len(), 1);
    }
}
