//! `--provider=process`: its flags, its directories, and what pods must not see.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use ferrolet_backend::ApiQuantity;
use ferrolet_node::{Backend, VirtualNode};
use ferrolet_process::{OpenError, ProcessRuntime, ProcessSettings};

use crate::process;

#[derive(clap::Args, Default, PartialEq)]
#[group(skip)]
pub struct Flags {
    /// Run only the pods of these namespaces.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    namespaces: Vec<String>,
    /// Run the pods of DaemonSets, which otherwise stay Pending.
    #[arg(long)]
    allow_daemon_sets: bool,
    /// Run on a host without namespaces, where pods may be able to read the agent's credentials.
    #[arg(long)]
    allow_unisolated: bool,
    /// For logs, data and records. By default /var/lib/ferrolet/NAME, or without root ~/.local/state/ferrolet/NAME.
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// For Secrets, tokens and ConfigMaps. By default /run/ferrolet/NAME, or without root under $XDG_RUNTIME_DIR.
    #[arg(long, value_name = "DIR")]
    secrets_dir: Option<PathBuf>,
    /// A path of the host that pods may see and write. It can be repeated.
    #[arg(long, value_name = "PATH")]
    share: Vec<PathBuf>,
    /// A path that pods must not see, beside the agent's credentials. It can be repeated.
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// The PATH of containers that set none. By default the agent's.
    #[arg(long, value_name = "PATH")]
    search_path: Option<OsString>,
    /// Under root, the first of the 65,536 user ids that pods get. By default 2000000000.
    #[arg(long, value_name = "ID")]
    first_user_id: Option<u32>,
}

pub async fn run(node: VirtualNode, flags: Flags, capacity: Vec<(String, ApiQuantity)>) -> Result<()> {
    let own = |base: PathBuf| base.join("ferrolet").join(&node.nodename);
    let (on_disk, in_memory) = base_directories();
    let state_dir = flags.state_dir.or(on_disk.map(own)).context("there is no home directory, so give --state-dir")?;
    let defaults = ProcessSettings::new(state_dir);
    let settings = ProcessSettings {
        secrets_dir: flags.secrets_dir.or(in_memory.map(own)),
        tainted: !node.disable_taint,
        hidden: [credentials(&node)?, flags.hide].concat(),
        shared: flags.share,
        namespaces: flags.namespaces,
        allow_daemon_sets: flags.allow_daemon_sets,
        allow_unisolated: flags.allow_unisolated,
        first_user_id: flags.first_user_id.unwrap_or(defaults.first_user_id),
        search_path: flags.search_path.unwrap_or(defaults.search_path),
        capacity: capacity.into_iter().collect(),
        ..defaults
    };
    let secrets_dir = settings.secrets_dir.as_ref().unwrap_or(&settings.state_dir).clone();
    let runtime = ProcessRuntime::open(settings).await.map_err(|error| match error {
        OpenError::NoIsolation(_) => anyhow::Error::new(error).context("refusing to start without --allow-unisolated"),
        other => other.into(),
    })?;
    if !is_in_memory(&secrets_dir) {
        tracing::warn!(dir = %secrets_dir.display(), "pods' Secrets will be on the disk; put --secrets-dir on a tmpfs");
    }
    let node = super::build(&node, "process", Backend::containers(runtime)).await?;
    process::run_node(node, std::future::pending()).await
}

/// This user's usual places on the disk and in memory.
fn base_directories() -> (Option<PathBuf>, Option<PathBuf>) {
    if rustix::process::geteuid().is_root() {
        return (Some("/var/lib".into()), Some("/run".into()));
    }
    let named = |variable| env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    (named("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state"))), named("XDG_RUNTIME_DIR"))
}

fn is_in_memory(dir: &Path) -> bool {
    rustix::fs::statfs(dir).is_ok_and(|found| i128::from(found.f_type) == i128::from(libc::TMPFS_MAGIC))
}

/// The files that let one act as the agent. Those under the home directory and `/run` are hidden in any case.
fn credentials(node: &VirtualNode) -> Result<Vec<PathBuf>> {
    let inferred = || env::var_os("KUBECONFIG").iter().flat_map(env::split_paths).collect();
    let usual = env::home_dir().map(|home| home.join(".kube/config"));
    let kubeconfigs = node.kubeconfig.clone().map_or_else(inferred, |file| vec![file]).into_iter().chain(usual);
    // A bootstrap writes the kubeconfig and the certificates later.
    let mut files: Vec<PathBuf> =
        [&node.tls_private_key_file, &node.cert_dir, &node.kubeconfig, &node.bootstrap_kubeconfig]
            .into_iter()
            .flatten()
            .cloned()
            .collect();
    for file in kubeconfigs.chain(node.bootstrap_kubeconfig.clone()).filter(|file| file.is_file()) {
        let config = ferrolet_api::read_kubeconfig(&file)?;
        let users = config.auth_infos.into_iter().filter_map(|named| named.auth_info);
        let named = users.flat_map(|user| [user.client_key, user.client_certificate, user.token_file]);
        files.extend(named.flatten().map(PathBuf::from).chain([file]));
    }
    files.sort();
    files.dedup();
    Ok(files)
}
