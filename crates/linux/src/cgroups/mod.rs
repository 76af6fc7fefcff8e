//! The `kubepods` tree: one cgroup for each class of service and one for each pod. The runtime makes the containers'.

mod events;
mod mount;
mod name;
mod systemd;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{BTreeSet, HashMap};

use ferrolet_backend::{Error, PodExt, PodUid, api::Pod};
use ferrolet_rules::resources::{Bound, CPU, Qos};
use ferrolet_storage::FileError;
use parking_lot::Mutex;

pub(crate) use self::events::MemoryEvents;
pub use self::{mount::CgroupMount, name::CgroupDriver, writer::reserve};
use self::{name::Names, writer::Writer};
use crate::spec::{Limits, cpu_shares};

const CLASSES: [Qos; 3] = [Qos::Guaranteed, Qos::Burstable, Qos::BestEffort];

/// The cgroups of a node's pods. Every method but [`path`](Self::path) blocks.
#[derive(Debug)]
pub struct PodCgroups {
    mount: CgroupMount,
    names: Names,
    writer: Writer,
    burstable: Mutex<Requests>,
}

/// The CPU requests of the burstable pods, with a running total so that a change costs the same for any number.
#[derive(Debug, Default)]
struct Requests {
    by_pod: HashMap<PodUid, i64>,
    total: i128,
}

impl PodCgroups {
    /// Makes or adopts the tree under `root`, and holds all pods together to `limits`.
    pub fn set_up(mount: CgroupMount, driver: CgroupDriver, root: &str, limits: &Limits) -> Result<Self, FileError> {
        let (names, writer) = (Names::new(driver, root), Writer::new(mount.clone(), driver));
        for qos in CLASSES {
            writer.create_parent(&names.class(qos))?;
        }
        writer.set_shares(&names.class(Qos::BestEffort), cpu_shares(0))?;
        // The kernel refuses a limit below what running pods use, which is no reason to abandon them.
        if let Err(error) = writer.set_limits(&names.class(Qos::Guaranteed), limits) {
            tracing::warn!(%error, "pods are not held to the node's allocatable resources");
        }
        Ok(Self { mount, names, writer, burstable: Mutex::default() })
    }

    /// Holds all pods together to `limits`.
    pub fn limit(&self, limits: &Limits) -> Result<(), FileError> {
        self.writer.set_limits(&self.top(), limits)
    }

    /// A pod's cgroup, which is the parent of its containers'.
    pub fn path(&self, pod: &Pod) -> String {
        self.names.pod(Qos::of(pod), pod.uid())
    }

    /// The cgroup of all pods.
    pub fn top(&self) -> String {
        self.names.class(Qos::Guaranteed)
    }

    /// The parents of pods' cgroups, [`top`](Self::top) first.
    pub fn parents(&self) -> [String; 3] {
        CLASSES.map(|qos| self.names.class(qos))
    }

    /// Whether containers' use of swap can be limited.
    pub fn limits_swap(&self) -> bool {
        self.mount.limits_swap(&self.top())
    }

    /// Makes a pod's cgroup. One that is in use is only fitted to `limits` if its containers are not `resizing`.
    pub fn ensure(&self, pod: &Pod, limits: &Limits, resizing: bool) -> Result<(), FileError> {
        let cgroup = self.path(pod);
        if !self.mount.has_children(&cgroup)? {
            self.writer.create(&cgroup, limits)?;
        } else if !resizing && let Err(error) = self.fit(pod, limits) {
            tracing::warn!(%error, pod = %pod.to_ref(), "the pod's cgroup keeps its old limits");
        }
        self.charge(pod)
    }

    /// Raises the limits that `limits` raises, and lowers none. This comes before the containers change.
    pub fn grow(&self, pod: &Pod, limits: &Limits) -> Result<(), FileError> {
        let cgroup = self.path(pod);
        let [quota, memory] = self.mount.quota_and_memory(&cgroup)?;
        let higher = |old: Option<i64>, new: Option<i64>| Some(old?.max(new?));
        let (cpu_quota, memory) = (higher(quota, limits.cpu_quota), higher(memory, limits.memory));
        self.writer.set_limits(&cgroup, &Limits { cpu_quota, memory, ..limits.clone() })?;
        self.charge(pod)
    }

    /// Sets exactly these limits, unless that would have the pod killed. This comes after the containers have changed.
    pub fn fit(&self, pod: &Pod, limits: &Limits) -> Result<(), Error> {
        self.check_fit(pod, limits)?;
        Ok(self.writer.set_limits(&self.path(pod), limits)?)
    }

    /// Refuses to lower the memory limit to what the pod uses, or further.
    pub fn check_fit(&self, pod: &Pod, limits: &Limits) -> Result<(), Error> {
        let cgroup = self.path(pod);
        let [_, old] = self.mount.quota_and_memory(&cgroup)?;
        if let Some(new) = limits.memory.filter(|new| old.is_none_or(|old| *new < old)) {
            check_memory_limit("pod", new, self.mount.working_set(&cgroup)?)?;
        }
        Ok(())
    }

    /// Removes a pod's cgroup, whatever its class.
    pub fn remove(&self, uid: &str) -> Result<(), FileError> {
        CLASSES.into_iter().try_for_each(|qos| self.writer.remove(&self.names.pod(qos, uid)))?;
        self.set_request(uid, 0)
    }

    /// The pods that have a cgroup.
    pub fn pods(&self) -> Result<BTreeSet<PodUid>, FileError> {
        let mut pods = BTreeSet::new();
        for qos in CLASSES {
            let children = self.mount.children(&self.names.class(qos))?;
            pods.extend(children.iter().filter_map(|name| self.names.uid(name)).map(PodUid::from));
        }
        Ok(pods)
    }

    fn charge(&self, pod: &Pod) -> Result<(), FileError> {
        match Qos::of(pod) {
            Qos::Burstable => self.set_request(pod.uid(), Bound::Request.of_pod(pod).get(CPU).copied().unwrap_or(0)),
            Qos::Guaranteed | Qos::BestEffort => Ok(()),
        }
    }

    fn set_request(&self, uid: &str, millicores: i64) -> Result<(), FileError> {
        let mut requests = self.burstable.lock();
        let old = requests.by_pod.get(uid).copied().unwrap_or(0);
        let total = requests.total - i128::from(old) + i128::from(millicores);
        if total != requests.total || requests.by_pod.is_empty() {
            self.writer
                .set_shares(&self.names.class(Qos::Burstable), cpu_shares(total.try_into().unwrap_or(i64::MAX)))?;
        }
        requests.total = total;
        match millicores {
            0 => requests.by_pod.remove(uid),
            _ => requests.by_pod.insert(uid.into(), millicores),
        };
        Ok(())
    }
}

/// The cgroup that a process, named as in `/proc`, has its memory charged to. It blocks.
pub fn cgroup_of(process: &str) -> Result<Option<String>, FileError> {
    let text = crate::files::read(format!("/proc/{process}/cgroup"))?;
    let path_for = |controller: &str| {
        let mut hierarchies = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        hierarchies.find(|(controllers, _)| controllers.split(',').any(|name| name == controller))
    };
    Ok(path_for("memory").or_else(|| path_for("")).map(|(_, path)| path.into()))
}

/// Refuses a memory limit for `subject` that would end it at once.
pub fn check_memory_limit(subject: &str, limit: i64, usage: i64) -> Result<(), Error> {
    if limit > usage {
        return Ok(());
    }
    Err(Error::failed(format!(
        "cannot decrease memory limits: attempting to set {subject} memory limit ({limit}) below current usage ({usage})"
    )))
}
