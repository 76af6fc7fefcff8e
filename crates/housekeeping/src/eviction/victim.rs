//! Which pod goes for a shortage, and what it is told (`rankMemoryPressure`, `rankDiskPressureFunc`, `rankPIDPressure`
//! and `evictionMessage`).

use std::{cmp::Reverse, sync::Arc};

use ferrolet_backend::{
    PodExt,
    api::{Container, Pod},
    stats::{ContainerStats, FsStats, PodStats},
};
use ferrolet_formats::Quantity;
use ferrolet_linux::pressure::Signal;
use ferrolet_rules::{
    resources::{Bound, MEMORY},
    stop::Failure,
};

use super::gauge::Breach;

pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";

/// The name of what a signal measures, in messages and in pods' requests.
pub fn resource_name(signal: Signal) -> &'static str {
    match signal {
        Signal::Memory | Signal::PodsMemory => MEMORY,
        Signal::NodeBytes | Signal::ImageBytes => EPHEMERAL_STORAGE,
        Signal::NodeInodes | Signal::ImageInodes => "inodes",
        Signal::Pids => "pids",
    }
}

/// The first pod to go: one above its request before one within it, then the lowest priority, then the largest excess.
/// One of which nothing is known has likely not started and would free nothing, so it is last; the kubelet has it first.
pub fn choose<'a>(
    breach: &Breach,
    images_apart: bool,
    pods: &'a [Arc<Pod>],
    stats: &[PodStats],
) -> Option<(&'a Arc<Pod>, Failure)> {
    let rank = |pod: &Pod| {
        let request = Bound::Request.of_pod(pod).get(resource_name(breach.signal)).copied().unwrap_or(0);
        let used = stats_of(pod, stats).and_then(|stats| usage(breach.signal, images_apart, pod, stats));
        let excess = used.map(|used| signed(used).saturating_sub(request));
        let within_request = excess.is_none_or(|excess| excess <= 0);
        (excess.is_none(), within_request, pod.spec().priority.unwrap_or(0), Reverse(excess))
    };
    let pod = pods.iter().min_by_key(|pod| (rank(pod), pod.uid()))?;
    let message = message(breach, pod, stats_of(pod, stats));
    Some((pod, Failure { disruption: true, ..Failure::new(Failure::EVICTED, message) }))
}

pub fn stats_of<'a>(pod: &Pod, all: &'a [PodStats]) -> Option<&'a PodStats> {
    all.iter().find(|stats| &*stats.pod_ref.uid == pod.uid())
}

pub fn signed(amount: u64) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}

/// The bytes of a container's logs, and of its writable layer if that counts.
pub fn container_bytes(stats: &ContainerStats, with_layer: bool) -> i64 {
    let parts = [stats.logs, stats.rootfs.filter(|_| with_layer)];
    signed(parts.iter().filter_map(|part| part.as_ref()?.used_bytes).fold(0, u64::saturating_add))
}

fn usage(signal: Signal, images_apart: bool, pod: &Pod, stats: &PodStats) -> Option<u64> {
    let (on_node_disk, amount): (_, fn(&FsStats) -> Option<u64>) = match signal {
        Signal::Memory | Signal::PodsMemory => return stats.memory?.working_set_bytes,
        Signal::Pids => return stats.processes?.process_count,
        Signal::NodeBytes => (true, |fs| fs.used_bytes),
        Signal::NodeInodes => (true, |fs| fs.inodes_used),
        Signal::ImageBytes => (false, |fs| fs.used_bytes),
        Signal::ImageInodes => (false, |fs| fs.inodes_used),
    };
    let layers = stats.containers.iter().filter_map(|container| container.rootfs.as_ref());
    let logs = stats.containers.iter().filter_map(|container| container.logs.as_ref());
    let volumes = stats.volumes.iter().filter(|volume| is_on_disk(pod, &volume.name)).map(|volume| &volume.fs);
    let layers = layers.filter(|_| !images_apart || !on_node_disk);
    let files = logs.chain(volumes).filter(|_| !images_apart || on_node_disk);
    layers.chain(files).filter_map(amount).reduce(u64::saturating_add)
}

