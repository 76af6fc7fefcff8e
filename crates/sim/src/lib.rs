//! An in-memory container runtime.
