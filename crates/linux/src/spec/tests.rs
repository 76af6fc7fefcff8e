//! Tables of pods and what they mean.

use ferrolet_backend::{ContainerSpec, Image, ImageUser, PodExt, SandboxSpec, api::Pod};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::{
    machine::{HugePages, Size},
    testing::{pod, sized},
};

fn policy(unified: bool) -> ResourcePolicy {
    let huge_pages = [2 << 20, 1 << 30].map(|page_size| HugePages { page_size, bytes: 0 }).into();
    let size = Size { cpus: 4, memory: 10_000, swap: 5000, pids: 1000, huge_pages };
    ResourcePolicy { settings: ResourceSettings::default(), size, unified, limits_swap: true }
}

fn one(requests: Value, limits: Value) -> Value {
    json!({"containers": [sized(requests, limits)]})
}

fn first_container(policy: &ResourcePolicy, pod: &Pod) -> ContainerResources {
    policy.container(pod, pod.declared_containers().next().unwrap())
}

#[test]
fn containers_get_shares_quota_memory_and_oom_score() {
    let whole = json!({"cpu": "2", "memory": "1000"});
    let memory = |bytes: &str| sized(json!({"memory": bytes}), json!({}));
    for (spec, expected) in [
        (json!({}), (2, None, None, 1000)),
        (one(whole.clone(), whole.clone()), (2048, Some(200_000), Some(1000), -997)),
        (one(json!({"cpu": "100m", "memory": "2500"}), json!({})), (102, None, None, 750)),
        (one(json!({}), json!({"cpu": "1m"})), (2, Some(1000), None, 999)),
        (one(json!({}), json!({"cpu": "1"})), (1024, Some(100_000), None, 999)),
        (one(json!({"cpu": "0"}), json!({"cpu": "1"})), (2, Some(100_000), None, 999)),
        (one(json!({"cpu": "1000", "memory": "1Ei"}), json!({})), (262_144, None, None, 3)),
        (json!({"priority": 2_000_001_000, "priorityClassName": "system-node-critical"}), (2, None, None, -997)),
        (
            json!({"resources": {"requests": {"memory": "500"}, "limits": whole}}),
            (2048, Some(200_000), Some(1000), 950),
        ),
        (
            json!({"initContainers": [{"name": "side", "restartPolicy": "Always"}], "containers": [memory("3000"), memory("2000")]}),
            (2, None, None, 800),
        ),
    ] {
        let ContainerResources { limits, oom_score_adj, .. } = first_container(&policy(true), &pod(spec.clone()));
        assert_eq!((limits.cpu_shares, limits.cpu_quota, limits.memory, oom_score_adj), expected, "{spec}");
    }
}

#[test]
fn a_pod_is_limited_only_where_all_of_it_is() {
    let limited = sized(json!({"cpu": "100m"}), json!({"cpu": "1", "memory": "100"}));
    let half = sized(json!({"cpu": "400m"}), json!({"memory": "50"}));
    let overhead = json!({"cpu": "100m", "memory": "7"});
    for (spec, expected) in [
        (json!({"containers": [limited, limited]}), (204, Some(200_000), Some(200))),
        (json!({"containers": [limited, half]}), (512, None, Some(150))),
        (json!({"containers": [limited], "initContainers": [{"name": "init"}]}), (102, None, None)),
        (json!({"containers": [limited], "overhead": overhead}), (204, Some(110_000), Some(107))),
        (json!({"overhead": overhead}), (2, None, None)),
    ] {
        let limits = policy(true).pod(&pod(spec.clone()));
        assert_eq!((limits.cpu_shares, limits.cpu_quota, limits.memory), expected, "{spec}");
    }
    let (extra, sum) = policy(true).overhead_and_sum(&pod(json!({"containers": [limited], "overhead": overhead})));
    assert_eq!((extra.unwrap().memory, sum.memory, sum.cpu_quota), (Some(7), Some(100), Some(100_000)));
}

