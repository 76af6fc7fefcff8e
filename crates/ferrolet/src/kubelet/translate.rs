//! The kubelet's settings, as each part of the node wants them.

use anyhow::{Context, Result};
use ferrolet_backend::api::Taint;
use ferrolet_certificates::{ClientSettings, serving_file};
use ferrolet_config::{Authorization, CgroupDriver, Endpoint, Level, Settings, Signal};
use ferrolet_cri::{CriSettings, MeterSettings};
use ferrolet_formats::Quantity;
use ferrolet_linux::{
    HostSettings, cgroups,
    machine::Size,
    spec::{DnsSettings, ResourceSettings},
};
use ferrolet_node::{
    HeartbeatSettings, NodeSettings, PullSettings, RecorderOptions, Reservation, ResolverSettings, ServerSettings,
    ServingCertificate,
};
use ferrolet_resolve::{CredentialProviders, kubelet_docker_config_files};
use ferrolet_rules::resources::{Amounts, CPU, MEMORY};
use ferrolet_volumes::VolumeSettings;

pub fn node(settings: &Settings, name: &str) -> Result<NodeSettings> {
    let (pulls, events) = (&settings.pulls, settings.api.events);
    let providers =
        pulls.credential_providers.as_ref().map(|(config, programs)| CredentialProviders::load(config, programs));
    Ok(NodeSettings {
        heartbeat: heartbeat(settings, name)?,
        events: RecorderOptions { qps: events.per_second, burst: events.burst, ..Default::default() },
        explains: true,
        resolver: ResolverSettings {
            docker_config_files: kubelet_docker_config_files(&settings.root_dir),
            credential_providers: providers.transpose()?.unwrap_or_default(),
            ..Default::default()
        },
        pulls: PullSettings {
            parallel: pulls.max_parallel.map(|count| count as usize),
            rate: pulls.rate.map(|rate| (rate.per_second, rate.burst)),
        },
        resync_period: settings.pods.sync_period,
        backend_timeout: settings.runtime.request_timeout,
        ..NodeSettings::new(name)
    })
}

fn heartbeat(settings: &Settings, name: &str) -> Result<HeartbeatSettings> {
    let node = &settings.node;
    let taint = |taint: &ferrolet_config::Taint| Taint {
        key: taint.key.clone(),
        value: Some(taint.value.clone()).filter(|value| !value.is_empty()),
        effect: taint.effect.clone(),
        time_added: None,
    };
    let given_ips: Vec<String> = node.ips.iter().filter(|ip| !ip.is_unspecified()).map(ToString::to_string).collect();
    Ok(HeartbeatSettings {
        register: node.register,
        labels: node.labels.clone(),
        taints: node.taints.iter().map(taint).collect(),
        provider_id: node.provider_id.clone(),
        external_cloud_provider: node.external_cloud_provider,
        controller_attach_detach: node.controller_attach_detach,
        ips: ferrolet_linux::node_ips(&node.ips, name)?,
        provided_node_ip: (!given_ips.is_empty()).then(|| given_ips.join(",")),
        reserved: withheld(settings),
        max_images: node.status_max_images.map(|count| count as usize),
        pod_cidrs: settings.pods.cidr.iter().flat_map(|cidrs| cidrs.split(',')).map(str::to_owned).collect(),
        ping_interval: node.status_update_period,
        report_interval: node.status_report_period,
        lease_duration: Some(node.lease_duration),
        ..HeartbeatSettings::new(name)
    })
}

fn reservations(settings: &Settings) -> impl Iterator<Item = (&String, &Quantity)> {
    settings.cgroups.kube_reserved.resources.iter().chain(&settings.cgroups.system_reserved.resources)
}

/// All that pods cannot ask for: the reservations, and the margins that hard eviction keeps free.
pub fn withheld(settings: &Settings) -> Vec<(String, Reservation)> {
    let counts = !settings.cgroups.allocatable_ignores_eviction;
    let hard = settings.eviction.thresholds.iter().filter(|threshold| counts && threshold.grace_period.is_none());
    let margins = hard.filter_map(|threshold| {
        let resource = match threshold.signal {
            Signal::MemoryAvailable => MEMORY,
            Signal::NodeFsAvailable => "ephemeral-storage",
            _ => return None,
        };
        let margin = match threshold.level {
            Level::Amount(amount) => Reservation::Amount(amount),
            Level::Share(share) => Reservation::Fraction(share.into()),
        };
        Some((resource.to_owned(), margin))
    });
    reservations(settings).map(|(name, amount)| (name.clone(), Reservation::Amount(*amount))).chain(margins).collect()
}

/// None for a standalone node.
pub fn credentials(settings: &Settings, name: &str) -> Option<ClientSettings> {
    Some(ClientSettings {
        node_name: name.to_owned(),
        kubeconfig: settings.api.kubeconfig.clone()?,
        bootstrap_kubeconfig: settings.api.bootstrap_kubeconfig.clone(),
        rotate: settings.api.rotate_certificates,
        directory: settings.server.tls.cert_dir.clone(),
    })
}

