//! One agent's run of the benchmark: its cluster, its rows, and the ways to time a pod.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferrolet_testbed::object::{pod, ready};
use ferrolet_testbed::{AGENT, Agent, Cluster, NODE, Runtime, Watch, until_within};
use serde_json::{Value, json};

use super::usage;

pub const NAMESPACE: &str = "/api/v1/namespaces/default";
/// A thousand pods on two cores take this order of time.
const PATIENCE: Duration = Duration::from_secs(900);

pub struct Row {
    pub name: String,
    pub unit: &'static str,
    pub value: f64,
}

pub struct Run {
    pub pods: Watch,
    pub cluster: Cluster,
    rows: Vec<Row>,
}

impl Run {
    pub fn without_agent(runtime: Runtime) -> Result<Self> {
        let cluster = Cluster::up()?;
        cluster.use_runtime(runtime)?;
        let pods = cluster.api().watch(&format!("{NAMESPACE}/pods"))?.with_patience(PATIENCE);
        Ok(Self { pods, cluster, rows: Vec::new() })
    }

    /// Starts a cluster and the agent, and takes the measurements that every run has.
    pub fn start(agent: &Agent) -> Result<Self> {
        let mut run = Self::without_agent(agent.runtime())?;
        let nodes = run.cluster.api().watch("/api/v1/nodes")?;

        let began = Instant::now();
        run.cluster.start_agent(agent)?;
        run.record_time("node ready", nodes.first(NODE, ready)?.at - began);

        // This pulls the images, and makes the agent touch the code that a working node needs.
        run.time_pod("first", json!({}), ready)?;
        run.delete_all_pods()?;
        run.record("0 pods: agent memory", "MiB", usage::memory_mib(run.agent_pid()?)?);
        Ok(run)
    }

    pub fn into_rows(self) -> Vec<Row> {
        self.rows
    }

    pub fn agent_pid(&self) -> Result<u32> {
        self.cluster.service(AGENT).pid()
    }

    pub fn record(&mut self, name: &str, unit: &'static str, value: f64) {
        eprintln!("    {name}: {value:.1} {unit}");
        self.rows.push(Row { name: name.to_owned(), unit, value });
    }

    pub fn record_time(&mut self, name: &str, time: Duration) {
        self.record(name, "ms", time.as_secs_f64() * 1000.0);
    }

    /// Records the median of `samples` calls of `once`, which is told each sample's number.
    pub fn record_median(
        &mut self,
        name: &str,
        samples: usize,
        once: impl Fn(&Self, u32) -> Result<Duration>,
    ) -> Result<()> {
        let mut times = Vec::new();
        for sample in 0..u32::try_from(samples)? {
            // Pauses spread evenly over a second keep the samples out of step with any polling loop.
            sleep(Duration::from_secs_f64((f64::from(sample + 1) * 0.618).fract()));
            times.push(once(self, sample).with_context(|| name.to_owned())?);
        }
        times.sort();
        self.record_time(name, (times[(samples - 1) / 2] + times[samples / 2]) / 2);
        Ok(())
    }

    pub fn create_pod(&self, name: &str, spec: Value) -> Result<Value> {
        self.cluster.api().create(&format!("{NAMESPACE}/pods"), &pod(name, spec))
    }

    /// The time from asking for a pod until a watcher sees `test` hold for it.
    pub fn time_pod(&self, name: &str, spec: Value, test: impl Fn(&Value) -> bool) -> Result<Duration> {
        let began = Instant::now();
        let created = self.create_pod(name, spec)?;
        let is_it = |pod: &Value| pod["metadata"]["uid"] == created["metadata"]["uid"];
        Ok(self.pods.first(name, |pod| is_it(pod) && test(pod))?.at - began)
    }

    pub fn delete_all_pods(&self) -> Result<()> {
        let (api, pods) = (self.cluster.api(), format!("{NAMESPACE}/pods"));
        api.delete(&pods)?;
        until_within("all pods to go", PATIENCE, || Ok(api.list(&format!("{pods}?limit=1"))?.is_empty()))
    }
}
