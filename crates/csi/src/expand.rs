//! The node's half of growing a volume, and its report in the claim's status (`NodeExpander`).

use std::sync::Arc;

use ferrolet_api::{Subject, path};
use ferrolet_backend::{Error, Result, Timestamp, api::PersistentVolume};
use ferrolet_formats::{Quantity, go_quote};
use ferrolet_grpc::{CallError, Code, Socket};
use serde_json::{Value, json};

use crate::{
    Csi,
    api::{CALL_LIMIT, CapacityRange, NodeExpandVolumeRequest, is_final},
    set_up::{Published, uncut},
};

const NOT_REQUIRED: &str = "volume.kubernetes.io/node-expansion-not-required";
const RESIZE_CONDITIONS: [&str; 4] =
    ["Resizing", "FileSystemResizePending", "ControllerResizeError", "NodeResizeError"];

#[derive(Debug, PartialEq)]
enum Step {
    /// The claim has its volume's size.
    Settled,
    /// The controller has not handed over, or the driver has said that it cannot be done.
    Wait,
    /// Another node has reported a shared volume grown, and this one has yet to follow.
    CatchUp,
    /// Grow to this size. Only a resizer that allocates sizes wants to hear of progress.
    Grow { size: Quantity, tracked: bool },
}

/// `behind` says that this node mounted a shared volume when it was smaller.
fn next_step(claim: &Value, capacity: Quantity, behind: bool) -> Step {
    let status = &claim["status"];
    let size = |list: &str| Quantity::parse(status[list]["storage"].as_str()?).ok();
    let (state, allocated) = (status["allocatedResourceStatuses"]["storage"].as_str(), size("allocatedResources"));
    if size("capacity").is_some_and(|reported| reported >= capacity) {
        let is_required = claim["metadata"]["annotations"][NOT_REQUIRED].is_null();
        return if behind && is_required { Step::CatchUp } else { Step::Settled };
    }
    match (state, allocated) {
        (None, None) => Step::Grow { size: capacity, tracked: false },
        (Some("NodeResizePending" | "NodeResizeInProgress"), size) => {
            Step::Grow { size: size.unwrap_or(capacity), tracked: true }
        }
        _ => Step::Wait,
    }
}

fn grown(size: Quantity) -> Value {
    let conditions = RESIZE_CONDITIONS.map(|kind| json!({"type": kind, "$patch": "delete"}));
    json!({"capacity": {"storage": size.to_string()}, "allocatedResourceStatuses": {"storage": null}, "conditions": conditions})
}

fn refused(error: &CallError) -> Value {
    let (message, now) = (format!("failed to expand pvc with {error}"), format!("{:.0}", Timestamp::now()));
    let condition = json!({"type": "NodeResizeError", "status": "True", "message": message, "lastTransitionTime": now});
    let mut status = json!({"conditions": [condition]});
    if [Code::InvalidArgument, Code::OutOfRange, Code::NotFound].into_iter().any(|code| error.is(code)) {
        status["allocatedResourceStatuses"] = json!({"storage": "NodeResizeInfeasible"});
    }
    status
}

impl Csi {
    /// Grows a published volume if its persistent volume has grown.
    pub(crate) async fn expand(
        self: Arc<Self>,
        published: Arc<Published>,
        persistent: &PersistentVolume,
    ) -> Result<()> {
        let (spec, stored) = (&published.order.spec, persistent.spec.as_ref());
        let capacity = stored.and_then(|stored| Quantity::parse(&stored.capacity.as_ref()?.get("storage")?.0).ok());
        let (Some(capacity), Some(owner)) = (capacity, stored.and_then(|stored| stored.claim_ref.as_ref())) else {
            return Ok(());
        };
        if published.size.lock().is_some_and(|known| known >= capacity.value()) {
            return Ok(());
        }
        let path =
            path::core("persistentvolumeclaims", owner.namespace.as_deref(), owner.name.as_deref().unwrap_or_default());
        let (driver, turn) = (self.driver_for(spec).await, self.turn(&spec.id).await);
        let grow = async move { self.grow(&published, &driver, &path, capacity).await.map(|()| published) };
        uncut(turn, Box::pin(grow)).await.map(drop)
    }

