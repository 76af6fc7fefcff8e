# Turns a fresh Debian tree into a machine that waits for `kubeadm join`, and packs it as a disk.
# Arguments: the tree, the disk to make, the kubelet, kubeadm, the guest's name and address, and the cluster's address.
set -eu
disk=$2 name=$5 address=$6 cluster=$7
cd "$1"
units=etc/systemd/system

put() {
    mkdir -p "$(dirname "$1")"
    rm -f "$1"
    cat >"$1"
}

install "$3" usr/bin/kubelet
install "$4" usr/bin/kubeadm
echo "$name" | put etc/hostname
printf '127.0.0.1 localhost\n%s %s\n' "$address" "$name" | put etc/hosts
echo 'nameserver 10.99.0.53' | put etc/resolv.conf
echo 'net.ipv4.ip_forward = 1' | put etc/sysctl.d/kubernetes.conf
echo virtio_net | put etc/modules-load.d/testbed.conf
rm -f usr/sbin/policy-rc.d var/cache/apt/archives/*.deb

# The units of Kubernetes' own kubelet and kubeadm packages, setting for setting.
put usr/lib/systemd/system/kubelet.service <<'END'
[Unit]
Wants=network-online.target
After=network-online.target
[Service]
ExecStart=/usr/bin/kubelet
Restart=always
StartLimitInterval=0
RestartSec=10
[Install]
WantedBy=multi-user.target
END
put usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf <<'END'
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
END

put etc/containerd/config.toml <<'END'
version = 3
[plugins."io.containerd.cri.v1.images"]
  pinned_images = { sandbox = "localhost:5000/pause:1" }
  registry = { config_path = "/etc/containerd/certs.d" }
[plugins."io.containerd.cri.v1.runtime"]
  cni = { bin_dirs = ["/usr/lib/cni"] }
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = { SystemdCgroup = true }
END
echo "server = \"http://$cluster:5000\"" | put etc/containerd/certs.d/localhost:5000/hosts.toml

# A shell and a file server for the tests, with no login: only the private cluster's network reaches the guest.
put $units/testbed.service <<END
[Unit]
Wants=network.target network-online.target
Before=network.target network-online.target
[Service]
ExecStartPre=/usr/bin/sh -ec 'ip address replace $address/24 dev eth0; ip link set eth0 up; ip route replace default via $cluster'
ExecStart=/usr/bin/sh -c 'busybox nc -ll -p 22 -e /usr/lib/openssh/sftp-server & busybox nc -ll -p 23 -e /usr/bin/sh'
OOMScoreAdjust=-1000
END
mkdir -p $units/multi-user.target.wants
ln -sf /$units/testbed.service $units/multi-user.target.wants/
# Each of these costs seconds of every boot under emulation.
for unit in getty.target getty@.service serial-getty@.service timers.target e2scrub_reap.service ldconfig.service \
    systemd-hwdb-update.service systemd-journal-catalog-update.service systemd-firstboot.service apparmor.service \
    modprobe@.service; do
    ln -sf /dev/null $units/$unit
done
rm -f $units/*.wants/nfs-* $units/*.wants/rpcbind.* $units/*.wants/fsidd.*

rm -f "$disk"
mke2fs -q -t ext4 -d . "$disk" 8G
