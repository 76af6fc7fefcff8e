//! kubeadm makes a cluster whose control plane the agent runs as static pods, and removes it again.

use std::fs;

use ferrolet_testbed::images::REGISTRY;
use ferrolet_testbed::{AGENT, Cluster};

use crate::harness::*;

pub const CASES: &[Case] = &[case!(init_and_reset).alone().slow()];

/// What kubeadm's unit file passes, before the flags in `kubeadm-flags.env`.
const UNIT_FLAGS: &str = "--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
    --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml";

fn init_and_reset(t: &Test) -> Result<()> {
    let machine = &Cluster::without_control_plane()?;
    let agent = machine.service(AGENT);
    machine.use_runtime(t.agent.runtime())?;
    configure(machine)?;
    // The preflight checks load kernel modules, and the add-ons' images are not here.
    let init = "kubeadm init --config=/run/kubeadm.yaml --skip-phases=preflight,addon";
    let kubeadm = machine.service("kubeadm");
    kubeadm.launch(words(init))?;

    // With no systemd, kubeadm leaves it to us to start the kubelet.
    kubeadm.wait_until("kubeadm to wait for the kubelet", || Ok(kubeadm.log().contains("[wait-control-plane]")))?;
    let extra = if t.is_builtin() { "--container-runtime-endpoint=builtin" } else { "" };
    let unit = format!(". /var/lib/kubelet/kubeadm-flags.env; exec \"$0\" {UNIT_FLAGS} $KUBELET_KUBEADM_ARGS {extra}");
    agent.launch(["sh".as_ref(), "-c".as_ref(), unit.as_ref(), t.agent.program().as_os_str()])?;
    let ended = kubeadm.wait();
    let pod_logs = machine.output(machine.command("sh").args(["-c", "tail -n 3 /var/log/pods/*/*/*.log"]), "")?.stdout;
    ensure!(ended.ok().flatten().is_some_and(|status| status.success()), "{}{}{pod_logs}", kubeadm.log(), agent.log());
    assert_contains(&machine.read("/etc/kubernetes/kubelet.conf")?, "kubelet-client-current.pem");

    // kubeadm asks for a restart once it has pointed the kubeconfig at the certificate store.
    agent.stop()?;
    agent.start()?;
    machine.write("/run/pod.json", pod("first", json!({})).to_string())?;
    eventually("a pod to be accepted", || machine.kubectl(&["create", "--filename=/run/pod.json"]))?;
    eventually("the pod and the control plane to be ready", || {
        let pods: Value = machine.kubectl(&["get", "pods", "--all-namespaces", "--output=json"])?.parse()?;
        let is_well = |pod: &Value| ready(pod) && pod["status"]["containerStatuses"][0]["restartCount"] == 0;
        ensure!(items(&pods["items"]).iter().filter(|pod| is_well(pod)).count() == 5, "{}", agent.log());
        Ok(())
    })?;
    assert_eq!(machine.kubectl(&["exec", "first", "--", "hostname"])?.trim(), "first");
    assert_contains(&machine.kubectl(&["get", "nodes", "--no-headers"])?, "control-plane");

    agent.stop()?;
    if t.is_builtin() {
        machine.run(machine.command(t.agent.program()).args(["containers", "clear"]))?;
    }
    machine.run(machine.command("kubeadm").args(["reset", "--force"]))?;
    let left = if t.is_builtin() {
        machine.shell("ls /run/ferrolet")?
    } else {
        machine.ctr(&["containers", "list", "--quiet"])?
    };
    assert_eq!(left, "");
    assert_eq!(fs::read_dir(machine.path("/var/lib/kubelet"))?.count(), 0);
    Ok(())
}

/// Pushes the control plane's images, and writes kubeadm's configuration.
fn configure(machine: &Cluster) -> Result<()> {
    let version_of = |program: &str| {
        let output = machine.run(machine.command(program).arg("--version"))?;
        anyhow::Ok(words(output.lines().next().unwrap_or_default()).pop().unwrap_or_default().to_owned())
    };
    let (kubernetes, etcd) = (version_of("kube-apiserver")?, version_of("etcd")?);
    for program in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
        machine.push_program(&format!("{REGISTRY}/{program}:{kubernetes}"), program)?;
    }
    machine.push_program(&format!("{REGISTRY}/etcd:{etcd}"), "etcd")?;
    // The installed etcd may be older than the paths that kubeadm probes.
    let health = json!({"httpGet": {"path": "/health"}});
    let probes = json!({"name": "etcd", "startupProbe": health, "livenessProbe": health, "readinessProbe": health});
    machine.write("/run/patches/etcd.json", json!({"spec": {"containers": [probes]}}).to_string())?;

    let alone = json!({"extraArgs": [{"name": "leader-elect", "value": "false"}]});
    let documents = [
        json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": NODE_IP},
            "patches": {"directory": "/run/patches"},
        }),
        json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            "kubernetesVersion": kubernetes,
            "imageRepository": REGISTRY,
            "etcd": {"local": {"imageTag": etcd}},
            // On a busy machine they would lose their leases, and exit.
            "controllerManager": alone,
            "scheduler": alone,
        }),
        json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs",
            "oomScoreAdj": 0,
            "failSwapOn": false,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }),
    ];
    machine.write("/run/kubeadm.yaml", documents.map(|document| format!("{document:#}\n")).join("---\n"))
}
