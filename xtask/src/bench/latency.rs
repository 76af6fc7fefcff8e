//! How long one pod's steps take on an idle node, as a client of the API server sees them.

use std::time::Duration;

use anyhow::Result;
use ferrolet_testbed::object::{SLEEP, container, phase, ready};
use serde_json::json;

use super::floor;
use super::run::Run;

pub fn measure(run: &mut Run, samples: usize) -> Result<()> {
    run.record_times("Start a pod", samples, |run, n| run.time_pod(&format!("plain-{n}"), json!({}), ready))?;
    run.record_times("Delete a pod", samples, |run, n| run.time_deletion(&format!("plain-{n}")))?;
    run.record_times("Run a Job's pod", samples, |run, n| {
        let spec = json!({"restartPolicy": "Never", "containers": [container("main", "true", json!({}))]});
        run.time_pod(&format!("job-{n}"), spec, phase("Succeeded"))
    })?;
    floor::measure(run, samples)?;
    run.record_times("Start after three init containers", samples, |run, n| {
        let inits = ["a", "b", "c"].map(|name| container(name, "true", json!({})));
        run.time_pod(&format!("inits-{n}"), json!({"initContainers": inits}), ready)
    })?;
    run.record_times("Ready after the server listens", samples.min(5), ready_after_listening)
}

/// The time to Ready under a default probe, less the 1.5 to 7.5 s that the server takes to listen.
fn ready_after_listening(run: &Run, sample: u32) -> Result<Duration> {
    let delay = Duration::from_millis(1500) * (sample + 1);
    let script = format!("sleep {}; httpd; {SLEEP}", delay.as_secs_f64());
    let server = container("main", &script, json!({"readinessProbe": {"tcpSocket": {"port": 80}}}));
    Ok(run.time_pod(&format!("server-{sample}"), json!({"containers": [server]}), ready)?.saturating_sub(delay))
}
