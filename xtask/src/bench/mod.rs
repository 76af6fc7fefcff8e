//! `cargo xtask bench`: the same measurements of the stock kubelet and of the agent on each runtime, side by side.
//!
//! A part is a function that adds rows to a [`Run`]. To measure a new feature, add a row to a part or a part to
//! [`PARTS`]. In every row, less is better.

mod config;
mod csi;
mod density;
mod fleet;
mod latency;
mod pull;
mod run;
mod usage;
mod virtual_nodes;

use anyhow::{Context, Result};
use ferrolet_testbed::{Agent, Runtime};
use serde_json::{Value, json};

use self::run::Row;
pub use self::run::{NAMESPACE, Run};

#[derive(Clone, Copy)]
struct Part {
    name: &'static str,
    /// How many samples or pods.
    size: usize,
    measure: fn(&mut Run, usize) -> Result<()>,
}

/// The parts that the stock kubelet has no share in.
const VIRTUAL: &str = "virtual";
const FLEET: &str = "fleet";

const PARTS: [Part; 7] = [
    Part { name: "latency", size: 9, measure: latency::measure },
    Part { name: "config", size: 3, measure: config::measure },
    Part { name: "density", size: 110, measure: density::measure },
    Part { name: "pull", size: 3, measure: pull::measure },
    // After the memory figures, which are those of a node that has met no driver.
    Part { name: "csi", size: 5, measure: csi::measure },
    Part { name: VIRTUAL, size: 1000, measure: virtual_nodes::measure },
    Part { name: FLEET, size: 100, measure: fleet::measure },
];

#[derive(clap::Args)]
pub struct Options {
    /// The parts to run, each with an optional size [default: latency=9,config=3,density=110,pull=3,csi=5,virtual=1000,fleet=100]
    #[arg(long, value_delimiter = ',', value_name = "NAME[=SIZE]", value_parser = parse_part)]
    parts: Vec<Part>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

fn parse_part(word: &str) -> Result<Part> {
    let (name, size) = word.split_once('=').map_or((word, None), |(name, size)| (name, Some(size)));
    let names = || PARTS.map(|part| part.name).join(", ");
    let part =
        PARTS.into_iter().find(|part| part.name == name).with_context(|| format!("the parts are {}", names()))?;
    let Some(size) = size else { return Ok(part) };
    Ok(Part { size: size.parse().ok().filter(|size| *size > 0).context("the size must be a positive number")?, ..part })
}

impl Options {
    fn parts(&self) -> &[Part] {
        if self.parts.is_empty() { &PARTS } else { &self.parts }
    }

    /// Whether the example provider is measured.
    pub fn needs_example(&self) -> bool {
        self.parts().iter().any(|part| part.name == VIRTUAL)
    }
}

pub fn run(options: &Options, agent: &Agent, only: Option<Runtime>) -> Result<()> {
    let compared: Vec<Part> =
        options.parts().iter().copied().filter(|part| ![VIRTUAL, FLEET].contains(&part.name)).collect();
    let first = only.unwrap_or_default();
    let on = |runtime| match only.is_none_or(|only| only == runtime) {
        true => measure(&agent.on(runtime), if runtime == first { options.parts() } else { &compared }),
        false => Ok(Vec::new()),
    };
    let columns = [on(Runtime::Containerd)?, on(Runtime::Builtin)?, measure(&Agent::stock(), &compared)?];
    let values =
        |row: &Row| columns.each_ref().map(|rows| rows.iter().find(|it| it.name == row.name).map(|it| it.value));
    let rows = &columns[usize::from(first == Runtime::Builtin)];
    if options.json {
        let row = |row: &Row| {
            let [agent, builtin, stock] = values(row);
            json!({"name": row.name, "unit": row.unit, "stock": stock, "agent": agent, "builtin": builtin})
        };
        println!("{:#}", rows.iter().map(row).collect::<Value>());
        return Ok(());
    }
    println!("{:56}{:>10}{:>10}{:>10}{:>13}{:>15}", "", "stock", "agent", "builtin", "stock/agent", "stock/builtin");
    for row in rows {
        let (label, [agent, builtin, stock]) = (format!("{} ({})", row.name, row.unit), values(row));
        let [by_agent, by_builtin] = [agent, builtin].map(|ours| match (stock, ours) {
            (Some(stock), Some(ours)) if ours > 0.0 => format!("{:.1}x", stock / ours),
            _ => "-".into(),
        });
        let [stock, agent, builtin] =
            [stock, agent, builtin].map(|value| value.map_or("-".into(), |it| format!("{it:.1}")));
        println!("{label:56}{stock:>10}{agent:>10}{builtin:>10}{by_agent:>13}{by_builtin:>15}");
    }
    Ok(())
}

fn measure(agent: &Agent, parts: &[Part]) -> Result<Vec<Row>> {
    if parts.is_empty() {
        return Ok(Vec::new());
    }
    eprintln!("==> Measuring {}, on the runtime {}", agent.program().display(), agent.runtime().name());
    let mut run = Run::start(agent)?;
    for part in parts {
        (part.measure)(&mut run, part.size).with_context(|| format!("in the {} part", part.name))?;
        run.delete_all_pods()?;
    }
    Ok(run.into_rows())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_take_an_optional_size() {
        let parsed = |word| parse_part(word).ok().map(|part| (part.name, part.size));
        assert_eq!(parsed("latency"), Some(("latency", 9)));
        assert_eq!(parsed("density=20"), Some(("density", 20)));
        for bad in ["", "speed", "latency=", "latency=0", "latency=many"] {
            assert_eq!(parsed(bad), None, "{bad:?}");
        }
    }
}
