//! Command lines and files as installers and people write them, through to `Settings`.
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferrolet_config::{Authorization, CgroupDriver, Endpoint, Invocation, Level, Settings, Signal, load};
use ferrolet_formats::Quantity;
use ferrolet_topology::{ReservedCpus, Scope, Strictness};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use tempfile::TempDir;

const HEADER: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";

/// Loads `flags` with `files` in a new directory: `main.yaml` as `--config`, and `d` as `--config-dir`.
/// The directory's name is cut from messages. A file's own text starts on line 3.
fn run(files: &[(&str, &str)], flags: &str) -> Result<(Settings, Vec<String>), String> {
    let directory = TempDir::new().unwrap();
    let root = format!("{}/", directory.path().display());
    let mut args = Vec::new();
    for (name, text) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{HEADER}{text}")).unwrap();
        args.push(if *name == "main.yaml" {
            format!("--config={root}{name}")
        } else {
            format!("--config-dir={root}d")
        });
    }
    args.extend(flags.split_whitespace().map(str::to_owned));
    match load(args).map_err(|error| error.to_string().replace(&root, ""))? {
        Invocation::Run { settings, warnings } => {
            Ok((*settings, warnings.iter().map(|w| w.replace(&root, "")).collect()))
        }
        Invocation::Print(text) => Err(text),
    }
}

fn settings(main: &str, flags: &str) -> Settings {
    run(&[("main.yaml", main)], flags).unwrap().0
}

fn configz(settings: &Settings) -> Value {
    serde_json::from_str(&settings.configz).unwrap()
}

fn signals(settings: &Settings) -> Vec<Signal> {
    settings.eviction.thresholds.iter().map(|threshold| threshold.signal).collect()
}

#[test]
fn the_defaults_are_safe_with_or_without_a_file() {
    let (bare, warnings) = run(&[], "").unwrap();
    assert_eq!((&bare, warnings), (&settings("", ""), vec![]));
    assert!(!bare.server.anonymous && bare.server.read_only.is_none() && bare.server.token_review_ttl.is_some());
    assert!(matches!(bare.server.authorization, Authorization::Webhook { .. }));
    assert_eq!((bare.api.calls.per_second, bare.api.calls.burst), (50, 1000));
    assert_eq!(bare.eviction.thresholds.len(), 5);
    let containerd = PathBuf::from("/run/containerd/containerd.sock");
    assert_eq!(bare.runtime.endpoint, Endpoint::Sockets { runtime: containerd.clone(), images: containerd });
    assert_eq!(settings("containerRuntimeEndpoint: builtin", "").runtime.endpoint, Endpoint::Builtin);
}

#[test]
fn what_kubeadm_writes_starts_without_a_warning() {
    let file = "\
cgroupDriver: systemd
rotateCertificates: true
authentication:
  anonymous: {enabled: false}
  webhook: {cacheTTL: 0s, enabled: true}
  x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}
authorization:
  mode: Webhook
  webhook: {cacheAuthorizedTTL: 0s, cacheUnauthorizedTTL: 0s}
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
containerRuntimeEndpoint: ''
cpuManagerReconcilePeriod: 0s
crashLoopBackOff: {}
evictionPressureTransitionPeriod: 0s
imageMaximumGCAge: 0s
logging:
  flushFrequency: 0
  options: {json: {infoBufferSize: '0'}, text: {infoBufferSize: '0'}}
  verbosity: 0
memorySwap: {}
nodeStatusReportFrequency: 0s
nodeStatusUpdateFrequency: 0s
shutdownGracePeriod: 0s
shutdownGracePeriodCriticalPods: 0s
staticPodPath: /etc/kubernetes/manifests
syncFrequency: 0s
";
    let flags = "--bootstrap-kubeconfig=/b.conf --kubeconfig /k.conf --pod-infra-container-image=pause --node-labels=";
    let (settings, warnings) = run(&[("main.yaml", file)], flags).unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!(settings.cgroups.driver, CgroupDriver::Systemd);
    assert_eq!(settings.api.kubeconfig, Some(PathBuf::from("/k.conf")));
    assert_eq!((settings.api.bootstrap_kubeconfig, settings.api.rotate_certificates), (Some("/b.conf".into()), true));
    assert_eq!(settings.pods.sync_period, Duration::from_secs(60));
    assert_eq!(settings.node.status_report_period, Duration::from_secs(300));
}

