//! TLS versions and cipher suites, by their names in Go.

use std::sync::Arc;

use rustls::{
    ConfigBuilder, ServerConfig, SupportedCipherSuite, WantsVerifier,
    version::{TLS12, TLS13},
};

use super::provider;
use crate::ServerError;

/// Suites that Go accepts and that are never offered here. Leaving one out only makes the server stricter.
const LEGACY: &[&str] = &[
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_RC4_128_SHA",
    "TLS_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_RSA_WITH_RC4_128_SHA",
];

pub(super) fn builder(
    min_version: &str,
    suites: &[String],
) -> Result<ConfigBuilder<ServerConfig, WantsVerifier>, ServerError> {
    let bad_version = |problem| ServerError::Setting { setting: "tlsMinVersion", problem };
    let versions: &[_] = match min_version {
        "" | "VersionTLS12" => &[&TLS13, &TLS12],
        "VersionTLS10" | "VersionTLS11" => {
            tracing::warn!("tlsMinVersion is {min_version}, but nothing older than TLS 1.2 is served");
            &[&TLS13, &TLS12]
        }
        "VersionTLS13" => &[&TLS13],
        unknown => return Err(bad_version(format!("unknown version {unknown:?}"))),
    };
    let mut provider = provider();
    for name in suites {
        if LEGACY.contains(&name.as_str()) {
            tracing::warn!("tlsCipherSuites names {name}, which is too weak to be served");
        } else if !provider.cipher_suites.iter().any(|suite| is_named(suite, name)) {
            let problem = format!("unknown cipher suite {name:?}");
            return Err(ServerError::Setting { setting: "tlsCipherSuites", problem });
        }
    }
    if !suites.is_empty() {
        // As in Go, the list has no say over TLS 1.3.
        provider
            .cipher_suites
            .retain(|suite| suite.tls13().is_some() || suites.iter().any(|name| is_named(suite, name)));
    }
    ServerConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(versions)
        .map_err(|error| bad_version(error.to_string()))
}

fn is_named(suite: &SupportedCipherSuite, name: &str) -> bool {
    let own = suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
    // Go's older names for the ChaCha suites lack the hash.
    own == name || (name.ends_with("POLY1305") && own.strip_suffix("_SHA256") == Some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_narrows_tls_1_2_only() {
        let names =
            ["TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305", "TLS_RSA_WITH_AES_256_GCM_SHA384", "TLS_AES_128_GCM_SHA256"];
        let builder = builder("", &names.map(String::from)).unwrap();
        let (new, old): (Vec<&SupportedCipherSuite>, _) =
            builder.crypto_provider().cipher_suites.iter().partition(|suite| suite.tls13().is_some());
        assert_eq!(new.len(), 3);
        assert_eq!(format!("{old:?}"), "[TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256]");
    }

    #[test]
    fn unknown_names_are_refused() {
        let refusal = |version, suites: &[String]| builder(version, suites).unwrap_err().to_string();
        assert_eq!(refusal("1.3", &[]), r#"tlsMinVersion: unknown version "1.3""#);
        assert_eq!(refusal("", &["AES".into()]), r#"tlsCipherSuites: unknown cipher suite "AES""#);
    }
}
