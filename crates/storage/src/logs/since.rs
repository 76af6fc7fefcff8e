//! Tells the records before a time from the rest. Every record is asked about, as in `ReadLogs`, since a clock that was
//! set back leaves them out of order.

use std::cmp::Ordering;

use ferrolet_backend::Timestamp;
use jiff::fmt::temporal::Pieces;

use super::record::WHOLE_SECONDS;

pub(super) struct Since {
    time: Timestamp,
    /// The zone of the last record that was parsed, and the whole seconds of `time` as a clock there shows them.
    /// Within one zone, times sort as their text does.
    written: Option<(Vec<u8>, [u8; WHOLE_SECONDS])>,
}

impl Since {
    pub(super) fn new(time: Timestamp) -> Self {
        Self { time, written: None }
    }

    /// Whether a record with this time is wanted, or `None` if it is no time.
    pub(super) fn admits(&mut self, time: &[u8]) -> Option<bool> {
        let (seconds, rest) = time.split_first_chunk()?;
        if let Some((zone, since)) = &self.written
            && rest.ends_with(zone)
        {
            match seconds.cmp(since) {
                Ordering::Equal => {}
                order => return Some(order == Ordering::Greater),
            }
        }
        let pieces = Pieces::parse(time).ok()?;
        let offset = pieces.to_numeric_offset()?;
        let zone = &rest[rest.iter().position(|byte| !matches!(byte, b'.' | b'0'..=b'9'))?..];
        if self.written.as_ref().is_none_or(|(known, _)| known != zone) {
            let since = offset.to_datetime(self.time).to_string();
            self.written = since.as_bytes().first_chunk().map(|since| (zone.into(), *since));
        }
        Some(offset.to_timestamp(pieces.date().to_datetime(pieces.time()?)).ok()? >= self.time)
    }
}

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, tz::Offset};

    use super::*;

    #[test]
    fn the_text_gives_the_verdict_that_the_time_gives() {
        let mut random = fastrand::Rng::with_seed(1);
        for since in ["2020-12-31T23:59:59.5Z", "2021-01-01T00:00:00Z", "-000100-01-01T00:00:00Z"] {
            let (since, around): (Timestamp, Timestamp) =
                (since.parse().unwrap(), "2021-01-01T00:00Z".parse().unwrap());
            let (mut filter, mut zone) = (Since::new(since), None);
            for _ in 0..5000 {
                if random.u8(..20) == 0 {
                    zone = random.choice([None, Some(0), Some(19_800), Some(-28_800)]).unwrap();
                }
                let step = random.choice([250, 3_600_000]).unwrap();
                let time = around + SignedDuration::from_millis(random.i64(-12..12) * step);
                let offset = zone.map(|seconds| Offset::from_seconds(seconds).unwrap());
                let text = offset.map_or(time.to_string(), |offset| time.display_with_offset(offset).to_string());
                assert_eq!(filter.admits(text.as_bytes()), Some(time >= since), "{text} against {since}");
            }
        }
        assert_eq!(Since::new(Timestamp::UNIX_EPOCH).admits(b"2021-01-01T00:00:00.5"), None);
    }
}
