//! When things happen: back-offs, resyncs, and the end of a pod's task.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use ferrolet_node::Error;
use ferrolet_sim::{Fault, Op, Script, SimSettings};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use crate::rig::{READY, Rig, app, cpus, exec, pass, plain, secs, steady};

/// The seconds from each exit to the next start.
fn waits(rig: &Rig) -> Vec<u64> {
    let starts = rig.times("web", "started").into_iter().skip(1);
    starts.zip(rig.times("web", "exited")).map(|(start, exit)| (start - exit).as_secs()).collect()
}

type CallLog = Arc<Mutex<Vec<(String, Instant)>>>;

/// Notes the pod and the time of each call of one kind, and gives it this fate.
fn log_calls(rig: &Rig, op: Op, fault: Fault) -> CallLog {
    let log = CallLog::default();
    let writer = Arc::clone(&log);
    rig.sim.set_faults(move |call| {
        if call.op != op {
            return Fault::Serve;
        }
        writer.lock().push((call.pod.to_string(), Instant::now()));
        fault.clone()
    });
    log
}

fn gaps(log: &CallLog, uid: &str) -> Vec<Duration> {
    let times: Vec<Instant> = log.lock().iter().filter(|(pod, _)| pod == uid).map(|(_, at)| *at).collect();
    times.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[tokio::test(start_paused = true)]
async fn crash_back_off_doubles_and_resets_after_ten_good_minutes() {
    for restarts in [false, true] {
        let rig = Rig::new(|_, attempt| Script::exits(secs(if attempt == 8 { 601 } else { 1 }), 1));
        rig.create("web", plain());
        while waits(&rig).len() < 11 {
            pass(37).await;
            if restarts {
                rig.restart().await;
            }
        }
        assert_eq!(waits(&rig)[..11], [0, 10, 20, 40, 80, 160, 300, 300, 0, 10, 20], "with restarts: {restarts}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_image_or_size_ends_a_back_off() {
    for change in [json!({"image": "app:2"}), cpus(2)] {
        let rig = Rig::new(|_, _| Script::exits(secs(1), 1));
        rig.create("web", app(cpus(1), json!({})));
        rig.until("web", "Running app#4:CrashLoopBackOff").await;
        let changed = rig.elapsed();
        rig.patch_spec("web", app(change.clone(), json!({})));
        assert!(rig.until_effect("web", "started app#5").await - changed < secs(1), "{change}");
    }
}

#[tokio::test(start_paused = true)]
async fn pulls_back_off_and_an_outage_does_not_count() {
    let rig = Rig::new(steady);
    rig.spoil("web", Op::Pull, usize::MAX, Fault::Fail(Error::Unavailable("down".into())));
    rig.create("web", plain());
    pass(30).await;
    let log = log_calls(&rig, Op::Pull, Fault::Fail(Error::failed("not found")));
    pass(1000).await;
    assert_eq!(gaps(&log, "web").iter().map(Duration::as_secs).collect::<Vec<_>>(), [10, 20, 40, 80, 160, 300, 300]);
}

#[tokio::test(start_paused = true)]
async fn sandboxes_that_die_at_once_are_not_made_in_a_hot_loop() {
    let rig = Rig::idle(SimSettings { sandbox_time: Duration::from_millis(50), ..SimSettings::default() }, steady);
    let runtime = rig.sim.clone();
    rig.sim.set_faults(move |call| {
        runtime.kill_sandbox(&call.pod);
        Fault::Serve
    });
    rig.start();
    rig.create("web", plain());
    pass(30).await;
    assert!((3..10).contains(&rig.times("web", "made sandbox").len()), "{:?}", rig.times("web", "made sandbox"));
    rig.sim.clear_faults();
    rig.until("web", READY).await;
}

#[tokio::test(start_paused = true)]
async fn each_pod_resyncs_on_its_own_jittered_schedule_and_sooner_after_an_error() {
    let rig = Rig::tuned(steady, |settings| settings.resync_period = secs(60));
    let names = ["a", "b", "c"];
    for name in names {
        rig.run(name, plain()).await;
    }
    let log = log_calls(&rig, Op::Observe, Fault::Serve);
    pass(400).await;
    let all: Vec<Duration> = names.iter().flat_map(|name| gaps(&log, name)).collect();
    assert!(all.len() >= 9 && all.iter().all(|gap| (secs(60)..=secs(91)).contains(gap)), "{all:?}");
    assert_eq!(all.iter().collect::<BTreeSet<_>>().len(), all.len());

    let log = log_calls(&rig, Op::Observe, Fault::Fail(Error::Unavailable("down".into())));
    pass(150).await;
    let retries = gaps(&log, "a");
    assert!(retries[0] < secs(1) && retries.iter().all(|gap| *gap < secs(8)) && retries.len() < 40, "{retries:?}");
    assert_eq!(rig.past("a"), ["Pending", READY]);
}

#[tokio::test(start_paused = true)]
async fn a_runtime_that_gives_no_hints_is_polled() {
    let mut settings = SimSettings::default();
    settings.capabilities.notifies = false;
    let rig = Rig::idle(settings, |_, _| Script::exits(Duration::from_millis(4500), 0));
    rig.start();
    rig.create("web", app(json!({}), json!({"restartPolicy": "Never"})));
    rig.until("web", "Succeeded app#0:exit(0)").await;
    assert_eq!(rig.elapsed().as_secs(), 5);
}

#[tokio::test(start_paused = true)]
async fn nothing_outlives_a_pod() {
    let rig = Rig::new(steady);
    rig.api.put("/api/v1/namespaces/default/configmaps/settings", json!({"data": {"a": "b"}}));
    pass(5).await;
    let census = || (tokio::runtime::Handle::current().metrics().num_alive_tasks(), rig.api.open_watches());
    let before = census();
    let container = json!({"livenessProbe": exec("l"), "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    rig.run("web", app(container, json!({"volumes": [{"name": "v", "configMap": {"name": "settings"}}]}))).await;
    rig.create("refused", app(cpus(99), json!({})));
    rig.until("refused", "Failed OutOfcpu").await;
    assert!(census() > before);
    rig.delete("web", 30);
    rig.delete("refused", 30);
    pass(120).await;
    assert_eq!((census(), rig.control().pods().len()), (before, 0));
}

#[tokio::test(start_paused = true)]
async fn network_probes_of_pods_that_started_close_together_share_a_wake_up() {
    let rig = Rig::new(steady);
    let probed = || app(json!({"livenessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1}}), json!({}));
    for n in 0..10 {
        rig.create(&format!("web-{n}"), probed());
        tokio::time::sleep(Duration::from_millis(7)).await;
    }
    pass(5).await;
    let log = log_calls(&rig, Op::Probe, Fault::Serve);
    pass(10).await;
    assert_eq!(gaps(&log, "web-3"), [secs(1); 9]);
    let wake_ups: BTreeSet<_> = log.lock().iter().map(|(_, at)| *at).collect();
    assert!(log.lock().len() == 100 && wake_ups.len() <= 20, "{wake_ups:?}");
}
