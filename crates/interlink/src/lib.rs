//! The backend that hands whole pods to interLink, whose plugins run them on Slurm, HTCondor and elsewhere.
//!
//! It speaks to an interLink API server, or straight to a plugin. A plugin makes a new job for every create, and cannot
//! list its jobs. So nothing is ever sent twice from here, and a pod is called gone only if it was never sent.

mod client;
mod node;
mod offer;
mod poll;
mod provider;
mod report;
mod settings;
mod submission;
mod tls;

use std::collections::BTreeMap;

use ferrolet_backend::{Notifier, PodUid, api::Taint};
use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::settings::{InterlinkSettings, Mode, SettingsError};
use self::{client::Client, node::Link, provider::Memory};

/// The reason of a pod that can never be submitted.
const REFUSED: &str = "ProviderFailed";

/// A [`PodProvider`](ferrolet_backend::PodProvider) over interLink.
pub struct Interlink {
    settings: InterlinkSettings,
    client: Client,
    link: Mutex<Link>,
    taints: watch::Sender<Vec<Taint>>,
    memory: Mutex<BTreeMap<PodUid, Memory>>,
    notifier: Mutex<Option<Notifier>>,
}

impl Interlink {
    /// Checks the settings and reads any certificates, blocking. It makes no call.
    pub fn new(settings: InterlinkSettings) -> Result<Self, SettingsError> {
        Ok(Self {
            client: Client::new(&settings)?,
            settings,
            link: Mutex::default(),
            taints: watch::Sender::default(),
            memory: Mutex::default(),
            notifier: Mutex::default(),
        })
    }

    /// The taints that the plugin asks for, as of its latest ping. A description's taints count only when the Node is
    /// made, so it is for the caller to put later changes on the Node.
    pub fn taints(&self) -> watch::Receiver<Vec<Taint>> {
        self.taints.subscribe()
    }
}
