//! The child's life: it reads its order, works until that is done or no longer wanted, and cleans up.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    process::ExitCode,
    sync::mpsc,
    thread,
    time::Duration,
};

use ferrolet_storage::if_present;
use rustix::fs::Mode;
use tokio::sync::oneshot;

use super::{Job, Order, Report, SUBCOMMAND, jobs, line};
use crate::{Image, error::Fault, store::Disk};

/// Of an error or a warning, which may quote a registry or an image at any length.
const MAX_MESSAGE: usize = 2000;
/// For threads that unpack to notice the end. One that waits for a name server or a pipe is left behind.
const THREADS_GRACE: Duration = Duration::from_secs(5);

/// Does a pull or an import if this process was started for one, and returns its exit code.
///
/// Call it first in `main`, and return the code if there is one.
pub fn helper_main() -> Option<ExitCode> {
    (std::env::args_os().nth(1)? == SUBCOMMAND).then(|| match main() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Unlike `eprintln!` this survives a closed terminal.
            let _ = writeln!(io::stderr(), "ferrolet-images: {error}");
            ExitCode::FAILURE
        }
    })
}

/// Queues reports, so that a parent that is suspended does not hold up layers that other pulls wait for.
pub(super) struct Reporter(mpsc::Sender<Report>);

impl Reporter {
    pub fn send(&self, report: Report) {
        // The parent may have gone.
        let _ = self.0.send(report);
    }

    pub fn warn(&self, message: &str) {
        self.send(Report::Warning(printable(message)));
    }
}

fn main() -> io::Result<()> {
    rustix::thread::set_name(c"ferrolet-images")?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (mut orders, mut json) = (BufReader::new(socket.try_clone()?), Vec::new());
    if orders.read_until(b'\n', &mut json)? == 0 {
        return Ok(());
    }
    let Order { store, job } = serde_json::from_slice(&json)?;

    let (wanted, unwanted) = oneshot::channel::<()>();
    thread::Builder::new().spawn(move || drop((io::copy(&mut orders, &mut io::sink()), wanted)))?;
    let (sender, reports) = mpsc::channel();
    let send = move |report: Report| (&socket).write_all(&line(serde_json::to_vec(&report))?);
    let writer = thread::Builder::new().spawn(move || drop(reports.into_iter().try_for_each(send)))?;

    let (disk, reporter) = (Disk { dir: store }, Reporter(sender));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        tokio::select! {
            outcome = work(&disk, &job, &reporter) => outcome,
            _ = unwanted => Err(Fault::Unwanted),
        }
    });
    runtime.shutdown_timeout(THREADS_GRACE);

    let cleaned = conclude(&disk, &job, outcome, reporter);
    drop(writer.join());
    // Whoever has its answer is free to remove the store.
    if_present(cleaned).map(drop)
}

async fn work(disk: &Disk, job: &Job, reporter: &Reporter) -> Result<Vec<Image>, Fault> {
    // What a killed pull has left may be what fills the disk.
    disk.sweep()?;
    match job {
        Job::Pull { name, login, settings } => Ok(vec![jobs::pull(disk, name, login, settings, reporter).await?]),
        Job::Import { name } => jobs::import(disk, name.as_deref(), reporter).await,
    }
}

/// Answers and cleans up, in the order that the job needs.
fn conclude(
    disk: &Disk,
    job: &Job,
    outcome: Result<Vec<Image>, Fault>,
    reporter: Reporter,
) -> ferrolet_storage::Result<()> {
    let clean_up = || disk.collect().and(disk.sync());
    let answer = move |outcome: Result<_, Fault>| {
        reporter.send(Report::Done(outcome.map_err(|fault| printable(&fault.to_string()))));
        drop(reporter);
    };
    match (outcome, job) {
        // A pod need not wait for the disk, since its image can be pulled again. An archive may be gone by then.
        (Ok(images), Job::Pull { .. }) => {
            answer(Ok(images));
            clean_up()
        }
        (Ok(images), Job::Import { .. }) => {
            answer(clean_up().map(|()| images).map_err(Fault::from));
            Ok(())
        }
        (Err(fault), _) => {
            let cleaned = clean_up();
            answer(Err(fault));
            cleaned
        }
    }
}

fn printable(message: &str) -> String {
    message.chars().take(MAX_MESSAGE).map(|it| if it.is_control() { ' ' } else { it }).collect()
}
