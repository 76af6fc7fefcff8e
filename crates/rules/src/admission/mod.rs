//! Whether a new pod may run here: what the backend can do, where the pod wants to be, and what is free.

mod ledger;
mod placement;
mod support;

pub use ledger::{Charge, Fit, Ledger};
pub use placement::{Host, check_placement, check_pressure, volume_belongs};
pub use support::{check_support, is_token_volume};

/// Why a pod is refused for good.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rejection {
    /// The reason in the pod's status and event.
    pub reason: String,
    /// The event's message.
    pub message: String,
}

impl Rejection {
    fn new(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }

    /// A refusal by one of the scheduler's filters.
    fn predicate(name: &str, cause: &str) -> Self {
        Self::new(name, format!("Predicate {name} failed: node(s) {cause}"))
    }
}

#[cfg(test)]
mod tests;
