//! Tables of what Kubernetes does with each format, and seeded round trips.

mod document;
mod scalars;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
