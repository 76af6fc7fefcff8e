//! What a case works with: the cluster, a namespace of its own, and a directory shared with its pods.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use ferrolet_testbed::{AGENT, Agent, Api, Cluster, MANIFESTS, Output, Watch};

use super::*;

pub struct Test<'a> {
    pub cluster: &'a Cluster,
    pub api: &'a Api,
    /// The agent under test.
    pub agent: &'a Agent,
    /// Also the name for anything of the case's that has no namespace.
    pub namespace: String,
}

/// The case as a whole.
impl<'a> Test<'a> {
    pub(super) fn begin(cluster: &'a Cluster, agent: &'a Agent, name: &str) -> Result<Self> {
        let spelled: String = name.replace("::", "-").replace('_', "-").chars().take(63).collect();
        let test = Self { cluster, api: cluster.api(), agent, namespace: spelled.trim_end_matches('-').to_owned() };
        test.api.create_namespace(&test.namespace)?;
        fs::create_dir_all(cluster.path(&test.shared("")))?;
        Ok(test)
    }

    /// Deletes the case's pods, which makes every case a test of deletion too.
    pub(super) fn end(&self) -> Result<()> {
        until("the case's pods to be gone", || {
            let pods = self.api.list(&self.path("pods"))?;
            if pods
                .iter()
                .any(|pod| pod["metadata"]["deletionGracePeriodSeconds"].as_u64().is_none_or(|grace| grace > 1))
            {
                self.api.delete(&self.path("pods?gracePeriodSeconds=1"))?;
            }
            Ok(pods.is_empty())
        })
    }

    /// The case's last events, and the agent's last words about it.
    pub(super) fn evidence(&self) -> String {
        let mut evidence = String::new();
        let events = self.api.list(&self.path("events")).unwrap_or_default();
        for event in &events[events.len().saturating_sub(20)..] {
            let [object, reason, message] =
                [&event["involvedObject"]["name"], &event["reason"], &event["message"]].map(text);
            writeln!(evidence, "event: {object}: {reason}: {message}").ok();
        }
        let log = self.cluster.service(AGENT).log();
        let lines: Vec<_> = log.lines().filter(|line| line.contains(&self.namespace)).collect();
        for line in &lines[lines.len().saturating_sub(8)..] {
            writeln!(evidence, "agent: {line}").ok();
        }
        evidence
    }
}

/// Objects.
impl Test<'_> {
    /// The API path of something in the case's namespace, such as `pods/web`.
    pub fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.namespace)
    }

    /// Creates an object of the core group.
    pub fn add(&self, resource: &str, name: &str, fields: Value) -> Result<Value> {
        self.api.create(&self.path(resource), &merge(json!({"metadata": {"name": name}}), fields))
    }

    pub fn create(&self, name: &str, spec: Value) -> Result<Value> {
        self.api.create(&self.path("pods"), &pod(name, spec))
    }

    /// Creates a pod, and waits until it is ready.
    pub fn start(&self, name: &str, spec: Value) -> Result<Value> {
        self.create(name, spec)?;
        self.wait_ready(name)
    }

    pub fn get(&self, name: &str) -> Result<Value> {
        self.api.get(&self.pod_path(name))
    }

    /// Patches a pod, or a subresource such as `web/status`.
    pub fn patch(&self, name: &str, patch: Value) -> Result<Value> {
        self.api.patch(&self.pod_path(name), &patch)
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        self.api.delete(&self.pod_path(name))
    }

    pub fn delete_within(&self, name: &str, grace_seconds: u32) -> Result<()> {
        self.api.delete(&format!("{}?gracePeriodSeconds={grace_seconds}", self.pod_path(name)))
    }

    pub fn watch(&self) -> Result<Watch> {
        self.api.watch(&self.path("pods"))
    }

    /// Writes the manifest of a static pod in the case's namespace, and gives its mirror pod's name.
    pub fn write_manifest(&self, file: &str, name: &str, spec: Value) -> Result<String> {
        let manifest =
            merge(pod(name, spec), json!({"metadata": {"namespace": self.namespace}, "spec": {"nodeName": null}}));
        // Renamed into place, so that the agent never reads half of it.
        let draft = format!("{MANIFESTS}/.{}", self.namespace);
        self.cluster.write(&draft, manifest.to_string())?;
        fs::rename(self.cluster.path(&draft), self.cluster.path(&self.manifest_path(file)))?;
        Ok(format!("{name}-{NODE}"))
    }

    pub fn manifest_path(&self, file: &str) -> String {
        format!("{MANIFESTS}/{}-{file}", self.namespace)
    }

    fn pod_path(&self, name: &str) -> String {
        self.path(&format!("pods/{name}"))
    }
}