#[test]
fn later_layers_win() {
    let files = [
        (
            "main.yaml",
            "maxPods: 1\npodsPerCore: 1\neventBurst: 1\nport: 1\nclusterDNS: [1.1.1.1, 2.2.2.2]\n\
                       systemReserved: {cpu: 1, memory: 1Gi}\nkubeReserved: {cpu: 1}\nfeatureGates: {WatchList: true}",
        ),
        ("d/20.conf", "podsPerCore: 4\nport: null\nsystemReserved: {cpu: null, pid: '9'}"),
        ("d/10/z.conf", "maxPods: 2\npodsPerCore: 2\neventBurst: 2\nclusterDNS: [3.3.3.3]"),
        ("d/30.conf.bak", "eventBurst: 9"),
    ];
    let (settings, warnings) = run(&files, "--max_pods=5 --kube-reserved=pid=1 --feature-gates=KMSv1=true").unwrap();
    let config = configz(&settings);
    let fields = ["maxPods", "podsPerCore", "eventBurst", "port", "clusterDNS"].map(|field| &config[field]);
    assert_eq!(json!(fields), json!([5, 4, 2, 10250, ["3.3.3.3"]]));
    assert_eq!(config["systemReserved"], json!({"memory": "1Gi", "pid": "9"}));
    assert_eq!(config["kubeReserved"], json!({"pid": "1"}));
    assert_eq!(config["featureGates"], json!({"KMSv1": true, "WatchList": true}));
    assert_eq!(warnings, ["d/30.conf.bak: skipped, as a drop-in's name ends in .conf"]);
}

#[test]
fn a_zero_means_the_default_only_in_files_and_not_for_pointers() {
    let file = settings("maxPods: 0\nhealthzPort: 0\nresolvConf: ''\nevictionPressureTransitionPeriod: 0s", "");
    assert_eq!((file.node.max_pods, file.server.healthz, file.pods.resolv_conf), (110, None, None));
    assert_eq!(file.eviction.pressure_transition_period, Duration::from_secs(300));
    assert_eq!(
        settings("", "--eviction-pressure-transition-period=0").eviction.pressure_transition_period,
        Duration::ZERO
    );
}

#[test]
fn some_defaults_follow_other_fields() {
    let report = |file, flags| settings(file, flags).node.status_report_period.as_secs();
    assert_eq!(
        [report("nodeStatusUpdateFrequency: 4s", ""), report("", "--node-status-update-frequency=4s")],
        [4, 300]
    );
    let pulls =
        ["", "maxParallelImagePulls: 3", "serializeImagePulls: no"].map(|file| settings(file, "").pulls.max_parallel);
    assert_eq!(pulls, [Some(1), Some(3), None]);
}

#[test]
fn eviction_thresholds_follow_the_kubelets_rules() {
    assert_eq!(
        signals(&settings("evictionHard: {pid.available: 5%, nodefs.available: 0%}", "")),
        [Signal::PidAvailable]
    );
    assert_eq!(signals(&settings("evictionHard: {}", "")), []);
    assert_eq!(signals(&settings("", "--eviction-hard=")), []);
    assert_eq!(
        signals(&settings("evictionHard: {pid.available: 5%}\nmergeDefaultEvictionSettings: true", "")).len(),
        6
    );
    assert_eq!(signals(&run(&[("d/a.conf", "evictionHard: {pid.available: 5%}")], "").unwrap().0).len(), 6);

    let flags = "--eviction-hard=memory.available<1Gi --eviction-soft=memory.available<7.5% \
                 --eviction-soft-grace-period=memory.available=1m30s --eviction-minimum-reclaim=memory.available=0Mi";
    let thresholds = settings("", flags).eviction.thresholds;
    let reclaim = Some(Level::Amount(Quantity::default()));
    assert_eq!(
        thresholds.iter().map(|t| (t.level, t.grace_period, t.min_reclaim)).collect::<Vec<_>>(),
        [
            (Level::Amount(Quantity::binary(1 << 30)), None, reclaim),
            (Level::Share(0.075), Some(Duration::from_secs(90)), reclaim)
        ]
    );
}

