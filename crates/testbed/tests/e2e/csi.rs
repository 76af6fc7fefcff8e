//! CSI volumes. Each case has a driver of its own, which keeps its volumes, its log and its faults in the shared directory.

use std::os::unix::fs::MetadataExt;

use anyhow::Context;
use ferrolet_testbed::csi::{ATTACHMENTS, CSI_NODE, CsiDriver};
use ferrolet_testbed::{AGENT, AGENT_PORT, Agent};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(a_driver_is_announced),
    case!(data_outlives_its_pod),
    case!(a_volume_is_in_use_until_it_is_unstaged),
    case!(an_in_tree_disk_goes_to_its_driver),
    case!(block_volumes_reach_containers),
    case!(a_mounted_volume_grows),
    case!(inline_volumes_get_tokens),
    case!(an_ephemeral_claim_is_mounted),
    case!(an_exclusive_volume_has_one_pod),
    case!(a_faulty_driver_delays_only_its_pods),
    case!(mounts_outlive_agents_and_drivers).alone(),
];

const STAGE: &str = "STAGE_UNSTAGE_VOLUME";

fn driver<'a>(t: &'a Test, spec: Value, abilities: &[&str]) -> Result<CsiDriver<'a>> {
    driver_named(t, &t.namespace, spec, abilities)
}

/// The test program is the driver too. Unless `spec` says otherwise, nothing needs attaching.
fn driver_named<'a>(t: &'a Test, name: &'a str, spec: Value, abilities: &[&str]) -> Result<CsiDriver<'a>> {
    let spec = merge(json!({"attachRequired": false}), spec);
    CsiDriver::start(t.cluster, &std::env::current_exe()?, name, &t.shared(""), spec, abilities)
}

/// Deletes the pods, and waits until nothing of the driver is mounted or in use.
fn finish(t: &Test, driver: &CsiDriver) -> Result<()> {
    t.api.delete(&t.path("pods?gracePeriodSeconds=1"))?;
    eventually("the driver's volumes to be let go", || {
        let mounts = t.cluster.run(t.cluster.command("cat").arg("/proc/self/mountinfo"))?;
        let left = mounts.lines().find(|line| line.contains(&t.namespace));
        ensure!(left.is_none() && t.api.list(&t.path("pods"))?.is_empty(), "a pod is left, or {left:?}");
        ensure!(!in_use(driver, &t.api.get(NODE_PATH)?), "the node lists one as in use");
        Ok(())
    })?;
    driver.stop()
}

fn in_use(driver: &CsiDriver, node: &Value) -> bool {
    let prefix = format!("kubernetes.io/csi/{}^", driver.name());
    items(&node["status"]["volumesInUse"]).iter().any(|name| text(name).starts_with(&prefix))
}

fn calls(t: &Test, method: &str) -> Vec<Value> {
    let all = t.lines("calls").into_iter().filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    all.filter(|call| call["method"] == method).collect()
}

fn wait_call(t: &Test, method: &str, index: usize) -> Result<Value> {
    eventually(&format!("call {index} of {method}"), || {
        calls(t, method).into_iter().nth(index).context("there is none")
    })
}

fn mounting(script: &str, source: Value) -> Value {
    let volumes = json!({"volumes": [merge(json!({"name": "data"}), source)]});
    merge(running(script, json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]})), volumes)
}

fn claim(name: &str) -> Value {
    json!({"persistentVolumeClaim": {"claimName": name}})
}

fn remove(t: &Test, pod: &str) -> Result<()> {
    t.delete_within(pod, 1)?;
    t.wait_gone(pod)
}

/// The stock kubelet looks at a pod's volumes again only at the pod's next sync.
fn nudge_until<T>(t: &Test, what: &str, mut look: impl FnMut() -> Result<T>) -> Result<T> {
    eventually(what, || {
        t.patch("pod", json!({"metadata": {"annotations": {"nudge": fastrand::u64(..).to_string()}}}))?;
        look()
    })
}

