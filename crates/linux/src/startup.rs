//! What the agent's process does to its host and to itself as it starts. Unless async, a function here blocks.

use std::{
    env,
    fs::{File, OpenOptions},
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            fs::OpenOptionsExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

use ferrolet_storage::{During, FileError};
use inotify::{Inotify, WatchMask};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{files, sys};

const KERNEL_SETTINGS: [(&str, i64); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];

/// Why the agent cannot start on this host.
#[derive(Debug, thiserror::Error)]
pub enum StartupError {
    /// A file could not be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// A kernel setting differs, and may not be changed.
    #[error("kernel setting {name} is {actual} and must be {wanted}, but protectKernelDefaults forbids changing it")]
    Protected {
        /// Its path under `/proc/sys`.
        name: &'static str,
        /// Its value.
        actual: i64,
        /// What a node needs.
        wanted: i64,
    },
    /// Swap is on.
    #[error("running with swap on is not supported: disable swap, or set failSwapOn to false")]
    Swap,
}

/// Gives the kernel the settings that a node needs. With `protect` it only checks them.
pub fn tune_kernel(protect: bool) -> Result<(), StartupError> {
    tune(Path::new("/proc/sys"), protect)
}

fn tune(directory: &Path, protect: bool) -> Result<(), StartupError> {
    for (name, wanted) in KERNEL_SETTINGS {
        match files::read_number(directory.join(name))? {
            actual if actual == wanted => {}
            actual if protect => return Err(StartupError::Protected { name, actual, wanted }),
            _ => files::write(&directory.join(name), &wanted.to_string())?,
        }
    }
    Ok(())
}

/// Fails if the machine has swap, for `failSwapOn`.
pub fn refuse_swap() -> Result<(), StartupError> {
    let table = files::unless_missing(files::read("/proc/swaps"))?.unwrap_or_default();
    if table.lines().count() > 1 { Err(StartupError::Swap) } else { Ok(()) }
}

/// Sets this process's OOM score, or warns that it may not.
pub fn set_oom_score(adjustment: i32) {
    if let Err(error) = files::write(Path::new("/proc/self/oom_score_adj"), &adjustment.to_string()) {
        tracing::warn!(%error, "oomScoreAdj is not applied");
    }
}

/// Sets this process's limit on open files, or goes as far as it may and warns.
pub fn set_open_file_limit(wanted: u64) {
    let set = |limit| setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    if let Err(error) = set(Some(wanted)) {
        set(getrlimit(Resource::Nofile).maximum).ok();
        tracing::warn!(%error, limit = getrlimit(Resource::Nofile).current, "maxOpenFiles is not applied");
    }
}

/// The `--lock-file`, held until this is dropped.
#[derive(Debug)]
pub struct LockFile {
    _held: File,
    path: PathBuf,
}

impl LockFile {
    /// Waits until no other agent holds the lock.
    pub fn acquire(path: &Path) -> Result<Self, FileError> {
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(path).during("open", path)?;
        file.lock().during("lock", path)?;
        Ok(Self { _held: file, path: path.into() })
    }

    /// Waits until another process opens or deletes the file, for `--exit-on-lock-contention`.
    pub async fn contended(&self) -> Result<(), FileError> {
        let wait = async {
            let events = Inotify::init()?;
            // A file that is held open is only unlinked, which shows as a change of its attributes.
            events.watches().add(&self.path, WatchMask::OPEN | WatchMask::ATTRIB)?;
            sys::register(events.into())?.readable().await.map(drop)
        };
        wait.await.during("watch", &self.path)
    }
}

/// Tells systemd, if it started this process, that the agent is up.
pub fn notify_ready() {
    notify("READY=1");
}

/// Feeds systemd's watchdog for as long as it is polled. It returns only if there is no watchdog.
pub async fn feed_watchdog() {
    let number = |name| env::var(name).ok()?.parse::<u64>().ok();
    let ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    let Some(micros) = number("WATCHDOG_USEC").filter(|micros| ours && *micros > 0) else { return };
    loop {
        notify("WATCHDOG=1");
        tokio::time::sleep(Duration::from_micros(micros) / 2).await;
    }
}

fn notify(state: &str) {
    if let Some(socket) = env::var_os("NOTIFY_SOCKET")
        && let Err(error) = send(Path::new(&socket), state)
    {
        tracing::warn!(%error, ?socket, state, "cannot notify systemd");
    }
}

fn send(socket: &Path, state: &str) -> io::Result<()> {
    let address = match socket.as_os_str().as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    let sender = UnixDatagram::unbound()?;
    sender.set_nonblocking(true)?;
    sender.send_to_addr(state.as_bytes(), &address).map(drop)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_settings_that_differ_are_written_and_only_if_allowed() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        for (name, wanted) in KERNEL_SETTINGS {
            fs::create_dir_all(path(name).parent().unwrap()).unwrap();
            fs::write(path(name), format!("{wanted}\n")).unwrap();
        }
        tune(directory.path(), true).unwrap();

        fs::write(path("kernel/panic"), "0\n").unwrap();
        assert!(matches!(tune(directory.path(), true), Err(StartupError::Protected { name: "kernel/panic", .. })));
        tune(directory.path(), false).unwrap();
        assert_eq!(fs::read_to_string(path("kernel/panic")).unwrap(), "10");
        assert_eq!(fs::read_to_string(path("vm/panic_on_oom")).unwrap(), "0\n");
    }

    #[tokio::test]
    async fn the_lock_excludes_and_notices_a_rival() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("lock");
        let lock = LockFile::acquire(&path).unwrap();
        let rival = async { File::open(&path).unwrap().try_lock() };
        let (contended, taken) = tokio::join!(lock.contended(), rival);
        contended.unwrap();
        assert!(taken.is_err());
    }

    #[test]
    fn a_notice_is_one_datagram() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("notify");
        let (manager, mut notice) = (UnixDatagram::bind(&path).unwrap(), [0; 16]);
        send(&path, "READY=1").unwrap();
        let length = manager.recv(&mut notice).unwrap();
        assert_eq!(&notice[..length], b"READY=1");
    }
}
