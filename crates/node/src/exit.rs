//! Leaving in good order.

use std::{io, time::Duration};

use tokio::signal::unix::{SignalKind, signal};

use crate::Node;

/// How long calls that create something get to finish when the agent is told to exit.
const EXIT_GRACE: Duration = Duration::from_secs(5);

/// Takes over `SIGTERM` and `SIGINT` for the whole process. The future resolves at the first of either.
pub fn exit_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

impl Node {
    /// Runs the node until `leave` resolves, and then gives calls that create something a few seconds to finish. The
    /// pods are left running.
    pub async fn run_until<T>(self, leave: impl Future<Output = T>) -> T {
        let control = self.control();
        let leave = async {
            let outcome = leave.await;
            tracing::info!("exiting; pods keep running");
            if tokio::time::timeout(EXIT_GRACE, control.quiesce()).await.is_err() {
                tracing::warn!("a call to the backend is still under way; the next agent will find out how it ended");
            }
            outcome
        };
        let run = async {
            self.run().await;
            std::future::pending().await
        };
        tokio::select! {
            outcome = leave => outcome,
            outcome = run => outcome,
        }
    }
}
