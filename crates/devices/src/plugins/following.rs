//! Registering plugins, and following each one's list of devices. A resource has one task, which a later registration
//! replaces.

use std::{fs, sync::Arc, time::Duration};

use ferrolet_backend::{Error, Result, async_trait};
use ferrolet_grpc::{CallError, Router, Socket, Status};
use ferrolet_plugins::{Handler, Plugin};
use ferrolet_storage::{During, FileError, if_present};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{DevicePlugins, GRACE, books, is_extended_resource, metrics::Tally, sockets};
use crate::api::device_plugin::*;

/// How long a plugin that registers has to begin answering.
const GREETING_LIMIT: Duration = Duration::from_secs(10);
const GREETING_PAUSE: Duration = Duration::from_millis(100);
const MOST_RESOURCES: usize = 4096;

/// The way to one resource's plugin.
#[derive(Default)]
pub(super) struct Link {
    /// The last to register, which may have gone since.
    pub plugin: Option<(Arc<Plugin>, Options)>,
    /// Allocations take turns, as plugins expect.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    pub tally: Tally,
    task: Option<AbortOnDropHandle<()>>,
}

/// Takes the plugins that come through the registry of all plugins.
struct Registrar(Arc<DevicePlugins>);

#[async_trait]
impl Handler for Registrar {
    async fn register(&self, plugin: &Arc<Plugin>) -> Result<()> {
        self.0.register(plugin.clone()).await
    }

    async fn deregister(&self, plugin: &Arc<Plugin>) {
        let is_it = |link: &Link| link.plugin.as_ref().is_some_and(|(current, _)| Arc::ptr_eq(current, plugin));
        if self.0.links.lock().get(&plugin.name).is_some_and(is_it) {
            self.0.attend(&plugin.name, None);
        }
    }
}

impl DevicePlugins {
    /// Serves the registration socket. Plugins register again when they see their own socket go, or that one come.
    pub fn serve(self: &Arc<Self>) -> Result<Arc<dyn Handler>, FileError> {
        for path in sockets(&self.directory)? {
            if_present(fs::remove_file(&path)).during("remove", &path)?;
        }
        let recalled: Vec<_> = self.books.lock().resources.keys().cloned().collect();
        recalled.iter().for_each(|resource| self.attend(resource, None));
        let plugins = self.clone();
        crate::listen(&self.directory, Router::default().unary(move |request| plugins.clone().answer(request)))?;
        Ok(Arc::new(Registrar(self.clone())))
    }

    async fn answer(self: Arc<Self>, request: RegisterRequest) -> Result<Empty, Status> {
        let RegisterRequest { version, endpoint, resource_name: name } = request;
        let outcome = if endpoint.split('/').any(|part| part == "..") {
            Err(Error::failed(format!("the endpoint {endpoint:?} is not in {}", self.directory.display())))
        } else {
            let endpoint = Socket::new(&format!("{}/{endpoint}", self.directory.display()));
            self.register(Arc::new(Plugin { name: name.clone(), endpoint, versions: vec![version] })).await
        };
        match outcome.map_err(|error| error.to_string()) {
            Ok(()) => tracing::info!(resource = name, endpoint, "registered a device plugin"),
            Err(error) => {
                tracing::warn!(resource = name, endpoint, error, "cannot register a device plugin");
                return Err(Status::unknown(error));
            }
        }
        Ok(Empty {})
    }

    async fn register(self: &Arc<Self>, plugin: Arc<Plugin>) -> Result<()> {
        let Plugin { name, endpoint, versions } = &*plugin;
        if !versions.iter().any(|version| version == VERSION) {
            return Err(Error::failed(format!("the versions {versions:?} are not supported; {VERSION} is")));
        }
        if !is_extended_resource(name) {
            return Err(Error::failed(format!("{name:?} is not the name of an extended resource")));
        }
        let options = greet(endpoint).await?;
        let mut links = self.links.lock();
        if links.len() >= MOST_RESOURCES && !links.contains_key(name) {
            return Err(Error::failed(format!("a node takes at most {MOST_RESOURCES} resources")));
        }
        let link = links.entry(name.clone()).or_default();
        link.plugin = Some((plugin.clone(), options));
        link.tally.registered();
        drop(links);
        self.attend(name, Some(endpoint.clone()));
        Ok(())
    }

    /// Follows the plugin at `socket`, if there is one, and then waits for a successor.
    fn attend(self: &Arc<Self>, resource: &str, socket: Option<Socket>) {
        self.await_plugin(resource);
        let (plugins, name) = (self.clone(), resource.to_owned());
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some(socket) = socket {
                // The plugin is not dialled again: its successor at that path may serve another resource.
                let cause = Box::pin(plugins.follow(&name, &socket)).await.err().map(|error| error.to_string());
                tracing::warn!(resource = name, cause, "a device plugin has gone");
                plugins.await_plugin(&name);
            }
            sleep(GRACE).await;
            plugins.books.lock().give_up_on(&name);
            plugins.node.capacity_changed();
            plugins.try_to_save().await;
        }));
        self.links.lock().entry(resource.into()).or_default().task = Some(task);
    }

    fn await_plugin(&self, resource: &str) {
        self.books.lock().await_plugin(resource);
        self.node.capacity_changed();
    }

    async fn follow(&self, resource: &str, socket: &Socket) -> Result<(), CallError> {
        let begin = async {
            let mut lists = socket.stream(ListAndWatchRequest {}).await?;
            Ok::<_, CallError>((lists.next().await?, lists))
        };
        let silent = |_| CallError::NoAnswer(format!("{socket} lists no devices"));
        let (mut next, mut lists) = timeout(GRACE, begin).await.map_err(silent)??;
        while let Some(list) = next {
            let named = list.devices.into_iter().filter(|device| !device.id.is_empty());
            let devices = named.map(|device| {
                let nodes = device.topology.iter().flat_map(|topology| &topology.nodes).map(|node| node.id).collect();
                (device.id, books::Device { healthy: device.health == HEALTHY, nodes })
            });
            if self.books.lock().list(resource, devices.collect()) {
                self.node.capacity_changed();
                self.node.wake_waiting();
                self.try_to_save().await;
            }
            next = lists.next().await?;
        }
        Ok(())
    }
}

/// Many plugins register just before they listen.
async fn greet(socket: &Socket) -> Result<Options, CallError> {
    let begun = Instant::now();
    loop {
        match socket.call(OptionsRequest {}, GREETING_LIMIT).await {
            Err(CallError::NoAnswer(_)) if begun.elapsed() < GREETING_LIMIT => sleep(GREETING_PAUSE).await,
            outcome => return outcome,
        }
    }
}
