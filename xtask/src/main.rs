//! The project's demo, tests and benchmark.
fn main() {}
