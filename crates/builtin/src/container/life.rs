//! Starting, following, stopping and removing containers.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ferrolet_backend::{Error, Result};
use ferrolet_storage::{blocking, remove_tree};
use ferrolet_supervisor::{Ended, Invocation, Outcome, Run, Status, Streams, unreachable};
use tokio::time::timeout;

use super::{Container, SETTLING_TIME, State, rootfs};
use crate::{Core, handlers};

impl Core {
    pub(crate) fn container(&self, id: &str) -> Result<Arc<Container>> {
        self.containers.get(id).ok_or_else(|| Error::NotFound(format!("container {id} does not exist")))
    }

    pub(crate) fn running(&self, id: &str) -> Result<Arc<Container>> {
        let running = Some(self.container(id)?).filter(|container| container.pid().is_some());
        running.ok_or_else(|| Error::failed(format!("container {id} is not running")))
    }

    pub(crate) fn add_container(&self, container: impl Into<Arc<Container>>) -> Arc<Container> {
        let container = container.into();
        self.containers.add(&container.home.id, &container.record.lock().status.labels, container.clone());
        container
    }

    pub(crate) async fn start_container(self: &Arc<Self>, container: &Arc<Container>) -> Result<()> {
        let sandbox = self.sandbox(&container.record.lock().sandbox).ok();
        let _in_use = match &sandbox {
            Some(sandbox) => Some(sandbox.dismantled.read().await),
            None => None,
        };
        let turn = container.turn.lock().await;
        if matches!(self.settled(container).await?, State::Created) {
            if !sandbox.as_ref().is_some_and(|sandbox| sandbox.is_ready()) {
                // It has never run, so the same attempt can be made in the next sandbox.
                drop(turn);
                self.remove_container(container).await?;
                return Err(Error::Unavailable("the pod's sandbox has stopped".into()));
            }
            container.state.send_replace(State::Unsettled);
            // Whether or not an answer comes, only a look at the container tells what happened.
            let answer = self.supervisor.run(self.run_request(container)).await;
            self.follow(container);
            if matches!(self.settled(container).await?, State::Created) {
                return Err(answer.map_or_else(unreachable, |()| Error::failed("the start could not be recorded")));
            }
        }
        match &*container.state.borrow() {
            State::Ended(Ended { outcome: Outcome::FailedToStart(cause), .. }) => Err(Error::failed(cause)),
            _ => Ok(()),
        }
    }

    fn run_request(&self, container: &Container) -> Run {
        let (input, terminal) = container.input_and_terminal();
        let invocation = self.invocation(container, container.home.run.clone(), terminal);
        let record = container.record.lock();
        let memory = self.cgroups.directory("memory", &record.cgroup);
        let oom_files = match self.cgroups.is_unified() {
            // systemd removes a scope as soon as it is empty. The pod's count includes the container's.
            true => memory.ancestors().take(2).map(|cgroup| cgroup.join("memory.events")).collect(),
            false => vec![memory.join("memory.oom_control")],
        };
        // The node rotates the log.
        let streams =
            Streams { input, log: record.status.log_path.clone().into(), log_file_bytes: u64::MAX, log_files: 1 };
        Run { dir: container.home.state.clone(), invocation, streams, oom_files }
    }

    pub(super) fn invocation(&self, container: &Container, dir: PathBuf, terminal: bool) -> Invocation {
        let record = container.record.lock();
        // The call fails if the runtime has gone, since another may isolate less.
        let program = handlers::successor(Path::new(&record.program)).unwrap_or_else(|| record.program.clone().into());
        Invocation {
            program,
            options: self.handlers.options(&record.cgroup),
            id: container.home.id.clone(),
            dir,
            terminal,
        }
    }

    /// The OCI runtime that changes or deletes a container, and what comes before its subcommands.
    pub(super) fn runtime_of(&self, container: &Container) -> (PathBuf, Vec<String>) {
        let record = container.record.lock();
        let program = handlers::successor(Path::new(&record.program)).unwrap_or_else(|| self.handlers.default.clone());
        (program, self.handlers.options(&record.cgroup))
    }

    /// Keeps a container's state up to date until it is over, or turns out never to have started.
    pub(crate) fn follow(self: &Arc<Self>, container: &Arc<Container>) {
        let (core, container) = (self.clone(), container.clone());
        tokio::spawn(async move {
            let report = |outcome: Result<()>| {
                if let Err(error) = outcome {
                    tracing::warn!(%error, id = container.home.id, "cannot tidy up after a container yet");
                }
            };
            let mut statuses = core.supervisor.follow(&container.home.state, None);
            let last = loop {
                match statuses.next().await {
                    running @ Status::Running(_) => container.note(running, &core.boot_id),
                    last => break last,
                }
                // The container has its own copy. Each mount of the node's slows the start of every later container.
                let own = container.clone();
                report(blocking(move || Ok(rootfs::unmount(&own.home)?)).await);
            };
            drop(statuses);
            if matches!(last, Status::Ended(_)) && container.record.lock().shares_processes {
                // It is over only when the processes that its first has left are gone too.
                report(Box::pin(core.delete(&container)).await);
            }
            container.note(last, &core.boot_id);
            if matches!(*container.state.borrow(), State::Ended(_)) {
                report(Box::pin(core.clear_bundle(&container)).await);
            }
        });
    }

    /// Waits for the supervisor's first word on a container.
    pub(crate) async fn settled(&self, container: &Container) -> Result<State> {
        let settled = timeout(SETTLING_TIME, container.until(|state| !matches!(state, State::Unsettled))).await;
        settled.map_err(|elapsed| self.supervisor.health().err().unwrap_or_else(|| unreachable(elapsed)))
    }

    pub(crate) async fn stop_container(&self, container: &Container, grace: Duration) -> Result<()> {
        let steps = [(container.record.lock().stop_signal, grace), (libc::SIGKILL, SETTLING_TIME)];
        tokio::select! {
            biased;
            _ = container.until(|state| matches!(state, State::Created | State::Ended(_))) => Ok(()),
            outcome = Box::pin(self.supervisor.escalate(&container.home.state, &steps)) => {
                outcome.and(Err(Error::failed(format!("container {} has been killed and does not exit", container.home.id))))
            }
        }
    }

    /// Has the OCI runtime kill what is left of a container, and remove its cgroup.
    async fn delete(&self, container: &Container) -> Result<()> {
        if self.layout.oci_state().join(&container.home.id).exists() || container.home.run.join("pid").exists() {
            let (program, options) = self.runtime_of(container);
            handlers::call(&program, &options, &["delete", "--force", &container.home.id]).await?;
        }
        Ok(())
    }

    /// Frees all that a container which does not run still holds, but for its files.
    pub(crate) async fn clear_bundle(&self, container: &Container) -> Result<()> {
        let (_turn, home) = (container.turn.lock().await, container.home.clone());
        if !home.run.exists() {
            return Ok(());
        }
        Box::pin(self.delete(container)).await?;
        Ok(blocking(move || rootfs::unmount(&home).and_then(|()| remove_tree(&home.run))).await?)
    }

    pub(crate) async fn remove_container(&self, container: &Container) -> Result<()> {
        self.stop_container(container, Duration::ZERO).await?;
        self.clear_bundle(container).await?;
        let (_turn, home) = (container.turn.lock().await, container.home.clone());
        self.images.release(&home.id).await?;
        blocking(move || home.erase()).await?;
        self.containers.remove(&container.home.id, &container.record.lock().status.labels);
        Ok(())
    }
}
