use std::{fs, time::Duration};

use ferrolet_backend::{ContainerRuntime, Error, Exit, NodeBackend, PodExt, stats::Detail};
use ferrolet_process::{LogLimits, OpenError, ProcessRuntime, ProcessSettings};
use serde_json::json;

use crate::node::*;

const WAIT_FOR_GO: &str = "until [ -e /tmp/go ]; do sleep 0.01; done";

pub async fn a_run_reports_its_code_output_and_message() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let script = r#"echo "$HOSTNAME $PWD $(printf %s "$RAW" | wc -c)" > /dev/stdout; printf bye > /dev/last; exit 3"#;
    let fields =
        json!({"terminationMessagePath": "/dev/last", "workingDir": "/usr", "securityContext": {"runAsUser": 0}});
    let mut spec = Node::spec("a", script, fields, json!([]));
    spec.process.env = vec![("RAW".into(), vec![0xff; 100_000])];
    let first = node.start_spec(&spec).await;
    assert_eq!(node.output(&first).await, "pod-a /usr 100000\n");
    let exit = node.exit(&first).await;
    assert_eq!((exit.code, &*exit.message, exit.started.is_some()), (3, "bye", true));
    assert!(node.events.warnings.lock()[0].ends_with("runAsUser"));

    let fields = json!({"terminationMessagePath": "/dev/last", "terminationMessagePolicy": "FallbackToLogsOnError"});
    let second = node.start("b", "echo broken >&2; kill -SEGV $$", fields).await;
    let exit = node.exit(&second).await;
    assert_eq!((exit.code, &*exit.message), (139, "broken\n"));

    for target in [first, second] {
        node.runtime.remove(&target.id).await.unwrap();
        assert!(matches!(node.runtime.remove(&target.id).await, Err(Error::NotFound(_))));
    }
    assert_eq!(fs::read_dir(scratch.path("state/runs")).unwrap().count(), 0);
    until(|| processes_with(scratch.path("state").to_str().unwrap()).is_empty()).await;
}

pub async fn a_missing_command_is_a_start_error() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let mut spec = Node::spec("a", "", json!({}), json!([]));
    spec.process.command = vec!["no-such-program".into()];
    let error = node.runtime.start(&spec).await.unwrap_err();
    assert!(error.to_string().contains("\"no-such-program\": No such file"), "{error}");
    let facts = node.runtime.observe(&spec.sandbox.pod.to_ref()).await.unwrap();
    assert_eq!(facts.containers[0].ended().map(|exit| (exit.code, &*exit.reason)), Some((128, "StartError")));
}

pub async fn a_stop_is_graceful_then_forceful_and_takes_all_descendants() {
    let scratch = Scratch::new();
    stops(&Node::open(scratch.settings()).await).await;
}

pub async fn stops(node: &Node) {
    let cases = [("trap 'exit 5' TERM", 50, 5), (":", 50, 143), ("trap '' TERM", 0, 137)];
    for (trap, seconds, code) in cases {
        let (sleep, argument) = unique_sleep();
        let target =
            node.start(&code.to_string(), &format!("{trap}; (setsid {sleep} &); {sleep} & wait"), json!({})).await;
        until(|| processes_with(&argument).len() == 2).await;
        assert!(node.runtime.remove(&target.id).await.is_err());
        node.runtime.stop(&target.id, Duration::new(seconds, 20_000_000)).await.unwrap();
        assert_eq!(node.facts(&target).await.ended().unwrap().code, code);
        assert_eq!(processes_with(&argument), []);
    }
}

pub async fn a_new_agent_adopts_what_runs_and_what_ended() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    assert!(matches!(ProcessRuntime::open(scratch.settings()).await, Err(OpenError::InUse(_))));
    let lasting = node.start("a", &format!("echo before; {WAIT_FOR_GO}; echo after; exit 4"), json!({})).await;
    let ending = node.start("b", &format!("{WAIT_FOR_GO}; echo unseen; exit 6"), json!({})).await;
    let before = node.facts(&lasting).await;
    drop(node);
    let dir = scratch.path("state/runs").join(&*ending.id);
    fs::write(dir.join("scratch-0/go"), "").unwrap();
    until(|| dir.join("ended").exists()).await;

    let node = Node::open(scratch.settings()).await;
    assert_eq!(node.facts(&lasting).await, before);
    assert_eq!((node.facts(&ending).await.ended().unwrap().code, &*node.output(&ending).await), (6, "unseen\n"));
    let held = node.runtime.pods().await.unwrap();
    assert_eq!(
        held.iter().map(|held| (&*held.pod.name, held.running)).collect::<Vec<_>>(),
        [("pod-a", true), ("pod-b", false)]
    );
    node.runtime.run(&lasting.id, &shell(": > /tmp/go"), None).await.unwrap();
    assert_eq!((node.exit(&lasting).await.code, &*node.output(&lasting).await), (4, "before\nafter\n"));
}

