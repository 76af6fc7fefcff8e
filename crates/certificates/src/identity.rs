//! A certificate with its key, and what it says.

use std::{collections::BTreeSet, fmt::Display, net::IpAddr};

use ferrolet_backend::Timestamp;
use rustls::{
    InconsistentKeys,
    crypto::ring::sign::any_supported_type,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::Error;

/// Whom a certificate is for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Subject {
    pub common_name: String,
    /// The host names and addresses of a server.
    pub hosts: BTreeSet<String>,
}

impl Subject {
    pub fn node(name: &str, hosts: BTreeSet<String>) -> Self {
        Self { common_name: format!("system:node:{name}"), hosts }
    }

    /// As `certSatisfiesTemplate`: further hosts do no harm.
    pub fn covers(&self, wanted: &Self) -> bool {
        self.common_name == wanted.common_name && self.hosts.is_superset(&wanted.hosts)
    }
}

/// A chain and the key of its first certificate. It has no `Debug`, because of the key.
pub(crate) struct Identity {
    /// The chain, then the key in PKCS #1, PKCS #8 or SEC 1 form.
    pub pem: Vec<u8>,
    pub subject: Subject,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Identity {
    pub fn from_parts(chain: &[u8], key: &[u8], origin: impl Display) -> Result<Self, Error> {
        Self::parse([chain.trim_ascii_end(), b"\n", key].concat(), origin)
    }

    pub fn parse(pem: Vec<u8>, origin: impl Display) -> Result<Self, Error> {
        Self::read(pem).map_err(|problem| Error::Unusable { origin: origin.to_string(), problem })
    }

    fn read(pem: Vec<u8>) -> Result<Self, &'static str> {
        const UNREADABLE: &str = "holds no readable certificate";
        let der = CertificateDer::from_pem_slice(&pem).map_err(|_| UNREADABLE)?;
        let (_, certificate) = X509Certificate::from_der(&der).map_err(|_| UNREADABLE)?;
        let key = PrivateKeyDer::from_pem_slice(&pem).ok().and_then(|key| any_supported_type(&key).ok());
        let pair = CertifiedKey::new(vec![der.clone()], key.ok_or("holds no usable private key")?);
        if pair.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
            return Err("holds a certificate for another key");
        }
        let common_name = certificate.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
        let names = certificate.subject_alternative_name().map_err(|_| UNREADABLE)?;
        let hosts = names.iter().flat_map(|names| &names.value.general_names).filter_map(host).collect();
        // The last second that X.509 can name, which means "never", is a little past the last that we can.
        let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        Ok(Self {
            subject: Subject { common_name: common_name.unwrap_or_default().to_owned(), hosts },
            not_before: time(certificate.validity().not_before.timestamp()),
            not_after: time(certificate.validity().not_after.timestamp()),
            pem,
        })
    }
}

fn host(name: &GeneralName) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(|ip| ip.to_string())
        }
        _ => None,
    }
}
