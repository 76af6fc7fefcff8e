//! What differs between the two runtimes: which cases run, and how to see what the runtime holds.

use ferrolet_testbed::Runtime;

use super::*;

const SWAPS: &str = "hands the node's pods to the stock kubelet";

/// The beginnings of the names of the cases that make no sense on the built-in runtime, and why.
const NEED_CONTAINERD: &[(&str, &str)] = &[
    ("certificates::a_token_is_enough_to_join", SWAPS),
    ("cpus::assignments_survive", SWAPS),
    ("csi::mounts_outlive", SWAPS),
    ("csi::mounts_outlive", SWAPS),
    ("devices::assignments_outlive", SWAPS),
    ("doctor::", SWAPS),
    ("dra::claims_outlive", SWAPS),
    ("guest::machine::kubeadm_", "uses kubeadm's default runtime"),
    ("guest::systemd::removing_", SWAPS),
    ("guest::systemd::switch_", SWAPS),
    ("network::iptables_has", SWAPS),
    ("outages::hung_runtime", "freezes containerd"),
    ("outages::runtime_crash", "kills containerd"),
    ("runtimes::", "compares with containerd"),
    ("stats::figures_agree", SWAPS),
    ("swap::", SWAPS),
];

/// Of the cases that run alone, those that tell most about the built-in runtime.
const SAMPLE: &[&str] = &["builtin::", "chaos::", "housekeeping::", "outages::missing_pod_network", "restart::"];
/// Areas that never use the node's runtime.
const APART: &[&str] = &["fleet::", "run::", "virtual_nodes::"];

impl Case {
    fn is_among(&self, starts: &[&str]) -> bool {
        starts.iter().any(|start| self.name().starts_with(start))
    }

    pub(super) fn is_in_sample(&self) -> bool {
        self.is_among(SAMPLE) || !self.alone && !self.is_among(APART)
    }

    /// Why the case cannot run on this runtime, if it cannot.
    pub(super) fn obstacle(&self, runtime: Runtime) -> Option<&'static str> {
        match runtime {
            Runtime::Containerd => self.is_among(&["builtin::"]).then_some("needs the built-in runtime"),
            Runtime::Builtin => NEED_CONTAINERD.iter().find(|(start, _)| self.is_among(&[start])).map(|(_, why)| *why),
        }
    }
}

/// Looking into the runtime.
impl Test<'_> {
    pub fn is_builtin(&self) -> bool {
        self.agent.runtime() == Runtime::Builtin
    }

    /// How the runtime's version and its containers' IDs begin.
    pub fn runtime_scheme(&self) -> &'static str {
        if self.is_builtin() { "ferrolet://" } else { "containerd://" }
    }

    /// The ID of `main`, as the runtime knows it.
    pub fn container_id<'a>(&self, pod: &'a Value) -> &'a str {
        text(&main_of(pod)["containerID"]).trim_start_matches(self.runtime_scheme())
    }

    /// The name of the cgroup of a container or sandbox, within its pod's.
    pub fn runtime_cgroup(&self, id: &str) -> String {
        match (self.is_builtin(), self.cluster.has_guest()) {
            (true, true) => format!("ferrolet-{id}.scope"),
            (true, false) => format!("ferrolet-{id}"),
            (false, true) => format!("cri-containerd-{id}.scope"),
            (false, false) => id.into(),
        }
    }

    /// The IDs of the pod's containers and sandboxes in the runtime, running or not.
    pub fn runtime_containers(&self, pod: &Value) -> Result<Vec<String>> {
        let listed = match self.is_builtin() {
            true => self
                .cluster
                .shell(&format!("grep -las {} /var/lib/kubelet/builtin/*/*/record | cut -d/ -f7", uid(pod)))?,
            false => self.cluster.ctr(&[
                "containers",
                "list",
                "--quiet",
                &format!(r#"labels."io.kubernetes.pod.uid"=={}"#, uid(pod)),
            ])?,
        };
        Ok(listed.lines().map(String::from).collect())
    }

    /// Those of [`Self::runtime_containers`] that run. A sandbox of the built-in runtime does so without a process.
    pub fn runtime_tasks(&self, pod: &Value) -> Result<Vec<String>> {
        let live = "grep -rls --include=cgroup.procs . /sys/fs/cgroup/pids /sys/fs/cgroup/kubepods*
            ls /run/ferrolet/*/sandboxes/*/ready; true";
        let tasks = match self.is_builtin() {
            true => self.cluster.shell(&format!("exec 2>/dev/null; set +e; {live}"))?,
            false => self.cluster.ctr(&["tasks", "list", "--quiet"])?,
        };
        Ok(self.runtime_containers(pod)?.into_iter().filter(|id| tasks.contains(id)).collect())
    }

    /// Kills one of the pod's [`Self::runtime_tasks`] behind the agent's back.
    pub fn kill_task(&self, pod: &Value, id: &str) -> Result<()> {
        if !self.is_builtin() {
            return self.cluster.ctr(&["tasks", "kill", "--signal=SIGKILL", id]).map(drop);
        }
        let members = format!("{}/{}/cgroup.procs", self.pod_cgroup(pod, "memory"), self.runtime_cgroup(id));
        self.cluster.shell(&format!("kill -KILL $(cat {members}) || true")).map(drop)
    }

    pub fn holds_image(&self, image: &str) -> Result<bool> {
        let listed = match self.is_builtin() {
            true => self.cluster.run(self.cluster.command(self.agent.program()).arg("images"))?,
            false => self.cluster.ctr(&["images", "list", "--quiet"])?,
        };
        Ok(words(&listed).contains(&image))
    }
}
