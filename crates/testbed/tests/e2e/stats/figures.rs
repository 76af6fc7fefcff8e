//! All that an agent reports, as one flat list.

use std::collections::BTreeMap;

use anyhow::Context;
use ferrolet_testbed::AGENT_PORT;

use crate::harness::*;

/// The series of `/metrics` that describe the node. The others count the agent's own work, so only their names and
/// their labels' names are kept.
const ABOUT_THE_NODE: [&str; 4] =
    ["kubelet_node_name", "kubelet_running_pods", "kubelet_volume_stats_", "volume_manager_total_volumes"];

/// Keys look like `pods[web].containers[main].cpu.time` and `/metrics/resource name{label=value}`.
pub struct Figures(pub BTreeMap<String, Value>);

impl Figures {
    pub fn read(t: &Test) -> Result<Self> {
        let (agent, mut figures) = (t.cluster.https(AGENT_PORT)?, Self(BTreeMap::new()));
        figures.flatten("", &agent.get("/stats/summary")?.json()?);
        for page in ["/metrics", "/metrics/cadvisor", "/metrics/probes", "/metrics/resource"] {
            for Series { name, mut labels, value, stamped } in series(&agent.get(page)?.success()?)? {
                let is_figure = page != "/metrics" || ABOUT_THE_NODE.iter().any(|prefix| name.starts_with(prefix));
                labels.retain(|label, value| !value.is_empty() && label != "host");
                let label = |(label, value): (&String, &String)| match is_figure {
                    true => format!("{label}={value}"),
                    false => label.clone(),
                };
                let labels = labels.iter().map(label).collect::<Vec<_>>().join(",");
                let key = format!("{page} {name}{{{labels}}}{}", if stamped { " stamped" } else { "" });
                figures.0.insert(key, if is_figure { json!(value) } else { Value::Null });
            }
        }
        Ok(figures)
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.0.get(key)?.as_f64()
    }

    pub fn mentions(&self, part: &str) -> bool {
        self.0.keys().any(|key| key.contains(part))
    }

    /// The elements of a list go by their names, since their order means nothing.
    fn flatten(&mut self, path: &str, value: &Value) {
        match value {
            Value::Object(fields) => {
                let dot = if path.is_empty() { "" } else { "." };
                fields.iter().for_each(|(name, field)| self.flatten(&format!("{path}{dot}{name}"), field));
            }
            Value::Array(elements) => {
                for element in elements {
                    let name = text(&element.get("podRef").unwrap_or(element)["name"]);
                    self.flatten(&format!("{path}[{name}]"), element);
                }
            }
            leaf => drop(self.0.insert(path.into(), leaf.clone())),
        }
    }
}

pub struct Series {
    pub name: String,
    pub value: f64,
    labels: BTreeMap<String, String>,
    stamped: bool,
}

/// Reads Prometheus' text, as long as no label's value holds a quote.
pub fn series(text: &str) -> Result<Vec<Series>> {
    let parse = |line: &str| {
        let (name, rest) = line.split_at(line.find(['{', ' '])?);
        let (labels, numbers) = rest.strip_prefix('{').map_or(Some(("", rest)), |rest| rest.rsplit_once('}'))?;
        let labels =
            labels.strip_suffix('"').unwrap_or_default().split("\",").filter_map(|pair| pair.split_once("=\""));
        let numbers = words(numbers);
        Some(Series {
            name: name.into(),
            value: numbers.first()?.parse().ok()?,
            labels: labels.map(|(label, value)| (label.into(), value.into())).collect(),
            stamped: numbers.len() > 1,
        })
    };
    let samples = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    samples.map(|line| parse(line).with_context(|| format!("{line:?} is not a sample"))).collect()
}