pub fn server(settings: &Settings, name: &str) -> Result<ServerSettings> {
    let (server, tls) = (&settings.server, &settings.server.tls);
    let mut translated = ServerSettings {
        address: server.https.context("enableServer: false is not supported")?,
        healthz_address: server.healthz,
        read_only_address: server.read_only,
        certificate: match tls.certificate.clone() {
            _ if tls.request_certificate => ServingCertificate::Awaited(serving_file(&tls.cert_dir)),
            Some((certificate, key)) => ServingCertificate::Files { certificate, key },
            None => {
                ServingCertificate::SelfSigned { host_name: name.to_owned(), directory: Some(tls.cert_dir.clone()) }
            }
        },
        tls_min_version: tls.min_version.clone().unwrap_or_default(),
        tls_cipher_suites: tls.cipher_suites.clone(),
        client_ca_file: server.client_ca_file.clone(),
        anonymous: server.anonymous,
        token_review: server.token_review_ttl.is_some(),
        token_ttl: server.token_review_ttl.unwrap_or_default(),
        debugging_handlers: server.debugging_handlers,
        system_logs: server.system_log_handler.then(|| "/var/log".into()),
        stream_idle_timeout: server.stream_idle_timeout,
        configz: Some(settings.configz.clone()),
        ..ServerSettings::default()
    };
    match server.authorization {
        Authorization::AlwaysAllow => translated.always_allow = true,
        Authorization::Webhook { allowed_ttl, denied_ttl } => {
            (translated.allowed_ttl, translated.denied_ttl) = (allowed_ttl, denied_ttl)
        }
    }
    Ok(translated)
}

pub fn volumes(settings: &Settings, size: &Size) -> VolumeSettings {
    let allocatable = ferrolet_heartbeat::allocatable(&size.capacity(), &Default::default(), &withheld(settings));
    let memory = allocatable.get(MEMORY).map(|memory| ferrolet_rules::resources::amount(MEMORY, memory));
    let allocatable_memory = memory.and_then(|bytes| u64::try_from(bytes).ok());
    VolumeSettings { root: settings.root_dir.clone(), allocatable_memory, ..Default::default() }
}

pub fn runtime(settings: &Settings) -> CriSettings {
    let endpoint = |socket: &std::path::Path| format!("unix://{}", socket.display());
    let (endpoint, image_endpoint) = match &settings.runtime.endpoint {
        Endpoint::Builtin => Default::default(),
        Endpoint::Sockets { runtime, images } => (endpoint(runtime), (images != runtime).then(|| endpoint(images))),
    };
    CriSettings {
        endpoint,
        image_endpoint,
        request_timeout: settings.runtime.request_timeout,
        pod_logs_dir: settings.container_logs.directory.clone(),
        host: host(settings),
        stats: MeterSettings {
            runtime_cgroup: settings.cgroups.runtime_cgroup.clone(),
            system_cgroup: settings.cgroups.system_cgroup.clone(),
            volume_period: settings.eviction.volume_stats_period,
        },
        ..CriSettings::default()
    }
}

fn host(settings: &Settings) -> HostSettings {
    let (groups, pods) = (&settings.cgroups, &settings.pods);
    let mut reserved = Amounts::new();
    for (name, quantity) in reservations(settings).filter(|_| groups.enforce_pods) {
        *reserved.entry(name.clone()).or_default() += amount(name, quantity);
    }
    HostSettings {
        root_dir: settings.root_dir.clone(),
        max_pods: settings.node.max_pods,
        pods_per_core: settings.node.pods_per_core,
        local_storage_isolation: settings.eviction.local_storage_isolation,
        cgroup_root: groups.root.clone(),
        cgroup_driver: match groups.driver {
            CgroupDriver::Cgroupfs => cgroups::CgroupDriver::Cgroupfs,
            CgroupDriver::Systemd => cgroups::CgroupDriver::Systemd,
        },
        cgroups_per_qos: groups.per_qos,
        reserved,
        resources: ResourceSettings {
            cpu_quota: groups.cpu_cfs_quota,
            unthrottled_exclusive_cpus: settings.managers.unthrottled,
            pod_pids_limit: groups.pod_pids_limit.and_then(|limit| limit.try_into().ok()),
            single_process_oom_kill: groups.single_process_oom_kill,
            limited_swap: groups.limited_swap,
            ..ResourceSettings::default()
        },
        dns: DnsSettings {
            cluster_servers: pods.cluster_dns.clone(),
            cluster_domain: pods.cluster_domain.clone().unwrap_or_default(),
            resolv_conf: pods.resolv_conf.clone(),
        },
        seccomp_default: pods.seccomp_default,
        allowed_unsafe_sysctls: pods.allowed_unsafe_sysctls.clone(),
        ids_per_pod: pods.user_namespace_ids,
        ..HostSettings::default()
    }
}

/// A reservation in the unit of [`Amounts`].
pub fn amount(resource: &str, quantity: &Quantity) -> i64 {
    if resource == CPU { quantity.milli() } else { quantity.value() }
}
