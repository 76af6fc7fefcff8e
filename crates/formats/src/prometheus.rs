//! A writer of Prometheus' text format, version 0.0.4.
//!
//! ```
//! use ferrolet_formats::prometheus::{Kind, Page};
//!
//! let mut page = Page::default();
//! page.family("running_pods", Kind::Gauge, "Pods that run.").sample(&[("node", "a")], 3_u64);
//! assert!(page.finish().ends_with("running_pods{node=\"a\"} 3\n"));
//! ```

use std::fmt::Write;

/// The media type of a [`Page`].
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Label names and values, written in this order. Values may hold any text.
pub type Labels<'a> = &'a [(&'a str, &'a str)];

/// Labels that many samples share, escaped once.
#[derive(Debug, Clone, Default)]
pub struct SharedLabels(String);

impl SharedLabels {
    /// These labels, in this order.
    pub fn new(labels: Labels<'_>) -> Self {
        let mut text = String::new();
        write_labels(&mut text, labels);
        Self(text)
    }
}

/// The type of a family of series.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A value that only grows.
    Counter,
    /// A value that goes up and down.
    Gauge,
    /// Observations counted in buckets.
    Histogram,
}

/// The value of a sample. Integers are written exactly, and faster.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value {
    /// A count.
    Integer(u64),
    /// Anything else.
    Float(f64),
}

impl From<u64> for Value {
    fn from(value: u64) -> Self {
        Self::Integer(value)
    }
}

impl From<usize> for Value {
    fn from(value: usize) -> Self {
        Self::Integer(value as u64)
    }
}

impl From<f64> for Value {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

/// The text of one scrape.
#[derive(Debug, Default)]
pub struct Page {
    text: String,
}

impl Page {
    /// Begins a family. All its samples must be written through the result; with none, it is left out.
    pub fn family<'a>(&'a mut self, name: &'a str, kind: Kind, help: &'a str) -> Family<'a> {
        Family { text: &mut self.text, name, heading: Some((kind, help)) }
    }

    /// The text.
    pub fn finish(self) -> String {
        self.text
    }
}

/// The series of one name.
#[derive(Debug)]
pub struct Family<'a> {
    text: &'a mut String,
    name: &'a str,
    /// Written before the first sample.
    heading: Option<(Kind, &'a str)>,
}

impl Family<'_> {
    /// Writes a sample that counts as taken at the time of the scrape.
    pub fn sample(&mut self, labels: Labels<'_>, value: impl Into<Value>) -> &mut Self {
        self.line("", "", labels, value.into(), None)
    }

    /// Writes a sample that was taken `milliseconds` after the Unix epoch.
    pub fn sample_at(&mut self, labels: Labels<'_>, value: impl Into<Value>, milliseconds: i64) -> &mut Self {
        self.line("", "", labels, value.into(), Some(milliseconds))
    }

    /// Writes a sample that has `own` labels after the shared ones, and perhaps a time.
    pub fn sample_of(&mut self, shared: &SharedLabels, own: Labels<'_>, value: Value, milliseconds: Option<i64>) {
        self.line("", &shared.0, own, value, milliseconds);
    }

    /// Writes the buckets, sum and count of a histogram.
    pub fn histogram(&mut self, labels: Labels<'_>, histogram: &Histogram) -> &mut Self {
        let bounds = histogram.bounds.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
        let mut total = 0;
        for (bound, count) in bounds.zip(&histogram.counts) {
            total += count;
            self.line("_bucket", "", &[labels, &[("le", &bound)]].concat(), total.into(), None);
        }
        self.line("_sum", "", labels, histogram.sum.into(), None).line("_count", "", labels, total.into(), None)
    }

    fn line(
        &mut self,
        suffix: &str,
        shared: &str,
        labels: Labels<'_>,
        value: Value,
        milliseconds: Option<i64>,
    ) -> &mut Self {
        let (text, name) = (&mut *self.text, self.name);
        if let Some((kind, help)) = self.heading.take() {
            let kind = match kind {
                Kind::Counter => "counter",
                Kind::Gauge => "gauge",
                Kind::Histogram => "histogram",
            };
            text.extend(["# HELP ", name, " "]);
            escape(text, help, false);
            text.extend(["\n# TYPE ", name, " ", kind, "\n"]);
        }
        text.extend([name, suffix]);
        if !shared.is_empty() || !labels.is_empty() {
            text.extend(["{", shared]);
            write_labels(text, labels);
            // The last label's comma.
            text.pop();
            text.push('}');
        }
        text.push(' ');
        match value {
            Value::Integer(value) => text.push_str(itoa::Buffer::new().format(value)),
            Value::Float(f64::INFINITY) => text.push_str("+Inf"),
            Value::Float(f64::NEG_INFINITY) => text.push_str("-Inf"),
            // Writing to a `String` cannot fail.
            Value::Float(value) => _ = write!(text, "{value}"),
        }
        if let Some(milliseconds) = milliseconds {
            text.extend([" ", itoa::Buffer::new().format(milliseconds)]);
        }
        text.push('\n');
        self
    }
}

