//! `--provider=interlink`: its flags, and the taints that its plugin asks for.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::ValueEnum;
use ferrolet_backend::{ApiQuantity, Feature, api::Taint, error_chain};
use ferrolet_interlink::{Interlink, InterlinkSettings, Mode};
use ferrolet_node::{Backend, NodeHandle, TaintError, VirtualNode};
use tokio::sync::watch;

use crate::process;

/// A job gets its token once, and may wait in a queue for weeks. The token is void once its pod is deleted.
const TOKEN_LIFETIME: Duration = Duration::from_hours(365 * 24);
const TAINT_RETRY: Duration = Duration::from_secs(10);

#[derive(clap::Args, Default, PartialEq)]
#[group(skip)]
pub struct Flags {
    /// http://HOST:PORT, https://HOST:PORT or unix://PATH.
    #[arg(long = "interlink-url", value_name = "URL")]
    url: Option<String>,
    /// Whether an interLink API server or a plugin answers there. By default api.
    #[arg(long = "interlink-mode", value_name = "api|plugin")]
    mode: Option<Mode>,
    /// A bearer token, which is read for each call.
    #[arg(long = "interlink-token-file", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Who may sign the server's certificate. By default the system's authorities.
    #[arg(long = "interlink-ca-file", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// A client certificate.
    #[arg(long = "interlink-cert-file", value_name = "FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// The client certificate's key.
    #[arg(long = "interlink-key-file", value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// What the plugin honours beyond init containers and volumes. Pods that need anything else are refused.
    #[arg(long = "interlink-features", value_name = "NAME", value_delimiter = ',')]
    features: Vec<Extra>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Extra {
    Probes,
    Hooks,
    Sidecars,
    Restarts,
    HostAccess,
}

impl Extra {
    fn features(self) -> &'static [Feature] {
        match self {
            Self::Probes => &[Feature::Probes, Feature::ExecActions],
            Self::Hooks => &[Feature::Hooks, Feature::ExecActions],
            Self::Sidecars => &[Feature::Sidecars],
            Self::Restarts => &[Feature::Restarts],
            Self::HostAccess => &[Feature::HostAccess],
        }
    }
}

pub async fn run(mut node: VirtualNode, flags: Flags, capacity: Vec<(String, ApiQuantity)>) -> Result<()> {
    let url = flags.url.context("--provider=interlink needs --interlink-url")?;
    let mut settings = InterlinkSettings {
        token_file: flags.token_file,
        ca_file: flags.ca_file,
        identity: flags.cert_file.zip(flags.key_file),
        tainted: !node.disable_taint,
        ..InterlinkSettings::new(url, flags.mode.unwrap_or_default())
    };
    settings.capacity.extend(capacity);
    settings.features.extend(flags.features.into_iter().flat_map(Extra::features));
    let provider = Interlink::new(settings)?;
    let taints = provider.taints();

    // Workloads that were written for interLink tolerate only its own taint.
    node.disable_taint = true;
    node.token_lifetime.get_or_insert(TOKEN_LIFETIME);
    let node = super::build(&node, "interlink", Backend::pods(provider)).await?;
    let handle = node.control().node().clone();
    process::run_node(node, follow_taints(&handle, taints)).await
}

/// Keeps the plugin's taints on the Node, for as long as the node runs.
async fn follow_taints(node: &NodeHandle, mut offered: watch::Receiver<Vec<Taint>>) -> Result<()> {
    node.view().wait_for(|view| view.as_ref().is_some_and(|view| view.uid.is_some())).await?;
    // Every taint that may be on the Node on the plugin's account.
    let mut placed: Vec<Taint> = Vec::new();
    loop {
        let wanted = offered.borrow_and_update().clone();
        let added: Vec<Taint> = wanted.iter().filter(|taint| !placed.contains(taint)).cloned().collect();
        placed.extend(added);
        match apply(node, &placed, &wanted).await {
            Ok(()) => placed = wanted,
            Err(error) => {
                tracing::warn!(error = error_chain(&error), "the plugin's taints are not applied");
                if matches!(error, TaintError::Api { .. }) {
                    tokio::time::sleep(TAINT_RETRY).await;
                    continue;
                }
            }
        }
        offered.changed().await?;
    }
}

async fn apply(node: &NodeHandle, placed: &[Taint], wanted: &[Taint]) -> Result<(), TaintError> {
    for old in placed.iter().filter(|old| !wanted.iter().any(|new| new.key == old.key && new.effect == old.effect)) {
        node.remove_taint(&old.key).await?;
    }
    for taint in wanted {
        node.add_taint(taint.clone()).await?;
    }
    Ok(())
}
