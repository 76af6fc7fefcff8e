//! The store, the choice of credentials at the start, and renewal against an API server in memory. Bootstrap over real
//! TLS is in the end-to-end suite.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::{Duration, UNIX_EPOCH},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrolet_api::{ClientOptions, fake::FakeApi};
use ferrolet_backend::Timestamp;
use rcgen::{CertificateParams, DnType, Issuer, KeyPair, PublicKeyData, SignatureAlgorithm};
use rustls::pki_types::{CertificateSigningRequestDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::time::sleep;
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use crate::{
    ClientSettings,
    client::Start,
    identity::Identity,
    keeper::CLOCK_CHECK,
    request::{Purpose, collection},
    serving,
    store::Store,
};

const DAY: u64 = 24 * 3600;

fn day(number: u64) -> Timestamp {
    Timestamp::UNIX_EPOCH + Duration::from_secs(number * DAY)
}

/// A certificate of node `n` that lasts from one day to another.
fn sign(key: &impl PublicKeyData, hosts: &[&str], days: [u64; 2]) -> String {
    let mut parameters = CertificateParams::new(Vec::from_iter(hosts.iter().map(|host| host.to_string()))).unwrap();
    parameters.distinguished_name.push(DnType::CommonName, "system:node:n");
    [parameters.not_before, parameters.not_after] =
        days.map(|day| (UNIX_EPOCH + Duration::from_secs(day * DAY)).into());
    let issuer = Issuer::new(CertificateParams::default(), KeyPair::generate().unwrap());
    parameters.signed_by(key, &issuer).unwrap().pem()
}

fn identity(last_day: u64) -> Identity {
    let key = KeyPair::generate().unwrap();
    Identity::from_parts(sign(&key, &[], [0, last_day]).as_bytes(), key.serialize_pem().as_bytes(), "it").unwrap()
}

#[test]
fn keys_are_read_as_go_writes_them_and_must_match() {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let chain = sign(&key, &["n", "fd00::1"], [0, 9]);
    // ring's PKCS #8 document ends with the SEC 1 one, which starts at a fixed place.
    let sec1 = BASE64_STANDARD.encode(&key.serialized_der()[29..]);
    let sec1 = format!("-----BEGIN EC PRIVATE KEY-----\n{sec1}\n-----END EC PRIVATE KEY-----\n");
    let read = Identity::from_parts(chain.as_bytes(), sec1.as_bytes(), "it").unwrap();
    assert_eq!((read.not_after, Vec::from_iter(read.subject.hosts)), (day(9), vec!["fd00::1".into(), "n".into()]));

    let other = KeyPair::generate().unwrap().serialize_pem();
    for (chain, key, problem) in [
        (chain.as_str(), other.as_str(), "it holds a certificate for another key"),
        (&chain, "", "it holds no usable private key"),
        (&chain[..99], &sec1, "it holds no readable certificate"),
    ] {
        assert_eq!(Identity::from_parts(chain.as_bytes(), key.as_bytes(), "it").err().unwrap().to_string(), problem);
    }
}

#[test]
fn the_store_has_the_kubelets_layout() {
    let root = tempfile::tempdir().unwrap();
    let store = Store::new(&root.path().join("pki"), Purpose::Client);
    assert!(store.current().unwrap().is_none());
    store.update(&identity(5), day(1)).unwrap();
    store.update(&identity(9), day(2)).unwrap();
    let dated = root.path().join("pki/kubelet-client-1970-01-03-00-00-00.pem");
    assert_eq!(fs::read_link(root.path().join("pki/kubelet-client-current.pem")).unwrap(), dated);
    assert_eq!(fs::metadata(&dated).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(store.current().unwrap().unwrap().not_after, day(9));
    fs::write(dated, "torn").unwrap();
    assert!(store.current().unwrap().is_none());
}

fn kubeconfig(user: Value) -> String {
    let clusters = json!([{"name": "c", "cluster": {"server": "http://cluster.invalid"}}]);
    let contexts = json!([{"name": "x", "context": {"cluster": "c", "user": "u"}}]);
    json!({"clusters": clusters, "users": [{"name": "u", "user": user}], "contexts": contexts, "current-context": "x"})
        .to_string()
}

/// A node's files: the last days of its embedded and its stored certificate, and whether a bootstrap file is there.
fn files(embedded: Option<u64>, stored: Option<u64>, bootstrap: bool) -> (tempfile::TempDir, ClientSettings) {
    let root = tempfile::tempdir().unwrap();
    let settings = ClientSettings {
        node_name: "n".into(),
        kubeconfig: root.path().join("kubelet.conf"),
        bootstrap_kubeconfig: Some(root.path().join("bootstrap.conf")),
        rotate: true,
        directory: root.path().join("pki"),
    };
    if let Some(data) = embedded.map(|day| BASE64_STANDARD.encode(identity(day).pem)) {
        let user = json!({"client-certificate-data": data, "client-key-data": data});
        fs::write(&settings.kubeconfig, kubeconfig(user)).unwrap();
    }
    if let Some(last_day) = stored {
        Store::new(&settings.directory, Purpose::Client).update(&identity(last_day), day(0)).unwrap();
    }
    if bootstrap {
        fs::write(root.path().join("bootstrap.conf"), kubeconfig(json!({"token": "t"}))).unwrap();
    }
    (root, settings)
}

#[test]
fn the_start_prefers_a_live_certificate_and_then_the_bootstrap_file() {
    // It is day 10. Expected: whether the kubeconfig is rewritten, the certificate's last day, whether it is stored.
    for (embedded, stored, bootstrap, expected) in [
        (Some(20), None, true, Some((false, Some(20), false))),
        (Some(20), Some(30), false, Some((false, Some(30), true))),
        (Some(20), Some(5), false, Some((false, Some(20), false))),
        (Some(5), Some(30), false, Some((false, Some(30), true))),
        (Some(5), Some(6), false, Some((false, Some(6), true))),
        (Some(5), Some(6), true, Some((true, None, false))),
        (None, Some(30), true, Some((true, Some(30), true))),
        (None, None, true, Some((true, None, false))),
        (None, None, false, None),
    ] {
        let (_root, settings) = files(embedded, stored, bootstrap);
        let start = Start::find(&settings, day(10)).ok();
        assert_eq!(
            start.map(|start| (start.is_bootstrap, start.identity.map(|held| held.not_after), start.is_stored)),
            expected.map(|(is_bootstrap, last_day, is_stored)| (is_bootstrap, last_day.map(day), is_stored)),
            "{embedded:?} {stored:?} {bootstrap}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_bootstrap_writes_the_kubeconfig_first_and_calls_say_what_they_lack() {
    let (_root, settings) = files(None, None, true);
    let (client, _renewal) = crate::connect(settings.clone(), ClientOptions::default()).await.unwrap();
    let written: Value = serde_json::from_slice(&fs::read(&settings.kubeconfig).unwrap()).unwrap();
    let pem = settings.directory.join("kubelet-client-current.pem");
    assert_eq!(written["users"][0]["user"], json!({"client-certificate": pem, "client-key": pem}));
    assert_eq!(written["clusters"][0]["cluster"], json!({"server": "http://cluster.invalid"}));
    assert!(client.get::<Value>("/version").await.unwrap_err().to_string().ends_with("no client certificate yet"));
}

struct RequestedKey(Vec<u8>);

impl PublicKeyData for RequestedKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

/// Gives the one open request a certificate for `days`, or denies it. Then lets the node store the answer.
async fn answer(api: &FakeApi, hosts: &[&str], days: Option<[u64; 2]>) {
    let [request] = &open_requests(api)[..] else { panic!("not one request: {:?}", open_requests(api)) };
    assert_eq!(request["spec"]["signerName"], "kubernetes.io/kubelet-serving");
    let pem = BASE64_STANDARD.decode(request["spec"]["request"].as_str().unwrap()).unwrap();
    let der = CertificateSigningRequestDer::from_pem_slice(&pem).unwrap();
    let asked = X509CertificationRequest::from_der(&der).unwrap().1.certification_request_info;
    assert_eq!(asked.subject.to_string(), "O=system:nodes, CN=system:node:n");
    let key = RequestedKey(asked.subject_pki.subject_public_key.data.to_vec());
    let mut request = request.clone();
    request["status"] = match days {
        Some(days) => json!({"certificate": BASE64_STANDARD.encode(sign(&key, hosts, days))}),
        None => json!({"conditions": [{"type": "Denied"}]}),
    };
    api.put(&format!("{}/{}", collection(), request["metadata"]["name"].as_str().unwrap()), request);
    sleep(2 * CLOCK_CHECK).await;
}

fn open_requests(api: &FakeApi) -> Vec<Value> {
    api.list(&collection()).into_iter().filter(|request| request["status"].is_null()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_serving_certificate_follows_the_wall_clock_and_the_nodes_addresses() {
    let (root, api, today) = (tempfile::tempdir().unwrap(), FakeApi::new(), Arc::new(AtomicI64::new(0)));
    let store = Store::new(root.path(), Purpose::Serving);
    let shown = today.clone();
    let clock = Arc::new(move || day(shown.load(Ordering::Relaxed).unsigned_abs()));
    let metrics = crate::RenewalMetrics::new(Purpose::Serving);
    tokio::spawn(serving::renew(api.client(), "n".into(), store.clone(), clock, metrics.clone()));
    let figure = |name: &str| -> f64 {
        let mut page = ferrolet_formats::prometheus::Page::default();
        metrics.write(&mut page);
        page.finish().lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
    };
    assert_eq!(figure("kubelet_certificate_manager_server_ttl_seconds"), f64::INFINITY);
    let requests_with = async |hosts: &[&str], day| {
        let addresses = Vec::from_iter(hosts.iter().map(|host| json!({"address": host})));
        api.put("/api/v1/nodes/n", json!({"metadata": {"name": "n"}, "status": {"addresses": addresses}}));
        today.store(day, Ordering::Relaxed);
        sleep(2 * CLOCK_CHECK).await;
        open_requests(&api).len()
    };
    let hosts = ["n", "10.0.0.1"];
    assert_eq!(requests_with(&["n"], 0).await, 0, "there is no IP address yet");
    assert_eq!(requests_with(&hosts, 0).await, 1);
    answer(&api, &hosts, None).await;
    answer(&api, &hosts, Some([0, 100])).await;
    assert_eq!(requests_with(&hosts, 69).await, 0);
    assert_eq!(requests_with(&hosts, 91).await, 1, "only the wall clock has moved");
    assert_eq!(store.current().unwrap().unwrap().not_after, day(100));
    answer(&api, &hosts, Some([91, 191])).await;
    assert_eq!(store.current().unwrap().unwrap().not_after, day(191));
    let left = day(191).duration_since(Timestamp::now()).as_secs_f64();
    assert!((figure("kubelet_certificate_manager_server_ttl_seconds") - left).abs() < 600.0);
    assert_eq!(figure("kubelet_server_expiration_renew_errors"), 1.0);
    assert_eq!(figure("kubelet_certificate_manager_server_rotation_seconds_sum"), 91.0 * 86400.0);

    assert_eq!(requests_with(&["10.0.0.1"], 92).await, 0, "a name too many does no harm");
    assert_eq!(requests_with(&["10.0.0.2"], 92).await, 1);
    answer(&api, &["elsewhere"], Some([0, 93])).await;
    assert_eq!(open_requests(&api).len(), 0, "a poor answer must not start a flood of requests");
}