fn a_driver_is_announced(t: &Test) -> Result<()> {
    let driver = driver(t, json!({}), &[])?;
    let (name, zone) = (driver.name(), format!("{}/zone", driver.name()));
    let (object, node) = (t.api.get(CSI_NODE)?, t.api.get(NODE_PATH)?);
    let expected = json!({"name": name, "nodeID": "the-node", "topologyKeys": [zone], "allocatable": {"count": 20}});
    assert_eq!(*entry(&object["spec"]["drivers"], "name", name), expected);
    assert_eq!(object["metadata"]["ownerReferences"][0]["uid"], uid(&node));
    let migrated = text(&object["metadata"]["annotations"]["storage.alpha.kubernetes.io/migrated-plugins"]);
    assert_eq!(migrated.split(',').filter(|plugin| plugin.starts_with("kubernetes.io/")).count(), 7, "{migrated}");
    let ids = |node: &Value| text(&node["metadata"]["annotations"]["csi.volume.kubernetes.io/nodeid"]).to_owned();
    assert_contains(&ids(&node), &format!(r#""{name}":"the-node""#));
    assert_eq!(node["metadata"]["labels"][&zone], "east");
    driver.stop()?;
    t.wait_node("the driver's ID to go", |node| !ids(node).contains(name)).map(drop)
}

fn data_outlives_its_pod(t: &Test) -> Result<()> {
    let driver = driver(t, json!({"podInfoOnMount": true}), &[STAGE])?;
    for name in ["stage", "publish"] {
        t.add("secrets", name, json!({"stringData": {"key": name}}))?;
    }
    let secret = |name| json!({"name": name, "namespace": t.namespace});
    let source = json!({
        "fsType": "ext4",
        "volumeAttributes": {"tier": "gold"},
        "nodeStageSecretRef": secret("stage"),
        "nodePublishSecretRef": secret("publish"),
    });
    driver.provision(&t.namespace, "data", json!({"csi": source, "mountOptions": ["noatime"]}))?;
    let writer = mounting("mkdir /data/sub; echo kept >/data/sub/file", claim("data"));
    t.output("writer", merge(writer, json!({"securityContext": {"runAsUser": 1000, "fsGroup": 2000}})))?;
    remove(t, "writer")?;

    let (stage, publish) = (wait_call(t, "NodeStageVolume", 0)?, wait_call(t, "NodePublishVolume", 0)?);
    let capability = json!({"mode": "SINGLE_NODE_WRITER", "type": "ext4", "flags": ["noatime"], "group": ""});
    assert_eq!([&stage["capability"], &publish["capability"]], [&capability; 2]);
    assert_eq!([&stage["secrets"]["key"], &publish["secrets"]["key"]], ["stage", "publish"]);
    assert_eq!(stage["context"], json!({"tier": "gold"}));
    assert_eq!([&publish["context"]["tier"], &publish["context"]["csi.storage.k8s.io/pod.name"]], ["gold", "writer"]);

    let read_only = json!({"persistentVolumeClaim": {"claimName": "data", "readOnly": true}});
    let mut reader = mounting("cat /data/file; stat -c %g /data/file; ! touch /data/new 2>/dev/null", read_only);
    reader["containers"][0]["volumeMounts"][0]["subPath"] = json!("sub");
    assert_eq!(t.output("reader", reader)?, "kept\n2000");
    assert_eq!(calls(t, "NodePublishVolume").pop().context("no call")?["readOnly"], true);
    finish(t, &driver)?;
    assert_eq!(t.lines("volumes/data/sub/file"), ["kept"]);
    Ok(())
}

fn a_volume_is_in_use_until_it_is_unstaged(t: &Test) -> Result<()> {
    let driver = driver(t, json!({"attachRequired": true}), &[STAGE])?;
    driver.provision(&t.namespace, "data", json!({}))?;
    t.create("pod", mounting(SLEEP, claim("data")))?;
    t.wait_node("the volume in use", |node| in_use(&driver, node))?;
    t.let_the_agent_work()?;
    assert_eq!(t.lines("calls"), [""; 0], "the driver was called before the volume was attached");
    eventually("the attachment", || driver.attach("data"))?;
    t.wait_ready("pod")?;
    assert_eq!(wait_call(t, "NodeStageVolume", 0)?["attachment"], json!({"device": "sdx"}));

    t.give("hang-NodeUnstageVolume")?;
    remove(t, "pod")?;
    wait_call(t, "NodeUnstageVolume", 0)?;
    t.let_the_agent_work()?;
    let attachment = format!("{ATTACHMENTS}/{}", driver.attachment("data"));
    assert!(in_use(&driver, &t.api.get(NODE_PATH)?) && t.api.find(&attachment)?.is_some());
    t.take("hang-NodeUnstageVolume")?;
    t.api.wait_gone(&attachment)?;
    finish(t, &driver)
}

fn an_in_tree_disk_goes_to_its_driver(t: &Test) -> Result<()> {
    let driver = driver_named(t, "ebs.csi.aws.com", json!({"attachRequired": true}), &[STAGE])?;
    let disk = json!({"awsElasticBlockStore": {"volumeID": "aws://east/vol-1", "fsType": "ext4"}});
    t.create("pod", mounting(&format!("echo kept >/data/file; {SLEEP}"), disk))?;
    eventually("the attachment", || driver.attach("vol-1"))?;
    t.wait_lines("volumes/vol-1/file", 1)?;
    assert_eq!(wait_call(t, "NodeStageVolume", 0)?["context"], json!({"partition": "0"}));
    finish(t, &driver)
}

fn with_device(script: &str, name: &str) -> Value {
    let volumes = json!({"volumes": [merge(json!({"name": "raw"}), claim(name))]});
    merge(running(script, json!({"volumeDevices": [{"name": "raw", "devicePath": "/dev/raw"}]})), volumes)
}

fn block_volumes_reach_containers(t: &Test) -> Result<()> {
    let driver = driver(t, json!({}), &[STAGE])?;
    driver.provision(&t.namespace, "raw", json!({"volumeMode": "Block"}))?;
    t.output("writer", with_device("test -b /dev/raw && echo kept | dd of=/dev/raw conv=fsync", "raw"))?;
    remove(t, "writer")?;

    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}]});
    let local = json!({
        "volumeMode": "Block",
        "csi": null,
        "local": {"path": t.shared("volumes/raw/device")},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    });
    driver.provision(&t.namespace, "local", local)?;
    for name in ["raw", "local"] {
        assert_eq!(t.output(name, with_device("head -c4 /dev/raw", name))?, "kept");
    }
    finish(t, &driver)
}

