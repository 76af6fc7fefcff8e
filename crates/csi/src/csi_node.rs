//! Telling the cluster of the node's drivers: the CSINode, and the Node's annotation and topology labels.

use std::sync::Arc;

use ferrolet_api::{Error, path};
use ferrolet_backend::api::Node;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    drivers::{NodeInfo, Registrar},
    in_use::RETRIES,
    inputs::STORAGE,
    spec::Context,
};

const NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";
const MIGRATED: &str = "storage.alpha.kubernetes.io/migrated-plugins";
const MIGRATED_PLUGINS: &str = "kubernetes.io/aws-ebs,kubernetes.io/azure-disk,kubernetes.io/azure-file,\
    kubernetes.io/cinder,kubernetes.io/gce-pd,kubernetes.io/portworx-volume,kubernetes.io/vsphere-volume";

/// Writes when a driver comes or goes and when the Node is made anew, for ever.
pub async fn keep_true(registrar: Arc<Registrar>) {
    let (mut known, mut object, mut retries) = (registrar.known.subscribe(), registrar.node.object(), RETRIES);
    let uid = |node: Option<Arc<Node>>| node?.metadata.uid.clone();
    loop {
        known.mark_unchanged();
        let owner = uid(object.latest());
        let wait = match Box::pin(pass(&registrar)).await {
            Ok(()) => {
                retries.reset();
                std::time::Duration::MAX
            }
            Err(error) => {
                tracing::warn!(%error, "cannot publish the node's CSI drivers; will try again");
                retries.after(&error)
            }
        };
        let replaced = async {
            while uid(object.latest()) == owner {
                object.changed().await;
            }
        };
        tokio::select! {
            _ = timeout(wait, known.changed()) => {}
            () = replaced => {}
        }
    }
}

/// Each driver is written alone, so that one that the server refuses does not keep the others out.
async fn pass(registrar: &Registrar) -> Result<(), Error> {
    let Some(mut node) = registrar.node.object().latest() else { return Ok(()) };
    let (client, name) = (&registrar.csi.client, &registrar.csi.node_name);
    let own_path = path::grouped(STORAGE, "csinodes", None, name);
    let mut object: Value = match client.get(&own_path).await {
        Err(error) if error.is_not_found() => {
            let new =
                json!({"apiVersion": STORAGE, "kind": "CSINode", "metadata": {"name": name}, "spec": {"drivers": []}});
            client.create(&path::grouped_collection(STORAGE, "csinodes", None), &owned(&new, &node)).await?
        }
        found => found?,
    };
    if owned(&object, &node) != object {
        object = client.replace(&own_path, &owned(&object, &node)).await?;
    }
    let (known, mut outcome) = (registrar.known.borrow().clone(), Ok(()));
    for (driver, info) in &known {
        let publish = async {
            // Whoever reads the topology keys expects the labels to be there.
            if let Some(patch) = node_patch(&node, driver, info.as_ref()) {
                node = registrar.node.patch_status(&patch).await?;
            }
            for step in steps(&object, driver, info.as_ref()) {
                let mut next = object.clone();
                next["spec"]["drivers"] = step;
                object = client.replace(&own_path, &next).await?;
            }
            Ok(())
        };
        outcome = outcome.and(publish.await);
    }
    outcome
}

fn owned(object: &Value, node: &Node) -> Value {
    let (mut object, owner) = (object.clone(), &node.metadata);
    object["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "v1", "kind": "Node", "name": owner.name, "uid": owner.uid}]);
    object["metadata"]["annotations"][MIGRATED] = json!(MIGRATED_PLUGINS);
    object
}

/// Labels stay when their driver leaves, since volumes are bound to them.
fn node_patch(node: &Node, driver: &str, info: Option<&NodeInfo>) -> Option<Value> {
    let written = node.metadata.annotations.as_ref().and_then(|annotations| annotations.get(NODE_IDS));
    let before: Context = written.and_then(|text| serde_json::from_slice(text.as_bytes()).ok()).unwrap_or_default();
    let mut ids = before.clone();
    ids.remove(driver);
    ids.extend(info.map(|info| (driver.to_owned(), info.node_id.clone())));
    let mut labels = info.map(|info| info.topology.clone()).unwrap_or_default();
    labels.retain(|key, _| !node.metadata.labels.as_ref().is_some_and(|present| present.contains_key(key)));
    let annotation = (!ids.is_empty()).then(|| json!(ids).to_string());
    (ids != before || !labels.is_empty())
        .then(|| json!({"metadata": {"annotations": {NODE_IDS: annotation}, "labels": labels}}))
}

/// The lists of drivers to write in turn. The server lets an entry be removed or added, but not changed.
fn steps(object: &Value, driver: &str, info: Option<&NodeInfo>) -> Vec<Value> {
    let listed = object["spec"]["drivers"].as_array().into_iter().flatten();
    let (old, mut list): (Vec<_>, Vec<_>) = listed.cloned().partition(|entry| entry["name"] == driver);
    let new = info.map(|info| {
        let keys = (!info.topology.is_empty()).then(|| info.topology.keys().collect::<Vec<_>>());
        let mut entry = json!({"name": driver, "nodeID": info.node_id, "topologyKeys": keys});
        if let Some(count) = info.most_volumes {
            entry["allocatable"] = json!({"count": count});
        }
        entry
    });
    let same =
        |old: &Value, new: &Value| ["nodeID", "topologyKeys", "allocatable"].iter().all(|key| old[key] == new[key]);
    if old.first().zip(new.as_ref()).is_some_and(|(old, new)| same(old, new)) {
        return Vec::new();
    }
    let without = (!old.is_empty()).then(|| json!(list));
    let with = new.map(|new| {
        list.push(new);
        json!(list)
    });
    without.into_iter().chain(with).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn info(node_id: &str) -> NodeInfo {
        NodeInfo { node_id: node_id.into(), most_volumes: None, topology: [("zone".into(), "a".into())].into() }
    }

    #[test]
    fn a_changed_entry_is_removed_and_added() {
        let entry = |name: &str, id: &str| json!({"name": name, "nodeID": id, "topologyKeys": ["zone"]});
        let object = json!({"spec": {"drivers": [entry("d", "1"), entry("other", "9")]}});
        let others = json!([entry("other", "9")]);
        assert!(steps(&object, "d", Some(&info("1"))).is_empty() && steps(&object, "absent", None).is_empty());
        assert_eq!(
            steps(&object, "d", Some(&info("2"))),
            [others.clone(), json!([entry("other", "9"), entry("d", "2")])]
        );
        assert_eq!(steps(&object, "d", None), [others]);
    }

    #[test]
    fn the_annotation_keeps_other_drivers() {
        let metadata = json!({"labels": {"zone": "a"}, "annotations": {NODE_IDS: r#"{"d":"1"}"#}});
        let node = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        let written = |driver, info| {
            node_patch(&node, driver, info).map(|patch| patch["metadata"]["annotations"][NODE_IDS].clone())
        };
        let info = info("1");
        assert_eq!(written("d", Some(&info)), None);
        assert_eq!(written("e", Some(&info)), Some(json!(r#"{"d":"1","e":"1"}"#)));
        assert_eq!(written("d", None), Some(Value::Null));
    }
}
