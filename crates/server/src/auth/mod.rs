//! Who is asking, and whether they may.

mod cache;
mod pace;
mod review;
mod user;

use std::{net::IpAddr, sync::Arc};

use ferrolet_api::Client;
use http::{HeaderMap, Method, StatusCode, header::AUTHORIZATION};
use rustls::pki_types::{CertificateDer, UnixTime};

use self::{review::Reviewer, user::User};
use crate::{
    ServerSettings,
    reply::{Answer, Reply},
    routes::Request,
    tls::{ClientCa, Reloaded},
};

pub(crate) struct Guard {
    client_ca: Option<Reloaded<ClientCa>>,
    reviewer: Option<Reviewer>,
    anonymous: bool,
    token_review: bool,
    always_allow: bool,
}

impl Guard {
    pub fn new(
        settings: &ServerSettings,
        node_name: String,
        client: Option<Client>,
        client_ca: Option<Reloaded<ClientCa>>,
    ) -> Self {
        let ServerSettings { anonymous, token_review, always_allow, .. } = *settings;
        if client.is_none() && !always_allow {
            tracing::warn!("the HTTPS port refuses everyone: there is no API server to ask for permissions");
        }
        if anonymous && always_allow {
            tracing::warn!("anyone who can reach the HTTPS port can run commands in this node's pods");
        }
        let reviewer = client.map(|client| Reviewer::new(client, node_name, settings));
        Self { client_ca, reviewer, anonymous, token_review, always_allow }
    }

    /// Lets a request pass, or gives the refusal.
    pub async fn admit(&self, peer: IpAddr, chain: &[CertificateDer<'static>], request: &Request) -> Answer<()> {
        let user = self.authenticate(peer, chain, &request.head.headers).await;
        let user = user.ok_or_else(|| Reply::error(StatusCode::UNAUTHORIZED, "Unauthorized"))?;
        if self.always_allow {
            return Ok(());
        }
        let (verb, subresources) = permission(&request.head.method, request.group());
        let described = || {
            let (name, subresources) = (&user.username, subresources.join(" "));
            format!("(user={name}, verb={verb}, resource=nodes, subresource(s)=[{subresources}])")
        };
        if let Some(reviewer) = &self.reviewer {
            for subresource in subresources {
                match reviewer.allows(&user, verb, subresource).await {
                    Ok(true) => return Ok(()),
                    Ok(false) => {}
                    Err(error) => {
                        tracing::warn!(%error, "cannot review a request's permission");
                        return Err(Reply::internal(format!("Authorization error {}", described())));
                    }
                }
            }
        }
        Err(Reply::error(StatusCode::FORBIDDEN, format!("Forbidden {}", described())))
    }

    /// A client whose credentials are bad is not taken for one that has none.
    async fn authenticate(
        &self,
        peer: IpAddr,
        chain: &[CertificateDer<'static>],
        headers: &HeaderMap,
    ) -> Option<Arc<User>> {
        let mut anonymous = self.anonymous;
        if let (Some(authorities), [leaf, ..]) = (&self.client_ca, chain) {
            match authorities.current().await.verify(chain, UnixTime::now()).map(|()| User::of_certificate(leaf)) {
                Ok(Some(user)) => return Some(user.into()),
                Ok(None) => tracing::debug!("a client certificate names no user"),
                Err(error) => tracing::debug!(%error, "a client certificate is not trusted"),
            }
            anonymous = false;
        }
        if let (true, Some(token)) = (self.token_review, bearer_token(headers)) {
            let reviewed = self.reviewer.as_ref()?.user_of(token, peer).await;
            return reviewed.inspect_err(|error| tracing::warn!(%error, "cannot review a token")).ok()?;
        }
        anonymous.then(|| User::anonymous().into())
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let mut words = headers.get(AUTHORIZATION)?.to_str().ok()?.split_ascii_whitespace();
    words.next().filter(|scheme| scheme.eq_ignore_ascii_case("bearer")).and(words.next())
}

/// The verb that a request needs on the Node, and the subresources of which any one will do.
fn permission(method: &Method, group: &str) -> (&'static str, &'static [&'static str]) {
    let verb = match *method {
        // A WebSocket upgrade is a GET, so going by the method would let a reader run commands.
        _ if matches!(group, "exec" | "attach" | "portForward" | "run") => "create",
        Method::GET | Method::HEAD => "get",
        Method::POST => "create",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ => "",
    };
    let subresources: &[_] = match group {
        "healthz" => &["healthz", "proxy"],
        "pods" | "runningpods" => &["pods", "proxy"],
        "configz" => &["configz", "proxy"],
        "stats" => &["stats"],
        "metrics" => &["metrics"],
        "logs" => &["log"],
        "checkpoint" => &["checkpoint"],
        _ => &["proxy"],
    };
    (verb, subresources)
}
