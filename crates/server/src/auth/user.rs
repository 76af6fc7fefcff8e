//! A client's identity.

use std::collections::BTreeMap;

use serde::Deserialize;
use x509_parser::prelude::{FromDer, X509Certificate};

/// Named as in a `TokenReview`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct User {
    pub username: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl User {
    pub fn anonymous() -> Self {
        Self { username: "system:anonymous".into(), groups: vec!["system:unauthenticated".into()], ..Self::default() }
    }

    /// The common name is the user, and the organizations are the groups. As in Go, the last common name counts.
    pub fn of_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let subject = certificate.subject();
        let username = subject.iter_common_name().last()?.as_str().ok().filter(|name| !name.is_empty())?.into();
        let groups = subject.iter_organization().map(|group| group.as_str().ok().map(String::from));
        Some(Self { username, groups: groups.collect::<Option<_>>()?, ..Self::default() }.authenticated())
    }

    pub fn authenticated(mut self) -> Self {
        const GROUP: &str = "system:authenticated";
        if !self.groups.iter().any(|group| group == GROUP) {
            self.groups.push(GROUP.into());
        }
        self
    }
}
