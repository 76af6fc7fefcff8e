//! The provider against the stand-in, over real sockets.
#![cfg(test)]

use std::{fs, sync::Arc, time::Duration};

use ferrolet_backend::{api::Pod, *};
use ferrolet_interlink::{Interlink, InterlinkSettings, Mode, SettingsError};
use ferrolet_interlink_stand_in::{Hop, Quirks, StandIn};
use futures_util::TryStreamExt;
use rustls::{RootCertStore, ServerConfig, server::WebPkiClientVerifier};
use serde_json::{from_value, json};
use tempfile::TempDir;

const MODES: [Mode; 2] = [Mode::Api, Mode::Plugin];
const FOREVER: &str = "exec sleep 600";

struct Site {
    server: StandIn,
    provider: Interlink,
}

impl Site {
    fn new(mode: Mode, quirks: Quirks) -> Self {
        let mut server = StandIn::new(if mode == Mode::Api { Hop::Api } else { Hop::Plugin }, quirks);
        let provider = Interlink::new(InterlinkSettings::new(server.listen(None).unwrap(), mode)).unwrap();
        Self { server, provider }
    }

    async fn submit(&self, pod: &ResolvedPod) -> SubmittedPod {
        SubmittedPod { pod: pod.pod.clone(), handle: self.provider.create(pod).await.unwrap() }
    }

    /// The state of each pod's container `app`, in a word.
    async fn states(&self, pods: &[SubmittedPod]) -> Result<Vec<String>> {
        let observed = self.provider.status(pods).await?;
        let word = |pod: &SubmittedPod| match &observed.iter().find(|(uid, _)| **uid == *pod.pod.uid()).unwrap().1 {
            Observed::Present(present) => match &present.containers[0].state {
                ContainerState::Running { .. } => "running".into(),
                ContainerState::Exited(exit) => format!("exited {}", exit.code),
                _ => "waiting".into(),
            },
            absent => format!("{absent:?}"),
        };
        Ok(pods.iter().map(word).collect())
    }

    async fn wait_for(&self, pods: &[SubmittedPod], expected: &[&str]) {
        for _ in 0..3000 {
            if self.states(pods).await.unwrap() == expected {
                return;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        panic!("{:?} never became {expected:?}", self.states(pods).await);
    }

    async fn logs(&self, pod: &SubmittedPod, options: LogOptions) -> Result<ByteStream> {
        let target = ContainerTarget { pod: pod.pod.clone(), name: "app".into(), id: ContainerId::default() };
        self.provider.logs(&target, &options).await
    }

    async fn delete(&self, pod: &SubmittedPod) -> Result<()> {
        self.provider.delete(pod, Duration::ZERO).await
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.server.complaints().is_empty(), "{:?}", self.server.complaints());
    }
}

fn shell(script: &str) -> Process {
    Process { command: vec!["sh".into(), "-c".into()], args: vec![script.into()], ..Process::default() }
}

fn job(uid: &str, script: &str) -> ResolvedPod {
    let metadata = json!({"uid": uid, "namespace": "lab", "name": "job"});
    let pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "app", "image": "any"}]}});
    ResolvedPod {
        pod: from_value(pod).unwrap(),
        processes: [("app".into(), shell(script))].into(),
        ..ResolvedPod::default()
    }
}

fn in_doubt(pod: &ResolvedPod) -> [SubmittedPod; 1] {
    [SubmittedPod { pod: pod.pod.clone(), handle: None }]
}

async fn text(log: Result<ByteStream>) -> String {
    String::from_utf8(log.unwrap().try_collect::<Vec<_>>().await.unwrap().concat()).unwrap()
}