#[test]
fn both_forms_of_shutdown_periods_become_groups() {
    let periods = |file: &str| {
        let (settings, _) = run(&[("main.yaml", file)], "")?;
        Ok::<_, String>(settings.shutdown_periods.iter().map(|(floor, time)| (*floor, time.as_secs())).collect())
    };
    let listed = "shutdownGracePeriodByPodPriority: [{priority: 9, shutdownGracePeriodSeconds: 5}, {priority: -1}]";
    assert_eq!(periods(""), Ok(vec![]));
    assert_eq!(periods(listed), Ok(vec![(-1, 0), (9, 5)]));
    assert_eq!(
        periods("shutdownGracePeriod: 30s\nshutdownGracePeriodCriticalPods: 10s"),
        Ok(vec![(0, 20), (2_000_000_000, 10)])
    );
    for (file, cause) in [
        ("shutdownGracePeriodCriticalPods: 1s", "must not be longer"),
        (&format!("shutdownGracePeriod: 1s\n{listed}"), "cannot be given with"),
        ("shutdownGracePeriodByPodPriority: [{priority: 1}, {priority: 1}]", "priority 1 twice"),
        ("shutdownGracePeriodByPodPriority: [{shutdownGracePeriodSeconds: -1}]", "shutdownGracePeriodByPodPriority"),
    ] {
        let error = periods(file).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn flags_are_read_as_go_reads_them() {
    for level in ["-v=3", "-v 3", "-v3", "--v 3", "--v=1 --v=3"] {
        assert_eq!(settings("", level).process.verbosity, 3, "{level}");
    }
    let flags = "--anonymous-auth --fail-swap-on=false --oom-score-adj -5 --hostname-override=Node-A \
                 --node-labels=a=1 --node-labels=node.kubernetes.io/b= --node-ip=10.0.0.1,fd00::1 \
                 --register-with-taints=a=b:NoSchedule,c:NoExecute --housekeeping_interval=10s";
    let Settings { server, cgroups, process, node, .. } = settings("", flags);
    assert!(server.anonymous && !cgroups.fail_swap_on);
    assert_eq!((process.oom_score_adj, node.hostname_override.as_deref()), (-5, Some("node-a")));
    assert_eq!((node.labels.len(), node.ips.len()), (2, 2));
    let in_a_file = "registerWithTaints: [{key: a, value: b, effect: NoSchedule}, {key: c, effect: NoExecute}]";
    assert_eq!((node.taints.len(), node.taints), (2, settings(in_a_file, "").node.taints));
}

#[test]
fn relative_paths_start_from_the_main_file() {
    let path = settings("staticPodPath: manifests", "").static_pods.path.unwrap();
    assert_eq!(path.ancestors().nth(2), Some(&*std::env::temp_dir()));
    assert_eq!(settings("", "--root-dir=state").root_dir, std::env::current_dir().unwrap().join("state"));
}

#[test]
fn header_values_are_never_shown() {
    let settings = settings("", "--manifest-url-header=Authorization:hunter2,A:b:c");
    assert_eq!(settings.static_pods.url_headers.0[0], ("A".to_owned(), "b:c".to_owned()));
    assert!(!format!("{settings:?}").contains("hunter2"));
    let error = run(&[("main.yaml", "staticPodURLHeader: {Authorization: hunter2}")], "").unwrap_err();
    assert_eq!(error, "main.yaml: line 3: staticPodURLHeader: Authorization: expected a list of text, not text");
}

#[test]
fn unknown_fields_warn_by_name() {
    let (settings, warnings) = run(&[("main.yaml", "maxpods: 3\nlogging:\n  colour: true\nroot-dir: /x")], "").unwrap();
    assert_eq!((settings.node.max_pods, &*settings.root_dir), (110, Path::new("/var/lib/kubelet")));
    assert_eq!(
        warnings,
        [
            "main.yaml: line 5: logging.colour: unknown field, ignored",
            "main.yaml: line 3: maxpods: unknown field, ignored (the known one is maxPods)",
            "main.yaml: line 6: root-dir: unknown field, ignored",
        ]
    );
}

#[test]
fn everything_that_is_not_built_is_refused_at_once() {
    let file = "runOnce: true\ncpuManagerPolicy: none\nfeatureGates:\n  EventedPLEG: true\n  MemoryQoS: false";
    let error = run(&[("main.yaml", file)], "--qos-reserved=memory=50% --feature-gates=NodeSwap=false");
    let error = error.unwrap_err();
    assert_eq!(
        error.lines().map(|line| line.split_once(": only the default").unwrap().0).collect::<Vec<_>>(),
        [
            "main.yaml: line 3: runOnce",
            "--qos-reserved",
            "main.yaml: line 6: featureGates.EventedPLEG",
            "--feature-gates NodeSwap"
        ]
    );
    assert!(run(&[("main.yaml", "runOnce: true")], "--runonce=false").is_ok());
}

#[test]
fn the_managers_settings_are_read_from_files_and_flags() {
    let file = "cpuManagerPolicy: static\ncpuManagerPolicyOptions: {full-pcpus-only: 'true'}\nreservedSystemCPUs: 0,4\n\
                kubeReserved: {cpu: 500m}\nmemoryManagerPolicy: Static\ntopologyManagerPolicy: restricted\n\
                reservedMemory: [{numaNode: 0, limits: {memory: 1Ki}}, {numaNode: 1, limits: {memory: 2048}}]";
    let Settings { managers, cgroups, .. } = settings(file, "--topology-manager-scope=pod");
    let (cpu, alignment) = (managers.policies.cpu.unwrap(), managers.policies.alignment.unwrap());
    assert_eq!((cpu.reserved, cpu.options.whole_cores), (ReservedCpus::Listed("0,4".parse().unwrap()), true));
    assert_eq!(
        (alignment.strictness, alignment.scope, managers.unthrottled),
        (Strictness::Restricted, Scope::Pod, true)
    );
    assert!(cgroups.kube_reserved.resources.is_empty());
    assert_eq!(cgroups.system_reserved.resources["cpu"], Quantity::decimal(2));

    let flags = "--memory-manager-policy=Static --reserved-memory=0:memory=1Ki --reserved-memory=1:memory=2Ki \
                 --cpu-manager-policy=static --kube-reserved=cpu=600m --system-reserved=cpu=600m \
                 --feature-gates=DisableCPUQuotaWithExclusiveCPUs=false";
    let by_flags = settings("", flags).managers;
    assert_eq!(by_flags.policies.memory, managers.policies.memory);
    assert_eq!((by_flags.policies.cpu.unwrap().reserved, by_flags.unthrottled), (ReservedCpus::Count(2), false));
    assert_eq!(settings("", "").managers.policies, Default::default());
}

#[test]
fn the_managers_settings_are_checked_as_by_the_kubelet() {
    let cpu = |rest| format!("--cpu-manager-policy=static --reserved-cpus=0 --cpu-manager-policy-options={rest}");
    let alpha = |rest| format!("--feature-gates=CPUManagerPolicyAlphaOptions=true {}", cpu(rest));
    let topology = |rest| format!("--topology-manager-policy=best-effort --topology-manager-policy-options={rest}");
    for (flags, expected) in [
        ("--cpu-manager-policy=static".to_owned(), "static needs reservedSystemCPUs"),
        ("--cpu-manager-policy-options=full-pcpus-only=true".into(), "needs the static policy"),
        ("--reserved-cpus=1-0".into(), "is not a list"),
        ("--reserved-cpus=0 --kube-reserved-cgroup=/a".into(), "cannot be used with kubeReservedCgroup"),
        (cpu("fast=true"), "fast: unknown option"),
        (cpu("full-pcpus-only=yes"), "expected true or false"),
        (cpu("align-by-socket=true"), "needs the feature gate CPUManagerPolicyAlphaOptions"),
        (
            cpu("strict-cpu-reservation=true --feature-gates=CPUManagerPolicyBetaOptions=false"),
            "needs the feature gate",
        ),
        (cpu("distribute-cpus-across-numa=true,prefer-align-cpus-by-uncorecache=true"), "cannot be used with"),
        (alpha("distribute-cpus-across-cores=true,full-pcpus-only=true"), "cannot be used with"),
        (alpha("align-by-socket=true --topology-manager-policy=single-numa-node"), "cannot be used with"),
        ("--memory-manager-policy=Static".into(), "needs some memory in reservedMemory"),
        ("--reserved-memory=0:cpu=1".into(), "cpu of node 0 is neither"),
        ("--reserved-memory=0:memory=0".into(), "above zero"),
        ("--reserved-memory=0:memory=1;0:memory=2".into(), "given twice"),
        ("--reserved-memory=memory=1".into(), "expected a list of reservations"),
        (topology("max-allowable-numa-nodes=4"), "8 or more"),
        (topology("prefer-closest-numa-nodes=true --feature-gates=TopologyManagerPolicyOptions=false"), "needs the"),
    ] {
        let error = run(&[], &flags).unwrap_err();
        assert!(error.contains(expected), "{flags}: {error}");
    }
}

#[test]
fn a_bad_file_gets_its_line_field_and_cause() {
    for (file, expected) in [
        ("maxPods: many", "line 3: maxPods: expected a whole number, 0 or more, not text"),
        ("port: 70000", "line 3: port: expected a whole number from 1 to 65535, not \"70000\""),
        ("syncFrequency: 60", "line 3: syncFrequency: expected a duration above zero with a unit, such as 30s, not 60"),
        ("syncFrequency: -1s", "line 3: syncFrequency: the duration \"-1s\" is negative"),
        ("clusterDNS: 10.0.0.1", "line 3: clusterDNS: expected a list of text, not text"),
        ("clusterDNS: [dns]", "line 3: clusterDNS: \"dns\" is not an IP address"),
        ("authentication: true", "line 3: authentication: expected a map, not true"),
        ("authorization:\n  mode: RBAC", "line 4: authorization.mode: expected one of"),
        ("evictionHard:\n  memory.available: 1GB", "line 4: evictionHard.memory.available: \"1GB\" is not a quantity"),
        ("evictionHard: {memory: 1Gi}", "line 3: evictionHard.memory: unknown variant `memory`, expected one of"),
        ("evictionSoft: {pid.available: 1%}", "line 3: evictionSoft.pid.available: a soft threshold needs"),
        ("kubeReserved: {gpu: 1}", "line 3: kubeReserved.gpu: only cpu"),
        (
            "enforceNodeAllocatable: [kube-reserved]",
            "line 3: enforceNodeAllocatable: kube-reserved needs kubeReservedCgroup",
        ),
        ("imageGCHighThresholdPercent: 50", "line 3: imageGCHighThresholdPercent: the low threshold (80)"),
        ("tlsCertFile: /a", "line 3: tlsCertFile: needs tlsPrivateKeyFile too"),
        ("featureGates: {Nothing: true}", "line 3: featureGates.Nothing: unknown feature gate"),
        ("registerWithTaints: [{key: a}]", "line 3: registerWithTaints: missing field `effect`"),
        ("kind: Pod", "line 3: kind: must be KubeletConfiguration, not \"Pod\""),
        ("a: b: c", "line 3: "),
    ] {
        let error = run(&[("main.yaml", file)], "").unwrap_err();
        assert!(error.starts_with(&format!("main.yaml: {expected}")), "{error}");
    }
    let error =
        run(&[("main.yaml", "kubeReserved: {cpu: x}"), ("d/a.conf", "kubeReserved: {pid: 1}")], "").unwrap_err();
    assert!(error.starts_with("main.yaml: line 3: kubeReserved.cpu: "), "{error}");
}

#[test]
fn a_bad_flag_is_named() {
    for (flags, expected) in [
        ("--nothing", "--nothing: unknown flag"),
        ("--port", "--port: needs a value"),
        ("--fail-swap-on false", "false: expected a flag"),
        ("--sync-frequency=0s", "--sync-frequency: expected a duration above zero"),
        ("--node-ip=10.0.0.1,10.0.0.2", "--node-ip: expected one address"),
        ("--node-labels=node-role.kubernetes.io/a=", "--node-labels node-role.kubernetes.io/a: a node may not"),
        ("--hostname-override=../a", "--hostname-override: \"../a\" must be"),
        ("--register-with-taints=a:Never", "--register-with-taints: the effect \"Never\""),
        ("--container-runtime-endpoint=builtin --image-service-endpoint=/a", "--image-service-endpoint: the built-in"),
        ("--container-runtime-endpoint=tcp://a:1", "--container-runtime-endpoint: expected unix://"),
        ("--manifest-url=https://a:b@c/", "--manifest-url: a URL is not kept secret"),
        ("--config=/no/such/file", "/no/such/file: No such file"),
    ] {
        let error = run(&[], flags).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn version_and_help_need_no_valid_configuration() {
    assert_eq!(run(&[], "--config=/no/such/file --version").unwrap_err(), "Kubernetes v1.34.3\n");
    let help = run(&[], "-h").unwrap_err();
    assert!(help.contains("ferrolet doctor"), "{help}");
    assert!(
        help.contains("  --max-pods=NUMBER  [maxPods]\n      The most pods that may run. Default: 110\n"),
        "{help}"
    );
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 32, ..Config::default() })]

    #[test]
    fn configz_loads_back_to_the_same_settings(pods in 1..999_u32, seconds in 1..9999_u32, free in 1..99_u32, on: bool) {
        let flags = format!(
            "--max-pods={pods} --sync-frequency={seconds}s --eviction-hard=nodefs.available<{free}% --cpu-cfs-quota={on}"
        );
        let first = settings("", &flags);
        let file: String = configz(&first).as_object().unwrap().iter().map(|(k, v)| format!("{k}: {v}\n")).collect();
        prop_assert_eq!(run(&[("main.yaml", &file)], ""), Ok((first, vec![])));
    }
}
