//! How long a change to a ConfigMap takes to reach a pod's volume.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::PATIENCE;
use ferrolet_testbed::object::{SLEEP, container, ready, text};
use serde_json::json;

use super::run::{NAMESPACE, Run, milliseconds};

/// The stock kubelet takes over a minute, so each sample has a pod of its own and they overlap.
const STAGGER: Duration = Duration::from_millis(200);

pub fn measure(run: &mut Run, samples: usize) -> Result<()> {
    let names: Vec<_> = (0..samples).map(|n| format!("config-{n}")).collect();
    for name in &names {
        let map = json!({"metadata": {"name": name}, "data": {"key": "old"}});
        run.cluster.api().create(&format!("{NAMESPACE}/configmaps"), &map)?;
        let reader = container("main", SLEEP, json!({"volumeMounts": [{"name": "map", "mountPath": "/map"}]}));
        let volume = json!({"name": "map", "configMap": {"name": name}});
        run.create_pod(name, json!({"containers": [reader], "volumes": [volume]}))?;
    }
    let file_of = |name: &String| {
        let pod = run.pods.first(name, ready)?.object;
        Ok(format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~configmap/map/key", text(&pod["metadata"]["uid"])))
    };
    let files = names.iter().map(file_of).collect::<Result<Vec<_>>>()?;
    // The syncs that follow a start would pick the change up by luck.
    sleep(Duration::from_secs(3));

    let cluster = &run.cluster;
    let update = |name: &str, file: &str| {
        let began = Instant::now();
        cluster.api().patch(&format!("{NAMESPACE}/configmaps/{name}"), &json!({"data": {"key": "new"}}))?;
        while !cluster.read(file).is_ok_and(|value| value == "new") {
            ensure!(began.elapsed() < PATIENCE, "the change never reached {file}");
            sleep(began.elapsed() / 50);
        }
        Ok(milliseconds(began.elapsed()))
    };
    let times = thread::scope(|scope| {
        let mut updates = Vec::new();
        for (name, file) in names.iter().zip(&files) {
            updates.push(scope.spawn(|| update(name, file)));
            sleep(STAGGER);
        }
        updates.into_iter().map(|update| update.join().ok().context("a thread panicked")?).collect::<Result<_>>()
    })?;
    run.record_samples("ConfigMap change to file", "ms", times);
    Ok(())
}
