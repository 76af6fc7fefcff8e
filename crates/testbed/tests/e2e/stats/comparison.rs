//! How two agents' figures may differ. In a pattern, `*` is any text and `|` parts alternatives.

use std::collections::BTreeSet;

use self::Rule::*;
use super::figures::Figures;
use crate::harness::*;

/// What the stock kubelet serves and ferrolet does not. docs/monitoring.md says why.
const LEFT_OUT: &[&str] = &[
    // Of /metrics/cadvisor.
    "* cadvisor_version_info*|* machine_cpu_physical_cores*|* machine_cpu_sockets*|* machine_nvm_*",
    "* machine_scrape_error*|* container_cpu_load_*|* container_tasks_state*|* container_blkio_device_usage_total*",
    "* container_file_descriptors*|* container_sockets*|* container_threads_max*|* container_ulimits_soft*",
    "* container_memory_failures_total*|* container_memory_kernel_usage*|* container_memory_mapped_file*",
    "* container_memory_max_usage_bytes*|* container_memory_total_*",
    "* container_spec_memory_reservation_limit_bytes*|* container_spec_memory_swap_limit_bytes*",
    "* container_fs_inodes_*|* container_fs_io_*|* container_fs_*_seconds_total*|* container_fs_*_merged_total*",
    "* container_fs_sector_*",
    // Of /metrics and /metrics/probes.
    "/metrics/probes process_start_time_seconds*",
    "/metrics go_*|/metrics workqueue_*|/metrics apiserver_*|/metrics authentication_*|/metrics authorization_*",
    "/metrics aggregator_*|/metrics cardinality_*|/metrics *_metrics_total*|/metrics kubernetes_feature_enabled*",
    "/metrics dra_*|/metrics force_cleaned_*|/metrics reconstruct_*|/metrics volume_operation_*",
    "/metrics process_network_*|/metrics process_virtual_memory_max_bytes*|/metrics rest_client_*_size_bytes*",
    "/metrics rest_client_exec_*|/metrics rest_client_rate_*|/metrics rest_client_transport_*|* rest_client_*_retries*",
    "* kubelet_cpu_manager_*|* kubelet_memory_manager_*|* kubelet_topology_manager_*|* kubelet_graceful_shutdown_*",
    "* kubelet_evented_pleg_*|* kubelet_pleg_discard*|* kubelet_pleg_last_seen*|* kubelet_pleg_relist_interval_*",
    "* kubelet_active_pods*|* kubelet_desired_pods*|* kubelet_working_pods*|* kubelet_mirror_pods*|* kubelet_orphan*",
    "* kubelet_started_*|* kubelet_restarted_*|* kubelet_terminated_*|* kubelet_managed_*|* kubelet_containers_per_*",
    "* kubelet_pod_status_sync_*|* kubelet_pod_worker_start_*|* kubelet_pod_in_progress_*|* kubelet_run_podsandbox_*",
    "* kubelet_node_startup_*|* kubelet_first_network_*|* kubelet_http_*|* kubelet_image_*|* kubelet_eviction_stats_*",
    "* kubelet_cgroup_version*|* kubelet_cri_losing_support*|* kubelet_container_log_*|* kubelet_volume_metric_*",
    "* plugin_manager_*|* kubelet_lifecycle_*|* kubelet_sleep_action_*",
];

/// What has other labels under the two, or depends on chance under one.
const NOT_COMPARED: &[&str] = &[
    "/metrics ferrolet_*",
    // The stock kubelet lists every mount of the node, and takes the node's traffic from /proc/diskstats.
    "* container_fs_*,id=/}*",
    // systemd makes the unit's cgroup anew for each agent, which may not have touched a disk.
    "* container_fs_*/kubelet.service}*",
    // It has no series for an operation until that has failed.
    "/metrics kubelet_runtime_operations_errors_total*",
    // It gives 0 for a container whose swap has no limit.
    "* container_swap_limit_bytes*pod=pair}*|* container_swap_limit_bytes*pod=probed}*",
    // It adds the labels of a Go build.
    "/metrics kubernetes_build_info*",
];

/// Here the stock kubelet gives zeros for pressure, and takes the limit on memory plus swap for one on swap.
const NOT_ON_CGROUP_V1: &str = "*.psi.*|*.io.time|* container_pressure_*|pods[*.swapAvailableBytes";

const MIB: f64 = (1 << 20) as f64;

#[derive(Debug, Clone, Copy)]
enum Rule {
    /// It depends on the moment or on which agent runs, so it need only be there.
    Present,
    /// It counts up, at any pace.
    Grows,
    /// It differs by no more than this amount plus this part.
    Within(f64, f64),
    /// It is a time, and differs by no more than so many seconds.
    Seconds(i64),
}

