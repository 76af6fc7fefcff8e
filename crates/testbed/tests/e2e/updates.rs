//! Changing a running pod: its image, its size, and containers added for debugging.

use ferrolet_testbed::images::{BUSYBOX, BUSYBOX_2};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(new_image_restarts_only_its_container),
    case!(new_image_rescues_a_stuck_pod),
    case!(resize_happens_in_place),
    case!(resize_restarts_when_asked_to),
    case!(impossible_resize_is_infeasible),
    case!(debug_container_sees_its_target),
];

fn set_image(t: &Test, image: &str) -> Result<Value> {
    t.patch("pod", json!({"spec": {"containers": [{"name": "main", "image": image}]}}))
}

fn new_image_restarts_only_its_container(t: &Test) -> Result<()> {
    let containers = ["main", "other"].map(|name| container(name, SLEEP, json!({})));
    let before = t.start("pod", json!({"containers": containers, "terminationGracePeriodSeconds": 1}))?;
    set_image(t, BUSYBOX_2)?;
    let after =
        t.wait("pod", "restarted", |pod| restarts(pod) == 1 && ready(pod) && pod["status"]["observedGeneration"] == 2)?;
    assert_eq!(main_of(&after)["image"], BUSYBOX_2);
    assert_eq!(t.exec("pod", "echo $IMAGE_VERSION")?, "2");
    assert_eq!(status_of(&after, "other")["containerID"], status_of(&before, "other")["containerID"]);
    assert_eq!(after["status"]["podIP"], before["status"]["podIP"]);
    Ok(())
}

fn new_image_rescues_a_stuck_pod(t: &Test) -> Result<()> {
    t.create("pod", sleeping(json!({"image": "localhost:5000/typo:1"})))?;
    t.wait_stuck("pod", &["ErrImagePull", "ImagePullBackOff"])?;
    set_image(t, BUSYBOX)?;
    assert_eq!(restarts(&t.wait_ready("pod")?), 0);
    Ok(())
}

fn memory(amount: &str) -> Value {
    json!({"requests": {"memory": amount}, "limits": {"memory": amount}})
}

fn resize(t: &Test, resources: Value) -> Result<Value> {
    t.patch("pod/resize", json!({"spec": {"containers": [{"name": "main", "resources": resources}]}}))
}

fn wait_resized(t: &Test, mebibytes: u64) -> Result<Value> {
    let is_resized = |pod: &Value| main_of(pod)["resources"]["limits"]["memory"] == format!("{mebibytes}Mi");
    let pod = t.wait("pod", "resized", |pod| {
        is_resized(pod) && ready(pod) && condition(pod, "PodResizeInProgress").is_null()
    })?;
    let limit = t.exec("pod", "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes")?;
    assert_eq!(limit, (mebibytes << 20).to_string());
    Ok(pod)
}

fn resize_happens_in_place(t: &Test) -> Result<()> {
    t.start("pod", sleeping(json!({"resources": memory("64Mi")})))?;
    resize(t, memory("128Mi"))?;
    let pod = wait_resized(t, 128)?;
    assert_eq!(restarts(&pod), 0);
    assert_eq!(main_of(&pod)["allocatedResources"]["memory"], "128Mi");
    Ok(())
}

fn resize_restarts_when_asked_to(t: &Test) -> Result<()> {
    let policy = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    let spec = sleeping(json!({"resources": memory("64Mi"), "resizePolicy": policy}));
    t.start("pod", merge(spec, json!({"terminationGracePeriodSeconds": 1})))?;
    resize(t, memory("96Mi"))?;
    t.wait("pod", "restarted", |pod| restarts(pod) == 1)?;
    wait_resized(t, 96).map(drop)
}

fn impossible_resize_is_infeasible(t: &Test) -> Result<()> {
    t.start("pod", sleeping(json!({"resources": {"requests": {"cpu": "10m"}}})))?;
    resize(t, json!({"requests": {"cpu": "4000"}}))?;
    let pod = t.wait("pod", "infeasible", |pod| condition(pod, "PodResizePending")["reason"] == "Infeasible")?;
    assert!(ready(&pod) && restarts(&pod) == 0, "{}", pod["status"]);
    assert_eq!(main_of(&pod)["allocatedResources"]["cpu"], "10m");
    Ok(())
}

fn debug_container_sees_its_target(t: &Test) -> Result<()> {
    t.start("pod", json!({}))?;
    let debug = container("debug", "ps; exit 5", json!({"targetContainerName": "main"}));
    t.patch("pod/ephemeralcontainers", json!({"spec": {"ephemeralContainers": [debug]}}))?;
    let pod = t.wait("pod", "debugged", |pod| status_of(pod, "debug")["state"]["terminated"]["exitCode"] == 5)?;
    assert_contains(&t.logs("pod", "container=debug")?, "sleep 86400");
    assert!(ready(&pod) && phase("Running")(&pod), "{}", pod["status"]);
    Ok(())
}
