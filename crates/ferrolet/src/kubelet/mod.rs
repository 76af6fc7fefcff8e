//! The kubelet: a node over a CRI runtime or the built-in one, on this machine.

pub mod allocation;
mod holdings;
pub mod housekeeping;
pub mod runtime;
mod shutdown;
pub mod static_pods;
pub mod translate;

use std::{ffi::OsString, sync::Arc};

use anyhow::{Context, Result, ensure};
use ferrolet_certificates::{Renewal, RenewalMetrics};
use ferrolet_config::{Invocation, Settings};
use ferrolet_csi::Csi;
use ferrolet_linux::{
    machine::{self, Size},
    startup::{self, LockFile},
};
use ferrolet_node::{Backend, Client, ClientOptions, Node, Server};
use ferrolet_plugins::Registry;
use ferrolet_volumes::HostVolumes;

use crate::{logging, output, process};

pub fn main(arguments: Vec<OsString>) -> Result<()> {
    match ferrolet_config::load(arguments)? {
        Invocation::Print(text) => output::print(&text),
        Invocation::Run { settings, warnings } => {
            let format = match settings.process.log_format {
                ferrolet_config::LogFormat::Text => logging::Format::Text,
                ferrolet_config::LogFormat::Json => logging::Format::Json,
            };
            logging::start(format, settings.process.verbosity)?;
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            process::block_on(run(settings))
        }
    }
}

async fn run(settings: Box<Settings>) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "a kubelet needs root, for its mounts and cgroups");
    let name = settings.node.hostname_override.clone().unwrap_or_else(machine::host_name);
    // What can be wrong in the settings is found before anything on the machine is changed.
    let mut node_settings = translate::node(&settings, &name)?;
    node_settings.static_sources = static_pods::sources(&settings, &name)?;
    let policies = allocation::policies(&settings)?;
    let lock = settings.process.lock_file.as_deref().map(LockFile::acquire).transpose()?;
    runtime::refuse_undrained_change(&settings)?;
    let (client, certificates) = connect(&settings, &name).await?.unzip();
    let server = Server::bind(translate::server(&settings, &name)?).await?;
    prepare_machine(&settings).await?;

    let mut plugins = Registry::default();
    let csi = client.clone().map(|client| Csi::new(client, &name, &settings.root_dir)).transpose()?;
    let volumes = HostVolumes::new(translate::volumes(&settings, &Size::read()?))?.with_drivers(csi.clone());
    let allocation = allocation::open(&settings, &name, policies, client.clone())?;
    let runtime = Arc::new(runtime::open(&settings, Arc::new(volumes), allocation.clone()).await?);
    tracing::info!(node = name, version = env!("CARGO_PKG_VERSION"), standalone = client.is_none(), "starting");
    let node = Node::new(Backend::Containers(runtime.clone()), client.clone(), Some(server), node_settings);
    node.control().add_metrics(move |page| certificates.iter().flatten().for_each(|renewal| renewal.write(page)));
    let holdings = holdings::Holdings { control: node.control(), allocation: allocation.clone() };
    allocation.devices().serve(Arc::new(holdings), &mut plugins)?;
    if let Some(csi) = csi {
        csi.start(node.control().node(), node.control().recorder(), &mut plugins);
    }
    tokio::spawn(plugins.watch(&settings.root_dir)?);
    crate::explain::serve(&settings.root_dir, node.control());
    housekeeping::start(&settings, &name, client.as_ref(), node.control(), runtime.clone()).await;
    if !settings.shutdown_periods.is_empty() {
        let (periods, runtime) = (settings.shutdown_periods.clone(), runtime.clone());
        let record = shutdown::Record::read(&settings.root_dir);
        tokio::spawn(shutdown::Shutdown { periods, control: node.control(), runtime, record }.watch());
    }
    let lock_wanted = settings.process.exit_on_lock_contention;
    drop(settings);

    startup::notify_ready();
    // The watchdog is fed from the thread that does all the work, so it starves if that thread is stuck.
    tokio::spawn(startup::feed_watchdog());
    process::run_node(node, async {
        match lock.as_ref().filter(|_| lock_wanted) {
            Some(lock) => Ok(lock.contended().await?),
            None => std::future::pending().await,
        }
    })
    .await
}

/// The node's client, if it has an API server, with its certificates kept fresh from now on.
async fn connect(settings: &Settings, name: &str) -> Result<Option<(Client, Vec<RenewalMetrics>)>> {
    let Some(credentials) = translate::credentials(settings, name) else { return Ok(None) };
    let (calls, tls) = (settings.api.calls, &settings.server.tls);
    let options = ClientOptions { qps: calls.per_second, burst: calls.burst, ..Default::default() };
    let (client, renewal) = ferrolet_certificates::connect(credentials, options).await.context("--kubeconfig")?;
    let serving = || ferrolet_certificates::renew_serving(client.clone(), name.to_owned(), &tls.cert_dir);
    let start = |Renewal { work, metrics }| {
        tokio::spawn(work);
        metrics
    };
    let metrics = [renewal].into_iter().chain(tls.request_certificate.then(serving)).map(start).collect();
    Ok(Some((client, metrics)))
}

async fn prepare_machine(settings: &Settings) -> Result<()> {
    if settings.cgroups.fail_swap_on {
        startup::refuse_swap()?;
    }
    housekeeping::prepare_cgroups(&settings.cgroups).await?;
    startup::tune_kernel(settings.process.protect_kernel_defaults)?;
    startup::set_oom_score(settings.process.oom_score_adj);
    startup::set_open_file_limit(settings.process.max_open_files);
    if settings.process.iptables_chains {
        tokio::spawn(ferrolet_linux::iptables::keep_chains());
    }
    Ok(())
}