async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_job_runs_with_its_variables_and_files() {
    let volumes = json!([
        {"name": "map", "configMap": {"name": "shared", "items": [{"key": "k", "path": "deep/file"}]}},
        {"name": "binary", "configMap": {"name": "shared"}},
        {"name": "secret", "secret": {"secretName": "login"}},
        {"name": "fields", "downwardAPI": {}},
        {"name": "own", "projected": {"sources": []}},
        {"name": "kube-api-access-1", "projected": {"sources": []}},
        {"name": "unused", "secret": {"secretName": "other"}},
    ]);
    let files: [(_, _, &[u8]); _] = [
        ("map", "deep/file", b"1"),
        ("binary", "f", b"2\xff"),
        ("secret", "f", b"3"),
        ("fields", "f", b"4"),
        ("own", "f", b"5"),
        ("kube-api-access-1", "f", b"6"),
    ];
    let mounts = files.map(|(name, ..)| json!({"name": name, "mountPath": format!("/{name}")}));
    let app =
        json!({"name": "app", "image": "any", "envFrom": [{"secretRef": {"name": "login"}}], "volumeMounts": mounts});
    let spec = json!({"initContainers": [{"name": "init", "image": "any"}], "containers": [app], "volumes": volumes});
    let mut pod = job(
        "a",
        "echo \"$WHO\"; cat map/deep/file binary/f secret/f fields/f own/f kube*/f | LC_ALL=C tr '\\377' x; exit 3",
    );
    Arc::make_mut(&mut pod.pod).spec = from_value(spec).unwrap();
    pod.processes.insert("init".into(), shell("true"));
    pod.processes.get_mut("app").unwrap().env = vec![("WHO".into(), b"$(me)".into())];
    let file =
        |path: &str, data: &'static [u8]| VolumeFile { path: path.into(), data: data.into(), mode: 0o644, owner: None };
    pod.files = files.map(|(name, path, data)| (name.into(), vec![file(path, data)])).into();

    for mode in MODES {
        let site = Site::new(mode, Quirks { hold_queue: true, ..Quirks::default() });
        let submitted = [site.submit(&pod).await];
        assert_eq!(submitted[0].handle.as_deref(), Some("1"));
        assert_eq!(site.states(&submitted).await.unwrap(), ["waiting"]);
        site.server.set(|quirks| quirks.hold_queue = false);
        site.wait_for(&submitted, &["exited 3"]).await;
        for (tail_lines, expected) in [(None, "$(me)\n12x3456"), (Some(1), "12x3456"), (Some(0), "")] {
            let options = LogOptions { tail_lines, limit_bytes: Some(100), ..LogOptions::default() };
            assert_eq!(text(site.logs(&submitted[0], options).await).await, expected);
        }
        let sent = &site.server.submissions("a")[0];
        assert_eq!(sent["container"][0]["secrets"], json!([]), "a container gets only what it mounts");
        assert_eq!(sent["container"][1]["projectedvolumemaps"].as_array().unwrap().len(), 1);
        site.delete(&submitted[0]).await.unwrap();
        assert!(matches!(site.logs(&submitted[0], LogOptions::default()).await, Err(Error::NotFound(_))));
    }
}

#[tokio::test]
async fn a_followed_log_comes_as_it_is_written_and_ends_with_a_cancel() {
    for mode in MODES {
        let site = Site::new(mode, Quirks::default());
        let submitted = site.submit(&job("a", &format!("echo hello; {FOREVER}"))).await;
        let mut log = site.logs(&submitted, LogOptions { follow: true, ..LogOptions::default() }).await;
        assert_eq!(log.as_mut().unwrap().try_next().await.unwrap().unwrap(), "hello\n");
        site.delete(&submitted).await.unwrap();
        assert_eq!((text(log).await, site.server.jobs()), (String::new(), vec![]));
    }
}

#[tokio::test]
async fn every_pod_gets_a_fresh_state_from_every_kind_of_plugin() {
    let slurm = Quirks { replay: Duration::from_millis(50), sparse_status: true, ..Quirks::default() };
    let condor = Quirks { created_201: true, first_pod_only: true, unknown_pod: Some(404), ..Quirks::default() };
    let sdk = Quirks { ping_raises: true, sparse_status: true, created_201: false, ..condor.clone() };
    let fragile = Quirks { unknown_pod: Some(500), ..Quirks::default() };
    for quirks in [Quirks::default(), slurm, condor, sdk, fragile] {
        for mode in MODES {
            let site = Site::new(mode, Quirks { hold_queue: true, ..quirks.clone() });
            site.provider.ping().await.unwrap();
            let mut pods = in_doubt(&job("stranger", "")).to_vec();
            for (uid, script) in [("a", FOREVER), ("b", "exit 0"), ("c", "exit 1")] {
                pods.push(site.submit(&job(uid, script)).await);
            }
            site.wait_for(&pods, &["Unknown", "waiting", "waiting", "waiting"]).await;
            site.server.set(|quirks| quirks.hold_queue = false);
            site.wait_for(&pods[1..], &["running", "exited 0", "exited 1"]).await;
        }
    }
}

