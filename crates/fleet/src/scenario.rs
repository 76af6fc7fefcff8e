//! The scenario file: pools of nodes, rules for pods, and outages.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use ferrolet_backend::api::Taint;
use ferrolet_formats::{
    Quantity,
    document::{Decoded, Document, DocumentError, FieldError, decode},
    names,
};
use serde::Deserialize;
use serde_json::Value;

use crate::{PREFIX, causes::Cause, outage::Outage, script::Rule};

/// Each node takes one of the host's ephemeral ports.
pub const MAX_NODES: u32 = 20_000;
/// Leaves room in a label's 63 bytes for the fleet's name and a number.
const MAX_NAME: usize = 28;
pub(crate) const POOL_LABEL: &str = "fleet.ferrolet/pool";
pub(crate) const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// What a fleet is made of, and what happens to it. The default has no nodes and no causes.
#[derive(Debug, Clone, Default)]
pub struct Scenario {
    /// Decides every range and rate.
    pub seed: u64,
    pub(crate) pools: Vec<Pool>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) outages: Vec<Outage>,
}

/// Nodes that are alike.
#[derive(Debug, Clone, Default)]
pub(crate) struct Pool {
    /// Empty for the pool of `--nodes`.
    pub name: String,
    pub nodes: u32,
    /// Beside the usual capacity, or in place of it.
    pub capacity: BTreeMap<String, Quantity>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub zones: Vec<String>,
}

/// A scenario that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", file.display())]
pub struct ScenarioError {
    file: PathBuf,
    fault: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    seed: u64,
    pools: Vec<WrittenPool>,
    pods: Vec<BTreeMap<String, Value>>,
    outages: Vec<Outage>,
}

#[derive(Deserialize)]
struct WrittenPool {
    name: String,
    nodes: u32,
    #[serde(default)]
    capacity: BTreeMap<String, Quantity>,
    gpus: Option<u16>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    taints: Vec<String>,
    #[serde(default)]
    zones: Vec<String>,
}

impl Scenario {
    /// Reads a YAML or JSON file. It blocks.
    pub fn read(file: &Path) -> Result<Self, ScenarioError> {
        Self::of(Document::read(file)).map_err(|fault| ScenarioError { file: file.to_owned(), fault })
    }

    /// Reads YAML or JSON. An error begins with its line.
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::of(Document::parse(text.as_bytes()))
    }

    /// Adds nodes of the usual size, which are named by their number alone.
    pub fn add_nodes(&mut self, nodes: u32) {
        self.pools.push(Pool { nodes, ..Pool::default() });
    }

    /// How many nodes its pools have.
    pub fn nodes(&self) -> u32 {
        self.pools.iter().fold(0, |sum, pool| sum.saturating_add(pool.nodes))
    }

    /// Checks the name of a fleet or a pool.
    pub fn check_name(name: &str) -> Result<(), String> {
        names::dns_label(name).map_err(|error| error.to_string())?;
        if name.len() > MAX_NAME { Err(format!("it is longer than {MAX_NAME} characters")) } else { Ok(()) }
    }

    fn of(document: Result<Document, DocumentError>) -> Result<Self, String> {
        let document = document.map_err(|error| error.to_string())?;
        if let Some(warning) = document.warnings.first() {
            return Err(warning.clone());
        }
        let located = |fault: FieldError| format!("line {}: {fault}", document.line_of(&fault.path).unwrap_or(1));
        if document.value.is_null() { Ok(Self::default()) } else { Self::check(&document.value).map_err(located) }
    }

    fn check(value: &Value) -> Result<Self, FieldError> {
        let File { seed, pools, pods, outages } = whole(decode(value))?;
        let mut scenario = Self { seed, ..Self::default() };
        for (index, pool) in pools.into_iter().enumerate() {
            scenario.add_pool(pool).map_err(|fault| under(&format!("pools[{index}]"), fault))?;
        }
        for (index, fields) in pods.into_iter().enumerate() {
            scenario.rules.push(rule(fields).map_err(|fault| under(&format!("pods[{index}]"), fault))?);
        }
        for (index, outage) in outages.iter().enumerate() {
            let stray = outage.pool.as_ref().filter(|name| scenario.pools.iter().all(|pool| pool.name != **name));
            if let Some((field, cause)) = outage.fault().or(stray.map(|_| ("pool", "there is no such pool"))) {
                return Err(fault(format!("outages[{index}].{field}"), cause));
            }
        }
        Ok(Self { outages, ..scenario })
    }

    fn add_pool(&mut self, written: WrittenPool) -> Result<(), FieldError> {
        let WrittenPool { name, nodes, mut capacity, gpus, labels, taints, zones } = written;
        Self::check_name(&name).map_err(|cause| fault("name", cause))?;
        if self.pools.iter().any(|other| other.name == name) {
            return Err(fault("name", "another pool has this name"));
        }
        if self.nodes().saturating_add(nodes) > MAX_NODES {
            return Err(fault("nodes", format!("a fleet has at most {MAX_NODES} nodes")));
        }
        for (resource, amount) in &capacity {
            let path = format!("capacity.{resource}");
            names::qualified_name(resource).map_err(|error| fault(&path, error))?;
            let is_standard = ["cpu", "memory", "pods", "ephemeral-storage"].contains(&resource.as_str());
            if !is_standard && !resource.contains('/') && !resource.starts_with("hugepages-") {
                return Err(fault(
                    path,
                    "expected cpu, memory, pods, ephemeral-storage, hugepages-SIZE or DOMAIN/NAME",
                ));
            }
            let counted = resource == "pods" || resource.contains('/');
            if amount.milli() < 0 || (counted && amount.milli() % 1000 != 0) {
                return Err(fault(path, "it is negative, or a fraction of something that is counted"));
            }
        }
        capacity.extend(gpus.map(|count| ("nvidia.com/gpu".to_owned(), Quantity::decimal(count.into()))));
        for (key, value) in &labels {
            let path = format!("labels.{key}");
            names::qualified_name(key).and_then(|()| names::label_value(value)).map_err(|error| fault(&path, error))?;
            if key.starts_with(PREFIX) {
                return Err(fault(path, "the fleet sets these labels itself"));
            }
        }
        for (index, zone) in zones.iter().enumerate() {
            names::label_value(zone).map_err(|error| fault(format!("zones[{index}]"), error))?;
        }
        let taint = |(index, text): (usize, &String)| {
            ferrolet_node::parse_taint(text).map_err(|cause| fault(format!("taints[{index}]"), cause))
        };
        let taints = taints.iter().enumerate().map(taint).collect::<Result<_, _>>()?;
        self.pools.push(Pool { name, nodes, capacity, labels, taints, zones });
        Ok(())
    }
}