/// What a resizer leaves once it has done its half for the claim `data`.
fn resize(t: &Test, driver: &CsiDriver, size: &Value) -> Result<()> {
    let status = json!({
        "allocatedResources": size,
        "allocatedResourceStatuses": {"storage": "NodeResizePending"},
        "conditions": [{"type": "FileSystemResizePending", "status": "True"}],
    });
    t.api.patch(&t.path("persistentvolumeclaims/data/status"), &json!({"status": status}))?;
    let volume = format!("/api/v1/persistentvolumes/{}", driver.volume_name("data"));
    t.api.patch(&volume, &json!({"spec": {"capacity": size}})).map(drop)
}

fn a_mounted_volume_grows(t: &Test) -> Result<()> {
    let driver = driver(t, json!({}), &["EXPAND_VOLUME"])?;
    driver.provision(&t.namespace, "data", json!({}))?;
    let pod = t.start("pod", mounting(SLEEP, claim("data")))?;

    let (claim, size) = (t.path("persistentvolumeclaims/data"), json!({"storage": "2Mi"}));
    resize(t, &driver, &size)?;
    let status = nudge_until(t, "the claim to grow", || {
        let status = t.api.get(&claim)?["status"].take();
        ensure!(status["capacity"] == size, "its status is {status}");
        Ok(status)
    })?;
    assert!(status["allocatedResourceStatuses"].is_null() && status["conditions"].is_null(), "{status}");
    let call = wait_call(t, "NodeExpandVolume", 0)?;
    assert_eq!(call["bytes"], 2 << 20);
    assert_contains(text(&call["path"]), uid(&pod));
    t.wait_event("pod", "FileSystemResizeSuccessful", "")?;

    t.give("hang-NodeExpandVolume")?;
    resize(t, &driver, &json!({"storage": "3Mi"}))?;
    let asked = || calls(t, "NodeExpandVolume").into_iter().find(|call| call["bytes"] == 3 << 20);
    nudge_until(t, "another expansion", || asked().context("there is none"))?;
    t.delete_within("pod", 1)?;
    t.wait_stopped(&pod)?;
    t.let_the_agent_work()?;
    assert!(calls(t, "NodeUnpublishVolume").is_empty(), "the volume was unmounted while it grew");
    t.take("hang-NodeExpandVolume")?;
    finish(t, &driver)
}