/// Whether evicting the pod frees the volume's space on the node's disk.
fn is_on_disk(pod: &Pod, name: &str) -> bool {
    pod.volumes().iter().filter(|volume| volume.name == name).any(|volume| {
        let plain_directory =
            volume.empty_dir.as_ref().is_some_and(|it| it.medium.as_deref().is_none_or(str::is_empty));
        plain_directory || volume.config_map.is_some()
    })
}

fn message(breach: &Breach, pod: &Pod, stats: Option<&PodStats>) -> String {
    let resource = resource_name(breach.signal);
    let in_bytes = [MEMORY, EPHEMERAL_STORAGE].contains(&resource);
    let available = if in_bytes { Quantity::binary(breach.available) } else { Quantity::decimal(breach.available) };
    let mut message = format!(
        "The node was low on resource: {resource}. Threshold quantity: {}, available: {available}. ",
        breach.minimum
    );
    for stats in stats.into_iter().flat_map(|stats| &stats.containers).filter(|_| in_bytes) {
        let Some(container) = pod.declared_containers().find(|container| container.name == stats.name) else {
            continue;
        };
        let used = match resource {
            MEMORY => stats.memory.and_then(|memory| memory.working_set_bytes).map_or(0, signed),
            _ => container_bytes(stats, true),
        };
        let request = request_of(container, resource);
        if used > request.value() {
            let (name, used) = (&stats.name, Quantity::binary(used));
            message += &format!(
                "Container {name} was using {used}, request is {request}, has larger consumption of {resource}. "
            );
        }
    }
    message
}

