//! The floor of a pod's start, end and deletion: what the runtime takes for the same work with no agent.
//!
//! Those rows also hold the API server's time, which is measured here on pods that no agent serves.

mod containerd;
mod crun;
mod grpc;

use std::time::{Duration, Instant};

use anyhow::Result;
use ferrolet_testbed::Runtime;
use ferrolet_testbed::object::phase;
use serde_json::json;

use super::run::{NAMESPACE, Run, milliseconds};

/// One sample of each row.
struct Times {
    start: Duration,
    delete: Duration,
    job: Duration,
}

pub fn measure(run: &mut Run, samples: usize) -> Result<()> {
    if run.is_stock() {
        return Ok(());
    }
    let times = match run.runtime() {
        Runtime::Containerd => containerd::measure(&run.cluster, samples)?,
        Runtime::Builtin => crun::measure(run, samples)?,
    };
    let all = |time: fn(&Times) -> Duration| times.iter().map(|it| milliseconds(time(it))).collect();
    run.record_floor("Start a pod", all(|it| it.start));
    run.record_floor("Delete a pod", all(|it| it.delete));
    run.record_floor("Run a Job's pod", all(|it| it.job));

    let (mut starts, mut deletions) = (Vec::new(), Vec::new());
    for sample in 0..samples {
        let (start, deletion) = api_server(run, &format!("unserved-{sample}"))?;
        starts.push(milliseconds(start));
        deletions.push(milliseconds(deletion));
    }
    run.record_samples("The API server's share of a pod's start", "ms", starts);
    run.record_samples("The API server's share of a pod's deletion", "ms", deletions);
    Ok(())
}

/// The writes that a start and a deletion need, each made as soon as the watch shows the one before.
fn api_server(run: &Run, name: &str) -> Result<(Duration, Duration)> {
    let (api, path) = (run.cluster.api(), format!("{NAMESPACE}/pods/{name}"));
    let report = |phase| api.patch(&format!("{path}/status"), &json!({"status": {"phase": phase}}));
    let began = Instant::now();
    run.create_pod(name, json!({"nodeName": "absent"}))?;
    run.pods.first(name, |_| true)?;
    report("Running")?;
    let start = run.pods.first(name, phase("Running"))?.at - began;

    let began = Instant::now();
    api.delete(&path)?;
    run.pods.first(name, |pod| !pod["metadata"]["deletionTimestamp"].is_null())?;
    report("Succeeded")?;
    api.delete(&format!("{path}?gracePeriodSeconds=0"))?;
    Ok((start, run.pods.deletion(name)?.at - began))
}
