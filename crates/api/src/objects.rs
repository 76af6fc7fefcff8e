//! ConfigMaps and Secrets, each watched by name for as long as some pod uses it. A node may read no others.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::sleep};

use crate::{Change, Client, Error, path, watch::Changes};

/// How long a watch outlives its last user. Every pod mounts `kube-root-ca.crt`, and the next one often follows at once.
const LINGER: Duration = Duration::from_secs(30);

/// The watched ConfigMaps and Secrets. Users of one object share one watch and one copy.
#[derive(Clone)]
pub struct Objects(Arc<Shared>);

pub(crate) struct Shared {
    client: Client,
    config_maps: Table<ConfigMap>,
    secrets: Table<Secret>,
}

/// A sender's count of receivers is its object's count of users.
type Table<T> = Mutex<HashMap<Key, watch::Sender<State<T>>>>;
/// A namespace and a name.
type Key = (String, String);

#[derive(PartialEq)]
enum State<T> {
    Loading,
    Failing(Error),
    Loaded(Option<Arc<T>>),
}

trait Kind: DeserializeOwned + PartialEq + Send + Sync + 'static {
    const RESOURCE: &str;
    fn table(shared: &Shared) -> &Table<Self>;
    fn is_immutable(&self) -> bool;
}

impl Kind for ConfigMap {
    const RESOURCE: &str = "configmaps";

    fn table(shared: &Shared) -> &Table<Self> {
        &shared.config_maps
    }

    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl Kind for Secret {
    const RESOURCE: &str = "secrets";

    fn table(shared: &Shared) -> &Table<Self> {
        &shared.secrets
    }

    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl Objects {
    /// The objects that the clones of `client` follow. Nothing is watched until it is asked for.
    pub fn new(client: Client) -> Self {
        let make = |client| Shared { client, config_maps: Table::default(), secrets: Table::default() };
        Self(client.cache(|caches| &mut caches.objects, make))
    }

    /// Starts to follow a ConfigMap, or joins those who already do.
    pub fn config_map(&self, namespace: &str, name: &str) -> Tracked<ConfigMap> {
        self.track((namespace.to_owned(), name.to_owned()))
    }

    /// Starts to follow a Secret, or joins those who already do.
    pub fn secret(&self, namespace: &str, name: &str) -> Tracked<Secret> {
        self.track((namespace.to_owned(), name.to_owned()))
    }

    fn track<T: Kind>(&self, key: Key) -> Tracked<T> {
        let mut table = T::table(&self.0).lock();
        let mut earlier = None;
        if let Some(sender) = table.get(&key) {
            match &*sender.borrow() {
                // Nothing watches an immutable object, and it may since have been deleted and made anew.
                State::Loaded(Some(object)) if object.is_immutable() => earlier = Some(object.clone()),
                _ => return Tracked(sender.subscribe()),
            }
        }
        let (sender, receiver) = watch::channel(State::Loading);
        table.insert(key.clone(), sender.clone());
        tokio::spawn(Follower { shared: self.0.clone(), key, sender }.run(earlier));
        Tracked(receiver)
    }
}

/// The task behind one entry of a table.
struct Follower<T> {
    shared: Arc<Shared>,
    key: Key,
    sender: watch::Sender<State<T>>,
}

impl<T: Kind> Follower<T> {
    async fn run(self, earlier: Option<Arc<T>>) {
        tokio::select! {
            () = self.leave_when_unused() => {}
            () = self.follow(earlier) => self.leave_when_unused().await,
        }
    }

    /// Returns once the object can no longer change. If it equals `earlier`, that copy is shared. In an outage that
    /// copy stands in, so that a container can restart without the server.
    async fn follow(&self, mut earlier: Option<Arc<T>>) {
        let (namespace, name) = &self.key;
        let collection = path::core_collection(T::RESOURCE, Some(namespace));
        let selector = path::field_is("metadata.name", name);
        let mut changes = Changes::<T>::new(&self.shared.client, &collection, &selector, |j| serde_json::from_slice(j));
        loop {
            let unreadable = |error: &str| Error::BadReply(format!("{} {namespace}/{name}: {error}", T::RESOURCE));
            let news = changes.next().await.and_then(|change| match change {
                Change::Listed(mut objects) => Ok(objects.pop()),
                Change::Applied(object) => Ok(Some(object)),
                Change::Deleted(_) => Ok(None),
                Change::Unreadable(object) => Err(unreadable(&object.error)),
                Change::PartlyListed { unreadable: objects, .. } => {
                    Err(unreadable(objects.first().map_or("", |object| &object.error)))
                }
            });
            let settled = matches!(&news, Ok(Some(object)) if object.is_immutable());
            let share = |object: T| earlier.take().filter(|copy| **copy == object).unwrap_or_else(|| Arc::new(object));
            self.publish(match news.map(|object| object.map(share)) {
                Ok(object) => State::Loaded(object),
                Err(error) if error.is_transient() && earlier.is_some() => State::Loaded(earlier.clone()),
                Err(error) => State::Failing(error),
            });
            if settled {
                return;
            }
        }
    }

    fn publish(&self, next: State<T>) {
        self.sender.send_if_modified(|state| {
            let keep = *state == next || matches!((&*state, &next), (State::Loaded(_), State::Failing(_)));
            if !keep {
                *state = next;
            }
            !keep
        });
    }

    async fn leave_when_unused(&self) {
        loop {
            self.sender.closed().await;
            let worth_keeping = matches!(&*self.sender.borrow(), State::Loaded(Some(object)) if !object.is_immutable());
            if worth_keeping {
                sleep(LINGER).await;
            }
            let mut table = T::table(&self.shared).lock();
            if self.sender.is_closed() {
                table.retain(|_, sender| !sender.same_channel(&self.sender));
                return;
            }
        }
    }
}

/// One object, kept current for as long as this or a clone of it lives.
pub struct Tracked<T>(watch::Receiver<State<T>>);

impl<T> Clone for Tracked<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Tracked<T> {
    /// The object, or None if it does not exist. Waits for the first read.
    ///
    /// Fails only while no read has ever succeeded, and not before the first few have been retried. Afterwards an outage
    /// leaves the last copy in place.
    pub async fn get(&self) -> Result<Option<Arc<T>>, Error> {
        let mut waiter = self.clone();
        loop {
            match &*waiter.0.borrow_and_update() {
                State::Loading => {}
                State::Failing(error) => return Err(error.clone()),
                State::Loaded(object) => return Ok(object.clone()),
            }
            waiter.changed().await;
        }
    }

    /// Waits until [`get`](Self::get) has a different answer than when this last returned, or than when this value was made.
    /// The first read counts as a change.
    pub async fn changed(&mut self) {
        // The sender outlives its receivers, unless the runtime is shutting down.
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}
