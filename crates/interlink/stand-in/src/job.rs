//! One pod as processes of this machine.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::http::Reply;

const NOT_RUN: i32 = 127;

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["spec"]["initContainers"]).iter().chain(items(&pod["spec"]["containers"]))
}

fn volume<'a>(pod: &'a Value, mount: &Value) -> &'a Value {
    items(&pod["spec"]["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap_or(&Value::Null)
}

/// The plugin's list in which the files of a mount travel, and the name of their object.
pub(crate) fn carried<'a>(pod: &'a Value, mount: &Value) -> Option<(&'static str, &'a Value)> {
    let volume = volume(pod, mount);
    let kinds = [
        ("configMap", "configMaps", &volume["configMap"]["name"]),
        ("secret", "secrets", &volume["secret"]["secretName"]),
        ("projected", "projectedvolumemaps", &volume["name"]),
    ];
    // The Slurm plugin needs a default mode.
    kinds.into_iter().find(|(kind, ..)| volume[kind]["defaultMode"].is_number()).map(|(_, list, name)| (list, name))
}

pub(crate) struct Job {
    steps: Vec<Step>,
    init_count: usize,
    _directory: TempDir,
}

struct Step {
    name: Value,
    command: Command,
    log: PathBuf,
    /// Shared with those who follow its log.
    child: Arc<Mutex<Option<Child>>>,
    started: Option<Timestamp>,
    ended: Option<(i32, Timestamp)>,
}

impl Job {
    /// `entries` holds the objects of each container.
    pub(crate) fn new(pod: &Value, entries: &[Value]) -> io::Result<Self> {
        let directory = TempDir::new()?;
        let step =
            |(index, (container, entry))| Step::new(pod, container, entry, directory.path().join(format!("{index}")));
        let steps = containers(pod).zip(entries).enumerate().map(step).collect::<io::Result<_>>()?;
        Ok(Self { steps, init_count: items(&pod["spec"]["initContainers"]).len(), _directory: directory })
    }

    /// Notes exits, and starts what is next.
    pub(crate) fn advance(&mut self, held: bool) {
        if held && self.steps.iter().all(|step| step.started.is_none()) {
            return;
        }
        let (init, regular) = self.steps.split_at_mut(self.init_count);
        if init.iter_mut().all(|step| step.advance() == Some(0)) {
            regular.iter_mut().for_each(|step| _ = step.advance());
        }
    }

    pub(crate) fn finish(&mut self, code: i32) {
        for step in self.steps.iter_mut().filter(|step| step.started.is_some()) {
            step.kill();
            step.ended.get_or_insert((code, Timestamp::now()));
        }
    }

    pub(crate) fn state(&self, name: &Value, with_times: bool) -> Value {
        let Some(step) = self.steps.iter().find(|step| step.name == *name) else { return json!({}) };
        let time = |time: Timestamp| with_times.then(|| format!("{time:.0}"));
        match (step.started, step.ended) {
            (None, _) => json!({"waiting": {}}),
            (Some(started), None) => json!({"running": {"startedAt": time(started)}}),
            (Some(started), Some((code, finished))) => {
                json!({"terminated": {"exitCode": code, "startedAt": time(started), "finishedAt": time(finished)}})
            }
        }
    }

    pub(crate) fn log(&self, name: &Value, tail: Option<usize>, follow: bool) -> Option<Reply> {
        let step = self.steps.iter().find(|step| step.name == *name)?;
        let (mut file, child) = (File::open(&step.log).ok()?, step.child.clone());
        let mut read = move || {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map(|_| bytes).ok()
        };
        let written = String::from_utf8_lossy(&read()?).into_owned();
        let lines: Vec<_> = written.split_inclusive('\n').collect();
        let more = std::iter::from_fn(move || {
            thread::sleep(Duration::from_millis(20));
            let running = child.lock().as_mut().is_some_and(is_running);
            read().filter(|bytes| running || !bytes.is_empty())
        });
        let text = lines[lines.len().saturating_sub(tail.unwrap_or(usize::MAX))..].concat();
        Some(Reply { code: 200, text, more: follow.then(|| Box::new(more) as _) })
    }
}

fn is_running(child: &mut Child) -> bool {
    matches!(child.try_wait(), Ok(None))
}

impl Step {
    fn new(pod: &Value, container: &Value, entry: &Value, root: PathBuf) -> io::Result<Self> {
        let complaint = |what: &str| io::Error::other(format!("container {}: {what}", container["name"]));
        let env = items(&container["env"]);
        if !container["envFrom"].is_null() || env.iter().any(|variable| !variable["valueFrom"].is_null()) {
            return Err(complaint("its variables are not spelled out"));
        }
        fs::create_dir(&root)?;
        for mount in items(&container["volumeMounts"]) {
            let place = root.join(text(&mount["mountPath"]).trim_start_matches('/'));
            fs::create_dir_all(&place)?;
            if ["emptyDir", "hostPath"].iter().any(|kind| volume(pod, mount)[kind].is_object()) {
                continue;
            }
            let (list, name) =
                carried(pod, mount).ok_or_else(|| complaint("a volume has an unknown kind or no mode"))?;
            let object = items(&entry[list]).iter().find(|object| object["metadata"]["name"] == *name);
            let data = object
                .and_then(|object| object["data"].as_object())
                .ok_or_else(|| complaint("a volume has no data"))?;
            for (key, value) in data {
                let (file, value) = (place.join(key), text(value));
                let content = if list == "secrets" { BASE64_STANDARD.decode(value) } else { Ok(value.into()) };
                fs::create_dir_all(file.parent().unwrap_or(&place))?;
                fs::write(file, content.map_err(io::Error::other)?)?;
            }
        }

        let mut words = items(&container["command"]).iter().chain(items(&container["args"])).map(text);
        let mut command = Command::new(words.next().unwrap_or_default());
        let log = root.with_extension("log");
        let output = File::create(&log)?;
        command
            .args(words)
            .current_dir(&root)
            .process_group(0)
            .stdin(Stdio::null())
            .stderr(output.try_clone()?)
            .stdout(output);
        command.env("ROOT", &root).envs(env.iter().map(|variable| (text(&variable["name"]), text(&variable["value"]))));
        Ok(Self { name: container["name"].clone(), command, log, child: Arc::default(), started: None, ended: None })
    }

    /// Starts it if need be, and gives its exit code once there is one.
    fn advance(&mut self) -> Option<i32> {
        let mut child = self.child.lock();
        if self.started.is_none() {
            (self.started, *child) = (Some(Timestamp::now()), self.command.spawn().ok());
        }
        let code = match &mut *child {
            Some(child) => child.try_wait().ok()??.code().unwrap_or(137),
            None => NOT_RUN,
        };
        Some(self.ended.get_or_insert((code, Timestamp::now())).0)
    }

    fn kill(&self) {
        // Until the child is waited for, its id cannot have passed to another process.
        if let Some(mut child) = self.child.lock().take()
            && is_running(&mut child)
        {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.wait();
        }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.kill();
    }
}
