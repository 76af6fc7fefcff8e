//! Writing a whole run into the manual.

use std::fs;
use std::thread::available_parallelism;

use anyhow::{Context, Result};
use ferrolet_testbed::Cluster;
use rustix::system::{sysinfo, uname};

use super::figures::Row;
use super::{chart, table};
use crate::cargo::workspace;

const PAGE: &str = "docs/performance.md";
const CHART: &str = "docs/performance.svg";
/// Everything on the page below this line is replaced.
const MARK: &str = "<!-- `cargo xtask bench --publish` writes the rest of this page. -->\n";

pub fn write(rows: &[Row]) -> Result<()> {
    let page = fs::read_to_string(workspace().join(PAGE))?;
    let (prose, _) = page.split_once(MARK).with_context(|| format!("{PAGE} lacks the line {MARK:?}"))?;
    fs::write(workspace().join(PAGE), format!("{prose}{MARK}\n{}\n\n{}", setting()?, table::markdown(rows)))?;
    Ok(fs::write(workspace().join(CHART), chart::svg(rows)?)?)
}

/// The hardware, and the versions of what was compared.
fn setting() -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": ")).unzip().1;
    let (cores, system) = (available_parallelism()?, uname());
    let model = model.map_or_else(|| system.machine().to_string_lossy(), Into::into);
    let memory = (sysinfo().totalram as f64 / f64::from(1 << 30)).round();
    let release = system.release().to_string_lossy();
    let kernel = release.split('-').next().unwrap_or_default();

    let cluster = Cluster::without_control_plane()?;
    let cgroups = if cluster.path("/sys/fs/cgroup/cgroup.controllers").exists() { 2 } else { 1 };
    let version = |program: &str| {
        let said = cluster.run(cluster.command(program).arg("--version"))?;
        let words = said.split_whitespace().map(|word| word.trim_start_matches('v'));
        let number =
            words.filter_map(|word| word.split(['~', '+']).next()).find(|word| word.starts_with(char::is_numeric));
        Ok(format!("{program} {}", number.with_context(|| format!("{said:?} has no version"))?))
    };
    let versions = ["kubelet", "containerd", "runc", "crun"].map(version).into_iter().collect::<Result<Vec<_>>>()?;
    Ok(format!(
        "Measured on {cores} cores ({model}) with {memory} GiB of memory, under Linux {kernel} with cgroup v{cgroups},\nagainst {}.",
        versions.join(", ")
    ))
}
