//! Following a container to its end, through the deaths of supervisors.

use std::{fmt::Display, io, os::fd::OwnedFd, path::Path, time::Duration};

use ferrolet_backend::{Error, Result};
use tokio::{net::UnixStream, time::sleep};

use crate::{Status, Supervisor, protocol::Request, wire};

const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_secs(5);

/// The error of a call that the supervisor did not answer.
pub fn unreachable(error: impl Display) -> Error {
    Error::Unavailable(format!("the supervisor does not answer: {error}"))
}

/// The statuses of one container.
pub struct Following<'a> {
    supervisor: &'a Supervisor,
    dir: &'a Path,
    /// While this copy is open, a supervisor's death does not hang the terminal up.
    terminal: Option<OwnedFd>,
    connection: Option<UnixStream>,
    pause: Duration,
}

impl Following<'_> {
    /// The next status, which may repeat the last. Ask no more after `Ended` or `Absent`.
    pub async fn next(&mut self) -> Status {
        loop {
            match self.receive().await {
                Ok(status) => {
                    (self.pause, *self.supervisor.problem.lock()) = (FIRST_RETRY, None);
                    return status;
                }
                Err(error) => self.start_over(error.to_string()).await,
            }
        }
    }

    /// Pauses after a failure. The present status then comes again.
    pub async fn start_over(&mut self, problem: String) {
        // The first failure is only a supervisor that died, and the next try replaces it.
        if self.pause > FIRST_RETRY && self.supervisor.problem.lock().replace(problem.clone()).is_none() {
            tracing::warn!(problem, "cannot follow a container");
        }
        self.connection = None;
        sleep(self.pause).await;
        self.pause = LAST_RETRY.min(self.pause * 2);
    }

    async fn receive(&mut self) -> io::Result<Status> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => {
                let (request, terminal) = (Request::Watch(self.dir.into()), wire::borrow_all(self.terminal.as_slice()));
                // A container is followed for long, and its task should not keep the room that dialling takes.
                none.insert(Box::pin(self.supervisor.send(&request, &terminal)).await?)
            }
        };
        let (status, mut terminal) = wire::receive(connection).await?;
        self.terminal = terminal.pop().or(self.terminal.take());
        Ok(status)
    }
}

impl Supervisor {
    /// Follows the container in `dir`. A supervisor that has to take it over is given its `terminal`.
    pub fn follow<'a>(&'a self, dir: &'a Path, terminal: Option<OwnedFd>) -> Following<'a> {
        Following { supervisor: self, dir, terminal, connection: None, pause: FIRST_RETRY }
    }

    /// Fails while containers cannot be followed.
    pub fn health(&self) -> Result<()> {
        self.problem.lock().as_ref().map_or(Ok(()), |problem| Err(unreachable(problem)))
    }

    /// Sends a followed container each signal that has any time to work, and waits that long. Drop this when the
    /// container has ended.
    pub async fn escalate(&self, dir: &Path, steps: &[(i32, Duration)]) -> Result<()> {
        for &(signal, patience) in steps.iter().filter(|(_, patience)| !patience.is_zero()) {
            // A supervisor that has just been replaced holds the container only once it is followed again.
            while !self.ask(&Request::Signal(dir.into(), signal)).await.map_err(unreachable)? {
                self.health()?;
                sleep(FIRST_RETRY).await;
            }
            sleep(patience).await;
        }
        Ok(())
    }
}