/// Waiting.
impl Test<'_> {
    pub fn wait(&self, name: &str, what: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        self.api.wait_for(&self.pod_path(name), what, test)
    }

    pub fn wait_ready(&self, name: &str) -> Result<Value> {
        self.wait(name, "ready", ready)
    }

    pub fn wait_phase(&self, name: &str, wanted: &str) -> Result<Value> {
        self.wait(name, wanted, phase(wanted))
    }

    /// The message with which `main` waits for one of `reasons`.
    pub fn wait_stuck(&self, name: &str, reasons: &[&str]) -> Result<String> {
        let waiting = |pod: &Value| main_of(pod)["state"]["waiting"].clone();
        let pod = self.wait(name, &reasons.join(" or "), |pod| reasons.contains(&text(&waiting(pod)["reason"])))?;
        Ok(text(&waiting(&pod)["message"]).to_owned())
    }

    pub fn wait_gone(&self, name: &str) -> Result<()> {
        self.api.wait_gone(&self.pod_path(name))
    }

    /// Waits until the pod has no process left, not even its sandbox's.
    pub fn wait_stopped(&self, pod: &Value) -> Result<()> {
        until("the pod's processes to end", || Ok(self.runtime_tasks(pod)?.is_empty()))
    }

    pub fn wait_directory_gone(&self, pod: &Value) -> Result<()> {
        let directory = format!("/var/lib/kubelet/pods/{}", uid(pod));
        until(&format!("{directory} to go"), || Ok(!self.cluster.path(&directory).exists()))
    }

    pub fn events(&self, name: &str) -> Result<Vec<Value>> {
        self.api.list(&self.path(&format!("events?fieldSelector=involvedObject.name={name}")))
    }

    /// An event about a pod that has `reason`, and `part` in its message.
    pub fn wait_event(&self, name: &str, reason: &str, part: &str) -> Result<Value> {
        eventually(&format!("a {reason} event about {name} that says {part:?}"), || {
            let matches = |event: &Value| event["reason"] == reason && text(&event["message"]).contains(part);
            self.events(name)?.into_iter().find(matches).context("there is none")
        })
    }

    pub fn wait_node(&self, what: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        self.api.wait_for(NODE_PATH, what, test)
    }

    /// Runs a new pod from start to deletion. By then a restarted agent has looked at the older pods too.
    pub fn let_the_agent_work(&self) -> Result<()> {
        self.start("passer-by", json!({}))?;
        self.delete_within("passer-by", 1)?;
        self.wait_gone("passer-by")
    }
}

