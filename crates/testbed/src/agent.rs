//! The node's agent: any program that takes a kubelet's flags and configuration file.

use std::ffi::OsString;
use std::path::{self, Path};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::object::{merge, ready};
use crate::{AGENT, AGENT_CONFIG, AGENT_PORT, CA_FILE, Cluster, MANIFESTS, NODE, NODE_IP, NODE_PATH, Runtime};

const BUILTIN_FLAG: &str = "--container-runtime-endpoint=builtin";

/// An agent program, with the configuration and flags to start it with.
#[derive(Clone, Debug)]
pub struct Agent {
    program: OsString,
    config: Value,
    flags: Vec<String>,
}

impl Agent {
    /// The Kubernetes project's kubelet.
    pub fn stock() -> Self {
        Self { program: "kubelet".into(), config: base_config(), flags: Vec::new() }
    }

    /// The program at `path`, or the stock kubelet for the word `stock`.
    pub fn at(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path == Path::new("stock") {
            return Ok(Self::stock());
        }
        ensure!(path.is_file(), "there is no agent at {}", path.display());
        Ok(Self { program: path::absolute(path)?.into(), ..Self::stock() })
    }

    /// Whether this is the stock kubelet.
    pub fn is_stock(&self) -> bool {
        self.program == Self::stock().program
    }

    /// The program, for commands other than a kubelet's.
    pub fn program(&self) -> &Path {
        Path::new(&self.program)
    }

    /// The same agent with these `KubeletConfiguration` fields merged in. A null removes a field.
    pub fn with_config(&self, fields: Value) -> Self {
        Self { config: merge(self.config.clone(), fields), ..self.clone() }
    }

    /// The same agent on this runtime.
    pub fn on(&self, runtime: Runtime) -> Self {
        let others = self.flags.iter().filter(|flag| *flag != BUILTIN_FLAG).cloned();
        Self {
            flags: others.chain((runtime == Runtime::Builtin).then(|| BUILTIN_FLAG.into())).collect(),
            ..self.clone()
        }
    }

    /// What runs its containers.
    pub fn runtime(&self) -> Runtime {
        if self.flags.iter().any(|flag| flag == BUILTIN_FLAG) { Runtime::Builtin } else { Runtime::Containerd }
    }

    /// The same agent with one more flag.
    pub fn with_flag(&self, flag: &str) -> Self {
        Self { flags: [self.flags.as_slice(), &[flag.to_owned()]].concat(), ..self.clone() }
    }
}

impl Cluster {
    /// Stops the current agent, starts this one, and waits until it answers and the node is Ready.
    pub fn start_agent(&self, agent: &Agent) -> Result<()> {
        self.launch_agent(agent)?;
        let client = self.https(AGENT_PORT)?;
        self.service(AGENT).wait_until("the agent to answer and the node to be Ready", || {
            Ok(client.get("/healthz")?.status == 200 && ready(&self.api().get(NODE_PATH)?))
        })
    }

    /// Stops the current agent and starts this one, without waiting for it.
    pub fn launch_agent(&self, agent: &Agent) -> Result<()> {
        if self.has_guest() {
            return self.launch_in_guest(agent.is_stock(), agent.config.clone(), &agent.flags);
        }
        let service = self.service(AGENT);
        service.stop()?;
        std::fs::create_dir_all(self.path(MANIFESTS))?;
        self.write(AGENT_CONFIG, format!("{:#}\n", agent.config))?;
        let usual = [
            format!("--config={AGENT_CONFIG}"),
            format!("--kubeconfig={}", self.node_kubeconfig(NODE)?),
            format!("--node-ip={NODE_IP}"),
        ];
        let flags = usual.iter().chain(&agent.flags).map(OsString::from);
        service.launch([agent.program.clone()].into_iter().chain(flags))
    }
}

fn base_config() -> Value {
    json!({
        // What kubeadm writes.
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true, "cacheTTL": "0s"},
            "x509": {"clientCAFile": CA_FILE},
        },
        "authorization": {"mode": "Webhook"},
        "clusterDNS": ["10.96.0.10"],
        "clusterDomain": "cluster.local",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "healthzBindAddress": "127.0.0.1",
        "healthzPort": 10248,
        "staticPodPath": MANIFESTS,
        "syncFrequency": "0s",
        // For a node with no systemd, perhaps no CAP_SYS_RESOURCE, and a disk and swap that are the host's.
        "cgroupDriver": "cgroupfs",
        "oomScoreAdj": 0,
        "failSwapOn": false,
        "maxPods": 1200,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    })
}
