//! A node that is a virtual machine, with its own kernel, systemd, cgroup v2 and containerd 2.
//!
//! QEMU runs in the cluster's namespaces, on a tap device of its network, and throws away what the guest writes. The
//! guest's files are mounted there too, so that [`Cluster::path`] and the node's services work as they do without one.

mod image;
mod shell;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use self::image::Image;
pub(crate) use self::shell::{Shell, Unit, quote};
use crate::control_plane::API_PORT;
use crate::object::merge;
use crate::wait::{allow_for_emulation, eventually, until};
use crate::{AGENT_CONFIG, CONTAINERD, Cluster, MANIFESTS, NODE_IP};

/// The guest's address. The control plane has [`NODE_IP`].
pub const GUEST_IP: &str = "10.99.0.2";
/// Where the guest has the agent's package.
pub const GUEST_PACKAGE: &str = "/var/tmp/ferrolet.deb";
/// Where the cluster sees the guest's files.
const FILES: &str = "/run/guest";
const JOIN_TOKEN: &str = "tstbed.0123456789abcdef";

pub(crate) struct Guest {
    pub(crate) shell: Shell,
    image: Image,
}

impl Guest {
    /// The cluster's path for a file of the guest.
    pub(crate) fn file(&self, in_guest: &str) -> String {
        format!("{FILES}/{}", in_guest.trim_start_matches('/'))
    }
}

impl Cluster {
    /// A cluster whose node is a guest that has installed `package`, switched to it, and joined with kubeadm.
    pub fn up_with_guest(package: &Path) -> Result<Self> {
        allow_for_emulation();
        let mut cluster = Self::up()?;
        cluster.service(CONTAINERD).stop()?;
        let image = Image::ensure(&cluster.tool("kubelet"), &cluster.tool("kubeadm"))?;
        cluster.boot(&image)?;
        cluster.welcome_joiners()?;
        fs::create_dir(cluster.path(FILES))?;

        cluster.guest = Some(Guest { shell: Shell(cluster.network()), image });
        cluster.service("qemu").wait_until("the guest to boot", || cluster.boot_id().map(|_| true))?;
        cluster.mount_files()?;
        cluster.forward_registry()?;
        cluster.write(GUEST_PACKAGE, fs::read(package).with_context(|| package.display().to_string())?)?;
        cluster.in_guest(&format!("dpkg --install {GUEST_PACKAGE}; ferrolet-switch on; systemctl enable kubelet"))?;
        cluster.join()?;
        Ok(cluster)
    }

    /// Whether the node is a guest.
    pub fn has_guest(&self) -> bool {
        self.guest.is_some()
    }

    /// Runs a shell script as the guest's root, requires every command to succeed, and gives what it printed, trimmed.
    pub fn in_guest(&self, script: &str) -> Result<String> {
        Ok(self.the_guest()?.shell.run(script)?.trim().to_owned())
    }

    /// Runs `kubeadm join` in the guest.
    pub fn join(&self) -> Result<()> {
        self.restore_pod_network()?;
        self.wait_for_containerd()?;
        let trust = "--discovery-token-unsafe-skip-ca-verification";
        self.in_guest(&format!("kubeadm join {NODE_IP}:{API_PORT} --token={JOIN_TOKEN} {trust}")).map(drop)
    }

    /// Asks the guest to reboot, calls `meanwhile`, and waits until the guest is back.
    pub fn reboot<T>(&self, meanwhile: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.boot_id()?;
        self.in_guest("systemctl reboot")?;
        let outcome = meanwhile();
        until("the guest to reboot", || Ok(self.boot_id()? != before))?;
        self.mount_files()?;
        outcome
    }

    /// Restarts the guest's kubelet unit with this configuration and these flags, on the package's agent or the stock one.
    pub(crate) fn launch_in_guest(&self, is_stock: bool, config: Value, flags: &[String]) -> Result<()> {
        let real = json!({"cgroupDriver": "systemd", "rotateCertificates": true, "oomScoreAdj": null, "maxPods": null});
        fs::create_dir_all(self.path(MANIFESTS))?;
        self.write(AGENT_CONFIG, format!("{:#}\n", merge(config, real)))?;
        self.write("/etc/default/kubelet", format!("KUBELET_EXTRA_ARGS={}\n", flags.join(" ")))?;
        let switch = if is_stock { "off" } else { "on" };
        self.in_guest(&format!("systemctl stop kubelet; ferrolet-switch {switch}; systemctl start kubelet")).map(drop)
    }

