//! A volume with very many files: giving it to a pod's `fsGroup`, measuring it and removing it.
//!
//! The floors are the CPU time of the fewest system calls that do the same to each file, on one thread.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrolet_testbed::object::{entry, items, merge, phase, ready, text};
use ferrolet_testbed::{AGENT_PORT, NODE, PATIENCE};
use rustix::fs::{AtFlags, Dir, FileType, Gid, Mode, OFlags, chmodat, chownat, openat, statat, unlinkat};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::figures::counted;
use super::run::{NAMESPACE, Run, milliseconds, stagger};
use super::shapes::mounting;

/// On the file system of the pods' directories, so that it can be moved into one.
const TREE: &str = "/var/lib/kubelet/many-files";
const TWIN: &str = "/var/lib/kubelet/many-files-twin";
const VOLUME: &str = "/api/v1/persistentvolumes/many-files";
const FILES_PER_DIRECTORY: usize = 100;
const GROUP: u32 = 2000;
const STARTS: u32 = 2;
const MEASUREMENTS: usize = 2;
const SCRAPE_PAUSE: Duration = Duration::from_millis(500);

pub fn measure(run: &mut Run, files: usize) -> Result<()> {
    let count = counted(files);
    create_claim(run)?;
    let (tree, twin) = (run.cluster.path(TREE), run.cluster.path(TWIN));
    // Both come before any removal, after which ext4 is slow to make files for a while.
    make_tree(&tree, files)?;
    make_tree(&twin, files)?;

    run.cluster.api().wait_for(&format!("{NAMESPACE}/persistentvolumeclaims/many-files"), "bound", phase("Bound"))?;
    change_group(run, &tree, files)?;
    run.cluster.api().delete(&format!("{NAMESPACE}/persistentvolumeclaims/many-files"))?;
    run.cluster.api().delete(VOLUME)?;

    // The usual period is a minute.
    run.cluster.start_agent(&run.agent.with_config(json!({"volumeStatsAggPeriod": "1s"})))?;
    run.time_pod("holder", mounting(vec![json!({"name": "data", "emptyDir": {}})]), ready)?;
    let uid = text(&run.pods.first("holder", ready)?.object["metadata"]["uid"]).to_owned();
    let moved = run.cluster.path(&format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/data/tree"));
    fs::rename(&tree, &moved)?;
    measure_usage(run, &moved, files)?;
    run.cluster.start_agent(&run.agent)?;
    // The deletion is not to wait for the agent's start.
    run.time_pod("settled", json!({}), ready)?;

    let row = format!("Delete a pod with {count} files in an emptyDir");
    let deletion = run.time_deletion("holder")?;
    ensure!(!moved.exists(), "the pod has gone before its files");
    run.record(&row, "ms", milliseconds(deletion));
    let floor = walk(&twin, &|parent, name, is_directory| {
        unlinkat(parent, name, if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() })
    })?;
    run.record_floor(&row, vec![milliseconds(floor)]);
    Ok(fs::remove_dir(twin)?)
}

fn change_group(run: &mut Run, tree: &Path, files: usize) -> Result<()> {
    let count = counted(files);
    let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": "many-files"}});
    let spec = merge(mounting(vec![volume]), json!({"securityContext": {"fsGroup": GROUP}}));
    let take_back = || {
        walk(tree, &|parent, name, is_directory| {
            statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
            chownat(parent, name, None, Some(Gid::ROOT), AtFlags::SYMLINK_NOFOLLOW)?;
            chmodat(parent, name, Mode::from_raw_mode(if is_directory { 0o755 } else { 0o644 }), AtFlags::empty())
        })
    };
    let start = |run: &Run, name: &str| {
        let time = run.time_pod(name, spec.clone(), ready)?;
        for file in [0, files / 2, files - 1] {
            let found = tree.join(path_of(file)).metadata()?;
            ensure!(found.gid() == GROUP && found.mode() & 0o660 == 0o660, "{name} has started without its group");
        }
        run.time_deletion(name)?;
        anyhow::Ok(milliseconds(time))
    };
    let [mut first, mut again, mut floors] = [const { Vec::new() }; 3];
    for sample in 0..STARTS {
        stagger(sample);
        first.push(start(run, &format!("new-group-{sample}"))?);
        again.push(start(run, &format!("same-group-{sample}"))?);
        floors.push(milliseconds(take_back()?));
    }
    let row = format!("Start a pod whose fsGroup changes {count} files");
    run.record_samples(&row, "ms", first);
    run.record_floor(&row, floors);
    run.record_samples(&format!("Start a pod whose fsGroup already has {count} files"), "ms", again);

    run.create_pod("walker", spec)?;
    let bystander = run.time_pod("bystander", json!({}), ready)?;
    run.record(&format!("Start another pod while {count} files change group"), "ms", milliseconds(bystander));
    run.pods.first("walker", ready)?;
    run.delete_all_pods()
}

