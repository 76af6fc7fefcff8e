//! A container's CPUs, memory nodes and devices in the protocol's terms.

use ferrolet_allocation::Equipment;

use crate::{
    api::{CdiDevice, ContainerConfig, Device, Mount},
    config::Translator,
};

impl Translator<'_> {
    /// Where a plugin names the same annotation or path as the pod, the pod is heard. Its variables are resolved with
    /// the pod's.
    pub fn equip(&self, config: &mut ContainerConfig, Equipment { cpus, memory_nodes, edits }: Equipment) {
        let resources = config.linux.get_or_insert_default().resources.get_or_insert_default();
        (resources.cpuset_cpus, resources.cpuset_mems) = (cpus.to_string(), memory_nodes.to_string());

        for (key, value) in edits.annotations {
            config.annotations.entry(key).or_insert(value);
        }
        for wanted in edits.mounts {
            let mount =
                Mount { readonly: wanted.read_only, ..self.mount(wanted.host_path.as_ref(), &wanted.container_path) };
            if config.mounts.iter().all(|own| own.container_path != mount.container_path) {
                config.mounts.push(mount);
            }
        }
        config.devices.extend(edits.devices.into_iter().map(|device| Device {
            container_path: device.container_path,
            host_path: device.host_path,
            permissions: device.permissions,
        }));
        config.cdi_devices.extend(edits.cdi_devices.into_iter().map(|name| CdiDevice { name }));
    }
}
