//! Writing a container's log, and reading it with `kubectl logs`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, PipeReader, Read, Write};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::object::{phase, ready, text};
use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::json;

use super::run::{NAMESPACE, Run, milliseconds};
use super::transfer::{
    MIB, Transfer, kubectl, plain_relay_cpu, pod_running, record_cpu, samples, shared, spawn, time_output,
    time_printing,
};

const WRITTEN_MIB: usize = 100;
/// How much of the large log is printed, and how much with timestamps. The stock kubelet takes over a minute for a GiB.
const READ_MIB: usize = 256;
const STAMPED_MIB: usize = 32;

pub fn measure(run: &mut Run, mebibytes: usize) -> Result<()> {
    let transfer = Transfer::prepare(run, mebibytes.min(READ_MIB))?;
    short(run)?;
    follow(run)?;
    large(run, &transfer, mebibytes)?;
    write(run, &transfer)?;
    transfer.clean_up(run)
}

/// Runs a pod to its end, and gives the path of its log.
fn finished(run: &Run, name: &str, script: &str) -> Result<PathBuf> {
    run.time_pod(name, pod_running(script, json!({"restartPolicy": "Never"})), phase("Succeeded"))?;
    let pod = run.cluster.api().get(&format!("{NAMESPACE}/pods/{name}"))?;
    Ok(run.cluster.path(&format!("/var/log/pods/default_{name}_{}/main/0.log", text(&pod["metadata"]["uid"]))))
}

/// Requests whose answers are so small that kubectl's own start would hide them.
fn record_requests(run: &mut Run, name: &str, pod: &str, query: &str, expected: &[u8]) -> Result<()> {
    let times = samples(200, || {
        let began = Instant::now();
        let answer = run.cluster.api().text(&format!("{NAMESPACE}/pods/{pod}/log?{query}"))?;
        let took = began.elapsed();
        ensure!(answer.as_bytes() == expected, "the log of {pod} is {answer:?}");
        Ok(milliseconds(took))
    })?;
    run.record_samples(name, "ms", times);
    Ok(())
}

fn short(run: &mut Run) -> Result<()> {
    finished(run, "short", "seq 100")?;
    let expected: String = (1..=100).map(|line| format!("{line}\n")).collect();
    record_requests(run, "Read a log of 100 lines", "short", "", expected.as_bytes())
}

fn follow(run: &mut Run) -> Result<()> {
    let fifo = run.cluster.path(&shared("lines"));
    mkfifoat(CWD, &fifo, Mode::RUSR | Mode::WUSR)?;
    let mut input = File::options().read(true).write(true).open(fifo)?;
    run.time_pod("echo", pod_running("cat /data/lines", json!({"restartPolicy": "Never"})), ready)?;
    let (_client, output) = spawn(run, kubectl(run, &["logs", "--follow", "echo"]))?;
    let mut lines = BufReader::new(output).lines();
    let mut once = || {
        sleep(Duration::from_millis(5));
        let began = Instant::now();
        input.write_all(b"a line\n")?;
        ensure!(lines.next().transpose()?.as_deref() == Some("a line"), "kubectl did not print the line");
        Ok(milliseconds(began.elapsed()))
    };
    // The first line waits for kubectl to connect.
    once()?;
    run.record_samples("Follow a log: from a line's writing to kubectl", "ms", samples(200, once)?);
    Ok(())
}

