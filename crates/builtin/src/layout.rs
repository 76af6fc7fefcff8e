//! The runtime's two directories. All of it blocks.
//!
//! ```text
//! state/format                       the version of all this
//! state/sandboxes/ID/                record, and what CNI needs to undo its work
//! state/containers/ID/               record, writable layer, and the supervisor's FIFOs and records
//! run/sandboxes/ID/                  pinned namespaces, shared files, pause/, and `ready`
//! run/containers/ID/                 the OCI bundle, until the container has ended
//! run/runtime/                       the OCI runtime's own state
//! ```

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    os::unix::fs::{DirBuilderExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use ferrolet_storage::{During, FileError, if_present, list_dir, make_dirs, remove_tree, replace_file};
use ferrolet_supervisor::records::publish;
use prost::Message;

use crate::{BuiltinSettings, OpenError};

/// Raised when an older agent would misread the directories.
const FORMAT: u32 = 1;
const RECORD: &str = "record";

#[derive(Clone, Copy)]
pub enum Kind {
    Sandbox,
    Container,
}

impl Kind {
    fn directory(self) -> &'static str {
        match self {
            Self::Sandbox => "sandboxes",
            Self::Container => "containers",
        }
    }
}

pub struct Layout {
    pub state: PathBuf,
    pub run: PathBuf,
}

impl Layout {
    pub fn of(settings: &BuiltinSettings) -> Self {
        Self { state: settings.state_dir.clone(), run: settings.run_dir.clone() }
    }

    pub fn oci_state(&self) -> PathBuf {
        self.run.join("runtime")
    }

    /// Makes the directories, and makes them this agent's alone for as long as the result is kept.
    pub fn claim(&self) -> Result<File, OpenError> {
        make_dirs(&self.state)?;
        let lock = File::open(&self.state).during("open", &self.state)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(OpenError::InUse(self.state.clone())),
            outcome => outcome.during("lock", &self.state)?,
        }
        if self.format()?.is_none() {
            replace_file(&self.state.join("format"), format!("{FORMAT}\n").as_bytes(), 0o600)?;
        }
        set_mode(&self.state, 0o700)?;
        let kinds = [Kind::Sandbox, Kind::Container].map(Kind::directory);
        kinds.iter().try_for_each(|kind| make_dirs(&self.state.join(kind)))?;
        // The root of a user namespace has to reach its bundle.
        for dir in kinds.map(|kind| self.run.join(kind)).into_iter().chain([self.oci_state()]) {
            DirBuilder::new().recursive(true).mode(0o711).create(&dir).during("create", &dir)?;
        }
        // The process provider makes the same parent, closed to others.
        if let Some(parent) = self.run.parent() {
            let mode = parent.metadata().during("inspect", parent)?.permissions().mode();
            if mode & 0o001 == 0 {
                set_mode(parent, mode | 0o001)?;
            }
        }
        Ok(lock)
    }

    /// The version of the directories, if they have one that can be read. A newer one is an error.
    pub fn format(&self) -> Result<Option<u32>, OpenError> {
        let path = self.state.join("format");
        let content = if_present(fs::read(&path)).during("read", &path)?.unwrap_or_default();
        match String::from_utf8_lossy(&content).trim().parse() {
            Ok(version) if version > FORMAT => Err(OpenError::NewerState { path: self.state.clone(), version }),
            version => Ok(version.ok()),
        }
    }

    pub fn new_home(&self, kind: Kind) -> Home {
        self.home(kind, format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..)))
    }

    /// All that have either directory.
    pub fn homes(&self, kind: Kind) -> Result<Vec<Home>, FileError> {
        let mut ids = BTreeSet::from_iter(list_dir(&self.state.join(kind.directory()))?);
        ids.extend(list_dir(&self.run.join(kind.directory()))?);
        Ok(ids.into_iter().map(|id| self.home(kind, id)).collect())
    }

    fn home(&self, kind: Kind, id: String) -> Home {
        let [state, run] = [&self.state, &self.run].map(|dir| dir.join(kind.directory()).join(&id));
        Home { id, state, run }
    }
}

/// The directories of one sandbox or container.
#[derive(Clone)]
pub struct Home {
    pub id: String,
    pub state: PathBuf,
    pub run: PathBuf,
}

impl Home {
    /// `guest` is the group of the root of the pod's user namespace, who may pass through.
    pub fn make(&self, guest: Option<u32>) -> Result<(), FileError> {
        for dir in [&self.state, &self.run] {
            DirBuilder::new().mode(0o700).create(dir).during("create", dir)?;
        }
        if guest.is_some() {
            chown(&self.run, None, guest).during("set the owner of", &self.run)?;
            set_mode(&self.run, 0o710)?;
        }
        Ok(())
    }

    /// It is not synced: a power cut ends all that it describes, and the pod's status remembers what has run.
    pub fn store(&self, record: &[u8]) -> Result<(), FileError> {
        publish(&self.state.join(RECORD), record)
    }

    /// A record that is missing or damaged is the default one, which names no pod.
    pub fn load<T: Message + Default>(&self) -> Result<T, FileError> {
        let path = self.state.join(RECORD);
        let content = if_present(fs::read(&path)).during("read", &path)?.unwrap_or_default();
        Ok(T::decode(&content[..]).unwrap_or_else(|error| {
            tracing::warn!(path = %path.display(), %error, "a record is damaged; what it describes will be removed");
            T::default()
        }))
    }

    /// The record goes first, so that what is half removed is never taken for its pod's.
    pub fn erase(&self) -> Result<(), FileError> {
        remove_tree(&self.state.join(RECORD))?;
        remove_tree(&self.state)
    }
}

pub fn set_mode(path: &Path, mode: u32) -> Result<(), FileError> {
    fs::set_permissions(path, Permissions::from_mode(mode)).during("set the mode of", path)
}

#[cfg(test)]
mod tests {
    use ferrolet_cri::api::PodSandboxMetadata;

    use super::*;

    fn layout(scratch: &Path) -> Layout {
        Layout { state: scratch.join("state"), run: scratch.join("run") }
    }

    #[test]
    fn one_agent_at_a_time_and_no_newer_format() {
        let scratch = tempfile::tempdir().unwrap();
        let layout = layout(scratch.path());
        let lock = layout.claim().unwrap();
        assert!(matches!(layout.claim(), Err(OpenError::InUse(_))));
        drop(lock);

        fs::write(layout.state.join("format"), b"\xff").unwrap();
        drop(layout.claim().unwrap());
        assert_eq!(layout.format().unwrap(), Some(FORMAT));
        fs::write(layout.state.join("format"), "2\n").unwrap();
        assert!(matches!(layout.claim(), Err(OpenError::NewerState { version: 2, .. })));
    }

    #[test]
    fn what_is_half_made_or_damaged_is_found_and_names_no_pod() {
        let scratch = tempfile::tempdir().unwrap();
        let layout = layout(scratch.path());
        let _lock = layout.claim().unwrap();
        let record = PodSandboxMetadata { name: "web".into(), ..Default::default() }.encode_to_vec();
        let [whole, cut, erased] = [&record[..], &record[..3], &record].map(|content| {
            let home = layout.new_home(Kind::Sandbox);
            home.make(None).and_then(|()| home.store(content)).map(|()| home).unwrap()
        });
        erased.erase().unwrap();

        assert_eq!(layout.homes(Kind::Sandbox).unwrap().len(), 3);
        assert_eq!([whole, cut, erased].map(|home| home.load::<PodSandboxMetadata>().unwrap().name), ["web", "", ""]);
    }
}
