//! A survey in the words of the Summary API.

use ferrolet_backend::{Timestamp, stats::*};

use crate::{
    cgroup::{Depth, Sample},
    disks::DiskUsage,
    network::Interface,
    survey::{ContainerReading, FileSystem, FileSystems, PodReading, Survey},
    volumes::Place,
};

/// The interface that the kubelet takes for the main one (`defaultNetworkInterfaceName`).
const MAIN_INTERFACE: &str = "eth0";

pub(crate) fn of(survey: &Survey) -> Summary {
    let (disks, time) = (&survey.file_systems, survey.root.sample.time);
    let ContainerStats { start_time, cpu, memory, io, swap, .. } = usage("", survey.root.started, &survey.root.sample);
    let store = |store: &Option<FileSystem>| store.as_ref().and_then(|it| Some(it.store?.on(it.whole)));
    let system = survey.groups.iter().filter_map(|group| Some(usage(group.name?, group.started, &group.sample)));
    let node = NodeStats {
        node_name: String::new(),
        system_containers: system.collect(),
        start_time,
        cpu,
        memory,
        io,
        network: network(time, &survey.interfaces),
        fs: disks.node.as_ref().map(|node| node.whole),
        runtime: (disks.images.is_some())
            .then(|| RuntimeStats { image_fs: store(&disks.images), container_fs: store(&disks.containers) }),
        rlimit: survey.process_count.map(|count| RlimitStats {
            time,
            max_pid: survey.machine.size.pids.try_into().ok(),
            running_processes: Some(count),
        }),
        swap,
    };
    Summary { node, pods: survey.pods.iter().map(|reading| pod(reading, survey)).collect() }
}

fn pod(reading: &PodReading, survey: &Survey) -> PodStats {
    let (start_time, disks) = (reading.first.run.started, &survey.file_systems);
    let containers: Vec<_> = reading.containers.iter().map(|reading| container(reading, disks)).collect();
    let ContainerStats { cpu, memory, io, swap, .. } = match &reading.sample {
        Some(sample) => usage("", start_time, sample),
        None => sum(&containers),
    };
    let pod_ref = reading.entry.id.clone();
    let mut pod = PodStats { pod_ref, start_time, containers, cpu, memory, io, swap, ..PodStats::default() };
    if survey.depth == Depth::Usage {
        return pod;
    }
    let time = reading.sample.as_ref().unwrap_or(&survey.root.sample).time;
    pod.network = network(time, &reading.interfaces);
    let process_count = Some(reading.containers.iter().filter_map(|it| it.sample.processes).sum());
    pod.processes = Some(ProcessStats { process_count });

    let mut ephemeral: Vec<_> = pod.containers.iter().flat_map(|it| [it.rootfs, it.logs]).flatten().collect();
    ephemeral.extend(reading.entry.hosts_file.get().map(|usage| usage.on(FsStats::default())));
    for volume in reading.entry.volumes() {
        let Some(fs) = volume.usage.get() else { continue };
        ephemeral.extend((volume.place == Place::NodeDisk).then_some(fs));
        let (name, pvc_ref) = (volume.name.clone(), volume.claim.clone());
        pod.volumes.push(VolumeStats { fs, name, pvc_ref, volume_health_stats: None });
    }
    pod.ephemeral_storage = total(&ephemeral).zip(disks.node.as_ref()).map(|(used, node)| used.on(node.whole));
    pod
}

/// A total is as old as its oldest part.
fn total(parts: &[FsStats]) -> Option<DiskUsage> {
    Some(DiskUsage {
        time: parts.iter().map(|part| part.time).min()?,
        bytes: parts.iter().filter_map(|part| part.used_bytes).sum(),
        inodes: parts.iter().filter_map(|part| part.inodes_used).sum(),
    })
}

fn container(reading: &ContainerReading, disks: &FileSystems) -> ContainerStats {
    let part = |used: Option<DiskUsage>, disk: &Option<FileSystem>| Some(used?.on(disk.as_ref()?.whole));
    ContainerStats {
        rootfs: part(reading.entry.layer.get(), &disks.containers),
        logs: part(reading.entry.logs.get(), &disks.logs),
        ..usage(reading.name(), reading.entry.run.started, &reading.sample)
    }
}

fn usage(name: &str, start_time: Timestamp, sample: &Sample) -> ContainerStats {
    let (time, memory, pressure) = (sample.time, &sample.memory, sample.pressure.as_deref());
    ContainerStats {
        name: name.into(),
        start_time,
        cpu: Some(CpuStats {
            time,
            usage_nano_cores: sample.nano_cores,
            usage_core_nano_seconds: Some(sample.cpu_nanoseconds),
            psi: pressure.map(|pressure| pressure.cpu),
        }),
        memory: Some(MemoryStats {
            time,
            available_bytes: memory.limit.map(|limit| limit.saturating_sub(memory.working_set)),
            usage_bytes: Some(memory.usage),
            working_set_bytes: Some(memory.working_set),
            rss_bytes: memory.rss,
            page_faults: memory.page_faults,
            major_page_faults: memory.major_page_faults,
            psi: pressure.map(|pressure| pressure.memory),
        }),
        io: pressure.map(|pressure| IoStats { time, psi: Some(pressure.io) }),
        swap: Some(SwapStats {
            time,
            swap_available_bytes: memory.swap_limit.map(|limit| limit.saturating_sub(memory.swap)),
            swap_usage_bytes: Some(memory.swap),
        }),
        ..ContainerStats::default()
    }
}

/// The usage of a pod that has no cgroup of its own.
fn sum(containers: &[ContainerStats]) -> ContainerStats {
    let Some(time) = containers.iter().find_map(|it| Some(it.cpu?.time)) else { return ContainerStats::default() };
    let sum = |figure: fn(&ContainerStats) -> Option<u64>| containers.iter().map(figure).sum();
    ContainerStats {
        cpu: Some(CpuStats {
            time,
            usage_nano_cores: sum(|it| it.cpu?.usage_nano_cores),
            usage_core_nano_seconds: sum(|it| it.cpu?.usage_core_nano_seconds),
            psi: None,
        }),
        memory: Some(MemoryStats {
            time,
            usage_bytes: sum(|it| it.memory?.usage_bytes),
            working_set_bytes: sum(|it| it.memory?.working_set_bytes),
            rss_bytes: sum(|it| it.memory?.rss_bytes),
            ..MemoryStats::default()
        }),
        swap: Some(SwapStats {
            time,
            swap_available_bytes: None,
            swap_usage_bytes: sum(|it| it.swap?.swap_usage_bytes),
        }),
        ..ContainerStats::default()
    }
}

fn network(time: Timestamp, interfaces: &[Interface]) -> Option<NetworkStats> {
    let stats = |interface: &Interface| InterfaceStats {
        name: interface.name.clone(),
        rx_bytes: Some(interface.received.bytes),
        rx_errors: Some(interface.received.errors),
        tx_bytes: Some(interface.sent.bytes),
        tx_errors: Some(interface.sent.errors),
    };
    (!interfaces.is_empty()).then(|| NetworkStats {
        time,
        default_interface: interfaces.iter().find(|it| it.name == MAIN_INTERFACE).map(stats).unwrap_or_default(),
        interfaces: interfaces.iter().map(stats).collect(),
    })
}
