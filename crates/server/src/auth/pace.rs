//! A rate limit that its callers' addresses share in turn, so that a flood from one delays only itself.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, Weak},
};

use ferrolet_api::Limiter;
use parking_lot::Mutex;

pub(super) struct FairPace {
    limiter: Limiter,
    /// Of each address, only the caller who holds this stands in the limiter's queue.
    turns: Mutex<BTreeMap<IpAddr, Weak<tokio::sync::Mutex<()>>>>,
}

impl FairPace {
    pub fn new(per_second: u32, burst: u32) -> Self {
        Self { limiter: Limiter::new(per_second, burst), turns: Mutex::default() }
    }

    pub async fn take(&self, peer: IpAddr) {
        let _turn = self.turn_of(peer).lock_owned().await;
        self.limiter.take().await;
    }

    fn turn_of(&self, peer: IpAddr) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&peer).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(peer, Arc::downgrade(&turn));
        turn
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_address_cannot_hold_up_another() {
        let (pace, began) = (FairPace::new(10, 1), Instant::now());
        let many = join_all((0..20).map(|_| pace.take([192, 0, 2, 1].into())));
        let one = async {
            pace.take([192, 0, 2, 2].into()).await;
            began.elapsed()
        };
        let (_, waited) = tokio::join!(biased; many, one);
        assert_eq!((waited, began.elapsed()), (Duration::from_millis(200), Duration::from_secs(2)));
    }
}
