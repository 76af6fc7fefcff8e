//! The CNI plugins and crun alone, on a copy of the bundle that the built-in runtime makes for a pod.
//!
//! Namespaces and the root file system are made outside the timing. So is the network's removal, which the built-in
//! runtime does after it has reported a pod's end.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ferrolet_testbed::CNI_CONFIG;
use ferrolet_testbed::object::{items, merge, ready, text};
use serde_json::{Value, json};

use super::Times;
use crate::bench::run::Run;

const FILES: &str = "/run/floor";

/// A command started from outside the node would also be timed joining it. Prints the three times, in microseconds.
const SCRIPT: &str = r#"
set -eu
cd "$1"
export CNI_CONTAINERID=floor CNI_NETNS=$PWD/net CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin
clock() { printf -v "$1" %s "${EPOCHREALTIME/./}"; }
prepare() { touch net; unshare --net=net true; sleep 0.1; }
connect() {
    CNI_COMMAND=ADD $CNI_PATH/bridge <bridge.json >result
    read -rd '' result <result || true
    CNI_COMMAND=ADD $CNI_PATH/portmap <<<"${portmap%\}}, \"prevResult\": $result}" >/dev/null
}
disconnect() { crun --root state delete --force floor; CNI_COMMAND=DEL $CNI_PATH/bridge <bridge.json; umount net; }
launch() { crun --root state run --config "$1" --detach --pid-file pid floor >/dev/null 2>&1; }
await() { read -r pid <pid || true; while [ -e "/proc/$pid/cwd" ]; do :; done; }
portmap=$(<portmap.json)

prepare
clock began; connect; launch sleeper.json; clock started
sleep 0.1
clock signalled; read -r pid <pid || true; kill "$pid"; await; clock stopped
disconnect
prepare
clock job_began; connect; launch job.json; await; clock job_ended
disconnect
echo $((started - began)) $((stopped - signalled)) $((job_ended - job_began))
"#;

pub fn measure(run: &Run, samples: usize) -> Result<Vec<Times>> {
    let cluster = &run.cluster;
    run.create_pod("model", json!({}))?;
    let model = run.pods.first("model", ready)?.object;
    let id = text(&model["status"]["containerStatuses"][0]["containerID"]).rsplit('/').next().unwrap_or_default();
    let found = cluster.shell(&format!("cat /run/ferrolet/*/containers/{id}/config.json"))?;
    let mut config: Value = serde_json::from_str(&found)?;
    cluster.shell(&format!("mkdir -p {FILES}/rootfs/bin && cp $(command -v busybox) {FILES}/rootfs/bin/sh"))?;
    fs::hard_link(cluster.path(&format!("{FILES}/rootfs/bin/sh")), cluster.path(&format!("{FILES}/rootfs/bin/sleep")))?;

    config["root"]["path"] = json!("rootfs");
    config["linux"]["cgroupsPath"] = json!("/kubepods/besteffort/floor");
    let namespaces = config["linux"]["namespaces"].as_array_mut().context("the bundle has no namespaces")?;
    for namespace in namespaces.iter_mut().filter(|namespace| namespace["type"] == "network") {
        namespace["path"] = json!(format!("{FILES}/net"));
    }
    cluster.write(&format!("{FILES}/sleeper.json"), config.to_string())?;
    config["process"]["args"] = json!(["sh", "-c", "true"]);
    cluster.write(&format!("{FILES}/job.json"), config.to_string())?;
    let network: Value = serde_json::from_str(&cluster.read(CNI_CONFIG)?)?;
    for plugin in items(&network["plugins"]) {
        let whole = merge(plugin.clone(), json!({"cniVersion": network["cniVersion"], "name": network["name"]}));
        cluster.write(&format!("{FILES}/{}.json", text(&plugin["type"])), whole.to_string())?;
    }

    let sample = |_| {
        let printed = cluster.run(cluster.command("bash").args(["-c", SCRIPT, "floor", FILES]))?;
        let times = printed.split_whitespace().map(|time| time.parse().map(Duration::from_micros));
        match times.collect::<Result<Vec<_>, _>>()?[..] {
            [start, delete, job] => Ok(Times { start, delete, job }),
            _ => bail!("the script printed {printed:?}"),
        }
    };
    let times = (0..samples).map(sample).collect::<Result<_>>()?;
    fs::remove_dir_all(cluster.path(FILES))?;
    Ok(times)
}
