//! Pods behind a Service, with the real kube-proxy.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ferrolet_testbed::images::BUSYBOX_2;

use crate::harness::*;

pub const CASES: &[Case] = &[case!(rolling_update_loses_no_request).alone()];

const PROXY: &str = "kube-proxy";

/// Runs `body` while Services carry traffic, and puts the node's firewall back afterwards.
fn with_proxy(t: &Test, body: impl FnOnce() -> Result<()>) -> Result<()> {
    // A zero leaves a setting alone. The size of the connection table is the whole machine's.
    let command = "exec kube-proxy --kubeconfig=$KUBECONFIG --proxy-mode=iptables --oom-score-adj=0 \
        --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0";
    t.cluster.service(PROXY).launch(["sh", "-c", command])?;
    let outcome = body();
    t.cluster.service(PROXY).stop()?;
    // It fails over the rules of other modes, on a kernel that lacks those.
    t.cluster.output(t.cluster.command(PROXY).arg("--cleanup"), "")?;
    outcome
}

/// Two servers that answer with their image's version. They are slow to listen, and die the moment they are signalled.
fn deployment() -> Value {
    let script = "trap 'exit 0' TERM; echo -n $IMAGE_VERSION >/tmp/index.html; sleep 1; httpd -f -h /tmp & wait";
    let fields = json!({
        "readinessProbe": probe(json!({"httpGet": {"port": 80}})),
        "lifecycle": {"preStop": {"sleep": {"seconds": 15}}},
    });
    json!({
        "metadata": {"name": "web"},
        "spec": {
            "replicas": 2,
            "selector": {"matchLabels": {"app": "web"}},
            "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
            "template": {"metadata": {"labels": {"app": "web"}}, "spec": running(script, fields)},
        },
    })
}

fn rolling_update_loses_no_request(t: &Test) -> Result<()> {
    let service = t.add("services", "web", json!({"spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}}))?;
    let client = t.cluster.http(text(&service["spec"]["clusterIP"]), 80)?;
    let deployments = format!("/apis/apps/v1/namespaces/{}/deployments", t.namespace);
    let web = format!("{deployments}/web");
    t.api.create(&deployments, &deployment())?;

    let outcome = with_proxy(t, || {
        t.api.wait_for(&web, "available", |web| web["status"]["availableReplicas"] == 2)?;
        // Without its rule, a connection to the Service's address would only time out.
        t.cluster.service(PROXY).wait_until("the Service's rules", || {
            Ok(t.cluster.run(&mut t.cluster.command("iptables-save"))?.contains(&format!("{}/web ->", t.namespace)))
        })?;

        let answers = thread::scope(|scope| {
            let (updating, updated) = mpsc::channel::<()>();
            let mut answers = BTreeMap::<String, u32>::new();
            let mut ask = || {
                let answer = client.get("/").and_then(|response| response.success());
                *answers.entry(answer.unwrap_or_else(|error| format!("{error:#}"))).or_default() += 1;
            };
            ask();
            let update = scope.spawn(|| {
                let _until_the_end = updating;
                replace_image(t, &web)
            });
            while updated.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
                ask();
            }
            update.join().expect("the update panicked").map(|()| answers)
        })?;
        assert!(answers.keys().eq(["1", "2"]), "the answers and their counts: {answers:?}");
        Ok(())
    });
    t.api.delete(&web)?;
    outcome
}

/// Rolls the second image out, and waits until the old pods are gone.
fn replace_image(t: &Test, deployment: &str) -> Result<()> {
    let containers = json!([{"name": "main", "image": BUSYBOX_2}]);
    t.api.patch(deployment, &json!({"spec": {"template": {"spec": {"containers": containers}}}}))?;
    until("only the new pods to be left", || {
        let pods = t.api.list(&t.path("pods"))?;
        Ok(pods.len() == 2 && pods.iter().all(|pod| ready(pod) && main_of(pod)["image"] == BUSYBOX_2))
    })
}
