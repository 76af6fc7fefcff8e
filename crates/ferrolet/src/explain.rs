//! `ferrolet explain`, and the socket through which a node answers it.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, bail, ensure};
use clap::Parser;
use ferrolet_backend::{Timestamp, error_chain};
use ferrolet_explain::{Cluster, Error, Evidence, Explanation, agent, printable};
use ferrolet_node::NodeControl;

use crate::{output, process, run};

#[derive(Parser)]
#[command(name = "ferrolet explain", no_binary_name = true, long_about = None)]
#[command(about = "Says what a pod is waiting for, and where its start-up time went")]
#[command(after_help = "As root, it first asks the agents on this machine, unless --kubeconfig or --context is given.")]
struct Arguments {
    /// NAME, pod/NAME or NAMESPACE/NAME. A static pod has its mirror's name.
    pod: String,
    /// The pod's namespace, in place of the context's or `default`.
    #[arg(short, long)]
    namespace: Option<String>,
    /// The kubeconfig, in place of $KUBECONFIG and ~/.kube/config.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context, in place of its current one.
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The --root-dir of the agent on this machine.
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet", conflicts_with_all = ["kubeconfig", "context"])]
    root_dir: PathBuf,
    /// Print JSON in place of text.
    #[arg(long)]
    json: bool,
}

/// Answers the command on this machine from now on. A node runs without that if it must.
pub fn serve(root_dir: &Path, control: NodeControl) {
    match agent::serve(root_dir, Box::new(move |namespace, name| control.account(namespace, name))) {
        Ok(serving) => drop(tokio::spawn(serving)),
        Err(error) => tracing::warn!(error = error_chain(&error), "`ferrolet explain` cannot ask this agent"),
    }
}

pub fn main(arguments: &[OsString]) -> Result<()> {
    let arguments = Arguments::parse_from(arguments);
    process::block_on(async {
        // An error may quote whatever the server has said.
        let evidence = gather(&arguments).await.map_err(|error| anyhow!(printable(&error_chain(&*error))))?;
        let explanation = Explanation::new(evidence, Timestamp::now());
        output::print(&if arguments.json { explanation.json() } else { explanation.text() })
    })
}

async fn gather(arguments: &Arguments) -> Result<Evidence> {
    let Arguments { kubeconfig, context, root_dir, .. } = arguments;
    let (namespace, name) = split(&arguments.pod, arguments.namespace.as_deref())?;
    let cluster = Cluster::find(kubeconfig.as_deref(), context.clone());
    let namespace =
        namespace.or(cluster.as_ref().ok().and_then(|it| it.namespace.as_deref())).unwrap_or("default").to_owned();
    let asks_agents = kubeconfig.is_none() && context.is_none() && rustix::process::geteuid().is_root();
    if asks_agents {
        for root_dir in [root_dir.clone()].into_iter().chain(run::root_dirs()?) {
            match agent::ask(&root_dir, &namespace, name).await {
                Ok(Some(evidence)) => return Ok(evidence),
                Ok(None) => {}
                Err(error) => eprintln!("ferrolet: cannot ask the agent at {}", printable(&error_chain(&error))),
            }
        }
    }
    match cluster {
        Err(error @ Error::NoKubeconfig) if asks_agents => {
            bail!("no agent on this machine has {namespace}/{name}, and {error}")
        }
        Err(error @ Error::NoKubeconfig) => bail!("only root can ask the agent on this machine, and {error}"),
        cluster => Ok(cluster?.ask(&namespace, name).await?),
    }
}

/// The namespace, if one is given in either way, and the name.
fn split<'a>(pod: &'a str, flag: Option<&'a str>) -> Result<(Option<&'a str>, &'a str)> {
    let (namespace, name) = match pod.split_once('/') {
        None => (flag, pod),
        Some(("pod" | "pods", name)) => (flag, name),
        Some((namespace, name)) => (Some(namespace), name),
    };
    ensure!(
        !name.is_empty() && !name.contains('/') && namespace != Some(""),
        "give the pod as NAME, pod/NAME or NAMESPACE/NAME"
    );
    ensure!(flag.is_none() || flag == namespace, "{pod} and --namespace name different namespaces");
    Ok((namespace, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_named_in_three_ways() {
        for (pod, flag, expected) in [
            ("web", None, Some((None, "web"))),
            ("pod/web", Some("shop"), Some((Some("shop"), "web"))),
            ("shop/web", None, Some((Some("shop"), "web"))),
            ("shop/web", Some("shop"), Some((Some("shop"), "web"))),
            ("shop/web", Some("bank"), None),
            ("shop/pod/web", None, None),
            ("/web", None, None),
            ("pod/", None, None),
        ] {
            assert_eq!(split(pod, flag).ok(), expected, "{pod}");
        }
    }
}
