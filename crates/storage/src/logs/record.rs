//! Turns records into what a client reads.

use ferrolet_backend::LogOptions;

use super::since::Since;

/// The length of `2006-01-02T15:04:05`.
pub(super) const WHOLE_SECONDS: usize = 19;

/// What to do with the text of a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Text {
    Skipped,
    Partial,
    Full,
}

/// The state of one client's output.
pub(super) struct Printer {
    timestamps: bool,
    since: Option<Since>,
    at_line_start: bool,
    /// How many lines were not records.
    pub(super) malformed: u64,
}

impl Printer {
    pub(super) fn new(options: &LogOptions) -> Self {
        Self { timestamps: options.timestamps, since: options.since.map(Since::new), at_line_start: true, malformed: 0 }
    }

    /// Prints a record, or a piece of one that is too long to hold. `piece` has no newline; `ends` says whether one
    /// follows. `begun` carries a record from one piece to the next.
    pub(super) fn print(&mut self, piece: &[u8], ends: bool, begun: &mut Option<Text>, output: &mut Vec<u8>) {
        let (kind, text) = begun.map_or_else(|| self.begin(piece, output), |kind| (kind, piece));
        if kind != Text::Skipped {
            output.extend_from_slice(text);
            if ends && kind == Text::Full {
                output.push(b'\n');
                self.at_line_start = true;
            }
        }
        *begun = (!ends).then_some(kind);
    }

    fn begin<'a>(&mut self, record: &'a [u8], output: &mut Vec<u8>) -> (Text, &'a [u8]) {
        let Some((time, kind, text)) = parse(record) else {
            self.malformed += 1;
            return (Text::Skipped, &[]);
        };
        if let Some(since) = &mut self.since {
            let wanted = since.admits(time);
            if wanted != Some(true) {
                self.malformed += u64::from(wanted.is_none());
                return (Text::Skipped, &[]);
            }
        }
        if self.timestamps && self.at_line_start {
            print_time(time, output);
        }
        self.at_line_start = false;
        (kind, text)
    }
}

fn parse(record: &[u8]) -> Option<(&[u8], Text, &[u8])> {
    let (time, rest) = field(record)?;
    let (b"stdout " | b"stderr ", rest) = rest.split_first_chunk()? else { return None };
    let (kind, text) = match rest {
        [b'F', b' ', text @ ..] => (Text::Full, text),
        [b'P', b' ' | b':', ..] => (Text::Partial, field(rest)?.1),
        _ => (Text::Full, field(rest)?.1),
    };
    (time.len() > WHOLE_SECONDS && time[10] == b'T').then_some((time, kind, text))
}

fn field(text: &[u8]) -> Option<(&[u8], &[u8])> {
    memchr::memchr(b' ', text).map(|space| (&text[..space], &text[space + 1..]))
}

/// Runtimes drop a fraction's trailing zeros, and clients get all nine digits. The zone stays as it was written.
fn print_time(time: &[u8], output: &mut Vec<u8>) {
    let (seconds, rest) = time.split_at(WHOLE_SECONDS);
    let rest = rest.strip_prefix(b".").unwrap_or(rest);
    let (fraction, zone) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let fraction = &fraction[..fraction.len().min(9)];
    for part in [seconds, b".", fraction, &b"000000000"[fraction.len()..], zone, b" "] {
        output.extend_from_slice(part);
    }
}
