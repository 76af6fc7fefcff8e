//! From a pod's wish to a mount. Waiting can be cut at any point; staging and publishing run to their end.

use std::{pin::pin, sync::Arc, time::Duration};

use ferrolet_api::Subject;
use ferrolet_backend::{Error, Result};
use ferrolet_formats::go_quote;
use ferrolet_grpc::{CallError, Socket};
use ferrolet_resolve::TokenSlot;
use ferrolet_storage::{FsGroup, Turn};
use ferrolet_volumes::{DriverVolume, is_mounted, on_own_thread, skips_matching_root};
use tokio::{sync::Mutex, time::timeout};

use crate::{
    Csi,
    api::{
        Abilities, Ability, CALL_LIMIT, NodePublishVolumeRequest, NodeStageVolumeRequest, VolumeCapability, is_final,
    },
    book::{Form, VolumeId},
    disk::Place,
    selinux,
    spec::{Context, Policy, Spec},
};

/// A driver registers, and a pod's predecessor lets go, within this long unless something is wrong.
const BRIEF_WAIT: Duration = Duration::from_secs(2);
/// An attachment may take this long. A wait is reported again as often.
const LONG_WAIT: Duration = Duration::from_secs(120);

/// All that is settled before a driver is called.
pub struct Order {
    pub spec: Spec,
    pub policy: Policy,
    pub place: Place,
    publish_context: Context,
    /// The SELinux context to mount with.
    label: Option<String>,
    tokens: Mutex<Vec<TokenSlot>>,
}

/// A volume that this agent has published for a pod.
pub(crate) struct Published {
    pub order: Order,
    pub abilities: Abilities,
    /// Empty for a volume that is not staged.
    pub staging: String,
    pub relabel: bool,
    /// The size that needs no more expansion, once that is known.
    pub size: parking_lot::Mutex<Option<i64>>,
}

impl Published {
    pub fn can_grow(&self) -> bool {
        self.order.spec.is_claimed && self.abilities.has(Ability::ExpandVolume)
    }

    pub fn capability(&self) -> VolumeCapability {
        self.order.spec.capability(&self.abilities, self.order.label.as_deref())
    }
}

impl Csi {
    pub(crate) async fn provide(self: Arc<Self>, wanted: DriverVolume<'_>) -> Result<()> {
        let spec = Spec::new(&wanted)?;
        let published = match self.published(&spec.user.pod, &spec.volume) {
            None => {
                let order = self.order(spec).await?;
                let (driver, turn) = (self.driver_for(&order.spec).await, self.turn(&order.spec.id).await);
                let csi = self.clone();
                uncut(turn, Box::pin(async move { csi.mount(order, &driver).await })).await?
            }
            Some(published) if published.order.policy.requires_republish => {
                let (driver, turn) = (self.driver_for(&spec).await, self.turn(&spec.id).await);
                let csi = self.clone();
                let again = async move {
                    driver.call(csi.publish_request(&published).await?, CALL_LIMIT).await?;
                    Ok(published)
                };
                uncut(turn, Box::pin(again)).await?
            }
            Some(published) => published,
        };
        match wanted.persistent.filter(|_| published.can_grow()) {
            Some(persistent) => self.expand(published, persistent).await,
            None => Ok(()),
        }
    }

    /// A driver is given one call for a volume at a time.
    pub(crate) async fn turn(&self, id: &VolumeId) -> Turn {
        self.turns.volume(&id.driver, &id.handle).await
    }

    pub(crate) async fn driver_for(&self, spec: &Spec) -> Socket {
        self.explaining(spec, BRIEF_WAIT, &unregistered(&spec.id), self.drivers.wait(&spec.id.driver)).await
    }

