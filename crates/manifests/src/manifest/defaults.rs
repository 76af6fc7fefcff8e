//! The API server's defaults (`SetObjectDefaults_Pod`), for the fields that a static pod may have.

use ferrolet_backend::{ApiQuantity, PodExt, ResourceList};
use ferrolet_formats::{ImageRef, Quantity};
use ferrolet_rules::resources::{Bound, CPU, MEMORY};
use k8s_openapi::api::core::v1::{
    Container, DownwardAPIVolumeFile, HTTPGetAction, ObjectFieldSelector, Pod, Probe, ResourceRequirements, Volume,
};

const FILE_MODE: i32 = 0o644;

pub(super) fn apply(pod: &mut Pod) {
    let host_network = pod.host_network();
    let spec = pod.spec.get_or_insert_default();
    text(&mut spec.dns_policy, "ClusterFirst");
    text(&mut spec.restart_policy, "Always");
    text(&mut spec.scheduler_name, "default-scheduler");
    spec.security_context.get_or_insert_default();
    spec.enable_service_links.get_or_insert(true);
    let grace = spec.termination_grace_period_seconds.get_or_insert(30);
    if *grace < 0 {
        *grace = 1;
    }
    spec.volumes.iter_mut().flatten().for_each(volume);
    for each in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        container(each, host_network);
    }

    // With these two out of the way, the pod's totals are those of its containers.
    let (mut resources, mut overhead) = (spec.resources.take(), spec.overhead.take());
    canonical(&mut overhead);
    if let Some(resources) = &mut resources {
        pod_resources(resources, pod);
    }
    let spec = pod.spec.get_or_insert_default();
    (spec.resources, spec.overhead) = (resources, overhead);
}

fn text(field: &mut Option<String>, default: &str) {
    if field.as_ref().is_none_or(String::is_empty) {
        *field = Some(default.to_owned());
    }
}

fn number(field: &mut Option<i32>, default: i32) {
    if matches!(field, None | Some(0)) {
        *field = Some(default);
    }
}

fn container(container: &mut Container, host_network: bool) {
    let image = container.image.as_deref().and_then(|image| ImageRef::parse(image).ok());
    let is_latest = image.is_some_and(|image| image.tag().map_or(image.digest().is_none(), |tag| tag == "latest"));
    text(&mut container.image_pull_policy, if is_latest { "Always" } else { "IfNotPresent" });
    text(&mut container.termination_message_path, "/dev/termination-log");
    text(&mut container.termination_message_policy, "File");
    for port in container.ports.iter_mut().flatten() {
        text(&mut port.protocol, "TCP");
        if host_network {
            number(&mut port.host_port, port.container_port);
        }
    }
    for source in container.env.iter_mut().flatten().filter_map(|variable| variable.value_from.as_mut()) {
        source.field_ref.iter_mut().for_each(field_ref);
    }
    let probes = [&mut container.liveness_probe, &mut container.readiness_probe, &mut container.startup_probe];
    probes.into_iter().flatten().for_each(probe);
    for hook in container.lifecycle.iter_mut().flat_map(|hooks| [&mut hooks.post_start, &mut hooks.pre_stop]).flatten()
    {
        hook.http_get.iter_mut().for_each(http_get);
    }
    requests_from_limits(container.resources.get_or_insert_default());
}

fn probe(probe: &mut Probe) {
    number(&mut probe.timeout_seconds, 1);
    number(&mut probe.period_seconds, 10);
    number(&mut probe.success_threshold, 1);
    number(&mut probe.failure_threshold, 3);
    probe.http_get.iter_mut().for_each(http_get);
    probe.grpc.iter_mut().for_each(|grpc| text(&mut grpc.service, ""));
}

fn http_get(action: &mut HTTPGetAction) {
    text(&mut action.path, "/");
    text(&mut action.scheme, "HTTP");
}

fn field_ref(selector: &mut ObjectFieldSelector) {
    text(&mut selector.api_version, "v1");
}

fn volume(volume: &mut Volume) {
    if *volume == (Volume { name: volume.name.clone(), ..Volume::default() }) {
        volume.empty_dir.get_or_insert_default();
    }
    volume.host_path.iter_mut().for_each(|host_path| text(&mut host_path.type_, ""));
    let files = |files: &mut Option<Vec<DownwardAPIVolumeFile>>| {
        files.iter_mut().flatten().filter_map(|file| file.field_ref.as_mut()).for_each(field_ref);
    };
    if let Some(downward) = &mut volume.downward_api {
        downward.default_mode.get_or_insert(FILE_MODE);
        files(&mut downward.items);
    }
    if let Some(projected) = &mut volume.projected {
        projected.default_mode.get_or_insert(FILE_MODE);
        let sources = projected.sources.iter_mut().flatten();
        sources.filter_map(|source| source.downward_api.as_mut()).for_each(|downward| files(&mut downward.items));
    }
}

fn canonical(list: &mut Option<ResourceList>) {
    for amount in list.iter_mut().flat_map(ResourceList::values_mut) {
        if let Ok(parsed) = Quantity::parse(amount.0.trim()) {
            amount.0 = parsed.rounded_to_milli().to_string();
        }
    }
}

fn requests_from_limits(resources: &mut ResourceRequirements) {
    canonical(&mut resources.limits);
    canonical(&mut resources.requests);
    for (name, limit) in resources.limits.iter().flatten() {
        resources.requests.get_or_insert_default().entry(name.clone()).or_insert_with(|| limit.clone());
    }
}

/// `defaultHugePagePodLimits` and `defaultPodRequests`: what the pod leaves out comes from its containers first.
fn pod_resources(resources: &mut ResourceRequirements, containers: &Pod) {
    let is_empty = |list: &Option<ResourceList>| list.as_ref().is_none_or(ResourceList::is_empty);
    if is_empty(&resources.limits) && is_empty(&resources.requests) {
        return;
    }
    let fill = |list: &mut Option<ResourceList>, name: String, amount: i64| {
        let amount = if name == CPU { Quantity::from_milli(amount) } else { Quantity::binary(amount) };
        list.get_or_insert_default().entry(name).or_insert(ApiQuantity(amount.to_string()));
    };
    for (name, amount) in Bound::Limit.of_pod(containers) {
        if name.starts_with("hugepages-") && resources.requests.as_ref().is_none_or(|list| !list.contains_key(&name)) {
            fill(&mut resources.limits, name, amount);
        }
    }
    for (name, amount) in Bound::Request.of_pod(containers) {
        if (name == CPU || name == MEMORY) && !is_empty(&resources.limits) {
            fill(&mut resources.requests, name, amount);
        }
    }
    requests_from_limits(resources);
}
