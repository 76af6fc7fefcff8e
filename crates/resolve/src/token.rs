//! When a service account token is renewed (`token.Manager`).

use std::time::Duration;

use bytes::Bytes;
use ferrolet_api::{Client, Token};
use ferrolet_backend::{PodExt, Timestamp, api::Pod};
use tokio::time::Instant;

const LONGEST_USE: Duration = Duration::from_secs(24 * 3600);
const JITTER: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(10);
/// How often the wall clock is looked at. Timers do not notice that it was set, or that the machine slept.
const CLOCK_CHECK_SECONDS: u64 = 60;

/// A reading of both clocks.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Moment {
    steady: Instant,
    wall: Timestamp,
}

impl Moment {
    pub(crate) fn now() -> Self {
        Self { steady: Instant::now(), wall: Timestamp::now() }
    }

    /// The time that has passed, by whichever clock says more. The server's clock plays no part.
    fn since(self, earlier: Self) -> Duration {
        let by_wall = self.wall.duration_since(earlier.wall).try_into().unwrap_or_default();
        self.steady.duration_since(earlier.steady).max(by_wall)
    }
}

pub(crate) fn life_of(token: &Token) -> Duration {
    token.expires.duration_since(token.issued).try_into().unwrap_or_default()
}

/// `jitter` is between 0 and 1.
fn renewal_age(life: Duration, jitter: f64) -> Duration {
    (life / 5 * 4).min(LONGEST_USE).saturating_sub(JITTER.mul_f64(jitter)).max(RETRY)
}

/// One token of one volume.
#[derive(Default)]
pub struct TokenSlot {
    held: Option<Held>,
    /// How long after that moment the next request is due.
    next: Option<(Moment, Duration)>,
}

struct Held {
    value: Bytes,
    since: Moment,
    life: Duration,
    expires: Timestamp,
}

impl TokenSlot {
    /// A valid token, renewed first if that is due.
    pub async fn current(
        &mut self,
        client: &Client,
        pod: &Pod,
        audience: Option<&str>,
        seconds: Option<i64>,
    ) -> Result<Bytes, String> {
        let asked = Moment::now();
        if let Some(value) = self.valid(asked).filter(|_| self.due_in(asked) != Some(Duration::ZERO)) {
            return Ok(value);
        }
        match client.request_token(pod, audience, seconds).await {
            Ok(token) => Ok(self.hold(token, asked, fastrand::f64())),
            Err(error) => {
                let now = Moment::now();
                self.next = Some((now, RETRY + JITTER.mul_f64(fastrand::f64())));
                let old = self.valid(now).ok_or_else(|| format!("failed to fetch token: {error}"))?;
                tracing::warn!(pod = %pod.to_ref(), %error, "cannot renew a service account token; the old one stays");
                Ok(old)
            }
        }
    }

    /// When the latest token ends, by the server's clock.
    pub fn expires(&self) -> Option<Timestamp> {
        self.held.as_ref().map(|held| held.expires)
    }

    fn hold(&mut self, token: Token, since: Moment, jitter: f64) -> Bytes {
        let life = life_of(&token);
        self.next = Some((since, renewal_age(life, jitter)));
        self.held.insert(Held { value: token.value.into(), since, life, expires: token.expires }).value.clone()
    }

    fn valid(&self, now: Moment) -> Option<Bytes> {
        self.held.as_ref().filter(|held| now.since(held.since) < held.life).map(|held| held.value.clone())
    }

    fn due_in(&self, now: Moment) -> Option<Duration> {
        self.next.map(|(from, wait)| wait.saturating_sub(now.since(from)))
    }
}

/// Waits until one of the tokens is due. All waits with one `epoch` look at the wall clock in the same instant.
pub(crate) async fn any_due(slots: &[TokenSlot], epoch: Instant) {
    loop {
        let now = Moment::now();
        let Some(wait) = slots.iter().filter_map(|slot| slot.due_in(now)).min() else {
            return std::future::pending().await;
        };
        if wait.is_zero() {
            return;
        }
        let checks = now.steady.duration_since(epoch).as_secs() / CLOCK_CHECK_SECONDS + 1;
        let next_check = epoch + Duration::from_secs(checks * CLOCK_CHECK_SECONDS);
        tokio::time::sleep_until(next_check.min(now.steady + wait)).await;
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn renews_at_four_fifths_or_after_a_day() {
        for (life, jitter, expected) in [(600, 0.0, 480), (3600, 1.0, 2870), (365 * 86400, 0.5, 86395), (0, 0.0, 10)] {
            assert_eq!(renewal_age(Duration::from_secs(life), jitter).as_secs(), expected);
        }
    }

    #[test]
    fn either_clock_makes_a_token_due() {
        let start = Moment::now();
        let issued = Timestamp::UNIX_EPOCH;
        let mut slot = TokenSlot::default();
        slot.hold(Token { value: "t".into(), issued, expires: issued + Duration::from_secs(1000) }, start, 0.0);
        for (steady, wall, due_in, valid) in
            [(100, 100, 700, true), (100, 900, 0, true), (900, -5000, 0, true), (100, 5000, 0, false)]
        {
            let now = Moment {
                steady: start.steady + Duration::from_secs(steady),
                wall: start.wall + SignedDuration::from_secs(wall),
            };
            assert_eq!((slot.due_in(now), slot.valid(now).is_some()), (Some(Duration::from_secs(due_in)), valid));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_fifth_of_the_life_is_left_for_retries(life in 600..1u64 << 32, jitter in 0.0..1.0) {
            let life = Duration::from_secs(life);
            let age = renewal_age(life, jitter);
            prop_assert!(age <= LONGEST_USE && life - age >= life / 5 && age >= (life / 2).min(LONGEST_USE - JITTER));
        }
    }
}
