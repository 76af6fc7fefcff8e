//! The policies, on made-up machines.
#![expect(clippy::unwrap_used, reason = "these are tests")]

mod alignment;
mod cpus;
mod memory;
mod properties;
mod reading;

use ferrolet_topology::*;

const GI: u64 = 1 << 30;
const HUGE: &str = "hugepages-1Gi";

/// A machine numbered as Linux does: the first thread of every core, then the second. Each node has two caches, and
/// 10 GiB of which 2 are in huge pages.
fn machine(sockets: u32, nodes: u32, cores: u32, threads: u32) -> Machine {
    let split = |parts: u32| -> Vec<CpuSet> {
        let part = |part| (0..cores * threads).filter(|cpu| cpu % cores * parts / cores == part).collect();
        (0..parts).map(part).collect()
    };
    let distance = |from: u32, to: u32| match from * sockets / nodes == to * sockets / nodes {
        true if from == to => 10,
        true => 12,
        false => 32,
    };
    let node = |(id, cpus)| NumaNode {
        id,
        cpus,
        memory: [(MEMORY.into(), 10 * GI), (HUGE.into(), 2 * GI)].into(),
        distances: (0..nodes).map(|to| distance(id, to)).collect(),
    };
    Machine {
        nodes: (0..).zip(split(nodes)).map(node).collect(),
        sockets: split(sockets),
        caches: split((nodes.max(sockets) * 2).min(cores)),
        cores: split(cores),
    }
}

fn set(text: &str) -> CpuSet {
    text.parse().unwrap()
}

fn cpu_policy(reserved: &str, options: CpuOptions) -> Settings {
    Settings {
        cpu: Some(CpuSettings { reserved: ReservedCpus::Listed(set(reserved)), options }),
        ..Settings::default()
    }
}

fn aligned(strictness: Strictness, scope: Scope) -> Option<Alignment> {
    Some(Alignment { strictness, scope, prefer_closest: false, max_nodes: 64 })
}

fn app(cpus: usize, gibibytes: u64) -> Request {
    let memory = [(MEMORY.to_owned(), gibibytes * GI)].into_iter().filter(|(_, bytes)| *bytes > 0).collect();
    Request { name: String::new(), lasting: true, cpus, memory }
}

fn init(cpus: usize, gibibytes: u64) -> Request {
    Request { lasting: false, ..app(cpus, gibibytes) }
}

/// A node that takes pods one after the other.
struct Node {
    policies: Policies,
    assignments: Assignments,
    pods: Vec<PodRequest>,
}

impl Node {
    fn new(machine: Machine, settings: &Settings) -> Self {
        Self { policies: Policies::new(machine, settings).unwrap(), assignments: Assignments::default(), pods: vec![] }
    }

    fn admit(&mut self, containers: &[Request]) -> Result<Vec<Grant>, Refusal> {
        let named = |(index, request): (usize, &Request)| Request { name: index.to_string(), ..request.clone() };
        let uid = self.pods.len().to_string();
        let pod = PodRequest { uid, containers: containers.iter().enumerate().map(named).collect() };
        self.pods.push(pod.clone());
        let (policies, mut draft) = (&self.policies, self.assignments.clone());
        let as_one = policies.alignment.is_some_and(|alignment| alignment.scope == Scope::Pod);
        let of_pod = as_one.then(|| policies.affinity(&draft, &pod, None, vec![])).transpose()?;
        for index in 0..containers.len() {
            let affinity = of_pod.map_or_else(|| policies.affinity(&draft, &pod, Some(index), vec![]), Ok)?;
            policies.grant(&mut draft, &pod, index, affinity)?;
        }
        self.assignments = draft;
        let grant = |request: &Request| self.assignments.get(&pod.uid, &request.name).cloned().unwrap_or_default();
        Ok(pod.containers.iter().map(grant).collect())
    }

    /// The CPUs of a pod of one container, or the reason for its refusal.
    fn cpus(&mut self, count: usize) -> String {
        self.admit(&[app(count, 0)]).map_or_else(|refusal| refusal.reason().into(), |grants| grants[0].cpus.to_string())
    }
}
