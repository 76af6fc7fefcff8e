//! The stock kubelet's `dra_manager_state`, and the claims that it holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use ferrolet_backend::PodUid;
use serde::{Deserialize, Serialize};

pub const FILE: &str = "dra_manager_state";
const KIND: &str = "DRACheckpoint";
const VERSION: &str = "checkpoint.dra.kubelet.k8s.io/v1";

/// A claim that its drivers may have prepared.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Claim {
    #[serde(rename = "ClaimUID")]
    pub uid: String,
    #[serde(rename = "ClaimName")]
    pub name: String,
    #[serde(rename = "Namespace")]
    pub namespace: String,
    #[serde(rename = "PodUIDs")]
    pub users: BTreeMap<PodUid, User>,
    #[serde(rename = "DriverState")]
    pub drivers: BTreeMap<String, Share>,
    /// Whether this agent has had it prepared. A reboot undoes what an earlier one did.
    #[serde(skip)]
    pub prepared: bool,
    /// Held while its drivers are called.
    #[serde(skip)]
    pub turn: Arc<tokio::sync::Mutex<()>>,
}

/// A pod that uses a claim.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct User {
    /// What the pod's containers call the claim.
    #[serde(skip)]
    pub aliases: BTreeSet<String>,
}

/// One driver's part of a claim.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Share {
    pub devices: Option<Vec<Device>>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Device {
    pub pool_name: String,
    pub device_name: String,
    pub request_names: Option<Vec<String>>,
    #[serde(rename = "CDIDeviceIDs")]
    pub cdi_device_ids: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Envelope {
    data: String,
    checksum: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Data {
    kind: String,
    api_version: String,
    #[serde(rename = "ClaimInfoStateList")]
    claims: Option<Vec<Claim>>,
}

pub fn encode(claims: Vec<Claim>) -> serde_json::Result<Vec<u8>> {
    let data = serde_json::to_string(&Data { kind: KIND.into(), api_version: VERSION.into(), claims: Some(claims) })?;
    serde_json::to_vec(&Envelope { checksum: crc32(&data), data })
}

/// None if the file is damaged.
pub fn decode(bytes: &[u8]) -> Option<Vec<Claim>> {
    let Envelope { data, checksum } = serde_json::from_slice(bytes).ok()?;
    let Data { api_version, claims, .. } = serde_json::from_slice(data.as_bytes()).ok()?;
    (checksum == crc32(&data) && api_version == VERSION).then(|| claims.unwrap_or_default())
}

fn crc32(text: &str) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(text.as_bytes());
    crc.sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the stock kubelet wrote it.
    const FILE: &str = r#"{"Data":"{\"kind\":\"DRACheckpoint\",\"apiVersion\":\"checkpoint.dra.kubelet.k8s.io/v1\",\"ClaimInfoStateList\":[{\"ClaimUID\":\"8ddf0145-69c9-495a-a2c6-62da2fae99cd\",\"ClaimName\":\"by-stock-x-545c2\",\"Namespace\":\"default\",\"PodUIDs\":{\"51df1728-bfcb-4d36-afea-e1cae4c8d143\":{}},\"DriverState\":{\"test-driver.cdi.k8s.io\":{\"Devices\":[{\"PoolName\":\"node1\",\"DeviceName\":\"device-00\",\"RequestNames\":[\"r\"],\"CDIDeviceIDs\":[\"test-driver.cdi.k8s.io/test=claim-8ddf0145-69c9-495a-a2c6-62da2fae99cd-r\"]}]}}}]}","Checksum":28521859}"#;

    #[test]
    fn the_stock_kubelets_file_is_read_and_written_to_the_byte() {
        assert_eq!(encode(decode(FILE.as_bytes()).unwrap()).unwrap(), FILE.as_bytes());
        assert!(decode(FILE.replace("device-00", "device-01").as_bytes()).is_none());
    }
}
