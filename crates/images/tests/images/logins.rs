//! Logins, tokens and certificates, and who gets to see them.

use std::{fs, sync::Arc};

use ferrolet_backend::RegistryCredentials;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::{RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};

use crate::{builder::*, fixture::*, registry::*};

crate::cases![
    basic_login_answers_a_challenge,
    each_kind_of_login_buys_a_token,
    expired_token_is_replaced,
    redirect_carries_no_login_to_another_host,
    mirror_sees_the_login_only_if_allowed,
    private_authority_and_proxy_are_used,
    node_shows_its_certificate,
    registry_may_be_its_own_authority,
];

fn password(password: &str) -> RegistryCredentials {
    RegistryCredentials { username: "me".into(), password: password.into(), ..Default::default() }
}

fn ask_for_password(request: &Request, answer: Answer) -> Answer {
    if request.header("authorization") == basic("me:secret") {
        return answer;
    }
    Answer::new(401, "").with("www-authenticate", r#"Basic realm="ours""#)
}

fn ask_for_token(tokens: &Registry) -> impl Fn() -> Answer + Send + use<> {
    let challenge = format!(r#"Bearer realm="{}/token",service="ours""#, tokens.url());
    move || Answer::new(401, "").with("www-authenticate", &challenge)
}

fn basic_login_answers_a_challenge() {
    let (t, registry) = (Fixture::new(), Registry::start());
    let name = registry.push("1", &Built::version("1"));
    registry.rule(ask_for_password);
    assert_fails(t.pull(&name), "401 Unauthorized");
    assert_fails(t.pull_as(&name, Some(&password("wrong"))), "401 Unauthorized");
    t.pull_as(&name, Some(&password("secret"))).unwrap();
    assert_fails(t.pull(&name), "401 Unauthorized");
}

fn each_kind_of_login_buys_a_token() {
    let (registry, tokens) = (Registry::start(), Registry::start());
    let (name, ask) = (registry.push("1", &Built::version("1")), ask_for_token(&tokens));
    registry.rule(move |request, answer| if request.header("authorization") == "Bearer good" { answer } else { ask() });
    tokens.rule(|request, _| {
        let field = |name| request.fields.get(name).map_or("", String::as_str);
        match (request.method.as_str(), request.header("authorization")) {
            _ if (field("service"), field("scope")) != ("ours", "repository:team/app:pull") => Answer::new(400, ""),
            ("POST", "") if (field("grant_type"), field("refresh_token")) == ("refresh_token", "a&b") => {
                Answer::new(200, r#"{"token": "", "access_token": "good"}"#)
            }
            ("GET", "") => Answer::new(200, r#"{"token": "anonymous"}"#),
            ("GET", login) if login == basic("me:secret") => Answer::new(200, r#"{"token": "good"}"#),
            _ => Answer::new(401, format!(r#"{{"errors": [{{"message": "{}"}}]}}"#, field("refresh_token"))),
        }
    });
    let identity = |token: &str| RegistryCredentials { identity_token: token.into(), ..Default::default() };
    let direct = |token: &str| RegistryCredentials { registry_token: token.into(), ..Default::default() };
    for (login, tokens_bought) in [(password("secret"), 1), (identity("a&b"), 1), (direct("good"), 0)] {
        let before = tokens.requests().len();
        Fixture::new().pull_as(&name, Some(&login)).unwrap();
        assert_eq!(tokens.requests().len() - before, tokens_bought);
    }
    for (login, expected) in [
        (RegistryCredentials::default(), "manifests/1: 401 Unauthorized"),
        (password("hush"), "/token: 401 Unauthorized: failed to authorize"),
        (identity("hush"), "/token: 401 Unauthorized: failed to authorize"),
        (direct("hush\r\nx: y"), "characters that HTTP forbids"),
    ] {
        let message = assert_fails(Fixture::new().pull_as(&name, Some(&login)), expected);
        assert!(!message.contains("hush"), "{message}");
    }
}

fn expired_token_is_replaced() {
    let (t, registry, tokens) = (Fixture::new(), Registry::start(), Registry::start());
    let (name, ask) = (registry.push("1", &Built::version("1")), ask_for_token(&tokens));
    let (mut issued, mut spent) = (0, vec![String::new()]);
    tokens.rule(move |_, _| {
        issued += 1;
        Answer::new(200, format!(r#"{{"token": "{issued}"}}"#))
    });
    registry.rule(move |request, answer| {
        let token = request.header("authorization").to_owned();
        let answer = if spent.contains(&token) { ask() } else { answer };
        spent.push(token);
        answer
    });
    t.pull(&name).unwrap();
    assert_eq!(tokens.requests().len(), 3, "one each for the manifest, the configuration and the layer");
}

fn redirect_carries_no_login_to_another_host() {
    let (registry, storage, built) = (Registry::start(), Registry::start(), Built::version("1"));
    let (name, elsewhere, login) = (registry.push("1", &built), storage.url(), password("secret"));
    storage.add(&built.parts());
    registry.rule(move |request, answer| {
        let to = |location: String| Answer::new(307, "").with("location", &location);
        let answer = match &request.path {
            path if path.contains("/blobs/") => to(format!("{elsewhere}{path}?signature=hush")),
            path if path.starts_with("/v2/team") => to(format!("/moved{path}")),
            _ => answer,
        };
        ask_for_password(request, answer)
    });
    Fixture::new().pull_as(&name, Some(&login)).unwrap();

    storage.rule(ask_for_password);
    let message = assert_fails(Fixture::new().pull_as(&name, Some(&login)), "401 Unauthorized");
    assert!(!message.contains("hush"), "{message}");
    assert_eq!(Vec::from_iter(storage.requests().iter().map(|request| request.header("authorization"))), [""; 3]);

    storage.rule(|request, _| Answer::new(302, "").with("location", &request.path));
    assert_fails(Fixture::new().pull_as(&name, Some(&login)), "more than 10 redirects");
}

fn mirror_sees_the_login_only_if_allowed() {
    let (t, mirror, registry) = (Fixture::new(), Registry::start(), Registry::start());
    mirror.push("1", &Built::version("mirrored"));
    mirror.rule(ask_for_password);
    let name = registry.push("1", &Built::version("direct"));
    for (forward, expected) in [(false, "direct"), (true, "mirrored")] {
        let mirrors = format!("[{{url: '{}', forwardLogin: {forward}}}]", mirror.url());
        fs::write(t.path("registries.yaml"), format!("127.0.0.1:{}: {{mirrors: {mirrors}}}", registry.port)).unwrap();
        assert_eq!(t.files(&t.pull_as(&name, Some(&password("secret"))).unwrap())["version"], expected);
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Writes `ca.pem`, and `node.pem` with a certificate and its key.
fn start_with_tls(t: &Fixture, checks_clients: bool) -> Registry {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let (authority, key) =
        (CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(), KeyPair::generate().unwrap());
    let names = CertificateParams::new(["registry.test".to_owned(), "127.0.0.1".to_owned()]).unwrap();
    let certificate = names.signed_by(&key, &authority).unwrap();
    fs::write(t.path("ca.pem"), authority.pem()).unwrap();
    fs::write(t.path("node.pem"), certificate.pem() + &key.serialize_pem()).unwrap();

    let mut roots = RootCertStore::empty();
    roots.add(authority.der().clone()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    let clients = if checks_clients { clients } else { clients.allow_unauthenticated() };
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(vec![certificate.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into()));
    let registry = Registry::start_with(Some(Arc::new(config.unwrap())));
    registry.push("1", &Built::version("1"));
    registry
}

fn private_authority_and_proxy_are_used() {
    let t = Fixture::new();
    let host = format!("registry.test:{}", start_with_tls(&t, false).port);
    let pull_with = |host_with_ca: &str, file| {
        fs::write(t.path("registries.yaml"), format!("{host_with_ca}: {{ca: {:?}}}", t.path(file))).unwrap();
        t.pull(&format!("{host}/app:1"))
    };
    assert_fails(pull_with("other.test", "ca.pem"), "invalid peer certificate");
    assert_fails(pull_with(&host, "absent.pem"), "absent.pem");
    assert_fails(pull_with(&host, "registries.yaml"), "holds no PEM certificate");
    pull_with(&host, "ca.pem").unwrap();

    let plain = Registry::start();
    plain.push("1", &Built::version("1"));
    assert_fails(t.pull(&format!("registry.test:{}/app:1", plain.port)), "https://registry.test");
    assert!(plain.requests().is_empty(), "plain HTTP was used beyond loopback");
}

fn node_shows_its_certificate() {
    let t = Fixture::new();
    let host = format!("127.0.0.1:{}", start_with_tls(&t, true).port);
    let settings = format!("{host}:\n  ca: {:?}\n", t.path("ca.pem"));
    fs::write(t.path("registries.yaml"), &settings).unwrap();
    assert_fails(t.pull(&format!("{host}/app:1")), "https://127.0.0.1");
    fs::write(t.path("registries.yaml"), format!("{settings}  cert: {:?}", t.path("node.pem"))).unwrap();
    t.pull(&format!("{host}/app:1")).unwrap();
}

/// `openssl req -x509` makes such certificates.
fn registry_may_be_its_own_authority() {
    let t = Fixture::new();
    let make = |name: &str, last_year| {
        let (mut params, key) = (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        (params.self_signed(&key).unwrap(), key)
    };
    for (name, last_year, is_trusted, refusal) in [
        ("registry.test", 4000, true, None),
        ("registry.test", 4000, false, Some("invalid peer certificate")),
        ("other.test", 4000, true, Some("not valid for name")),
        ("registry.test", 2000, true, Some("expired")),
    ] {
        let (certificate, key) = make(name, last_year);
        let trusted = if is_trusted { certificate.pem() } else { make(name, last_year).0.pem() };
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into()));
        let registry = Registry::start_with(Some(Arc::new(config.unwrap())));
        registry.push("1", &Built::version("1"));
        let host = format!("registry.test:{}", registry.port);
        fs::write(t.path("ca.pem"), trusted).unwrap();
        fs::write(t.path("registries.yaml"), format!("{host}: {{ca: {:?}}}", t.path("ca.pem"))).unwrap();
        let outcome = t.pull(&format!("{host}/app:1"));
        match refusal {
            Some(refusal) => drop(assert_fails(outcome, refusal)),
            None => drop(outcome.unwrap()),
        }
    }
}
