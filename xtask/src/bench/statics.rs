//! How long a change in the manifest directory takes to show in a mirror pod.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::object::{SLEEP, container, pod, ready};
use ferrolet_testbed::{MANIFESTS, NODE, PATIENCE, eventually, until};
use serde_json::{Value, json};

use super::run::{NAMESPACE, Run};

pub fn measure(run: &mut Run, samples: usize) -> Result<()> {
    run.record_times("Add a static pod", samples, |run, n| declare(run, n, "first"))?;
    run.record_times("Change a static pod", samples, |run, n| declare(run, n, "second"))?;
    run.record_times("Remove a static pod", samples, remove)
}

/// Renames a manifest into place, and gives the time until the mirror shows that version as Ready.
fn declare(run: &Run, sample: u32, version: &str) -> Result<Duration> {
    let main = container("main", &script(sample, version), json!({}));
    let mut manifest = pod(&format!("static-{sample}"), json!({"nodeName": null, "containers": [main]}));
    manifest["metadata"]["labels"] = json!({"version": version});
    let hidden = format!("{MANIFESTS}/.draft");
    run.cluster.write(&hidden, manifest.to_string())?;

    let began = Instant::now();
    fs::rename(run.cluster.path(&hidden), run.cluster.path(&file(sample)))?;
    let is_it = |pod: &Value| pod["metadata"]["labels"]["version"] == version && ready(pod);
    let took = run.pods.first(&mirror(sample), is_it)?.at - began;
    let log = format!("{NAMESPACE}/pods/{}/log", mirror(sample));
    until("the new container's log", || Ok(run.cluster.api().text(&log)?.starts_with(version)))?;
    Ok(took)
}

/// The time until the container has ended and the mirror has gone.
fn remove(run: &Run, sample: u32) -> Result<Duration> {
    let script = script(sample, "second");
    let runs_it = |process: &PathBuf| fs::read_to_string(process.join("cmdline")).is_ok_and(|it| it.contains(&script));
    let mut processes = fs::read_dir(run.cluster.path("/proc"))?.flatten().map(|entry| entry.path());
    let shell = processes.find(runs_it).context("the static pod does not run")?;
    let uid = run.cluster.api().get(&format!("{NAMESPACE}/pods/{}", mirror(sample)))?["metadata"]["uid"].take();

    let began = Instant::now();
    fs::remove_file(run.cluster.path(&file(sample)))?;
    while runs_it(&shell) {
        ensure!(began.elapsed() < PATIENCE, "the static pod never stopped");
        sleep(Duration::from_millis(1));
    }
    let stopped = Instant::now();
    let gone = eventually("the mirror pod to go", || {
        let versions = run.pods.history(&mirror(sample))?;
        versions.into_iter().find(|it| it.deleted && it.object["metadata"]["uid"] == uid).context("it is still there")
    })?;
    Ok(gone.at.max(stopped) - began)
}

fn script(sample: u32, version: &str) -> String {
    format!("echo {version} {sample}; {SLEEP}")
}

fn file(sample: u32) -> String {
    format!("{MANIFESTS}/static-{sample}.json")
}

fn mirror(sample: u32) -> String {
    format!("static-{sample}-{NODE}")
}
