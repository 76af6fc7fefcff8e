//! The one record of who holds what on the node.

use std::collections::HashMap;

use ferrolet_backend::{
    OrEmpty, PodExt, PodUid,
    api::{ContainerPort, Pod},
    is_sidecar,
};

use super::Rejection;
use crate::{
    resize::Pending,
    resources::{Amounts, Bound, CPU, MEMORY, Qos},
};

const PODS: &str = "pods";

/// What one pod holds.
#[derive(Debug, Clone)]
pub struct Charge {
    /// In the order in which shortages are reported.
    amounts: Box<[(String, i64)]>,
    ports: Box<[HostPort]>,
    /// A static pod's namespace and name, which its successor needs.
    static_name: Option<Box<str>>,
    qos: Qos,
    priority: i32,
    critical: bool,
    /// The pod is stopping, so what it holds is only late.
    leaving: bool,
}

#[derive(Debug, Clone)]
struct HostPort {
    /// None for every address.
    ip: Option<String>,
    protocol: String,
    port: i32,
}

impl HostPort {
    fn of(port: &ContainerPort) -> Option<Self> {
        Some(Self {
            ip: port.host_ip.clone().filter(|ip| !matches!(ip.as_str(), "" | "0.0.0.0")),
            protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
            port: port.host_port.filter(|port| *port > 0)?,
        })
    }

    fn clashes(&self, other: &Self) -> bool {
        self.port == other.port
            && self.protocol == other.protocol
            && (self.ip.is_none() || other.ip.is_none() || self.ip == other.ip)
    }
}

impl Charge {
    /// What `pod` needs.
    pub fn of(pod: &Pod) -> Self {
        let mut amounts: Vec<_> = Bound::Request.of_pod(pod).into_iter().filter(|(_, amount)| *amount > 0).collect();
        amounts.push((PODS.into(), 1));
        let reported_first = [PODS, CPU, MEMORY, "ephemeral-storage"];
        amounts.sort_by_key(|(name, _)| reported_first.iter().position(|first| first == name).unwrap_or(usize::MAX));
        let lasting = pod.init_containers().iter().filter(|init| is_sidecar(init)).chain(pod.containers());
        Self {
            amounts: amounts.into(),
            ports: lasting.flat_map(|container| container.ports.or_empty()).filter_map(HostPort::of).collect(),
            static_name: pod.is_static().then(|| format!("{}/{}", pod.namespace(), pod.name()).into()),
            qos: Qos::of(pod),
            priority: pod.spec().priority.unwrap_or(0),
            critical: pod.is_critical(),
            leaving: false,
        }
    }

    fn amount(&self, resource: &str) -> i64 {
        self.amounts.iter().find(|(name, _)| name == resource).map_or(0, |(_, amount)| *amount)
    }
}

/// Whether a new pod fits.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fit {
    /// It does.
    Now,
    /// It will when the pods that are stopping have stopped.
    Soon,
    /// It is critical, and will when these pods have been stopped for it.
    AfterPreempting(Vec<PodUid>),
    /// It does not.
    Never(Rejection),
}

/// The charges of all pods that may run.
#[derive(Debug, Default)]
pub struct Ledger {
    charges: HashMap<PodUid, Charge>,
    /// The sums of the charges, wide enough that no number of pods overflows them.
    used: HashMap<String, i128>,
}

/// A resource of which a pod wants more than is free.
struct Shortage<'a> {
    resource: &'a str,
    requested: i64,
    used: i128,
    capacity: i64,
}

impl Shortage<'_> {
    fn lacking(&self) -> i128 {
        self.used + i128::from(self.requested) - i128::from(self.capacity)
    }

    fn message(&self) -> String {
        let Self { resource, requested, used, capacity } = self;
        format!(
            "Node didn't have enough resource: {resource}, requested: {requested}, used: {used}, capacity: {capacity}"
        )
    }
}

impl Ledger {
    /// Charges a pod, whether or not it fits, in place of any earlier charge.
    pub fn charge(&mut self, uid: PodUid, mut charge: Charge) {
        charge.leaving = self.release(&uid).is_some_and(|earlier| earlier.leaving);
        for (resource, amount) in &charge.amounts {
            *self.used.entry(resource.clone()).or_default() += i128::from(*amount);
        }
        self.charges.insert(uid, charge);
    }

    /// Frees what a pod holds.
    pub fn release(&mut self, uid: &str) -> Option<Charge> {
        let charge = self.charges.remove(uid)?;
        for (resource, amount) in &charge.amounts {
            if let Some(used) = self.used.get_mut(resource) {
                *used -= i128::from(*amount);
            }
        }
        self.used.retain(|_, used| *used != 0);
        Some(charge)
    }

    /// Whether a pod is charged.
    pub fn holds(&self, uid: &str) -> bool {
        self.charges.contains_key(uid)
    }

