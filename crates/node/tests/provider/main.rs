//! The provider driver against a scripted provider, and the contract against the examples, on a paused clock.
#![cfg(test)]

mod contract;
mod deletion;
mod following;
mod rig;
mod submission;
mod updates;
