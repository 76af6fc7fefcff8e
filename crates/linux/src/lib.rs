//! What only a real Linux host has, whichever runtime runs its containers.
//!
//! [`spec`] says what a pod means to the kernel, [`cgroups`] keeps the tree that pods live in, and [`machine`] and
//! [`pressure`] measure. [`Host`] joins them for a runtime. [`startup`] and [`node_ips`] are for the agent's `main`.

mod address;
mod admission;
pub mod cgroups;
mod exit;
mod files;
mod host;
pub mod iptables;
pub mod machine;
pub mod pressure;
pub mod spec;
pub mod startup;
mod sys;
#[cfg(test)]
mod testing;
mod user_namespace;

pub use address::{AddressError, node_ips};
pub use admission::HostAdmission;
pub use exit::ExitWatch;
pub use host::{Enforcement, Host, HostSettings};
pub use user_namespace::{IdMapping, IdMappings};
