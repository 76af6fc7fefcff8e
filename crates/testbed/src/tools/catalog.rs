//! What a cluster needs, and where each part comes from.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::install::Source::{self, Conda, DebianInstalled, DebianUnpacked, Download};
use crate::process::on_host;

/// Programs that come together.
pub(super) struct Tool {
    pub(super) name: &'static str,
    pub(super) programs: &'static [&'static str],
    /// Whether the copy in this directory will do.
    pub(super) suits: fn(&Path) -> bool,
    /// In order of preference.
    pub(super) sources: &'static [Source],
}

pub(super) const TOOLS: &[Tool] = &[
    Tool {
        name: "kubernetes",
        programs: &[
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
            "kubelet",
            "kube-proxy",
            "kubeadm",
            "kubectl",
        ],
        suits: is_kubernetes_1_34,
        sources: &[
            Conda(&["kubernetes-server=1.34.3", "kubernetes-node=1.34.3", "kubernetes-client=1.34.3"]),
            Download {
                base: "https://dl.k8s.io/release/v1.34.3/bin/linux/{arch}",
                file: "{program}",
                checksums: "{file}.sha256",
            },
        ],
    },
    Tool {
        name: "etcd",
        programs: &["etcd"],
        suits: |_| true,
        sources: &[
            DebianUnpacked("etcd-server"),
            Conda(&["etcd"]),
            Download {
                base: "https://github.com/etcd-io/etcd/releases/download/v3.5.21",
                file: "etcd-v3.5.21-linux-{arch}.tar.gz",
                checksums: "SHA256SUMS",
            },
        ],
    },
    Tool {
        name: "containerd",
        programs: &["containerd", "containerd-shim-runc-v2", "ctr"],
        suits: |_| true,
        sources: &[
            DebianUnpacked("containerd"),
            Download {
                base: "https://github.com/containerd/containerd/releases/download/v1.7.27",
                file: "containerd-1.7.27-linux-{arch}.tar.gz",
                checksums: "{file}.sha256sum",
            },
        ],
    },
    Tool {
        name: "runc",
        programs: &["runc"],
        suits: |_| true,
        sources: &[
            DebianUnpacked("runc"),
            Conda(&["runc"]),
            Download {
                base: "https://github.com/opencontainers/runc/releases/download/v1.2.6",
                file: "{program}.{arch}",
                checksums: "runc.sha256sum",
            },
        ],
    },
    Tool { name: "crun", programs: &["crun"], suits: |_| true, sources: &[DebianInstalled("crun")] },
    Tool {
        name: "registry",
        programs: &["docker-registry"],
        suits: |_| true,
        sources: &[DebianUnpacked("docker-registry")],
    },
    Tool {
        name: "static-busybox",
        programs: &["busybox"],
        suits: |directory| fs::read(directory.join("busybox")).is_ok_and(|elf| is_static(&elf) == Some(true)),
        sources: &[DebianUnpacked("busybox-static")],
    },
    Tool { name: "iptables", programs: &["iptables"], suits: |_| true, sources: &[DebianInstalled("iptables")] },
];

pub(super) const DEBOOTSTRAP: Tool = Tool {
    name: "debootstrap",
    programs: &["debootstrap"],
    suits: |_| true,
    sources: &[DebianInstalled("debootstrap")],
};

pub(super) const CNI_PLUGINS: Tool = Tool {
    name: "cni-plugins",
    programs: &["bridge", "host-local", "loopback", "portmap", "ptp"],
    suits: |_| true,
    sources: &[
        DebianUnpacked("containernetworking-plugins"),
        Download {
            base: "https://github.com/containernetworking/plugins/releases/download/v1.6.2",
            file: "cni-plugins-linux-{arch}-v1.6.2.tgz",
            checksums: "{file}.sha256",
        },
    ],
};

pub(super) const PROMETHEUS: Tool =
    Tool { name: "prometheus", programs: &["prometheus"], suits: |_| true, sources: &[DebianUnpacked("prometheus")] };

fn is_kubernetes_1_34(directory: &Path) -> bool {
    on_host(Command::new(directory.join("kubelet")).arg("--version")).is_ok_and(|version| version.contains(" v1.34."))
}

/// Whether a 64-bit ELF program names no loader. The test images have no libraries.
fn is_static(elf: &[u8]) -> Option<bool> {
    const PT_INTERP: [u8; 4] = 3u32.to_ne_bytes();
    let short = |at: usize| Some(usize::from(u16::from_ne_bytes(*elf.get(at..)?.first_chunk()?)));
    let table = usize::try_from(u64::from_ne_bytes(*elf.get(32..)?.first_chunk()?)).ok()?;
    let (entry_size, entries) = (short(54)?, short(56)?);
    let mut headers = elf.get(table..)?.chunks(entry_size.max(1)).take(entries);
    Some(!headers.any(|header| header.starts_with(&PT_INTERP)))
}