/// The CPU from one new figure in the summary to the next, which includes a scrape or a few.
fn measure_usage(run: &mut Run, tree: &Path, files: usize) -> Result<()> {
    let count = counted(files);
    let (agent, began) = (run.cluster.https(AGENT_PORT)?, Instant::now());
    let (mut scrapes, mut cpu, mut last) = (Vec::new(), Vec::new(), None::<(Value, Duration)>);
    while cpu.len() < MEASUREMENTS {
        ensure!(began.elapsed() < PATIENCE, "the summary does not count the files of {}", tree.display());
        sleep(SCRAPE_PAUSE);
        let asked = Instant::now();
        let summary = agent.get("/stats/summary")?.json()?;
        scrapes.push(milliseconds(asked.elapsed()));
        let holder = items(&summary["pods"]).iter().find(|pod| pod["podRef"]["name"] == "holder");
        let usage = entry(&holder.unwrap_or(&Value::Null)["volume"], "name", "data");
        let is_new = last.as_ref().is_none_or(|(time, _)| *time != usage["time"]);
        if is_new && usage["inodesUsed"].as_u64() > Some(files.try_into()?) {
            let now = run.agent_cpu()?;
            cpu.extend(last.replace((usage["time"].clone(), now)).map(|(_, before)| milliseconds(now - before)));
        }
    }
    let row = format!("Agent CPU to measure a volume of {count} files");
    run.record_samples(&row, "ms", cpu);
    let floor = walk(tree, &|parent, name, _| statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).map(drop))?;
    run.record_floor(&row, vec![milliseconds(floor)]);
    run.record_samples(&format!("Scrape /stats/summary while {count} files are measured"), "ms", scrapes);
    Ok(())
}

fn create_claim(run: &Run) -> Result<()> {
    let (api, metadata) = (run.cluster.api(), json!({"name": "many-files"}));
    let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteOnce"]);
    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}]});
    let volume = json!({
        "capacity": size,
        "accessModes": modes,
        "local": {"path": TREE},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    });
    api.create("/api/v1/persistentvolumes", &json!({"metadata": metadata, "spec": volume}))?;
    // A claim that comes before its volume is available waits for the controller's next round.
    api.wait_for(VOLUME, "available", phase("Available"))?;
    let claim = json!({"volumeName": "many-files", "accessModes": modes, "resources": {"requests": size}});
    api.create(&format!("{NAMESPACE}/persistentvolumeclaims"), &json!({"metadata": metadata, "spec": claim})).map(drop)
}

fn path_of(file: usize) -> String {
    let directory = file / FILES_PER_DIRECTORY;
    format!("package-{}/module-{directory}/file-{file}", directory / 30)
}

/// The files are empty, as only their number matters here.
fn make_tree(root: &Path, files: usize) -> Result<()> {
    for file in 0..files {
        let path = root.join(path_of(file));
        if file % FILES_PER_DIRECTORY == 0 {
            fs::create_dir_all(path.parent().context("a file has a directory")?)?;
        }
        File::create(path)?;
    }
    Ok(())
}

/// Takes an entry's directory, its name, and whether it is a directory.
type Visit<'a> = &'a dyn Fn(&OwnedFd, &CStr, bool) -> rustix::io::Result<()>;

/// Visits all that is below `root`, each directory after what it holds. Gives the CPU time of the visits alone.
fn walk(root: &Path, visit: Visit<'_>) -> Result<Duration> {
    fn descend(directory: &OwnedFd, visit: Visit<'_>) -> Result<Duration> {
        let (mut entries, mut below) = (Vec::new(), Duration::ZERO);
        for entry in Dir::read_from(directory)? {
            let entry = entry?;
            let (name, is_directory) = (entry.file_name().to_owned(), entry.file_type() == FileType::Directory);
            if name != c"." && name != c".." {
                if is_directory {
                    below += descend(&openat(directory, &name, OFlags::DIRECTORY, Mode::empty())?, visit)?;
                }
                entries.push((name, is_directory));
            }
        }
        let began = thread_cpu()?;
        entries.iter().try_for_each(|(name, is_directory)| visit(directory, name, *is_directory))?;
        Ok(below + thread_cpu()? - began)
    }
    descend(&File::open(root)?.into(), visit)
}

fn thread_cpu() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ThreadCPUTime).try_into()?)
}
