//! `cargo xtask bench`: the same measurements of two agents, each on a fresh cluster, side by side.
//!
//! A part is a function that adds rows to a [`Run`]. To measure a new feature, add a row to a part or a part to
//! [`PARTS`]. In every row, less is better.

mod config;
mod density;
mod latency;
mod run;
mod usage;
mod virtual_nodes;

use anyhow::{Context, Result};
use ferrolet_testbed::Agent;
use serde_json::{Value, json};

use self::run::{Row, Run};

#[derive(Clone, Copy)]
struct Part {
    name: &'static str,
    /// How many samples or pods.
    size: usize,
    measure: fn(&mut Run, usize) -> Result<()>,
}

/// The part that the stock kubelet has no share in.
const VIRTUAL: &str = "virtual";

const PARTS: [Part; 4] = [
    Part { name: "latency", size: 9, measure: latency::measure },
    Part { name: "config", size: 3, measure: config::measure },
    Part { name: "density", size: 110, measure: density::measure },
    Part { name: VIRTUAL, size: 1000, measure: virtual_nodes::measure },
];

#[derive(clap::Args)]
pub struct Options {
    /// The parts to run, each with an optional size [default: latency=9,config=3,density=110,virtual=1000]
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

pub fn run(options: &Options, agent: &Agent) -> Result<()> {
    let ours = measure(agent, options.parts())?;
    let compared: Vec<Part> = options.parts().iter().copied().filter(|part| part.name != VIRTUAL).collect();
    let stock = if compared.is_empty() { Vec::new() } else { measure(&Agent::stock(), &compared)? };
    let rows = ours.iter().map(|ours| (stock.iter().find(|row| row.name == ours.name).map(|row| row.value), ours));
    if options.json {
        let row = |(stock, ours): (Option<f64>, &Row)| json!({"name": ours.name, "unit": ours.unit, "stock": stock, "agent": ours.value});
        println!("{:#}", rows.map(row).collect::<Value>());
        return Ok(());
    }
    println!("{:56}{:>10}{:>10}{:>13}", "", "stock", "agent", "stock/agent");
    for (stock, ours) in rows {
        let label = format!("{} ({})", ours.name, ours.unit);
        let ratio =
            stock.filter(|_| ours.value > 0.0).map_or("-".into(), |stock| format!("{:.1}x", stock / ours.value));
        let stock = stock.map_or("-".into(), |stock| format!("{stock:.1}"));
        println!("{label:56}{stock:>10}{:10.1}{ratio:>13}", ours.value);
    }
    Ok(())
}

fn measure(agent: &Agent, parts: &[Part]) -> Result<Vec<Row>> {
    eprintln!("==> Measuring {}", agent.program().display());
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
