//! The whole core on a paused clock, between an in-process API server and an in-memory runtime.

mod admission;
mod clock_steps;
mod interrupts;
mod lifecycle;
mod rig;
mod scenarios;
mod schedules;
mod sources;
mod status;
mod throttling;
mod timelines;
mod timing;
