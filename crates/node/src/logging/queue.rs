//! Lines on their way to the log. A thread of its own writes them, so a reader that stalls stops nothing else.

use std::{
    io::Write,
    mem,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

/// Lines are dropped while this many bytes wait.
const CAPACITY: usize = 1 << 20;

pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    waiting: String,
    dropped: u64,
    /// When the writer took the lines that it is busy with.
    writing_since: Option<Instant>,
}

impl Queue {
    pub const fn new() -> Self {
        Self {
            state: Mutex::new(State { waiting: String::new(), dropped: 0, writing_since: None }),
            changed: Condvar::new(),
        }
    }

    /// Takes a line with its line feed, or counts it as dropped. It never waits for the log.
    pub fn push(&self, line: &str) {
        let mut state = self.state.lock();
        match state.waiting.len() < CAPACITY {
            true => state.waiting.push_str(line),
            false => state.dropped += 1,
        }
        self.changed.notify_all();
    }

    /// Waits for lines, and writes all that there are. `report` is told of dropped ones, and may push a line about them.
    pub fn write_next(&self, log: &mut dyn Write, report: &dyn Fn(u64)) {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.waiting.is_empty());
        let (lines, dropped) = (mem::take(&mut state.waiting), mem::take(&mut state.dropped));
        state.writing_since = Some(Instant::now());
        drop(state);
        if dropped > 0 {
            report(dropped);
        }
        // One write for each, so that another process's output cannot land inside a line.
        for line in lines.split_inclusive('\n') {
            // A full disk or a closed pipe leaves nowhere to complain.
            let _ = log.write_all(line.as_bytes());
        }
        self.state.lock().writing_since = None;
        self.changed.notify_all();
    }

    /// Waits until all is written. False if the log has kept the writer for `patience`, which may have passed already.
    pub fn flush(&self, patience: Duration) -> bool {
        let mut state = self.state.lock();
        let deadline = state.writing_since.unwrap_or_else(Instant::now) + patience;
        let is_busy = |state: &mut State| state.writing_since.is_some() || !state.waiting.is_empty();
        !self.changed.wait_while_until(&mut state, is_busy, deadline).timed_out()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{self, BufRead, BufReader},
        thread,
    };

    use super::*;

    #[test]
    fn a_stalled_reader_holds_nobody_up_and_then_learns_what_it_missed() {
        let (queue, (reader, mut log)) = (Queue::new(), io::pipe().unwrap());
        let (mut reader, line) = (BufReader::new(reader), |n: usize| format!("{n:01023}\n"));
        let room = CAPACITY / 1024;
        thread::scope(|scope| {
            // More than a pipe holds, so the writer stalls in its first turn.
            queue.push(&format!("{}\n", "x".repeat(2 * CAPACITY)));
            let queue = &queue;
            scope.spawn(move || {
                (0..3).for_each(|_| queue.write_next(&mut log, &|count| queue.push(&format!("dropped {count}\n"))));
            });
            reader.fill_buf().unwrap();
            (0..room + 7).for_each(|n| queue.push(&line(n)));
            assert!(!queue.flush(Duration::from_millis(10)));

            let read: Vec<_> = reader.lines().skip(1).map(|line| line.unwrap() + "\n").collect();
            assert!(read.into_iter().eq((0..room).map(line).chain(["dropped 7\n".into()])));
            assert!(queue.flush(Duration::ZERO));
        });
    }

    #[test]
    fn a_flush_waits_for_what_was_pushed() {
        let (queue, mut log) = (Queue::new(), Vec::new());
        queue.push("last words\n");
        assert!(!queue.flush(Duration::ZERO));
        thread::scope(|scope| {
            scope.spawn(|| queue.write_next(&mut log, &|_| panic!("nothing was dropped")));
            assert!(queue.flush(Duration::from_secs(60)));
        });
        assert_eq!(log, b"last words\n");
    }
}
