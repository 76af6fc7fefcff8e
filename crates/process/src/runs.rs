//! The node's runs, each kept up to date by a task that listens to the supervisor.

use std::{
    collections::BTreeMap,
    io,
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use ferrolet_backend::{ContainerId, Error, Notifier, Result};
use ferrolet_storage::blocking;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use crate::{
    container::{self, KILL_ALL},
    run::{Run, State},
    supervisor::{Status, Supervisor},
};

const SETTLING_TIME: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// How long init gets to kill its container before it is killed itself.
const INIT_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Runs {
    pub(crate) supervisor: Supervisor,
    pub(crate) notifier: OnceLock<Notifier>,
    by_id: Mutex<BTreeMap<ContainerId, Arc<Run>>>,
    /// Why the supervisor could not be reached, until it is again.
    problem: Mutex<Option<String>>,
}

pub(crate) fn unreachable(error: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("the supervisor does not answer: {error}"))
}

impl Runs {
    pub(crate) fn new(state_dir: &Path) -> Self {
        let supervisor = Supervisor::new(state_dir.into());
        Self { supervisor, notifier: OnceLock::new(), by_id: Mutex::default(), problem: Mutex::default() }
    }

    pub(crate) fn get(&self, id: &ContainerId) -> Result<Arc<Run>> {
        self.by_id.lock().get(id).cloned().ok_or_else(|| Error::NotFound(format!("container {id} does not exist")))
    }

    pub(crate) fn all(&self) -> Vec<Arc<Run>> {
        self.by_id.lock().values().cloned().collect()
    }

    pub(crate) fn health(&self) -> Result<()> {
        self.problem.lock().as_ref().map_or(Ok(()), |problem| Err(unreachable(problem)))
    }

    /// Adds a run, and gives the work that follows it to its end.
    pub(crate) fn add(self: &Arc<Self>, run: Arc<Run>) -> impl Future<Output = ()> + use<> {
        self.by_id.lock().insert(run.id.clone(), run.clone());
        let runs = self.clone();
        async move {
            let mut pause = FIRST_RETRY;
            while let Err(error) = runs.follow(&run, &mut pause).await {
                // The first failure is only a supervisor that died, and the next try replaces it.
                if pause > FIRST_RETRY && runs.problem.lock().replace(error.to_string()).is_none() {
                    tracing::warn!(%error, "cannot reach the supervisor");
                }
                sleep(pause).await;
                pause = LAST_RETRY.min(pause * 2);
            }
        }
    }

    async fn follow(&self, run: &Arc<Run>, pause: &mut Duration) -> io::Result<()> {
        // A container that has ended has no terminal to give.
        let terminal = if run.record.terminal { container::terminal(&run.dir).await.unwrap_or(None) } else { None };
        let watch = self.supervisor.watch(&run.dir, terminal).await?;
        while !run.state.borrow().is_over() {
            let (status, own) = (watch.next().await?, run.clone());
            (*pause, *self.problem.lock()) = (FIRST_RETRY, None);
            run.state.send_replace(match status {
                Status::Running(started) => State::Running { pid: started.pid, started: started.time },
                Status::Ended(ended) => State::Ended(blocking(move || own.exit(ended)).await),
                Status::Absent => self.erase(own).await.map(|()| State::Absent).map_err(io::Error::other)?,
            });
            self.notifier.get().inspect(|notifier| notifier.pod_changed(&run.record.pod.uid));
        }
        Ok(())
    }

    /// Waits for the supervisor's first word on a run.
    pub(crate) async fn settled(&self, run: &Run) -> Result<State> {
        let settled = timeout(SETTLING_TIME, run.until(State::is_settled)).await;
        settled.map_err(|elapsed| self.health().err().unwrap_or_else(|| unreachable(elapsed)))
    }

    pub(crate) async fn stop(&self, run: &Run, grace: Duration) -> Result<()> {
        let escalate = async {
            for (signal, patience) in [(Signal::TERM, grace), (KILL_ALL, INIT_GRACE), (Signal::KILL, SETTLING_TIME)] {
                // A supervisor that has just been replaced holds the run only once it is followed again.
                while !patience.is_zero() && !self.supervisor.signal(&run.dir, signal).await.map_err(unreachable)? {
                    self.health()?;
                    sleep(FIRST_RETRY).await;
                }
                sleep(patience).await;
            }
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
