//! The node's pods as the HTTPS server sees them.

use std::sync::Arc;

use ferrolet_backend::{ContainerTarget, Error, Result, RunOutcome, api::Pod, async_trait};
use ferrolet_server::{MetricsPage, PodDirectory};

use super::PodCell;
use crate::{Backend, metrics, shared::Shared};

pub(crate) struct Directory(pub Arc<Shared>);

impl Directory {
    fn wanted(&self) -> impl Iterator<Item = Arc<PodCell>> {
        self.0.pods.all().into_iter().filter(|cell| !cell.wish.borrow().removed)
    }
}

#[async_trait]
impl PodDirectory for Directory {
    fn pods(&self) -> Vec<Arc<Pod>> {
        self.wanted().map(|cell| cell.with_status()).collect()
    }

    fn declared_pods(&self) -> Vec<Arc<Pod>> {
        self.wanted().map(|cell| cell.pod()).collect()
    }

    fn find(&self, namespace: &str, name: &str, uid: Option<&str>) -> Option<Arc<Pod>> {
        let has_uid = |cell: &PodCell, uid: &str| {
            *cell.id.uid == *uid || cell.wish.borrow().published.as_ref().is_some_and(|mirror| *mirror.uid == *uid)
        };
        let mut wanted = self.0.pods.named(namespace, name).into_iter().filter(|cell| !cell.wish.borrow().removed);
        Some(wanted.find(|cell| uid.is_none_or(|uid| has_uid(cell, uid)))?.with_status())
    }

    async fn run(&self, target: &ContainerTarget, command: &[String]) -> Result<RunOutcome> {
        match &self.0.backend {
            Backend::Containers(runtime) => runtime.run(&target.id, command, None).await,
            Backend::Pods(_) => Err(Error::Unsupported),
        }
    }

    fn metrics(&self, wanted: MetricsPage) -> String {
        match wanted {
            MetricsPage::Node => metrics::node_page(&self.0),
            MetricsPage::Probes => metrics::probes_page(&self.0),
        }
    }

    /// No loop serves all pods, so there is none to stall: a node whose thread can answer this is alive.
    fn health(&self) -> Result<(), String> {
        Ok(())
    }
}