pub async fn containers_outlive_the_supervisor() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let script = format!("{WAIT_FOR_GO}; echo unheld; : > /tmp/done; exec cat");
    let lasting = node.start("a", &script, json!({"stdin": true})).await;
    let (sleep, argument) = unique_sleep();
    let ending = node.start("b", &format!("{sleep} & {WAIT_FOR_GO}"), json!({})).await;
    until(|| !processes_with(&argument).is_empty()).await;
    drop(node);
    scratch.kill_supervisor();
    let tmp = |id: &str| scratch.path("state/runs").join(id).join("scratch-0");
    [&lasting, &ending].iter().for_each(|target| fs::write(tmp(&target.id).join("go"), "").unwrap());
    until(|| tmp(&lasting.id).join("done").exists() && processes_with(&argument).is_empty()).await;

    let node = Node::open(scratch.settings()).await;
    assert_eq!(node.exit(&ending).await.reason, Exit::UNKNOWN_REASON);
    node.until_logged(&lasting, "unheld\n").await;
    assert!(node.facts(&lasting).await.is_running());
    node.runtime.stop(&lasting.id, Duration::from_secs(50)).await.unwrap();
    assert_eq!(node.exit(&lasting).await.reason, Exit::UNKNOWN_REASON);
}

pub async fn damaged_and_newer_state_is_recognised() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let target = node.start("a", "sleep 60", json!({})).await;
    drop(node);
    let runs = scratch.path("state/runs");
    let record = runs.join(&*target.id).join("run.json");
    fs::create_dir(runs.join("never-started")).unwrap();
    fs::copy(&record, runs.join("never-started/run.json")).unwrap();
    fs::write(&record, r#"{"format": 2}"#).unwrap();
    assert!(matches!(ProcessRuntime::open(scratch.settings()).await, Err(OpenError::NewerState { version: 2, .. })));

    fs::write(&record, "{").unwrap();
    let node = Node::open(scratch.settings()).await;
    assert!(!runs.join("never-started").exists());
    let held = node.runtime.pods().await.unwrap();
    assert!(held.len() == 1 && held[0].running && &*held[0].pod.uid != "a", "{held:?}");
    node.runtime.stop(&target.id, Duration::ZERO).await.unwrap();
    node.runtime.remove(&target.id).await.unwrap();
}

pub async fn a_log_is_capped() {
    let scratch = Scratch::new();
    let log_limits = LogLimits { file_bytes: 100_000, files: 2 };
    let node = Node::open(ProcessSettings { log_limits, ..scratch.settings() }).await;
    let target = node.start("a", "seq -f %0100g 30000", json!({})).await;
    node.exit(&target).await;
    assert!(node.output(&target).await.ends_with("0\n"));
    let files = fs::read_dir(scratch.path("state/runs").join(&*target.id)).unwrap().flatten();
    let logs = files.filter(|file| file.file_name().to_string_lossy().starts_with("output.log"));
    let sizes: Vec<_> = logs.map(|file| file.metadata().unwrap().len()).collect();
    assert!(sizes.len() == 2 && sizes.iter().all(|size| *size < 200_000), "{sizes:?}");
}

pub async fn stats_cover_all_processes_of_a_container() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let (sleep, argument) = unique_sleep();
    let script = format!("head -c 50000000 /dev/urandom | cksum; ({sleep} &); {sleep} & wait");
    let target = node.start("a", &script, json!({})).await;
    node.start("b", "sleep 60", json!({})).await;
    until(|| processes_with(&argument).len() == 2).await;
    let summary = node.runtime.stats(&[target.pod], Detail::Full).await.unwrap();
    let [pod] = &summary.pods[..] else { panic!("{summary:?}") };
    assert_eq!((&*pod.containers[0].name, pod.processes.unwrap().process_count), ("main", Some(3)));
    let (own, all) = (pod.cpu.unwrap().usage_core_nano_seconds, summary.node.cpu.unwrap().usage_core_nano_seconds);
    assert!(Some(0) < own && own < all, "{summary:?}");
    let (own, all) = (pod.memory.unwrap().working_set_bytes, summary.node.memory.unwrap().working_set_bytes);
    assert!(Some(0) < own && own < all, "{summary:?}");
    let description = node.runtime.describe().await.unwrap();
    assert_eq!((description.capacity.len(), &*description.taints[0].effect), (3, "NoSchedule"));
}

/// The supervisor exits whenever it holds nothing, so these starts meet it coming and going.
pub async fn each_of_many_short_runs_keeps_its_code_and_output() {
    let scratch = Scratch::new();
    let node = &Node::open(scratch.settings()).await;
    let run = |code: i32| async move {
        let target = node.start(&code.to_string(), &format!("echo {code}; exit {code}"), json!({})).await;
        assert_eq!(node.output(&target).await, format!("{code}\n"));
        assert_eq!(node.facts(&target).await.ended().unwrap().code, code);
        node.runtime.remove(&target.id).await.unwrap();
    };
    futures_util::future::join_all((0..40).map(run)).await;
    for code in 0..10 {
        run(code).await;
    }
}

pub async fn the_contract_is_kept() {
    let scratch = crate::node::Scratch::new();
    let open = async || {
        let settings =
            ferrolet_process::ProcessSettings { secrets_dir: Some(scratch.path("secrets")), ..scratch.settings() };
        ferrolet_node::Backend::containers(ferrolet_process::ProcessRuntime::open(settings).await.unwrap())
    };
    ferrolet_node::contract::Contract::new(open).check().await;
}
