//! What needs a machine of its own. `cargo xtask vm-test` runs these cases, and some of the others, on a guest.

pub mod kernel;
pub mod machine;
pub mod systemd;

/// The beginnings of the names of the cases that run on a guest.
pub const SELECTION: &[&str] = &[
    "guest::",
    "builtin::dead_",
    "builtin::pause_",
    "eviction::greedy_",
    "eviction::storage_",
    "resources::",
    "restart::running_pods_are_adopted",
    "stats::figures_",
    "stats::series_",
    "swap::",
    "updates::resize_",
];
