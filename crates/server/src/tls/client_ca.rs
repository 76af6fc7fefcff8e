//! Client certificates. The handshake proves only that the client holds its certificate's key. The chain is checked
//! with each request, so an expiry or a change of authorities reaches open connections, and a client whose certificate
//! means nothing here can still show a token.

use std::{collections::VecDeque, ops::RangeInclusive, path::Path};

use parking_lot::Mutex;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, TrustAnchor, UnixTime},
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
    authorities: Vec<Authority>,
    /// The chains that passed last. Their signatures cost more than most answers, and only time changes the verdict.
    passed: Mutex<VecDeque<Passed>>,
}

/// Go's `Certificate.Verify` holds an authority to its own dates, which rustls does not look at.
struct Authority {
    anchor: TrustAnchor<'static>,
    valid: UnixTimes,
}

struct Passed {
    chain: Vec<CertificateDer<'static>>,
    /// When the chain is valid, and so is every authority that may have vouched for it.
    valid: UnixTimes,
}

type UnixTimes = RangeInclusive<i64>;

fn validity(der: &CertificateDer<'_>) -> Option<UnixTimes> {
    let (_, certificate) = X509Certificate::from_der(der).ok()?;
    Some(certificate.validity().not_before.timestamp()..=certificate.validity().not_after.timestamp())
}

impl ClientCa {
    /// The client's own certificate comes first in `chain`.
    pub fn verify(&self, chain: &[CertificateDer<'static>], now: UnixTime) -> Result<(), Error> {
        let (mut passed, seconds) = (self.passed.lock(), now.as_secs().cast_signed());
        if passed.iter().any(|known| known.chain == chain && known.valid.contains(&seconds)) {
            return Ok(());
        }
        let (leaf, intermediates) = chain.split_first().ok_or(Error::NoCertificatesPresented)?;
        let current = || self.authorities.iter().filter(|authority| authority.valid.contains(&seconds));
        let roots: RootCertStore = current().map(|authority| authority.anchor.clone()).collect();
        // It cannot be built without an authority.
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider().into()).build();
        verifier.map_err(|_| CertificateError::UnknownIssuer)?.verify_client_cert(leaf, intermediates, now)?;

        let mut periods = chain.iter().map(validity).chain(current().map(|authority| Some(authority.valid.clone())));
        let valid = periods.try_fold(i64::MIN..=i64::MAX, |all, one| {
            one.map(|one| *all.start().max(one.start())..=*all.end().min(one.end()))
        });
        passed.extend(valid.map(|valid| Passed { chain: chain.into(), valid }));
        if passed.len() > REMEMBERED {
            passed.pop_front();
        }
        Ok(())
    }

    fn parse(file: &File) -> Result<Self, ServerError> {
        let (mut store, mut periods) = (RootCertStore::empty(), Vec::new());
        for certificate in certificates(file)? {
            let valid = validity(&certificate);
            store.add(certificate).map_err(|error| file.problem(error))?;
            periods.push(valid.ok_or_else(|| file.problem("a certificate's dates cannot be read"))?);
        }
        let authorities = store.roots.into_iter().zip(periods).map(|(anchor, valid)| Authority { anchor, valid });
        Ok(Self { authorities: authorities.collect(), passed: Mutex::default() })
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

    #[test]
    fn an_authority_vouches_only_while_it_is_valid_itself() {
        let key = KeyPair::generate().unwrap().serialize_pem();
        let authority = |from, until| {
            let mut params = CertificateParams::default();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            (params.not_before, params.not_after) = (date_time_ymd(from, 1, 1), date_time_ymd(until, 1, 1));
            CertifiedIssuer::self_signed(params, KeyPair::from_pem(&key).unwrap()).unwrap()
        };
        let (old, renewed) = (authority(2020, 2022), authority(2024, 2026));
        let client = CertificateParams::default().signed_by(&KeyPair::generate().unwrap(), &old).unwrap();
        let ca =
            ClientCa::parse(&File { path: "ca.crt".into(), content: (old.pem() + &renewed.pem()).into() }).unwrap();
        let passes = |year| {
            let time = Duration::from_secs(date_time_ymd(year, 1, 1).unix_timestamp().cast_unsigned());
            ca.verify(&[client.der().clone()], UnixTime::since_unix_epoch(time)).is_ok()
        };
        assert_eq!([2021, 2019, 2023, 2025, 2027].map(passes), [true, false, false, true, false]);
    }
}
