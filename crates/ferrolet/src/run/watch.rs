//! Follows a run's pods as a user with `kubectl` would: their events, their statuses and their logs.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use anyhow::anyhow;
use ferrolet_backend::{
    ContainerTarget, LogOptions, NodeBackend, OrEmpty, PodExt,
    api::{ContainerStateTerminated, ContainerStatus, Pod},
    is_sidecar,
};
use ferrolet_node::{NodeControl, Recorder, Subject};
use ferrolet_rules::status::{container_statuses, is_terminal};
use futures_util::{StreamExt, future::join_all};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet};

use super::console::Console;

/// The events of a start that failed. A cluster would try again for ever, in case something changes; here nothing will.
const OBSTACLES: [&str; 7] = [
    "ErrImageNeverPull",
    "Failed",
    "FailedCreatePodContainer",
    "FailedCreatePodSandBox",
    "FailedMount",
    "InspectFailed",
    "NetworkNotReady",
];
/// A longer line is printed in parts.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Clone)]
pub struct Watcher(Arc<Shared>);

struct Shared {
    console: Arc<Console>,
    /// By UID, what each pod is called on the console.
    names: BTreeMap<String, String>,
    /// Whether lines of output say whose they are.
    labelled: bool,
    /// The pods, by UID, and the containers that have run.
    started: Mutex<BTreeSet<(String, Option<String>)>>,
    stopping: watch::Sender<bool>,
    failure: watch::Sender<Option<String>>,
}

impl Watcher {
    pub fn new(console: Arc<Console>, pods: &[Arc<Pod>]) -> Self {
        let name = |pod: &Pod| match pod.namespace() {
            "default" => pod.name().to_owned(),
            namespace => format!("{namespace}/{}", pod.name()),
        };
        let (started, stopping, failure) = Default::default();
        let names = pods.iter().map(|pod| (pod.uid().to_owned(), name(pod))).collect();
        let labelled = pods.iter().flat_map(|pod| pod.declared_containers()).count() > 1;
        Self(Arc::new(Shared { console, names, labelled, started, stopping, failure }))
    }

    pub fn recorder(&self) -> Recorder {
        let shared = self.0.clone();
        Recorder::local(move |subject, is_warning, reason, message| shared.hear(subject, is_warning, reason, &message))
    }

    /// The first reason why the run cannot go on.
    pub async fn failure(&self) -> anyhow::Error {
        let first = self.0.failure.subscribe().wait_for(Option::is_some).await.ok().and_then(|first| first.clone());
        anyhow!(first.unwrap_or_default())
    }

    /// From now on, what goes wrong is an effect of the stop.
    pub fn begin_stopping(&self) {
        self.0.stopping.send_replace(true);
        self.0.console.clear_progress();
    }

    /// Prints all of the pods' output, and gives the exit code of the first that failed.
    pub async fn until_all_end(&self, control: &NodeControl, backend: Arc<dyn NodeBackend>, pods: &[Arc<Pod>]) -> u8 {
        let codes = join_all(pods.iter().map(|pod| self.follow(control, &backend, pod.uid()))).await;
        codes.into_iter().find(|code| *code != 0).unwrap_or(0)
    }

    async fn follow(&self, control: &NodeControl, backend: &Arc<dyn NodeBackend>, uid: &str) -> u8 {
        let (shared, mut versions) = (&self.0, control.follow(uid));
        // By the id of a container's run: its printer, until its end has been told.
        let mut printers = BTreeMap::<String, Option<JoinSet<()>>>::new();
        let mut was_ready = false;
        while let Some(pod) = versions.next().await {
            let Some(status) = &pod.status else { continue };
            for (name, id, end) in container_statuses(status).flat_map(runs) {
                let printer = printers.entry(id.into()).or_insert_with(|| {
                    let id = id.rsplit('/').next().unwrap_or(id).into();
                    let target = ContainerTarget { pod: pod.clone(), name: name.into(), id };
                    Some(JoinSet::from_iter([shared.clone().print(backend.clone(), target)]))
                });
                if let Some(end) = end
                    && let Some(printer) = printer.take()
                {
                    printer.join_all().await;
                    let cause = end.reason.as_deref().filter(|reason| !["Completed", "Error"].contains(reason));
                    let cause = cause.map(|reason| format!(" ({reason})")).unwrap_or_default();
                    shared.console.note(&format!(
                        "{}: Exited with {}{cause}",
                        shared.name(uid, Some(name)),
                        end.exit_code
                    ));
                }
            }
            let is_ready = status.conditions.or_empty().iter().any(|it| it.type_ == "Ready" && it.status == "True");
            if is_ready && !was_ready {
                shared.console.note(&format!("{}: Ready{}", shared.name(uid, None), addresses(&pod)));
            }
            was_ready = is_ready;
            if is_terminal(status) {
                return shared.result(&pod);
            }
        }
        1
    }
}

impl Shared {
    fn name(&self, uid: &str, container: Option<&str>) -> String {
        let pod = self.names.get(uid).map_or("", String::as_str);
        container.map_or_else(|| pod.into(), |container| format!("{pod}/{container}"))
    }

