//! Every flag and `KubeletConfiguration` field of the 1.34 kubelet, and what becomes of it here.

use serde_json::Value;

use self::Class::{Harmless, Honoured, Refused, Warned};
use crate::kind::Kind::{self, *};

/// What becomes of a setting that is given a value other than its default.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Class {
    /// It does what it does under the kubelet.
    Honoured,
    /// It has no effect, and none is needed.
    Harmless,
    /// It is not built, but installers set it, so the node warns and starts.
    Warned,
    /// It is not built, and the node does not start.
    Refused,
}

/// One row of the table.
#[derive(Debug)]
pub(crate) struct Setting {
    pub class: Class,
    /// The dotted path in `KubeletConfiguration`; empty if there is only a flag.
    pub field: &'static str,
    /// Without its dashes; empty if there is only a field.
    pub flag: &'static str,
    pub kind: Kind,
    /// As the flag would spell it; empty if there is none.
    pub default: &'static str,
    /// The field is a pointer in Go, so a zero or `""` in a file is kept and does not mean the default.
    pub keeps_zero: bool,
    /// What it does if honoured, and otherwise why not.
    pub note: &'static str,
}

impl Setting {
    /// The field, or the flag if there is no field.
    pub(crate) fn name(&self) -> &'static str {
        if self.field.is_empty() { self.flag } else { self.field }
    }

    pub(crate) fn default_value(&self) -> Result<Value, String> {
        if self.default.is_empty() { Ok(self.kind.unset()) } else { self.kind.read_flag(self.default) }
    }

    const fn keeps_zero(self) -> Self {
        Self { keeps_zero: true, ..self }
    }
}

/// Settings under a heading of the help and the manual.
pub(crate) struct Section {
    pub title: &'static str,
    pub settings: &'static [Setting],
}

/// Every setting.
pub(crate) fn settings() -> impl Iterator<Item = &'static Setting> {
    SECTIONS.iter().flat_map(|section| section.settings)
}

const fn row(
    class: Class,
    field: &'static str,
    flag: &'static str,
    kind: Kind,
    default: &'static str,
    note: &'static str,
) -> Setting {
    Setting { class, field, flag, kind, default, keeps_zero: false, note }
}

const fn cadvisor(flag: &'static str, kind: Kind) -> Setting {
    row(Harmless, "", flag, kind, "", "There is no cAdvisor.")
}

const COUNT: Kind = at_least(0);
const PORT_OR_OFF: Kind = Int(0, 65535);
const PERCENT: Kind = Int(0, 100);

const fn at_least(min: i64) -> Kind {
    Int(min, i32::MAX as i64)
}

const TWO_RUNS: &str = "The last two runs of each container are kept, whatever their age or number on the node.";
const NO_TRACING: &str = "Tracing is not built.";
const NO_PROFILER: &str = "There is no Go profiler.";
const ONE_STREAM: &str = "Logs go to standard error as soon as it takes them.";
const NEEDS_GATE: &str = "It needs a feature gate that is not built.";

