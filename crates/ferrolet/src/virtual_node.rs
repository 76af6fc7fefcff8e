//! `ferrolet virtual`: a node over one of the built-in providers.

mod host_processes;
mod interlink;

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::{Parser, ValueEnum};
use ferrolet_backend::ApiQuantity;
use ferrolet_formats::{Quantity, names};
use ferrolet_node::{Backend, Node, VirtualNode};

use crate::{logging, process};

#[derive(Parser)]
#[command(name = "ferrolet virtual", no_binary_name = true, long_about = None)]
#[command(about = "Runs a virtual node, whose pods are processes of this host or jobs behind interLink")]
struct Arguments {
    /// What runs the pods.
    #[arg(long)]
    provider: Provider,
    #[command(flatten)]
    node: VirtualNode,
    /// The node's size, such as cpu=8,memory=32Gi,pods=110, in place of the provider's.
    #[arg(long, value_name = "NAME=AMOUNT", value_delimiter = ',', value_parser = parse_resource)]
    capacity: Vec<(String, ApiQuantity)>,
    /// How much to log; 4 is for debugging.
    #[arg(short, long = "v", value_name = "LEVEL", default_value_t = 0)]
    verbosity: u32,
    /// Log as JSON.
    #[arg(long)]
    log_json: bool,
    #[command(flatten, next_help_heading = "With --provider=process")]
    process: host_processes::Flags,
    #[command(flatten, next_help_heading = "With --provider=interlink")]
    interlink: interlink::Flags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Provider {
    Process,
    Interlink,
}

pub fn main(arguments: &[OsString]) -> Result<()> {
    let arguments = Arguments::parse_from(arguments);
    logging::start(
        if arguments.log_json { logging::Format::Json } else { logging::Format::Text },
        arguments.verbosity,
    )?;
    process::block_on(run(arguments))
}

async fn run(Arguments { provider, mut node, capacity, process, interlink, .. }: Arguments) -> Result<()> {
    // The name becomes part of paths before the library checks it.
    names::dns_subdomain(&node.nodename).map_err(|error| anyhow::anyhow!("--nodename: {error}"))?;
    if node.node_ip.is_empty() && node.address.is_unspecified() {
        node.node_ip = ferrolet_linux::node_ips(&[], &node.nodename)?;
    }
    match provider {
        Provider::Process if interlink != Default::default() => bail!("--interlink flags need --provider=interlink"),
        Provider::Interlink if process != Default::default() => bail!("a flag is given that needs --provider=process"),
        Provider::Process => host_processes::run(node, process, capacity).await,
        Provider::Interlink => interlink::run(node, interlink, capacity).await,
    }
}

async fn build(node: &VirtualNode, provider: &str, backend: Backend) -> Result<Node> {
    let node = node.build(provider, backend).await?;
    ferrolet_linux::startup::notify_ready();
    Ok(node)
}

fn parse_resource(text: &str) -> Result<(String, ApiQuantity), String> {
    let (name, amount) = text.split_once('=').ok_or("expected NAME=AMOUNT")?;
    names::qualified_name(name).map_err(|error| error.to_string())?;
    match Quantity::parse(amount).map_err(|error| error.to_string())?.milli() {
        ..0 => Err("an amount cannot be negative".to_owned()),
        _ => Ok((name.to_owned(), ApiQuantity(amount.to_owned()))),
    }
}
