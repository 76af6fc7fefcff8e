//! The cluster as its users see it: bringing it up, and reaching into its node.

use std::ffi::OsStr;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::client::{Api, Client};
use crate::control_plane::{self, API_PORT};
use crate::guest::{GUEST_IP, Guest};
use crate::pki::{Authority, Identity};
use crate::process::{Output, Process};
use crate::sandbox::{ADMIN_KUBECONFIG, Network, Sandbox, require_root};
use crate::service::{Service, Services, log_directory};
use crate::tools::Tools;
use crate::{NODE_IP, images, runtime};

/// A running cluster. It has no agent until [`Cluster::start_agent`]. Dropping it removes everything.
pub struct Cluster {
    // Dropped before the sandbox, whose PID namespace cannot end until we have reaped our children in it.
    services: Services,
    sandbox: Sandbox,
    pub(crate) authority: Authority,
    admin: Identity,
    api: Api,
    pub(crate) guest: Option<Guest>,
}

impl Cluster {
    /// Installs what is missing, starts everything but the agent, and waits until pods can be created.
    pub fn up() -> Result<Self> {
        let cluster = Self::machine()?;
        cluster.write(ADMIN_KUBECONFIG, cluster.authority.kubeconfig(&cluster.admin))?;
        control_plane::start_api_server(&cluster)?;
        runtime::start(&cluster)?;
        images::publish(&cluster)?;
        control_plane::start_controllers(&cluster)?;
        Ok(cluster)
    }

    /// Only containerd and the registries, for an installer to make a cluster on. [`Self::api`] leads nowhere.
    pub fn without_control_plane() -> Result<Self> {
        let cluster = Self::machine()?;
        runtime::start(&cluster)?;
        images::publish(&cluster)?;
        Ok(cluster)
    }

    fn machine() -> Result<Self> {
        require_root()?;
        let sandbox = Sandbox::create(&Tools::ensure()?)?;
        fs::create_dir(log_directory(&sandbox))?;
        let authority = Authority::new()?;
        let admin = authority.administrator("admin")?;
        let api = Api::new(Client::https(sandbox.network(), address(NODE_IP, API_PORT)?, Some(&admin))?);
        Ok(Self { services: Services::default(), sandbox, authority, admin, api, guest: None })
    }

    /// The API server, as an administrator.
    pub fn api(&self) -> &Api {
        &self.api
    }

    /// One of the node's long-running programs. Any new name makes a new one, such as a second agent.
    pub fn service<'a>(&'a self, name: &'a str) -> Service<'a> {
        let unit = self.guest.as_ref().and_then(|guest| guest.shell.unit(name));
        Service { name, services: &self.services, sandbox: &self.sandbox, unit }
    }

    /// Writes credentials for the node called `node`, and gives their path on the node.
    pub fn node_kubeconfig(&self, node: &str) -> Result<String> {
        let identity = self.authority.client(&format!("system:node:{node}"), "system:nodes")?;
        let path = format!("/etc/kubernetes/{node}.conf");
        self.write(&path, self.authority.kubeconfig(&identity))?;
        Ok(path)
    }

    /// An HTTPS client for a port of the node, with an administrator's certificate.
    pub fn https(&self, port: u16) -> Result<Client> {
        Client::https(self.sandbox.network(), self.address_of(port)?, Some(&self.admin))
    }

    /// An HTTPS client for a port of the node, with no certificate.
    pub fn anonymous_https(&self, port: u16) -> Result<Client> {
        Client::https(self.sandbox.network(), self.address_of(port)?, None)
    }

    /// An HTTP client for any address that the node can reach, such as a pod's.
    pub fn http(&self, ip: &str, port: u16) -> Result<Client> {
        Ok(Client::http(self.sandbox.network(), address(ip, port)?))
    }

    /// The path by which this process reaches a file of the node. Absolute links on the way lead to the host.
    pub fn path(&self, on_node: &str) -> PathBuf {
        self.sandbox.path(&self.in_sandbox(on_node))
    }

    /// Reads a file of the node.
    pub fn read(&self, on_node: &str) -> Result<String> {
        fs::read_to_string(self.path(on_node)).with_context(|| format!("cannot read {on_node} on the node"))
    }

    /// Writes a file of the node, and the directories above it.
    pub fn write(&self, on_node: &str, content: impl AsRef<[u8]>) -> Result<()> {
        self.sandbox.write(&self.in_sandbox(on_node), content)
    }

    /// A command to give to [`Self::spawn`], [`Self::output`] or [`Self::run`]. Its `PATH` has `kubectl` and `ctr`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.sandbox.command(program)
    }

    /// Starts a command on the node. Drop the process before the cluster.
    pub fn spawn(&self, command: &mut Command) -> Result<Process> {
        self.sandbox.spawn(command)
    }

    /// Runs a command on the node with `input`, to whatever end.
    pub fn output(&self, command: &mut Command, input: &str) -> Result<Output> {
        self.sandbox.output(command, input)
    }

    /// Runs a command on the node, requires success, and gives what it printed.
    pub fn run(&self, command: &mut Command) -> Result<String> {
        self.sandbox.run(command)
    }

    /// Runs `kubectl` as an administrator.
    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.run(self.command("kubectl").args(arguments))
    }

    /// A shell command by which root on the host runs `kubectl` against this cluster.
    pub fn kubectl_command_line(&self) -> String {
        let (init, state) = (self.sandbox.init_pid(), self.sandbox.state().display());
        format!(
            "nsenter --target={init} --net {state}/bin/kubectl --kubeconfig={state}/fs{ADMIN_KUBECONFIG} \
             --cache-dir={state}/kubectl"
        )
    }

    /// The host directory with each service's log.
    pub fn log_directory(&self) -> PathBuf {
        log_directory(&self.sandbox)
    }

    pub(crate) fn network(&self) -> Network {
        self.sandbox.network()
    }

    fn in_sandbox(&self, on_node: &str) -> String {
        self.guest.as_ref().map_or_else(|| on_node.to_owned(), |guest| guest.file(on_node))
    }

    fn address_of(&self, port: u16) -> Result<SocketAddr> {
        address(if self.has_guest() && port != API_PORT { GUEST_IP } else { NODE_IP }, port)
    }

    /// One of the programs that the cluster is made of.
    pub(crate) fn tool(&self, name: &str) -> PathBuf {
        self.sandbox.state().join("bin").join(name)
    }
}

fn address(ip: &str, port: u16) -> Result<SocketAddr> {
    Ok(SocketAddr::new(ip.parse().with_context(|| format!("{ip:?} is not an IP address"))?, port))
}
