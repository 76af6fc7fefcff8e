//! Pods that are large in one way each: many containers, many volumes, or a ConfigMap as large as the API allows.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ferrolet_testbed::object::{SLEEP, container, items, ready, text};
use serde_json::{Value, json};

use super::run::{NAMESPACE, Run, milliseconds, stagger};
use super::usage;

const CONTAINERS: usize = 20;
/// Of each of the five kinds.
const VOLUMES: usize = 10;
/// Just under the API's limit, which counts keys too.
const MAP_BYTES: usize = 1_000_000;
const SMALL_KEYS: usize = 2000;
const SHARERS: usize = 10;

/// A pod's spec, and what the files of its first container must hold.
struct Shape {
    spec: Value,
    files: BTreeMap<String, String>,
}

pub fn measure(run: &mut Run, samples: usize) -> Result<()> {
    shared_map(run)?;
    start_and_delete(run, "20 containers", true, samples, &|_, _| Ok(many_containers()))?;
    start_and_delete(run, "50 volumes", true, samples, &many_volumes)?;
    start_and_delete(run, "a 1 MiB ConfigMap of one key", false, samples, &|run, name| large_map(run, name, 1))?;
    let small_keys = |run: &Run, name: &str| large_map(run, name, SMALL_KEYS);
    start_and_delete(run, "a 1 MiB ConfigMap of 2,000 keys", false, samples, &small_keys)?;
    for kind in ["configmaps", "secrets"] {
        run.cluster.api().delete(&format!("{NAMESPACE}/{kind}?labelSelector=part%3Dshapes"))?;
    }
    Ok(())
}

/// Each sample has objects of its own, so that no cache holds them.
fn start_and_delete(
    run: &mut Run,
    what: &str,
    with_deletion: bool,
    samples: usize,
    make: &dyn Fn(&Run, &str) -> Result<Shape>,
) -> Result<()> {
    let [mut starts, mut floors, mut deletions, mut cpu] = [const { Vec::new() }; 4];
    for sample in 0..u32::try_from(samples)? {
        let name = format!("{}-{sample}", what.replace([' ', ','], "-").to_lowercase());
        let Shape { spec, files } = make(run, &name)?;
        let runtime_before = run.runtime_time()?;
        stagger(sample);
        let before = run.agent_cpu()?;
        starts.push(milliseconds(run.time_pod(&name, spec.clone(), ready)?));
        let starting = run.agent_cpu()? - before;
        floors.push(milliseconds(run.runtime_time()? - runtime_before));
        if sample == 0 {
            check(run, &name, &spec, &files)?;
        }

        let before = run.agent_cpu()?;
        deletions.push(milliseconds(run.time_deletion(&name)?));
        cpu.push(milliseconds(starting + run.agent_cpu()? - before));
    }
    let start = format!("Start a pod with {what}");
    run.record_samples(&start, "ms", starts);
    run.record_floor(&start, floors);
    if with_deletion {
        run.record_samples(&format!("Delete a pod with {what}"), "ms", deletions);
    }
    run.record_samples(&format!("Agent CPU to start and delete a pod with {what}"), "ms", cpu);
    Ok(())
}

fn check(run: &Run, name: &str, spec: &Value, files: &BTreeMap<String, String>) -> Result<()> {
    let pod = run.pods.first(name, ready)?.object;
    let running = items(&pod["status"]["containerStatuses"]).iter().filter(|it| it["state"]["running"].is_object());
    ensure!(running.count() == items(&spec["containers"]).len(), "not every container of {name} runs");
    if !files.is_empty() {
        let cat = ["exec", name, "--", "cat"].into_iter();
        let found = run.cluster.kubectl(&Vec::from_iter(cat.chain(files.keys().map(String::as_str))))?;
        ensure!(found == String::from_iter(files.values().map(String::as_str)), "{name} has the wrong files");
    }
    Ok(())
}

