//! The content of one volume over time.

use std::{
    collections::BTreeSet,
    future::pending,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use ferrolet_backend::{
    Error, PodExt, ResourceList, Result, VolumeContent,
    api::{Pod, Volume},
};
use futures_util::future::{join, join_all};
use tokio::sync::watch;

use crate::{
    NO_API_SERVER, References, Resolver, claim,
    downward::NodeLimits,
    migration,
    projection::{Projection, downward_text},
    token::{self, TokenSlot},
};

/// Says what a volume holds, and when that changes. It keeps tokens and watches, but no copy of the files.
pub struct VolumeFeed {
    resolver: Resolver,
    pod: watch::Receiver<Arc<Pod>>,
    name: Box<str>,
    node: NodeLimits,
    references: References,
    tokens: Box<[TokenSlot]>,
    /// The digest of the downward API files as last given, if any of them can change.
    fields: Option<u64>,
}

impl VolumeFeed {
    pub(crate) fn new(
        resolver: Resolver,
        pod: watch::Receiver<Arc<Pod>>,
        name: &str,
        allocatable: &ResourceList,
    ) -> Self {
        let (latest, node) = (pod.borrow().clone(), NodeLimits::of(allocatable));
        let projection = find(&latest, name).and_then(Projection::of);
        let references = resolver.open(&latest, &mut projection.iter().flat_map(Projection::sources));
        let tokens = projection.iter().flat_map(Projection::tokens).map(|_| TokenSlot::default()).collect();
        Self { resolver, pod, name: name.into(), node, references, tokens, fields: digest(&latest, name, node) }
    }

    /// What the volume should hold now. It is safe to cancel.
    pub async fn current(&mut self) -> Result<VolumeContent> {
        let pod = self.pod.borrow().clone();
        self.fields = digest(&pod, &self.name, self.node);
        let volume =
            find(&pod, &self.name).ok_or_else(|| Error::failed(format!("the pod has no volume {}", self.name)))?;
        let shared = &self.resolver.0;
        let client = shared.cluster.as_ref().map(|cluster| &cluster.client).ok_or(NO_API_SERVER);
        if let Some(name) = claim::name(&pod, volume) {
            let persistent = Box::pin(claim::resolve(client.map_err(Error::failed)?, &pod, volume, &name)).await?;
            return Ok(VolumeContent::Claimed(Arc::new(persistent)));
        }
        let Some(projection) = Projection::of(volume) else {
            let disk = migration::inline(volume, pod.namespace())?;
            return Ok(disk.map_or(VolumeContent::Declared, |disk| VolumeContent::Claimed(Arc::new(disk))));
        };

        let lifetime = shared.settings.token_lifetime.and_then(|lifetime| lifetime.as_secs().try_into().ok());
        let mut tokens = Vec::new();
        for (slot, wanted) in self.tokens.iter_mut().zip(projection.tokens()) {
            let (audience, seconds) = (wanted.audience.as_deref(), lifetime.or(wanted.expiration_seconds));
            tokens.push(slot.current(client.map_err(Error::failed)?, &pod, audience, seconds));
        }
        let (found, tokens) = join(self.references.fetch_all(), join_all(tokens)).await;
        let tokens: Vec<_> = tokens.into_iter().collect::<Result<_, _>>().map_err(Error::failed)?;
        projection.files(&pod, self.node, &found.map_err(Error::failed)?, &tokens).map(VolumeContent::Files)
    }

    /// Waits until [`current`](Self::current) may have something new: a source changed, or a token is due. It is safe to
    /// cancel. Claims are not watched, so a failure to resolve one must be retried by the caller.
    pub async fn changed(&mut self) {
        let fields_changed = async {
            while self.fields.is_some() && self.pod.changed().await.is_ok() {
                let fields = digest(&self.pod.borrow_and_update(), &self.name, self.node);
                if std::mem::replace(&mut self.fields, fields) != fields {
                    return;
                }
            }
            pending().await
        };
        tokio::select! {
            () = self.references.changed() => {}
            () = token::any_due(&self.tokens, self.resolver.0.epoch) => {}
            () = fields_changed => {}
        }
    }

    /// Whether [`changed`](Self::changed) can ever return.
    pub fn is_live(&self) -> bool {
        !self.references.is_empty() || !self.tokens.is_empty() || self.fields.is_some()
    }
}

fn find<'a>(pod: &'a Pod, name: &str) -> Option<&'a Volume> {
    pod.volumes().iter().find(|volume| volume.name == name)
}

fn digest(pod: &Pod, name: &str, node: NodeLimits) -> Option<u64> {
    let mut hasher = None;
    // Any number of files may hold one large field.
    let mut seen = BTreeSet::new();
    let projection = Projection::of(find(pod, name)?)?;
    for item in
        projection.changing_fields().filter(|it| it.field_ref.as_ref().is_none_or(|at| seen.insert(&at.field_path)))
    {
        downward_text(pod, item, node).hash(hasher.get_or_insert_with(DefaultHasher::new));
    }
    hasher.map(|hasher| hasher.finish())
}
