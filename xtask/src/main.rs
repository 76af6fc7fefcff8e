//! The project's tasks: `cargo xtask demo`, `cargo xtask test` and `cargo xtask bench`.

mod bench;
mod cargo;
mod demo;
mod test;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{Parser, Subcommand};
use ferrolet_testbed::{Agent, require_root};

/// Runs ferrolet in a private cluster. Every task needs root, and installs the programs that are missing.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
struct Arguments {
    /// Use this agent instead of building ferrolet: a program's path, or `stock` for the stock kubelet
    #[arg(long, global = true, value_name = "PATH")]
    agent: Option<PathBuf>,
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Deploy a web server on a ferrolet node, and show it answering
    Demo(demo::Options),
    /// Run all tests, the end-to-end ones included
    Test(test::Options),
    /// Measure ferrolet beside the stock kubelet
    Bench(bench::Options),
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { agent, task }: Arguments) -> Result<()> {
    require_root().map_err(|why| {
        let arguments = env::args().skip(1).collect::<Vec<_>>().join(" ");
        anyhow!("{why}. Run:\n\n    sudo env \"PATH=$PATH\" \"HOME=$HOME\" cargo xtask {arguments}\n")
    })?;
    let given_or_built = |options| Agent::at(agent.clone().map_or_else(|| cargo::build_agent(options), Ok)?);
    match task {
        Task::Demo(options) => demo::run(&options, &given_or_built(&["--package=ferrolet"])?),
        Task::Test(options) => test::run(&options, agent),
        Task::Bench(options) => bench::run(&options, &given_or_built(&["--package=ferrolet", "--release"])?),
    }
}