fn shared_map(run: &mut Run) -> Result<()> {
    let Shape { spec, files } = large_map(run, "shared", 1)?;
    // A new process has no spare heap from earlier parts to hide the growth in.
    run.restart_agent()?;
    let before = usage::memory_mib(run.agent_pid()?)?;
    let names = Vec::from_iter((0..SHARERS).map(|n| format!("sharer-{n}")));
    names.iter().try_for_each(|name| run.create_pod(name, spec.clone()).map(drop))?;
    names.iter().try_for_each(|name| run.pods.first(name, ready).map(drop))?;
    let added = usage::memory_mib(run.agent_pid()?)? - before;
    run.record("Agent memory added by 10 pods that share a 1 MiB ConfigMap", "MiB", added);
    check(run, &names[SHARERS - 1], &spec, &files)?;
    run.delete_all_pods()
}

fn many_containers() -> Shape {
    let containers = Vec::from_iter((0..CONTAINERS).map(|n| container(&format!("c{n}"), SLEEP, json!({}))));
    Shape { spec: json!({"containers": containers}), files: BTreeMap::new() }
}

fn many_volumes(run: &Run, pod: &str) -> Result<Shape> {
    let (mut volumes, mut files) = (Vec::new(), BTreeMap::new());
    for n in 0..VOLUMES {
        let name = format!("{pod}-{n}");
        create(run, "configmaps", &name, "data", json!({"setting": name}))?;
        create(run, "secrets", &name, "stringData", json!({"password": name}))?;
        let fields = json!({"items": [
            {"path": "name", "fieldRef": {"fieldPath": "metadata.name"}},
            {"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}},
        ]});
        let sources =
            [json!({"configMap": {"name": name}}), json!({"secret": {"name": name}}), json!({"downwardAPI": fields})];
        volumes.extend([
            json!({"name": format!("map-{n}"), "configMap": {"name": name}}),
            json!({"name": format!("secret-{n}"), "secret": {"secretName": name}}),
            json!({"name": format!("projected-{n}"), "projected": {"sources": sources}}),
            json!({"name": format!("fields-{n}"), "downwardAPI": fields}),
            json!({"name": format!("scratch-{n}"), "emptyDir": {}}),
        ]);
        for (volume, file) in [("map", "setting"), ("secret", "password"), ("projected", "password")] {
            files.insert(format!("/{volume}-{n}/{file}"), name.clone());
        }
        files.insert(format!("/fields-{n}/name"), pod.to_owned());
    }
    Ok(Shape { spec: mounting(volumes), files })
}

fn large_map(run: &Run, name: &str, keys: usize) -> Result<Shape> {
    let value = |key: usize| {
        let lines = (0..).flat_map(|line| format!("setting.{key}.{line} = \"on\"\n").into_bytes());
        String::from_iter(lines.take(MAP_BYTES / keys - 1).map(char::from)) + "."
    };
    let data = BTreeMap::from_iter((0..keys).map(|key| (format!("key-{key}"), value(key))));
    create(run, "configmaps", name, "data", json!(data))?;
    // A command line for all of them would be too long for the API server's proxy.
    let files = data.into_iter().step_by(50).map(|(key, value)| (format!("/map/{key}"), value)).collect();
    Ok(Shape { spec: mounting(vec![json!({"name": "map", "configMap": {"name": name}})]), files })
}

fn create(run: &Run, kind: &str, name: &str, field: &str, data: Value) -> Result<()> {
    let object = json!({"metadata": {"name": name, "labels": {"part": "shapes"}}, field: data});
    run.cluster.api().create(&format!("{NAMESPACE}/{kind}"), &object).map(drop)
}

/// The spec of a pod whose one container mounts each volume at `/NAME`.
pub fn mounting(volumes: Vec<Value>) -> Value {
    let mount = |volume: &Value| json!({"name": volume["name"], "mountPath": format!("/{}", text(&volume["name"]))});
    let main = container("main", SLEEP, json!({"volumeMounts": Vec::from_iter(volumes.iter().map(mount))}));
    json!({"containers": [main], "volumes": volumes})
}