    fn fail(&self, cause: String) {
        self.failure.send_modify(|first| *first = first.take().or(Some(cause)));
    }

    fn hear(&self, subject: &Subject, is_warning: bool, reason: &str, message: &str) {
        let (uid, container) = subject.uid_and_container();
        let is_effect = (*self.stopping.borrow() || self.failure.borrow().is_some()) && reason != "FailedPreStopHook";
        if is_effect || !self.names.contains_key(uid) {
            return;
        }
        let (name, key) = (self.name(uid, container), (uid.to_owned(), container.map(String::from)));
        match reason {
            "Started" => self.started.lock().extend([(uid.into(), None), key]),
            "Pulling" | "Killing" => self.console.note(&format!("{name}: {message}")),
            _ if !is_warning => {}
            _ if OBSTACLES.contains(&reason) && !self.started.lock().contains(&key) => {
                self.fail(format!(
                    "{name} cannot start: {}",
                    message.trim_start_matches("Error: ").replace(char::is_control, " ")
                ));
            }
            _ => self.console.warn(&format!("{name}: {message}")),
        }
    }

    fn result(&self, pod: &Pod) -> u8 {
        let status = pod.status.clone().unwrap_or_default();
        if status.phase.as_deref() == Some("Succeeded") {
            return 0;
        }
        if status.reason.is_some() && !self.started.lock().contains(&(pod.uid().into(), None)) {
            self.fail(format!(
                "{} cannot start: {}",
                self.name(pod.uid(), None),
                status.message.as_deref().unwrap_or_default()
            ));
        }
        // A sidecar is stopped at the pod's end, and its code says nothing about the pod.
        let is_aside = |name: &str| pod.declared_containers().any(|it| it.name == name && is_sidecar(it));
        let ends = container_statuses(&status)
            .filter(|it| !is_aside(&it.name))
            .filter_map(|it| it.state.as_ref()?.terminated.as_ref());
        ends.map(|end| end.exit_code).find(|code| *code != 0).and_then(|code| code.try_into().ok()).unwrap_or(1)
    }

    async fn print(self: Arc<Self>, backend: Arc<dyn NodeBackend>, target: ContainerTarget) {
        let name = self.name(target.pod.uid(), Some(&target.name));
        let mut lines = Lines { label: self.labelled.then(|| format!("[{name}] ")), partial: Vec::new() };
        let read = async {
            let mut log = backend.logs(&target, &LogOptions { follow: true, ..LogOptions::default() }).await?;
            while let Some(bytes) = log.next().await {
                self.write(lines.add(&bytes?)).await;
            }
            anyhow::Ok(())
        };
        if let Err(error) = read.await {
            self.console.warn(&format!("{name}: cannot read its output: {error}"));
        }
        self.write(lines.finish()).await;
    }

    async fn write(&self, bytes: Vec<u8>) {
        match self.console.output(bytes).await {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => self.fail("standard output was closed".into()),
            Err(error) => self.fail(format!("cannot write to standard output: {error}")),
        }
    }
}

/// A container's last two runs, the earlier first: its name, the run's id, and how that ended if it has.
fn runs(status: &ContainerStatus) -> impl Iterator<Item = (&str, &str, Option<&ContainerStateTerminated>)> {
    [&status.last_state, &status.state].into_iter().flatten().filter_map(|state| {
        let end = state.terminated.as_ref();
        let id = end.map_or(state.running.as_ref().and(status.container_id.as_ref()), |end| end.container_id.as_ref());
        Some((status.name.as_str(), id?.as_str(), end))
    })
}

fn addresses(pod: &Pod) -> String {
    let ip = pod.status.iter().filter_map(|status| status.pod_ip.as_ref()).map(|ip| format!(" at {ip}"));
    let ports = ferrolet_linux::spec::port_mappings(pod).into_iter().filter(|port| port.host_port > 0);
    ip.chain(ports.map(|port| format!(", host port {}", port.host_port))).collect()
}

/// Puts a label before each whole line. Without one, bytes pass as they come.
struct Lines {
    label: Option<String>,
    partial: Vec<u8>,
}

impl Lines {
    fn add(&mut self, bytes: &[u8]) -> Vec<u8> {
        if self.label.is_none() {
            return bytes.into();
        }
        let mut whole = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.partial.extend(piece);
            if piece.ends_with(b"\n") || self.partial.len() >= LONGEST_LINE {
                whole.extend(self.finish());
            }
        }
        whole
    }

    fn finish(&mut self) -> Vec<u8> {
        match (&self.label, std::mem::take(&mut self.partial)) {
            (Some(label), line) if !line.is_empty() => {
                [label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(&line), b"\n"].concat()
            }
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_lines_are_labelled() {
        for (label, expected) in [(Some("> "), ["", "> ab\n> \n", "> c\n"]), (None, ["a", "b\n\nc", ""])] {
            let mut lines = Lines { label: label.map(String::from), partial: Vec::new() };
            assert_eq!([lines.add(b"a"), lines.add(b"b\n\nc"), lines.finish()], expected.map(str::as_bytes));
        }
    }
}
