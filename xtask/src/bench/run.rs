//! One agent's run of the benchmark: its cluster, its rows, and the ways to time a pod.

use std::mem;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ferrolet_testbed::object::{pod, ready};
use ferrolet_testbed::{AGENT, AGENT_PORT, Agent, Cluster, NODE, Runtime, Watch, until_within};
use serde_json::{Value, json};

use super::figures::{Figure, Samples, rounded};
use super::usage;

pub const NAMESPACE: &str = "/api/v1/namespaces/default";
/// A thousand pods on two cores take this order of time.
pub const PATIENCE: Duration = Duration::from_secs(900);

pub struct Run {
    pub pods: Watch,
    pub cluster: Cluster,
    pub agent: Agent,
    figures: Vec<Figure>,
}

/// How pods that were created together started.
pub struct Burst {
    pub all_ready: Duration,
    /// For each pod, from its own creation.
    pub each_ready: Vec<Duration>,
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// Pauses spread evenly over a second keep the samples out of step with the stock kubelet's polling loops.
pub fn stagger(sample: u32) {
    sleep(Duration::from_secs_f64((f64::from(sample + 1) * 0.618).fract()));
}

impl Run {
    /// A cluster with the runtime of `agent`, which is not started.
    pub fn prepare(agent: &Agent) -> Result<Self> {
        let cluster = Cluster::up()?;
        cluster.use_runtime(agent.runtime())?;
        let pods = cluster.api().watch(&format!("{NAMESPACE}/pods"))?.with_patience(PATIENCE);
        Ok(Self { pods, cluster, agent: agent.clone(), figures: Vec::new() })
    }

    /// Starts a cluster and the agent, and takes the measurements that every run has.
    pub fn start(agent: &Agent) -> Result<Self> {
        let mut run = Self::prepare(agent)?;
        let nodes = run.cluster.api().watch("/api/v1/nodes")?;

        let began = Instant::now();
        run.cluster.start_agent(agent)?;
        run.record_time("Agent start to Ready node", nodes.first(NODE, ready)?.at - began);

        // This pulls the images, and makes the agent touch the code that a working node needs.
        run.time_pod("first", json!({}), ready)?;
        run.delete_all_pods()?;
        run.record("Agent memory with no pods", "MiB", usage::memory_mib(run.agent_pid()?)?);
        Ok(run)
    }

    /// Goes on with a new cluster and a new agent.
    pub fn renew(&mut self) -> Result<()> {
        let figures = mem::take(&mut self.figures);
        *self = Self { figures, ..Self::start(&self.agent)? };
        Ok(())
    }

    pub fn take_figures(&mut self) -> impl Iterator<Item = Figure> {
        self.figures.drain(..)
    }

    pub fn is_stock(&self) -> bool {
        self.agent.is_stock()
    }

    pub fn runtime(&self) -> Runtime {
        self.agent.runtime()
    }

    pub fn agent_pid(&self) -> Result<u32> {
        self.cluster.service(AGENT).pid()
    }

    /// The CPU time that the agent has used so far.
    pub fn agent_cpu(&self) -> Result<Duration> {
        usage::process_cpu(self.agent_pid()?)
    }

    /// How long the runtime has taken so far to make sandboxes and to create and start containers, by the agent's count.
    pub fn runtime_time(&self) -> Result<Duration> {
        let page = self.cluster.https(AGENT_PORT)?.get("/metrics")?.success()?;
        let seconds = |call: &str| {
            let series = format!("kubelet_runtime_operations_duration_seconds_sum{{operation_type=\"{call}\"}} ");
            page.lines().find_map(|line| line.strip_prefix(&series)).map_or(Ok(0.0), str::parse)
        };
        Ok(Duration::from_secs_f64(
            seconds("run_podsandbox")? + seconds("create_container")? + seconds("start_container")?,
        ))
    }

