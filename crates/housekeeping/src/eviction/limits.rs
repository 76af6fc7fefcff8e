//! Pods' own limits on local storage (`localStorageEviction`). Only pods that have one are measured.

use ferrolet_backend::{
    PodExt, PodUid, Result,
    api::{Container, Pod, Volume},
    stats::{Detail, PodStats},
};
use ferrolet_formats::{Quantity, go_quote};
use ferrolet_linux::pressure::Resource;
use ferrolet_rules::{resources::Bound, stop::Failure};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{MissedTickBehavior, interval};
use tracing::warn;

use super::{
    PERIOD, SHORT_GRACE,
    victim::{EPHEMERAL_STORAGE, container_bytes, signed, stats_of},
};
use crate::{Runtime, Tenants};

pub async fn enforce(node: &dyn Tenants, runtime: &dyn Runtime) {
    let (mut ticks, mut evictions, mut leaving) = (interval(PERIOD), FuturesUnordered::new(), Vec::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some(gone) = evictions.next() => leaving.retain(|uid| *uid != gone),
            _ = ticks.tick() => match Box::pin(offenders(node, runtime, &leaving)).await {
                Err(error) => warn!(%error, "cannot check pods' storage limits"),
                Ok(offenders) => for (uid, message) in offenders {
                    leaving.push(uid.clone());
                    evictions.push(async move {
                        node.evict(&uid, Failure::new(Failure::EVICTED, message), SHORT_GRACE).await;
                        uid
                    });
                },
            },
        }
    }
}

async fn offenders(node: &dyn Tenants, runtime: &dyn Runtime, leaving: &[PodUid]) -> Result<Vec<(PodUid, String)>> {
    let mut pods = node.active(is_limited);
    pods.retain(|pod| !leaving.iter().any(|uid| pod.uid() == &**uid));
    if pods.is_empty() {
        return Ok(Vec::new());
    }
    let (summary, disks) = tokio::try_join!(runtime.stats(&pods, Detail::Full), runtime.read(Resource::Disk))?;
    let offence = |pod: &Pod| {
        let (signal, cause) = excess(pod, stats_of(pod, &summary.pods)?, disks.images_apart)?;
        warn!(pod = %pod.to_ref(), cause, "evicting");
        node.count_eviction(signal);
        Some((pod.uid().into(), cause))
    };
    Ok(pods.iter().filter_map(|pod| offence(pod)).collect())
}

fn is_limited(pod: &Pod) -> bool {
    !pod.is_critical()
        && (pod.volumes().iter().any(|volume| volume_limit(volume).is_some())
            || pod.declared_containers().any(|container| container_limit(container).is_some()))
}

/// A volume in memory is mounted at its size, and cannot outgrow it.
fn volume_limit(volume: &Volume) -> Option<Quantity> {
    let on_disk = volume.empty_dir.as_ref().filter(|directory| directory.medium.as_deref().is_none_or(str::is_empty));
    positive(&on_disk?.size_limit.as_ref()?.0)
}

fn container_limit(container: &Container) -> Option<Quantity> {
    positive(&container.resources.as_ref()?.limits.as_ref()?.get(EPHEMERAL_STORAGE)?.0)
}

fn positive(text: &str) -> Option<Quantity> {
    Quantity::parse(text).ok().filter(|limit| limit.value() > 0)
}

