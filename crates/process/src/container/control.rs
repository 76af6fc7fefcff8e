//! What the agent asks of a container's init. Init may be of an older version than the agent, so requests are only
//! ever added to.

use std::{io, os::fd::OwnedFd, path::Path, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::wire;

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

#[derive(Serialize, Deserialize)]
pub(crate) struct Exec {
    pub(crate) command: Vec<String>,
    /// The width and height of its terminal, if it is to have one.
    pub(crate) terminal: Option<(u16, u16)>,
}

/// A command that runs in a container until it exits or this is dropped.
pub(crate) struct Execution(UnixStream);

impl Execution {
    pub(crate) async fn start(container: &Path, exec: Exec) -> io::Result<(Self, Vec<OwnedFd>)> {
        ask(container, &Request::Exec(exec)).await.map(|(connection, fds)| (Self(connection), fds))
    }

    pub(crate) async fn exit_code(&self) -> io::Result<i32> {
        match wire::receive(&self.0).await {
            Ok((code, _)) => Ok(code),
            // The container has ended, and killed the command.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(128 + libc::SIGKILL),
            Err(error) => Err(error),
        }
    }
}

/// The container's terminal, which init keeps open so that the supervisor's death does not hang it up.
pub(crate) async fn terminal(container: &Path) -> io::Result<Option<OwnedFd>> {
    Ok(ask(container, &Request::Terminal).await?.1.pop())
}

async fn ask(container: &Path, request: &Request) -> io::Result<(UnixStream, Vec<OwnedFd>)> {
    let ask = async {
        let connection = super::doing("reach the container", wire::connect(container, SOCKET).await)?;
        wire::send(&connection, request, &[]).await?;
        let (answer, fds) = wire::receive::<Result<(), String>>(&connection).await?;
        answer.map(|()| (connection, fds)).map_err(io::Error::other)
    };
    tokio::time::timeout(ANSWER_TIME, ask).await?
}
