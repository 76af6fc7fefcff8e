//! The shared cluster, and what happens around each case.

use std::cell::Cell;
use std::fs;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{OnceLock, PoisonError, RwLock};

use anyhow::{Result, anyhow};
use ferrolet_testbed::{API_SERVER, Agent, Cluster, MANIFESTS};

use super::{Case, Test};

thread_local! {
    /// The message and place of this thread's last panic, for the report of its case.
    static PANIC: Cell<String> = Cell::default();
}

pub struct Suite {
    pub agent: Agent,
    package: Option<PathBuf>,
    /// Started by the first case, so that listing cases or selecting none costs nothing.
    cluster: OnceLock<Result<Cluster>>,
    turns: RwLock<()>,
}

impl Suite {
    pub fn new(agent: Agent, package: Option<PathBuf>) -> Self {
        panic::set_hook(Box::new(|info| PANIC.set(info.to_string())));
        Self { agent, package, cluster: OnceLock::new(), turns: RwLock::default() }
    }

    pub fn run(&self, case: &Case) -> Result<(), String> {
        let cluster = self.cluster.get_or_init(|| {
            let cluster = self.package.as_deref().map_or_else(Cluster::up, Cluster::up_with_guest)?;
            cluster.use_runtime(self.agent.runtime())?;
            cluster.start_agent(&self.agent)?;
            Ok(cluster)
        });
        let cluster = cluster.as_ref().map_err(|error| format!("the cluster did not start: {error:#}"))?;
        let _alone = case.alone.then(|| self.turns.write().unwrap_or_else(PoisonError::into_inner));
        let _shared = (!case.alone).then(|| self.turns.read().unwrap_or_else(PoisonError::into_inner));

        let test = Test::begin(cluster, &self.agent, case.name()).map_err(|error| format!("{error:#}"))?;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| (case.body)(&test)))
            .unwrap_or_else(|_| Err(anyhow!(PANIC.take())))
            .map_err(|error| format!("{error:#}\n{}", test.evidence()));
        if let (Err(error), true) = (&outcome, cluster.has_guest()) {
            // The summary can be half an hour away.
            eprintln!("{}: {error}", case.name());
        }
        let restored = if case.alone { self.restore(cluster) } else { Ok(()) };
        let cleaned = restored.and_then(|()| test.end());
        outcome.and(cleaned.map_err(|error| format!("after the case: {error:#}\n{}", test.evidence())))
    }

    fn restore(&self, cluster: &Cluster) -> Result<()> {
        cluster.service(API_SERVER).thaw()?;
        cluster.service(API_SERVER).start()?;
        cluster.use_runtime(self.agent.runtime())?;
        cluster.wait_for_api_server()?;
        cluster.restore_pod_network()?;
        for manifest in fs::read_dir(cluster.path(MANIFESTS))? {
            fs::remove_file(manifest?.path())?;
        }
        cluster.start_agent(&self.agent)
    }

    /// Copies the services' logs to where they outlive the cluster.
    pub fn keep_logs(&self) {
        let Some(Ok(cluster)) = self.cluster.get() else { return };
        let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("e2e-logs");
        let copy = || {
            fs::create_dir_all(&kept)?;
            fs::read_dir(cluster.log_directory())?
                .try_for_each(|log| log.and_then(|log| fs::copy(log.path(), kept.join(log.file_name()))).map(drop))
        };
        match copy() {
            Ok(()) => eprintln!("The cluster's logs are in {}", kept.display()),
            Err(error) => eprintln!("Cannot copy the cluster's logs to {}: {error}", kept.display()),
        }
    }
}
