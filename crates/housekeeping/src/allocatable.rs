//! Holding all pods together to what the node has for them.

use std::time::Duration;

use ferrolet_backend::Error;
use tokio::time::sleep;

use crate::{Machine, RETRY, Tenants};

const AFTER_REFUSAL: Duration = Duration::from_secs(60);

/// Tries until the limit is set. Cgroup v1 refuses one below what the pods use, which eviction then puts right.
pub async fn enforce(node: &dyn Tenants, machine: &dyn Machine) {
    loop {
        match machine.limit_pods().await {
            Ok(()) => {
                return node.inform("NodeAllocatableEnforced", "Updated Node Allocatable limit across pods".into());
            }
            Err(Error::Unavailable(_)) => sleep(RETRY).await,
            Err(error) => {
                let message = format!("Failed to update Node Allocatable Limits: {error}");
                node.warn("FailedNodeAllocatableEnforcement", message);
                sleep(AFTER_REFUSAL).await;
            }
        }
    }
}
