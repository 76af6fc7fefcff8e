//! The protocol's messages and calls. No message implements `Debug`, since many hold secrets.

use std::time::Duration;

use ferrolet_grpc::{CallError, Code, Socket};

pub use self::messages::*;

#[expect(missing_docs, reason = "generated")]
mod messages {
    include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
}

ferrolet_grpc::calls! {
    "csi.v1.Node" {
        NodeGetInfo(NodeGetInfoRequest) -> NodeGetInfoResponse;
        NodeGetCapabilities(NodeGetCapabilitiesRequest) -> NodeGetCapabilitiesResponse;
        NodeStageVolume(NodeStageVolumeRequest) -> Empty;
        NodeUnstageVolume(NodeUnstageVolumeRequest) -> Empty;
        NodePublishVolume(NodePublishVolumeRequest) -> Empty;
        NodeUnpublishVolume(NodeUnpublishVolumeRequest) -> Empty;
        NodeExpandVolume(NodeExpandVolumeRequest) -> Empty;
        NodeGetVolumeStats(NodeGetVolumeStatsRequest) -> NodeGetVolumeStatsResponse;
    }
}

/// The kubelet's limit for every call.
pub(crate) const CALL_LIMIT: Duration = Duration::from_secs(120);

/// What a driver can do. It is asked each time, because a driver can be upgraded behind its registration.
pub(crate) struct Abilities(pub Vec<Ability>);

impl Abilities {
    pub async fn of(driver: &Socket) -> Result<Self, CallError> {
        let listed = driver.call(NodeGetCapabilitiesRequest {}, CALL_LIMIT).await?.capabilities;
        Ok(Self(listed.iter().filter_map(|capability| Some(capability.rpc.as_ref()?.ability())).collect()))
    }

    pub fn has(&self, ability: Ability) -> bool {
        self.0.contains(&ability)
    }
}

/// Whether a failed call is known to have ended without effect (`isFinalError`).
pub(crate) fn is_final(error: &CallError) -> bool {
    use Code::*;
    matches!(error, CallError::Refused { code, .. }
        if !matches!(code, Cancelled | DeadlineExceeded | Unavailable | ResourceExhausted | Aborted))
}
