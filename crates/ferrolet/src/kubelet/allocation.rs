//! The resource managers and devices of this machine.

use std::{path::Path, sync::Arc};

use anyhow::{Result, ensure};
use ferrolet_allocation::Allocation;
use ferrolet_config::Settings;
use ferrolet_devices::{DeviceSettings, Devices, PLUGIN_DIR};
use ferrolet_formats::Quantity;
use ferrolet_linux::machine::Size;
use ferrolet_node::Client;
use ferrolet_rules::resources::{MEMORY, amounts};
use ferrolet_topology::{Machine, Policies, SettingsError};

use super::translate;

/// The policies that the settings ask for, if they suit this machine. It only reads, and by default not even that.
pub fn policies(settings: &Settings) -> Result<Policies> {
    let (wanted, reserved) = (&settings.managers.policies, &settings.managers.reserved_cpus);
    if *wanted == Default::default() && reserved.is_empty() {
        return Ok(Policies::default());
    }
    let machine = Machine::read(Path::new("/sys/devices/system"))?;
    let online = machine.cpus();
    ensure!(reserved.is_subset(&online), SettingsError::OfflineCpus { reserved: reserved.clone(), online });
    if let Some(by_node) = &wanted.memory {
        // Otherwise the scheduler and the policy would disagree about what fits (`validateReservedMemory`).
        let mut capacity = Size::read()?.capacity();
        capacity.retain(|resource, _| resource == MEMORY);
        let left = ferrolet_heartbeat::allocatable(&capacity, &Default::default(), &translate::withheld(settings));
        let withheld = amounts(&capacity).values().sum::<i64>() - amounts(&left).values().sum::<i64>();
        let given: u64 =
            by_node.values().filter_map(|bytes| bytes.get(MEMORY)).fold(0, |sum, it| it.saturating_add(sum));
        ensure!(
            u64::try_from(withheld) == Ok(given),
            "reservedMemory must add up to {}, the memory of kubeReserved, systemReserved and evictionHard together",
            Quantity::binary(withheld)
        );
        let only_memory = by_node.values().flatten().all(|(resource, _)| resource == MEMORY);
        ensure!(only_memory, "reservedMemory cannot hold huge pages, because the node offers all of them to pods");
    }
    Ok(Policies::new(machine, wanted)?)
}

pub fn open(settings: &Settings, name: &str, policies: Policies, client: Option<Client>) -> Result<Arc<Allocation>> {
    let devices =
        DeviceSettings { root_dir: settings.root_dir.clone(), node_name: name.into(), plugin_dir: PLUGIN_DIR.into() };
    Ok(Allocation::open(&settings.root_dir, policies, Devices::open(devices, client)?)?)
}
