//! The guest's disk, and the programs that run it, built once from Debian testing and cached.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::GUEST_IP;
use crate::digest::sha256_hex;
use crate::process::on_host;
use crate::tools::{CACHE, debootstrap, go_arch};
use crate::{NODE, NODE_IP};

const MIRROR: &str = "http://deb.debian.org/debian";
/// The last two are for the host, which runs them from the tree and so needs none of its own.
const PACKAGES: &str = "systemd-sysv,udev,dbus,kmod,linux-image-cloud-amd64,containerd,runc,crun,\
    containernetworking-plugins,iptables,iproute2,apparmor,nfs-kernel-server,busybox,openssh-sftp-server,\
    qemu-system-x86,sshfs";
const PROVISION: &str = include_str!("provision.sh");

pub(super) struct Image {
    /// The files that the disk was made from.
    pub(super) tree: PathBuf,
    pub(super) disk: PathBuf,
}

impl Image {
    pub(super) fn ensure(kubelet: &Path, kubeadm: &Path) -> Result<Self> {
        ensure!(go_arch() == "amd64", "the guest needs an amd64 host");
        let home = Path::new(CACHE).join("guest");
        fs::create_dir_all(&home)?;
        let lock = File::create(home.join("lock"))?;
        lock.lock()?;

        let image = Self { tree: home.join("tree"), disk: home.join("disk") };
        unless_current(&image.tree, PACKAGES, || bootstrap(&image.tree))?;
        unless_current(&image.disk, &[PACKAGES, PROVISION].concat(), || {
            let mut provision = Command::new("sh");
            provision.args(["-c", PROVISION, "provision"]).args([&image.tree, &image.disk, kubelet, kubeadm]);
            on_host(provision.args([NODE, GUEST_IP, NODE_IP])).map(drop)
        })?;
        Ok(image)
    }

    /// The start of a command line that runs one of the tree's programs with the tree's libraries.
    pub(super) fn program(&self, name: &str) -> [OsString; 4] {
        let libraries = self.tree.join("usr/lib/x86_64-linux-gnu");
        let (loader, program) = (libraries.join("ld-linux-x86-64.so.2"), self.tree.join("usr/bin").join(name));
        [loader.into(), "--library-path".into(), libraries.into(), program.into()]
    }
}

/// Builds `product` unless it was last built, to the end, from the same `recipe`.
fn unless_current(product: &Path, recipe: &str, build: impl FnOnce() -> Result<()>) -> Result<()> {
    let (stamp, digest) = (product.with_extension("recipe"), sha256_hex(recipe.as_bytes()));
    if product.exists() && fs::read_to_string(&stamp).is_ok_and(|built| built == digest) {
        return Ok(());
    }
    eprintln!("testbed: building {}", product.display());
    fs::write(&stamp, "")?;
    build()?;
    Ok(fs::write(stamp, digest)?)
}

fn bootstrap(tree: &Path) -> Result<()> {
    if tree.exists() {
        fs::remove_dir_all(tree)?;
    }
    let options = tree.join("etc/dpkg/dpkg.cfg.d");
    fs::create_dir_all(&options)?;
    fs::write(options.join("fast"), "force-unsafe-io\n")?;
    // What it mounts, and whatever a package's scripts start, ends with these namespaces.
    let mut command = Command::new("unshare");
    command.args(["--mount", "--pid", "--fork", "--uts", "--ipc"]).arg(debootstrap()?);
    on_host(command.args(["--variant=minbase", &format!("--include={PACKAGES}"), "testing"]).arg(tree).arg(MIRROR))?;
    Ok(())
}
