//! What the parts that move bytes share: text to send, clients whose output is checked, and the floors.

use std::io::{self, PipeReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::Process;
use ferrolet_testbed::object::{SLEEP, container, merge, ready};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::run::{NAMESPACE, Run, milliseconds};

pub const MIB: usize = 1 << 20;
/// A directory of the node, which pods see as `/data`.
const SHARED: &str = "/var/lib/bench-transfer";
/// The pod that serves [`SHARED`] over HTTP.
pub const SERVER: &str = "server";

/// The state of a part: one MiB of text, which a transfer repeats, and a file of it on the node.
pub struct Transfer {
    pub text: Vec<u8>,
    /// The size of the file `text` in the shared directory.
    pub mebibytes: usize,
}

impl Transfer {
    /// Writes the file, and starts [`SERVER`].
    pub fn prepare(run: &Run, mebibytes: usize) -> Result<Self> {
        let text = mixed_lines();
        fs::create_dir_all(run.cluster.path(SHARED))?;
        let mut file = fs::File::create(run.cluster.path(&shared("text")))?;
        (0..mebibytes).try_for_each(|_| file.write_all(&text))?;
        run.cluster.write(&shared("small"), "hello")?;
        run.time_pod(SERVER, pod_running(&format!("httpd -h /data; {SLEEP}"), json!({})), ready)?;
        Ok(Self { text, mebibytes })
    }

    pub fn clean_up(self, run: &Run) -> Result<()> {
        run.delete_all_pods()?;
        Ok(fs::remove_dir_all(run.cluster.path(SHARED))?)
    }

    /// Reads to the end, and requires the text `times` over.
    pub fn check(&self, mut source: impl Read, times: usize) -> Result<()> {
        let mut block = vec![0; MIB];
        for done in 0..times {
            source.read_exact(&mut block).with_context(|| format!("only {done} of {times} MiB came"))?;
            ensure!(block == self.text, "the text differs after {done} MiB");
        }
        ensure!(source.read(&mut block)? == 0, "more than {times} MiB came");
        Ok(())
    }

    /// The milliseconds that kubectl takes to fetch the file through the API server's proxy, with no agent on the way.
    pub fn without_agent(&self, run: &Run) -> Result<f64> {
        let path = format!("{NAMESPACE}/pods/{SERVER}/proxy/text");
        time_output(run, kubectl(run, &["get", "--raw", &path]), |output| self.check(output, self.mebibytes))
    }
}

/// Most lines are short, some hold a JSON event, and a few a stack trace. They average some 200 bytes.
fn mixed_lines() -> Vec<u8> {
    const WORDS: &[u8] = b"level=info msg=\"request served\" method=GET path=/api/orders status=200 took=12ms ";
    let mut text = Vec::new();
    for line in 0_usize.. {
        let spread = line.wrapping_mul(2_654_435_761) >> 8;
        let length = match line % 100 {
            0 => 1000 + spread % 4000,
            1..20 => 200 + spread % 400,
            _ => 40 + spread % 160,
        };
        text.extend(WORDS.iter().cycle().skip(spread % WORDS.len()).take(length.min(MIB - 1 - text.len())));
        text.push(b'\n');
        if text.len() == MIB {
            break;
        }
    }
    text
}

/// The node's path of a file that pods see in `/data`.
pub fn shared(name: &str) -> String {
    format!("{SHARED}/{name}")
}

/// The spec of a pod that runs `script` with the shared directory, and with `fields` merged in.
pub fn pod_running(script: &str, fields: Value) -> Value {
    let main = container("main", script, json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}));
    merge(json!({"containers": [main], "volumes": [{"name": "data", "hostPath": {"path": SHARED}}]}), fields)
}

pub fn kubectl(run: &Run, arguments: &[&str]) -> Command {
    let mut command = run.cluster.command("kubectl");
    command.args(arguments);
    command
}

/// Starts a command on the node, and gives its output.
pub fn spawn(run: &Run, mut command: Command) -> Result<(Process, PipeReader)> {
    let (output, theirs) = io::pipe()?;
    Ok((run.cluster.spawn(command.stdout(theirs))?, output))
}

/// The milliseconds until `read` has come to the end of a command's output. The command must succeed.
pub fn time_output(run: &Run, command: Command, read: impl FnOnce(PipeReader) -> Result<()>) -> Result<f64> {
    let (words, began) = (format!("{command:?}"), Instant::now());
    let (mut process, output) = spawn(run, command)?;
    read(output).with_context(|| words.clone())?;
    let took = began.elapsed();
    ensure!(process.wait()?.success(), "{words} failed");
    Ok(milliseconds(took))
}

/// The milliseconds that a command takes to print exactly `expected`.
pub fn time_printing(run: &Run, command: Command, expected: &[u8]) -> Result<f64> {
    time_output(run, command, |mut output| {
        let mut printed = Vec::new();
        output.read_to_end(&mut printed)?;
        ensure!(printed == expected, "it printed {} bytes that are not the {} wanted", printed.len(), expected.len());
        Ok(())
    })
}

pub fn samples(count: usize, mut once: impl FnMut() -> Result<f64>) -> Result<Vec<f64>> {
    (0..count).map(|_| once()).collect()
}

/// The milliseconds of CPU in which a thread copies one GiB from one TCP connection to another, without TLS.
pub fn plain_relay_cpu() -> Result<f64> {
    const BUFFER: usize = 64 * 1024;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let pair = || io::Result::Ok((TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0));
    let ((mut source, mut from), (mut to, mut sink)) = (pair()?, pair()?);
    let cpu = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    thread::scope(|scope| {
        // A failure at either end shows in the count.
        scope.spawn(move || (0..1024 * MIB / BUFFER).try_for_each(|_| source.write_all(&[0; BUFFER])));
        scope.spawn(move || io::copy(&mut sink, &mut io::sink()));
        let (mut buffer, mut copied, before) = (vec![0; BUFFER], 0, cpu()?);
        while let length @ 1.. = from.read(&mut buffer)? {
            to.write_all(&buffer[..length])?;
            copied += length;
        }
        drop((from, to));
        ensure!(copied == 1024 * MIB, "the relay copied {copied} bytes");
        Ok(milliseconds(cpu()? - before))
    })
}

/// Records the agent's CPU since `before`, scaled from `mebibytes` to a GiB, and gives it `floor`.
pub fn record_cpu(run: &mut Run, what: &str, before: Duration, mebibytes: usize, floor: f64) -> Result<()> {
    let name = format!("{what}: agent CPU for each GiB");
    run.record(&name, "ms", milliseconds(run.agent_cpu()? - before) * 1024.0 / f64::from(u32::try_from(mebibytes)?));
    run.record_floor(&name, vec![floor]);
    Ok(())
}
