//! The node as a machine: its namespaces, cgroups, files and network, and their removal.
//!
//! Two small processes wait on pipes whose other ends only we hold. When those close, because we were dropped or
//! killed, the node's first process exits, the kernel ends everything else in the namespaces, and the janitor removes
//! the cgroups, the loop devices and the state directory.

mod cgroups;
mod mounts;
mod system;

use std::ffi::OsStr;
use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};

use self::cgroups::Cgroups;
use crate::process::{Output, Process};
use crate::tools::Tools;
use crate::{NODE, NODE_IP};

/// The administrator's kubeconfig, on the node.
/// An administrator's credentials, on the node.
pub const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";

/// Fails with an explanation unless this process is root.
pub fn require_root() -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "the private cluster needs root, to make namespaces, cgroups and mounts, to run containerd and to install \
         missing programs"
    );
    Ok(())
}

pub(crate) struct Sandbox {
    // Fields drop in order: the namespaces end before the janitor is told to clean up.
    init: Init,
    cgroups: Cgroups,
    state: PathBuf,
    _janitor: Janitor,
}

impl Sandbox {
    pub(crate) fn create(tools: &Tools) -> Result<Self> {
        // Not /tmp, which is often in memory: images and volumes go here.
        let state = tempfile::Builder::new().prefix("ferrolet-testbed-").tempdir_in("/var/tmp")?;
        let cgroups = Cgroups::plan(state.path().file_name().context("the state directory has no name")?)?;
        let janitor = Janitor::start(state.path(), &cgroups)?;
        let state = state.keep();
        cgroups.create().context("cannot create the node's cgroups")?;
        let init = Init::start(&cgroups).context("cannot create the node's namespaces")?;
        cgroups.delegate().context("cannot hand the node its cgroup controllers")?;

        let sandbox = Self { init, cgroups, state, _janitor: janitor };
        tools.link_into(&sandbox.state.join("bin"))?;
        system::as_node(&sandbox.init.pidfd, || {
            rustix::system::sethostname(NODE.as_bytes())?;
            mounts::arrange(&sandbox.state, &sandbox.cgroups, tools)?;
            // This one belongs to the network namespace.
            Ok(fs::write("/proc/sys/net/ipv4/ip_forward", "1")?)
        })
        .context("cannot arrange the node's file systems")?;
        sandbox.create_network()?;
        Ok(sandbox)
    }

    /// An interface that leads nowhere, with the default route that agents and CNI plugins look for.
    fn create_network(&self) -> Result<()> {
        let address = format!("address add {NODE_IP}/24 dev eth0");
        for step in
            ["link set lo up", "link add eth0 type bridge", &address, "link set eth0 up", "route add default dev eth0"]
        {
            self.run(self.command("busybox").arg("ip").args(step.split(' ')))?;
        }
        Ok(())
    }

    /// A directory with the same path on the host and on the node.
    pub(crate) fn state(&self) -> &Path {
        &self.state
    }

    pub(crate) fn init_pid(&self) -> u32 {
        self.init.process.pid()
    }

    pub(crate) fn path(&self, on_node: &str) -> PathBuf {
        PathBuf::from(format!("/proc/{}/root/{}", self.init_pid(), on_node.trim_start_matches('/')))
    }

    pub(crate) fn write(&self, on_node: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path(on_node);
        fs::create_dir_all(path.parent().context("not a file's path")?)
            .and_then(|()| fs::write(&path, content))
            .with_context(|| format!("cannot write {on_node} on the node"))
    }

    /// A command with the node's environment in place of ours, so that no proxy or kubeconfig of the user's applies.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", format!("{}/bin:/usr/sbin:/usr/bin:/sbin:/bin", self.state.display()))
            .env("HOME", "/run")
            .env("KUBECONFIG", ADMIN_KUBECONFIG)
            .stdin(Stdio::null())
            .process_group(0);
        command
    }

    pub(crate) fn spawn(&self, command: &mut Command) -> Result<Process> {
        let child = system::spawn_on_node(command, &self.init.pidfd, self.cgroups.open_service_procs()?);
        Ok(Process(child.with_context(|| format!("cannot start {} on the node", describe(command)))?))
    }

    pub(crate) fn output(&self, command: &mut Command, input: &str) -> Result<Output> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        self.spawn(command)?.communicate(input).with_context(|| describe(command))
    }

    pub(crate) fn run(&self, command: &mut Command) -> Result<String> {
        let output = self.output(command, "")?;
        ensure!(output.status.success(), "{} failed: {}", describe(command), output.stderr.trim());
        Ok(output.stdout)
    }

    pub(crate) fn network(&self) -> Network {
        Network(Arc::clone(&self.init.pidfd))
    }
}

fn describe(command: &Command) -> String {
    let words: Vec<_> =
        [command.get_program()].into_iter().chain(command.get_args()).map(OsStr::to_string_lossy).collect();
    format!("`{}`", words.join(" "))
}

/// The way into the node's network namespace.
#[derive(Clone)]
pub(crate) struct Network(Arc<OwnedFd>);

impl Network {
    pub(crate) fn connect(&self, address: SocketAddr) -> Result<TcpStream> {
        system::as_node(&self.0, || Ok(TcpStream::connect_timeout(&address, Duration::from_secs(10))?))
            .with_context(|| format!("cannot connect to {address} on the node"))
    }
}

/// The node's first process: a shell, which reaps orphans while it waits for its input to end.
struct Init {
    process: Process,
    pidfd: Arc<OwnedFd>,
}

impl Init {
    fn start(cgroups: &Cgroups) -> Result<Self> {
        let mut command = Command::new("sh");
        command.args(["-c", "cat; exit"]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let (root, services) = (cgroups.open_root_procs()?, cgroups.open_service_procs()?);
        let process = Process(system::spawn_init(command.process_group(0), root, services)?);
        let pidfd = Arc::new(pidfd_open(Pid::from_child(&process.0), PidfdFlags::empty())?);
        Ok(Self { process, pidfd })
    }
}

struct Janitor(Child);

impl Janitor {
    fn start(state: &Path, cgroups: &Cgroups) -> Result<Self> {
        let mut command = Command::new("sh");
        command.args(["-c", include_str!("janitor.sh"), "janitor"]).arg(state).arg(cgroups.borrowed().join(" "));
        command.args(cgroups.roots()).stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0);
        Ok(Self(command.spawn().context("cannot start the janitor")?))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes its input first. It reports its own failures.
        self.0.wait().ok();
    }
}
