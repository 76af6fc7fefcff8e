//! What it costs to probe every pod three times a second.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::object::{SLEEP, container, items, merge, ready};
use serde_json::{Value, json};

use super::run::Run;
use super::usage::Cpu;

const PER_SECOND: f64 = 3.0;
const SETTLING: Duration = Duration::from_secs(2);
const WATCHING: Duration = Duration::from_secs(8);
/// A command costs a runtime far more than a request does.
const PODS_FOR_EACH_WITH_COMMANDS: usize = 10;
/// One process in each pod has this command line.
const SERVER: &str = "httpd\0-f\0-h\0/probed\0";

pub fn measure(run: &mut Run, pods: usize) -> Result<()> {
    let (http, tcp) = (json!({"httpGet": {"port": 80, "path": "/health"}}), json!({"tcpSocket": {"port": 80}}));
    watch(run, "HTTP and TCP", pods, [http.clone(), http, tcp], connections)?;
    run.delete_all_pods()?;
    let exec = json!({"exec": {"command": ["sh", "-c", "echo >>/probed/count"]}});
    watch(run, "exec", pods.div_ceil(PODS_FOR_EACH_WITH_COMMANDS), [exec.clone(), exec.clone(), exec], commands)
}

/// `arrived` counts the probes that a pod has had, from its server's directory in `/proc`.
fn watch(run: &mut Run, kind: &str, pods: usize, probes: [Value; 3], arrived: fn(&Path) -> Result<u64>) -> Result<()> {
    let [first, second, third] = probes.map(|probe| merge(probe, json!({"periodSeconds": 1, "timeoutSeconds": 5})));
    let mounts = json!([{"name": "probed", "mountPath": "/probed"}]);
    let serve = format!("echo ok >/probed/health; httpd -f -h /probed & {SLEEP}");
    let spec = json!({
        "containers": [
            container("main", &serve, json!({"readinessProbe": first, "livenessProbe": second, "volumeMounts": mounts})),
            container("helper", SLEEP, json!({"readinessProbe": third, "volumeMounts": mounts})),
        ],
        "volumes": [{"name": "probed", "emptyDir": {}}],
    });
    let names: Vec<_> = (0..pods).map(|n| format!("probed-{}-{n}", kind.to_lowercase().replace(' ', "-"))).collect();
    for name in &names {
        run.create_pod(name, spec.clone())?;
    }
    for name in &names {
        run.pods.first(name, ready)?;
    }
    sleep(SETTLING);

    let servers = servers(run)?;
    ensure!(servers.len() == pods, "{} of {pods} pods have a server", servers.len());
    let count = || servers.iter().map(|server| arrived(server)).sum::<Result<u64>>();
    let (counted, began, before) = (count()?, Instant::now(), Cpu::read(&run.cluster)?);
    sleep(WATCHING);
    let (spent, took) = (Cpu::read(&run.cluster)?.since(&before), began.elapsed());
    let rate = (count()? - counted) as f64 / took.as_secs_f64() / pods as f64;
    ensure!((rate / PER_SECOND - 1.0).abs() < 0.15, "each pod had {rate:.2} {kind} probes a second");
    for name in &names {
        let versions = run.pods.history(name)?;
        let mut later = versions.iter().map(|version| &version.object).skip_while(|pod| !ready(pod));
        let restarted =
            |pod: &Value| items(&pod["status"]["containerStatuses"]).iter().any(|it| it["restartCount"] != 0);
        ensure!(later.all(|pod| ready(pod) && !restarted(pod)), "{name} did not stay Ready");
    }
    for (whose, cpu) in [("agent", spent.agent), ("node", spent.node)] {
        let name = format!("Three {kind} probes a second on each of {pods} pods: {whose} CPU");
        run.record(&name, "millicores", cpu.div_duration_f64(took) * 1000.0);
    }
    Ok(())
}

/// The directory in `/proc` of each pod's server.
fn servers(run: &Run) -> Result<Vec<PathBuf>> {
    let mut servers = Vec::new();
    for entry in fs::read_dir(run.cluster.path("/proc"))? {
        let process = entry?.path();
        let read = |file| fs::read_to_string(process.join(file)).unwrap_or_default();
        // A child that serves one request looks the same, but for its parent.
        let parent = || Some(read("stat").rsplit_once(')')?.1.split_whitespace().nth(1)?.to_owned());
        let is_child = |parent| run.cluster.read(&format!("/proc/{parent}/cmdline")).is_ok_and(|it| it == SERVER);
        if read("cmdline") == SERVER && parent().is_some_and(|parent| !is_child(parent)) {
            servers.push(process);
        }
    }
    Ok(servers)
}

/// The connections that the pod's network has accepted.
fn connections(server: &Path) -> Result<u64> {
    let counters = fs::read_to_string(server.join("net/snmp"))?;
    let mut lines = counters.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let (names, values) = lines.next().zip(lines.next()).context("the kernel counts no TCP connections")?;
    let (_, opened) = names.zip(values).find(|(name, _)| *name == "PassiveOpens").context("no PassiveOpens")?;
    Ok(opened.parse()?)
}

/// Each command adds a byte to this file.
fn commands(server: &Path) -> Result<u64> {
    Ok(fs::metadata(server.join("root/probed/count"))?.len())
}
