//! One CertificateSigningRequest, from a new key to the cluster's answer.

use std::{fmt, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrolet_api::{Change, Client, path};
use futures_util::StreamExt;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PKCS_ECDSA_P256_SHA256};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    Error,
    identity::{Identity, Subject},
};

/// How long one request is awaited before another is made.
const PATIENCE: Duration = Duration::from_mins(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Client,
    Serving,
}

impl fmt::Display for Purpose {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Client => "client",
            Self::Serving => "serving",
        })
    }
}

pub(crate) fn collection() -> String {
    path::grouped_collection("certificates.k8s.io/v1", "certificatesigningrequests", None)
}

/// Asks for a certificate for a new P-256 key, and waits for it.
pub(crate) async fn request(client: &Client, purpose: Purpose, subject: &Subject) -> Result<Identity, Error> {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let created: Value = client.create(&collection(), &manifest(purpose, subject, &key)?).await?;
    let name = created["metadata"]["name"].as_str().unwrap_or_default();
    tracing::info!(request = name, "waiting for a {purpose} certificate to be approved and signed");
    let chain = timeout(PATIENCE, answer(client, name))
        .await
        .unwrap_or_else(|_| Err(format!("was not approved and signed within {} minutes", PATIENCE.as_secs() / 60)))
        .map_err(|outcome| Error::NotSigned { name: name.to_owned(), outcome })?;
    Identity::from_parts(&chain, key.serialize_pem().as_bytes(), format_args!("CertificateSigningRequest {name}"))
}

fn manifest(purpose: Purpose, subject: &Subject, key: &KeyPair) -> Result<Value, Error> {
    let mut parameters = CertificateParams::new(Vec::from_iter(subject.hosts.iter().cloned()))?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    parameters.distinguished_name.push(DnType::CommonName, subject.common_name.as_str());
    let (signer, usage) = match purpose {
        Purpose::Client => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth"),
        Purpose::Serving => ("kubernetes.io/kubelet-serving", "server auth"),
    };
    Ok(json!({
        "apiVersion": "certificates.k8s.io/v1",
        "kind": "CertificateSigningRequest",
        "metadata": {"generateName": "csr-"},
        "spec": {
            "request": BASE64_STANDARD.encode(parameters.serialize_request(key)?.pem()?),
            "signerName": signer,
            "usages": ["digital signature", usage],
        },
    }))
}

/// The signed chain, or what became of the request instead.
async fn answer(client: &Client, name: &str) -> Result<Vec<u8>, String> {
    let mut changes = client.watch::<Value>(&collection(), &path::field_is("metadata.name", name));
    while let Some(change) = changes.next().await {
        let request = match change {
            Change::Applied(request) => request,
            Change::Listed(mut requests) if !requests.is_empty() => requests.swap_remove(0),
            Change::Deleted(_) => break,
            // A list may come from a cache that has not heard of the request yet.
            _ => continue,
        };
        let mut conditions = request["status"]["conditions"].as_array().into_iter().flatten();
        if let Some(end) = conditions.find(|condition| condition["type"] == "Denied" || condition["type"] == "Failed") {
            let [kind, reason, message] =
                ["type", "reason", "message"].map(|key| end[key].as_str().unwrap_or_default());
            return Err(format!("is {kind}: {reason}: {message}"));
        }
        if let Some(chain) = request["status"]["certificate"].as_str().filter(|chain| !chain.is_empty()) {
            return BASE64_STANDARD.decode(chain).map_err(|_| "holds a certificate that is not base64".to_owned());
        }
    }
    Err("was deleted".to_owned())
}
