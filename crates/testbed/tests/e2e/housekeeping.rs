//! Log rotation and garbage collection.

use std::fs;

use ferrolet_testbed::images::REGISTRY;

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(flood_is_rotated_and_followed).alone().stock_fails("looks at logs on a timer"),
    case!(unused_images_are_removed).alone().stock_fails("at times spares every image in its first pass"),
    case!(dangling_log_links_are_removed).alone(),
];

fn log_files(t: &Test, pod: &Value) -> Result<Vec<String>> {
    let directory = format!("/var/log/pods/{}_{}_{}/main", t.namespace, text(&pod["metadata"]["name"]), uid(pod));
    let names = fs::read_dir(t.cluster.path(&directory))?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut names: Vec<_> = names.collect::<Result<_>>()?;
    names.sort();
    Ok(names)
}

fn flood_is_rotated_and_followed(t: &Test) -> Result<()> {
    const BURSTS: usize = 6;
    // More than fills a file, but never so many files that the follower's next could be removed.
    const LINES: usize = 500;
    let small = json!({"containerLogMaxSize": "16Ki", "containerLogMaxFiles": 3, "containerLogMonitorInterval": "1h"});
    t.cluster.start_agent(&t.agent.with_config(small))?;
    let burst = format!("{}; seq $((n * {LINES} + 1)) $((n * {LINES} + {LINES}))", await_file("go$n"));
    let pod = t.start(
        "pod",
        t.sharing(running(&format!("echo 0; for n in $(seq 0 {BURSTS}); do {burst}; done"), json!({}))),
    )?;
    let follow = format!("kubectl --namespace={} logs --follow pod >{}", t.namespace, t.shared("seen"));
    let _follower = t.cluster.spawn(t.cluster.command("sh").args(["-c", &format!("exec {follow}")]))?;
    t.wait_lines("seen", 1)?;

    let mut files = log_files(t, &pod)?;
    for burst in 0..BURSTS {
        t.give(&format!("go{burst}"))?;
        t.wait_lines("seen", (burst + 1) * LINES + 1)?;
        until("a rotation", || Ok(log_files(t, &pod)?.last() > files.last()))?;
        files = log_files(t, &pod)?;
    }
    let mut seen = t.lines("seen").iter().map(|line| line.parse()).collect::<Result<Vec<usize>, _>>()?;
    // The runtime may flush the end of one file after the start of the next.
    seen.sort_unstable();
    ensure!(seen.into_iter().eq(0..=BURSTS * LINES), "lines were lost or repeated");
    eventually("a live, a compressed and a plain file", || {
        let files = log_files(t, &pod)?;
        let shapes: Vec<_> = files.iter().map(|name| name.replace(|c: char| c.is_ascii_digit(), "0")).collect();
        ensure!(shapes == ["0.log", "0.log.00000000-000000.gz", "0.log.00000000-000000"], "there are {files:?}");
        Ok(())
    })
}

fn unused_images_are_removed(t: &Test) -> Result<()> {
    let [used, unused] = ["used", "unused"].map(|name| format!("{REGISTRY}/{name}:1"));
    for (name, image) in [("used", &used), ("unused", &unused)] {
        t.cluster.push_busybox(image, name)?;
        t.start(name, sleeping(json!({"image": image})))?;
    }
    let gone = t.get("unused")?;
    t.delete_within("unused", 1)?;
    until("the pod's containers to be removed", || Ok(t.runtime_containers(&gone)?.is_empty()))?;

    // Any disk is fuller than this.
    let eager = json!({"imageGCHighThresholdPercent": 1, "imageGCLowThresholdPercent": 0});
    t.cluster.start_agent(&t.agent.with_config(eager).with_flag("--minimum-image-ttl-duration=0s"))?;
    until("the unused image to go", || Ok(!t.holds_image(&unused)?))?;
    until("the pass to end", || {
        Ok(!t.api.list("/api/v1/events?fieldSelector=reason=FreeDiskSpaceFailed")?.is_empty())
    })?;
    ensure!(t.holds_image(&used)?, "an image in use was removed");
    Ok(())
}

fn dangling_log_links_are_removed(t: &Test) -> Result<()> {
    let pod = t.start("pod", json!({}))?;
    let id = t.container_id(&pod);
    let link = |id: &str| t.cluster.path(&format!("/var/log/containers/pod_{}_main-{id}.log", t.namespace));
    let lost = link(&"0".repeat(64));
    std::os::unix::fs::symlink("/var/log/pods/gone/main/0.log", &lost)?;
    t.cluster.start_agent(t.agent)?;
    until("the dangling link to go", || Ok(!lost.is_symlink()))?;
    ensure!(link(id).is_symlink(), "a running container's link was removed");
    Ok(())
}
