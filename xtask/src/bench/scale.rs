//! Whether a pod costs more on a fuller node: it fills in steps, and then empties.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferrolet_testbed::AGENT_PORT;

use super::run::{Run, milliseconds};
use super::usage;

const STEPS: [usize; 3] = [10, 250, 1000];
/// On two cores the stock kubelet's relist falls behind not far above this.
const STOCK_LIMIT: usize = 250;
const SETTLING: Duration = Duration::from_secs(5);
/// One period of metrics-server's scrapes.
const RESTING: Duration = Duration::from_secs(15);

pub fn measure(run: &mut Run, most: usize) -> Result<()> {
    // Memory that earlier parts made the agent and the runtime take would hide the growth.
    run.renew()?;
    let steps = STEPS.into_iter().filter(|step| *step < most).chain([most]);
    let limit = if run.is_stock() { STOCK_LIMIT } else { most };
    let mut names = Vec::new();
    for pods in steps.filter(|step| *step <= limit) {
        let label = |row: &str| format!("{pods} pods: {row}");
        let added: Vec<_> = (names.len()..pods).map(|n| format!("scale-{n}")).collect();
        let each = |total: Duration| milliseconds(total) / added.len() as f64;

        let before = run.agent_cpu()?;
        let all_ready = run.start_burst(&added)?.all_ready;
        let spent = run.agent_cpu()?.saturating_sub(before);
        run.record(&label("time for each pod added"), "ms", each(all_ready));
        run.record(&label("agent CPU for each pod added"), "ms", each(spent));
        names.extend(added);

        sleep(SETTLING);
        let (began, before) = (Instant::now(), run.agent_cpu()?);
        run.cluster.https(AGENT_PORT)?.get("/metrics/resource")?.success()?;
        let scrape = began.elapsed();
        sleep(RESTING.saturating_sub(scrape));
        let spent = run.agent_cpu()?.saturating_sub(before);
        run.record(&label("agent CPU at rest"), "millicores", spent.div_duration_f64(began.elapsed()) * 1000.0);
        run.record(&label("agent memory"), "MiB", usage::memory_mib(run.agent_pid()?)?);
        run.record_time(&label("`/metrics/resource`"), scrape);
    }
    let each = milliseconds(run.time_deleting(&names)?) / names.len() as f64;
    run.record(&format!("{} pods: time for each pod deleted", names.len()), "ms", each);
    Ok(())
}