    /// Kills the agent, and gives the time from its new start until a new pod is Ready. That pod is then deleted.
    pub fn restart_agent(&self) -> Result<Duration> {
        self.cluster.service(AGENT).kill()?;
        let began = Instant::now();
        self.cluster.service(AGENT).start()?;
        let name = format!("after-restart-{}", self.agent_pid()?);
        self.time_pod(&name, json!({}), ready)?;
        let time = began.elapsed();
        self.time_deletion(&name)?;
        Ok(time)
    }

    pub fn record(&mut self, name: &str, unit: &'static str, value: f64) {
        self.record_samples(name, unit, vec![value]);
    }

    pub fn record_time(&mut self, name: &str, time: Duration) {
        self.record(name, "ms", milliseconds(time));
    }

    /// # Panics
    /// If there are no values.
    pub fn record_samples(&mut self, name: &str, unit: &'static str, values: Vec<f64>) {
        let samples = Samples::new(values).unwrap_or_else(|| panic!("{name} has no samples"));
        eprintln!("    {name}: {} {unit}", rounded(samples.median()));
        self.figures.push(Figure { name: name.to_owned(), unit, samples, floor: None });
    }

    /// Gives a row of this part what the same work takes without the agent, in the row's unit.
    ///
    /// # Panics
    /// If the part has no such row.
    pub fn record_floor(&mut self, name: &str, values: Vec<f64>) {
        let row = self.figures.iter_mut().find(|it| it.name == name).unwrap_or_else(|| panic!("no row is {name}"));
        row.floor = Samples::new(values);
        row.floor.iter().for_each(|floor| eprintln!("    {name}, floor: {} {}", rounded(floor.median()), row.unit));
    }

    /// Records `samples` calls of `once`, which is told each sample's number. Each waits up to a second first.
    pub fn record_times(
        &mut self,
        name: &str,
        samples: usize,
        once: impl Fn(&Self, u32) -> Result<Duration>,
    ) -> Result<()> {
        let mut times = Vec::new();
        for sample in 0..u32::try_from(samples)? {
            stagger(sample);
            times.push(milliseconds(once(self, sample).with_context(|| name.to_owned())?));
        }
        self.record_samples(name, "ms", times);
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

    /// The time from asking for a pod's deletion until a watcher sees it gone. No earlier pod may have had its name.
    pub fn time_deletion(&self, name: &str) -> Result<Duration> {
        let began = Instant::now();
        self.cluster.api().delete(&format!("{NAMESPACE}/pods/{name}"))?;
        Ok(self.pods.deletion(name)?.at - began)
    }

    /// Creates plain pods as fast as the API server takes them.
    pub fn start_burst(&self, names: &[String]) -> Result<Burst> {
        let began = Instant::now();
        let create = |name: &String| {
            let asked = Instant::now();
            self.create_pod(name, json!({})).map(|_| asked)
        };
        let asked = names.iter().map(create).collect::<Result<Vec<_>>>()?;
        let ready = names.iter().map(|name| Ok(self.pods.first(name, ready)?.at)).collect::<Result<Vec<_>>>()?;
        let each_ready = ready.iter().zip(asked).map(|(ready, asked)| *ready - asked).collect();
        Ok(Burst { all_ready: ready.into_iter().fold(began, Instant::max) - began, each_ready })
    }

    /// Deletes all pods, and gives the time until the last of these was gone.
    pub fn time_deleting(&self, names: &[String]) -> Result<Duration> {
        let began = Instant::now();
        self.cluster.api().delete(&format!("{NAMESPACE}/pods"))?;
        names.iter().try_fold(Duration::ZERO, |latest, name| Ok(latest.max(self.pods.deletion(name)?.at - began)))
    }

    pub fn delete_all_pods(&self) -> Result<()> {
        let (api, pods) = (self.cluster.api(), format!("{NAMESPACE}/pods"));
        api.delete(&pods)?;
        until_within("all pods to go", PATIENCE, || Ok(api.list(&format!("{pods}?limit=1"))?.is_empty()))
    }
}
