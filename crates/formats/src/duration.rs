//! Durations as Go reads and prints them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::quantity::split_digits;

const MICROSECOND: u128 = 1_000;
const MILLISECOND: u128 = 1_000_000;
const SECOND: u128 = 1_000_000_000;
const MINUTE: u128 = 60 * SECOND;
const HOUR: u128 = 60 * MINUTE;

/// A duration in Go's syntax, such as `1m30s` or `100ms`. It is never negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GoDuration(pub Duration);

/// Text that is not a duration.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    /// It does not follow the syntax, or is longer than Go's 292 years.
    #[error("{0:?} is not a duration: expected numbers with units (ns, us, ms, s, m, h), such as 30s or 1h30m")]
    Malformed(String),
    /// It is well formed, but below zero.
    #[error("the duration {0:?} is negative")]
    Negative(String),
}

impl FromStr for GoDuration {
    type Err = DurationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        match parse_nanos(unsigned) {
            None => Err(DurationError::Malformed(text.to_owned())),
            Some(1..) if text.starts_with('-') => Err(DurationError::Negative(text.to_owned())),
            Some(nanos) => Ok(Self(Duration::from_nanos(nanos))),
        }
    }
}

fn parse_nanos(mut text: &str) -> Option<u64> {
    if text == "0" {
        return Some(0);
    }
    let mut total = 0_u128;
    loop {
        let (whole, rest) = split_digits(text);
        let (fraction, rest) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        if whole.is_empty() && fraction.is_empty() {
            return None;
        }
        let (unit, rest) = rest.split_at(rest.find(|c: char| c == '.' || c.is_ascii_digit()).unwrap_or(rest.len()));
        let unit = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => MICROSECOND,
            "ms" => MILLISECOND,
            "s" => SECOND,
            "m" => MINUTE,
            "h" => HOUR,
            _ => return None,
        };
        let whole = if whole.is_empty() { 0 } else { whole.parse::<u64>().ok()? };
        let fraction = fraction.bytes().rev().fold(0, |sum, digit| (sum + u128::from(digit - b'0') * unit) / 10);
        total = total.checked_add(u128::from(whole) * unit + fraction)?;
        if rest.is_empty() {
            return i64::try_from(total).ok().map(i64::cast_unsigned);
        }
        text = rest;
    }
}

impl fmt::Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nanos = self.0.as_nanos();
        if nanos >= HOUR {
            write!(f, "{}h", nanos / HOUR)?;
        }
        if nanos >= MINUTE {
            write!(f, "{}m", nanos % HOUR / MINUTE)?;
        }
        let (unit, places, suffix) = match nanos {
            1..MICROSECOND => (1, 0, "ns"),
            MICROSECOND..MILLISECOND => (MICROSECOND, 3, "µs"),
            MILLISECOND..SECOND => (MILLISECOND, 6, "ms"),
            _ => (SECOND, 9, "s"),
        };
        let fraction = format!(".{:0places$}", nanos % unit);
        write!(f, "{}{}{suffix}", nanos % MINUTE / unit, fraction.trim_end_matches('0').trim_end_matches('.'))
    }
}

impl Serialize for GoDuration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for GoDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
