//! Which CPUs, memory and NUMA nodes a container should get: the kubelet's CPU, memory and topology policies.
//!
//! [`Policies`] never changes. It is a set of pure functions over a [`Machine`] and the node's [`Assignments`], from
//! which all that is free is derived, so nothing can be counted twice or lost. Only [`Machine::read`] does I/O.

mod affinity;
mod assignments;
pub mod checksum;
mod cpu;
mod cpu_set;
mod hint;
mod machine;
mod mask;
mod memory;
mod pick;
mod policies;
mod search;
mod settings;
mod sysfs;

pub use assignments::{Assignments, Block, Grant, PodRequest, Request};
pub use cpu::CpuPolicy;
pub use cpu_set::{CpuSet, CpuSetError};
pub use hint::{Hint, Supply};
pub use machine::{Bytes, MEMORY, Machine, NumaNode};
pub use mask::NumaMask;
pub use memory::{MemoryPolicy, Usage};
pub use policies::{Policies, Refusal};
pub use settings::{Alignment, CpuOptions, CpuSettings, ReservedCpus, Scope, Settings, SettingsError, Strictness};
pub use sysfs::SysfsError;
