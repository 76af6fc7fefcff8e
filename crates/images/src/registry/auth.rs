//! Answers a registry's challenge: with the login itself, or with a token that the login buys.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{HeaderValue, Method, Request, header};
use serde::Deserialize;

use super::transport::{Reply, Transport, referral, shown};
use crate::{
    error::{Fault, refuse},
    worker::Login,
};

const MAX_TOKEN_ANSWER: usize = 1 << 20;

/// The scheme and the parameters' names are in lower case.
#[derive(Debug, PartialEq)]
struct Challenge {
    scheme: String,
    parameters: BTreeMap<String, String>,
}

/// The `Authorization` to repeat a refused request with, if there is any to offer.
pub(super) async fn answer(
    transport: &Transport,
    refusal: &Reply,
    repository: &str,
    login: &Login,
) -> Result<Option<HeaderValue>, Fault> {
    let headers = refusal.response.headers().get_all(header::WWW_AUTHENTICATE);
    let offered: Vec<_> = headers.iter().filter_map(|value| value.to_str().ok()).flat_map(challenges).collect();
    let find = |scheme| offered.iter().find(|challenge| challenge.scheme == scheme);
    match find("bearer") {
        Some(_) if !login.registry_token.is_empty() => credential("Bearer", &login.registry_token).map(Some),
        Some(challenge) => {
            credential("Bearer", &token(transport, refusal, challenge, repository, login).await?).map(Some)
        }
        None => find("basic").and_then(|_| basic(login)).transpose(),
    }
}

async fn token(
    transport: &Transport,
    refusal: &Reply,
    Challenge { parameters, .. }: &Challenge,
    repository: &str,
    login: &Login,
) -> Result<String, Fault> {
    let Some(realm) = parameters.get("realm") else { refuse!("{}: the challenge has no realm", shown(&refusal.url)) };
    let own_scope = format!("repository:{repository}:pull");
    let scope = parameters.get("scope").unwrap_or(&own_scope);
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.extend_pairs(parameters.get("service").map(|service| ("service", service)));

    let mut request = Request::new(Bytes::new());
    if login.identity_token.is_empty() {
        let query = form.extend_pairs(scope.split(' ').map(|scope| ("scope", scope))).finish();
        let separator = if realm.contains('?') { '&' } else { '?' };
        *request.uri_mut() = referral(&refusal.url, &format!("{realm}{separator}{query}"))?;
        request.headers_mut().extend(basic(login).transpose()?.map(|value| (header::AUTHORIZATION, value)));
    } else {
        form.extend_pairs([("grant_type", "refresh_token"), ("client_id", "ferrolet"), ("scope", scope)]);
        *request.body_mut() = form.append_pair("refresh_token", &login.identity_token).finish().into();
        *request.method_mut() = Method::POST;
        *request.uri_mut() = referral(&refusal.url, realm)?;
        request
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
    }

    #[derive(Deserialize)]
    struct Grant {
        token: Option<String>,
        access_token: Option<String>,
    }
    // Nothing of the answer goes into an error, since it may repeat a secret.
    let mut reply = transport.send(request).await?;
    if !reply.response.status().is_success() {
        return Err(reply.refusal(": failed to authorize"));
    }
    let grant = serde_json::from_slice::<Grant>(&reply.body(MAX_TOKEN_ANSWER).await?).ok();
    match grant.into_iter().flat_map(|it| [it.token, it.access_token]).flatten().find(|token| !token.is_empty()) {
        Some(token) => Ok(token),
        None => refuse!("{}: the answer holds no token", shown(&reply.url)),
    }
}

fn basic(Login { username, password, .. }: &Login) -> Option<Result<HeaderValue, Fault>> {
    let is_set = !username.is_empty() || !password.is_empty();
    is_set.then(|| credential("Basic", &BASE64_STANDARD.encode(format!("{username}:{password}"))))
}

fn credential(scheme: &str, secret: &str) -> Result<HeaderValue, Fault> {
    HeaderValue::try_from(format!("{scheme} {secret}"))
        .or_else(|_| refuse!("the token has characters that HTTP forbids"))
}

/// Reads `Scheme name=value, name="value", Scheme …`.
fn challenges(header: &str) -> Vec<Challenge> {
    let (mut found, mut characters) = (Vec::<Challenge>::new(), header.chars().peekable());
    while characters.peek().is_some() {
        let word: String = std::iter::from_fn(|| characters.next_if(|it| !matches!(it, ' ' | ',' | '='))).collect();
        if characters.next() != Some('=') {
            let challenge = Challenge { scheme: word.to_ascii_lowercase(), parameters: BTreeMap::new() };
            found.extend((!word.is_empty()).then_some(challenge));
            continue;
        }
        let end = characters.next_if_eq(&'"').unwrap_or(',');
        let mut value = String::new();
        while let Some(character) = characters.next().filter(|it| *it != end) {
            value.extend(if character == '\\' { characters.next() } else { Some(character) });
        }
        if let Some(challenge) = found.last_mut() {
            challenge.parameters.insert(word.to_ascii_lowercase(), value);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_are_read() {
        let challenge = |scheme: &str, parameters: &[(&str, &str)]| Challenge {
            scheme: scheme.into(),
            parameters: parameters.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
        };
        for (header, expected) in [
            ("", vec![]),
            ("Basic", vec![challenge("basic", &[])]),
            (
                r#"Bearer realm="https://a/t?x=1",Service=a, scope="repository:b:pull,push""#,
                vec![challenge(
                    "bearer",
                    &[("realm", "https://a/t?x=1"), ("service", "a"), ("scope", "repository:b:pull,push")],
                )],
            ),
            (
                r#"Basic realm="a \"b\"", Bearer realm="c"#,
                vec![challenge("basic", &[("realm", r#"a "b""#)]), challenge("bearer", &[("realm", "c")])],
            ),
        ] {
            assert_eq!(challenges(header), expected, "{header}");
        }
    }
}
