//! What a container needs in order to reach its devices.

use std::collections::BTreeMap;

use crate::api::device_plugin::{Allocation, DeviceSpec, Mount};

/// Additions to a container's configuration. Where two plugins name the same thing, the first is heard.
#[derive(Default)]
pub struct Edits {
    /// Variables, which the container's own override.
    pub envs: BTreeMap<String, String>,
    /// Annotations for the runtime.
    pub annotations: BTreeMap<String, String>,
    /// Files and directories of the node.
    pub mounts: Vec<Mount>,
    /// Device nodes.
    pub devices: Vec<DeviceSpec>,
    /// Devices that the runtime looks up, by their qualified names.
    pub cdi_devices: Vec<String>,
}

impl Edits {
    pub(crate) fn add(&mut self, mut allocation: Allocation) {
        allocation.envs.append(&mut self.envs);
        allocation.annotations.append(&mut self.annotations);
        (self.envs, self.annotations) = (allocation.envs, allocation.annotations);
        add_new(&mut self.mounts, allocation.mounts, |mount| &mount.container_path);
        add_new(&mut self.devices, allocation.devices, |device| &device.container_path);
        self.add_cdi_devices(allocation.cdi_devices.into_iter().map(|device| device.name).collect());
    }

    pub(crate) fn add_cdi_devices(&mut self, names: Vec<String>) {
        add_new(&mut self.cdi_devices, names, |name| name);
    }
}

fn add_new<T>(list: &mut Vec<T>, more: Vec<T>, key: fn(&T) -> &String) {
    let mut known: std::collections::BTreeSet<String> = list.iter().map(|item| key(item).clone()).collect();
    list.extend(more.into_iter().filter(|item| known.insert(key(item).clone())));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::device_plugin::CdiDevice;

    #[test]
    fn the_first_to_name_something_is_heard() {
        let mut edits = Edits::default();
        for plugin in ["first", "second"] {
            edits.add(Allocation {
                envs: [("SHARED".into(), plugin.into()), (plugin.into(), String::new())].into(),
                mounts: vec![Mount { container_path: "/lib".into(), host_path: plugin.into(), read_only: true }],
                cdi_devices: ["a.io/all=0", plugin].map(|name| CdiDevice { name: name.into() }).into(),
                ..Allocation::default()
            });
        }
        assert_eq!((edits.envs.len(), &*edits.envs["SHARED"]), (3, "first"));
        assert!(edits.mounts.iter().map(|mount| &mount.host_path).eq(["first"]));
        assert_eq!(edits.cdi_devices, ["a.io/all=0", "first", "second"]);
    }
}