/// The log of a container that has exited is not rotated, so it can be as large as wanted.
fn large(run: &mut Run, transfer: &Transfer, size: usize) -> Result<()> {
    let lines: Vec<_> = transfer.text.split_inclusive(|byte| *byte == b'\n').collect();
    fill(File::options().append(true).open(finished(run, "large", "true")?)?, &lines, size)?;
    let logs = |run: &Run, flags: &[&str]| kubectl(run, &[&["logs", "large"], flags].concat());

    let read = transfer.mebibytes;
    // `kubectl logs` makes a system call for each line, which takes longer than all else.
    let raw = kubectl(run, &["get", "--raw", &format!("{NAMESPACE}/pods/large/log?limitBytes={}", read * MIB)]);
    let name = format!("Read {read} MiB of logs");
    let (relay, before) = (plain_relay_cpu()?, run.agent_cpu()?);
    run.record(&name, "ms", time_output(run, raw, |output| transfer.check(output, read))?);
    record_cpu(run, "Read logs", before, read, relay)?;
    run.record_floor(&name, vec![transfer.without_agent(run)?]);

    let last_ten = lines[lines.len() - 10..].concat();
    record_requests(run, &format!("Read the last 10 lines of {size} MiB"), "large", "tailLines=10", &last_ten)?;

    let since = format!("--since-time={}Z", second(size - 1));
    let times = samples(3, || time_printing(run, logs(run, &[&since]), &transfer.text))?;
    run.record_samples(&format!("Read the last second of {size} MiB, with --since-time"), "ms", times);

    let stamped = size.min(STAMPED_MIB);
    let tail = format!("--tail={}", stamped * lines.len());
    let mut printed = Vec::new();
    let keep = |mut output: PipeReader| Ok(output.read_to_end(&mut printed).map(drop)?);
    let took = time_output(run, logs(run, &["--timestamps", &tail]), keep)?;
    let mut rest = printed.as_slice();
    for block in size - stamped..size {
        for (number, line) in lines.iter().enumerate() {
            let time = format!("{}.{:09}Z ", second(block), nanoseconds(number));
            rest = rest.strip_prefix(time.as_bytes()).and_then(|it| it.strip_prefix(*line)).context("a wrong line")?;
        }
    }
    ensure!(rest.is_empty(), "there are more lines than were asked for");
    run.record(&format!("Read {stamped} MiB of logs with --timestamps"), "ms", took);
    Ok(())
}

/// Writes `lines` once for each second, as containerd would have.
fn fill(mut log: File, lines: &[&[u8]], seconds: usize) -> Result<()> {
    let (mut block, mut starts) = (Vec::new(), Vec::new());
    for (number, line) in lines.iter().enumerate() {
        starts.push(block.len());
        let time = format!("{}.{:09}", second(0), nanoseconds(number));
        let stream = if number % 10 == 0 { "stderr" } else { "stdout" };
        block.extend([format!("{}Z {stream} F ", time.trim_end_matches('0')).as_bytes(), line].concat());
    }
    for time in (0..seconds).map(second) {
        starts.iter().for_each(|start| block[*start..][..time.len()].copy_from_slice(time.as_bytes()));
        log.write_all(&block)?;
    }
    Ok(())
}

fn second(number: usize) -> String {
    format!("2025-01-01T{:02}:{:02}:{:02}", number / 3600, number / 60 % 60, number % 60)
}

fn nanoseconds(line: usize) -> usize {
    (line + 1) * 100_003
}

/// The container times itself, and first the same text through a pipe into a file.
fn write(run: &mut Run, transfer: &Transfer) -> Result<()> {
    let size = WRITTEN_MIB.min(transfer.mebibytes);
    let print = format!("dd if=/data/text bs=64k count={} status=none", size * 16);
    let timed = "time -a -o /dev/termination-log -f %e";
    let script =
        format!("{timed} {print} | dd of=/data/copy bs=64k status=none; rm /data/copy; {timed} {print}; echo the end");
    let (mut times, mut floors) = (Vec::new(), Vec::new());
    for pod in ["writer-1", "writer-2", "writer-3"] {
        let log = finished(run, pod, &script)?;
        // Rotation may have removed the beginning, and may have left the live file empty.
        let files = fs::read_dir(log.parent().context("a log has a directory")?)?;
        let ends_well = |file: fs::DirEntry| fs::read(file.path()).is_ok_and(|it| it.ends_with(b" F the end\n"));
        ensure!(files.flatten().any(ends_well), "the log lacks its last line");
        let pod = run.cluster.api().get(&format!("{NAMESPACE}/pods/{pod}"))?;
        let message = text(&pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"]);
        let (floor, time) = message.trim().split_once('\n').with_context(|| format!("the times are {message:?}"))?;
        floors.push(floor.parse::<f64>()? * 1000.0);
        times.push(time.parse::<f64>()? * 1000.0);
    }
    let name = format!("A container writes {size} MiB of logs");
    run.record_samples(&name, "ms", times);
    run.record_floor(&name, floors);
    Ok(())
}
