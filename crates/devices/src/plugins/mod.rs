//! Device plugins: what they offer, and what the node says of it.

mod allocating;
mod books;
mod checkpoint;
mod following;
mod metrics;

use std::{
    collections::BTreeMap,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ferrolet_backend::{ApiQuantity, Error, NodeDescription, PodUid, Result, Timestamp, api::Pod};
use ferrolet_formats::names::qualified_name;
use ferrolet_rules::resources::Bound;
use ferrolet_storage::{FileError, list_dir, read_or_set_aside};
use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) use self::books::Located;
use self::{
    books::{Books, Presence},
    following::Link,
};
use crate::{node::Node, state_file::StateFile};

/// How long a plugin that has gone is expected back.
const GRACE: Duration = Duration::from_secs(300);
/// How far this machine's clock may be ahead of the API server's.
const CLOCK_SKEW: Duration = Duration::from_secs(60);
/// The reason that a waiting pod shows.
const WAITING: &str = "WaitingForDevices";

pub(crate) struct DevicePlugins {
    directory: PathBuf,
    node: Arc<Node>,
    file: StateFile,
    books: Mutex<Books>,
    links: Mutex<BTreeMap<String, Link>>,
    /// How many healthy devices of each resource the node was last told of.
    described: Mutex<BTreeMap<String, usize>>,
    opened: Timestamp,
    /// After the loss of the checkpoint, any extended resource may be that of a plugin which is not back yet.
    unsure_until: Option<Instant>,
    /// No agent has served from this disk. A checkpoint is then lost only if the Node is older than the disk.
    blank: bool,
}

impl DevicePlugins {
    pub fn open(directory: PathBuf, node: Arc<Node>) -> Result<Arc<Self>, FileError> {
        let path = directory.join(checkpoint::FILE);
        let sockets = sockets(&directory)?;
        let had_plugins = path.exists() || sockets.iter().any(|socket| !socket.ends_with(crate::SOCKET));
        let blank = !had_plugins && sockets.is_empty();
        let books = read_or_set_aside(&path, checkpoint::decode)?;
        Ok(Arc::new(Self {
            directory,
            node,
            file: StateFile::new(path),
            unsure_until: (blank || had_plugins && books.is_none()).then(|| Instant::now() + GRACE),
            blank,
            books: books.unwrap_or_default().into(),
            links: Mutex::default(),
            described: Mutex::default(),
            opened: Timestamp::now(),
        }))
    }

    /// A resource that has gone stays, as zero: one that the Node does not list is not limited at all.
    pub fn describe(&self, description: &mut NodeDescription) {
        for (name, resource) in &self.books.lock().resources {
            let (all, healthy) = (resource.devices.len(), resource.healthy().count());
            description.capacity.insert(name.clone(), ApiQuantity(all.to_string()));
            description.unhealthy.insert(name.clone(), ApiQuantity((all - healthy).to_string()));
            self.described.lock().insert(name.clone(), healthy);
        }
    }

    /// The node would reject the pod for want of devices that are only late.
    pub fn admit(&self, pod: &Pod) -> Result<()> {
        let books = self.books.lock();
        if books.resources.is_empty() && self.unsure_until.is_none() {
            return Ok(());
        }
        let is_late = |name: &str| match books.resources.get(name) {
            None => self.may_be_a_device(name),
            Some(resource) => {
                let described = self.described.lock().get(name).copied();
                resource.presence == Presence::Awaited || described < Some(resource.healthy().count())
            }
        };
        let mut wanted = Bound::Limit.of_pod(pod).into_iter().filter(|(_, count)| *count > 0);
        wanted.find(|(name, _)| is_late(name)).map_or(Ok(()), |(name, _)| Err(self.wait_for_plugin(&name)))
    }

    pub fn pods(&self) -> Vec<PodUid> {
        self.books.lock().grants.iter().map(|grant| grant.pod.clone()).collect()
    }

    /// The devices that a container holds, by resource.
    pub fn held_by(&self, pod: &str, container: &str) -> Vec<(String, Located)> {
        let books = self.books.lock();
        let held = books.grants.iter().filter(|grant| grant.is_for(pod, container) && grant.allocation().is_some());
        held.map(|grant| (grant.resource.clone(), grant.devices.clone())).collect()
    }

    /// The healthy devices, held or not, by resource.
    pub fn allocatable(&self) -> Vec<(String, Located)> {
        let books = self.books.lock();
        let located = |(id, device): (&String, &books::Device)| (id.clone(), device.nodes);
        books.resources.iter().map(|(name, all)| (name.clone(), all.healthy().map(located).collect())).collect()
    }

    fn may_be_a_device(&self, unknown_resource: &str) -> bool {
        let is_older = |created: Timestamp| created.checked_add(CLOCK_SKEW).is_ok_and(|latest| latest < self.opened);
        self.unsure_until.is_some_and(|until| Instant::now() < until)
            && is_extended_resource(unknown_resource)
            && (!self.blank || self.node.created().is_some_and(is_older))
    }

    fn wait_for_plugin(&self, resource: &str) -> Error {
        self.node.wait(WAITING, format!("waiting for the device plugin of {resource}"))
    }

    async fn save(&self) -> Result<(), FileError> {
        self.file.save(&|| checkpoint::encode(&self.books.lock())).await
    }

    /// For changes whose loss grants nothing twice, so that a full disk keeps no pod from being removed.
    async fn try_to_save(&self) {
        if let Err(error) = self.save().await {
            tracing::warn!(%error, "the record of devices is out of date");
        }
    }
}

fn sockets(directory: &Path) -> Result<Vec<PathBuf>, FileError> {
    let paths = list_dir(directory)?.into_iter().map(|name| directory.join(name));
    Ok(paths.filter(|path| path.metadata().is_ok_and(|file| file.file_type().is_socket())).collect())
}

/// As `IsExtendedResourceName`.
fn is_extended_resource(name: &str) -> bool {
    let foreign = name.contains('/') && !name.contains("kubernetes.io/") && !name.starts_with("requests.");
    foreign && qualified_name(&format!("requests.{name}")).is_ok()
}
