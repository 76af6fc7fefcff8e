//! The resources that device plugins gave the stock kubelet. The Node goes on listing them after a swap, and a pod
//! that asked for one would start without its devices.

use std::{collections::BTreeMap, path::Path};

use ferrolet_backend::{Error, api::Pod};
use ferrolet_rules::resources::Bound;
use ferrolet_storage::FileError;
use serde::{Deserialize, de::IgnoredAny};

use crate::files;

/// The stock kubelet's record of them. It does not follow `--root-dir`.
pub(crate) const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";

/// The names of the resources that stand for devices.
#[derive(Debug, Default)]
pub struct DeviceResources(Vec<String>);

impl DeviceResources {
    pub(crate) fn read(checkpoint: &Path) -> Result<Self, FileError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Checkpoint {
            data: Data,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Data {
            registered_devices: Option<BTreeMap<String, IgnoredAny>>,
        }

        let Some(text) = files::unless_missing(files::read(checkpoint))? else { return Ok(Self::default()) };
        let registered = serde_json::from_slice::<Checkpoint>(text.as_bytes()).map_or_else(
            |error| {
                tracing::warn!(file = %checkpoint.display(), %error, "cannot tell which resources are devices");
                None
            },
            |checkpoint| checkpoint.data.registered_devices,
        );
        Ok(Self(registered.into_iter().flat_map(BTreeMap::into_keys).collect()))
    }

    /// Rejects a pod that asks for any of them.
    pub fn admit(&self, pod: &Pod) -> Result<(), Error> {
        let wanted = |name: &&String| Bound::Limit.of_pod(pod).get(*name).is_some_and(|count| *count > 0);
        self.0.iter().find(wanted).map_or(Ok(()), |name| {
            Err(Error::rejected(
                "Unsupported",
                format!("this node does not support device plugins, which {name} needs"),
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::pod;

    #[test]
    fn only_a_pod_that_asks_for_a_recorded_device_is_rejected() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("checkpoint");
        let admits = |resource: &str| {
            let pod = pod(json!({"containers": [{"name": "c", "resources": {"limits": {resource: "1"}}}]}));
            DeviceResources::read(&file).unwrap().admit(&pod).is_ok()
        };
        assert!(admits("example.com/gpu"));

        let recorded = json!({"Data": {"PodDeviceEntries": null, "RegisteredDevices": {"example.com/gpu": ["0"]}}});
        std::fs::write(&file, recorded.to_string()).unwrap();
        assert!(!admits("example.com/gpu"));
        assert!(admits("example.com/licence"));

        std::fs::write(&file, "{damaged").unwrap();
        assert!(admits("example.com/licence"));
    }
}
