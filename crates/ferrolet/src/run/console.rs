//! What a run prints: the containers' output on standard output, and all else on standard error.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use ferrolet_images::Progress;
use ferrolet_node::storage::blocking;
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Between two lines about one pull, where there is no terminal.
const PROGRESS_PAUSE: Duration = Duration::from_secs(2);

pub struct Console {
    quiet: bool,
    bars: MultiProgress,
    /// By image: its bar, and when its last line was printed.
    pulls: Mutex<BTreeMap<String, (ProgressBar, Instant)>>,
    /// Held while output is written, so that a stalled reader takes only one of the node's few threads.
    writing: Arc<tokio::sync::Mutex<()>>,
}

impl Console {
    pub fn new(quiet: bool) -> Self {
        let target = if quiet { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
        let (pulls, writing) = Default::default();
        Self { quiet, bars: MultiProgress::with_draw_target(target), pulls, writing }
    }

    pub fn note(&self, text: &str) {
        if !self.quiet {
            self.say(text);
        }
    }

    pub fn warn(&self, text: &str) {
        self.say(&format!("warning: {text}"));
    }

    /// Messages quote pods and registries, whose control characters must not reach the terminal.
    fn say(&self, text: &str) {
        let line = format!("==> {}\n", text.trim_end().replace(char::is_control, " "));
        // A closed stream leaves nowhere to complain.
        self.bars.suspend(|| io::stderr().write_all(line.as_bytes()).ok());
    }

    /// A reader that is slow holds up only the output.
    pub async fn output(self: &Arc<Self>, bytes: Vec<u8>) -> io::Result<()> {
        let (console, turn) = (self.clone(), self.writing.clone().lock_owned().await);
        let write = move || {
            let _turn = turn;
            let mut stdout = io::stdout().lock();
            let mut write = || stdout.write_all(&bytes).and_then(|()| stdout.flush());
            let shares_the_screen = io::IsTerminal::is_terminal(&io::stdout()) && !console.pulls.lock().is_empty();
            if shares_the_screen { console.bars.suspend(write) } else { write() }
        };
        blocking(write).await
    }

    pub fn progress(&self, image: &str, Progress { bytes, total_bytes, layers, total_layers }: Progress) {
        let mut pulls = self.pulls.lock();
        if layers == total_layers {
            return pulls.remove(image).iter().for_each(|(bar, _)| bar.finish_and_clear());
        }
        let (bar, printed) = pulls.entry(image.into()).or_insert_with(|| {
            let style =
                ProgressStyle::with_template("{prefix} {wide_bar} {msg}").unwrap_or(ProgressStyle::default_bar());
            let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden());
            (self.bars.add(bar.with_style(style).with_prefix(image.to_owned())), Instant::now())
        });
        let state = format!("{} of {}, {layers} of {total_layers} layers", HumanBytes(bytes), HumanBytes(total_bytes));
        if self.bars.is_hidden() && printed.elapsed() >= PROGRESS_PAUSE {
            *printed = Instant::now();
            self.note(&format!("{image}: {state}"));
        }
        bar.set_message(state);
        bar.set_length(total_bytes);
        bar.set_position(bytes);
    }

    /// Takes away the bars of pulls that will not finish.
    pub fn clear_progress(&self) {
        std::mem::take(&mut *self.pulls.lock()).values().for_each(|(bar, _)| bar.finish_and_clear());
    }
}
