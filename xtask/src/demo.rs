//! `cargo xtask demo`: a Deployment on a ferrolet node, from nothing to its first answer.

use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use ferrolet_testbed::object::{SLEEP, container, ready, text};
use ferrolet_testbed::{Agent, Cluster, eventually};
use serde_json::json;

const REPLICAS: usize = 2;

#[derive(clap::Args)]
pub struct Options {
    /// Keep the cluster up until Ctrl-C, and print how to use kubectl with it
    #[arg(long)]
    keep: bool,
}

pub fn run(options: &Options, agent: &Agent) -> Result<()> {
    println!("==> Starting a private cluster: etcd, API server, scheduler, controllers, registry");
    let cluster = Cluster::up()?;
    cluster.use_runtime(agent.runtime())?;

    println!("==> Starting {} as its node, on the runtime {}", agent.program().display(), agent.runtime().name());
    cluster.start_agent(agent)?;
    show(&cluster, &["get", "nodes", "--output=wide"])?;

    println!("==> Deploying {REPLICAS} web servers");
    let began = Instant::now();
    deploy(&cluster)?;
    let pods = eventually("the web servers", || {
        let pods = cluster.api().list("/api/v1/namespaces/default/pods")?;
        ensure!(pods.iter().filter(|pod| ready(pod)).count() == REPLICAS, "not all are ready");
        Ok(pods)
    })?;
    println!("Ready after {:.1?}, image pull included.", began.elapsed());
    show(&cluster, &["get", "pods", "--output=wide"])?;

    println!("==> Asking each for its page");
    for pod in &pods {
        let ip = text(&pod["status"]["podIP"]);
        print!("http://{ip}/ says: {}", cluster.http(ip, 80)?.get("/")?.success()?);
    }
    show(&cluster, &["logs", "deployment/web"])?;
    show(&cluster, &["exec", "deployment/web", "--", "ps"])?;

    if options.keep {
        println!("==> The cluster stays up until Ctrl-C. In another terminal (root can leave out sudo):\n");
        println!("    alias kubectl='sudo {}'", cluster.kubectl_command_line());
        println!("    kubectl run shell -it --image={}\n", ferrolet_testbed::images::BUSYBOX);
        println!("It has no route out, so use that image. Logs are in {}.", cluster.log_directory().display());
        loop {
            thread::park();
        }
    }
    println!("==> Cleaning up");
    Ok(())
}

fn deploy(cluster: &Cluster) -> Result<()> {
    let script = format!("echo \"Hello from $HOSTNAME\" >/tmp/index.html; httpd -h /tmp; echo listening; {SLEEP}");
    let server = container("web", &script, json!({"readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1}}));
    let labels = json!({"app": "web"});
    let deployment = json!({
        "metadata": {"name": "web"},
        "spec": {
            "replicas": REPLICAS,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [server]}},
        },
    });
    cluster.api().create("/apis/apps/v1/namespaces/default/deployments", &deployment).map(drop)
}

fn show(cluster: &Cluster, arguments: &[&str]) -> Result<()> {
    println!("\n$ kubectl {}\n{}", arguments.join(" "), cluster.kubectl(arguments)?);
    Ok(())
}