#[test]
fn swap_and_huge_pages_follow_the_cgroup_version() {
    let burstable = pod(one(json!({"memory": "1000"}), json!({"memory": "2000", "hugepages-2048Ki": "4Mi"})));
    let old = first_container(&policy(false), &burstable);
    assert_eq!((old.memory_and_swap, old.unified.len()), (Some(2000), 0));
    assert_eq!(old.limits.huge_pages, [("2MB".into(), 4 << 20), ("1GB".into(), 0)]);

    let mut policy = policy(true);
    let new = first_container(&policy, &burstable);
    assert_eq!(
        (new.memory_and_swap, json!(new.unified)),
        (None, json!({"memory.oom.group": "1", "memory.swap.max": "0"}))
    );

    (policy.settings.limited_swap, policy.settings.single_process_oom_kill) = (true, true);
    assert_eq!(json!(first_container(&policy, &burstable).unified), json!({"memory.swap.max": "500"}));
    let fixed = pod(one(json!({"memory": "1000"}), json!({"memory": "1000"})));
    assert_eq!(first_container(&policy, &fixed).unified["memory.swap.max"], "0");
}

#[test]
fn only_a_new_memory_request_under_a_swapping_container_resizes_swap() {
    let size = |request: &str, limit: &str, restart: &str| {
        let mut spec = one(json!({"memory": request}), json!({"memory": limit}));
        spec["containers"][0]["resizePolicy"] = json!([{"resourceName": "memory", "restartPolicy": restart}]);
        pod(spec)
    };
    for (unified, limited_swap, restart, from, to, expected) in [
        (true, true, "NotRequired", ("100", "500"), ("200", "500"), true),
        (true, true, "NotRequired", ("500", "500"), ("200", "500"), true),
        (true, true, "NotRequired", ("100", "500"), ("100", "600"), false),
        (true, true, "NotRequired", ("500", "500"), ("600", "600"), false),
        (true, true, "RestartContainer", ("100", "500"), ("200", "500"), false),
        (true, false, "NotRequired", ("100", "500"), ("200", "500"), false),
        (false, true, "NotRequired", ("100", "500"), ("200", "500"), false),
    ] {
        let mut policy = policy(unified);
        policy.settings.limited_swap = limited_swap;
        let resizes = policy.resizes_swap(&size(from.0, from.1, restart), &size(to.0, to.1, restart));
        assert_eq!(resizes, expected, "{from:?} to {to:?} with {restart}, v2 {unified}, swap {limited_swap}");
    }
}

fn run_of(pod: Pod, user: ImageUser) -> ContainerSpec {
    ContainerSpec {
        container: pod.containers()[0].clone(),
        sandbox: SandboxSpec { pod: pod.into(), volume_groups: vec![7], ..SandboxSpec::default() },
        image: Image { user, ..Image::default() },
        ..ContainerSpec::default()
    }
}

fn security(shared: Value, own: Value, user: ImageUser) -> Result<ContainerSecurity, String> {
    let pod = pod(json!({"securityContext": shared, "containers": [{"name": "main", "securityContext": own}]}));
    SecurityPolicy { seccomp_directory: "/k/seccomp".into(), ..SecurityPolicy::default() }.container(&run_of(pod, user))
}

