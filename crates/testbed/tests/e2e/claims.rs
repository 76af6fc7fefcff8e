//! Persistent volumes on the node's own disk.

use crate::harness::*;

pub const CASES: &[Case] = &[case!(local_volume_outlives_its_pod), case!(local_volume_of_another_node_is_not_mounted)];

/// Binds the claim `data` to a local volume of `node`, in the case's shared directory.
pub fn claim(t: &Test, node: &str) -> Result<()> {
    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    let (size, modes) = (json!({"storage": "1Mi"}), ["ReadWriteOnce"]);
    let volume = json!({
        "capacity": size,
        "accessModes": modes,
        "local": {"path": t.shared("")},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    });
    t.api.create("/api/v1/persistentvolumes", &json!({"metadata": {"name": t.namespace}, "spec": volume}))?;
    let claim = json!({"volumeName": t.namespace, "accessModes": modes, "resources": {"requests": size}});
    t.add("persistentvolumeclaims", "data", json!({"spec": claim}))?;
    t.api.wait_for(&t.path("persistentvolumeclaims/data"), "bound", phase("Bound")).map(drop)
}

fn using_the_claim(script: &str) -> Value {
    let volumes = json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
    merge(running(script, json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]})), volumes)
}

fn local_volume_outlives_its_pod(t: &Test) -> Result<()> {
    claim(t, NODE)?;
    let grouped = json!({"securityContext": {"runAsUser": 1000, "fsGroup": 2000}});
    t.output("writer", merge(using_the_claim("echo kept >/data/file"), grouped))?;
    t.delete("writer")?;
    t.wait_gone("writer")?;
    assert_eq!(t.output("reader", using_the_claim("cat /data/file; stat -c %g /data/file"))?, "kept\n2000");
    Ok(())
}

fn local_volume_of_another_node_is_not_mounted(t: &Test) -> Result<()> {
    claim(t, "elsewhere")?;
    t.create("pod", using_the_claim("echo ran >/data/file"))?;
    t.wait_event("pod", "FailedMount", "NodeAffinity check failed")?;
    assert!(phase("Pending")(&t.get("pod")?) && t.lines("file").is_empty());
    Ok(())
}