fn rule(mut fields: BTreeMap<String, Value>) -> Result<Rule, FieldError> {
    let scope = fields.remove("match").map(|scope| whole(decode(&scope))).transpose();
    let cause =
        |(name, value): (&String, &Value)| Cause::parse(name, &spelled(value)).map_err(|cause| fault(name, cause));
    Ok(Rule {
        scope: scope.map_err(|fault| under("match", fault))?.unwrap_or_default(),
        causes: fields.iter().map(cause).collect::<Result<_, _>>()?,
    })
}

/// A value as an annotation would have it.
fn spelled(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(spelled).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

fn whole<T>(decoded: Result<Decoded<T>, FieldError>) -> Result<T, FieldError> {
    let Decoded { value, unknown_fields } = decoded?;
    unknown_fields.first().map_or(Ok(value), |path| Err(fault(path, "there is no such field")))
}

fn fault(path: impl ToString, cause: impl ToString) -> FieldError {
    FieldError { path: path.to_string(), cause: cause.to_string() }
}

fn under(parent: &str, FieldError { path, cause }: FieldError) -> FieldError {
    fault(if path == "." { parent.to_owned() } else { format!("{parent}.{path}") }, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manuals_example_is_valid() {
        let manual = include_str!("../../../docs/fleet.md");
        let example = manual.split("```yaml\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
        let scenario = Scenario::parse(example).unwrap();
        assert!(scenario.nodes() > 0 && !scenario.rules.is_empty() && !scenario.outages.is_empty());
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        let pool = "pools:\n- name: a\n  nodes: 1\n";
        for (text, expected) in [
            ("seed: 1\npool: []".to_owned(), "line 2: pool: there is no such field"),
            ("seed: 1\nseed: 2".to_owned(), "line 2"),
            ("seed: 1\npools: [".to_owned(), "line "),
            ("pools:\n- name: a\n  nodes: many".to_owned(), "line 3: pools[0].nodes: "),
            ("seed: 1\npools:\n- name: a".to_owned(), "line 3: pools[0]: missing field `nodes`"),
            (format!("{pool}- name: a\n  nodes: 1"), "line 4: pools[1].name: another"),
            (format!("{pool}- name: b\n  nodes: 20000"), "line 5: pools[1].nodes: "),
            (format!("{pool}  capacity:\n    cpu: lots"), "line 5: pools[0].capacity.cpu: "),
            (format!("{pool}  capacity:\n    cpus: 4"), "line 5: pools[0].capacity.cpus: "),
            (format!("{pool}  labels:\n    a.io/b: c d"), "line 5: pools[0].labels.a.io/b: "),
            (format!("{pool}  taints:\n  - a:NoSchedule\n  - b"), "line 6: pools[0].taints[1]: "),
            ("pods:\n- cpu: 1\n  runTime: soon".to_owned(), "line 3: pods[0].runTime: "),
            ("pods:\n- cpu: 1\n- cpu: 1\n  exit: 1".to_owned(), "line 4: pods[1].exit: there is no such cause"),
            ("pods:\n- match:\n    name: a\n    nme: b".to_owned(), "line 4: pods[0].match.nme: "),
            ("outages:\n- at: 1s\n  kind: flood".to_owned(), "line 3: outages[0].kind: "),
            ("outages:\n- at: 1s\n  every: 1m".to_owned(), "line 3: outages[0].every: "),
            ("outages:\n- at: 1s\n  pool: b".to_owned(), "line 3: outages[0].pool: "),
        ] {
            let error = Scenario::parse(&text).unwrap_err();
            assert!(error.starts_with(expected), "{text:?} gave {error:?}");
        }
    }
}
