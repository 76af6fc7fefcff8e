//! What the server asks of the node.

use std::sync::Arc;

use ferrolet_backend::{ContainerTarget, Result, RunOutcome, api::Pod, async_trait};

/// The node's view of its pods and of itself.
#[async_trait]
pub trait PodDirectory: Send + Sync + 'static {
    /// Every pod, each with its latest status.
    fn pods(&self) -> Vec<Arc<Pod>>;

    /// Every pod as its source last gave it, for those who need no status and so no copy.
    fn declared_pods(&self) -> Vec<Arc<Pod>> {
        self.pods()
    }

    /// One pod, with its latest status. For a static pod, `uid` may be its own or its mirror's.
    fn find(&self, namespace: &str, name: &str, uid: Option<&str>) -> Option<Arc<Pod>>;

    /// Runs a command in a container and collects its output.
    async fn run(&self, target: &ContainerTarget, command: &[String]) -> Result<RunOutcome>;

    /// The Prometheus text of one page.
    fn metrics(&self, page: MetricsPage) -> String;

    /// Whether the node is making progress, or else why not.
    fn health(&self) -> Result<(), String>;
}

/// A page of metrics that the node writes itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MetricsPage {
    /// `/metrics`.
    Node,
    /// `/metrics/probes`.
    Probes,
}
