//! A full node: starting it in one burst, its cost at rest, scrapes, an agent restart under it, and emptying it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferrolet_testbed::AGENT_PORT;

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

    let before = Cpu::read(&run.cluster)?;
    let burst = run.start_burst(&names)?;
    let spent = Cpu::read(&run.cluster)?.since(&before);
    run.record(&label("all Ready"), "s", burst.all_ready.as_secs_f64());
    run.record_samples(&label("each one Ready"), "s", burst.each_ready.iter().map(Duration::as_secs_f64).collect());
    run.record(&label("agent CPU to start them"), "s", spent.agent.as_secs_f64());
    run.record(&label("node CPU to start them"), "s", spent.node.as_secs_f64());

    sleep(SETTLING);
    let before = Cpu::read(&run.cluster)?;
    let agent = run.cluster.https(AGENT_PORT)?;
    for _ in 0..IDLE_SCRAPES {
        agent.get("/metrics/resource")?.success()?;
        sleep(IDLING / IDLE_SCRAPES);
    }
    let spent = Cpu::read(&run.cluster)?.since(&before);
    run.record(&label("agent CPU at rest"), "millicores", spent.agent.div_duration_f64(IDLING) * 1000.0);
    run.record(&label("node CPU at rest"), "millicores", spent.node.div_duration_f64(IDLING) * 1000.0);
    run.record(&label("agent memory"), "MiB", usage::memory_mib(run.agent_pid()?)?);
    run.record(&label("node memory"), "MiB", usage::overhead_mib(&run.cluster)?);
    for path in ["/stats/summary", "/metrics/resource", "/metrics/cadvisor"] {
        run.record_times(&label(&format!("`{path}`")), SCRAPE_SAMPLES, |_, _| {
            let began = Instant::now();
            agent.get(path)?.success()?;
            Ok(began.elapsed())
        })?;
    }

    run.record_time(&label("agent restart to the next Ready pod"), run.restart_agent()?);

    let all_gone = run.time_deleting(&names)?;
    run.record(&label("all deleted"), "s", all_gone.as_secs_f64());
    Ok(())
}
