//! Registration of drivers.

use std::{collections::BTreeMap, sync::Arc};

use ferrolet_backend::{Error, Result, async_trait};
use ferrolet_formats::names;
use ferrolet_heartbeat::NodeHandle;
use ferrolet_plugins::{Handler, Plugin};
use tokio::sync::watch;

use crate::{
    Csi,
    api::{CALL_LIMIT, NodeGetInfoRequest, NodeGetInfoResponse},
    spec::Context,
};

/// The API server's limits.
const LONGEST_NAME: usize = 63;
const LONGEST_NODE_ID: usize = 256;

/// What a driver says of this node.
#[derive(Debug, Clone, PartialEq)]
pub struct NodeInfo {
    pub node_id: String,
    pub most_volumes: Option<i32>,
    pub topology: Context,
}

pub struct Registrar {
    pub csi: Arc<Csi>,
    pub node: NodeHandle,
    /// Each driver that this agent has met, with nothing once it has left. The rest may just not have registered yet.
    pub known: watch::Sender<BTreeMap<String, Option<NodeInfo>>>,
}

impl Registrar {
    pub fn new(csi: Arc<Csi>, node: NodeHandle) -> Self {
        Self { csi, node, known: watch::Sender::default() }
    }
}

#[async_trait]
impl Handler for Registrar {
    async fn register(&self, plugin: &Arc<Plugin>) -> Result<()> {
        check_plugin(plugin).map_err(Error::failed)?;
        let answer = plugin.endpoint.call(NodeGetInfoRequest {}, CALL_LIMIT).await?;
        let labels = self.node.object().latest().and_then(|node| node.metadata.labels.clone());
        let info = node_info(answer, &labels.unwrap_or_default()).map_err(Error::failed)?;
        self.csi.drivers.add(plugin, plugin.endpoint.clone());
        self.known.send_modify(|known| drop(known.insert(plugin.name.clone(), Some(info))));
        Ok(())
    }

    async fn deregister(&self, plugin: &Arc<Plugin>) {
        self.csi.drivers.remove(plugin);
        if self.csi.drivers.get(&plugin.name).is_none() {
            self.known.send_modify(|known| drop(known.insert(plugin.name.clone(), None)));
        }
    }
}

fn check_plugin(Plugin { name, versions, .. }: &Plugin) -> Result<(), String> {
    if name.len() > LONGEST_NAME || names::dns_subdomain(&name.to_ascii_lowercase()).is_err() {
        return Err(format!("{name:?} is not the name of a CSI driver"));
    }
    if !versions.iter().any(|version| version.trim_start_matches('v').starts_with("1.")) {
        return Err(format!("this node speaks CSI 1, and driver {name} offers {versions:?}"));
    }
    Ok(())
}

fn node_info(answer: NodeGetInfoResponse, labels: &Context) -> Result<NodeInfo, String> {
    if !(1..=LONGEST_NODE_ID).contains(&answer.node_id.len()) {
        return Err(format!("the driver's node ID must have 1 to {LONGEST_NODE_ID} bytes"));
    }
    let topology = answer.accessible_topology.map(|topology| topology.segments).unwrap_or_default();
    for (key, value) in &topology {
        let valid = names::qualified_name(key).and_then(|()| names::label_value(value));
        valid.map_err(|error| format!("the driver's topology {key:?}={value:?} is not a label: {error}"))?;
        if let Some(other) = labels.get(key).filter(|other| *other != value) {
            return Err(format!(
                "topology value collision: the driver reports {key}={value}, and the node has {other}"
            ));
        }
    }
    let most_volumes = Some(answer.max_volumes_per_node).filter(|most| *most > 0);
    Ok(NodeInfo {
        node_id: answer.node_id,
        most_volumes: most_volumes.map(|most| most.try_into().unwrap_or(i32::MAX)),
        topology,
    })
}

#[cfg(test)]
mod tests {
    use ferrolet_grpc::Socket;

    use super::*;
    use crate::api::Topology;

    #[test]
    fn a_driver_needs_a_name_and_version_1() {
        for (name, version, is_taken) in
            [("Disks.example", "1.0.0", true), ("d", "v1.9", true), ("d", "0.3.0", false), ("../d", "1.0.0", false)]
        {
            let plugin = Plugin { name: name.into(), endpoint: Socket::new("/s"), versions: vec![version.into()] };
            assert_eq!(check_plugin(&plugin).is_ok(), is_taken, "{name} {version}");
        }
    }

    #[test]
    fn what_the_api_server_would_refuse_is_refused_to_the_driver() {
        let labels = Context::from([("zone".into(), "a".into())]);
        for (node_id, most, (key, value), expected) in [
            ("n", 0, ("zone", "a"), Ok(None)),
            ("n", i64::MAX, ("rack", "1"), Ok(Some(i32::MAX))),
            ("", 1, ("rack", "1"), Err(())),
            ("n", 1, ("zone", "b"), Err(())),
            ("n", 1, ("a rack", "1"), Err(())),
        ] {
            let accessible_topology = Some(Topology { segments: [(key.into(), value.into())].into() });
            let answer =
                NodeGetInfoResponse { node_id: node_id.into(), max_volumes_per_node: most, accessible_topology };
            assert_eq!(node_info(answer, &labels).map(|info| info.most_volumes).map_err(drop), expected, "{key}");
        }
    }
}
