//! Requests and limits as cgroup settings and OOM scores.

use std::{collections::BTreeMap, time::Duration};

use ferrolet_backend::{
    PodExt,
    api::{Container, Pod, ResourceRequirements},
    is_sidecar,
};
use ferrolet_rules::{
    resize::{Actuation, actuation_of},
    resources::{Amounts, Bound, CPU, MEMORY, Qos, amounts, exclusive_cpus, is_limited},
};

use crate::machine::Size;

const PROTECTED_OOM_SCORE: i64 = -997;

/// The settings that decide how resources are enforced.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResourceSettings {
    /// `cpuCFSQuota`: whether CPU limits are enforced.
    pub cpu_quota: bool,
    /// Whether some containers have exclusive CPUs, and so need no quota.
    pub unthrottled_exclusive_cpus: bool,
    /// `cpuCFSQuotaPeriod`.
    pub cpu_period: Duration,
    /// `podPidsLimit`, if positive.
    pub pod_pids_limit: Option<i64>,
    /// `singleProcessOOMKill`.
    pub single_process_oom_kill: bool,
    /// Whether `memorySwap.swapBehavior` is `LimitedSwap`.
    pub limited_swap: bool,
}

impl Default for ResourceSettings {
    fn default() -> Self {
        Self {
            cpu_quota: true,
            unthrottled_exclusive_cpus: false,
            cpu_period: Duration::from_millis(100),
            pod_pids_limit: None,
            single_process_oom_kill: false,
            limited_swap: false,
        }
    }
}

/// The limits of one cgroup. `None` is no limit.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Limits {
    /// Its weight against its siblings, on the scale of cgroup v1.
    pub cpu_shares: i64,
    /// Microseconds of CPU time in each period.
    pub cpu_quota: Option<i64>,
    /// The period, in microseconds.
    pub cpu_period: i64,
    /// Bytes of memory.
    pub memory: Option<i64>,
    /// Processes and threads.
    pub pids: Option<i64>,
    /// Bytes for each size of huge page, by the kernel's name for it.
    pub huge_pages: Vec<(String, i64)>,
}

/// How one container shares the machine.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ContainerResources {
    /// Its cgroup's limits.
    pub limits: Limits,
    /// On cgroup v1, bytes of memory and swap together.
    pub memory_and_swap: Option<i64>,
    /// On cgroup v2, more files and their values.
    pub unified: BTreeMap<String, String>,
    /// How readily the kernel kills it when the machine is out of memory.
    pub oom_score_adj: i64,
}

/// The settings, and the facts of the machine that they apply to.
#[derive(Debug, Clone, Default)]
pub struct ResourcePolicy {
    /// The settings.
    pub settings: ResourceSettings,
    /// What the machine has.
    pub size: Size,
    /// Whether it has cgroup v2.
    pub unified: bool,
    /// Whether its cgroups can limit swap.
    pub limits_swap: bool,
}

/// The weight for a CPU request.
pub fn cpu_shares(millicores: i64) -> i64 {
    (millicores.saturating_mul(1024) / 1000).clamp(2, 262_144)
}

impl ResourcePolicy {
    /// The limits of all pods together: the machine, less what is reserved by resource name or as `pid`.
    pub fn node(&self, reserved: &Amounts) -> Limits {
        let less = |name: &str, capacity: i64| capacity.saturating_sub(reserved.get(name).copied().unwrap_or(0)).max(0);
        Limits {
            cpu_shares: cpu_shares(less(CPU, self.size.cpus * 1000)),
            cpu_quota: None,
            cpu_period: self.period(),
            memory: Some(less(MEMORY, self.size.memory)),
            pids: Some(less("pid", self.size.pids)),
            huge_pages: self.size.huge_pages.iter().map(|pages| (pages.kernel_name(), pages.bytes)).collect(),
        }
    }

    /// The limits of a pod's cgroup (`ResourceConfigForPod`).
    pub fn pod(&self, pod: &Pod) -> Limits {
        let mut limits = Bound::Limit.of_pod(pod);
        limits.retain(|name, _| is_limited(pod, name) && !(name == CPU && self.is_pod_unthrottled(pod)));
        let requests = Bound::Request.of_pod(pod);
        let limits = self.limits(requests.get(CPU).copied(), |name| limits.get(name).copied(), &requests);
        // Overhead earns a best-effort pod nothing.
        let cpu_shares = if Qos::of(pod) == Qos::BestEffort { cpu_shares(0) } else { limits.cpu_shares };
        Limits { cpu_shares, pids: self.settings.pod_pids_limit, ..limits }
    }

    /// What the pod's runtime class adds, and what its containers need without that. Runtimes size machines by them.
    pub fn overhead_and_sum(&self, pod: &Pod) -> (Option<Limits>, Limits) {
        let overhead = pod.spec().overhead.as_ref().map(amounts);
        let extra = |name: &str| overhead.as_ref().and_then(|overhead| overhead.get(name).copied());
        let own =
            |total: &Amounts, name: &str| Some(total.get(name)? - extra(name).unwrap_or(0)).filter(|own| *own > 0);
        let (requests, limits) = (Bound::Request.of_pod(pod), Bound::Limit.of_pod(pod));
        let plain = |limits| Limits { huge_pages: Vec::new(), ..limits };
        let mut sum = plain(self.limits(own(&requests, CPU), |name| own(&limits, name), &Amounts::new()));
        sum.cpu_quota.take_if(|_| self.is_pod_unthrottled(pod));
        (overhead.is_some().then(|| plain(self.limits(extra(CPU), extra, &Amounts::new()))), sum)
    }

