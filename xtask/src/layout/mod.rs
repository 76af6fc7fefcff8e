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
use ferrolet_testbed::{AGENT, AGENT_PORT, API_SERVER, Agent, CONTAINERD, Cluster, Runtime};
use serde_json::json;

use self::tracer::Tracer;
use crate::bench::{NAMESPACE, Run};

/// Cargo's options for a release build that keeps its symbols.
pub const BUILD: &[&str] = &["--package=ferrolet", "--release", "--config=profile.release.strip=false"];
const LIST: &str = "../crates/ferrolet/hot.ld";
/// So much of a name tells functions apart about as well as all of it.
const LONGEST_STEM: usize = 80;
/// Long enough for a lease, a status and a round of housekeeping.
const REST: Duration = Duration::from_secs(12);

pub fn run(agent: &Agent) -> Result<()> {
    ensure!(env::consts::ARCH == "x86_64", "the tracer needs x86-64; its list serves other machines too");
    let functions = functions(agent.program())?;
    let (mut text, mut listed) = (String::new(), BTreeSet::new());
    for runtime in [Runtime::Containerd, Runtime::Builtin] {
        let entered = trace(&agent.on(runtime), &functions)?;
        let stems: BTreeSet<_> = entered.iter().flat_map(|place| &functions[place]).map(|name| stem(name)).collect();
        text += &format!("    /* On the runtime {}. */\n    *(\n", runtime.name());
        text.extend(stems.into_iter().filter(|stem| listed.insert(*stem)).map(|stem| format!(".text.{stem}*\n")));
        text += "    )\n";
    }
    let heading = "/* The functions that a working node runs. `cargo xtask layout` writes this file. */";
    let script = format!("{heading}\nSECTIONS {{\n  .text.hot : {{\n{text}  }}\n}} INSERT BEFORE .text;\n");
    eprintln!("==> Listed {} names", listed.len());
    Ok(fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join(LIST), script)?)
}

/// The names of the program's Rust functions, by their places. The compiler merges functions that are alike.
fn functions(program: &Path) -> Result<BTreeMap<u64, Vec<String>>> {
    let symbols = Command::new("nm").arg("--defined-only").arg(program).output().context("cannot run nm")?;
    let mut functions = BTreeMap::<_, Vec<_>>::new();
    for line in String::from_utf8(symbols.stdout)?.lines() {
        if let [place, "t" | "T", name] = line.split(' ').collect::<Vec<_>>()[..]
            && (name.starts_with("_ZN") || name.starts_with("_R"))
        {
            functions.entry(u64::from_str_radix(place, 16)?).or_default().push(name.to_owned());
        }
    }
    ensure!(!functions.is_empty(), "{} has no symbols", program.display());
    Ok(functions)
}

/// A name without the hash and the number that differ from build to build.
fn stem(name: &str) -> &str {
    let name = name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.');
    let end = name.rfind("17h").filter(|_| name.starts_with("_ZN")).map_or(name.len(), |hash| hash + "17h".len());
    &name[..end.min(LONGEST_STEM)]
}

fn trace(agent: &Agent, functions: &BTreeMap<u64, Vec<String>>) -> Result<Vec<u64>> {
    eprintln!("==> Tracing the agent on the runtime {}", agent.runtime().name());
    let run = Run::without_agent(agent.runtime())?;
    let cluster = &run.cluster;
    // With these frozen the agent gets past its start-up code, which it unmaps, and no further.
    let held = [API_SERVER].into_iter().chain((agent.runtime() == Runtime::Containerd).then_some(CONTAINERD));
    held.clone().try_for_each(|name| cluster.service(name).freeze())?;
    cluster.launch_agent(agent)?;
    let health = cluster.http("127.0.0.1", 10248)?;
    cluster.service(AGENT).wait_until("the agent to listen", || health.get("/healthz").map(|_| true))?;
    sleep(Duration::from_secs(3));

    let (pid, (attached, wait)) = (run.agent_pid()?, mpsc::channel::<()>());
    thread::scope(|scope| {
        let tracing = scope.spawn(move || {
            let tracer = Tracer::attach(pid, functions.keys().copied())?;
            drop(attached);
            Ok(tracer.follow())
        });
        let _ = wait.recv();
        let worked = held.clone().try_for_each(|name| cluster.service(name).thaw()).and_then(|()| work(&run));
        cluster.service(AGENT).kill()?;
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
    scrape(&run.cluster)?;
    sleep(REST);
    scrape(&run.cluster)?;
    run.delete_all_pods()?;
    sleep(REST);
    Ok(())
}

fn scrape(cluster: &Cluster) -> Result<()> {
    let agent = cluster.https(AGENT_PORT)?;
    ["/stats/summary", "/metrics", "/metrics/resource", "/metrics/cadvisor"]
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
}
