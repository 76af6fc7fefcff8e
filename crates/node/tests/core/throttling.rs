//! The API server answers every call with 429.

use ferrolet_api::fake::Fault;

use crate::rig::{Rig, pass, plain, steady, summary};

#[tokio::test(start_paused = true)]
async fn a_throttled_node_eases_off_looks_after_its_pods_and_catches_up() {
    let rig = Rig::new(steady);
    rig.run("web", plain()).await;
    rig.run("untouched", plain()).await;
    rig.api.set_faults(|_| Fault::Refuse(429));
    rig.api.cut_watches();
    rig.sim.exit("web", "app", 1);
    rig.create("new", plain());
    pass(60).await;
    assert_eq!(rig.times("web", "started").len(), 2);

    // Each refusal asks for a second's peace.
    let before = rig.api.calls().len();
    pass(300).await;
    let calls = rig.api.calls().split_off(before);
    for path in calls.iter().map(|call| &call.path) {
        let count = calls.iter().filter(|call| call.path == *path).count();
        assert!(count <= 300, "{count} calls to {path}");
    }

    rig.api.clear_faults();
    pass(60).await;
    let pods = ["web", "untouched", "new"].map(|name| summary(&rig.get(name)));
    assert_eq!(pods, ["Running ready app#1:running", "Running ready app#0:running", "Running ready app#0:running"]);
}
