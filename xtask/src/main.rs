//! The project's tasks: `cargo xtask demo`, `test`, `bench`, `vm-test` and `package`.

mod bench;
mod cargo;
mod demo;
mod package;
mod test;
mod vm_test;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{Parser, Subcommand};
use ferrolet_testbed::{Agent, require_root};

/// Runs ferrolet in a private cluster. Every task but `package` needs root, and installs the programs that are missing.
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
    /// Test the Debian package on a virtual machine with systemd and cgroup v2
    VmTest(vm_test::Options),
    /// Make a Debian package; this needs no root
    Package(package::Options),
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
    let allowed = if matches!(task, Task::Package(_)) { Ok(()) } else { require_root() };
    allowed.map_err(|why| {
        let arguments = env::args().skip(1).collect::<Vec<_>>().join(" ");
        anyhow!("{why}. Run:\n\n    sudo env \"PATH=$PATH\" \"HOME=$HOME\" cargo xtask {arguments}\n")
    })?;
    let given_or_built = |options| Agent::at(agent.clone().map_or_else(|| cargo::build_agent(options), Ok)?);
    match task {
        Task::Demo(options) => demo::run(&options, &given_or_built(&["--package=ferrolet"])?),
        Task::VmTest(options) => vm_test::run(&options, agent),
        Task::Package(options) => package::run(&options, agent),
        Task::Test(options) => test::run(&options, agent),
        Task::Bench(options) => {
            if agent.is_none() && options.needs_example() {
                cargo::build(&["--package=ferrolet-node", "--example=jobs", "--release"])?;
            }
            bench::run(&options, &given_or_built(&["--package=ferrolet", "--release"])?)
        }
    }
}
