//! The CRI calls that any agent must make, with the settings of the benchmark's pods. The field numbers are the CRI's.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::images::BUSYBOX;
use ferrolet_testbed::object::SLEEP;
use ferrolet_testbed::{Cluster, PATIENCE};

use super::Times;
use super::grpc::{Connection, Message};

const FILES: &str = "/var/log/floor";
const MOUNTS: [&str; 3] = ["/etc/hosts", "/dev/termination-log", "/var/run/secrets/token"];
const MASKED: &str = "/proc/asound /proc/acpi /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/timer_list /proc/timer_stats /proc/sched_debug /proc/scsi /sys/firmware /sys/devices/virtual/powercap";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";
const OWN_PROCESSES: u64 = 1;
const EXITED: u64 = 2;
const GRACE_SECONDS: u64 = 30;
/// Lets the runtime finish with the pod before.
const REST: Duration = Duration::from_millis(100);

/// Its sandbox and its container, each as a request that names it.
struct Pod {
    sandbox: Message,
    container: Message,
}

pub fn measure(cluster: &Cluster, samples: usize) -> Result<Vec<Times>> {
    cluster.write(&format!("{FILES}/mounted"), "")?;
    let cri = &mut Connection::open(&cluster.path("/run/containerd/containerd.sock"))?;
    let times = (0..samples).map(|_| sample(cri)).collect();
    fs::remove_dir_all(cluster.path(FILES))?;
    times
}

fn sample(cri: &mut Connection) -> Result<Times> {
    let began = Instant::now();
    let pod = start(cri, SLEEP)?;
    let start_time = began.elapsed();
    sleep(REST);

    let began = Instant::now();
    cri.call("StopContainer", &pod.container.clone().with_number(2, GRACE_SECONDS))?;
    cri.call("StopPodSandbox", &pod.sandbox)?;
    let delete = began.elapsed();
    remove(cri, &pod)?;

    let began = Instant::now();
    let pod = start(cri, "true")?;
    let exited = pod.container.clone().with(2, Message::default().with_number(1, EXITED));
    while cri.call("ListContainers", &Message::default().with(1, &exited))?.is_empty() {
        ensure!(began.elapsed() < PATIENCE, "the container never ended");
        sleep(Duration::from_millis(1));
    }
    // Every agent frees a pod's address before it reports the pod's end.
    cri.call("StopPodSandbox", &pod.sandbox)?;
    let job = began.elapsed();
    remove(cri, &pod)?;
    Ok(Times { start: start_time, delete, job })
}

/// The pod has no labels, so the agent takes no notice of it.
fn start(cri: &mut Connection, script: &str) -> Result<Pod> {
    let new = Message::default;
    let namespaces = new().with_number(2, OWN_PROCESSES);
    // The sandbox has the runtime's default seccomp profile, and the container has none.
    let security = new().with(1, &namespaces).with(9, new());
    let sandbox = new()
        .with(1, new().with(1, "floor").with(2, "floor").with(3, "default"))
        .with(2, "floor")
        .with(3, FILES)
        .with(4, new().with(1, "10.96.0.10"))
        .with(8, new().with(1, "/kubepods/besteffort").with(2, security));
    let sandbox_id = id(&cri.call("RunPodSandbox", &new().with(1, &sandbox))?)?;

    let security = new().with(3, namespaces).with_each(13, MASKED.split(' ')).with_each(14, READ_ONLY.split(' '));
    let resources = new().with_number(1, 100_000).with_number(3, 2).with_number(5, 1000);
    let container = new()
        .with(1, new().with(1, "main"))
        .with(2, new().with(1, BUSYBOX))
        .with_each(3, ["sh", "-c", script])
        .with_each(7, MOUNTS.map(|path| new().with(1, path).with(2, format!("{FILES}/mounted"))))
        .with(11, "0.log")
        .with(15, new().with(1, resources).with(2, security));
    let container = id(&cri.call("CreateContainer", &sandbox_id.clone().with(2, container).with(3, sandbox))?)?;
    cri.call("StartContainer", &container)?;
    Ok(Pod { sandbox: sandbox_id, container })
}

fn remove(cri: &mut Connection, pod: &Pod) -> Result<()> {
    cri.call("RemovePodSandbox", &pod.sandbox)?;
    sleep(REST);
    Ok(())
}

/// An answer that is one short string, after its tag and its length.
fn id(answer: &[u8]) -> Result<Message> {
    Ok(Message::default().with(1, answer.get(2..).context("the answer has no id")?))
}
