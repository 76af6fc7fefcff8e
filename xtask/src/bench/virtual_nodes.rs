//! What a virtual node costs: its memory at rest, and its CPU beside the API server's over the life of many pods.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrolet_testbed::object::ready;
use ferrolet_testbed::{API_SERVER, CA_FILE, NODE_IP, until};
use serde_json::json;

use super::run::{NAMESPACE, Run};
use super::usage::{process_cpu, resident_mib};

/// Long enough for a ping, a lease renewal and a trim of the heap.
const SETTLING: Duration = Duration::from_secs(12);
/// Long enough to hold one resync of every pod.
const HOLDING: Duration = Duration::from_secs(60);

pub fn measure(run: &mut Run, pods: usize) -> Result<()> {
    let ferrolet = fs::read_link(format!("/proc/{}/exe", run.agent_pid()?))?;
    let example = ferrolet.with_file_name("examples").join("jobs");
    ensure!(example.is_file(), "build ferrolet-node's example `jobs` as {}", example.display());
    let processes = start(run, "processes", &ferrolet, &["virtual", "--provider=process"])?;
    let jobs = start(run, "jobs", &example, &[])?;
    let api_server = run.cluster.service(API_SERVER).pid()?;

    let before = process_cpu(api_server)?;
    sleep(SETTLING);
    let idle_share = (process_cpu(api_server)? - before).div_duration_f64(SETTLING);
    // Resident, not proportional: the real node's agent is the same program, and would be charged half of it.
    run.record("Idle virtual node: process provider memory", "MiB", resident_mib(processes)?);
    run.record("Idle virtual node: example provider memory", "MiB", resident_mib(jobs)?);
    stop(run, "processes")?;

    let label = |row: &str| format!("Virtual node with {pods} pods: {row}");
    let (began, agent_before, server_before) = (Instant::now(), process_cpu(jobs)?, process_cpu(api_server)?);
    for n in 0..pods {
        run.create_pod(&format!("job-on-provider-{n}"), json!({"nodeName": "jobs"}))?;
    }
    // Polled, because the API server drops a watcher that falls behind in so fast a burst.
    let laggards = format!("{NAMESPACE}/pods?fieldSelector=status.phase!=Running&limit=1");
    until("all pods to run", || Ok(run.cluster.api().list(&laggards)?.is_empty()))?;
    run.record(&label("all running"), "s", began.elapsed().as_secs_f64());
    sleep(HOLDING);
    run.record(&label("agent memory"), "MiB", resident_mib(jobs)?);
    run.delete_all_pods()?;

    let agent = process_cpu(jobs)? - agent_before;
    // What the API server would have used anyway is not the pods' cost. All that the agent used counts.
    let server = (process_cpu(api_server)? - server_before).saturating_sub(began.elapsed().mul_f64(idle_share));
    run.record(&label("agent CPU"), "s", agent.as_secs_f64());
    run.record(&label("API server CPU"), "s", server.as_secs_f64());
    run.record(&label("agent CPU / API server CPU"), "%", 100.0 * agent.div_duration_f64(server));
    stop(run, "jobs")
}

/// Starts a virtual node with a node's own credentials, and gives its process ID once it is Ready.
fn start(run: &Run, name: &str, program: &Path, words: &[&str]) -> Result<u32> {
    let flags = [
        format!("--nodename={name}"),
        format!("--kubeconfig={}", run.cluster.node_kubeconfig(name)?),
        format!("--node-ip={NODE_IP}"),
        format!("--client-ca-file={CA_FILE}"),
        "--port=0".to_owned(),
    ];
    let service = run.cluster.service(name);
    service
        .launch([program.into()].into_iter().chain(words.iter().map(OsString::from)).chain(flags.map(Into::into)))?;
    service.wait_until("the virtual node to be Ready", || Ok(ready(&run.cluster.api().get(&path(name))?)))?;
    service.pid()
}

fn stop(run: &Run, name: &str) -> Result<()> {
    run.cluster.service(name).stop()?;
    run.cluster.api().delete(&path(name))
}

fn path(node: &str) -> String {
    format!("/api/v1/nodes/{node}")
}
