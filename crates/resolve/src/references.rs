//! Open watches on the ConfigMaps and Secrets that something depends on.

use std::{collections::BTreeSet, future::pending};

use ferrolet_api::{Objects, Tracked};
use ferrolet_backend::api::{ConfigMap, Secret};
use futures_util::{FutureExt, future::select_all};

use crate::{
    GivenObjects, NO_API_SERVER,
    source::{Found, Kind, Object, Source},
};

/// Keeps a set of ConfigMaps and Secrets current for as long as it lives.
#[derive(Default)]
pub struct References(Box<[(Box<str>, Watched)]>);

enum Watched {
    ConfigMap(Tracked<ConfigMap>),
    Secret(Tracked<Secret>),
    Given(Option<Object>),
    /// The node has no API server.
    Unreachable,
}

impl Watched {
    async fn get(&self) -> Result<Option<Object>, String> {
        let object = match self {
            Self::ConfigMap(map) => map.get().await.map(|map| map.map(Object::ConfigMap)),
            Self::Secret(secret) => secret.get().await.map(|secret| secret.map(Object::Secret)),
            Self::Given(object) => Ok(object.clone()),
            Self::Unreachable => return Err(NO_API_SERVER.into()),
        };
        object.map_err(|error| error.to_string())
    }

    async fn changed(&mut self) {
        match self {
            Self::ConfigMap(map) => map.changed().await,
            Self::Secret(secret) => secret.changed().await,
            Self::Given(_) | Self::Unreachable => pending().await,
        }
    }
}

impl References {
    /// All reads begin here, side by side.
    pub(crate) fn open(
        objects: Option<&Objects>,
        given: Option<&GivenObjects>,
        namespace: &str,
        sources: &mut dyn Iterator<Item = Source<'_>>,
    ) -> Self {
        let distinct: BTreeSet<_> = sources.map(|source| (source.kind, source.name)).collect();
        let watch = |kind, name| match (objects, kind) {
            (Some(objects), Kind::ConfigMap) => Watched::ConfigMap(objects.config_map(namespace, name)),
            (Some(objects), Kind::Secret) => Watched::Secret(objects.secret(namespace, name)),
            (None, _) => given.map_or(Watched::Unreachable, |given| Watched::Given(given.get(kind, namespace, name))),
        };
        Self(distinct.into_iter().map(|(kind, name)| (name.into(), watch(kind, name))).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Waits until one of the objects is first read, appears, changes or goes. It is safe to cancel.
    pub async fn changed(&mut self) {
        if self.is_empty() {
            return pending().await;
        }
        select_all(self.0.iter_mut().map(|(_, watched)| Box::pin(watched.changed()))).await;
    }

    /// The objects as they are now, and an error for each that cannot be read. What this has seen is no longer a change.
    pub(crate) async fn fetch(&mut self) -> (Found, Vec<String>) {
        let (mut found, mut errors) = (Found::default(), Vec::new());
        for (name, watched) in &mut self.0 {
            // The first read counts as a change, so wait for it, pass over it, and only then take the value.
            let _ = watched.get().await;
            watched.changed().now_or_never();
            match watched.get().await {
                Ok(Some(object)) => found.insert(name, object),
                Ok(None) => {}
                Err(error) => errors.push(format!("cannot read \"{name}\": {error}")),
            }
        }
        (found, errors)
    }

    /// As [`fetch`](Self::fetch), where every object is needed.
    pub(crate) async fn fetch_all(&mut self) -> Result<Found, String> {
        let (found, errors) = self.fetch().await;
        errors.into_iter().next().map_or(Ok(found), Err)
    }
}
