//! Sustained churn: one Job that runs many short pods, ten at a time.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::object::{container, items, phase, text};
use serde_json::{Value, json};

use super::run::{NAMESPACE, PATIENCE, Run, milliseconds};
use super::usage::{self, Cpu};

const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";
const NAME: &str = "churn";
const PARALLELISM: usize = 10;

pub fn measure(run: &mut Run, pods: usize) -> Result<()> {
    let label = |row: &str| format!("A Job of {pods} pods, {PARALLELISM} at a time: {row}");
    let template = json!({"spec": {"restartPolicy": "Never", "containers": [container("main", "true", json!({}))]}});
    let spec = json!({"completions": pods, "parallelism": PARALLELISM, "backoffLimit": 0, "template": template});
    let jobs = run.cluster.api().watch(JOBS)?.with_patience(PATIENCE);

    let memory = usage::anonymous_mib(run.agent_pid()?)?;
    let (began, before) = (Instant::now(), Cpu::read(&run.cluster)?);
    run.cluster.api().create(JOBS, &json!({"metadata": {"name": NAME}, "spec": spec}))?;
    let is_over = |job: &Value| items(&job["status"]["conditions"]).iter().any(|it| it["status"] == "True");
    let end = jobs.first(NAME, is_over)?;
    let spent = Cpu::read(&run.cluster)?.since(&before);
    let grown = usage::anonymous_mib(run.agent_pid()?)? - memory;
    ensure!(end.object["status"]["failed"].is_null(), "the Job failed: {}", end.object["status"]);

    let made = run.cluster.api().list(&format!("{NAMESPACE}/pods?labelSelector=job-name%3D{NAME}"))?;
    let names: BTreeSet<_> = made.iter().map(|pod| text(&pod["metadata"]["name"])).collect();
    ensure!(names.len() == pods, "the Job needed {} pods for {pods} completions", names.len());
    let mut lives = Vec::new();
    for name in names {
        let born = run.pods.history(name)?.first().context("the watch missed a pod")?.at;
        lives.push(milliseconds(run.pods.first(name, phase("Succeeded"))?.at - born));
    }
    // The Job controller gathers its pods' changes for a second before it acts, under any agent.
    run.record(&label("until complete"), "s", (end.at - began).as_secs_f64());
    run.record_samples(&label("a pod's creation to its success"), "ms", lives);
    run.record(&label("agent CPU for each pod"), "ms", milliseconds(spent.agent) / pods as f64);
    run.record(&label("agent memory for each finished pod"), "KiB", grown.max(0.0) * 1024.0 / pods as f64);

    run.cluster.api().delete(&format!("{JOBS}/{NAME}?propagationPolicy=Background"))
}
