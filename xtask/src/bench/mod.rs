//! `cargo xtask bench`: the same measurements of the stock kubelet and of the agent on each runtime, side by side.
//!
//! A part is a function that adds rows to a [`Run`]. To measure a new feature, add a row to a part or a part to
//! [`PARTS`]. In every row, less is better.

mod chart;
mod config;
mod csi;
mod density;
mod figures;
mod files;
mod fleet;
mod floor;
mod jobs;
mod latency;
mod logs;
mod probes;
mod publish;
mod pull;
mod rollout;
mod run;
mod scale;
mod services;
mod shapes;
mod statics;
mod streams;
mod table;
mod transfer;
mod usage;
mod virtual_nodes;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::{Agent, Runtime};
use serde_json::Value;

use self::figures::{Column, Row};
pub use self::run::{NAMESPACE, Run};

#[derive(Clone, Copy)]
struct Part {
    name: &'static str,
    /// How many samples or pods.
    size: usize,
    /// The table that its rows go in.
    section: &'static str,
    measure: fn(&mut Run, usize) -> Result<()>,
}

const ONE_POD: &str = "One pod";
/// The stock kubelet and the runtimes have no share in this section.
const NO_RUNTIME: &str = "Virtual nodes and the fleet";
const CHURN: &str = "Probes, Jobs and updates";
const VIRTUAL: &str = "virtual";

const PARTS: &[Part] = &[
    Part { name: "latency", size: 11, section: ONE_POD, measure: latency::measure },
    // Early, so that its memory figures are those of a node that has met no driver and no large input.
    Part { name: "density", size: 110, section: "A full node", measure: density::measure },
    Part { name: "config", size: 10, section: "Volumes and images", measure: config::measure },
    Part { name: "pull", size: 3, section: "Volumes and images", measure: pull::measure },
    Part { name: "csi", size: 5, section: "Volumes and images", measure: csi::measure },
    Part { name: "logs", size: 1024, section: "Logs and streams", measure: logs::measure },
    Part { name: "streams", size: 256, section: "Logs and streams", measure: streams::measure },
    Part { name: "probes", size: 50, section: CHURN, measure: probes::measure },
    Part { name: "static", size: 3, section: CHURN, measure: statics::measure },
    Part { name: "rollout", size: 10, section: CHURN, measure: rollout::measure },
    Part { name: "jobs", size: 100, section: CHURN, measure: jobs::measure },
    Part { name: "shapes", size: 3, section: "Large pods", measure: shapes::measure },
    Part { name: "files", size: 100_000, section: "Large pods", measure: files::measure },
    // It leaves its Services behind, and the next part begins with a new cluster.
    Part { name: "services", size: 5000, section: "Large pods", measure: services::measure },
    Part { name: "scale", size: 1000, section: "From 10 to 1,000 pods", measure: scale::measure },
    Part { name: VIRTUAL, size: 1000, section: NO_RUNTIME, measure: virtual_nodes::measure },
    Part { name: "fleet", size: 100, section: NO_RUNTIME, measure: fleet::measure },
];

#[derive(clap::Args)]
pub struct Options {
    /// The parts to run, each with an optional size [default: all]
    #[arg(long, value_delimiter = ',', value_name = "NAME[=SIZE]", value_parser = parse_part)]
    parts: Vec<Part>,
    /// The agents to measure [default: all]
    #[arg(long, value_delimiter = ',', value_name = "AGENT", conflicts_with = "runtime")]
    only: Vec<Column>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Also write the tables and the chart into the manual
    #[arg(long, conflicts_with_all = ["parts", "only", "runtime"])]
    publish: bool,
}

fn parse_part(word: &str) -> Result<Part> {
    let (name, size) = word.split_once('=').map_or((word, None), |(name, size)| (name, Some(size)));
    let names = || PARTS.iter().map(|part| part.name).collect::<Vec<_>>().join(", ");
    let part = *PARTS.iter().find(|part| part.name == name).with_context(|| format!("the parts are {}", names()))?;
    let Some(size) = size else { return Ok(part) };
    Ok(Part { size: size.parse().ok().filter(|size| *size > 0).context("the size must be a positive number")?, ..part })
}

impl Options {
    fn parts(&self) -> &[Part] {
        if self.parts.is_empty() { PARTS } else { &self.parts }
    }

    /// Whether the example provider is measured.
    pub fn needs_example(&self) -> bool {
        self.parts().iter().any(|part| part.name == VIRTUAL)
    }
}

pub fn run(options: &Options, agent: &Agent, runtime: Option<Runtime>) -> Result<()> {
    let agents = [
        (Column::Containerd, agent.on(Runtime::Containerd)),
        (Column::Builtin, agent.on(Runtime::Builtin)),
        (Column::Stock, Agent::stock()),
    ];
    let is_chosen = |(column, agent): &(Column, Agent)| match runtime {
        Some(runtime) => *column == Column::Stock || agent.runtime() == runtime,
        None => options.only.is_empty() || options.only.contains(column),
    };
    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for (turn, (column, agent)) in agents.into_iter().filter(is_chosen).enumerate() {
        let has_share = |part: &&Part| part.section != NO_RUNTIME || (turn == 0 && column != Column::Stock);
        let parts: Vec<_> = options.parts().iter().filter(has_share).collect();
        if let Err(error) = measure(column, &agent, &parts, &mut rows, &mut failures) {
            failures.push(format!("{}: {error:#}", column.title()));
        }
    }
    if options.json {
        println!("{:#}", rows.iter().map(Row::json).collect::<Value>());
    } else {
        print!("{}", table::markdown(&rows));
    }
    ensure!(failures.is_empty(), "some rows are missing:\n{}", failures.join("\n"));
    if options.publish { publish::write(&rows) } else { Ok(()) }
}

/// A run is long, so a part that fails costs only its own rows.
fn measure(
    column: Column,
    agent: &Agent,
    parts: &[&Part],
    rows: &mut Vec<Row>,
    failures: &mut Vec<String>,
) -> Result<()> {
    if parts.is_empty() {
        return Ok(());
    }
    eprintln!("==> Measuring {}, on the runtime {}", agent.program().display(), agent.runtime().name());
    let mut run = Run::start(agent)?;
    let mut keep = |run: &mut Run, section| run.take_figures().for_each(|it| figures::add(rows, section, column, it));
    keep(&mut run, ONE_POD);
    for part in parts {
        let began = Instant::now();
        let outcome = (part.measure)(&mut run, part.size).and_then(|()| run.delete_all_pods());
        keep(&mut run, part.section);
        eprintln!("  {} took {:.0?}", part.name, began.elapsed());
        if let Err(error) = outcome {
            eprintln!("  and failed: {error:#}");
            failures.push(format!("{}, in the {} part: {error:#}", column.title(), part.name));
            run.renew()?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_take_an_optional_size() {
        let parsed = |word| parse_part(word).ok().map(|part| (part.name, part.size));
        assert_eq!(parsed("latency"), Some(("latency", 11)));
        assert_eq!(parsed("density=20"), Some(("density", 20)));
        for bad in ["", "speed", "latency=", "latency=0", "latency=many"] {
            assert_eq!(parsed(bad), None, "{bad:?}");
        }
    }
}
