//! The project's tasks: `cargo xtask demo`, `test`, `bench`, `vm-test`, `layout` and `package`.

mod bench;
mod cargo;
mod demo;
mod layout;
mod package;
mod test;
mod vm_test;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::{Parser, Subcommand};
use ferrolet_testbed::{Agent, Runtime, require_root};

/// Runs ferrolet in a private cluster. Every task but `package` needs root, and installs the programs that are missing.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
struct Arguments {
    /// Use this agent instead of building ferrolet: a program's path, or `stock` for the stock kubelet
    #[arg(long, global = true, value_name = "PATH")]
    agent: Option<PathBuf>,
    /// Use only this runtime, `containerd` or `builtin`. Otherwise test and bench use both, and the rest containerd
    #[arg(long, global = true, value_name = "NAME")]
    runtime: Option<Runtime>,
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
    /// List the functions that a working node runs, for the linker
    Layout,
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

fn run(Arguments { agent, runtime, task }: Arguments) -> Result<()> {
    let allowed = if matches!(task, Task::Package(_)) { Ok(()) } else { require_root() };
    allowed.map_err(|why| {
        let arguments = env::args().skip(1).collect::<Vec<_>>().join(" ");
        anyhow!("{why}. Run:\n\n    sudo env \"PATH=$PATH\" \"HOME=$HOME\" cargo xtask {arguments}\n")
    })?;
    let is_stock = agent.as_deref() == Some("stock".as_ref());
    ensure!(!is_stock || runtime != Some(Runtime::Builtin), "the stock kubelet has no built-in runtime");
    let runtime = runtime.or(is_stock.then_some(Runtime::Containerd));
    let given_or_built = |options| Agent::at(agent.clone().map_or_else(|| cargo::build_agent(options), Ok)?);
    match task {
        Task::Demo(options) => {
            demo::run(&options, &given_or_built(&["--package=ferrolet"])?.on(runtime.unwrap_or_default()))
        }
        Task::VmTest(options) => vm_test::run(&options, agent, runtime.unwrap_or_default()),
        Task::Layout => layout::run(&Agent::at(agent.map_or_else(cargo::build_agent_with_symbols, Ok)?)?),
        Task::Package(options) => package::run(&options, agent),
        Task::Test(options) => test::run(&options, agent, runtime),
        Task::Bench(options) => {
            if agent.is_none() && options.needs_example() {
                cargo::build(&["--package=ferrolet-node", "--example=jobs", "--release"])?;
            }
            bench::run(&options, &given_or_built(&["--package=ferrolet", "--release"])?, runtime)
        }
    }
}
