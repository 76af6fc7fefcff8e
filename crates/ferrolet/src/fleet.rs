//! `ferrolet fleet`: many simulated nodes in this process.

use std::{
    ffi::OsString,
    io::{self, Write},
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use ferrolet_api::{Client, ClientOptions, path};
use ferrolet_backend::{api::ConfigMap, error_chain};
use ferrolet_fleet::{Fleet, MAX_NODES, Scenario, Selector};
use ferrolet_node::{Server, ServerSettings, ServingCertificate, exit_signal};
use tracing::{Level, warn};

use crate::{logging, output, process};

/// Where the API server publishes the authorities of its own clients.
const AUTHORITIES: &str = "extension-apiserver-authentication";

#[derive(Parser)]
#[command(name = "ferrolet fleet", no_binary_name = true, long_about = None)]
#[command(about = "Runs simulated nodes with a kubelet's behaviour, until it is interrupted")]
struct Arguments {
    /// How many nodes to make, beside those of the scenario's pools.
    #[arg(long, value_name = "N", default_value_t = 0)]
    nodes: u32,
    /// The credentials. By default those of $KUBECONFIG, ~/.kube/config or the pod's service account.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Pools of nodes, causes for pods, and outages.
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    /// Decides every range and rate, in place of the scenario's seed.
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Begins the nodes' names, and marks them as this fleet's.
    #[arg(long, default_value = "fleet")]
    name: String,
    /// Also run others' Nodes that have the annotation or taint kwok.x-k8s.io/node=fake, and these labels.
    #[arg(long, value_name = "SELECTOR", num_args = 0..=1, default_missing_value = "")]
    adopt: Option<Selector>,
    /// Leave the nodes in the cluster on exit.
    #[arg(long)]
    keep: bool,
    /// Leave out the taint, so that any pod can be scheduled on the fleet.
    #[arg(long)]
    disable_taint: bool,
    /// Where to serve logs and stats. Each node takes a free port.
    #[arg(long, value_name = "IP", default_value = "0.0.0.0")]
    address: IpAddr,
    /// The address at which the API server reaches this program.
    #[arg(long, value_name = "IP")]
    node_ip: Option<IpAddr>,
    /// The authority that signs the API server's client certificate. By default the one that it trusts itself.
    #[arg(long, value_name = "FILE")]
    client_ca_file: Option<PathBuf>,
    /// How much to log: 1 shows what each node logs, and 4 is for debugging.
    #[arg(short, long = "v", value_name = "LEVEL", default_value_t = 0)]
    verbosity: u32,
}

pub fn main(arguments: &[OsString]) -> Result<()> {
    let arguments = Arguments::parse_from(arguments);
    match arguments.verbosity {
        0 => logging::start_at(logging::Format::Text, Level::WARN)?,
        verbosity => logging::start(logging::Format::Text, verbosity)?,
    }
    Scenario::check_name(&arguments.name).map_err(anyhow::Error::msg).context("--name")?;
    let mut scenario = arguments.scenario.as_deref().map(Scenario::read).transpose()?.unwrap_or_default();
    scenario.add_nodes(arguments.nodes);
    scenario.seed = arguments.seed.unwrap_or(scenario.seed);
    ensure!(scenario.nodes() <= MAX_NODES, "a fleet has at most {MAX_NODES} nodes");
    ensure!(scenario.nodes() > 0 || arguments.adopt.is_some(), "give --nodes, a --scenario with pools, or --adopt");

    // Each node listens on a socket.
    process::allow_most_open_files()?;
    process::block_on(run(arguments, scenario))
}

async fn run(arguments: Arguments, scenario: Scenario) -> Result<()> {
    let client = match &arguments.kubeconfig {
        Some(file) => Client::from_kubeconfig(file, ClientOptions::default()).await,
        None => Client::infer(ClientOptions::default()).await,
    };
    let client = client.context("cannot make a client for the API server (see --kubeconfig)")?;
    let ip = node_ip(&arguments);
    let server = Some(server(&arguments, ip, &client).await?);
    let Arguments { name, adopt, keep, disable_taint, .. } = arguments;
    let fleet = Fleet { name, scenario, adopt, tainted: !disable_taint, keep, ip, server };

    // A closed pipe, as after Ctrl-C on `| tee`, must not keep the nodes from being removed.
    let progress = |line: &str| drop(writeln!(io::stderr(), "{line}"));
    let (first, twice) = (exit_signal()?, async {
        exit_signal()?.await;
        exit_signal()?.await;
        bail!("interrupted again, so some nodes may be left")
    });
    tokio::select! {
        summary = fleet.run(&client, &progress, first) => output::print(&summary?.to_string()),
        outcome = twice => outcome,
    }
}

fn node_ip(arguments: &Arguments) -> IpAddr {
    let given = arguments.node_ip.or(Some(arguments.address)).filter(|ip| !ip.is_unspecified());
    // The name resolves to nothing that a node may have, so the default route decides.
    given.or_else(|| ferrolet_linux::node_ips(&[], "localhost").ok()?.first().copied()).unwrap_or_else(|| {
        warn!("there is no default route, so only this host can reach logs and stats; see --node-ip");
        Ipv4Addr::LOCALHOST.into()
    })
}

async fn server(arguments: &Arguments, ip: IpAddr, client: &Client) -> Result<Server> {
    let mut server = Server::bind(ServerSettings {
        address: (arguments.address, 0).into(),
        certificate: ServingCertificate::SelfSigned { host_name: ip.to_string(), directory: None },
        client_ca_file: arguments.client_ca_file.clone(),
        ..ServerSettings::default()
    })
    .await?;
    if arguments.client_ca_file.is_none()
        && let Err(error) = trust_the_cluster(&mut server, client).await
    {
        warn!(error = error_chain(&*error), "kubectl logs will be refused without --client-ca-file");
    }
    Ok(server)
}

async fn trust_the_cluster(server: &mut Server, client: &Client) -> Result<()> {
    let published: ConfigMap = client.get(&path::core("configmaps", Some("kube-system"), AUTHORITIES)).await?;
    let pem = published.data.and_then(|mut data| data.remove("client-ca-file"));
    Ok(server.trust(AUTHORITIES, &pem.context("the API server publishes no client authority")?)?)
}
