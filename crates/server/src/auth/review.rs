//! Asking the API server about tokens and permissions.

use std::{net::IpAddr, sync::Arc, time::Duration};

use ferrolet_api::{Client, Error, Limiter};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    cache::{Cache, Key},
    pace::FairPace,
    user::User,
};
use crate::ServerSettings;

/// A token that was refused may be one that the API server has not heard of yet.
const REFUSED_TOKEN_TTL: Duration = Duration::from_secs(10);
/// How often reviews of one kind may be made. They share the node's rate limit, and anyone can cause one.
const PER_SECOND: u32 = 10;
const BURST: u32 = 50;

/// The answer to either kind of review.
#[derive(Deserialize)]
struct Review {
    #[serde(default)]
    status: Verdict,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Verdict {
    authenticated: bool,
    user: User,
    allowed: bool,
}

pub(super) struct Reviewer {
    client: Client,
    node_name: String,
    users: Cache<Option<Arc<User>>>,
    permissions: Cache<bool>,
    token_pace: FairPace,
    permission_pace: Limiter,
    token_ttl: Duration,
    allowed_ttl: Duration,
    denied_ttl: Duration,
}

impl Reviewer {
    pub fn new(client: Client, node_name: String, settings: &ServerSettings) -> Self {
        Self {
            client,
            node_name,
            users: Cache::default(),
            permissions: Cache::default(),
            token_pace: FairPace::new(PER_SECOND, BURST),
            permission_pace: Limiter::new(PER_SECOND, BURST),
            token_ttl: settings.token_ttl,
            allowed_ttl: settings.allowed_ttl,
            denied_ttl: settings.denied_ttl,
        }
    }

    /// Whose token this is, if anybody's.
    pub async fn user_of(&self, token: &str, peer: IpAddr) -> Result<Option<Arc<User>>, Error> {
        let key = Key::of(token);
        if let Some(user) = self.users.get(key) {
            return Ok(user);
        }
        self.token_pace.take(peer).await;
        let review =
            json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": { "token": token } });
        let verdict = self.ask("/apis/authentication.k8s.io/v1/tokenreviews", &review).await?;
        let user = verdict.authenticated.then(|| Arc::new(verdict.user.authenticated()));
        let lifetime = if user.is_some() { self.token_ttl } else { self.token_ttl.min(REFUSED_TOKEN_TTL) };
        self.users.put(key, user.clone(), lifetime);
        Ok(user)
    }

    /// Whether a user may do this to a subresource of the Node.
    pub async fn allows(&self, user: &User, verb: &str, subresource: &str) -> Result<bool, Error> {
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SubjectAccessReview",
            "spec": {
                "user": user.username,
                "uid": user.uid,
                "groups": user.groups,
                "extra": user.extra,
                "resourceAttributes": {
                    "verb": verb,
                    "version": "v1",
                    "resource": "nodes",
                    "subresource": subresource,
                    "name": self.node_name,
                },
            },
        });
        let key = Key::of(&review.to_string());
        if let Some(allowed) = self.permissions.get(key) {
            return Ok(allowed);
        }
        self.permission_pace.take().await;
        let allowed = self.ask("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await?.allowed;
        self.permissions.put(key, allowed, if allowed { self.allowed_ttl } else { self.denied_ttl });
        Ok(allowed)
    }

    async fn ask(&self, path: &str, review: &Value) -> Result<Verdict, Error> {
        Ok(self.client.create::<Review>(path, review).await?.status)
    }
}
