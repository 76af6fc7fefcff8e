//! Running cargo on the workspace.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The cargo that started us, at the root of the workspace.
pub fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace());
    // `cargo run` describes xtask in these. Build scripts that watch them (ring's) would run again on seeing them.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Runs `cargo build` with `options`, and gives its messages, one JSON object a line.
pub fn build(options: &[&str]) -> Result<String> {
    compile("build", options)
}

fn compile(verb: &str, options: &[&str]) -> Result<String> {
    let mut build = command();
    build.args([verb, "--message-format=json-render-diagnostics"]).args(options).stderr(Stdio::inherit());
    let output = build.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs `cargo build` with `options`, and gives the path of the `ferrolet` program that it made.
pub fn build_agent(options: &[&str]) -> Result<PathBuf> {
    build_program("ferrolet", options)
}

/// A release build that keeps its symbols. A change to the profile would change the hashes in their names too.
pub fn build_agent_with_symbols() -> Result<PathBuf> {
    let options = ["--package=ferrolet", "--bin=ferrolet", "--release", "--", "-Cstrip=none"];
    program_in(&compile("rustc", &options)?, "ferrolet")
}

/// As [`build_agent`], for the program called `name`.
pub fn build_program(name: &str, options: &[&str]) -> Result<PathBuf> {
    program_in(&build(options)?, name)
}

fn program_in(messages: &str, name: &str) -> Result<PathBuf> {
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|artifact| artifact["target"]["name"] == name && artifact["profile"]["test"] == false)
        .find_map(|artifact| artifact["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("the build made no program called {name}"))
}
