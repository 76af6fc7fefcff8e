//! The stock kubelet's `kubelet_internal_checkpoint`. Its checksum tells a nil list from an empty one, hence the options.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use ferrolet_backend::PodUid;
use ferrolet_topology::{NumaMask, checksum::GoValue};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::books::{Books, Device, Grant, Located, Presence, Stage};
use crate::api::device_plugin::Allocation;

pub const FILE: &str = "kubelet_internal_checkpoint";
const NO_NUMA_NODE: i64 = -1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Envelope {
    data: Data,
    checksum: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<Entry>>,
    registered_devices: BTreeMap<String, Option<Vec<String>>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    #[serde(rename = "PodUID")]
    pod: PodUid,
    container_name: String,
    resource_name: String,
    #[serde(rename = "DeviceIDs")]
    ids_by_node: BTreeMap<i64, Vec<String>>,
    /// The plugin's answer, as protobuf in base64.
    alloc_resp: String,
}

pub fn encode(books: &Books) -> serde_json::Result<Vec<u8>> {
    let entries: Vec<_> = books.grants.iter().filter_map(Entry::of).collect();
    let expected = books.resources.iter().filter(|(_, resource)| resource.presence != Presence::Gone);
    let data = Data {
        pod_device_entries: (!entries.is_empty()).then_some(entries),
        registered_devices: expected
            .map(|(name, resource)| (name.clone(), Some(resource.devices.keys().cloned().collect())))
            .collect(),
    };
    serde_json::to_vec(&Envelope { checksum: data.checksum(), data })
}

/// None if the file is damaged.
pub fn decode(bytes: &[u8]) -> Option<Books> {
    let Envelope { data, checksum } = serde_json::from_slice(bytes).ok()?;
    if checksum != data.checksum() {
        return None;
    }
    let mut books = Books::default();
    for (name, ids) in data.registered_devices {
        let devices = ids.into_iter().flatten().map(|id| (id, Device::default())).collect();
        books.resources.entry(name).or_default().devices = devices;
    }
    for entry in data.pod_device_entries.into_iter().flatten() {
        books.resources.entry(entry.resource_name.clone()).or_default();
        books.grants.push(entry.into_grant()?);
    }
    Some(books)
}

impl Data {
    fn checksum(&self) -> u32 {
        let entries = self.pod_device_entries.as_ref().map(|entries| GoValue::slice(entries.iter().map(Entry::dump)));
        let ids = |ids: &Option<Vec<String>>| ids.as_ref().map_or_else(GoValue::nil, GoValue::slice);
        let registered = GoValue::map(self.registered_devices.iter().map(|(name, all)| (name, ids(all))));
        GoValue::structure(&[
            ("PodDeviceEntries", "[]checkpoint.PodDevicesEntry", entries.unwrap_or_else(GoValue::nil)),
            ("RegisteredDevices", "map[string][]string", registered),
        ])
        .checksum("checkpoint.checkpointData")
    }
}

impl Entry {
    fn of(grant: &Grant) -> Option<Self> {
        let mut ids_by_node = BTreeMap::<_, Vec<_>>::new();
        for (id, nodes) in &grant.devices {
            for node in nodes.iter().map(i64::from).chain(nodes.is_empty().then_some(NO_NUMA_NODE)) {
                ids_by_node.entry(node).or_default().push(id.clone());
            }
        }
        Some(Self {
            pod: grant.pod.clone(),
            container_name: grant.container.clone(),
            resource_name: grant.resource.clone(),
            ids_by_node,
            alloc_resp: STANDARD.encode(grant.allocation()?.encode_to_vec()),
        })
    }

    fn into_grant(self) -> Option<Grant> {
        let allocation = Allocation::decode(&*STANDARD.decode(self.alloc_resp).ok()?).ok()?;
        let mut devices = Located::new();
        for (node, ids) in self.ids_by_node {
            for id in ids {
                let nodes = devices.entry(id).or_default();
                *nodes = *nodes | NumaMask::of(node);
            }
        }
        let (container, resource) = (self.container_name, self.resource_name);
        Some(Grant { pod: self.pod, container, resource, devices, stage: Stage::Recalled(allocation) })
    }

    fn dump(&self) -> GoValue {
        let ids = self.ids_by_node.iter().map(|(node, ids)| (node, GoValue::slice(ids)));
        GoValue::structure(&[
            ("PodUID", "string", GoValue::plain(&self.pod)),
            ("ContainerName", "string", GoValue::plain(&self.container_name)),
            ("ResourceName", "string", GoValue::plain(&self.resource_name)),
            ("DeviceIDs", "checkpoint.DevicesPerNUMA", GoValue::map(ids)),
            ("AllocResp", "[]uint8", GoValue::slice(STANDARD.decode(&self.alloc_resp).unwrap_or_default())),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the stock kubelet wrote them.
    const FILES: [&str; 2] = [
        r#"{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{"example.com/resource":["Dev-1","Dev-2"]}},"Checksum":468646588}"#,
        r#"{"Data":{"PodDeviceEntries":[{"PodUID":"51df1728-bfcb-4d36-afea-e1cae4c8d143","ContainerName":"main","ResourceName":"example.com/resource","DeviceIDs":{"-1":["Dev-1"]},"AllocResp":"EhgKCi90bXAvRGV2LTESCi90bXAvRGV2LTE="}],"RegisteredDevices":{"example.com/resource":["Dev-1","Dev-2"]}},"Checksum":3867805655}"#,
    ];

    #[test]
    fn the_stock_kubelets_files_are_read_and_written_to_the_byte() {
        for file in FILES {
            assert_eq!(encode(&decode(file.as_bytes()).unwrap()).unwrap(), file.as_bytes());
            assert!(decode(file.replace("Dev-2", "Dev-3").as_bytes()).is_none());
        }
    }
}
