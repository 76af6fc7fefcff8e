//! What a start finds on the disk, and the Node's list, against the in-process API server. No driver is registered.

use std::fs;

use ferrolet_api::{
    RecorderOptions,
    fake::{FakeApi, Fault, Method},
};
use ferrolet_backend::{NodeBackend, NodeDescription};
use ferrolet_heartbeat::{Heartbeat, HeartbeatSettings};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use super::*;
use crate::book::{Form, User, VolumeId};

const NODE: &str = "/api/v1/nodes/n";
const SECOND: Duration = Duration::from_secs(1);

struct Machine;

#[async_trait]
impl NodeBackend for Machine {
    async fn describe(&self) -> Result<NodeDescription> {
        Ok(NodeDescription::sized("2", "4Gi", 110))
    }
}

struct Rig {
    api: FakeApi,
    root: TempDir,
    disk: Disk,
    id: VolumeId,
}

fn user(pod: &str) -> User {
    User { pod: pod.into(), name: "pv".into() }
}

impl Rig {
    fn new(form: Form) -> Self {
        let root = tempfile::tempdir().unwrap();
        let id = VolumeId { driver: "d".into(), handle: "h^1".into(), form };
        Self { api: FakeApi::new(), disk: Disk::new(root.path()).unwrap(), root, id }
    }

    fn recover(&self) -> Arc<Csi> {
        Csi::new(self.api.client(), "n", self.root.path()).unwrap()
    }

    /// Follows a Node that has the volume attached and in use.
    async fn follow(&self, csi: &Arc<Csi>) {
        let recorder = Recorder::new(self.api.client(), "n", RecorderOptions::default());
        let heartbeat =
            Heartbeat::new(Some(self.api.client()), recorder, Arc::new(Machine), HeartbeatSettings::new("n"));
        let (node, name) = (heartbeat.handle(), self.id.unique_name());
        tokio::spawn(heartbeat.run());
        sleep(2 * SECOND).await;
        let status = json!({"volumesInUse": [name], "volumesAttached": [{"name": name, "devicePath": ""}]});
        node.patch_status(&json!({"status": status})).await.unwrap();
        tokio::spawn(in_use::keep_true(csi.clone(), node));
        timeout(3600 * SECOND, csi.usable.subscribe().changed()).await.unwrap().unwrap();
        sleep(SECOND).await;
    }

    fn in_use(&self) -> Value {
        self.api.get(NODE).unwrap()["status"]["volumesInUse"].take()
    }

    /// Leaves pod `a` with a mount whose record is damaged.
    fn damage_a_mount(&self) {
        let place = self.disk.place(&user("a"), false).unwrap();
        fs::create_dir_all(&place.target).unwrap();
        fs::write(place.target.with_file_name("vol_data.json"), "{").unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_removal_whose_answer_was_lost_counts_as_done() {
    let rig = Rig::new(Form::Files);
    let (csi, name) = (rig.recover(), rig.id.unique_name());
    let enter = |book: &mut Book| {
        book.enter(&rig.id, &user("a"), false);
        book.change(&rig.id, |held| held.attached = true);
    };
    csi.book.send_modify(enter);
    rig.follow(&csi).await;

    rig.api.set_faults(|call| match call.method {
        Method::GET => Fault::DropRequest,
        _ if call.body["status"]["volumesInUse"] == json!([]) => Fault::LoseReply,
        _ => Fault::Serve,
    });
    rig.api.cut_watches();
    sleep(SECOND).await;
    csi.book.send_modify(|book| book.volumes.clear());
    rig.api.wait_for(NODE, |node| node["status"]["volumesInUse"] != json!([name])).await;
    csi.book.send_modify(enter);
    sleep(5 * SECOND).await;
    assert!(!csi.usable.borrow().contains(&name), "it may be mounted while the server lists {}", rig.in_use());

    rig.api.clear_faults();
    timeout(3600 * SECOND, csi.usable.subscribe().wait_for(|usable| usable.contains(&name))).await.unwrap().unwrap();
    assert_eq!(rig.in_use(), json!([name]));
}

#[tokio::test(start_paused = true)]
async fn a_staged_volume_without_a_record_stays_in_use() {
    let rig = Rig::new(Form::Files);
    fs::create_dir_all(rig.disk.staging(&rig.id).unwrap().text()).unwrap();
    let csi = rig.recover();
    rig.follow(&csi).await;
    assert_eq!(rig.in_use(), json!([rig.id.unique_name()]));
    assert_eq!(csi.book.borrow().unused(), [rig.id]);
}

#[tokio::test]
async fn nothing_is_unstaged_under_a_mount_without_a_record() {
    let rig = Rig::new(Form::Files);
    let staging = rig.disk.staging(&rig.id).unwrap();
    // With only its record left, no driver has to be asked.
    staging.begin(&rig.id, None).and_then(|_| staging.end()).unwrap();
    rig.damage_a_mount();
    let csi = rig.recover();
    assert!(csi.unstage(&rig.id).await.is_err());

    csi.clone().withdraw(&"a".into()).await.unwrap();
    csi.unstage(&rig.id).await.unwrap();
    assert!(csi.book.borrow().volumes.is_empty());
}

#[test]
fn a_mount_without_a_record_keeps_an_exclusive_volume() {
    let rig = Rig::new(Form::Files);
    rig.damage_a_mount();
    let mut book = rig.disk.recover().unwrap();
    assert!(!book.enter(&rig.id, &user("b"), true));
    assert!(book.unused().is_empty() && book.enter(&rig.id, &user("a"), true));
}

/// The stock kubelet makes the pod's link after it has published the device, and removes it before it unpublishes.
#[test]
fn a_published_device_without_its_link_is_found() {
    let rig = Rig::new(Form::Block("pv".into()));
    let place = rig.disk.place(&user("a"), true).unwrap();
    place.record(&rig.id, "pv", "n", None).and_then(|()| place.begin()).unwrap();
    fs::write(&place.target, "").unwrap();
    fs::remove_file(&place.block.as_ref().unwrap().link).unwrap();
    assert_eq!(rig.disk.recover().unwrap().of_pod(&"a".into()), [(user("a"), Some(rig.id))]);
    assert!(place.is_begun().unwrap());
}