    /// Enters the pod in the book, and waits until the volume is this node's to mount.
    async fn order(&self, spec: Spec) -> Result<Order> {
        let policy = self.policy(&spec.id.driver).await?;
        spec.check(&policy)?;
        let place = self.disk.place(&spec.user, spec.is_block())?;
        let label = if selinux::is_enabled() { selinux::mount_label(&spec, &policy)? } else { None };

        let mut changes = self.book.subscribe();
        let entered = async {
            while !self.book.send_if_modified(|book| book.enter(&spec.id, &spec.user, spec.is_exclusive())) {
                changes.changed().await.ok();
            }
        };
        let taken = "volume uses the ReadWriteOncePod access mode and is already in use by another pod";
        self.explaining(&spec, BRIEF_WAIT, taken, entered).await;

        let mut publish_context = Context::new();
        if spec.needs_attachment(&policy) {
            self.book.send_modify(|book| book.change(&spec.id, |held| held.attached = true));
            let (name, mut usable) = (spec.id.unique_name(), self.usable.subscribe());
            let listed = async { usable.wait_for(|usable| usable.contains(&name)).await.is_ok() };
            self.explaining(&spec, LONG_WAIT, "the volume is not attached to this node yet", listed).await;
            publish_context = self.publish_context(&spec.id).await?;
        }
        let tokens = Mutex::new(policy.token_requests.iter().map(|_| TokenSlot::default()).collect());
        Ok(Order { spec, policy, place, publish_context, label, tokens })
    }

    /// Waits for as long as it takes, and tells the pod why once that is longer than `patience`.
    async fn explaining<T>(&self, spec: &Spec, mut patience: Duration, why: &str, wait: impl Future<Output = T>) -> T {
        let mut wait = pin!(wait);
        loop {
            if let Ok(value) = timeout(patience, &mut wait).await {
                return value;
            }
            self.warn(
                spec,
                "FailedMount",
                format!("MountVolume.SetUp waits for volume {} : {why}", go_quote(&spec.name)),
            );
            patience = LONG_WAIT;
        }
    }

    pub(crate) fn warn(&self, spec: &Spec, reason: &str, message: String) {
        if let Some(recorder) = self.recorder.get() {
            recorder.warning(&Subject::pod(&spec.pod), reason, message);
        }
    }

    async fn mount(&self, order: Order, driver: &Socket) -> Result<Arc<Published>> {
        let abilities = Abilities::of(driver).await?;
        let mut published = Published { order, abilities, staging: String::new(), relabel: false, size: None.into() };
        if published.order.spec.is_block() {
            self.record(&published.order).await?;
        }
        if published.order.spec.id.form != Form::Inline && published.abilities.has(Ability::StageUnstageVolume) {
            published.staging = self.stage(&published, driver).await?;
        }
        published.relabel = self.publish(&published, driver).await?;
        let published = Arc::new(published);
        let spec = &published.order.spec;
        self.published.lock().insert((spec.user.pod.clone(), spec.volume.clone()), published.clone());
        Ok(published)
    }

    async fn record(&self, order: &Order) -> Result<()> {
        let (place, id, label) = (order.place.clone(), order.spec.id.clone(), order.label.clone());
        let (name, node) = (order.spec.name.clone(), self.node_name.clone());
        on_own_thread(move || place.record(&id, &name, &node, label.as_deref())).await
    }

    /// Stages the volume unless this agent has, and says where.
    async fn stage(&self, published: &Published, driver: &Socket) -> Result<String> {
        let Order { spec, publish_context, label, .. } = &published.order;
        let staging = self.disk.staging(&spec.id)?;
        if self.book.borrow().volumes.get(&spec.id).is_some_and(|held| held.staged) {
            return Ok(staging.text());
        }
        let request = NodeStageVolumeRequest {
            volume_id: spec.id.handle.clone(),
            publish_context: publish_context.clone(),
            staging_target_path: staging.text(),
            volume_capability: Some(published.capability()),
            secrets: self.secrets(spec.source.node_stage_secret_ref.as_ref()).await?,
            volume_context: spec.attributes(),
        };
        let (begun, id, label) = (staging.clone(), spec.id.clone(), label.clone());
        let is_first = on_own_thread(move || begun.begin(&id, label.as_deref())).await?;
        if let Err(error) = driver.call(request, CALL_LIMIT).await {
            return Err(abandon("NodeStageVolume", error, is_first, Box::new(move || staging.end())).await);
        }
        self.book.send_modify(|book| book.change(&spec.id, |held| held.staged = true));
        Ok(staging.text())
    }

