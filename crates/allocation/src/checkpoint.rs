//! The stock kubelet's `cpu_manager_state` and `memory_manager_state`. It will not start on a file that is damaged,
//! names another policy, or does not add up; it does start without one.

use std::{collections::BTreeMap, fs, path::Path};

use ferrolet_storage::{During, Result, read_or_set_aside, replace_file};
use ferrolet_topology::{Assignments, Block, CpuPolicy, Grant, MemoryPolicy, NumaMask, Policies, checksum::GoValue};
use serde::{Deserialize, Serialize};

const CPU_FILE: &str = "cpu_manager_state";
const MEMORY_FILE: &str = "memory_manager_state";

/// By pod UID and container name.
type Entries<T> = BTreeMap<String, BTreeMap<String, T>>;

/// What the files hold that these policies could have granted. It blocks.
pub(crate) fn read(root: &Path, policies: &Policies) -> Result<Assignments> {
    let mut assignments = Assignments::default();
    let mut restore = |pod: &str, container: &str, found| policies.restore(&mut assignments, pod, container, &found);

    let path = root.join(CPU_FILE);
    if let Some(file) = read_or_set_aside(&path, CpuFile::decode)? {
        check_policy(&path, &file.policy_name, if policies.cpu.is_some() { "static" } else { "none" })?;
        for (pod, container, cpus) in flatten(&file.entries) {
            restore(pod, container, Grant { cpus: cpus.parse().unwrap_or_default(), memory: Vec::new() });
        }
    }
    let path = root.join(MEMORY_FILE);
    if let Some(file) = read_or_set_aside(&path, MemoryFile::decode)? {
        check_policy(&path, &file.policy_name, if policies.memory.is_some() { "Static" } else { "None" })?;
        for (pod, container, blocks) in flatten(&file.entries) {
            restore(pod, container, Grant { memory: blocks.iter().map(Block::from).collect(), ..Grant::default() });
        }
    }
    Ok(assignments)
}

/// Writes the file of each policy that is in force. It blocks.
pub(crate) fn write(root: &Path, policies: &Policies, assignments: &Assignments) -> Result<()> {
    let cpu = policies.cpu.as_ref().map(|policy| (CPU_FILE, serde_json::to_string(&CpuFile::new(policy, assignments))));
    let memory = policies.memory.as_ref();
    let memory = memory.map(|policy| (MEMORY_FILE, serde_json::to_string(&MemoryFile::new(policy, assignments))));
    cpu.into_iter().chain(memory).try_for_each(|(name, content)| {
        let path = root.join(name);
        replace_file(&path, content.during("write", &path)?.as_bytes(), 0o600)
    })
}

