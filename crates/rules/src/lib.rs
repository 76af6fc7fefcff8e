//! Pod semantics as pure functions: they take values and a time, and give values. Nothing here does I/O or reads a
//! clock, so every rule can be tested as a table.

pub mod admission;
pub mod lifecycle;
pub mod probing;
pub mod provided;
pub mod resize;
pub mod resources;
pub mod roster;
pub mod status;
pub mod stop;
#[cfg(test)]
mod testing;
pub mod time;
pub mod timeline;
