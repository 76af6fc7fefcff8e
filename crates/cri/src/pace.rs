//! How many sandboxes a runtime is asked for at once.
//!
//! Making one is mostly CPU. Asked for a hundred, a runtime finishes all of them late, and spends more on the whole.

use std::time::Duration;

use tokio::{sync::Semaphore, time::sleep};

const TURNS_PER_CORE: usize = 3;
/// A call that takes longer is waiting for something, such as a cloud's addresses, and must not hold up other pods.
const LONGEST_TURN: Duration = Duration::from_secs(1);

pub struct Pace(Semaphore);

impl Default for Pace {
    fn default() -> Self {
        Self(Semaphore::new(TURNS_PER_CORE * std::thread::available_parallelism().map_or(1, usize::from)))
    }
}

impl Pace {
    /// Runs `call` when its turn has come.
    pub async fn in_turn<T>(&self, call: impl Future<Output = T>) -> T {
        let turn = self.0.acquire().await;
        let lapse = async {
            sleep(LONGEST_TURN).await;
            drop(turn);
            std::future::pending().await
        };
        tokio::select! {
            outcome = call => outcome,
            never = lapse => never,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_call_waits_for_a_quick_one_and_not_for_a_stuck_one() {
        let (pace, begun) = (Pace(Semaphore::new(1)), Instant::now());
        let call = |milliseconds| {
            pace.in_turn(async move {
                let started = begun.elapsed().as_millis();
                sleep(Duration::from_millis(milliseconds)).await;
                started
            })
        };
        assert_eq!(join_all([100, 3_600_000, 100].map(call)).await, [0, 100, 1100]);
    }
}
