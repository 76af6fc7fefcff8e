//! The memory and CPU that the agent and the rest of the node use.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::{AGENT, CONTROL_PLANE, Cluster};

/// CPU time used so far.
pub struct Cpu {
    pub agent: Duration,
    /// Everything on the node but the control plane.
    pub node: Duration,
}

impl Cpu {
    pub fn read(cluster: &Cluster) -> Result<Self> {
        let of = |service| process_cpu(cluster.service(service).pid()?);
        let control_plane = CONTROL_PLANE.into_iter().map(of).sum::<Result<Duration>>()?;
        let everything = match cluster.read("/sys/fs/cgroup/cpuacct/cpuacct.usage") {
            Ok(v1) => Duration::from_nanos(v1.trim().parse()?),
            Err(_) => Duration::from_micros(field(&cluster.read("/sys/fs/cgroup/cpu.stat")?, "usage_usec")?.parse()?),
        };
        Ok(Self { agent: of(AGENT)?, node: everything.saturating_sub(control_plane) })
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self { agent: self.agent.saturating_sub(earlier.agent), node: self.node.saturating_sub(earlier.node) }
    }
}

/// User and system time, threads that have ended included. `/proc` would round it to hundredths of a second.
#[expect(unsafe_code, reason = "rustix has no way to name another process's clock")]
pub fn process_cpu(pid: u32) -> Result<Duration> {
    let (pid, mut clock, mut time) = (pid.try_into()?, 0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only writes to the local that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid, &raw mut clock) == 0 && libc::clock_gettime(clock, &raw mut time) == 0
    };
    ensure!(is_read, "process {pid} has ended");
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}

/// A process's proportional set size: its resident memory, with shared pages split among their users.
pub fn memory_mib(pid: u32) -> Result<f64> {
    pss_mib(Path::new(&format!("/proc/{pid}")))
}

/// A process's resident memory, with shared pages counted in full.
pub fn resident_mib(pid: u32) -> Result<f64> {
    rollup_mib(Path::new(&format!("/proc/{pid}")), "Rss:")
}

/// The part of a process's resident memory that is not its code: its heap, above all.
pub fn anonymous_mib(pid: u32) -> Result<f64> {
    rollup_mib(Path::new(&format!("/proc/{pid}")), "Anonymous:")
}

/// The memory of the agent, the runtime, its shims and the sandboxes.
pub fn overhead_mib(cluster: &Cluster) -> Result<f64> {
    let is_workload = |command: &str| command.starts_with("sh\0") || command.starts_with("sleep\x0086400\0");
    let mut total = 0.0;
    for entry in fs::read_dir(cluster.path("/proc"))? {
        let process = entry?.path();
        // Entries that are not processes, and processes that end meanwhile, have nothing to read.
        if fs::read_to_string(process.join("cmdline")).is_ok_and(|command| !is_workload(&command)) {
            total += pss_mib(&process).unwrap_or_default();
        }
    }
    let control_plane = CONTROL_PLANE.into_iter().map(|service| memory_mib(cluster.service(service).pid()?));
    Ok(total - control_plane.sum::<Result<f64>>()?)
}

fn pss_mib(process: &Path) -> Result<f64> {
    rollup_mib(process, "Pss:")
}

fn rollup_mib(process: &Path, name: &str) -> Result<f64> {
    Ok(field(&fs::read_to_string(process.join("smaps_rollup"))?, name)?.parse::<f64>()? / 1024.0)
}

/// The word after `name`.
fn field<'a>(text: &'a str, name: &str) -> Result<&'a str> {
    text.split_whitespace().skip_while(|word| *word != name).nth(1).with_context(|| format!("no {name} is given"))
}
