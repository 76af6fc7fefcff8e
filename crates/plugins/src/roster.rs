//! The registered plugins of one type, for a handler to keep.

use std::sync::Arc;

use tokio::sync::watch;

use crate::Plugin;

/// A value for each registered plugin. Of several with one name, the latest that is still there is used.
pub struct Roster<T>(watch::Sender<Vec<(Arc<Plugin>, T)>>);

impl<T> Default for Roster<T> {
    fn default() -> Self {
        Self(watch::Sender::default())
    }
}

impl<T: Clone> Roster<T> {
    /// Adds a plugin.
    pub fn add(&self, plugin: &Arc<Plugin>, value: T) {
        self.0.send_modify(|all| all.push((plugin.clone(), value)));
    }

    /// Removes a plugin, and no other of its name.
    pub fn remove(&self, plugin: &Arc<Plugin>) {
        self.0.send_modify(|all| all.retain(|(other, _)| !Arc::ptr_eq(other, plugin)));
    }

    /// The value of the plugin that is used for `name`.
    pub fn get(&self, name: &str) -> Option<T> {
        self.0.borrow().iter().rfind(|(plugin, _)| plugin.name == name).map(|(_, value)| value.clone())
    }

    /// Waits until there is a plugin for `name`.
    pub async fn wait(&self, name: &str) -> T {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(value) = self.get(name) {
                return value;
            }
            // The sender is `self`, so this cannot fail.
            changes.changed().await.ok();
        }
    }

    /// Follows all plugins, oldest first.
    pub fn subscribe(&self) -> watch::Receiver<Vec<(Arc<Plugin>, T)>> {
        self.0.subscribe()
    }
}
