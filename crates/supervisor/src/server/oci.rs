//! An OCI runtime as the launcher, of containers and of commands in them.

use std::{
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::Path,
    process::Command,
    time::Duration,
};

use ferrolet_backend::Timestamp;
use ferrolet_storage::{During, logs::Writer};
use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Deserialize, Serialize};
use tokio::{
    net::UnixStream,
    time::{sleep, timeout},
};

use super::{
    children::{Children, Handle},
    held::{FIFOS, Held, open_fifo},
    launch::make_fifos,
};
use crate::{
    helper::complain,
    procfs::{Process, boot_id},
    protocol::{Invocation, LAUNCH_TIME, OomCount, PROCESS_FILE, Run, Started},
    records::{LAUNCHED, STARTED, publish},
    wire,
};

const PID_FILE: &str = "pid";
const ERROR_LOG: &str = "errors";
const CONSOLE: &str = "console";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const ORPHAN_LOOKS: Duration = Duration::from_millis(20);

/// The file `launched`. It is written before the runtime runs, so that no container runs unrecorded or twice.
#[derive(Serialize, Deserialize)]
pub(super) struct Launched {
    run: Run,
    time: Timestamp,
    boot_id: String,
    oom_counts: Vec<OomCount>,
}

impl Launched {
    fn into_started(self, pid: i32) -> Started {
        // A process that has ended already is never looked for again.
        let born = Process::read(pid).map_or(0, |process| process.born);
        let Self { run: Run { streams, .. }, boot_id, oom_counts, .. } = self;
        Started { time: Timestamp::now(), pid, born, boot_id, streams, unsynced: true, oom_counts }
    }

    /// Finds the container of a runtime whose supervisor died, waiting while the runtime may still be at work.
    pub(super) async fn find(self, dir: &Path) -> io::Result<Option<Started>> {
        let Invocation { dir: bundle, id, .. } = &self.run.invocation;
        let may_come = || bundle.exists() && last_error(bundle).is_none() && Timestamp::now() < self.time + LAUNCH_TIME;
        if self.boot_id != boot_id()? {
            return Ok(None);
        }
        while read_pid(bundle).is_err() && may_come() {
            sleep(ORPHAN_LOOKS).await;
        }
        let is_ours = |pid: &i32| fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|path| path.contains(id));
        Ok(read_pid(bundle).ok().filter(is_ours).map(|pid| record(dir, self.into_started(pid))))
    }
}

pub(super) async fn run(run: Run, children: &Children) -> io::Result<Held> {
    let (dir, oom_counts) = (run.dir.clone(), run.oom_files.iter().cloned().map(OomCount::begin).collect());
    let launched = Launched { run, time: Timestamp::now(), boot_id: boot_id()?, oom_counts };
    publish(&dir.join(LAUNCHED), &serde_json::to_vec(&launched)?)?;
    let Run { invocation, streams, .. } = &launched.run;
    // A run that fails to start has an empty log, and one that can have no log does not start.
    Writer::open(&streams.log, streams.limits())?;
    let stdio = make_fifos(&dir, streams.input)?;
    // The container runs before it is held. A FIFO that nobody has open forgets its content, and ends its reader's input.
    let _open = FIFOS.iter().map(|name| open_fifo(&dir, name)).collect::<io::Result<Vec<_>>>()?;
    let (process, terminal) = invoke(invocation, &["run"], stdio, children).await?;
    Held::new(&dir, record(&dir, launched.into_started(process.pid())), process, terminal)
}

/// The container runs already, and can be found without this record.
fn record(dir: &Path, started: Started) -> Started {
    let stored = serde_json::to_vec(&started).during("encode", dir).and_then(|it| publish(&dir.join(STARTED), &it));
    if let Err(error) = stored {
        complain(format_args!("{error}"));
    }
    started
}

/// Runs a command for a client, and kills it if the client hangs up.
pub(super) async fn exec(invocation: &Invocation, client: &UnixStream, children: &Children) -> io::Result<()> {
    let start = async {
        let [input, output, errors] = [(); 3].map(|()| pipe_with(PipeFlags::CLOEXEC));
        let (input, output, errors) = (input?, output?, errors?);
        let (process, terminal) =
            invoke(invocation, &["exec", "--process", PROCESS_FILE], [input.0, output.1, errors.1], children).await?;
        let ends = match terminal {
            Some(terminal) => vec![terminal.try_clone()?, terminal],
            None => vec![input.1, output.0, errors.0],
        };
        io::Result::Ok((process, ends))
    };
    let (process, ends) = match start.await {
        Ok(started) => started,
        Err(error) => return wire::send(client, &Err::<(), _>(error.to_string()), &[]).await,
    };
    let told = wire::send(client, &Ok::<(), String>(()), &wire::borrow_all(&ends)).await;
    drop(ends);
    if told.is_ok() {
        tokio::select! {
            code = children.wait(&process) => {
                let code = code.ok_or_else(|| io::Error::other("the runtime left no child behind"))?;
                return wire::send(client, &code, &[]).await;
            }
            () = wire::closed(client) => {}
        }
    }
    children.kill_group(&process);
    children.wait(&process).await;
    told
}

/// Gives the process that the runtime leaves behind, and the master side of its terminal.
async fn invoke(
    invocation: &Invocation,
    action: &[&str],
    stdio: [OwnedFd; 3],
    children: &Children,
) -> io::Result<(Handle, Option<OwnedFd>)> {
    let Invocation { program, options, id, dir, terminal } = invocation;
    let console = terminal.then(|| wire::listen(dir, CONSOLE)).transpose()?;
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH).current_dir(dir).process_group(0);
    command.args(options).args(["--log-format", "json", "--log"]).arg(dir.join(ERROR_LOG));
    command.args(action).args(["--detach", "--pid-file"]).arg(dir.join(PID_FILE));
    let [input, output, errors] = stdio;
    if *terminal {
        let null = || File::options().read(true).write(true).open("/dev/null");
        // The whole path could be too long for a socket.
        command.args(["--console-socket", CONSOLE]).stdin(null()?).stdout(null()?).stderr(null()?);
    } else {
        command.stdin(input).stdout(output).stderr(errors);
    }

    let orphans = children.expect_orphan();
    let launcher = children.hold(command.arg(id).spawn().during("run", program)?.id().cast_signed())?;
    drop(command);
    let Ok(code) = timeout(LAUNCH_TIME, children.wait(&launcher)).await else {
        children.kill_group(&launcher);
        children.forget(&launcher);
        return Err(io::Error::other(format!("{} did not finish in {LAUNCH_TIME:?}", program.display())));
    };
    if code != Some(0) {
        let cause = last_error(dir).unwrap_or_else(|| format!("exit code {}", code.unwrap_or_default()));
        return Err(io::Error::other(format!("{} failed: {cause}", program.file_name().unwrap_or_default().display())));
    }
    let terminal = console.map(|console| wire::take_descriptor(&console)).transpose()?;
    Ok((children.claim(read_pid(dir)?, &orphans)?, terminal))
}

fn read_pid(dir: &Path) -> io::Result<i32> {
    let path = dir.join(PID_FILE);
    fs::read_to_string(&path).during("read", &path)?.trim().parse().map_err(io::Error::other)
}

fn last_error(dir: &Path) -> Option<String> {
    #[derive(Deserialize)]
    struct Entry {
        level: String,
        msg: String,
    }
    let log = fs::read(dir.join(ERROR_LOG)).ok()?;
    let entries = serde_json::Deserializer::from_slice(&log).into_iter::<Entry>().map_while(Result::ok);
    entries.filter(|entry| entry.level == "error").last().map(|entry| entry.msg)
}
