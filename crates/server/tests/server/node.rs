//! Stand-ins for everything behind the server.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use ferrolet_api::{Body, Lane, Transport};
use ferrolet_backend::{
    ByteStream, Capabilities, ContainerTarget, Error, LogOptions, NodeBackend, NodeDescription, PodExt, Relay, Result,
    RunOutcome, Stdio, Timestamp,
    api::Pod,
    async_trait, byte_stream,
    stats::{ContainerStats, CpuStats, Detail, MemoryStats, PodStats, Summary},
};
use ferrolet_server::{MetricsPage, PodDirectory};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

/// Holds `default/web`, whose container `main` runs and `late` waits, and `default/queued`.
#[derive(Default)]
pub struct Directory {
    pub problem: Mutex<Option<String>>,
}

#[async_trait]
impl PodDirectory for Directory {
    fn pods(&self) -> Vec<Arc<Pod>> {
        let web = json!({
            "metadata": { "namespace": "default", "name": "web", "uid": "u1" },
            "spec": { "containers": [{ "name": "main" }, { "name": "late" }] },
            "status": { "containerStatuses": [
                { "name": "main", "image": "web:1", "containerID": "test://c1", "state": { "running": {} } },
                { "name": "late", "state": { "waiting": { "reason": "ContainerCreating" } } },
            ] },
        });
        let queued = json!({ "metadata": { "namespace": "default", "name": "queued", "uid": "u2" } });
        [web, queued].map(|pod| Arc::new(serde_json::from_value(pod).unwrap())).into()
    }

    fn find(&self, namespace: &str, name: &str, uid: Option<&str>) -> Option<Arc<Pod>> {
        let named = |pod: &Arc<Pod>| (pod.namespace(), pod.name()) == (namespace, name);
        self.pods().into_iter().find(named).filter(|pod| uid.is_none_or(|uid| uid == pod.uid()))
    }

    async fn run(&self, target: &ContainerTarget, command: &[String]) -> Result<RunOutcome> {
        let output = format!("{} {command:?}", target.id).into();
        Ok(RunOutcome::Exited { code: (command == ["false"]).into(), output })
    }

    fn metrics(&self, page: MetricsPage) -> String {
        format!("{page:?}")
    }

    fn health(&self) -> Result<(), String> {
        self.problem.lock().clone().map_or(Ok(()), Err)
    }
}

/// Can do nothing that is optional.
pub struct Bare;

#[async_trait]
impl NodeBackend for Bare {
    async fn describe(&self) -> Result<NodeDescription> {
        Ok(NodeDescription::default())
    }
}

/// Has logs, exec and stats. With a URL, it relays streams.
#[derive(Default)]
pub struct Able(pub Option<String>);

#[async_trait]
impl NodeBackend for Able {
    async fn describe(&self) -> Result<NodeDescription> {
        Ok(NodeDescription::default())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { relays_streams: self.0.is_some(), ..Capabilities::default() }
    }

    async fn logs(&self, target: &ContainerTarget, options: &LogOptions) -> Result<ByteStream> {
        let line = byte_stream(format!("log of {}\n", target.id));
        Ok(if options.follow { Box::pin(line.chain(stream::pending())) } else { line })
    }

    async fn exec(&self, _: &ContainerTarget, command: &[String], stdio: Stdio) -> Result<i32> {
        assert_ne!(command, ["panic"]);
        stdio.stdout.unwrap().write_all(command.join("+").as_bytes()).await?;
        Ok(0)
    }

    async fn relay(&self, _: Relay<'_>) -> Result<http::Uri> {
        self.0.as_deref().unwrap().parse().map_err(Error::failed)
    }

    async fn stats(&self, pods: &[Arc<Pod>], detail: Detail) -> Result<Summary> {
        let time = Timestamp::from_millisecond(1_700_000_000_250).unwrap();
        let (cpu, memory) =
            (Some(CpuStats::used(time, Duration::from_millis(1500))), Some(MemoryStats::used(time, 64)));
        let containers =
            vec![ContainerStats { name: "main".into(), start_time: time, cpu, memory, ..Default::default() }];
        let ephemeral_storage = (detail == Detail::Full).then(Default::default);
        let mut summary = Summary::default();
        summary.node.cpu = cpu;
        summary.pods.push(PodStats {
            pod_ref: pods[0].to_ref(),
            containers,
            memory,
            ephemeral_storage,
            ..Default::default()
        });
        Ok(summary)
    }
}

/// Reviews tokens and permissions. The token `for-X` is user X's. The group `admins` may do anything, `reader` may
/// `get nodes/proxy`, `scraper` may `get nodes/metrics`, and asking about `unlucky` fails.
#[derive(Default)]
pub struct ApiServer {
    /// The spec of each review.
    pub asked: Mutex<Vec<Value>>,
}

#[async_trait]
impl Transport for ApiServer {
    async fn send(&self, _: Lane, request: http::Request<Bytes>) -> Result<http::Response<Body>, ferrolet_api::Error> {
        let spec = serde_json::from_slice::<Value>(request.body()).unwrap()["spec"].take();
        self.asked.lock().push(spec.clone());
        let status = match request.uri().path() {
            "/apis/authentication.k8s.io/v1/tokenreviews" => match spec["token"].as_str().unwrap().strip_prefix("for-")
            {
                Some(name) => json!({ "authenticated": true, "user": { "username": name, "extra": { "k": ["v"] } } }),
                None => json!({ "user": {}, "error": "unknown token" }),
            },
            "/apis/authorization.k8s.io/v1/subjectaccessreviews" => {
                let wish = &spec["resourceAttributes"];
                let wish = [&spec["user"], &wish["verb"], &wish["subresource"]].map(|part| part.as_str().unwrap());
                let granted = matches!(wish, ["reader", "get", "proxy"] | ["scraper", "get", "metrics"]);
                json!({ "allowed": granted || spec["groups"][0] == "admins" })
            }
            other => panic!("unexpected call to {other}"),
        };
        let body = stream::iter([Ok(json!({ "status": status }).to_string().into())]).boxed();
        Ok(http::Response::builder().status(if spec["user"] == "unlucky" { 403 } else { 201 }).body(body).unwrap())
    }
}