fn inline_volumes_get_tokens(t: &Test) -> Result<()> {
    let spec = json!({
        "volumeLifecycleModes": ["Ephemeral"],
        "podInfoOnMount": true,
        "requiresRepublish": true,
        "tokenRequests": [{"audience": "vault"}],
    });
    let driver = driver(t, spec, &[STAGE, "VOLUME_MOUNT_GROUP"])?;
    t.add("secrets", "login", json!({"stringData": {"key": "old"}}))?;
    let source = json!({"csi": {"driver": driver.name(), "fsType": "ext4", "nodePublishSecretRef": {"name": "login"}}});
    t.start("pod", merge(mounting(SLEEP, source), json!({"securityContext": {"fsGroup": 2000}})))?;

    let first = wait_call(t, "NodePublishVolume", 0)?;
    assert_eq!([&first["context"]["csi.storage.k8s.io/ephemeral"], &first["capability"]["group"]], ["true", "2000"]);
    let volume = t.cluster.path(&t.shared(&format!("volumes/{}", text(&first["handle"]))));
    assert_eq!(volume.metadata()?.gid(), 0, "the group is the driver's to apply");
    let tokens: Value = serde_json::from_str(text(&first["context"]["csi.storage.k8s.io/serviceAccount.tokens"]))?;
    let review = json!({"spec": {"token": tokens["vault"]["token"], "audiences": ["vault"]}});
    assert_eq!(t.api.create("/apis/authentication.k8s.io/v1/tokenreviews", &review)?["status"]["authenticated"], true);
    text(&tokens["vault"]["expirationTimestamp"]).parse::<jiff::Timestamp>()?;

    t.api.patch(&t.path("secrets/login"), &json!({"stringData": {"key": "new"}}))?;
    let renewed = || calls(t, "NodePublishVolume").pop().filter(|call| call["secrets"]["key"] == "new");
    assert_eq!(
        nudge_until(t, "another publication", || renewed().context("there is none"))?["context"],
        first["context"]
    );
    assert!(calls(t, "NodeStageVolume").is_empty());
    finish(t, &driver)
}

fn an_ephemeral_claim_is_mounted(t: &Test) -> Result<()> {
    let driver = driver(t, json!({}), &[])?;
    let (size, modes) = (json!({"storage": "1Mi"}), ["ReadWriteOnce"]);
    let volume = json!({
        "capacity": size,
        "accessModes": modes,
        "storageClassName": driver.name(),
        "csi": {"driver": driver.name(), "volumeHandle": "scratch"},
    });
    t.api.create("/api/v1/persistentvolumes", &json!({"metadata": {"name": driver.name()}, "spec": volume}))?;
    let spec = json!({"accessModes": modes, "storageClassName": driver.name(), "resources": {"requests": size}});
    t.output("pod", mounting("echo ran >/data/file", json!({"ephemeral": {"volumeClaimTemplate": {"spec": spec}}})))?;
    assert_eq!(t.lines("volumes/scratch/file"), ["ran"]);
    finish(t, &driver)
}

fn an_exclusive_volume_has_one_pod(t: &Test) -> Result<()> {
    let driver = driver(t, json!({}), &[STAGE, "TELLS_WRITERS_APART"])?;
    driver.provision(&t.namespace, "data", json!({"accessModes": ["ReadWriteOncePod"]}))?;
    t.start("first", mounting(SLEEP, claim("data")))?;
    t.create("second", mounting(SLEEP, claim("data")))?;
    t.wait_event("second", "FailedMount", "ReadWriteOncePod")?;
    let published = calls(t, "NodePublishVolume");
    assert_eq!((published.len(), text(&published[0]["capability"]["mode"])), (1, "SINGLE_NODE_SINGLE_WRITER"));
    remove(t, "first")?;
    t.wait_ready("second")?;
    finish(t, &driver)
}

