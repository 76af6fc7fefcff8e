//! Undoing mounts. A pod waits until its volumes are unpublished; unstaging goes on behind it.

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{Error, PodUid, Result};
use ferrolet_grpc::{CallError, Code, Socket};
use ferrolet_rules::time::Backoff;
use ferrolet_volumes::on_own_thread;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    Csi,
    api::{Abilities, Ability, CALL_LIMIT, Empty, NodeUnpublishVolumeRequest, NodeUnstageVolumeRequest},
    book::{Form, User, VolumeId},
    set_up::unregistered,
};

/// How long an absent driver is waited for before that is reported.
const DRIVER_PATIENCE: Duration = Duration::from_secs(30);

impl Csi {
    /// A volume that will not go does not keep the pod's others. The first error is reported.
    pub(crate) async fn withdraw(self: Arc<Self>, pod: &PodUid) -> Result<()> {
        let mut removals = JoinSet::new();
        for (user, id) in self.book.borrow().of_pod(pod) {
            let csi = self.clone();
            removals.spawn(async move {
                let outcome = match id {
                    Some(id) => csi.unpublish(&user, id).await,
                    None => csi.forget_nameless(&user).await,
                };
                outcome.map_err(|error| Error::failed(format!("cannot unmount volume {:?}: {error}", user.name)))
            });
        }
        removals.join_all().await.into_iter().collect()
    }

    async fn unpublish(self: &Arc<Self>, user: &User, id: VolumeId) -> Result<()> {
        let _turn = self.turn(&id).await;
        self.published.lock().retain(|_, published| published.order.spec.user != *user);
        let place = self.disk.place(user, matches!(id.form, Form::Block(_)))?;
        let found = place.clone();
        if on_own_thread(move || found.release().and_then(|()| found.is_begun())).await? {
            let driver = self.driver_soon(&id).await?;
            let request = NodeUnpublishVolumeRequest { volume_id: id.handle.clone(), target_path: place.target_text() };
            undone(driver.call(request, CALL_LIMIT).await)?;
            on_own_thread(move || place.clear()).await?;
        }
        self.book.send_modify(|book| book.change(&id, |held| held.users.retain(|other| other != user)));
        if self.book.borrow().is_unused(&id) {
            self.retire(id);
        }
        Ok(())
    }

    async fn driver_soon(&self, id: &VolumeId) -> Result<Socket> {
        timeout(DRIVER_PATIENCE, self.drivers.wait(&id.driver)).await.map_err(|_| Error::failed(unregistered(id)))
    }

    /// No driver can be asked, so this works only once nothing is mounted.
    async fn forget_nameless(&self, user: &User) -> Result<()> {
        let places = [self.disk.place(user, false)?, self.disk.place(user, true)?];
        on_own_thread(move || places.iter().try_for_each(|place| place.release().and_then(|()| place.clear()))).await?;
        self.book.send_modify(|book| book.nameless.retain(|other| other != user));
        Ok(())
    }

    /// Unstages a volume and strikes it from the book, trying until that is done or a pod wants it again.
    pub(crate) fn retire(self: &Arc<Self>, id: VolumeId) {
        let csi = self.clone();
        tokio::spawn(async move {
            let mut failures = 0;
            while let Err(error) = csi.unstage(&id).await {
                tracing::warn!(volume = id.unique_name(), error = error.to_string(), "cannot unstage a volume yet");
                failures += 1;
                sleep(Backoff::VOLUME.after(failures)).await;
            }
        });
    }

    pub(crate) async fn unstage(&self, id: &VolumeId) -> Result<()> {
        let staging = self.disk.staging(id)?;
        let (_turn, found) = (self.turn(id).await, staging.clone());
        if !self.book.borrow().is_unused(id) {
            return Ok(());
        }
        if let Some(User { pod, name }) = self.book.borrow().nameless.first().filter(|_| id.form != Form::Inline) {
            return Err(Error::failed(format!("it may be volume {name:?} of pod {pod}, whose record is damaged")));
        }
        self.book.send_modify(|book| book.change(id, |held| held.staged = false));
        if on_own_thread(move || found.is_begun()).await? {
            let driver = self.driver_soon(id).await?;
            if Abilities::of(&driver).await?.has(Ability::StageUnstageVolume) {
                let request =
                    NodeUnstageVolumeRequest { volume_id: id.handle.clone(), staging_target_path: staging.text() };
                undone(driver.call(request, CALL_LIMIT).await)?;
            }
        }
        on_own_thread(move || staging.clear()).await?;
        // A pod that came meanwhile waits for its turn, and stages the volume anew.
        self.book.send_if_modified(|book| book.is_unused(id) && book.volumes.remove(id).is_some());
        Ok(())
    }
}

/// A volume that its driver does not know has nothing to undo. The removal of its directory then proves that.
fn undone(outcome: Result<Empty, CallError>) -> Result<()> {
    match outcome {
        Err(error) if !error.is(Code::NotFound) => Err(error.into()),
        _ => Ok(()),
    }
}
