//! The pods' network. Its configuration is read anew for each use, which costs less than keeping a watch on it.

use std::{fs, io, io::Write, net::IpAddr, path::Path, sync::Arc, time::Duration};

use ferrolet_cri::api::PodSandboxConfig;
use ferrolet_storage::{During, blocking, if_present};
use futures_util::StreamExt;
use inotify::{EventStream, Inotify, WatchMask};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

use crate::{
    Error, Result, Settings,
    attachment::{self, Attachment},
    capabilities,
    config::{Plugin, type_of, wants},
    namespaces::is_pinned,
    plugin,
};

/// Between looks, if the kernel has no watch to spare.
const POLL: Duration = Duration::from_secs(1);

/// Puts pods into the node's network and takes them out.
#[derive(Debug)]
pub struct Network {
    settings: Arc<Settings>,
    pod_cidrs: Mutex<String>,
    new_cidrs: Notify,
    /// What the last check found wrong.
    problem: Mutex<Option<String>>,
}

impl Network {
    /// Reads nothing yet.
    pub fn new(settings: Settings) -> Self {
        let (pod_cidrs, new_cidrs, problem) = Default::default();
        Self { settings: Arc::new(settings), pod_cidrs, new_cidrs, problem }
    }

    /// Sets the node's ranges, joined by commas, for plugins that ask for `ipRanges`.
    pub fn set_pod_cidr(&self, cidrs: &str) {
        *self.pod_cidrs.lock() = cidrs.into();
        self.new_cidrs.notify_waiters();
    }

    /// Whether pods can be given a network.
    pub async fn check(&self) -> Result<()> {
        let outcome = self.chain().await.map(drop);
        *self.problem.lock() = outcome.as_ref().err().map(Error::to_string);
        outcome
    }

    /// Returns once a check has another outcome than the last.
    pub async fn changed(&self) {
        let known = self.problem.lock().clone();
        loop {
            let (events, new_cidrs) = (self.watch(), self.new_cidrs.notified());
            if self.check().await.err().map(|error| error.to_string()) != known {
                return;
            }
            match events {
                Ok(mut events) => tokio::select! {
                    _ = events.next() => {}
                    () = new_cidrs => {}
                },
                Err(_) => tokio::time::sleep(POLL).await,
            }
        }
    }

    /// Connects a pinned network, and returns the pod's addresses. If this fails or is cut short, call [`Self::del`].
    pub async fn add(
        &self,
        id: &str,
        network: &Path,
        sandbox: &PodSandboxConfig,
        record: &Path,
    ) -> Result<Vec<IpAddr>> {
        let chain = self.chain().await?;
        let attachment = Attachment {
            format: attachment::FORMAT,
            id: id.into(),
            network: network.into(),
            arguments: capabilities::identity(id, sandbox),
            chain: capabilities::apply(chain, sandbox, &self.pod_cidrs.lock())?,
        };
        let path = record.to_owned();
        let (mut file, attachment) = blocking(move || attachment.begin(&path).map(|file| (file, attachment))).await?;
        let (mut result, mut addresses) = (None, Vec::new());
        for plugin in &attachment.chain {
            let answer = plugin::call(&self.settings, "ADD", &attachment, plugin, result.as_ref()).await?;
            addresses = attachment::addresses(&answer);
            result = Some(answer);
        }
        if addresses.is_empty() {
            let plugin = attachment.chain.last().map(type_of).unwrap_or_default().into();
            let cause = "the result has no address for eth0".into();
            return Err(Error::Plugin { plugin, command: "ADD", cause, passing: false });
        }
        let line = format!("{}\n", result.unwrap_or_default());
        blocking(move || file.write_all(line.as_bytes())).await.during("write", record)?;
        Ok(addresses)
    }

    /// Undoes all that [`Self::add`] did, and removes the record.
    pub async fn del(&self, record: &Path) -> Result<()> {
        let path = record.to_owned();
        if let Some((mut attachment, result)) = blocking(move || Attachment::read(&path)).await? {
            if !is_pinned(&attachment.network) {
                attachment.network.clear();
            }
            for plugin in attachment.chain.iter().rev() {
                let previous = result.as_ref().filter(|_| takes_result_on_delete(plugin));
                match plugin::call(&self.settings, "DEL", &attachment, plugin, previous).await {
                    // An addition that was cut short may have reserved an address, which only this call frees.
                    Err(error @ Error::Plugin { passing: true, .. }) => return Err(error),
                    // A configuration that could not add the pod may never be able to delete it.
                    Err(error) if result.is_none() => tracing::warn!(%error, "Could not undo a failed network setup"),
                    outcome => drop(outcome?),
                }
            }
        }
        let path = record.to_owned();
        blocking(move || if_present(fs::remove_file(path))).await.during("remove", record)?;
        Ok(())
    }

    async fn chain(&self) -> Result<Vec<Plugin>> {
        let settings = self.settings.clone();
        let chain = blocking(move || settings.load()).await.map_err(Error::NotReady)?;
        if self.pod_cidrs.lock().is_empty() && chain.iter().any(needs_pod_cidr) {
            return Err(Error::NotReady(
                "the network takes its addresses from a pod CIDR, and the node has none".into(),
            ));
        }
        Ok(chain)
    }

    /// A directory that does not exist yet is waited for at its nearest ancestor.
    fn watch(&self) -> io::Result<EventStream<[u8; 512]>> {
        let inotify = Inotify::init()?;
        let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::CLOSE_WRITE;
        for directory in self.settings.plugin_dirs.iter().chain([&self.settings.config_dir]) {
            let watched =
                directory.ancestors().find_map(|path| if_present(inotify.watches().add(path, mask)).transpose());
            watched.transpose()?;
        }
        inotify.into_event_stream([0; 512])
    }
}

fn needs_pod_cidr(plugin: &Plugin) -> bool {
    let has_ranges = |ipam: &Value| ipam.get("ranges").or(ipam.get("subnet")).is_some();
    wants(plugin, "ipRanges")
        && plugin.get("ipam").is_some_and(|ipam| ipam["type"] == "host-local" && !has_ranges(ipam))
}

fn takes_result_on_delete(plugin: &Plugin) -> bool {
    plugin.get("cniVersion").and_then(Value::as_str).is_some_and(|version| version >= "0.4.0")
}
