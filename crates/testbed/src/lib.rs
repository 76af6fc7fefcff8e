//! A private one-node cluster for tests, benchmarks and the demo.
