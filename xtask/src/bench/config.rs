//! How long a change to a ConfigMap takes to reach a pod's volume.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrolet_testbed::PATIENCE;
use ferrolet_testbed::object::{SLEEP, container, ready, text};
use serde_json::json;

use super::run::{NAMESPACE, Run};

pub fn measure(run: &mut Run, samples: usize) -> Result<()> {
    run.record_median("configmap-update", samples, update)
}

fn update(run: &Run, sample: u32) -> Result<Duration> {
    let (api, name) = (run.cluster.api(), format!("config-{sample}"));
    api.create(&format!("{NAMESPACE}/configmaps"), &json!({"metadata": {"name": name}, "data": {"key": "old"}}))?;
    let reader = container("main", SLEEP, json!({"volumeMounts": [{"name": "map", "mountPath": "/map"}]}));
    run.create_pod(&name, json!({"containers": [reader], "volumes": [{"name": "map", "configMap": {"name": name}}]}))?;
    let pod = run.pods.first(&name, ready)?.object;
    let file =
        format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~configmap/map/key", text(&pod["metadata"]["uid"]));
    // The syncs that follow a start would pick the change up by luck.
    sleep(Duration::from_secs(3));

    let began = Instant::now();
    api.patch(&format!("{NAMESPACE}/configmaps/{name}"), &json!({"data": {"key": "new"}}))?;
    while !run.cluster.read(&file).is_ok_and(|value| value == "new") {
        ensure!(began.elapsed() < PATIENCE, "the change never reached {file}");
        sleep(Duration::from_millis(1));
    }
    Ok(began.elapsed())
}
