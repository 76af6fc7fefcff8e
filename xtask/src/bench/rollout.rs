//! A Deployment's rolling update, under the default strategy.

use std::time::Instant;

use anyhow::{Result, ensure};
use ferrolet_testbed::images::BUSYBOX_2;
use ferrolet_testbed::object::{SLEEP, container, ready};
use ferrolet_testbed::until;
use serde_json::{Value, json};

use super::run::{NAMESPACE, Run};

const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const NAME: &str = "rolling";

pub fn measure(run: &mut Run, replicas: usize) -> Result<()> {
    let (api, path, labels) = (run.cluster.api(), format!("{DEPLOYMENTS}/{NAME}"), json!({"app": NAME}));
    let deployments = api.watch(DEPLOYMENTS)?;
    let is_complete = |generation: u64| {
        move |deployment: &Value| {
            let (status, counts) = (&deployment["status"], ["replicas", "updatedReplicas", "availableReplicas"]);
            status["observedGeneration"] == generation && counts.iter().all(|count| status[count] == replicas)
        }
    };
    // Probed every second, the shortest period that a user can ask for.
    let probe = json!({"readinessProbe": {"httpGet": {"port": 80, "path": "/hostname"}, "periodSeconds": 1}});
    let server = container("main", &format!("httpd -h /etc; {SLEEP}"), probe);
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [server]}});
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    api.create(DEPLOYMENTS, &json!({"metadata": {"name": NAME}, "spec": spec}))?;
    deployments.first(NAME, is_complete(1))?;

    let began = Instant::now();
    api.patch(&path, &json!({"spec": {"template": {"spec": {"containers": [{"name": "main", "image": BUSYBOX_2}]}}}}))?;
    let took = deployments.first(NAME, is_complete(2))?.at - began;

    let pods = || api.list(&format!("{NAMESPACE}/pods"));
    let is_new = |pod: &&Value| ready(pod) && pod["status"]["containerStatuses"][0]["image"] == BUSYBOX_2;
    ensure!(pods()?.iter().filter(is_new).count() == replicas, "not all replicas run the new image");
    api.delete(&format!("{path}?propagationPolicy=Background"))?;
    until("the Deployment's pods to go", || Ok(pods()?.is_empty()))?;
    run.record(&format!("Roll out a new image to {replicas} replicas"), "s", took.as_secs_f64());
    Ok(())
}
