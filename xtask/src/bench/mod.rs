//! `cargo xtask bench`: the same measurements of two agents, each on a fresh cluster, side by side.
//!
//! A part is a function that adds rows to a [`Run`]. To measure a new feature, add a row to a part or a part to
//! [`PARTS`]. In every row, less is better.

mod config;
mod density;
mod latency;
mod run;
mod usage;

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

const PARTS: [Part; 3] = [
    Part { name: "latency", size: 9, measure: latency::measure },
    Part { name: "config", size: 3, measure: config::measure },
    Part { name: "density", size: 110, measure: density::measure },
];

#[derive(clap::Args)]
pub struct Options {
    /// The parts to run, each with an optional size [default: latency=9,config=3,density=110]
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

pub fn run(options: &Options, agent: &Agent) -> Result<()> {
    let parts = if options.parts.is_empty() { &PARTS[..] } else { &options.parts };
    let ours = measure(agent, parts)?;
    let stock = measure(&Agent::stock(), parts)?;
    let rows = stock.iter().zip(&ours);
    if options.json {
        let row = |(stock, ours): (&Row, &Row)| json!({"name": stock.name, "unit": stock.unit, "stock": stock.value, "agent": ours.value});
        println!("{:#}", rows.map(row).collect::<Value>());
        return Ok(());
    }
    println!("{:56}{:>10}{:>10}{:>13}", "", "stock", "agent", "stock/agent");
    for (stock, ours) in rows {
        let label = format!("{} ({})", stock.name, stock.unit);
        let ratio = if ours.value > 0.0 { format!("{:.1}x", stock.value / ours.value) } else { "-".to_owned() };
        println!("{label:56}{:10.1}{:10.1}{ratio:>13}", stock.value, ours.value);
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