/// Looking into containers.
impl Test<'_> {
    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.cluster.kubectl(&[&["--namespace", &self.namespace], arguments].concat())
    }

    /// Runs `kubectl` with `input`, to whatever end.
    pub fn try_kubectl(&self, arguments: &[&str], input: &str) -> Result<Output> {
        self.cluster
            .output(self.cluster.command("kubectl").args(["--namespace", &self.namespace]).args(arguments), input)
    }

    /// What `script` prints in the pod's `main` container.
    pub fn exec(&self, name: &str, script: &str) -> Result<String> {
        Ok(self.kubectl(&["exec", name, "--container=main", "--", "sh", "-c", script])?.trim().to_owned())
    }

    /// A pod's log, with options such as `container=main&tailLines=2`.
    pub fn logs(&self, name: &str, query: &str) -> Result<String> {
        self.api.text(&format!("{}/log?{query}", self.pod_path(name)))
    }

    /// Waits until the log is exactly `expected`.
    pub fn wait_logs(&self, name: &str, query: &str, expected: &str) -> Result<()> {
        eventually(&format!("{name} to log {expected:?}"), || {
            let log = self.logs(name, query)?;
            ensure!(log == expected, "it logged {log:?}");
            Ok(())
        })
    }

    /// What `main` prints in a pod that runs once and succeeds.
    pub fn output(&self, name: &str, spec: Value) -> Result<String> {
        self.create(name, once(spec))?;
        let pod = self.wait(name, "ended", |pod| phase("Succeeded")(pod) || phase("Failed")(pod))?;
        let log = self.logs(name, "container=main");
        ensure!(phase("Succeeded")(&pod), "{name} failed with {} and logged {log:?}", pod["status"]);
        Ok(log?.trim().to_owned())
    }

    pub fn has_cgroup_v2(&self) -> bool {
        self.cluster.path("/sys/fs/cgroup/cgroup.controllers").exists()
    }

    /// The directory of the pod's cgroup on the node, for one controller.
    pub fn pod_cgroup(&self, pod: &Value, controller: &str) -> String {
        let class = text(&pod["status"]["qosClass"]).to_lowercase().replace("guaranteed", "");
        if self.cluster.has_guest() {
            let parent = format!("kubepods-{class}");
            let parent = parent.trim_end_matches('-');
            let between = if class.is_empty() { String::new() } else { format!("{parent}.slice/") };
            return format!("/sys/fs/cgroup/kubepods.slice/{between}{parent}-pod{}.slice", uid(pod).replace('-', "_"));
        }
        let hierarchy = Path::new("/sys/fs/cgroup").join(if self.has_cgroup_v2() { "" } else { controller });
        hierarchy.join("kubepods").join(class).join(format!("pod{}", uid(pod))).display().to_string()
    }
}

/// The directory that a case shares with its containers, so that each can wait for the other.
impl Test<'_> {
    /// The same spec, with the directory at `/out` in every container.
    pub fn sharing(&self, mut spec: Value) -> Value {
        let append = |list: &mut Value, item: Value| *list = items(list).iter().cloned().chain([item]).collect();
        append(&mut spec["volumes"], json!({"name": "out", "hostPath": {"path": self.shared("")}}));
        for list in ["initContainers", "containers"] {
            for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
                append(&mut container["volumeMounts"], json!({"name": "out", "mountPath": "/out"}));
            }
        }
        spec
    }

    /// The path on the node of a file in the directory.
    pub fn shared(&self, file: &str) -> String {
        format!("/run/shared/{}/{file}", self.namespace)
    }

    pub fn give(&self, file: &str) -> Result<()> {
        self.cluster.write(&self.shared(file), "")
    }

    pub fn take(&self, file: &str) -> Result<()> {
        Ok(fs::remove_file(self.cluster.path(&self.shared(file)))?)
    }

    /// The lines of a file, and none if it does not exist.
    pub fn lines(&self, file: &str) -> Vec<String> {
        self.cluster.read(&self.shared(file)).unwrap_or_default().lines().map(String::from).collect()
    }

    pub fn wait_lines(&self, file: &str, count: usize) -> Result<()> {
        until(&format!("{count} lines in /out/{file}"), || Ok(self.lines(file).len() >= count))
    }

    /// Waits until a file has grown by `count` lines from now.
    pub fn wait_more_lines(&self, file: &str, count: usize) -> Result<()> {
        self.wait_lines(file, self.lines(file).len() + count)
    }
}
