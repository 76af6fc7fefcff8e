//! Service account tokens for pods.

use std::{fmt, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{Backoff, Client, Error, path, watch::PATIENCE};

/// A token that is valid until it expires or its pod is deleted.
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    /// The secret itself.
    pub value: String,
    /// When its life began, by the server's clock.
    pub issued: Timestamp,
    /// When it should no longer be used, by the server's clock.
    pub expires: Timestamp,
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("issued", &self.issued).field("expires", &self.expires).finish_non_exhaustive()
    }
}

#[derive(Deserialize)]
struct Reply {
    spec: Granted,
    status: Issued,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Granted {
    expiration_seconds: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Issued {
    token: String,
    expiration_timestamp: Timestamp,
}

impl Client {
    /// Asks for a token of `pod`'s service account, bound to that pod. Without an audience it is for the API server, and
    /// without a lifetime it lasts an hour.
    pub async fn request_token(
        &self,
        pod: &Pod,
        audience: Option<&str>,
        expiration_seconds: Option<i64>,
    ) -> Result<Token, Error> {
        let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref()).unwrap_or("default");
        let namespace = pod.metadata.namespace.as_deref().unwrap_or("default");
        let path = path::core("serviceaccounts", Some(namespace), account) + "/token";
        let request = json!({
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenRequest",
            "spec": {
                "audiences": audience.filter(|audience| !audience.is_empty()).as_slice(),
                "expirationSeconds": expiration_seconds,
                "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid},
            },
        });
        let began = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(10), PATIENCE / 4);
        let Reply { spec, status } = loop {
            match self.create(&path, &request).await {
                // The Node authorizer (403) and NodeRestriction (404) each hear of a new pod by a watch of their own.
                Err(error) if (error.is_forbidden() || error.is_not_found()) && began.elapsed() < PATIENCE => {
                    sleep(backoff.after(&error)).await;
                }
                reply => break reply?,
            }
        };
        let expires = status.expiration_timestamp;
        let issued = expires
            .checked_sub(SignedDuration::from_secs(spec.expiration_seconds))
            .map_err(|error| Error::BadReply(format!("the token's lifetime: {error}")))?;
        Ok(Token { value: status.token, issued, expires })
    }
}