fn request_of(container: &Container, resource: &str) -> Quantity {
    let request = || Quantity::parse(&container.resources.as_ref()?.requests.as_ref()?.get(resource)?.0).ok();
    request().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use ferrolet_backend::{
        Timestamp,
        stats::{MemoryStats, ProcessStats, VolumeStats},
    };
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// A name, a priority, a request for everything, and a use of everything.
    type Row = (&'static str, i32, u64, Option<u64>);

    fn breach(signal: Signal) -> Breach {
        Breach { signal, hard: true, minimum: Quantity::binary(100 << 20), available: 5000 << 10 }
    }

    fn fs(used: u64) -> FsStats {
        FsStats { used_bytes: Some(used), inodes_used: Some(used), ..FsStats::default() }
    }

    fn world(rows: &[Row]) -> (Vec<Arc<Pod>>, Vec<PodStats>) {
        let (mut pods, mut all) = (Vec::new(), Vec::new());
        for (name, priority, request, used) in rows {
            let requests = json!({"memory": request.to_string(), "ephemeral-storage": request.to_string()});
            let spec = json!({
                "priority": priority,
                "containers": [{"name": "main", "resources": {"requests": requests}}],
                "volumes": [{"name": "disk", "emptyDir": {}}, {"name": "ram", "emptyDir": {"medium": "Memory"}}],
            });
            let pod: Pod = serde_json::from_value(json!({"metadata": {"uid": name}, "spec": spec})).unwrap();
            all.extend(used.map(|used| {
                let memory = Some(MemoryStats::used(Timestamp::UNIX_EPOCH, used));
                let main = ContainerStats { name: "main".into(), memory, rootfs: Some(fs(used)), ..Default::default() };
                let processes = Some(ProcessStats { process_count: Some(used) });
                PodStats { pod_ref: pod.to_ref(), memory, processes, containers: vec![main], ..Default::default() }
            }));
            pods.push(Arc::new(pod));
        }
        (pods, all)
    }

    fn order(signal: Signal, images_apart: bool, (mut pods, stats): (Vec<Arc<Pod>>, Vec<PodStats>)) -> String {
        let mut order = String::new();
        while let Some(uid) = choose(&breach(signal), images_apart, &pods, &stats).map(|(pod, _)| pod.uid().to_owned())
        {
            pods.retain(|pod| pod.uid() != uid);
            order += &uid;
        }
        order
    }

    #[test]
    fn pods_go_in_the_kubelets_order() {
        let rows = [
            ("a", 0, 900, Some(800)),
            ("b", 9, 0, Some(700)),
            ("c", 0, 500, Some(600)),
            ("d", 0, 100, Some(300)),
            ("e", -1, 0, None),
            ("f", -1, 50, Some(50)),
        ];
        for (signal, expected) in [
            (Signal::Memory, "dcbfae"),
            (Signal::PodsMemory, "dcbfae"),
            (Signal::NodeBytes, "dcbfae"),
            (Signal::ImageInodes, "facdbe"),
            (Signal::Pids, "facdbe"),
        ] {
            assert_eq!(order(signal, false, world(&rows)), expected, "{signal:?}");
        }
    }

    #[test]
    fn only_what_is_on_the_short_disk_counts() {
        for (signal, images_apart, expected) in
            [(Signal::NodeBytes, false, "bac"), (Signal::NodeBytes, true, "bca"), (Signal::ImageBytes, true, "abc")]
        {
            let (pods, mut stats) = world(&[("a", 0, 0, Some(50)), ("b", 0, 0, Some(30)), ("c", 0, 0, Some(10))]);
            let volume = |name: &str, used| VolumeStats { name: name.into(), fs: fs(used), ..Default::default() };
            stats[0].volumes = vec![volume("ram", 9000), volume("disk", 1)];
            stats[1].volumes = vec![volume("disk", 40)];
            stats[2].containers[0].logs = Some(fs(20));
            assert_eq!(order(signal, images_apart, (pods, stats)), expected, "{signal:?} {images_apart}");
        }
    }

    #[test]
    fn messages_are_the_kubelets() {
        let (low, amounts) = ("The node was low on resource:", "Threshold quantity: 100Mi, available:");
        let using = "Container main was using 2Ki, request is 1k, has larger consumption of";
        for (signal, used, expected) in [
            (Signal::Memory, 2048, format!("{low} memory. {amounts} 5000Ki. {using} memory. ")),
            (Signal::Memory, 1000, format!("{low} memory. {amounts} 5000Ki. ")),
            (
                Signal::ImageBytes,
                2048,
                format!("{low} ephemeral-storage. {amounts} 5000Ki. {using} ephemeral-storage. "),
            ),
            (Signal::NodeInodes, 2048, format!("{low} inodes. {amounts} 5120k. ")),
            (Signal::Pids, 2048, format!("{low} pids. {amounts} 5120k. ")),
        ] {
            let (pods, stats) = world(&[("a", 0, 1000, Some(used))]);
            let (_, failure) = choose(&breach(signal), false, &pods, &stats).unwrap();
            assert_eq!(failure, Failure { reason: "Evicted".into(), message: expected, disruption: true });
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_pod_within_its_request_outlasts_any_above_whatever_the_listing(
            figures in prop::collection::vec((-2..3_i32, 0..5_u64, prop::option::of(0..5_u64)), 1..7),
        ) {
            let names = ["a", "b", "c", "d", "e", "f"].into_iter().zip(figures);
            let mut rows: Vec<Row> = names.map(|(name, (priority, request, used))| (name, priority, request, used)).collect();
            let went = order(Signal::Memory, false, world(&rows));
            let is_above = |name| rows.iter().any(|row| row.0.starts_with(name) && row.3 > Some(row.2));
            prop_assert!(went.chars().map(is_above).is_sorted_by(|first, next| first >= next));
            rows.reverse();
            prop_assert_eq!(order(Signal::Memory, false, world(&rows)), went);
        }
    }
}
