//! Which CPUs, memory and NUMA nodes a container should get, as pure functions over a machine description.

pub mod checksum;
mod cpu_set;
mod hint;
mod mask;

pub use cpu_set::{CpuSet, CpuSetError};
pub use hint::{Hint, Supply};
pub use mask::NumaMask;
