//! Starting a container through a helper, and finding one that an earlier supervisor started.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use ferrolet_backend::Timestamp;
use ferrolet_storage::{blocking, descriptor_path, make_dirs, replace_file};
use rustix::{fs::Mode, process::Signal};
use serde::Serialize;

use super::{
    children::Children,
    held::{FIFOS, Held, open_fifo},
};
use crate::{
    helper,
    procfs::{Process, boot_id, is_alive},
    protocol::{Created, Input, LAUNCH_TIME, Start, Started},
    records::STARTED,
    wire,
};

pub(super) async fn store(path: PathBuf, record: &impl Serialize) -> io::Result<()> {
    let content = serde_json::to_vec(record)?;
    Ok(blocking(move || replace_file(&path, &content, 0o600)).await?)
}

pub(super) async fn launch(start: Start, program: OwnedFd, children: &Children) -> io::Result<Held> {
    let stdio = make_fifos(&start.dir, start.streams.input)?;
    let (socket, theirs) = wire::pair()?;
    let launcher = helper::command(descriptor_path(&program), &start.subcommand).stdin(theirs).spawn()?;
    let launcher = children.hold(launcher.id().cast_signed())?;
    let deadline = tokio::time::Instant::now() + LAUNCH_TIME;

    let create = async {
        wire::send(&socket, &start.plan, &wire::borrow_all(&stdio)).await?;
        let (created, mut terminal) = wire::receive::<Result<Created, String>>(&socket).await?;
        // Only now is the container this process's child.
        children.wait(&launcher).await;
        io::Result::Ok((created.map_err(io::Error::other)?.pid, terminal.pop()))
    };
    let created = tokio::time::timeout_at(deadline, create).await;
    children.forget(&launcher);
    let (pid, terminal) = created??;

    let born = Process::read(pid).ok_or_else(|| io::Error::other("the container's process has gone"))?.born;
    let started = Started {
        time: Timestamp::now(),
        pid,
        born,
        boot_id: boot_id()?,
        streams: start.streams,
        unsynced: false,
        oom_counts: Vec::new(),
    };
    let held = Held::new(&start.dir, started, children.hold(pid)?, terminal)?;
    let run = async {
        store(start.dir.join(STARTED), &held.started).await?;
        wire::send(&socket, &(), &[]).await?;
        tokio::time::timeout_at(deadline, wire::receive::<Result<(), String>>(&socket))
            .await??
            .0
            .map_err(io::Error::other)
    };
    if let Err(error) = run.await {
        // It may have exited by itself.
        let _ = held.process.signal(Signal::KILL);
        children.wait(&held.process).await;
        return Err(error);
    }
    Ok(held)
}

/// Takes over a container that an earlier supervisor started, if it still runs.
pub(super) fn adopt(
    dir: &Path,
    started: Started,
    terminal: Option<OwnedFd>,
    children: &Children,
) -> io::Result<Option<Held>> {
    if !is_alive(&started)? {
        return Ok(None);
    }
    // A container that is not held cannot be stopped, so one whose log has been cleared away gets a new one.
    started.streams.log.parent().map_or(Ok(()), make_dirs)?;
    match children.hold(started.pid) {
        // The id may have passed to another process just before it was opened.
        Ok(process) if is_alive(&started)? => Held::new(dir, started, process, terminal).map(Some),
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error),
        _ => Ok(None),
    }
}

/// Gives the container's own ends.
pub(super) fn make_fifos(dir: &Path, input: Input) -> io::Result<[OwnedFd; 3]> {
    for name in FIFOS {
        rustix::fs::mkfifoat(rustix::fs::CWD, dir.join(name), Mode::empty())?;
        // The container may run as another user and reopen `/dev/stdout`. The directory keeps everyone else out.
        fs::set_permissions(dir.join(name), Permissions::from_mode(0o666))?;
    }
    let [stdin, stdout, stderr] = FIFOS.map(|name| open_fifo(dir, name));
    let stdin = match (input, stdin?) {
        (Input::Empty, _) => File::open("/dev/null")?.into(),
        (Input::Endless, both_ways) => both_ways,
        // Opening for reading would wait for a writer if there were none.
        (Input::Once, both_ways) => File::open(descriptor_path(&both_ways))?.into(),
    };
    Ok([stdin, stdout?, stderr?])
}
