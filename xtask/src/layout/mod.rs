//! `cargo xtask layout`: lists the functions that a working node runs, for the linker to put side by side.

mod tracer;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::object::{SLEEP, container, phase, ready};
use ferrolet_testbed::{AGENT_PORT, API_SERVER, Agent, Cluster, Runtime, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use self::tracer::Tracer;
use crate::bench::{NAMESPACE, Run};
use crate::cargo;

const LIST: &str = "crates/ferrolet/hot.ld";
const UNNAMED: &str = "    /* What every node runs some of, and a trace cannot name. */
    *libring-*(.text .text.*)
    *libcompiler_builtins-*(.text .text.*)
    *(.text.unlikely.* .text._ZN8ferrolet4main17h* .text._ZN8ferrolet6memory*)
";
/// So much of a name tells functions apart about as well as all of it.
const LONGEST_STEM: usize = 80;
/// A literal start lets the linker refuse most sections at a glance, which a pattern of the hash alone would not.
const EXACT_PREFIX: usize = 28;
/// About how much code the kernel maps for one function that runs among others that do not.
const COST_OF_A_STRAY: u64 = 24 << 10;
/// Long enough for a lease, a status, a round of housekeeping and the keep-alive of a quiet connection.
const REST: Duration = Duration::from_secs(40);

/// A full node: maps grow, queues form, and long lists are sorted in other ways than short ones.
const BURST: usize = 110;

/// A program's Rust functions, by their places.
type Functions = BTreeMap<u64, Function>;

#[derive(Default)]
struct Function {
    size: u64,
    /// The compiler merges functions that are alike.
    names: Vec<String>,
}

pub fn run(agent: &Agent) -> Result<()> {
    ensure!(env::consts::ARCH == "x86_64", "the tracer needs x86-64; its list serves other machines too");
    let functions = functions(agent.program())?;
    let mut traces = Vec::new();
    for runtime in [Runtime::Containerd, Runtime::Builtin] {
        traces.push(trace(&agent.on(runtime), &functions)?);
    }
    let (over_cri, builtin) = (&traces[0], &traces[1]);
    let exactly =
        |places: BTreeSet<u64>| places.iter().flat_map(|at| &functions[at].names).map(|it| exact(it)).collect();
    // What only one runtime needs lies at either end, so that each maps one stretch.
    let text = [
        group("Only over CRI", exactly(over_cri - builtin)),
        group("On either runtime", exactly(over_cri & builtin)),
        UNNAMED.to_owned(),
        group("Only on the built-in runtime", exactly(builtin - over_cri)),
        group("The same in a build with other hashes", worth_listing(&functions, &(over_cri | builtin))),
    ]
    .concat();
    let heading = "/* The functions that a working node runs. `cargo xtask layout` writes this file. */";
    let script = format!("{heading}\nSECTIONS {{\n  .text.hot : {{\n{text}  }}\n}} INSERT BEFORE .text;\n");
    Ok(fs::write(cargo::workspace().join(LIST), script)?)
}

fn group(title: &str, patterns: BTreeSet<String>) -> String {
    eprintln!("==> {title}: {} names", patterns.len());
    let lines: String = patterns.iter().map(|pattern| format!(".text.{pattern}*\n")).collect();
    format!("    /* {title}. */\n    *(\n{lines}    )\n")
}

/// A stem also matches the other instances of a generic function, so it is listed only if it saves more than they cost.
fn worth_listing(functions: &Functions, entered: &BTreeSet<u64>) -> BTreeSet<String> {
    let mut sums = BTreeMap::<_, (u64, u64)>::new();
    for (place, Function { size, names }) in functions {
        for name in names {
            let (saved, cost) = sums.entry(stem(name)).or_default();
            // Only one of the names is the one that the linker sees.
            let shares = names.len() as u64;
            if entered.contains(place) { *saved += COST_OF_A_STRAY / shares } else { *cost += size / shares }
        }
    }
    sums.into_iter().filter(|(_, (saved, cost))| saved > cost).map(|(stem, _)| stem.to_owned()).collect()
}

fn functions(program: &Path) -> Result<Functions> {
    let symbols =
        Command::new("nm").args(["--defined-only", "--print-size"]).arg(program).output().context("cannot run nm")?;
    let mut functions = Functions::new();
    for line in String::from_utf8(symbols.stdout)?.lines() {
        if let [place, size, "t" | "T", name] = line.split(' ').collect::<Vec<_>>()[..]
            && (name.starts_with("_ZN") || name.starts_with("_R"))
        {
            let function = functions.entry(u64::from_str_radix(place, 16)?).or_default();
            function.size = u64::from_str_radix(size, 16)?;
            function.names.push(name.to_owned());
        }
    }
    ensure!(!functions.is_empty(), "{} has no symbols", program.display());
    Ok(functions)
}

/// A pattern for one instance of a function. Its hash outlasts most edits, but not a new compiler, a new version of a
/// crate, or a build from another source such as a git URL.
fn exact(name: &str) -> String {
    match name.rsplit_once("17h").filter(|_| name.starts_with("_ZN")) {
        Some((path, hash)) => format!("{path:.EXACT_PREFIX$}*{hash:.10}"),
        None => without_number(name).to_owned(),
    }
}

fn without_number(name: &str) -> &str {
    name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.')
}

/// A name without the hash and the number that differ from build to build.
fn stem(name: &str) -> &str {
    let name = without_number(name);
    let end = name.rfind("17h").filter(|_| name.starts_with("_ZN")).map_or(name.len(), |hash| hash + "17h".len());
    &name[..end.min(LONGEST_STEM)]
}

fn trace(agent: &Agent, functions: &Functions) -> Result<BTreeSet<u64>> {
    eprintln!("==> Tracing the agent on the runtime {}", agent.runtime().name());
    // Each routine must come round while it is traced.
    let agent = &agent.with_config(json!({"syncFrequency": "5s", "volumeStatsAggPeriod": "5s"}));
    let run = Run::prepare(agent)?;
    let cluster = &run.cluster;
    // The agent then waits a second before it ends its start-up.
    cluster.service(API_SERVER).freeze()?;
    cluster.launch_agent(agent)?;
    let (pid, (attached, wait)) = (run.agent_pid()?, mpsc::channel::<()>());
    until("the agent's program", || Ok(fs::read_link(format!("/proc/{pid}/exe"))? == agent.program()))?;
    thread::scope(|scope| {
        let tracing = scope.spawn(move || {
            let tracer = Tracer::attach(pid, functions.keys().copied().collect())?;
            drop(attached);
            tracer.follow()
        });
        let _ = wait.recv();
        let worked = cluster.service(API_SERVER).thaw().and_then(|()| work(&run));
        // The tracer collects the agent's exit, so the service could not wait for it.
        kill_process(Pid::from_raw(pid.cast_signed()).context("the agent has no id")?, Signal::KILL)?;
        let entered: Result<_> = tracing.join().ok().context("the tracer panicked")?;
        worked.and(entered)
    })
}

/// What nearly every node does.
fn work(run: &Run) -> Result<()> {
    let api = run.cluster.api();
    for kind in ["configmaps", "secrets"] {
        api.create(
            &format!("{NAMESPACE}/{kind}"),
            &json!({"metadata": {"name": "files"}, "data": {"key": "dGV4dA=="}}),
        )?;
    }
    let sources = json!([{"configMap": {"name": "files"}}, {"secret": {"name": "files", "items": [{"key": "key", "path": "secret"}]}}]);
    let server = json!({
        "envFrom": [{"configMapRef": {"name": "files"}}],
        "readinessProbe": {"httpGet": {"port": 80, "path": "/key"}},
        "resources": {"limits": {"cpu": "500m", "memory": "64Mi"}},
        "volumeMounts": [{"name": "files", "mountPath": "/files"}, {"name": "scratch", "mountPath": "/scratch"}],
    });
    let spec = json!({
        "initContainers": [container("init", "true", json!({}))],
        "containers": [container("main", &format!("httpd -h /files; {SLEEP}"), server)],
        "volumes": [{"name": "files", "projected": {"sources": sources}}, {"name": "scratch", "emptyDir": {}}],
    });
    run.time_pod("server", spec, ready)?;
    let job = json!({"restartPolicy": "Never", "containers": [container("main", "true", json!({}))]});
    run.time_pod("job", job, phase("Succeeded"))?;
    run.start_burst(&(0..BURST).map(|n| format!("burst-{n}")).collect::<Vec<_>>())?;
    scrape(&run.cluster)?;
    sleep(REST);
    scrape(&run.cluster)?;
    run.delete_all_pods()?;
    sleep(REST / 4);
    Ok(())
}

fn scrape(cluster: &Cluster) -> Result<()> {
    let agent = cluster.https(AGENT_PORT)?;
    ["/healthz", "/stats/summary", "/metrics", "/metrics/resource", "/metrics/cadvisor"]
        .into_iter()
        .try_for_each(|path| agent.get(path)?.success().map(drop))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stem_is_the_same_in_every_build() {
        for (name, expected) in [
            ("_ZN5tokio3raw4poll17hba551b30ee3b532dE", "_ZN5tokio3raw4poll17h"),
            ("_ZN1a17handle_everything17h0000000000000000E.1234", "_ZN1a17handle_everything17h"),
            ("_RNvCs1_4core17has_seventeen_run.6771", "_RNvCs1_4core17has_seventeen_run"),
        ] {
            assert_eq!(stem(name), expected);
        }
    }

    #[test]
    fn an_exact_pattern_keeps_the_hash() {
        for (name, expected) in [
            ("_ZN5tokio3raw4poll17hba551b30ee3b532dE.12", "_ZN5tokio3raw4poll*ba551b30ee"),
            ("_ZN1a17handle_everything_and_then_some17h0123456789abcdefE", "_ZN1a17handle_everything_and*0123456789"),
            ("_RNvCs1_4core17has_seventeen_run.6771", "_RNvCs1_4core17has_seventeen_run"),
        ] {
            assert_eq!(exact(name), expected);
        }
    }
}