#[tokio::test]
async fn a_plugin_that_takes_batches_is_asked_once() {
    for (mode, expected) in [(Mode::Api, &["POST /updateCache", "GET /status"][..]), (Mode::Plugin, &["GET /status"])] {
        let site = Site::new(mode, Quirks { hold_queue: true, ..Quirks::default() });
        let mut pods = Vec::new();
        for uid in 0..20 {
            pods.push(site.submit(&job(&uid.to_string(), "")).await);
        }
        assert_eq!(site.states(&pods).await.unwrap(), ["waiting"; 20]);
        assert_eq!(site.server.calls()[20..], *expected);
    }
}

#[tokio::test]
async fn a_job_whose_answer_was_lost_is_found_and_not_sent_again() {
    for mode in MODES {
        let (site, pod) = (Site::new(mode, Quirks { lose_create_reply: true, ..Quirks::default() }), job("a", FOREVER));
        assert!(matches!(site.provider.create(&pod).await, Err(Error::Unavailable(_))));
        assert_eq!(site.states(&in_doubt(&pod)).await.unwrap(), ["running"]);
        assert_eq!(site.server.submissions("a").len(), 1);
    }
}

#[tokio::test]
async fn a_refused_create_is_final_in_doubt_or_known_to_have_done_nothing() {
    for (code, expected) in [(422, None), (200, Some("Unknown")), (504, Some("Unknown")), (429, Some("Gone"))] {
        for mode in MODES {
            let (site, pod) =
                (Site::new(mode, Quirks { refuse_create: Some(code), ..Quirks::default() }), job("a", ""));
            match (site.provider.create(&pod).await, expected) {
                (Err(Error::Rejected { .. }), None) => {}
                (Err(Error::Unavailable(_)), Some(state)) => {
                    assert_eq!(site.states(&in_doubt(&pod)).await.unwrap(), [state])
                }
                other => panic!("{code}: {other:?}"),
            }
        }
    }
}

#[tokio::test]
async fn an_outage_is_never_taken_for_absence() {
    for mode in MODES {
        let site = Site::new(mode, Quirks::default());
        let pods = [site.submit(&job("a", FOREVER)).await, site.submit(&job("b", FOREVER)).await];
        site.wait_for(&pods, &["running"; 2]).await;
        site.server.set(|quirks| quirks.outage = true);
        for _ in 0..2 {
            site.provider.ping().await.unwrap_err();
            site.states(&pods).await.unwrap_err();
            site.states(&pods[..1]).await.unwrap_err();
            site.delete(&pods[0]).await.unwrap_err();
            skip(Duration::from_secs(600)).await;
        }
        assert_eq!(site.provider.describe().await.unwrap().conditions[0].status, "False");
        site.server.set(|quirks| quirks.outage = false);
        assert!(site.server.finish("b", 7));
        assert_eq!(site.states(&pods).await.unwrap(), ["running", "exited 7"]);
        site.delete(&pods[0]).await.unwrap();
        assert_eq!(site.server.deletes("a"), 1);
    }
}

#[tokio::test]
async fn the_delete_of_an_unknown_pod_ends() {
    for (unknown_pod, at_once) in [(Some(404), true), (Some(500), false), (None, false)] {
        for mode in MODES {
            let site = Site::new(mode, Quirks { unknown_pod, ..Quirks::default() });
            let bare: Arc<Pod> = from_value(json!({"metadata": {"uid": "a"}})).unwrap();
            let pod = SubmittedPod { pod: bare, handle: None };
            assert_eq!(site.delete(&pod).await.is_ok(), at_once);
            skip(Duration::from_secs(15)).await;
            site.delete(&pod).await.unwrap();
        }
    }
}

#[tokio::test]
async fn pings_set_resources_and_taints() {
    let offer = json!({
        "resources": {"cpu": "64", "accelerators": [{"resourceType": "example.com/gpu", "available": "4"}]},
        "taints": [{"key": "draining", "effect": "NoSchedule"}],
    });
    for mode in MODES {
        let site = Site::new(mode, Quirks { ping_answer: Some(offer.clone()), ..Quirks::default() });
        let node = site.provider.describe().await.unwrap();
        assert_eq!(
            json!(node.capacity),
            json!({"cpu": "64", "example.com/gpu": "4", "memory": "3000Gi", "pods": "10000"})
        );
        assert_eq!(
            Vec::from_iter(node.taints.iter().map(|taint| &taint.key)),
            ["virtual-node.interlink/no-schedule", "draining"]
        );
        let taints = site.provider.taints();
        for (answer, left, flawed) in
            [(json!({}), 1, false), (json!({"taints": [{}]}), 1, true), (json!({"taints": []}), 0, false)]
        {
            site.server.set(|quirks| quirks.ping_answer = Some(answer));
            site.provider.ping().await.unwrap();
            let now = site.provider.describe().await.unwrap();
            assert_eq!((taints.borrow().len(), now.conditions[0].message.is_some()), (left, flawed));
            assert_eq!(now.capacity, node.capacity);
        }
    }
}