/// The first limit that a pod is over: the kubelet's signal for it, and its message.
fn excess(pod: &Pod, stats: &PodStats, images_apart: bool) -> Option<(&'static str, String)> {
    let quoted = |limit: Quantity| go_quote(&limit.to_string());
    let of_volume = |volume: &Volume| {
        let used = stats.volumes.iter().find(|stats| stats.name == volume.name)?.fs.used_bytes?;
        let limit = volume_limit(volume).filter(|limit| signed(used) > limit.value())?;
        Some(format!("Usage of EmptyDir volume {} exceeds the limit {}. ", go_quote(&volume.name), quoted(limit)))
    };
    let of_pod = || {
        let (used, limit) = (stats.ephemeral_storage?.used_bytes?, pod_limit(pod)?);
        (signed(used) > limit.value())
            .then(|| format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "))
    };
    let of_container = |container: &Container| {
        let used = container_bytes(stats.containers.iter().find(|stats| stats.name == container.name)?, !images_apart);
        let limit = container_limit(container).filter(|limit| used > limit.value())?;
        Some(format!("Container {} exceeded its local ephemeral storage limit {}. ", container.name, quoted(limit)))
    };
    let excesses = [
        ("emptydirfs.limit", pod.volumes().iter().find_map(of_volume)),
        ("ephemeralpodfs.limit", of_pod()),
        ("ephemeralcontainerfs.limit", pod.containers().iter().find_map(of_container)),
    ];
    excesses.into_iter().find_map(|(signal, message)| Some((signal, message?)))
}

/// The sum of the containers' limits, in the notation of the first.
fn pod_limit(pod: &Pod) -> Option<Quantity> {
    let first = pod.containers().iter().chain(pod.init_containers()).find_map(container_limit)?;
    let total = *Bound::Limit.of_pod(pod).get(EPHEMERAL_STORAGE)?;
    Some(first.saturating_add(Quantity::decimal(total.saturating_sub(first.value()))))
}

#[cfg(test)]
mod tests {
    use ferrolet_backend::stats::{ContainerStats, FsStats, VolumeStats};
    use serde_json::{Value, json};

    use super::*;

    fn pod(spec: Value) -> Pod {
        serde_json::from_value(json!({"spec": spec})).unwrap()
    }

    fn limited(name: &str, limit: &str) -> Value {
        json!({"name": name, "resources": {"limits": {"ephemeral-storage": limit}}})
    }

    #[test]
    fn only_pods_with_a_limit_on_disk_are_measured() {
        let with_volume = |directory| json!({"containers": [], "volumes": [{"name": "v", "emptyDir": directory}]});
        for (spec, expected) in [
            (with_volume(json!({})), false),
            (with_volume(json!({"sizeLimit": "1Mi"})), true),
            (with_volume(json!({"sizeLimit": "0"})), false),
            (with_volume(json!({"sizeLimit": "1Mi", "medium": "Memory"})), false),
            (json!({"containers": [limited("a", "1Mi")]}), true),
            (json!({"containers": [], "initContainers": [limited("a", "1Mi")]}), true),
            (json!({"containers": [limited("a", "1Mi")], "priority": 2_000_000_000}), false),
        ] {
            assert_eq!(is_limited(&pod(spec.clone())), expected, "{spec}");
        }
    }

    #[test]
    fn the_first_limit_that_is_passed_is_named() {
        let volumes = json!([{"name": "v", "emptyDir": {"sizeLimit": "1Ki"}}]);
        let pod = pod(json!({"containers": [limited("a", "2Ki"), limited("b", "3Ki")], "volumes": volumes}));
        let fs = |used| FsStats { used_bytes: Some(used), ..FsStats::default() };
        for ([volume, total, logs, layer], images_apart, expected) in [
            ([1024, 5120, 1024, 1024], false, ""),
            ([1025, 9000, 9000, 0], false, r#"Usage of EmptyDir volume "v" exceeds the limit "1Ki". "#),
            (
                [0, 5121, 9000, 0],
                false,
                "Pod ephemeral local storage usage exceeds the total limit of containers 5Ki. ",
            ),
            ([0, 0, 1024, 1025], false, r#"Container a exceeded its local ephemeral storage limit "2Ki". "#),
            ([0, 0, 1024, 1025], true, ""),
        ] {
            let (logs, rootfs) = (Some(fs(logs)), Some(fs(layer)));
            let stats = PodStats {
                volumes: vec![VolumeStats { name: "v".into(), fs: fs(volume), ..Default::default() }],
                ephemeral_storage: Some(fs(total)),
                containers: vec![ContainerStats { name: "a".into(), logs, rootfs, ..Default::default() }],
                ..Default::default()
            };
            assert_eq!(excess(&pod, &stats, images_apart).unwrap_or_default().1, expected);
        }
        assert_eq!(excess(&pod, &PodStats::default(), false), None);
    }
}
