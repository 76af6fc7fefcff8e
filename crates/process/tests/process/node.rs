//! A provider in a scratch directory, driven as the node drives it.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc, time::Duration};

use ferrolet_backend::*;
use ferrolet_process::{ProcessRuntime, ProcessSettings};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::sync::Notify;

/// A directory with a long name that is open to all, and the processes that were started for it.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        let dir = tempfile::Builder::new().prefix(&"long".repeat(30)).tempdir().unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        Self(dir)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    pub fn settings(&self) -> ProcessSettings {
        ProcessSettings::new(self.path("state"))
    }

    /// The supervisor of this directory, whose command line names it.
    pub fn kill_supervisor(&self) {
        let found = processes_with(&format!("__supervise\0{}\0", self.path("state").display()));
        assert_eq!(found.len(), 1);
        kill_process(found[0], Signal::KILL).unwrap();
    }
}

impl Drop for Scratch {
    /// Kills the containers that a test has left running.
    fn drop(&mut self) {
        for run in fs::read_dir(self.path("state/runs")).into_iter().flatten().flatten() {
            let started = fs::read(run.path().join("started")).ok().filter(|_| !run.path().join("ended").exists());
            let Some(started) = started.and_then(|it| serde_json::from_slice::<Value>(&it).ok()) else { continue };
            let init = Pid::from_raw(started["pid"].as_i64().unwrap().try_into().unwrap()).unwrap();
            let _ = kill_process(init, Signal::USR1);
        }
        let supervisor = format!("__supervise\0{}\0", self.path("state").display());
        for _ in (0..500).take_while(|_| !processes_with(&supervisor).is_empty()) {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

pub fn processes_with(argument: &str) -> Vec<Pid> {
    let has_argument = |entry: &fs::DirEntry| {
        fs::read(entry.path().join("cmdline")).is_ok_and(|line| String::from_utf8_lossy(&line).contains(argument))
    };
    let entries = fs::read_dir("/proc").unwrap().flatten().filter(has_argument);
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)).collect()
}

/// A command that sleeps for about a minute, and that no other process has.
pub fn unique_sleep() -> (String, String) {
    let time = format!("60.{}", fastrand::u64(..));
    (format!("sleep {time}"), format!("sleep\0{time}"))
}

pub async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

pub fn shell(script: &str) -> Vec<String> {
    ["sh", "-ec", script].map(String::from).into()
}

#[derive(Default)]
pub struct Events {
    changed: Notify,
    pub warnings: Mutex<Vec<String>>,
}

impl Listener for Events {
    fn pod_changed(&self, _uid: &str) {
        self.changed.notify_one();
    }
    fn all_pods_changed(&self) {}
    fn node_changed(&self) {}
    fn warn(&self, _uid: &str, _reason: &str, message: String) {
        self.warnings.lock().push(message);
    }
}

pub struct Node {
    pub runtime: ProcessRuntime,
    pub events: Arc<Events>,
}

impl Node {
    pub async fn open(settings: ProcessSettings) -> Self {
        let (runtime, events) = (ProcessRuntime::open(settings).await.unwrap(), Arc::new(Events::default()));
        runtime.connect(Notifier::new(events.clone()));
        Self { runtime, events }
    }

    /// A pod with one container, which has these further fields and runs a script.
    pub fn spec(uid: &str, script: &str, mut container: Value, volumes: Value) -> ContainerSpec {
        container["name"] = "main".into();
        let metadata = json!({"uid": uid, "name": format!("pod-{uid}"), "namespace": "default"});
        let pod = json!({"metadata": metadata, "spec": {"containers": [container], "volumes": volumes}});
        let pod: Arc<api::Pod> = serde_json::from_value(pod).unwrap();
        ContainerSpec {
            container: pod.containers()[0].clone(),
            sandbox: SandboxSpec { pod, ..SandboxSpec::default() },
            process: Process { command: shell(script), ..Process::default() },
            hash: 7,
            ..ContainerSpec::default()
        }
    }

    pub async fn start(&self, uid: &str, script: &str, container: Value) -> ContainerTarget {
        self.start_spec(&Self::spec(uid, script, container, json!([]))).await
    }

    pub async fn start_spec(&self, spec: &ContainerSpec) -> ContainerTarget {
        self.runtime.start(spec).await.unwrap();
        let pod = spec.sandbox.pod.clone();
        let id = self.runtime.observe(&pod.to_ref()).await.unwrap().containers.remove(0).id;
        ContainerTarget { pod, name: "main".into(), id }
    }

    pub async fn facts(&self, target: &ContainerTarget) -> ContainerFacts {
        self.runtime.observe(&target.pod.to_ref()).await.unwrap().containers.remove(0)
    }

    /// Looks again only when it is told to.
    pub async fn exit(&self, target: &ContainerTarget) -> Exit {
        loop {
            if let Some(exit) = self.facts(target).await.ended() {
                return exit.clone();
            }
            self.events.changed.notified().await;
        }
    }

    /// All of the log, once the container has ended.
    pub async fn output(&self, target: &ContainerTarget) -> String {
        String::from_utf8(self.follow(target).await.try_collect::<Vec<_>>().await.unwrap().concat()).unwrap()
    }

    pub async fn until_logged(&self, target: &ContainerTarget, text: &str) {
        let (mut log, mut seen) = (self.follow(target).await, String::new());
        while !seen.contains(text) {
            let chunk = log.next().await.unwrap_or_else(|| panic!("{text:?} is not in {seen:?}"));
            seen += &String::from_utf8_lossy(&chunk.unwrap());
        }
    }

    async fn follow(&self, target: &ContainerTarget) -> ByteStream {
        self.runtime.logs(target, &LogOptions { follow: true, ..LogOptions::default() }).await.unwrap()
    }

    /// The output of a script that must succeed in the container.
    pub async fn run(&self, target: &ContainerTarget, script: &str) -> String {
        let outcome = self.runtime.run(&target.id, &shell(script), None).await.unwrap();
        let RunOutcome::Exited { code, output } = outcome else { panic!("{script} timed out") };
        let output = String::from_utf8(output).unwrap();
        assert_eq!(code, 0, "{script}: {output}");
        output
    }
}