    /// Takes the step that the claim at `path` asks for.
    async fn grow(&self, published: &Published, driver: &Socket, path: &str, capacity: Quantity) -> Result<()> {
        let (spec, known) = (&published.order.spec, *published.size.lock());
        let said =
            |outcome: &str| format!("MountVolume.NodeExpandVolume {outcome} for volume {}", go_quote(&spec.name));
        let failed = |error: &dyn std::error::Error| Error::failed(format!("NodeExpandVolume: {error}"));

        let claim: Value = self.client.get(path).await.map_err(|error| failed(&error))?;
        let report = async |status: Value| {
            let patch = json!({"metadata": {"uid": claim["metadata"]["uid"]}, "status": status});
            self.client
                .patch::<Value>(&format!("{path}/status"), &patch)
                .await
                .map(drop)
                .map_err(|error| failed(&error))
        };
        let step = next_step(&claim, capacity, known.is_some() && spec.has_mode("ReadWriteMany"));
        let (size, tracked) = match step {
            Step::Wait => return Ok(()),
            Step::Settled => {
                *published.size.lock() = Some(capacity.value());
                return Ok(());
            }
            _ if spec.read_only => {
                self.warn(spec, "FileSystemResizeFailed", said("failed") + " : requested read-only file system");
                return Ok(());
            }
            Step::CatchUp => (capacity, false),
            Step::Grow { size, tracked } => (size, tracked),
        };
        let request = NodeExpandVolumeRequest {
            volume_id: spec.id.handle.clone(),
            volume_path: published.order.place.target_text(),
            capacity_range: Some(CapacityRange { required_bytes: size.value() }),
            staging_target_path: published.staging.clone(),
            volume_capability: Some(published.capability()),
            secrets: self.secrets(spec.source.node_expand_secret_ref.as_ref()).await?,
        };
        if tracked {
            report(json!({"allocatedResourceStatuses": {"storage": "NodeResizeInProgress"}})).await?;
        }
        if let Err(error) = driver.call(request, CALL_LIMIT).await {
            if tracked && is_final(&error) {
                report(refused(&error)).await?;
            }
            self.warn(spec, "VolumeResizeFailed", format!("{} : {error}", said("failed")));
            // Such a driver grows only volumes that are not in use, which is no reason to keep the pod from it.
            return if error.is(Code::FailedPrecondition) { Ok(()) } else { Err(failed(&error)) };
        }
        if step != Step::CatchUp {
            report(grown(size)).await?;
        }
        *published.size.lock() = Some(size.value());
        if let Some(recorder) = self.recorder.get() {
            recorder.normal(&Subject::pod(&spec.pod), "FileSystemResizeSuccessful", said("succeeded"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_claim_says_whose_turn_it_is() {
        let size = |text| Quantity::parse(text).unwrap();
        for (reported, allocated, state, behind, expected) in [
            ("2Gi", None, None, false, Step::Settled),
            ("2Gi", Some("2Gi"), None, true, Step::CatchUp),
            ("1Gi", None, None, false, Step::Grow { size: size("2Gi"), tracked: false }),
            (
                "1Gi",
                Some("1500Mi"),
                Some("NodeResizePending"),
                false,
                Step::Grow { size: size("1500Mi"), tracked: true },
            ),
            ("1Gi", Some("2Gi"), Some("ControllerResizeInProgress"), false, Step::Wait),
            ("1Gi", Some("2Gi"), Some("NodeResizeInfeasible"), false, Step::Wait),
        ] {
            let status = json!({
                "capacity": {"storage": reported},
                "allocatedResources": {"storage": allocated},
                "allocatedResourceStatuses": {"storage": state},
            });
            assert_eq!(next_step(&json!({"status": status}), size("2Gi"), behind), expected, "{status}");
        }
    }
}
