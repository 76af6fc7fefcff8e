//! `cargo xtask vm-test`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::Runtime;

use crate::{cargo, package};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the cases whose names contain this
    filter: Option<String>,
    /// Options for the test program, such as `--skip NAME`
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn run(options: &Options, agent: Option<PathBuf>, runtime: Runtime) -> Result<()> {
    let agent = agent.map_or_else(|| cargo::build_agent(&["--package=ferrolet", "--release"]), Ok)?;
    let mut test = cargo::command();
    test.args(["test", "--package=ferrolet-testbed", "--test=e2e", "--"]).args(&options.filter).args(&options.harness);
    test.env("FERROLET_E2E_PACKAGE", package::make(&agent)?).env("FERROLET_E2E_AGENT", std::path::absolute(agent)?);
    test.env("FERROLET_E2E_RUNTIME", runtime.name());
    ensure!(test.status().context("cannot run cargo")?.success(), "tests failed");
    Ok(())
}
