//! The agent's own log, on standard error: one line for each entry, in a form that suits the journal if that is where it goes.

mod queue;

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::{self, Write},
    panic::PanicHookInfo,
    process::ExitCode,
    time::Duration,
};

use tracing::{Level, Metadata};
use tracing_subscriber::{Layer, filter::Targets, fmt::MakeWriter, layer::SubscriberExt, util::SubscriberInitExt};

use self::queue::Queue;

/// How long an exit or a panic waits for a log that takes nothing.
const PATIENCE: Duration = Duration::from_secs(2);

static QUEUE: Queue = Queue::new();

/// How entries are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// For people.
    Text,
    /// One object a line.
    Json,
}

/// Why the log could not be started.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// The program has a `tracing` subscriber already.
    #[error("the log has been started already")]
    Taken,
    /// The system gave no thread.
    #[error("cannot start the log's thread")]
    Thread(#[source] io::Error),
}

/// Starts logging. `verbosity` is the kubelet's `-v`, where 4 means debugging.
pub fn start(format: Format, verbosity: u32) -> Result<(), LogError> {
    let own = match verbosity {
        0..4 => Level::INFO,
        4..6 => Level::DEBUG,
        _ => Level::TRACE,
    };
    start_at(format, own)
}

/// Starts logging what ferrolet says at this level or above.
pub fn start_at(format: Format, own: Level) -> Result<(), LogError> {
    // Libraries print headers and bodies at their finer levels, and those hold tokens.
    start_for(format, Targets::new().with_default(Level::WARN).with_target("ferrolet", own))
}

pub(crate) fn start_for(format: Format, targets: Targets) -> Result<(), LogError> {
    let journal = goes_to_journal();
    let layer = tracing_subscriber::fmt::layer().with_writer(Lines { journal }).with_target(false);
    let layer = match format {
        // The journal keeps the time and the priority itself.
        Format::Text if journal => layer.without_time().with_level(false).boxed(),
        Format::Text => layer.boxed(),
        Format::Json if journal => layer.json().flatten_event(true).without_time().boxed(),
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(targets).try_init().map_err(|_| LogError::Taken)?;
    let write = || {
        let report = |dropped| tracing::warn!(dropped, "lines of this log were lost, as it was not read fast enough");
        loop {
            QUEUE.write_next(&mut io::stderr(), &report);
        }
    };
    std::thread::Builder::new().name("log".into()).spawn(write).map_err(LogError::Thread)?;
    std::panic::set_hook(Box::new(log_panic));
    Ok(())
}

/// The end of a `main`: waits until all that was logged is written, and then prints the failure, if there is one.
pub fn conclude(program: &str, outcome: Result<ExitCode, String>) -> ExitCode {
    let is_read = QUEUE.flush(PATIENCE);
    outcome.unwrap_or_else(|failure| {
        // A write to a stalled log would keep the process from ending.
        if is_read {
            eprintln!("{program}: {failure}");
        }
        ExitCode::FAILURE
    })
}

/// The node outlives most panics, so their messages must not wait for standard error either.
fn log_panic(panic: &PanicHookInfo) {
    let backtrace = Some(Backtrace::capture()).filter(|it| it.status() == BacktraceStatus::Captured);
    tracing::error!(backtrace = backtrace.map(tracing::field::display), "{panic}");
    QUEUE.flush(PATIENCE);
}

/// systemd names the stream by device and inode, since the variable is also inherited by programs that write elsewhere.
fn goes_to_journal() -> bool {
    let own = rustix::fs::fstat(io::stderr()).map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    std::env::var("JOURNAL_STREAM").is_ok_and(|named| own == Ok(named))
}

struct Lines {
    journal: bool,
}

impl MakeWriter<'_> for Lines {
    type Writer = Line;

    fn make_writer(&self) -> Line {
        Line { prefix: "" }
    }

    fn make_writer_for(&self, entry: &Metadata) -> Line {
        let priority = match *entry.level() {
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        Line { prefix: if self.journal { priority } else { "" } }
    }
}

/// Takes one whole entry with each write.
struct Line {
    prefix: &'static str,
}

impl Line {
    /// Messages quote pods and runtimes, whose line breaks must not start an entry of their own.
    fn render(&self, entry: &[u8]) -> String {
        let mut line = self.prefix.to_owned();
        for character in String::from_utf8_lossy(entry).trim().chars() {
            match character < ' ' {
                true => line.extend(character.escape_default()),
                false => line.push(character),
            }
        }
        line + "\n"
    }
}

impl Write for Line {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        QUEUE.push(&self.render(entry));
        Ok(entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_stays_on_its_line() {
        let line = Line { prefix: "<4>" }.render(" hook said: a\n<0>b\r\x1b[2J é\n".as_bytes());
        assert_eq!(line, "<4>hook said: a\\n<0>b\\r\\u{1b}[2J é\n");
    }

    #[test]
    fn json_stays_json() {
        let entry = serde_json::json!({"message": "a\n\x1b\x7f"}).to_string();
        assert_eq!(Line { prefix: "" }.render(entry.as_bytes()), entry + "\n");
    }
}