    /// What a container gets (`generateLinuxContainerResources`).
    pub fn container(&self, pod: &Pod, container: &Container) -> ContainerResources {
        let (own, shared) = (container.resources.as_ref(), pod.spec().resources.as_ref());
        let limit = |name: &str| Bound::Limit.of(own, name).or_else(|| Bound::Limit.of(shared, name));
        // A request of zero counts as given.
        let requested = own.and_then(|own| own.requests.as_ref()).is_some_and(|requests| requests.contains_key(CPU));
        let request = if requested { Bound::Request.of(own, CPU) } else { limit(CPU) };
        let lists = [shared, own].into_iter().flatten().filter_map(|resources| resources.limits.as_ref());
        let mut limits = self.limits(request, limit, &lists.flat_map(amounts).collect());
        limits.cpu_quota.take_if(|_| self.is_unthrottled(pod, container));

        let mut unified = BTreeMap::new();
        if self.unified && !self.settings.single_process_oom_kill {
            unified.insert("memory.oom.group".into(), "1".into());
        }
        if self.unified && self.limits_swap {
            unified.insert("memory.swap.max".into(), self.swap(pod, own).to_string());
        }
        let memory_and_swap = limits.memory.filter(|_| !self.unified && self.limits_swap);
        ContainerResources { limits, memory_and_swap, unified, oom_score_adj: self.oom_score(pod, container) }
    }

    /// Whether a resize changes, under a running container, the memory request that its share of swap follows from
    /// (`disallowResizeForSwappableContainers`).
    pub fn resizes_swap(&self, granted: &Pod, desired: &Pod) -> bool {
        let changes = |(old, new): (&Container, &Container)| {
            let (before, after) = (old.resources.as_ref(), new.resources.as_ref());
            Bound::Request.of(before, MEMORY) != Bound::Request.of(after, MEMORY)
                && actuation_of(old, MEMORY) == Actuation::InPlace
                && (self.swap(granted, before) > 0 || self.swap(desired, after) > 0)
        };
        self.unified
            && self.limits_swap
            && granted.declared_containers().zip(desired.declared_containers()).any(changes)
    }

    fn is_unthrottled(&self, pod: &Pod, container: &Container) -> bool {
        self.settings.unthrottled_exclusive_cpus && exclusive_cpus(pod, container) > 0
    }

    fn is_pod_unthrottled(&self, pod: &Pod) -> bool {
        pod.declared_containers().any(|container| self.is_unthrottled(pod, container))
    }

    fn limits(&self, cpu_request: Option<i64>, limit: impl Fn(&str) -> Option<i64>, pages: &Amounts) -> Limits {
        let quota = |millicores: i64| (millicores.saturating_mul(self.period()) / 1000).max(1000);
        let sizes = self.size.huge_pages.iter();
        Limits {
            cpu_shares: cpu_shares(cpu_request.unwrap_or(0)),
            cpu_quota: limit(CPU).filter(|_| self.settings.cpu_quota).map(quota),
            cpu_period: self.period(),
            memory: limit(MEMORY),
            pids: None,
            huge_pages: sizes.map(|size| (size.kernel_name(), size.amount_in(pages))).collect(),
        }
    }

    fn period(&self) -> i64 {
        self.settings.cpu_period.as_micros().try_into().unwrap_or(i64::MAX)
    }

    fn swap(&self, pod: &Pod, resources: Option<&ResourceRequirements>) -> i64 {
        let request = Bound::Request.of(resources, MEMORY);
        let eligible = self.settings.limited_swap
            && Qos::of(pod) == Qos::Burstable
            && !pod.is_critical()
            && request != Bound::Limit.of(resources, MEMORY);
        if eligible { self.share_of_memory(request.unwrap_or(0), self.size.swap) } else { 0 }
    }

    /// `GetContainerOOMScoreAdjust`.
    fn oom_score(&self, pod: &Pod, container: &Container) -> i64 {
        let node_critical =
            pod.is_critical() && pod.spec().priority_class_name.as_deref() == Some("system-node-critical");
        match Qos::of(pod) {
            _ if node_critical => return PROTECTED_OOM_SCORE,
            Qos::Guaranteed => return PROTECTED_OOM_SCORE,
            Qos::BestEffort => return 1000,
            Qos::Burstable => {}
        }
        let request = |container: &Container| Bound::Request.of(container.resources.as_ref(), MEMORY).unwrap_or(0);
        let mut counted = request(container);
        if is_sidecar(container) {
            counted = counted.max(pod.containers().iter().map(request).min().unwrap_or(0));
        }
        if let Some(shared) = Bound::Request.of(pod.spec().resources.as_ref(), MEMORY) {
            let lasting = pod.init_containers().iter().filter(|init| is_sidecar(init)).chain(pod.containers());
            let unclaimed = lasting.map(request).fold(shared, i64::saturating_sub).max(0);
            let count = i64::try_from(pod.declared_containers().count()).unwrap_or(i64::MAX);
            counted = counted.saturating_add(unclaimed / count.max(1));
        }
        (1000 - self.share_of_memory(counted, 1000)).clamp(1000 + PROTECTED_OOM_SCORE, 999)
    }

    /// The part of `whole` that `bytes` is of the machine's memory.
    fn share_of_memory(&self, bytes: i64, whole: i64) -> i64 {
        let share = i128::from(bytes) * i128::from(whole) / i128::from(self.size.memory.max(1));
        share.try_into().unwrap_or(whole).min(whole)
    }
}
