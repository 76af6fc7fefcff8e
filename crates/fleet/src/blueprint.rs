//! A node's size, labels and taints: those of its pool, or those of the Node that is adopted.

use ferrolet_backend::{
    ApiQuantity, NodeDescription,
    api::{self, NodeSystemInfo, Taint},
};
use ferrolet_formats::Quantity;
use ferrolet_node::{HeartbeatSettings, Reservation};

use crate::{
    Fleet,
    outage::Outage,
    scenario::{POOL_LABEL, ZONE_LABEL},
};

/// Holds the name of the fleet that made a Node.
pub const OWNER_LABEL: &str = "fleet.ferrolet/name";
/// kwok's taint and annotation.
pub const KWOK_KEY: &str = "kwok.x-k8s.io/node";
pub const KWOK_VALUE: &str = "fake";

/// What a node is made from.
pub struct Blueprint {
    pub description: NodeDescription,
    pub heartbeat: HeartbeatSettings,
}

/// kwok's usual node.
fn usual_machine() -> NodeDescription {
    let mut description = NodeDescription::sized("32", "256Gi", 110);
    description.capacity.insert("ephemeral-storage".into(), ApiQuantity("1Ti".into()));
    description.system.container_runtime_version = concat!("sim://", env!("CARGO_PKG_VERSION")).into();
    description
}

impl Blueprint {
    pub fn own(fleet: &Fleet, name: &str, pool: usize, number: u32) -> Self {
        let (pool, mut description) = (&fleet.scenario.pools[pool], usual_machine());
        description
            .capacity
            .extend(pool.capacity.iter().map(|(name, amount)| (name.clone(), ApiQuantity(amount.to_string()))));
        let zone = pool.zones.get(number as usize % pool.zones.len().max(1));
        let marks = [(OWNER_LABEL, Some(&fleet.name)), (POOL_LABEL, Some(&pool.name)), (ZONE_LABEL, zone)];
        let marks = marks
            .into_iter()
            .filter_map(|(key, value)| Some((key.to_owned(), value.filter(|it| !it.is_empty())?.clone())));
        // Workloads that were written for kwok select on the first.
        let usual = [("type", "kwok"), ("node.kubernetes.io/exclude-from-external-load-balancers", "true")];
        let usual = usual.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
        let taint = Taint {
            key: KWOK_KEY.into(),
            value: Some(KWOK_VALUE.into()),
            effect: "NoSchedule".into(),
            time_added: None,
        };
        let heartbeat = HeartbeatSettings {
            labels: usual.chain(pool.labels.clone()).chain(marks).collect(),
            taints: fleet.tainted.then_some(taint).into_iter().chain(pool.taints.clone()).collect(),
            // Without one, a cloud controller would look for the machine and delete the Node.
            provider_id: Some(format!("ferrolet://{name}")),
            take_over: false,
            ..HeartbeatSettings::new(name)
        };
        Self { description, heartbeat }
    }

    pub fn is_covered_by(&self, outage: &Outage) -> bool {
        outage.covers(&self.heartbeat.name, &self.heartbeat.labels)
    }

    /// The Node keeps its size, its labels and its platform.
    pub fn adopted(name: &str, node: &api::Node) -> Self {
        let (status, labels) =
            (node.status.clone().unwrap_or_default(), node.metadata.labels.clone().unwrap_or_default());
        let (mut description, allocatable) = (usual_machine(), status.allocatable.unwrap_or_default());
        description.capacity.extend(allocatable.clone().into_iter().chain(status.capacity.unwrap_or_default()));
        let parse = |amount: &ApiQuantity| Quantity::parse(&amount.0).unwrap_or_default();
        let huge_pages = description.capacity.iter().filter(|(name, _)| name.starts_with("hugepages-"));
        let huge_pages = huge_pages.fold(Quantity::default(), |sum, (_, amount)| sum.saturating_add(parse(amount)));
        let reserved = allocatable.iter().filter_map(|(name, amount)| {
            let withheld = parse(description.capacity.get(name)?).saturating_sub(parse(amount));
            // The heartbeat takes the huge pages from the memory by itself.
            let withheld = if name == "memory" { withheld.saturating_sub(huge_pages) } else { withheld };
            (withheld.milli() > 0).then(|| (name.clone(), Reservation::Amount(withheld)))
        });
        let reserved = reserved.collect();
        let NodeSystemInfo { architecture, operating_system, .. } = status.node_info.unwrap_or_default();
        description.system.architecture = labels.get("kubernetes.io/arch").cloned().unwrap_or(architecture);
        description.system.operating_system = labels.get("kubernetes.io/os").cloned().unwrap_or(operating_system);
        Self {
            description,
            heartbeat: HeartbeatSettings { register: false, labels, reserved, ..HeartbeatSettings::new(name) },
        }
    }
}
