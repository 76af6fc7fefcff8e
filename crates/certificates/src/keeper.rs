//! When a certificate falls due, and what happens to the answer to a request. Both kinds of certificate share this.

use std::{sync::Arc, time::Duration};

use ferrolet_api::Backoff;
use ferrolet_backend::{Timestamp, error_chain};
use ferrolet_storage::blocking;
use tokio::time::sleep;

use crate::{
    Error, RenewalMetrics,
    identity::{Identity, Subject},
    store::Store,
};

/// Timers stand still while the machine is suspended and ignore a step of the wall clock, so that is read this often.
pub(crate) const CLOCK_CHECK: Duration = Duration::from_mins(1);
/// The wait after a certificate that has already expired by this machine's clock, which must then be wrong.
const EXPIRED_ON_ARRIVAL_PAUSE: Duration = Duration::from_mins(15);

pub(crate) type WallClock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

pub(crate) struct Keeper {
    store: Store,
    clock: WallClock,
    /// Whom the stored certificate is for, and when it is to be replaced.
    held: Option<(Subject, Timestamp)>,
    backoff: Backoff,
    metrics: RenewalMetrics,
    /// The last failure that was logged.
    problem: Option<String>,
}

impl Keeper {
    pub fn new(store: Store, clock: WallClock, held: Option<Identity>, metrics: RenewalMetrics) -> Self {
        held.iter().for_each(|held| metrics.hold(held, clock()));
        let held = held.map(|held| (held.subject.clone(), renewal_time(&held)));
        let backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(32));
        Self { store, clock, held, backoff, metrics, problem: None }
    }

    /// Resolves when a new certificate is needed for `wanted`.
    pub async fn due(&self, wanted: &Subject) {
        let Some((_, due)) = self.held.as_ref().filter(|(held, _)| held.covers(wanted)) else { return };
        loop {
            match Duration::try_from(due.duration_since((self.clock)())) {
                Ok(left) if !left.is_zero() => sleep(left.min(CLOCK_CHECK)).await,
                _ => return,
            }
        }
    }

    /// Stores the answer to a request for `requested`, however long the disk takes to accept it.
    pub async fn keep(&mut self, identity: Identity, requested: &Subject) {
        let identity = Arc::new(identity);
        loop {
            let (store, stored, now) = (self.store.clone(), identity.clone(), (self.clock)());
            match blocking(move || store.update(&stored, now)).await {
                Ok(()) => break,
                Err(error) => self.failed(&error).await,
            }
        }
        let (now, purpose, expires) = ((self.clock)(), self.store.purpose, identity.not_after);
        // Signers backdate by minutes, so a short-lived certificate can be due as it arrives.
        let pause = Duration::try_from(expires.duration_since(now) / 2).unwrap_or_else(|_| {
            tracing::warn!(%expires, "the new {purpose} certificate has expired by this machine's clock; check the clock");
            EXPIRED_ON_ARRIVAL_PAUSE
        });
        let due = renewal_time(&identity).max(later(now, pause.max(Duration::from_secs(1))));
        tracing::info!(%expires, renewal = %due, "stored a new {purpose} certificate");
        // A signer that leaves a name out would do so again, so this counts as what was asked for.
        self.held = Some((requested.clone(), due));
        self.metrics.hold(&identity, now);
        self.problem = None;
        self.backoff.reset();
    }

    /// Logs a failure unless it is the last one again, and waits before the next attempt.
    pub async fn failed(&mut self, error: &Error) {
        let error = error_chain(error);
        if self.problem.as_ref() != Some(&error) {
            tracing::warn!(error, "cannot get a {} certificate; still trying", self.store.purpose);
        }
        self.problem = Some(error);
        self.metrics.count_failure();
        sleep(self.backoff.wait()).await;
    }
}

/// A random point between 70% and 90% of its life, so that nodes that joined together do not renew together.
fn renewal_time(identity: &Identity) -> Timestamp {
    let life = Duration::try_from(identity.not_after.duration_since(identity.not_before)).unwrap_or_default();
    later(identity.not_before, life.mul_f64(0.7 + 0.2 * fastrand::f64()))
}

fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}
