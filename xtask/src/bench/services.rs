//! A namespace with thousands of Services, each of which gives the containers there seven variables.
//!
//! The Services stay, since removing them takes longer than a new cluster does.

use std::collections::HashSet;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::object::{pod, ready, text};
use serde_json::json;

use super::figures::counted;
use super::run::{Run, milliseconds, stagger};
use super::usage;

const CROWDED: &str = "/api/v1/namespaces/crowded";
const WRITERS: usize = 8;
/// The OCI runtimes set variables one by one, each after a search of the others, which takes seconds.
const LINKED_SAMPLES: u32 = 2;
const SAMPLES: usize = 5;

pub fn measure(run: &mut Run, count: usize) -> Result<()> {
    let services = counted(count);
    run.cluster.api().create_namespace("crowded")?;
    let pods = run.cluster.api().watch(&format!("{CROWDED}/pods"))?;
    let start = |run: &Run, name: &str| {
        let began = Instant::now();
        run.cluster.api().create(&format!("{CROWDED}/pods"), &pod(name, json!({})))?;
        anyhow::Ok(milliseconds(pods.first(name, ready)?.at - began))
    };
    // A new process has no spare heap from earlier parts to hide the growth in.
    run.restart_agent()?;
    // With a pod in their namespace, no agent can leave the Services alone.
    start(run, "resident")?;

    let (memory, cpu) = (usage::memory_mib(run.agent_pid()?)?, run.agent_cpu()?);
    let addresses = create_services(run, count)?;
    let (memory, cpu) = (usage::memory_mib(run.agent_pid()?)? - memory, run.agent_cpu()? - cpu);
    run.record(&format!("Agent CPU while {services} Services are created"), "ms", milliseconds(cpu));
    run.record(&format!("Agent memory added by {services} Services"), "MiB", memory);

    let [mut starts, mut floors, mut cpu] = [const { Vec::new() }; 3];
    for sample in 0..LINKED_SAMPLES {
        let runtime_before = run.runtime_time()?;
        stagger(sample);
        let before = run.agent_cpu()?;
        starts.push(start(run, &format!("linked-{sample}"))?);
        cpu.push(milliseconds(run.agent_cpu()? - before));
        floors.push(milliseconds(run.runtime_time()? - runtime_before));
    }
    check_variables(run, "linked-0", &addresses)?;
    let row = format!("Start a pod with variables for {services} Services");
    run.record_samples(&row, "ms", starts);
    run.record_floor(&row, floors);
    run.record_samples(&format!("Agent CPU to start a pod with variables for {services} Services"), "ms", cpu);

    run.record_times(&format!("Start a pod with {services} Services in another namespace"), SAMPLES, |run, n| {
        run.time_pod(&format!("elsewhere-{n}"), json!({}), ready)
    })?;
    let restart = run.restart_agent()?;
    run.record(&format!("Restart the agent and start a pod, with {services} Services"), "ms", milliseconds(restart));

    run.cluster.api().delete(&format!("{CROWDED}/pods"))?;
    (0..LINKED_SAMPLES).try_for_each(|sample| pods.deletion(&format!("linked-{sample}")).map(drop))?;
    pods.deletion("resident").map(drop)
}

/// Gives each one's address. Their names are short, as the kernel allows a program 2 MiB of arguments and variables.
fn create_services(run: &Run, count: usize) -> Result<Vec<String>> {
    let create = |n: &usize| {
        let service = json!({"metadata": {"name": format!("svc-{n}")}, "spec": {"ports": [{"port": 80}]}});
        Ok(text(&run.cluster.api().create(&format!("{CROWDED}/services"), &service)?["spec"]["clusterIP"]).to_owned())
    };
    let numbers = Vec::from_iter(0..count);
    thread::scope(|scope| {
        let write = |share| scope.spawn(move || <[usize]>::iter(share).map(create).collect::<Result<Vec<_>>>());
        let mut addresses = Vec::new();
        for writer in Vec::from_iter(numbers.chunks(count.div_ceil(WRITERS)).map(write)) {
            addresses.extend(writer.join().ok().context("a thread panicked")??);
        }
        Ok(addresses)
    })
}

fn check_variables(run: &Run, pod: &str, addresses: &[String]) -> Result<()> {
    let environments = fs::read_dir(run.cluster.path("/proc"))?.flatten().map(|it| it.path().join("environ"));
    let host_name = format!("HOSTNAME={pod}\0");
    let environment = environments.flat_map(fs::read_to_string).find(|it| it.contains(&host_name));
    let environment = environment.with_context(|| format!("{pod} has no process"))?;
    let variables: HashSet<&str> = environment.split('\0').collect();
    for (n, address) in addresses.iter().enumerate() {
        let wanted = format!("SVC_{n}_PORT_80_TCP=tcp://{address}:80");
        ensure!(variables.contains(wanted.as_str()), "{pod} lacks {wanted}");
    }
    Ok(())
}
