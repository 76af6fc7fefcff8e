//! A command's standard output. A reader that leaves early, as `head` does, is no failure.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};

/// Prints a command's result, and ends its last line.
pub fn print(text: &str) -> Result<()> {
    print_part(format!("{}\n", text.trim_end()).as_bytes()).map(drop)
}

/// Prints at once, and says whether anyone still reads.
pub fn print_part(bytes: &[u8]) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).context("cannot write to standard output"),
    }
}
