//! `kubectl exec`, `cp` and `port-forward`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::Client;
use ferrolet_testbed::object::text;
use serde_json::Value;

use super::run::{NAMESPACE, Run, milliseconds};
use super::transfer::{
    SERVER, Transfer, kubectl, plain_relay_cpu, record_cpu, samples, shared, spawn, time_output, time_printing,
};

pub fn measure(run: &mut Run, size: usize) -> Result<()> {
    let transfer = Transfer::prepare(run, size)?;
    let pod = run.cluster.api().get(&format!("{NAMESPACE}/pods/{SERVER}"))?;
    exec_latency(run, &pod)?;

    let (floor, relay) = (transfer.without_agent(run)?, plain_relay_cpu()?);
    let record = |run: &mut Run, what: &str, took: f64| {
        let name = format!("{what}: {size} MiB");
        run.record(&name, "ms", took);
        run.record_floor(&name, vec![floor]);
    };
    let (what, before) = ("kubectl exec, output", run.agent_cpu()?);
    let cat = kubectl(run, &["exec", SERVER, "--", "cat", "/data/text"]);
    record(run, what, time_output(run, cat, |output| transfer.check(output, size))?);
    record_cpu(run, what, before, size, relay)?;

    let check_copy = |run: &Run| {
        let copy = run.cluster.path(&shared("copy"));
        transfer.check(File::open(&copy)?, size)?;
        anyhow::Ok(fs::remove_file(copy)?)
    };
    let (what, before) = ("kubectl exec, input", run.agent_cpu()?);
    // containerd ends a session whose output closes, so the shell stays until the copy is made.
    let mut cat = kubectl(run, &["exec", "-i", SERVER, "--", "sh", "-c", "cat >/data/copy && echo done"]);
    cat.stdin(File::open(run.cluster.path(&shared("text")))?);
    record(run, what, time_printing(run, cat, b"done\n")?);
    record_cpu(run, what, before, size, relay)?;
    check_copy(run)?;

    for (what, from, to) in [
        ("kubectl cp from a pod", format!("{SERVER}:data/text"), shared("copy")),
        ("kubectl cp to a pod", shared("text"), format!("{SERVER}:/data/copy")),
    ] {
        record(run, what, time_printing(run, kubectl(run, &["cp", &from, &to]), b"")?);
        check_copy(run)?;
    }

    let (_forwarder, output) = spawn(run, kubectl(run, &["port-forward", "--address=127.0.0.1", SERVER, ":80"]))?;
    let port = forwarded_port(BufReader::new(output))?;
    let (what, before) = ("kubectl port-forward", run.agent_cpu()?);
    let mut wget = run.cluster.command("busybox");
    wget.args(["wget", "-qO-", &format!("http://127.0.0.1:{port}/text")]);
    record(run, what, time_output(run, wget, |output| transfer.check(output, size))?);
    record_cpu(run, what, before, size, relay)?;

    let name = "kubectl port-forward: a request on a new connection";
    run.record_samples(name, "ms", requests(&run.cluster.http("127.0.0.1", port)?)?);
    run.record_floor(name, requests(&run.cluster.http(text(&pod["status"]["podIP"]), 80)?)?);
    transfer.clean_up(run)
}

/// The floor is what no agent can save: kubectl's start and its look at the pod, and then runc's or crun's own exec.
fn exec_latency(run: &mut Run, pod: &Value) -> Result<()> {
    let name = "kubectl exec of a command that does nothing";
    let times = samples(100, || time_printing(run, kubectl(run, &["exec", SERVER, "--", "true"]), b""))?;
    let id = text(&pod["status"]["containerStatuses"][0]["containerID"]).rsplit('/').next().unwrap_or_default();
    let floors = samples(20, || {
        let look = time_printing(run, kubectl(run, &["get", "pod", SERVER, "--output=name"]), b"pod/server\n")?;
        Ok(look + time_printing(run, runtime_exec(run, id)?, b"")?)
    })?;
    run.record_samples(name, "ms", times);
    run.record_floor(name, floors);
    Ok(())
}

/// Each OCI runtime keeps a file of its own name for a container, in a directory under its root.
fn runtime_exec(run: &Run, id: &str) -> Result<Command> {
    let (crun, runc) = (format!("*/{id}/status"), format!("*/{id}/state.json"));
    let find = ["/run", "-xdev", "(", "-path", &crun, "-o", "-path", &runc, ")", "-print", "-quit"];
    let found = run.cluster.run(run.cluster.command("find").args(find))?;
    let root = Path::new(found.trim()).ancestors().nth(2).context("no OCI runtime has the container")?;
    let mut command = run.cluster.command(if found.trim().ends_with("status") { "crun" } else { "runc" });
    command.arg("--root").arg(root).args(["exec", id, "true"]);
    Ok(command)
}

/// Reads `Forwarding from 127.0.0.1:PORT -> 80`, and discards the lines that follow.
fn forwarded_port(mut output: impl BufRead + Send + 'static) -> Result<u16> {
    let mut line = String::new();
    output.read_line(&mut line)?;
    thread::spawn(move || io::copy(&mut output, &mut io::sink()));
    line.split([':', ' ']).nth(3).and_then(|port| port.parse().ok()).with_context(|| format!("kubectl said {line:?}"))
}

/// The server closes each connection after one answer.
fn requests(client: &Client) -> Result<Vec<f64>> {
    samples(100, || {
        let began = Instant::now();
        ensure!(client.get("/small")?.success()? == "hello", "the answer is wrong");
        Ok(milliseconds(began.elapsed()))
    })
}