    /// Publishes the volume and hands it to the pod. Says whether the runtime may relabel it.
    async fn publish(&self, published: &Published, driver: &Socket) -> Result<bool> {
        let Order { spec, policy, place, label, .. } = &published.order;
        let request = self.publish_request(published).await?;
        let before = place.clone();
        let (is_first, was_mounted) =
            on_own_thread(move || Ok((!before.is_begun()?, is_mounted(&before.target).unwrap_or(false)))).await?;
        self.record(&published.order).await?;
        let (begun, place) = (place.clone(), place.clone());
        on_own_thread(move || begun.begin()).await?;
        if let Err(error) = driver.call(request, CALL_LIMIT).await {
            return Err(abandon("NodePublishVolume", error, is_first, Box::new(move || place.clear())).await);
        }

        let group = FsGroup::of(&spec.pod)?.filter(|_| spec.node_applies_group(policy, &published.abilities));
        // A restart of the agent does not walk every volume again.
        let trusts_root = was_mounted || skips_matching_root(&spec.pod);
        let may_relabel = label.is_none() && !spec.read_only;
        on_own_thread(move || {
            if let Some(block) = &place.block {
                return block.hold(&place.target).map(|()| false);
            }
            if !place.has_target()? {
                return Err(Error::failed(format!("the driver left no directory at {}", place.target.display())));
            }
            if let Some(group) = group
                && !(trusts_root && group.owns_root(&place.target)?)
            {
                group.apply(&place.target)?;
            }
            Ok(may_relabel && selinux::is_enabled() && selinux::keeps_labels(&place.target))
        })
        .await
    }

    async fn publish_request(&self, published: &Published) -> Result<NodePublishVolumeRequest> {
        let Order { spec, policy, place, publish_context, tokens, .. } = &published.order;
        let tokens = self.tokens(spec, policy, &mut tokens.lock().await).await?;
        Ok(NodePublishVolumeRequest {
            volume_id: spec.id.handle.clone(),
            publish_context: publish_context.clone(),
            staging_target_path: published.staging.clone(),
            target_path: place.target_text(),
            volume_capability: Some(published.capability()),
            readonly: spec.read_only,
            secrets: self.secrets(spec.source.node_publish_secret_ref.as_ref()).await?,
            volume_context: spec.attributes_with_pod(policy, tokens),
        })
    }
}

pub fn unregistered(id: &VolumeId) -> String {
    format!("driver name {} not found in the list of registered CSI drivers", id.driver)
}

/// Takes back the record of a first try that the driver plainly refused, so that the pod can leave without the driver.
async fn abandon(
    method: &str,
    error: CallError,
    is_first: bool,
    undo: Box<dyn FnOnce() -> Result<()> + Send>,
) -> Error {
    if is_first
        && is_final(&error)
        && let Err(error) = on_own_thread(undo).await
    {
        tracing::warn!(%error, "a refused {method} left something behind");
    }
    Error::failed(format!("{method}: {error}"))
}

type Mounting = std::pin::Pin<Box<dyn Future<Output = Result<Arc<Published>>> + Send>>;

/// Does the work and then ends the turn, even if the caller stops waiting.
pub(crate) async fn uncut(turn: Turn, work: Mounting) -> Result<Arc<Published>> {
    let task = tokio::spawn(async move {
        let _turn = turn;
        work.await
    });
    task.await.map_err(Error::failed)?
}