    /// Notes that a pod has begun to stop.
    pub fn mark_leaving(&mut self, uid: &str) {
        if let Some(charge) = self.charges.get_mut(uid) {
            charge.leaving = true;
        }
    }

    /// Judges a new pod.
    pub fn fit(&self, new: &Charge, allocatable: &Amounts) -> Fit {
        let rivals = || {
            self.charges
                .values()
                .filter(|other| other.ports.iter().any(|held| new.ports.iter().any(|port| port.clashes(held))))
        };
        let name_taken = || self.charges.values().any(|other| other.static_name == new.static_name);
        let contested =
            (!new.ports.is_empty() && rivals().next().is_some()) || (new.static_name.is_some() && name_taken());
        if !contested && self.shortages(new, allocatable, &[]).is_empty() {
            return Fit::Now;
        }

        let leaving: Vec<&Charge> = self.charges.values().filter(|charge| charge.leaving).collect();
        let shortages = self.shortages(new, allocatable, &leaving);
        let ports_taken = rivals().any(|rival| !rival.leaving);
        let victims = (new.critical && !ports_taken).then(|| self.victims(new, &shortages)).flatten();
        match (shortages.first(), victims) {
            (None, _) if ports_taken => {
                Fit::Never(Rejection::predicate("NodePorts", "didn't have free ports for the requested pod ports"))
            }
            (None, _) => Fit::Soon,
            (Some(_), Some(victims)) => Fit::AfterPreempting(victims),
            (Some(first), None) => Fit::Never(Rejection::new(format!("OutOf{}", first.resource), first.message())),
        }
    }

    /// Gives a charged pod another size, if there is room.
    pub fn resize(&mut self, uid: &PodUid, new: Charge, allocatable: &Amounts) -> Result<(), Pending> {
        let old = self.charges.get(uid);
        let mut shortages = self.shortages(&new, allocatable, old.as_slice());
        shortages.retain(|shortage| old.is_none_or(|old| shortage.requested > old.amount(shortage.resource)));
        if let Some(Shortage { resource, requested, capacity, .. }) =
            shortages.iter().find(|each| each.requested > each.capacity)
        {
            return Err(Pending::infeasible(format!(
                "Node didn't have enough capacity: {resource}, requested: {requested}, capacity: {capacity}"
            )));
        }
        if let Some(shortage) = shortages.first() {
            return Err(Pending { reason: "Deferred", message: shortage.message() });
        }
        self.charge(uid.clone(), new);
        Ok(())
    }

    /// What `new` lacks once the charges in `without` are gone. A resource that the node does not list has no limit,
    /// except for huge pages, which a node lists if it has them.
    fn shortages<'a>(&self, new: &'a Charge, allocatable: &Amounts, without: &[&Charge]) -> Vec<Shortage<'a>> {
        let all = new.amounts.iter().filter_map(|(resource, requested)| {
            let capacity = allocatable.get(resource).copied().or(resource.starts_with("hugepages-").then_some(0))?;
            let freed: i128 = without.iter().map(|charge| i128::from(charge.amount(resource))).sum();
            let used = self.used.get(resource).copied().unwrap_or(0) - freed;
            Some(Shortage { resource, requested: *requested, used, capacity })
        });
        all.filter(|shortage| shortage.lacking() > 0).collect()
    }

    /// The pods to stop for a critical one: as few as will do of each class, sparing the higher classes first.
    fn victims(&self, new: &Charge, shortages: &[Shortage<'_>]) -> Option<Vec<PodUid>> {
        let yields = |other: &Charge| {
            !other.leaving && (!other.critical || (other.static_name.is_none() && other.priority < new.priority))
        };
        let mut victims: Vec<(&PodUid, &Charge)> = self.charges.iter().filter(|(_, other)| yields(other)).collect();
        let mut spare: Vec<i128> = shortages
            .iter()
            .map(|shortage| {
                victims.iter().map(|(_, charge)| i128::from(charge.amount(shortage.resource))).sum::<i128>()
                    - shortage.lacking()
            })
            .collect();
        if spare.iter().any(|spare| *spare < 0) {
            return None;
        }
        // Start from stopping them all, and reprieve each that the rest can do without: small ones first, so few stop.
        let freed = |charge: &Charge| {
            shortages.iter().map(|shortage| i128::from(charge.amount(shortage.resource))).collect::<Vec<_>>()
        };
        victims.sort_by_cached_key(|(uid, charge)| {
            (std::cmp::Reverse(charge.qos), freed(charge), std::cmp::Reverse(charge.priority), *uid)
        });
        victims.retain(|(_, charge)| {
            let freed = freed(charge);
            let needed = freed.iter().zip(&spare).any(|(freed, spare)| freed > spare);
            if !needed {
                spare.iter_mut().zip(freed).for_each(|(spare, freed)| *spare -= freed);
            }
            needed
        });
        Some(victims.into_iter().map(|(uid, _)| uid.clone()).collect())
    }
}
