//! The loops, against a scripted node and runtime on a paused clock.

mod eviction;
mod garbage;
mod logs;
mod rig;
