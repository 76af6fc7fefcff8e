//! The node's runs, each kept up to date by a task that listens to the supervisor.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use ferrolet_backend::{ContainerId, Error, Notifier, Result};
use ferrolet_storage::blocking;
use ferrolet_supervisor::{Status, Supervisor, unreachable};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    container::{self, KILL_ALL},
    run::{Run, State},
};

const SETTLING_TIME: Duration = Duration::from_secs(30);
/// How long init gets to kill its container before it is killed itself.
const INIT_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Runs {
    pub(crate) supervisor: Supervisor,
    pub(crate) notifier: OnceLock<Notifier>,
    by_id: Mutex<BTreeMap<ContainerId, Arc<Run>>>,
}

impl Runs {
    pub(crate) fn new(state_dir: &Path) -> Self {
        let supervisor = Supervisor::new(state_dir.into(), None);
        Self { supervisor, notifier: OnceLock::new(), by_id: Mutex::default() }
    }

    pub(crate) fn get(&self, id: &ContainerId) -> Result<Arc<Run>> {
        self.by_id.lock().get(id).cloned().ok_or_else(|| Error::NotFound(format!("container {id} does not exist")))
    }

    pub(crate) fn all(&self) -> Vec<Arc<Run>> {
        self.by_id.lock().values().cloned().collect()
    }

    /// Adds a run, and gives the work that follows it to its end.
    pub(crate) fn add(self: &Arc<Self>, run: Arc<Run>) -> impl Future<Output = ()> + use<> {
        self.by_id.lock().insert(run.id.clone(), run.clone());
        let runs = self.clone();
        async move { runs.follow(&run).await }
    }

    async fn follow(&self, run: &Arc<Run>) {
        // A container that has ended has no terminal to give.
        let terminal = if run.record.terminal { container::terminal(&run.dir).await.unwrap_or(None) } else { None };
        let mut statuses = self.supervisor.follow(&run.dir, terminal);
        while !run.state.borrow().is_over() {
            let own = run.clone();
            run.state.send_replace(match statuses.next().await {
                Status::Running(started) => State::Running { pid: started.pid, started: started.time },
                Status::Ended(ended) => State::Ended(blocking(move || own.exit(ended)).await),
                Status::Absent => match self.erase(own).await {
                    Ok(()) => State::Absent,
                    Err(error) => {
                        statuses.start_over(error.to_string()).await;
                        continue;
                    }
                },
            });
            self.notifier.get().inspect(|notifier| notifier.pod_changed(&run.record.pod.uid));
        }
    }

    /// Waits for the supervisor's first word on a run.
    pub(crate) async fn settled(&self, run: &Run) -> Result<State> {
        let settled = timeout(SETTLING_TIME, run.until(State::is_settled)).await;
        settled.map_err(|elapsed| self.supervisor.health().err().unwrap_or_else(|| unreachable(elapsed)))
    }

    pub(crate) async fn stop(&self, run: &Run, grace: Duration) -> Result<()> {
        let escalate = async {
            let steps = [(libc::SIGTERM, grace), (KILL_ALL.as_raw(), INIT_GRACE), (libc::SIGKILL, SETTLING_TIME)];
            self.supervisor.escalate(&run.dir, &steps).await?;
            Err(Error::failed(format!("container {} has been killed and does not exit", run.id)))
        };
        tokio::select! {
            biased;
            _ = run.until(State::is_over) => Ok(()),
            failure = escalate => failure,
        }
    }

    pub(crate) async fn erase(&self, run: Arc<Run>) -> Result<()> {
        let id = run.id.clone();
        blocking(move || run.erase()).await?;
        self.by_id.lock().remove(&id);
        Ok(())
    }
}