fn a_faulty_driver_delays_only_its_pods(t: &Test) -> Result<()> {
    let driver = driver(t, json!({}), &[STAGE])?;
    driver.provision(&t.namespace, "data", json!({}))?;
    for fault in ["hang-NodeStageVolume", "nonsense-NodePublishVolume", "crash-NodePublishVolume"] {
        t.give(fault)?;
    }
    t.create("pod", mounting(SLEEP, claim("data")))?;
    wait_call(t, "NodeStageVolume", 0)?;
    t.let_the_agent_work()?;
    t.take("hang-NodeStageVolume")?;
    t.wait_event("pod", "FailedMount", "")?;
    t.take("nonsense-NodePublishVolume")?;

    // It dies with the volume mounted and no answer given. The pod that gives up must not leave that mount behind.
    driver.service().wait()?;
    t.take("crash-NodePublishVolume")?;
    t.let_the_agent_work()?;
    assert!(phase("Pending")(&t.get("pod")?));
    t.delete_within("pod", 1)?;
    driver.service().start()?;
    t.wait_gone("pod")?;

    t.give("refuse-NodePublishVolume")?;
    t.create("next", mounting(SLEEP, claim("data")))?;
    t.wait_event("next", "FailedMount", "refused on request")?;
    t.take("refuse-NodePublishVolume")?;
    t.wait_ready("next")?;
    finish(t, &driver)
}

fn mounts_outlive_agents_and_drivers(t: &Test) -> Result<()> {
    let driver = driver(t, json!({"attachRequired": true}), &[STAGE, "GET_VOLUME_STATS"])?;
    // The stock kubelet reports volumes in use only with the node's status.
    let quick = json!({"nodeStatusUpdateFrequency": "1s", "volumeStatsAggPeriod": "1s"});
    let (own, stock) = (t.agent.with_config(quick.clone()), Agent::stock().with_config(quick));
    let nodes = t.api.watch("/api/v1/nodes")?;
    // Each has a file system and a device, and its container ends once when `quit` appears in the first.
    let start = |name: &str| -> Result<Value> {
        let raw = format!("{name}-raw");
        driver.provision(&t.namespace, name, json!({}))?;
        driver.provision(&t.namespace, &raw, json!({"volumeMode": "Block"}))?;
        let script =
            "test -b /dev/raw && echo run >>/data/runs; trap exit TERM; until rm /data/quit; do sleep 0.2; done";
        let mut spec = with_device(script, &raw);
        spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
        spec["volumes"] = json!([spec["volumes"][0], merge(json!({"name": "data"}), claim(name))]);
        t.create(name, spec)?;
        eventually("the attachments", || driver.attach(name).and_then(|()| driver.attach(&raw)))?;
        t.wait_ready(name)
    };
    let restart = |name: &str| -> Result<()> {
        t.give(&format!("volumes/{name}/quit"))?;
        t.wait_lines(&format!("volumes/{name}/runs"), 2)
    };

    t.cluster.start_agent(&stock)?;
    let first = start("first")?;
    t.cluster.start_agent(&own)?;
    restart("first")?;
    let second = start("second")?;

    t.cluster.service(AGENT).kill()?;
    t.cluster.start_agent(&own)?;
    eventually("the driver's figures", || {
        let metrics = t.cluster.https(AGENT_PORT)?.get("/metrics")?.success()?;
        let labels = format!(r#"{{namespace="{}",persistentvolumeclaim="second"}}"#, t.namespace);
        ensure!(metrics.contains(&format!("kubelet_volume_stats_used_bytes{labels} 300")), "they are missing");
        Ok(())
    })?;
    // The devices are kept open by the pods' pins, and so outlive their driver.
    driver.service().kill()?;
    t.delete_within("first", 1)?;
    t.wait_stopped(&first)?;
    driver.service().start()?;
    t.wait_directory_gone(&first)?;

    t.cluster.start_agent(&stock)?;
    assert_eq!(instances(&t.wait_ready("second")?), instances(&second));
    restart("second")?;
    let name = json!(format!("kubernetes.io/csi/{}^second", driver.name()));
    let listed = |change: &ferrolet_testbed::Change| items(&change.object["status"]["volumesInUse"]).contains(&name);
    assert!(
        nodes.history(NODE)?.iter().skip_while(|change| !listed(change)).all(listed),
        "it was once reported unused"
    );
    finish(t, &driver)?;
    assert_eq!([t.lines("volumes/first/runs"), t.lines("volumes/second/runs")], [["run"; 2]; 2]);
    Ok(())
}
