//! What the fleet's nodes share, and the gate at which they wait for their turn to register.

use std::{
    future::pending,
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use ferrolet_api::{Client, Limiter};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep},
};

use crate::{Fleet, board::Boards, dice::Dice, traffic::Traffic};

/// Nodes that start over ten seconds or more renew their leases evenly.
const STARTS_PER_SECOND: u32 = 100;
const STARTS_AT_ONCE: u32 = 4;
/// Pods of a Node without a pod CIDR get their addresses from 100.64.0.0/10, which no public host has.
const POD_RANGE: (Ipv4Addr, u32) = (Ipv4Addr::new(100, 64, 0, 0), 22);

/// What all nodes share.
pub struct Commons {
    pub fleet: Fleet,
    pub client: Client,
    pub boards: Arc<Boards>,
    pub dice: Dice,
    pub gate: Gate,
    pub began: Instant,
    next_address: AtomicU32,
}

impl Commons {
    pub fn new(fleet: Fleet, client: &Client, traffic: Arc<Traffic>) -> Self {
        let boards = Arc::new(Boards::default());
        Self {
            client: client.fed_by(boards.clone()),
            boards,
            dice: Dice::new(fleet.scenario.seed),
            gate: Gate {
                pace: Limiter::new(STARTS_PER_SECOND, 1),
                places: Semaphore::new(STARTS_AT_ONCE as usize),
                traffic,
            },
            began: Instant::now(),
            next_address: AtomicU32::new(0),
            fleet,
        }
    }

    /// A range with room for so many pods.
    pub fn take_range(&self, pods: i64) -> String {
        let size = (u32::try_from(pods).unwrap_or(u32::MAX).min(65_000) + 3).next_power_of_two().max(8);
        let start = self.next_address.load(Ordering::Relaxed).next_multiple_of(size) % (1 << POD_RANGE.1);
        self.next_address.store(start + size, Ordering::Relaxed);
        format!("{}/{}", Ipv4Addr::from_bits(POD_RANGE.0.to_bits() + start), 32 - size.ilog2())
    }
}

/// Lets nodes register a few at a time.
pub struct Gate {
    pace: Limiter,
    places: Semaphore,
    traffic: Arc<Traffic>,
}

impl Gate {
    pub async fn enter(&self) -> SemaphorePermit<'_> {
        self.pace.take().await;
        match self.places.acquire().await {
            Ok(place) => {
                self.traffic.room().await;
                place
            }
            Err(_) => pending().await,
        }
    }

    /// Lets no more in, and waits for those that are.
    pub async fn close(&self) {
        self.places.close();
        while self.places.available_permits() < STARTS_AT_ONCE as usize {
            sleep(Duration::from_millis(10)).await;
        }
    }
}
