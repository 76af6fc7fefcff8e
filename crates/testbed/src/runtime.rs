//! The container runtimes and the pod network.

use std::str::FromStr;

use anyhow::{Context, Result};
use serde_json::json;

use crate::images::PAUSE;
use crate::{CNI_CONFIG, CONTAINERD, Cluster};

/// What runs the node's containers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runtime {
    /// containerd, with runc.
    #[default]
    Containerd,
    /// ferrolet's own, with crun.
    Builtin,
}

impl Runtime {
    /// Its name on a command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::Builtin => "builtin",
        }
    }
}

impl FromStr for Runtime {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let named = [Self::Containerd, Self::Builtin].into_iter().find(|runtime| runtime.name() == name);
        named.context("the runtimes are containerd and builtin")
    }
}

pub(crate) fn start(cluster: &Cluster) -> Result<()> {
    cluster.restore_pod_network()?;
    let config = format!(
        r#"version = 2

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{PAUSE}"
  # Without CAP_SYS_RESOURCE, as in many containers and build machines, a process may not lower its OOM score.
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  # A loaded profile would stay in the host's kernel.
  disable_apparmor = true

[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/opt/cni/bin"
"#
    );
    cluster.write("/etc/containerd/config.toml", config)?;
    cluster.service(CONTAINERD).launch(["containerd"])?;
    cluster.wait_for_containerd()
}

impl Cluster {
    /// Puts the pod network's configuration in place, if it is missing or changed.
    pub fn restore_pod_network(&self) -> Result<()> {
        let addresses =
            json!({"type": "host-local", "ranges": [[{"subnet": "10.244.0.0/20"}]], "routes": [{"dst": "0.0.0.0/0"}]});
        let network = json!({
            "cniVersion": "0.4.0",
            "name": "testbed",
            "plugins": [
                {"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": addresses},
                {"type": "portmap", "capabilities": {"portMappings": true}},
            ],
        })
        .to_string();
        if self.read(CNI_CONFIG).is_ok_and(|present| present == network) {
            // containerd would reload it, and might catch it half written.
            return Ok(());
        }
        self.write(CNI_CONFIG, network)
    }

    /// Leaves only this runtime running, and lets it go on if it was frozen.
    pub fn use_runtime(&self, runtime: Runtime) -> Result<()> {
        let containerd = self.service(CONTAINERD);
        if runtime == Runtime::Builtin {
            self.signal_supervisor("CONT")?;
            return containerd.stop();
        }
        containerd.thaw()?;
        containerd.start()?;
        self.wait_for_containerd()
    }

    /// Sends a signal, such as `STOP`, to the supervisor of the agent's built-in runtime, if there is one just now.
    pub fn signal_supervisor(&self, signal: &str) -> Result<()> {
        let find = "grep -las '__supervis[e]./var/lib/kubelet/builtin' /proc/[0-9]*/cmdline | cut -d/ -f3";
        // A child that it has just forked looks the same, but leads no session.
        let leads = r#"[ "$(cut -d' ' -f6 /proc/$pid/stat)" = $pid ]"#;
        self.shell(&format!("for pid in $({find}); do {leads} && kill -{signal} $pid || true; done")).map(drop)
    }

    /// Runs a script where the agent runs, which is the guest if there is one.
    pub fn shell(&self, script: &str) -> Result<String> {
        if self.has_guest() { self.in_guest(script) } else { self.run(self.command("sh").args(["-c", script])) }
    }

    /// Waits until containerd answers.
    pub fn wait_for_containerd(&self) -> Result<()> {
        let listening = || self.path("/run/containerd/containerd.sock").exists();
        self.service(CONTAINERD).wait_until("containerd", || Ok(listening() && self.ctr(&["version"]).is_ok()))
    }

    /// Runs `ctr` in the containerd namespace that holds pods.
    pub fn ctr(&self, arguments: &[&str]) -> Result<String> {
        if self.has_guest() {
            let words: Vec<_> = arguments.iter().copied().map(crate::guest::quote).collect();
            return self.in_guest(&format!("ctr --namespace=k8s.io {} 2>/dev/null", words.join(" ")));
        }
        self.run(self.command("ctr").arg("--namespace=k8s.io").args(arguments))
    }
}
