//! Asking the API server about tokens and permissions.

use std::{sync::Arc, time::Duration};

use ferrolet_api::{Client, Error};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use super::{
    cache::{Cache, Key},
    user::User,
};
use crate::ServerSettings;

/// A token that was refused may be one that the API server has not heard of yet.
const REFUSED_TOKEN_TTL: Duration = Duration::from_secs(10);
/// The least time between two reviews of one kind. Reviews share the node's rate limit, and anyone can cause one.
const SPACING: Duration = Duration::from_millis(50);
/// How many reviews of one kind may be made without spacing after a quiet spell.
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
    token_pace: Pace,
    permission_pace: Pace,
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
            token_pace: Pace::default(),
            permission_pace: Pace::default(),
            token_ttl: settings.token_ttl,
            allowed_ttl: settings.allowed_ttl,
            denied_ttl: settings.denied_ttl,
        }
    }

    /// Whose token this is, if anybody's.
    pub async fn user_of(&self, token: &str) -> Result<Option<Arc<User>>, Error> {
        let key = Key::of(token);
        if let Some(user) = self.token_pace.turn_unless(|| self.users.get(key)).await {
            return Ok(user);
        }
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
        if let Some(allowed) = self.permission_pace.turn_unless(|| self.permissions.get(key)).await {
            return Ok(allowed);
        }
        let allowed = self.ask("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await?.allowed;
        self.permissions.put(key, allowed, if allowed { self.allowed_ttl } else { self.denied_ttl });
        Ok(allowed)
    }

    async fn ask(&self, path: &str, review: &Value) -> Result<Verdict, Error> {
        Ok(self.client.create::<Review>(path, review).await?.status)
    }
}

/// Holds the time at which the burst will be whole again. A client that hangs up while it waits uses no turn.
#[derive(Default)]
struct Pace(Mutex<Option<Instant>>);

impl Pace {
    /// Waits for a turn to ask, unless the answer is known, or becomes known in the queue.
    async fn turn_unless<T>(&self, known: impl Fn() -> Option<T>) -> Option<T> {
        if let Some(answer) = known() {
            return Some(answer);
        }
        let mut rested = self.0.lock().await;
        if let Some(answer) = known() {
            return Some(answer);
        }
        let now = Instant::now();
        let next = rested.map_or(now, |rested| rested.max(now)) + SPACING;
        if next - now > SPACING * BURST {
            sleep_until(next - SPACING * BURST).await;
        }
        *rested = Some(next);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn turns_are_spaced_once_the_burst_is_spent() {
        let (pace, start) = (Pace::default(), Instant::now());
        for _ in 0..BURST + 10 {
            assert_eq!(pace.turn_unless(|| None::<()>).await, None);
        }
        assert_eq!(pace.turn_unless(|| Some(())).await, Some(()));
        assert_eq!(start.elapsed(), SPACING * 10);
    }
}