#[rustfmt::skip]
pub(crate) static SECTIONS: &[Section] = &[
    Section { title: "Files and process", settings: &[
        row(Honoured, "", "config", Path, "", "A KubeletConfiguration file, in YAML or JSON."),
        row(Honoured, "", "config-dir", Path, "", "A directory of *.conf drop-ins, applied in order of name."),
        row(Honoured, "", "root-dir", Path, "/var/lib/kubelet", "Where volumes and state are kept."),
        row(Honoured, "", "lock-file", Path, "", "A file to lock before starting."),
        row(Honoured, "", "exit-on-lock-contention", Bool, "false", "Exit when another process opens the lock file."),
        row(Honoured, "oomScoreAdj", "oom-score-adj", Int(-1000, 1000), "-999",
            "The agent's own OOM score adjustment.").keeps_zero(),
        row(Honoured, "maxOpenFiles", "max-open-files", Int(0, i64::MAX), "1000000",
            "The agent's own limit on open files."),
        row(Honoured, "protectKernelDefaults", "protect-kernel-defaults", Bool, "false",
            "Refuse to start if kernel settings differ from what a node needs, instead of changing them."),
        row(Honoured, "featureGates", "feature-gates", Switches, "", "Feature gates; they merge by name."),
        row(Refused, "runOnce", "runonce", Bool, "false", "The kubelet has dropped this mode too."),
    ]},
    Section { title: "Logging", settings: &[
        row(Honoured, "logging.format", "logging-format", OneOf(&["text", "json"]), "text", "text or json."),
        row(Honoured, "logging.verbosity", "v", COUNT, "0", "How much to log; higher is more."),
        row(Harmless, "logging.vmodule", "vmodule", Opaque, "", "Its patterns name the kubelet's Go source files."),
        row(Harmless, "logging.flushFrequency", "log-flush-frequency", Opaque, "5s", ONE_STREAM),
        row(Refused, "logging.options.text.splitStream", "log-text-split-stream", Bool, "false", ONE_STREAM),
        row(Refused, "logging.options.json.splitStream", "log-json-split-stream", Bool, "false", ONE_STREAM),
        row(Harmless, "logging.options.text.infoBufferSize", "log-text-info-buffer-size", Quantity, "0", ONE_STREAM),
        row(Harmless, "logging.options.json.infoBufferSize", "log-json-info-buffer-size", Quantity, "0", ONE_STREAM),
        row(Refused, "tracing.endpoint", "", Text, "", NO_TRACING),
        row(Refused, "tracing.samplingRatePerMillion", "", Int(0, 1_000_000), "", NO_TRACING),
    ]},
    Section { title: "API client", settings: &[
        row(Honoured, "", "kubeconfig", Path, "", "How to reach the API server. Without it, only static pods run."),
        row(Honoured, "", "bootstrap-kubeconfig", Path, "",
            "Credentials for requesting a client certificate, used when --kubeconfig has no working one."),
        row(Honoured, "rotateCertificates", "rotate-certificates", Bool, "false",
            "Request a new client certificate as each nears its end."),
        row(Honoured, "kubeAPIQPS", "kube-api-qps", COUNT, "50",
            "Sustained calls a second; 0 means 5, as in client-go.").keeps_zero(),
        row(Honoured, "kubeAPIBurst", "kube-api-burst", COUNT, "1000", "Calls allowed in a burst."),
        row(Honoured, "eventRecordQPS", "event-qps", COUNT, "50",
            "Sustained events a second; 0 means 5, as in client-go.").keeps_zero(),
        row(Honoured, "eventBurst", "event-burst", COUNT, "100", "Events allowed in a burst."),
        row(Harmless, "contentType", "kube-api-content-type", Text, "application/vnd.kubernetes.protobuf",
            "The client speaks JSON, which every API server accepts."),
        row(Harmless, "configMapAndSecretChangeDetectionStrategy", "", OneOf(&["Watch", "Cache", "Get"]), "Watch",
            "ConfigMaps and Secrets are always watched, so changes arrive no later."),
    ]},
    Section { title: "Node", settings: &[
        row(Honoured, "", "hostname-override", Text, "", "The node's name, in place of the host's."),
        row(Honoured, "", "node-ip", Text, "", "The node's address, or one of each family with a comma between."),
        row(Honoured, "", "node-labels", Pairs, "", "Labels to register with."),
        row(Honoured, "", "cloud-provider", OneOf(&["", "external"]), "",
            "With external, a cloud controller initialises the node."),
        row(Honoured, "providerID", "provider-id", Text, "", "The machine's name at its cloud provider."),
        row(Honoured, "registerNode", "register-node", Bool, "true", "Create the Node object."),
        row(Honoured, "registerWithTaints", "register-with-taints", Taints, "", "Taints to register with."),
        row(Honoured, "enableControllerAttachDetach", "enable-controller-attach-detach", Bool, "true",
            "Leave attaching volumes to the controller manager."),
        row(Honoured, "nodeStatusUpdateFrequency", "node-status-update-frequency", Period, "10s",
            "How often the node's status is worked out."),
        row(Honoured, "nodeStatusReportFrequency", "", Period, "5m",
            "How often an unchanged status is sent. It follows nodeStatusUpdateFrequency if --config sets only that."),
        row(Honoured, "nodeLeaseDurationSeconds", "", at_least(1), "40", "The length of the node's lease."),
        row(Honoured, "nodeStatusMaxImages", "node-status-max-images", at_least(-1), "50",
            "Images listed in the node's status; -1 for all.").keeps_zero(),
        row(Honoured, "maxPods", "max-pods", COUNT, "110", "The most pods that may run."),
        row(Honoured, "podsPerCore", "pods-per-core", COUNT, "0", "The most pods for each core; 0 for no limit."),
    ]},
    Section { title: "Server", settings: &[
        row(Honoured, "enableServer", "enable-server", Bool, "true", "Serve the HTTPS port."),
        row(Honoured, "address", "address", Ip, "0.0.0.0", "The address of the HTTPS and read-only ports."),
        row(Honoured, "port", "port", Int(1, 65535), "10250", "The HTTPS port."),
        row(Honoured, "readOnlyPort", "read-only-port", PORT_OR_OFF, "0",
            "A plain HTTP port for pods and stats, with no authentication; 0 for none."),
        row(Honoured, "healthzBindAddress", "healthz-bind-address", Ip, "127.0.0.1", "The address of the health port."),
        row(Honoured, "healthzPort", "healthz-port", PORT_OR_OFF, "10248", "The health port; 0 for none.").keeps_zero(),
        row(Honoured, "", "cert-dir", Path, "/var/lib/kubelet/pki", "Where requested and self-signed certificates are kept."),
        row(Honoured, "tlsCertFile", "tls-cert-file", Path, "", "The serving certificate; without it, a self-signed one."),
        row(Honoured, "tlsPrivateKeyFile", "tls-private-key-file", Path, "", "The serving certificate's key."),
        row(Honoured, "tlsCipherSuites", "tls-cipher-suites", List, "",
            "The TLS 1.2 suites to allow. Only ECDHE with GCM or ChaCha20 is ever offered."),
        row(Honoured, "tlsMinVersion", "tls-min-version",
            OneOf(&["", "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"]), "",
            "VersionTLS13 turns off TLS 1.2. Older versions are never offered."),
        row(Honoured, "serverTLSBootstrap", "rotate-server-certificates", Bool, "false",
            "Request the serving certificate from the cluster, and renew it. Each request needs approval."),
        row(Honoured, "authentication.anonymous.enabled", "anonymous-auth", Bool, "false",
            "Let in requests that have no credential."),
        row(Honoured, "authentication.x509.clientCAFile", "client-ca-file", Path, "",
            "The authorities whose client certificates are accepted."),
        row(Honoured, "authentication.webhook.enabled", "authentication-token-webhook", Bool, "true",
            "Check bearer tokens with the API server."),
        row(Honoured, "authentication.webhook.cacheTTL", "authentication-token-webhook-cache-ttl", Duration, "2m",
            "How long a token's review is kept."),
        row(Honoured, "authorization.mode", "authorization-mode", OneOf(&["Webhook", "AlwaysAllow"]), "Webhook",
            "Webhook asks the API server; AlwaysAllow asks nobody."),
        row(Honoured, "authorization.webhook.cacheAuthorizedTTL", "authorization-webhook-cache-authorized-ttl",
            Duration, "5m", "How long a permission is kept."),
        row(Honoured, "authorization.webhook.cacheUnauthorizedTTL", "authorization-webhook-cache-unauthorized-ttl",
            Duration, "30s", "How long a denial is kept."),
        row(Honoured, "enableDebuggingHandlers", "enable-debugging-handlers", Bool, "true",
            "Serve logs, exec, attach and port-forward."),
        row(Honoured, "enableSystemLogHandler", "", Bool, "true", "Serve the host's log files at /logs."),
        row(Refused, "enableSystemLogQuery", "", Bool, "false", NEEDS_GATE),
        row(Honoured, "streamingConnectionIdleTimeout", "streaming-connection-idle-timeout", Duration, "4h",
            "How long an exec, attach or port-forward stream may be silent; 0 as a flag for no limit."),
        row(Harmless, "enableProfilingHandler", "", Bool, "true", NO_PROFILER),
        row(Harmless, "enableContentionProfiling", "contention-profiling", Bool, "false", NO_PROFILER),
        row(Harmless, "enableDebugFlagsHandler", "", Bool, "true", "There is no /debug/flags route."),
        row(Harmless, "showHiddenMetricsForVersion", "", Text, "", "No metric is hidden."),
    ]},
    Section { title: "Static pods", settings: &[
        row(Honoured, "staticPodPath", "pod-manifest-path", Path, "", "A manifest, or a directory of them."),
        row(Honoured, "fileCheckFrequency", "file-check-frequency", Period, "20s",
            "How often manifests are read again, besides whenever the kernel reports a change."),
        row(Honoured, "staticPodURL", "manifest-url", Text, "", "An http or https URL that serves a Pod or PodList."),
        row(Honoured, "staticPodURLHeader", "manifest-url-header", Headers, "", "Headers to send to that URL."),
        row(Honoured, "httpCheckFrequency", "http-check-frequency", Period, "20s", "How often that URL is fetched."),
    ]},
    Section { title: "Runtime and pods", settings: &[
        row(Honoured, "containerRuntimeEndpoint", "container-runtime-endpoint", Text,
            "unix:///run/containerd/containerd.sock", "The runtime's CRI socket, or builtin for the built-in runtime."),
        row(Honoured, "imageServiceEndpoint", "image-service-endpoint", Text, "",
            "The image service's socket, if it is not the runtime's."),
        row(Honoured, "runtimeRequestTimeout", "runtime-request-timeout", Period, "2m",
            "The limit on each runtime call, other than pulls and streams."),
        row(Honoured, "syncFrequency", "sync-frequency", Period, "1m", "How often to look for missed changes."),
        row(Honoured, "clusterDNS", "cluster-dns", List, "", "The addresses of the cluster's name servers."),
        row(Honoured, "clusterDomain", "cluster-domain", Text, "", "The cluster's DNS domain."),
        row(Honoured, "resolvConf", "resolv-conf", Path, "/etc/resolv.conf",
            "The host's resolver file, on which pods' are based; empty for none.").keeps_zero(),
        row(Honoured, "podCIDR", "pod-cidr", Text, "", "The pods' address ranges, until the Node object gives them."),
        row(Honoured, "seccompDefault", "seccomp-default", Bool, "false",
            "Give the runtime's default seccomp profile to pods that name none."),
        row(Honoured, "allowedUnsafeSysctls", "allowed-unsafe-sysctls", List, "",
            "Further sysctls that pods may set; a name may end in *."),
        row(Honoured, "userNamespaces.idsPerPod", "", Int(65536, 0xffff_0000), "65536",
            "The IDs in each pod's user namespace; a multiple of 65536."),
        row(Refused, "crashLoopBackOff.maxContainerRestartPeriod", "", Duration, "5m", NEEDS_GATE),
        row(Honoured, "makeIPTablesUtilChains", "make-iptables-util-chains", Bool, "true",
            "Keep the KUBE-IPTABLES-HINT and KUBE-FIREWALL chains."),
        row(Harmless, "iptablesMasqueradeBit", "", Int(0, 31), "14", "The kubelet ignores this too.").keeps_zero(),
        row(Harmless, "iptablesDropBit", "", Int(0, 31), "15", "The kubelet ignores this too.").keeps_zero(),
        row(Harmless, "hairpinMode", "hairpin-mode", OneOf(&["promiscuous-bridge", "hairpin-veth", "none"]),
            "promiscuous-bridge", "The network plugin decides this, under the kubelet too."),
        row(Harmless, "volumePluginDir", "volume-plugin-dir", Path, "/usr/libexec/kubernetes/kubelet-plugins/volume/exec/",
            "FlexVolume is not built; a pod that needs it is refused."),
        row(Refused, "", "experimental-mounter-path", Path, "", "A separate mounter is not built."),
        row(Honoured, "shutdownGracePeriod", "", Duration, "0s",
            "How long logind holds back a shutdown while pods stop."),
        row(Honoured, "shutdownGracePeriodCriticalPods", "", Duration, "0s",
            "The part of shutdownGracePeriod that critical pods get, after the others."),
        row(Honoured, "shutdownGracePeriodByPodPriority", "", Opaque, "",
            "In place of those two, a list of priority and shutdownGracePeriodSeconds. Lower priorities stop first."),
    ]},
    Section { title: "Images", settings: &[
        row(Honoured, "serializeImagePulls", "serialize-image-pulls", Bool, "true",
            "Pull one image at a time. It defaults to false when maxParallelImagePulls is above 1."),
        row(Honoured, "maxParallelImagePulls", "", at_least(1), "",
            "The most pulls at once; unset for no limit.").keeps_zero(),
        row(Honoured, "registryPullQPS", "registry-qps", COUNT, "5", "Pulls a second; 0 for no limit.").keeps_zero(),
        row(Honoured, "registryBurst", "registry-burst", COUNT, "10", "Pulls allowed in a burst."),
        row(Honoured, "", "image-credential-provider-config", Path, "", "A CredentialProviderConfig."),
        row(Honoured, "", "image-credential-provider-bin-dir", Path, "", "Where the credential providers are."),
        row(Harmless, "", "pod-infra-container-image", Text, "", "The runtime picks and pins the sandbox image."),
        row(Refused, "imagePullCredentialsVerificationPolicy", "", Text, "", NEEDS_GATE),
        row(Refused, "preloadedImagesVerificationAllowlist", "", List, "", NEEDS_GATE),
    ]},
    Section { title: "Cgroups and reservations", settings: &[
        row(Honoured, "cgroupDriver", "cgroup-driver", OneOf(&["cgroupfs", "systemd"]), "cgroupfs",
            "How cgroups are made, unless the runtime names its own driver. systemd needs the system D-Bus."),
        row(Honoured, "cgroupRoot", "cgroup-root", Text, "", "The cgroup under which kubepods is made."),
        row(Honoured, "cgroupsPerQOS", "cgroups-per-qos", Bool, "true", "Make a cgroup for each QoS class and pod."),
        row(Warned, "kubeletCgroups", "kubelet-cgroups", Text, "",
            "The agent stays in the cgroup that it was started in, and the stats report that one."),
        row(Honoured, "", "runtime-cgroups", Text, "", "The runtime's cgroup, for stats."),
        row(Warned, "systemCgroups", "system-cgroups", Text, "",
            "The stats report this cgroup as `misc`, but no process is moved into it."),
        row(Honoured, "systemReserved", "system-reserved", Pairs, "",
            "The cpu, memory, ephemeral-storage and pid kept back for the host."),
        row(Honoured, "kubeReserved", "kube-reserved", Pairs, "",
            "The cpu, memory, ephemeral-storage and pid kept back for the agent and runtime."),
        row(Honoured, "systemReservedCgroup", "system-reserved-cgroup", Text, "", "Where systemReserved is enforced."),
        row(Honoured, "kubeReservedCgroup", "kube-reserved-cgroup", Text, "", "Where kubeReserved is enforced."),
        row(Honoured, "enforceNodeAllocatable", "enforce-node-allocatable", List, "pods",
            "What to limit: pods, system-reserved, kube-reserved, their -compressible forms, or none."),
        row(Honoured, "", "experimental-allocatable-ignore-eviction", Bool, "false",
            "Leave the hard eviction thresholds out of allocatable."),
        row(Honoured, "cpuCFSQuota", "cpu-cfs-quota", Bool, "true", "Enforce CPU limits."),
        row(Refused, "cpuCFSQuotaPeriod", "cpu-cfs-quota-period", Duration, "100ms", NEEDS_GATE),
        row(Honoured, "podPidsLimit", "pod-max-pids", Int(-1, i64::MAX), "-1",
            "The most processes in a pod; -1 or 0 for no limit.").keeps_zero(),
        row(Honoured, "singleProcessOOMKill", "", Bool, "",
            "On cgroup v2, let the kernel kill one process of a container instead of all."),
        row(Honoured, "failCgroupV1", "fail-cgroupv1", Bool, "false", "Refuse to start on cgroup v1."),
        row(Honoured, "failSwapOn", "fail-swap-on", Bool, "true", "Refuse to start if the host has swap."),
        row(Honoured, "memorySwap.swapBehavior", "", OneOf(&["NoSwap", "LimitedSwap"]), "",
            "With LimitedSwap, Burstable pods may swap in proportion to their memory request."),
        row(Refused, "qosReserved", "qos-reserved", Pairs, "", NEEDS_GATE),
        row(Harmless, "memoryThrottlingFactor", "", Opaque, "", "It applies only under the MemoryQoS gate."),
    ]},
    Section { title: "Resource managers", settings: &[
        row(Honoured, "cpuManagerPolicy", "cpu-manager-policy", OneOf(&["none", "static"]), "none",
            "With static, Guaranteed containers that ask for whole CPUs have them to themselves."),
        row(Honoured, "cpuManagerPolicyOptions", "cpu-manager-policy-options", Pairs, "",
            "How the static policy chooses CPUs."),
        row(Harmless, "cpuManagerReconcilePeriod", "cpu-manager-reconcile-period", Duration, "10s",
            "Containers are moved as soon as the shared pool changes."),
        row(Honoured, "reservedSystemCPUs", "reserved-cpus", Text, "",
            "The CPUs kept for the host, such as 0-1. They replace the cpu of kubeReserved and systemReserved."),
        row(Honoured, "memoryManagerPolicy", "memory-manager-policy", OneOf(&["None", "Static"]), "None",
            "With Static, the memory of Guaranteed containers is pinned to NUMA nodes."),
        row(Honoured, "reservedMemory", "reserved-memory", NodeMemory, "",
            "On which NUMA nodes the memory that pods may not have is."),
        row(Honoured, "topologyManagerPolicy", "topology-manager-policy",
            OneOf(&["none", "best-effort", "restricted", "single-numa-node"]), "none",
            "How strictly CPUs, memory and devices are kept on the same NUMA nodes."),
        row(Honoured, "topologyManagerPolicyOptions", "topology-manager-policy-options", Pairs, "",
            "How NUMA nodes are chosen, and how many the machine may have."),
        row(Honoured, "topologyManagerScope", "topology-manager-scope", OneOf(&["container", "pod"]), "container",
            "What is aligned as a whole."),
    ]},
    Section { title: "Eviction", settings: &[
        row(Honoured, "evictionHard", "eviction-hard", Thresholds,
            "memory.available<100Mi,nodefs.available<10%,nodefs.inodesFree<5%,imagefs.available<15%,imagefs.inodesFree<5%",
            "Levels below which pods are evicted at once. 0% or 100% turns a signal off."),
        row(Honoured, "mergeDefaultEvictionSettings", "", Bool, "false",
            "Keep the default levels of the signals that the files' evictionHard leaves out."),
        row(Honoured, "evictionSoft", "eviction-soft", Thresholds, "",
            "Levels below which pods are evicted after a grace period."),
        row(Honoured, "evictionSoftGracePeriod", "eviction-soft-grace-period", Pairs, "",
            "That grace period, for each signal."),
        row(Honoured, "evictionMaxPodGracePeriod", "eviction-max-pod-grace-period", at_least(i32::MIN as i64), "0",
            "The most seconds a pod gets to stop in a soft eviction; negative for the pod's own."),
        row(Honoured, "evictionMinimumReclaim", "eviction-minimum-reclaim", Pairs, "",
            "How far past its level each signal must recover."),
        row(Honoured, "evictionPressureTransitionPeriod", "eviction-pressure-transition-period", Duration, "5m",
            "How long a pressure condition holds after its cause has gone."),
        row(Honoured, "localStorageCapacityIsolation", "local-storage-capacity-isolation", Bool, "true",
            "Report ephemeral storage and enforce its limits."),
        row(Harmless, "kernelMemcgNotification", "kernel-memcg-notification", Bool, "false",
            "The kernel is always asked to report memory pressure."),
        row(Honoured, "volumeStatsAggPeriod", "volume-stats-agg-period", SignedDuration, "1m",
            "How often volumes are measured; negative for never."),
    ]},
    Section { title: "Garbage collection and container logs", settings: &[
        row(Honoured, "imageGCHighThresholdPercent", "image-gc-high-threshold", PERCENT, "85",
            "The disk usage at which unused images are removed; 100 for never.").keeps_zero(),
        row(Honoured, "imageGCLowThresholdPercent", "image-gc-low-threshold", PERCENT, "80",
            "The disk usage at which that stops.").keeps_zero(),
        row(Honoured, "imageMinimumGCAge", "minimum-image-ttl-duration", Duration, "2m",
            "How long a new image is spared."),
        row(Honoured, "imageMaximumGCAge", "", Duration, "0s", "How long an unused image is kept; 0s for no limit."),
        row(Warned, "", "minimum-container-ttl-duration", Duration, "0s", TWO_RUNS),
        row(Warned, "", "maximum-dead-containers-per-container", at_least(i32::MIN as i64), "1", TWO_RUNS),
        row(Warned, "", "maximum-dead-containers", at_least(i32::MIN as i64), "-1", TWO_RUNS),
        row(Honoured, "podLogsDir", "", Path, "/var/log/pods", "Where containers' logs are written."),
        row(Honoured, "containerLogMaxSize", "container-log-max-size", Quantity, "10Mi",
            "The size at which a log is rotated; negative for never."),
        row(Honoured, "containerLogMaxFiles", "container-log-max-files", at_least(2), "5",
            "Log files kept for each container.").keeps_zero(),
        row(Honoured, "containerLogMonitorInterval", "", Period, "10s",
            "The longest time between checks of a growing log's size. A quiet log is watched instead.").keeps_zero(),
        row(Harmless, "containerLogMaxWorkers", "", at_least(1), "1", "There is no pool of rotation workers to size."),
    ]},
    Section { title: "cAdvisor", settings: &[
        cadvisor("application-metrics-count-limit", Opaque),
        cadvisor("boot-id-file", Opaque),
        cadvisor("container-hints", Opaque),
        cadvisor("containerd", Opaque),
        cadvisor("containerd-namespace", Opaque),
        cadvisor("enable-load-reader", Bool),
        cadvisor("event-storage-age-limit", Opaque),
        cadvisor("event-storage-event-limit", Opaque),
        cadvisor("global-housekeeping-interval", Duration),
        cadvisor("housekeeping-interval", Duration),
        cadvisor("log-cadvisor-usage", Bool),
        cadvisor("machine-id-file", Opaque),
        cadvisor("max-housekeeping-interval", Duration),
        cadvisor("storage-driver-buffer-duration", Duration),
        cadvisor("storage-driver-db", Opaque),
        cadvisor("storage-driver-host", Opaque),
        cadvisor("storage-driver-password", Opaque),
        cadvisor("storage-driver-secure", Bool),
        cadvisor("storage-driver-table", Opaque),
        cadvisor("storage-driver-user", Opaque),
    ]},
];