fn check_policy(path: &Path, old: &str, new: &str) -> Result<()> {
    if old == new {
        return Ok(());
    }
    tracing::warn!(file = %path.display(), old, new, "the policy has changed; pods that are running should be restarted");
    fs::remove_file(path).during("remove", path)
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CpuFile {
    policy_name: String,
    default_cpu_set: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    entries: Entries<String>,
    checksum: u32,
}

impl CpuFile {
    fn new(policy: &CpuPolicy, assignments: &Assignments) -> Self {
        let file = Self {
            policy_name: "static".into(),
            default_cpu_set: policy.shared_pool(assignments).to_string(),
            entries: entries(assignments, |grant| (!grant.cpus.is_empty()).then(|| grant.cpus.to_string())),
            checksum: 0,
        };
        Self { checksum: file.sum(), ..file }
    }

    /// The stock kubelet accepts a checksum of 0 here, from before there were any.
    fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(bytes).ok().filter(|file| [0, file.sum()].contains(&file.checksum))
    }

    fn sum(&self) -> u32 {
        GoValue::structure(&[
            ("PolicyName", "string", GoValue::plain(&self.policy_name)),
            ("DefaultCPUSet", "string", GoValue::plain(&self.default_cpu_set)),
            ("Entries", "map[string]map[string]string", dump(&self.entries, |cpus| GoValue::plain(cpus))),
            ("Checksum", "checksum.Checksum", GoValue::plain(0)),
        ])
        .checksum("*state.CPUManagerCheckpoint")
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct MemoryFile {
    policy_name: String,
    machine_state: BTreeMap<u32, NodeEntry>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    entries: Entries<Vec<BlockEntry>>,
    checksum: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeEntry {
    number_of_assignments: usize,
    memory_map: BTreeMap<String, Table>,
    /// The nodes that this one is used together with.
    cells: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table {
    total: u64,
    system_reserved: u64,
    allocatable: u64,
    /// By containers.
    reserved: u64,
    free: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct BlockEntry {
    numa_affinity: Vec<u32>,
    r#type: String,
    size: u64,
}

impl MemoryFile {
    fn new(policy: &MemoryPolicy, assignments: &Assignments) -> Self {
        let mut machine_state = BTreeMap::new();
        for usage in policy.usage(assignments) {
            let node = machine_state.entry(usage.node).or_insert_with(|| NodeEntry::new(usage.node, assignments));
            let (total, system_reserved, allocatable, free) =
                (usage.total, usage.reserved, usage.allocatable, usage.free);
            let table = Table { total, system_reserved, allocatable, reserved: allocatable - free, free };
            node.memory_map.insert(usage.resource, table);
        }
        let blocks = |grant: &Grant| (!grant.memory.is_empty()).then(|| grant.memory.iter().map(Into::into).collect());
        let file =
            Self { policy_name: "Static".into(), machine_state, entries: entries(assignments, blocks), checksum: 0 };
        Self { checksum: file.sum(), ..file }
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(bytes).ok().filter(|file| file.checksum == file.sum())
    }

    fn sum(&self) -> u32 {
        let nodes = GoValue::map(self.machine_state.iter().map(|(id, node)| (id, node.dump().pointer())));
        let entries = dump(&self.entries, |blocks| GoValue::slice(blocks.iter().map(BlockEntry::dump)));
        GoValue::structure(&[
            ("PolicyName", "string", GoValue::plain(&self.policy_name)),
            ("MachineState", "state.NUMANodeMap", nodes),
            ("Entries", "state.ContainerMemoryAssignments", entries),
            ("Checksum", "checksum.Checksum", GoValue::plain(0)),
        ])
        .checksum("*state.MemoryManagerCheckpoint")
    }
}

impl NodeEntry {
    fn new(node: u32, assignments: &Assignments) -> Self {
        let blocks = assignments.grants().flat_map(|grant| &grant.memory);
        let sets: Vec<NumaMask> = blocks.map(|block| block.nodes).filter(|nodes| nodes.contains(node)).collect();
        let cells = sets.first().copied().unwrap_or(NumaMask::of(node)).iter().collect();
        Self { number_of_assignments: sets.len(), memory_map: BTreeMap::new(), cells }
    }

    fn dump(&self) -> GoValue {
        let tables = GoValue::map(self.memory_map.iter().map(|(name, table)| (name, table.dump().pointer())));
        GoValue::structure(&[
            ("NumberOfAssignments", "int", GoValue::plain(self.number_of_assignments)),
            ("MemoryMap", "map[v1.ResourceName]*state.MemoryTable", tables),
            ("Cells", "[]int", GoValue::slice(&self.cells)),
        ])
    }
}

impl Table {
    fn dump(&self) -> GoValue {
        let fields = [
            ("TotalMemSize", self.total),
            ("SystemReserved", self.system_reserved),
            ("Allocatable", self.allocatable),
            ("Reserved", self.reserved),
            ("Free", self.free),
        ];
        GoValue::structure(&fields.map(|(name, bytes)| (name, "uint64", GoValue::plain(bytes))))
    }
}

impl BlockEntry {
    fn dump(&self) -> GoValue {
        GoValue::structure(&[
            ("NUMAAffinity", "[]int", GoValue::slice(&self.numa_affinity)),
            ("Type", "v1.ResourceName", GoValue::plain(&self.r#type)),
            ("Size", "uint64", GoValue::plain(self.size)),
        ])
    }
}

impl From<&Block> for BlockEntry {
    fn from(block: &Block) -> Self {
        Self { numa_affinity: block.nodes.iter().collect(), r#type: block.resource.clone(), size: block.bytes }
    }
}

impl From<&BlockEntry> for Block {
    fn from(entry: &BlockEntry) -> Self {
        Self { nodes: entry.numa_affinity.iter().copied().collect(), resource: entry.r#type.clone(), bytes: entry.size }
    }
}

fn entries<T>(assignments: &Assignments, entry: fn(&Grant) -> Option<T>) -> Entries<T> {
    let mut all = Entries::new();
    for pod in assignments.pods() {
        for (container, entry) in assignments.of_pod(pod).filter_map(|(name, grant)| Some((name, entry(grant)?))) {
            all.entry(pod.into()).or_default().insert(container.into(), entry);
        }
    }
    all
}

fn flatten<T>(entries: &Entries<T>) -> impl Iterator<Item = (&String, &String, &T)> {
    entries.iter().flat_map(|(pod, containers)| containers.iter().map(move |(name, entry)| (pod, name, entry)))
}

fn dump<T>(entries: &Entries<T>, value: fn(&T) -> GoValue) -> GoValue {
    let of_pod = |containers: &BTreeMap<String, T>| GoValue::map(containers.iter().map(|(name, it)| (name, value(it))));
    GoValue::map(entries.iter().map(|(pod, containers)| (pod, of_pod(containers))))
}