/// Each is followed by a comma.
fn write_labels(text: &mut String, labels: Labels<'_>) {
    for (label, value) in labels {
        text.extend([label, "=\""]);
        escape(text, value, true);
        text.push_str("\",");
    }
}

fn escape(text: &mut String, mut rest: &str, quoted: bool) {
    let special = |byte: u8| (byte == b'\\') | (byte == b'\n') | (quoted & (byte == b'"'));
    // A scan that never stops early is vectorised, and hardly any text needs more.
    if !rest.bytes().fold(false, |found, byte| found | special(byte)) {
        return text.push_str(rest);
    }
    while let Some(at) = rest.bytes().position(special) {
        let found = &rest[at..=at];
        text.extend([&rest[..at], "\\", if found == "\n" { "n" } else { found }]);
        rest = &rest[at + 1..];
    }
    text.push_str(rest);
}

/// Observations, counted in buckets.
#[derive(Debug, Clone, PartialEq)]
pub struct Histogram {
    bounds: &'static [f64],
    /// One for each bound and one for what lies above, not cumulative.
    counts: Box<[u64]>,
    sum: f64,
}

impl Histogram {
    /// The bounds that Prometheus' clients use unless told otherwise, which suit seconds.
    pub const DEFAULT_BOUNDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

    /// An empty histogram with these upper bounds, which must be finite and ascending.
    pub fn new(bounds: &'static [f64]) -> Self {
        Self { bounds, counts: vec![0; bounds.len() + 1].into(), sum: 0.0 }
    }

    /// Counts one observation.
    pub fn observe(&mut self, value: f64) {
        self.counts[self.bounds.partition_point(|bound| *bound < value)] += 1;
        self.sum += value;
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Self::new(Self::DEFAULT_BOUNDS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_escaped_and_stamped() {
        let mut page = Page::default();
        page.family("empty", Kind::Gauge, "Left out.");
        page.family("a_total", Kind::Counter, "A \"b\"\nc\\.")
            .sample(&[], u64::MAX)
            .sample_at(&[("x", "é\"\n\\"), ("y", "")], 0.25, 1_700_000_000_123)
            .sample_of(&SharedLabels::new(&[("w", "\"")]), &[("x", "far")], f64::INFINITY.into(), None);
        let expected = r#"# HELP a_total A "b"\nc\\.
# TYPE a_total counter
a_total 18446744073709551615
a_total{x="é\"\n\\",y=""} 0.25 1700000000123
a_total{w="\"",x="far"} +Inf
"#;
        assert_eq!(page.finish(), expected);
    }

    #[test]
    fn buckets_are_cumulative_and_include_their_bound() {
        let mut histogram = Histogram::new(&[0.5, 1.0]);
        [0.5, 0.75, 7.0].into_iter().for_each(|value| histogram.observe(value));
        let mut page = Page::default();
        page.family("t", Kind::Histogram, "T.").histogram(&[("k", "v")], &histogram);
        let expected = r#"# HELP t T.
# TYPE t histogram
t_bucket{k="v",le="0.5"} 1
t_bucket{k="v",le="1"} 2
t_bucket{k="v",le="+Inf"} 3
t_sum{k="v"} 8.25
t_count{k="v"} 3
"#;
        assert_eq!(page.finish(), expected);
    }
}
