//! Finds the plugins that put a socket under `plugins_registry`, and hands each to the [`Handler`] for its type.
//!
//! One task follows the directory, woken by inotify alone. Each socket has a task of its own, so a plugin that hangs
//! delays no other.

mod registration;
mod roster;
#[cfg(test)]
mod tests;
mod watcher;

use std::{path::Path, sync::Arc};

use ferrolet_backend::{Result, async_trait};
use ferrolet_grpc::Socket;
use ferrolet_storage::FileError;
pub use roster::Roster;

/// The registration protocol.
#[expect(missing_docs, reason = "generated")]
pub mod api {
    include!(concat!(env!("OUT_DIR"), "/pluginregistration.rs"));

    ferrolet_grpc::calls! {
        "pluginregistration.Registration" {
            GetInfo(InfoRequest) -> PluginInfo;
            NotifyRegistrationStatus(RegistrationStatus) -> Empty;
        }
    }
}

/// What one registration socket says of its plugin. During an upgrade, two may have one name.
#[derive(Debug, PartialEq, Eq)]
pub struct Plugin {
    /// The driver's or resource's name, unchecked.
    pub name: String,
    /// Where its service listens.
    pub endpoint: Socket,
    /// The versions or services that it offers.
    pub versions: Vec<String>,
}

/// Takes the plugins of one type. Calls for one socket come in order and run to their end; those for different sockets
/// overlap.
#[async_trait]
pub trait Handler: Send + Sync + 'static {
    /// Checks a plugin and starts to use it. An error is told to the plugin, which is tried again later.
    async fn register(&self, plugin: &Arc<Plugin>) -> Result<()>;

    /// Stops using a plugin that was registered, whose socket has gone or been replaced.
    async fn deregister(&self, plugin: &Arc<Plugin>);
}

/// A handler for each type of plugin.
#[derive(Default)]
pub struct Registry {
    handlers: Vec<(&'static str, Arc<dyn Handler>)>,
}

impl Registry {
    /// Adds the handler for `CSIPlugin`, `DevicePlugin` or `DRAPlugin`.
    pub fn handle(&mut self, kind: &'static str, handler: Arc<dyn Handler>) {
        self.handlers.push((kind, handler));
    }

    /// Makes `plugins_registry` and `plugins` under the agent's root directory, which blocks. The future follows the
    /// first for ever.
    pub fn watch(self, root: &Path) -> Result<impl Future<Output = ()> + use<>, FileError> {
        ferrolet_storage::make_dirs(&root.join("plugins"))?;
        Ok(watcher::Watcher::new(root.join("plugins_registry"), self)?.run())
    }
}
