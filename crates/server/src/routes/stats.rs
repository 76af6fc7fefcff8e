//! `/stats/summary` and the pages under `/metrics`.

use ferrolet_backend::{
    Error, Timestamp,
    stats::{CpuStats, Detail, MemoryStats, Summary, SwapStats},
};
use ferrolet_formats::prometheus::{CONTENT_TYPE, Kind, Page, Value};

use super::{GET, GET_OR_POST, Request, Routes};
use crate::{
    MetricsPage,
    reply::{Answer, JSON, Reply},
};

impl Routes {
    pub(super) async fn stats(&self, path: &[&str], request: Request) -> Answer {
        let ["metrics", page @ ..] = path else {
            return match path {
                ["stats", "summary"] => self.summary(request.by(GET_OR_POST)?.with_form().await?).await,
                _ => Err(Reply::not_found()),
            };
        };
        request.by(GET)?;
        let text = match page {
            [] => self.directory.metrics(MetricsPage::Node),
            ["probes"] => self.directory.metrics(MetricsPage::Probes),
            ["slis"] => self.health_metrics(),
            ["resource"] => match self.backend.stats(&self.directory.declared_pods(), Detail::CpuAndMemory).await {
                Ok(summary) => resource_metrics(Some(&summary)),
                Err(Error::Unsupported) => return Err(Error::Unsupported.into()),
                Err(error) => {
                    tracing::warn!(%error, "cannot read the node's stats");
                    resource_metrics(None)
                }
            },
            ["cadvisor"] => {
                return Ok(Reply::stream(
                    CONTENT_TYPE,
                    self.backend.container_metrics(&self.directory.declared_pods()).await?,
                ));
            }
            _ => return Err(Reply::not_found()),
        };
        Ok(Reply::whole(CONTENT_TYPE, text))
    }

    async fn summary(&self, request: Request) -> Answer {
        let brief = request.query.get("only_cpu_and_memory") == Some("true");
        let detail = if brief { Detail::CpuAndMemory } else { Detail::Full };
        let mut summary = self.backend.stats(&self.directory.declared_pods(), detail).await?;
        summary.node.node_name.clone_from(&self.node_name);
        Ok(Reply::whole(JSON, serde_json::to_vec(&summary)?))
    }
}

/// The readings of the node, a pod or a container.
struct Usage<'a> {
    /// In alphabetical order, which metrics-server's parser relies on.
    labels: Vec<(&'static str, &'a str)>,
    cpu: Option<&'a CpuStats>,
    memory: Option<&'a MemoryStats>,
    swap: Option<&'a SwapStats>,
}

type Reading = fn(&Usage<'_>) -> Option<(Value, Timestamp)>;

const CPU: Reading = |usage| Some(((usage.cpu?.usage_core_nano_seconds? as f64 / 1e9).into(), usage.cpu?.time));
const MEMORY: Reading = |usage| Some((usage.memory?.working_set_bytes?.into(), usage.memory?.time));
const SWAP: Reading = |usage| Some((usage.swap?.swap_usage_bytes?.into(), usage.swap?.time));
const SWAP_LIMIT: Reading = |usage| {
    let swap = usage.swap?;
    Some((swap.swap_usage_bytes?.saturating_add(swap.swap_available_bytes?).into(), swap.time))
};

/// Without a summary, the page says only that the scrape failed.
fn resource_metrics(summary: Option<&Summary>) -> String {
    let mut page = Page::default();
    if let Some(summary) = summary {
        write_usage(&mut page, summary);
    }
    page.family("resource_scrape_error", Kind::Gauge, "1 if the readings could not be taken, else 0.")
        .sample(&[], u64::from(summary.is_none()));
    page.finish()
}

fn write_usage(page: &mut Page, Summary { node, pods: pod_stats }: &Summary) {
    let nodes =
        [Usage { labels: vec![], cpu: node.cpu.as_ref(), memory: node.memory.as_ref(), swap: node.swap.as_ref() }];
    let (mut pods, mut containers) = (Vec::new(), Vec::new());
    let mut starts =
        page.family("container_start_time_seconds", Kind::Gauge, "When the container started, in Unix time.");
    for pod in pod_stats {
        let labels = vec![("namespace", &*pod.pod_ref.namespace), ("pod", &*pod.pod_ref.name)];
        for container in &pod.containers {
            let labels = [&[("container", &*container.name)], &*labels].concat();
            if container.start_time > Timestamp::UNIX_EPOCH {
                starts.sample(&labels, container.start_time.as_duration().as_secs_f64());
            }
            let (cpu, memory, swap) = (container.cpu.as_ref(), container.memory.as_ref(), container.swap.as_ref());
            containers.push(Usage { labels, cpu, memory, swap });
        }
        pods.push(Usage { labels, cpu: pod.cpu.as_ref(), memory: pod.memory.as_ref(), swap: pod.swap.as_ref() });
    }

    let mut write = |name: &str, kind, help, reading: Reading, all: &[Usage<'_>]| {
        let mut family = page.family(name, kind, help);
        for usage in all {
            if let Some((value, time)) = reading(usage) {
                family.sample_at(&usage.labels, value, time.as_millisecond());
            }
        }
    };
    for (level, all) in [("container", &*containers), ("node", &nodes), ("pod", &pods)] {
        write(
            &format!("{level}_cpu_usage_seconds_total"),
            Kind::Counter,
            "Processor time used, over all cores.",
            CPU,
            all,
        );
        write(&format!("{level}_memory_working_set_bytes"), Kind::Gauge, "Memory in active use.", MEMORY, all);
        write(&format!("{level}_swap_usage_bytes"), Kind::Gauge, "Swap in use.", SWAP, all);
    }
    write("container_swap_limit_bytes", Kind::Gauge, "The most swap that may be used.", SWAP_LIMIT, &containers);
}
