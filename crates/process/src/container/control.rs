//! What the agent asks of a container's init. Init may be of an older version than the agent, so requests are only
//! ever added to.

use std::{io, os::fd::OwnedFd, path::Path, time::Duration};

use ferrolet_supervisor::{
    streams::{Exec, Execution},
    wire,
};
use serde::{Deserialize, Serialize};
use tokio::{net::UnixStream, time::timeout};

pub(super) const SOCKET: &str = "init.sock";
const ANSWER_TIME: Duration = Duration::from_secs(30);

/// Each is answered with `Result<(), String>`.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The answer brings the command's input, output and errors; under a terminal, the master side twice. The exit code
    /// follows. Hanging up kills the command.
    Exec(Exec),
    /// The answer brings the master side of the container's own terminal, if it has one.
    Terminal,
}

pub(crate) async fn execute(container: &Path, exec: Exec) -> io::Result<Execution> {
    // Init hangs up when the container has ended, and killed the command.
    let killed = Some(128 + libc::SIGKILL);
    timeout(ANSWER_TIME, async { Execution::answered(ask(container, &Request::Exec(exec)).await?, killed).await })
        .await?
}

/// The container's terminal, which init keeps open so that the supervisor's death does not hang it up.
pub(crate) async fn terminal(container: &Path) -> io::Result<Option<OwnedFd>> {
    let answer = async { wire::receive::<Result<(), String>>(&ask(container, &Request::Terminal).await?).await };
    Ok(timeout(ANSWER_TIME, answer).await??.1.pop())
}

async fn ask(container: &Path, request: &Request) -> io::Result<UnixStream> {
    let connection = super::doing("reach the container", wire::connect(container, SOCKET).await)?;
    wire::send(&connection, request, &[]).await.map(|()| connection)
}