#[test]
fn non_root_is_verified() {
    use ImageUser::{Id, Name};
    for (own, image, expected) in [
        (json!({}), Id(5), Ok(Id(5))),
        (json!({"runAsUser": 9}), Name("app".into()), Ok(Id(9))),
        (json!({"runAsNonRoot": false}), Name("root".into()), Ok(Name("root".into()))),
        (
            json!({"runAsUser": 0}),
            Id(5),
            Err("container's runAsUser breaks non-root policy (pod: \"web_ns(uid)\", container: main)"),
        ),
        (json!({}), Id(0), Err("container has runAsNonRoot and image will run as root")),
        (json!({}), Name("app".into()), Err("container has runAsNonRoot and image has non-numeric user (app)")),
        (json!({}), Id(1 << 32), Err("container has runAsNonRoot and image has an invalid user id")),
    ] {
        match (security(json!({"runAsNonRoot": true}), own, image), expected) {
            (Ok(security), Ok(user)) => assert_eq!(security.user, user),
            (Err(error), Err(start)) => assert!(error.starts_with(start), "{error}"),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_containers_context_overrides_its_pods() {
    let plain = security(json!({}), json!({}), ImageUser::Id(0)).unwrap();
    assert_eq!((plain.seccomp, plain.apparmor, plain.no_new_privileges), (Profile::Unconfined, None, false));
    assert!(plain.masked_paths.contains(&"/proc/kcore".into()) && plain.read_only_paths.contains(&"/proc/sys".into()));

    let shared = json!({"runAsUser": 1, "runAsGroup": 2, "fsGroup": 3, "supplementalGroups": [4],
        "seccompProfile": {"type": "RuntimeDefault"}, "appArmorProfile": {"type": "RuntimeDefault"}});
    let local = |file| json!({"type": "Localhost", "localhostProfile": file});
    let own = json!({"runAsUser": 5, "procMount": "Unmasked", "allowPrivilegeEscalation": false, "seccompProfile": local("a.json")});
    let set = security(shared, own, ImageUser::Id(0)).unwrap();
    assert_eq!((set.user, set.group, set.groups), (ImageUser::Id(5), Some(2), vec![3, 7, 4]));
    assert_eq!(
        (set.seccomp, set.apparmor),
        (Profile::Local("/k/seccomp/a.json".into()), Some(Profile::RuntimeDefault))
    );
    assert!(set.no_new_privileges && set.masked_paths.is_empty() && set.read_only_paths.is_empty());

    for bad in [local("../a.json"), local(""), json!({"type": "Other"})] {
        assert!(security(json!({"seccompProfile": bad}), json!({}), ImageUser::Id(0)).is_err());
    }
}

#[test]
fn the_apparmor_annotation_beats_only_the_pods_field() {
    let unconfined = json!({"appArmorProfile": {"type": "Unconfined"}});
    for (spec, expected) in [
        (json!({"securityContext": unconfined}), Profile::Local("old".into())),
        (json!({"containers": [{"name": "main", "securityContext": unconfined}]}), Profile::Unconfined),
    ] {
        let mut pod = pod(spec);
        pod.metadata.annotations =
            Some([("container.apparmor.security.beta.kubernetes.io/main".into(), "localhost/old".into())].into());
        assert_eq!(Profile::apparmor(&pod, &pod.containers()[0]), Ok(Some(expected)));
    }
}

#[test]
fn namespaces_are_shared_as_asked() {
    use Scope::{Container, Node, Pod};
    for (spec, expected) in [
        (json!({}), [Pod, Pod, Container, Node]),
        (json!({"shareProcessNamespace": true, "hostUsers": false}), [Pod, Pod, Pod, Pod]),
        (json!({"hostNetwork": true, "hostIPC": true, "hostPID": true}), [Node, Node, Node, Node]),
    ] {
        let Namespaces { network, ipc, pid, user } = Namespaces::of(&pod(spec));
        assert_eq!([network, ipc, pid, user], expected);
    }
}

fn cluster() -> DnsSettings {
    DnsSettings { cluster_servers: vec![[10, 96, 0, 10].into()], cluster_domain: "local".into(), resolv_conf: None }
}

#[test]
fn resolvers_follow_the_policy() {
    let file = Some(
        "# comment\nnameserver 1.1.1.1\nsearch old\nsearch corp. local .\noptions ndots:1 edns0\noptions ndots:2\n",
    );
    let (clustered, own) =
        ("10.96.0.10|ns.svc.local svc.local local corp|ndots:5|", "1.1.1.1|corp local|ndots:2 edns0|");
    let options = json!([{"name": "ndots", "value": "3"}, {"name": "y"}, {"name": "z", "value": ""}]);
    let config = json!({"nameservers": ["1.1.1.1", "2.2.2.2"], "searches": ["x"], "options": options});
    let servers = json!({"nameservers": ["a", "b", "c", "d"]});
    for (spec, settings, file, expected) in [
        (json!({}), cluster(), file, clustered),
        (json!({"hostNetwork": true}), cluster(), file, own),
        (json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}), cluster(), file, clustered),
        (json!({}), DnsSettings::default(), file, &format!("{own}MissingClusterDNS")),
        (json!({"dnsPolicy": "Default"}), cluster(), None, "127.0.0.1|.||"),
        (
            json!({"dnsPolicy": "Default", "dnsConfig": config}),
            cluster(),
            file,
            "1.1.1.1 2.2.2.2|corp local x|ndots:3 edns0 y z|",
        ),
        (json!({"dnsPolicy": "None", "dnsConfig": servers}), cluster(), file, "a b c|||DNSConfigForming"),
    ] {
        let dns = Dns::of(&pod(spec.clone()), &settings, file);
        let warnings = dns.warnings.iter().map(|(reason, _)| reason.to_string()).collect();
        assert_eq!(
            [dns.servers, dns.searches, dns.options, warnings].map(|list| list.join(" ")).join("|"),
            expected,
            "{spec}"
        );
    }
}

#[test]
fn host_names_are_cut_or_qualified() {
    let long = format!("{}-.x", "a".repeat(61));
    for (spec, expected) in [
        (json!({}), Some("web")),
        (json!({"hostname": "own", "subdomain": "sub"}), Some("own")),
        (json!({"hostname": long}), Some(&long[..61])),
        (json!({"subdomain": "sub", "setHostnameAsFQDN": true}), Some("web.sub.ns.svc.local")),
        (json!({"hostname": long, "subdomain": "sub", "setHostnameAsFQDN": true}), None),
    ] {
        assert_eq!(HostName::of(&pod(spec), "local").for_kernel().ok(), expected);
    }
}

#[test]
fn the_hosts_file_names_the_pod_and_its_aliases() {
    let aliased = pod(json!({"subdomain": "sub", "hostAliases": [{"ip": "1.2.3.4", "hostnames": ["a", "b"]}]}));
    let (name, aliases) = (HostName::of(&aliased, "local"), "\n# Entries added by HostAliases.\n1.2.3.4\ta\tb\n");
    let own = hosts_file(&aliased, &name, &[[10, 0, 0, 2].into()], None);
    assert!(own.starts_with("# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n"));
    assert!(own.ends_with(&format!("fe00::2\tip6-allrouters\n10.0.0.2\tweb.sub.ns.svc.local\tweb\n{aliases}")));
    let shared = hosts_file(&aliased, &name, &[], Some("node\n"));
    assert_eq!(shared, format!("# Kubernetes-managed hosts file (host network).\nnode\n{aliases}"));

    let mounts_it = json!([{"name": "main", "volumeMounts": [{"name": "v", "mountPath": "/etc/hosts"}]}]);
    let specs = [json!({}), json!({"hostNetwork": true}), json!({"hostNetwork": true, "containers": mounts_it})];
    assert_eq!(specs.map(|spec| needs_hosts_file(&run_of(pod(spec), ImageUser::Id(0)))), [false, true, false]);
}

#[test]
fn each_port_is_mapped_once() {
    let port = json!({"containerPort": 53, "hostPort": 5353});
    let pod =
        pod(json!({"containers": [{"name": "main", "ports": [port, {"containerPort": 53, "protocol": "UDP"}, port]}]}));
    let mapped: Vec<_> = port_mappings(&pod).iter().map(|port| (port.protocol, port.host_port)).collect();
    assert_eq!(mapped, [("TCP", 5353), ("UDP", 0)]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_resolver_file_fits_the_limits(file in "((nameserver|search|options|#)( [a-c.:é]{0,300}){0,40}\n){0,6}") {
        let dns = Dns::of(&pod(json!({"dnsPolicy": "Default"})), &cluster(), Some(&file));
        prop_assert!(dns.servers.len() <= 3 && dns.searches.len() <= 32 && dns.searches.join(" ").len() <= 2048);
    }

    #[test]
    fn any_amounts_give_values_that_the_kernel_takes(cpu in 1..i64::MAX, memory in 1..i64::MAX, shift in 0..62_u32) {
        let list = json!({"cpu": format!("{}m", (cpu >> shift).max(1)), "memory": (memory >> shift).max(1).to_string()});
        let pod = pod(json!({"containers": [sized(list.clone(), json!({})), sized(list.clone(), list)]}));
        for container in pod.containers() {
            let resources = policy(true).container(&pod, container);
            prop_assert!((3..=999).contains(&resources.oom_score_adj));
            prop_assert!((2..=policy(true).pod(&pod).cpu_shares).contains(&resources.limits.cpu_shares));
        }
    }
}