    fn boot(&self, image: &Image) -> Result<()> {
        let (tree, disk) = (image.tree.display(), image.disk.display());
        // The kernel has NVMe built in, so it needs no initial RAM disk. Newer CPUs' ways to copy memory are slow to
        // emulate, and so is clearing it.
        let machine = format!(
            "-L {tree}/usr/share/qemu -L {tree}/usr/share/seabios -nodefaults -display none -serial stdio
            -machine q35 -accel tcg -cpu Nehalem -smp 1 -m 2048 -device virtio-rng-pci
            -snapshot -drive file={disk},format=raw,if=none,id=root -device nvme,drive=root,serial=root
            -netdev tap,id=net,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=net,romfile=
            -kernel {tree}/vmlinuz -append"
        );
        let kernel = "root=/dev/nvme0n1 rw rootwait console=ttyS0 net.ifnames=0 mitigations=off quiet \
                      init_on_alloc=0 transparent_hugepage=never audit=0 preempt=none \
                      systemd.default_timeout_start_sec=600";
        let arguments = machine.split_whitespace().chain([kernel]).map(Into::into);
        let qemu = self.service("qemu");
        qemu.launch(image.program("qemu-system-x86_64").into_iter().chain(arguments))?;
        let ip = |words: &str| self.run(self.command("busybox").arg("ip").args(words.split(' ')));
        qemu.wait_until("the tap device", || ip("link set tap0 master eth0 up").map(|_| true))?;
        ip(&format!("route add 10.244.0.0/16 via {GUEST_IP}")).map(drop)
    }

    /// Gives the cluster what `kubeadm init` leaves for `kubeadm join`.
    fn welcome_joiners(&self) -> Result<()> {
        let api = json!({"apiVersion": "kubeadm.k8s.io/v1beta4"});
        let init = json!({
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": NODE_IP},
            "bootstrapTokens": [{"token": JOIN_TOKEN}],
        });
        let version = self.api().get("/version")?["gitVersion"].clone();
        let cluster = json!({"kind": "ClusterConfiguration", "kubernetesVersion": version});
        self.write("/run/kubeadm.yaml", format!("{}\n---\n{}\n", merge(api.clone(), init), merge(api, cluster)))?;
        for phase in [["upload-config", "all"].as_slice(), &["bootstrap-token"]] {
            self.run(self.command("kubeadm").args(["init", "phase"]).args(phase).arg("--config=/run/kubeadm.yaml"))?;
        }
        Ok(())
    }

    /// The built-in runtime speaks plain HTTP only to the loopback interface.
    fn forward_registry(&self) -> Result<()> {
        let socket = "[Socket]\nListenStream=127.0.0.1:5000\n[Install]\nWantedBy=sockets.target\n";
        let service = format!("[Service]\nExecStart=/usr/lib/systemd/systemd-socket-proxyd {NODE_IP}:5000\n");
        self.write("/etc/systemd/system/registry.socket", socket)?;
        self.write("/etc/systemd/system/registry.service", service)?;
        self.in_guest("systemctl enable --now registry.socket").map(drop)
    }

    fn mount_files(&self) -> Result<()> {
        // Nothing is cached, and links are followed by the guest: an absolute one would otherwise lead to the host.
        let arguments = format!(
            "-f {GUEST_IP}:/ {FILES} -o directport=22,follow_symlinks,direct_io,no_readahead,sshfs_sync,dir_cache=no \
             -o attr_timeout=0,entry_timeout=0,negative_timeout=0"
        );
        let command = self.the_guest()?.image.program("sshfs").into_iter();
        self.service("guest-files").launch(command.chain(arguments.split(' ').map(Into::into)))?;

        eventually("the guest's files", || Ok(fs::metadata(self.path("/proc/uptime"))?)).map(drop)
    }

    fn boot_id(&self) -> Result<String> {
        // A guest that restarts in the middle never answers.
        self.the_guest()?.shell.run_within(Duration::from_secs(20), "cat /proc/sys/kernel/random/boot_id")
    }

    fn the_guest(&self) -> Result<&Guest> {
        self.guest.as_ref().context("the node is not a guest")
    }
}
