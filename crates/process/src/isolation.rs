//! Which isolation this host allows, and what that means for one container.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ferrolet_storage::{During, FileError, PodDirs, make_dirs};
use parking_lot::Mutex;

use crate::{
    OpenError, ProcessSettings,
    container::{Bind, Confinement, Layer, View, try_confinement},
};

const USER_IDS: u32 = 1 << 16;
const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// Directories that every user can write. Each container has its own.
pub(crate) const SCRATCH: [&str; 2] = ["/tmp", "/var/tmp"];

/// How pods are kept from the agent and from each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isolation {
    /// Each pod has a user id of its own. Otherwise all run as the agent's user.
    pub own_users: bool,
    /// Each container has mount, PID and IPC namespaces of its own. Otherwise there are no volumes.
    pub namespaces: bool,
}

impl Isolation {
    /// The best that works here, found by trying it.
    pub(crate) async fn detect(settings: &ProcessSettings) -> Result<Self, OpenError> {
        if !(1..u32::MAX - USER_IDS).contains(&settings.first_user_id) {
            return Err(FileError::Invalid(format!("{} cannot be the first user id", settings.first_user_id)).into());
        }
        // A pod never runs as root, not even where nothing else works.
        let own_users = rustix::process::geteuid().is_root();
        let user = own_users.then_some(settings.first_user_id + USER_IDS - 1);
        let view = Some(view(settings, Vec::new(), Vec::new())?);
        let Err(obstacle) = try_confinement(&Confinement { user, view }).await else {
            return Ok(Self { own_users, namespaces: true });
        };
        if !settings.allow_unisolated {
            return Err(OpenError::NoIsolation(obstacle));
        }
        try_confinement(&Confinement { user, view: None }).await.map_err(OpenError::NoContainers)?;
        tracing::warn!(%obstacle, "pods run without namespaces: they have no volumes, and see the host's files");
        Ok(Self { own_users, namespaces: false })
    }
}

/// The files of a container that has these `scratch` directories and `volumes`. This blocks, and is done for each
/// start because links to credentials change.
pub(crate) fn view(settings: &ProcessSettings, scratch: Vec<Bind>, mut volumes: Vec<Bind>) -> Result<View, FileError> {
    let existing = |path: &Path| path.canonicalize().ok().filter(|path| path.parent().is_some());
    // Under `/run` and the home directory lie the sockets and keys through which a pod could act as the agent's user.
    let private = ["/dev", "/run", "/var/run"].into_iter().map(PathBuf::from).chain(std::env::home_dir());
    let private: BTreeSet<_> = private.filter_map(|path| existing(&path)).collect();
    let mut layers: Vec<_> = private.into_iter().map(Layer::Hide).collect();
    layers.extend(scratch.into_iter().map(Layer::Bind));
    layers.extend(DEVICES.into_iter().filter_map(|device| existing(device.as_ref())).map(Layer::Share));
    // A resolver that keeps the file under `/run` replaces it, so its directory is shown.
    let resolver = existing("/etc/resolv.conf".as_ref()).filter(|file| file.starts_with("/run"));
    layers.extend(resolver.map(|file| match file.parent() {
        Some(dir) if dir != "/run" => Layer::Show(dir.into()),
        _ => Layer::Show(file),
    }));
    for path in &settings.shared {
        layers.push(Layer::Share(path.canonicalize().during("share", path)?));
    }
    for path in settings.hidden.iter().chain([&settings.state_dir]).chain(&settings.secrets_dir) {
        let path = std::path::absolute(path).during("hide", path)?;
        // A link is hidden along with what it leads to.
        let link = path.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(path.file_name()?)));
        let places: BTreeSet<_> = existing(&path).into_iter().chain([link.unwrap_or(path)]).collect();
        layers.extend(places.into_iter().map(Layer::Hide));
    }
    // What is said of a path beats what is said of its parents, and otherwise the later word does.
    layers.sort_by_key(|layer| layer.target().components().count());
    layers.push(Layer::Kernel);
    volumes.sort_by_key(|volume| volume.target.components().count());
    layers.extend(volumes.into_iter().map(Layer::Bind));
    Ok(View(layers))
}

/// Gives each pod a user id. The record is a link in the pod's directory, so the id is free when that has gone.
pub(crate) struct Users {
    first: u32,
    dirs: PodDirs,
    allotting: Mutex<()>,
}

impl Users {
    pub(crate) fn new(settings: &ProcessSettings) -> Self {
        Self { first: settings.first_user_id, dirs: PodDirs::new(&settings.state_dir), allotting: Mutex::new(()) }
    }

    /// This blocks.
    pub(crate) fn of(&self, pod: &str) -> Result<u32, FileError> {
        let record = |pod: &str| self.dirs.pod(pod).map(|dir| dir.path().join("user"));
        let recorded = |pod: &str| fs::read_link(record(pod).ok()?).ok()?.to_str()?.parse::<u32>().ok();
        let _alone = self.allotting.lock();
        if let Some(id) = recorded(pod) {
            return Ok(id);
        }
        let taken: BTreeSet<_> = self.dirs.list()?.iter().filter_map(|other| recorded(other)).collect();
        // A random start makes it unlikely that a pod inherits what an earlier one left in a shared directory.
        let start = fastrand::u32(..USER_IDS);
        let id = (0..USER_IDS).map(|step| self.first + (start + step) % USER_IDS).find(|id| !taken.contains(id));
        let id = id.ok_or_else(|| FileError::Invalid("every user id for pods is taken".into()))?;
        make_dirs(self.dirs.pod(pod)?.path())?;
        let record = record(pod)?;
        symlink(id.to_string(), &record).during("create", &record).map(|()| id)
    }
}
