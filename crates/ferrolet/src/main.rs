//! A Kubernetes node agent.
fn main() {}