#[tokio::test]
async fn a_socket_may_come_late_and_a_token_may_change() {
    let directory = TempDir::new().unwrap();
    let (socket, token) = (directory.path().join("socket"), directory.path().join("token"));
    let settings = InterlinkSettings::new(format!("unix://{}", socket.display()), Mode::Api);
    let provider = Interlink::new(InterlinkSettings { token_file: Some(token.clone()), ..settings }).unwrap();
    assert!(provider.ping().await.unwrap_err().to_string().contains("token file"));
    fs::write(&token, "old\n").unwrap();
    let pod = job("a", "");
    provider.create(&pod).await.unwrap_err();
    assert_eq!(provider.status(&in_doubt(&pod)).await.unwrap(), [("a".into(), Observed::Gone)]);

    let mut server = StandIn::new(Hop::Api, Quirks { token: Some("new".into()), ..Quirks::default() });
    server.listen_unix(&socket).unwrap();
    assert!(provider.ping().await.unwrap_err().to_string().contains("401"));
    fs::write(&token, "new\n").unwrap();
    provider.ping().await.unwrap();
}

#[tokio::test]
#[expect(deprecated, reason = "any provider serves a test")]
async fn tls_checks_both_sides() {
    let directory = TempDir::new().unwrap();
    let [(server, server_files), (client, client_files)] = ["server", "client"].map(|name| {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let files = (directory.path().join(name), directory.path().join(format!("{name}.key")));
        fs::write(&files.0, made.cert.pem()).unwrap();
        fs::write(&files.1, made.signing_key.serialize_pem()).unwrap();
        (made, files)
    });
    let mut clients = RootCertStore::empty();
    clients.add(client.cert.der().clone()).unwrap();
    let config = ServerConfig::builder()
        .with_client_cert_verifier(WebPkiClientVerifier::builder(clients.into()).build().unwrap())
        .with_single_cert(vec![server.cert.der().clone()], server.signing_key.serialize_der().try_into().unwrap());
    let mut stand_in = StandIn::new(Hop::Api, Quirks::default());
    let settings = InterlinkSettings::new(stand_in.listen(Some(config.unwrap().into())).unwrap(), Mode::Api);

    let (ca, identity) = (Some(server_files.0), Some(client_files));
    for (ca_file, identity, works) in
        [(ca.clone(), identity.clone(), true), (ca.clone(), None, false), (None, identity, false)]
    {
        let provider = Interlink::new(InterlinkSettings { ca_file, identity, ..settings.clone() }).unwrap();
        assert_eq!(provider.ping().await.is_ok(), works);
    }
    let not_a_certificate = InterlinkSettings { ca_file: Some(server_files.1), ..settings };
    assert!(matches!(Interlink::new(not_a_certificate), Err(SettingsError::File { .. })));
    let plain = InterlinkSettings { ca_file: ca, ..InterlinkSettings::new("http://127.0.0.1:1", Mode::Api) };
    assert!(matches!(Interlink::new(plain), Err(SettingsError::NotHttps)));
}

async fn keeps_the_contract(mode: Mode, hop: Hop) {
    let mut server = StandIn::new(hop, Quirks { unknown_pod: Some(404), ..Quirks::default() });
    let url = server.listen(None).unwrap();
    let connect = async || ferrolet_node::Backend::pods(Interlink::new(InterlinkSettings::new(&url, mode)).unwrap());
    ferrolet_node::contract::Contract::new(connect).check().await;
    assert_eq!((server.jobs(), server.complaints()), (vec![], vec![]));
}

#[tokio::test]
async fn the_contract_is_kept_in_both_modes() {
    tokio::join!(keeps_the_contract(Mode::Api, Hop::Api), keeps_the_contract(Mode::Plugin, Hop::Plugin));
}
