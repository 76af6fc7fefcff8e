//! `cargo xtask test`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::{Agent, Runtime};

use crate::cargo;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the end-to-end suite
    #[arg(long)]
    e2e: bool,
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Options for the test programs, such as `--skip NAME`
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn run(options: &Options, agent: Option<PathBuf>, runtime: Option<Runtime>) -> Result<()> {
    // Both commands select the workspace and some tests, so they agree on features and compile each dependency once.
    let tests = if options.e2e { "--test=e2e" } else { "--tests" };
    let agent = agent.map_or_else(|| cargo::build_agent(&["--workspace", "--bins", tests]), Ok)?;
    let checked = Agent::at(&agent)?;

    let command = |only_e2e: bool, runtime: Runtime| {
        let mut test = cargo::command();
        test.args(["test", "--workspace", "--no-fail-fast"]).args(only_e2e.then_some("--test=e2e"));
        test.arg("--").args(&options.filter).args(&options.harness);
        test.env("FERROLET_E2E_AGENT", if checked.is_stock() { &agent } else { checked.program() });
        test.env("FERROLET_E2E_RUNTIME", runtime.name());
        test
    };
    let mut passed = command(options.e2e, runtime.unwrap_or_default()).status().context("cannot run cargo")?.success();
    if runtime.is_none() {
        eprintln!("==> A sample of the end-to-end suite, on the built-in runtime");
        passed &= command(true, Runtime::Builtin).env("FERROLET_E2E_SAMPLE", "1").status()?.success();
    }
    ensure!(passed, "tests failed");
    Ok(())
}
