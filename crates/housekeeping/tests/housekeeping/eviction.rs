//! Shortages and storage limits.

use ferrolet_backend::Pressure;
use ferrolet_linux::pressure::Signal::{Memory, NodeBytes};
use serde_json::json;
use tokio::time::sleep;

use crate::rig::*;

const CALM: Pressure = Pressure { memory: false, disk: false, pids: false };
const CRITICAL: i32 = 2_000_000_000;
const MET: &str = "EvictionThresholdMet";

#[tokio::test(start_paused = true)]
async fn an_idle_node_measures_no_pod() {
    let rig = Rig::new(&[("a", 0, 100)]);
    let journal = rig.play(&settings(&[(Memory, 100, None), (NodeBytes, 100, None)]), CALM, sleep(3600 * SECOND)).await;
    assert_eq!((journal, rig.measurements.lock().len()), (vec![], 0));
}

#[tokio::test(start_paused = true)]
async fn a_memory_shortage_is_met_at_once_even_while_a_disk_hangs() {
    let rig = Rig::new(&[("small", 0, 100), ("hog", 0, 100), ("critical", CRITICAL, 450)]);
    rig.world.send_modify(|world| world.hangs_on_disks = true);
    let script = async {
        sleep(3 * SECOND).await;
        rig.set_use("hog", 360);
        sleep(100 * SECOND).await;
    };
    assert_eq!(
        rig.play(&settings(&[(Memory, 100, None), (NodeBytes, 100, None)]), CALM, script).await,
        ["3 memory true disk false", &format!("3 {MET}"), "3 evict hog in 1", "33 memory false disk false"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_victim_that_keeps_eating_loses_its_grace() {
    let rig = Rig::new(&[("small", 0, 100), ("hog", 0, 650)]);
    let script = async {
        sleep(7 * SECOND).await;
        rig.set_use("hog", 820);
        sleep(SECOND / 2).await;
        rig.set_use("hog", 870);
        sleep(10 * SECOND).await;
    };
    let journal = rig.play(&settings(&[(Memory, 100, None), (Memory, 300, Some(5 * SECOND))]), CALM, script).await;
    assert_eq!(journal[2..], ["5 evict hog in 20", "7 evict hog in 1", "7 stop hog in 0"]);
}

#[tokio::test(start_paused = true)]
async fn a_victim_that_never_goes_is_passed_over_and_a_critical_pod_is_spared() {
    let rig = Rig::new(&[("a", 0, 300), ("b", 0, 200), ("critical", CRITICAL, 450)]);
    rig.world.send_modify(|world| world.stuck = true);
    let mut journal = rig.play(&settings(&[(Memory, 100, None)]), CALM, sleep(600 * SECOND)).await;
    journal.retain(|line| !line.ends_with(MET));
    assert_eq!(journal, ["0 memory true disk false", "0 evict a in 1", "31 evict b in 1"]);
}

#[tokio::test(start_paused = true)]
async fn a_short_disk_loses_its_garbage_before_any_pod() {
    for (image_size, used, evictions) in [(300, 650, &[][..]), (10, 940, &["5 evict a in 1"])] {
        let rig = Rig::new(&[("a", 0, used)]);
        rig.world.send_modify(|world| {
            world.images = vec![image("unused", image_size, false), image("used", 1, true)];
            world.ended = vec![pod("job", 0, json!({}))];
        });
        let journal = rig.play(&settings(&[(NodeBytes, 100, None)]), CALM, sleep(20 * SECOND)).await;
        let reclaim =
            ["0 memory false disk true", &format!("0 {MET}"), "0 remove container job", "0 remove image unused"];
        assert_eq!(journal, [&reclaim, evictions].concat());
    }
}

#[tokio::test(start_paused = true)]
async fn an_ended_pod_that_cannot_be_read_spares_no_other() {
    let rig = Rig::new(&[("a", 0, 950)]);
    rig.world.send_modify(|world| world.ended = ["unreadable", "job"].map(|name| pod(name, 0, json!({}))).into());
    let journal = rig.play(&settings(&[(NodeBytes, 100, None)]), CALM, sleep(SECOND)).await;
    assert_eq!(journal[2..], ["0 remove container job", "0 ContainerGCFailed"]);
}

#[tokio::test(start_paused = true)]
async fn pressure_from_before_a_restart_holds_for_the_transition_period() {
    let (rig, shown) = (Rig::new(&[("a", 0, 1)]), Pressure { disk: true, ..CALM });
    assert_eq!(rig.play(&settings(&[]), shown, sleep(100 * SECOND)).await, ["30 memory false disk false"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_over_its_storage_limit_is_evicted_once_and_no_other_is_measured() {
    let rig = Rig::new(&[("unlimited", 0, 500)]);
    rig.world.send_modify(|world| {
        world.pods.push((pod("limited", 0, json!({"sizeLimit": "100"})), 100));
        world.stuck = true;
    });
    let script = async {
        sleep(15 * SECOND).await;
        rig.set_use("limited", 101);
        sleep(100 * SECOND).await;
    };
    assert_eq!(rig.play(&settings(&[]), CALM, script).await, ["20 evict limited in 1"]);
    assert_eq!(*rig.measurements.lock(), ["limited"; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_all_pods_that_is_refused_is_tried_again() {
    let (rig, mut settings) = (Rig::new(&[("a", 0, 600)]), settings(&[]));
    settings.enforce_allocatable = true;
    let script = async {
        sleep(SECOND).await;
        rig.set_use("a", 1);
        sleep(600 * SECOND).await;
    };
    assert_eq!(
        rig.play(&settings, CALM, script).await,
        ["0 FailedNodeAllocatableEnforcement", "60 NodeAllocatableEnforced"]
    );
}