/// The first that matches applies. Any other figure must be equal.
const RULES: &[(&str, Rule)] = &[
    ("*.time|*.usageNanoCores|*.psi.*|* container_last_seen*|* container_pressure_*", Present),
    ("/metrics/probes *|node.systemContainers*.startTime|node.rlimit.curproc", Present),
    ("*.startTime", Seconds(30)),
    ("*_start_time_seconds*pod=*", Within(30.0, 0.0)),
    ("*_start_time_seconds*", Present),
    // Under systemd these begin again with each agent.
    ("node.systemContainers[kubelet].*|*/kubelet.service}*", Present),
    // Others use the machine meanwhile.
    ("*.fs.usedBytes|*.fs.inodesUsed|*Fs.usedBytes|*Fs.inodesUsed|*volume[data].*sed*|*_stats_*used*", Present),
    // Pods at rest. The kernel may take back their few cached pages at any time.
    ("pods[*.cpu.usageCoreNanoSeconds", Within(5e7, 0.05)),
    ("* *cpu_*_seconds_total*pod=*", Within(0.05, 0.05)),
    ("* container_cpu_cfs_*periods_total*", Within(5.0, 0.05)),
    ("pods[*.memory.*Bytes|* *_memory_*_bytes*pod=*stamped|* container_memory_*pod=*", Within(3.0 * MIB, 0.05)),
    ("pods[*Faults", Within(100.0, 0.05)),
    ("* container_threads*pod=*", Within(0.0, 0.0)),
    // The node. The stock kubelet counts only the kills that it has witnessed.
    ("* container_oom_events_total{id=*", Present),
    ("*.availableBytes|*.inodesFree|*_available_bytes*|*_inodes_free*", Within(2.0 * MIB, 0.25)),
    ("*.usageCoreNanoSeconds|*.rxBytes|*.txBytes|*Faults|*_total{*stamped", Grows),
    // The agent is part of the node.
    ("node.*memory.*|node.*swap.*|* node_memory_*|* node_swap_*|* container_memory_*", Present),
    ("* container_threads*|* container_spec_*id=/}", Present),
];

pub fn differences(earlier: &Figures, later: &Figures, cgroup_v2: bool) -> Vec<String> {
    let skipped = LEFT_OUT.iter().chain(NOT_COMPARED).copied().chain((!cgroup_v2).then_some(NOT_ON_CGROUP_V1));
    let keys: BTreeSet<_> = earlier.0.keys().chain(later.0.keys()).collect();
    let compared = keys.into_iter().filter(|key| !skipped.clone().any(|pattern| matches(pattern, key)));
    let difference = |key: &String| {
        let rule = RULES.iter().find(|(pattern, _)| matches(pattern, key)).map(|(_, rule)| *rule);
        let (earlier, later) = (earlier.0.get(key), later.0.get(key));
        let agrees = earlier.zip(later).is_some_and(|(earlier, later)| agree(rule, earlier, later) == Some(true));
        let shown = |value: Option<&Value>| value.map_or("absent".into(), Value::to_string);
        (!agrees).then(|| format!("{key}: {}, then {} ({rule:?})", shown(earlier), shown(later)))
    };
    compared.filter(|key| !is_left_out_for_its_owner(key)).filter_map(difference).collect()
}

/// A sandbox has only its traffic, and only containers count processes.
fn is_left_out_for_its_owner(key: &str) -> bool {
    let of_container = key.contains("{container=");
    let of_sandbox = key.contains(",name=") && !of_container;
    (of_sandbox && !key.contains(" container_network_")) || (key.contains(" container_processes") && !of_container)
}

fn agree(rule: Option<Rule>, earlier: &Value, later: &Value) -> Option<bool> {
    Some(match rule {
        None => earlier == later,
        Some(Present) => true,
        Some(Grows) => earlier.as_f64()? <= later.as_f64()?,
        Some(Within(amount, part)) => {
            (earlier.as_f64()? - later.as_f64()?).abs() <= amount + part * earlier.as_f64()?
        }
        Some(Seconds(most)) => {
            let second = |time: &Value| Some(time.as_str()?.parse::<jiff::Timestamp>().ok()?.as_second());
            (second(earlier)? - second(later)?).abs() <= most
        }
    })
}

fn matches(patterns: &str, key: &str) -> bool {
    patterns.split('|').any(|pattern| fits(pattern, key))
}

fn fits(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    text.strip_prefix(start).is_some_and(|text| (0..=text.len()).any(|skipped| fits(rest, &text[skipped..])))
}
