//! A full node: starting it in one burst, its cost at rest, scrapes, an agent restart under it, and emptying it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferrolet_testbed::object::ready;
use ferrolet_testbed::{AGENT, AGENT_PORT};
use serde_json::json;

use super::run::Run;
use super::usage::{self, Cpu};

const SETTLING: Duration = Duration::from_secs(20);
/// Long enough to hold the stock kubelet's slowest routine, the resync of every pod.
const IDLING: Duration = Duration::from_secs(60);
/// How often metrics-server scrapes in that time.
const IDLE_SCRAPES: u32 = 4;
const SCRAPE_SAMPLES: usize = 7;

pub fn measure(run: &mut Run, pods: usize) -> Result<()> {
    let label = |row: &str| format!("{pods} pods: {row}");
    let names: Vec<_> = (0..pods).map(|n| format!("burst-{n}")).collect();

    let (began, before) = (Instant::now(), Cpu::read(&run.cluster)?);
    for name in &names {
        run.create_pod(name, json!({}))?;
    }
    let mut last_ready = began;
    for name in &names {
        last_ready = last_ready.max(run.pods.first(name, ready)?.at);
    }
    let spent = Cpu::read(&run.cluster)?.since(&before);
    run.record(&label("all ready"), "s", (last_ready - began).as_secs_f64());
    run.record(&label("start, agent CPU"), "s", spent.agent.as_secs_f64());
    run.record(&label("start, node CPU"), "s", spent.node.as_secs_f64());

    sleep(SETTLING);
    let before = Cpu::read(&run.cluster)?;
    let agent = run.cluster.https(AGENT_PORT)?;
    for _ in 0..IDLE_SCRAPES {
        agent.get("/metrics/resource")?.success()?;
        sleep(IDLING / IDLE_SCRAPES);
    }
    let spent = Cpu::read(&run.cluster)?.since(&before);
    run.record(&label("idle, agent CPU"), "millicores", spent.agent.div_duration_f64(IDLING) * 1000.0);
    run.record(&label("idle, node CPU"), "millicores", spent.node.div_duration_f64(IDLING) * 1000.0);
    run.record(&label("agent memory"), "MiB", usage::memory_mib(run.agent_pid()?)?);
    run.record(&label("node overhead"), "MiB", usage::overhead_mib(&run.cluster)?);
    for path in ["/stats/summary", "/metrics/resource", "/metrics/cadvisor"] {
        run.record_median(&label(path), SCRAPE_SAMPLES, |_, _| {
            let began = Instant::now();
            agent.get(path)?.success()?;
            Ok(began.elapsed())
        })?;
    }

    run.cluster.service(AGENT).kill()?;
    let began = Instant::now();
    run.cluster.service(AGENT).start()?;
    run.time_pod("after-restart", json!({}), ready)?;
    run.record_time(&label("agent restart to next pod ready"), began.elapsed());

    let began = Instant::now();
    run.delete_all_pods()?;
    let mut last_gone = began;
    for name in &names {
        last_gone = last_gone.max(run.pods.deletion(name)?.at);
    }
    run.record(&label("all deleted"), "s", (last_gone - began).as_secs_f64());
    Ok(())
}
