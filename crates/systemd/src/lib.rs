//! What a node asks of systemd over the system bus: [`Slices`] for pods, and [`Logind`] to hear of a shutdown.
//!
//! Nothing connects until it is used, a lost connection is replaced by the next call, and every call has a deadline.

mod bus;
mod logind;
mod slices;

pub use bus::Error;
pub use logind::{Logind, ShutdownDelay};
pub use slices::{Property, Slices};
