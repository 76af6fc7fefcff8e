//! Reading a machine's description from the kernel.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    str::FromStr,
};

use ferrolet_formats::Quantity;

use crate::{CpuSet, MEMORY, Machine, NumaMask, NumaNode};

/// A file that describes the machine is missing, or makes no sense.
#[derive(Debug, thiserror::Error)]
#[error("cannot read the machine's topology from {}: {cause}", path.display())]
pub struct SysfsError {
    path: PathBuf,
    cause: io::Error,
}

impl Machine {
    /// Reads `system`, which is normally `/sys/devices/system`. It blocks.
    pub fn read(system: &Path) -> Result<Self, SysfsError> {
        let online: CpuSet = value(&system.join("cpu/online"))?;
        let mut sockets = BTreeMap::<i64, CpuSet>::new();
        let (mut caches, mut cores) = (BTreeMap::new(), BTreeMap::new());
        for cpu in online.iter() {
            let directory = system.join(format!("cpu/cpu{cpu}"));
            let socket = value(&directory.join("topology/physical_package_id"))?;
            let first_of = |list: &Path| value::<CpuSet>(list).map(|cpus| cpus.iter().next());
            let core = first_of(&directory.join("topology/thread_siblings_list"))?;
            // Without a third level of cache, a socket counts as one.
            let cache = directory.join("cache/index3/shared_cpu_list");
            let cache = if cache.exists() { first_of(&cache)? } else { None };
            sockets.entry(socket).or_default().insert(cpu);
            CpuSet::insert(caches.entry((socket, cache)).or_default(), cpu);
            CpuSet::insert(cores.entry(core).or_default(), cpu);
        }
        Ok(Self {
            nodes: nodes(&system.join("node"), online)?,
            sockets: sockets.into_values().collect(),
            caches: caches.into_values().collect(),
            cores: cores.into_values().collect(),
        })
    }
}

fn nodes(directory: &Path, online: CpuSet) -> Result<Vec<NumaNode>, SysfsError> {
    // A kernel that was built without NUMA.
    if !directory.exists() {
        return Ok(vec![NumaNode { cpus: online, ..NumaNode::default() }]);
    }
    let ids: CpuSet = value(&directory.join("online"))?;
    if ids.iter().any(|id| id >= NumaMask::CAPACITY) {
        return Err(invalid(directory, "NUMA nodes above 63 are not supported"));
    }
    ids.iter().map(|id| node(id, &directory.join(format!("node{id}")), &online)).collect()
}

fn node(id: u32, directory: &Path, online: &CpuSet) -> Result<NumaNode, SysfsError> {
    let (meminfo, distance, pools) =
        (directory.join("meminfo"), directory.join("distance"), directory.join("hugepages"));
    let total = value::<String>(&meminfo)?;
    let kib: u64 = parse(total.split_whitespace().skip_while(|word| *word != "MemTotal:").nth(1), &meminfo)?;
    let mut memory = BTreeMap::from([(MEMORY.to_owned(), kib * 1024)]);
    // A node without memory, or a kernel without huge pages, has no such directory.
    for pool in fs::read_dir(&pools).into_iter().flatten().flatten() {
        let name = pool.file_name();
        let size = name.to_str().and_then(|name| name.strip_prefix("hugepages-")?.strip_suffix("kB"));
        let (kib, pages): (u32, u64) = (parse(size, &pool.path())?, value(&pool.path().join("nr_hugepages"))?);
        memory.insert(format!("hugepages-{}", Quantity::binary(i64::from(kib) * 1024)), u64::from(kib) * 1024 * pages);
    }
    let distances = value::<String>(&distance)?;
    let distances = distances.split_whitespace().map(|word| parse(Some(word), &distance)).collect::<Result<_, _>>()?;
    Ok(NumaNode { id, cpus: &value::<CpuSet>(&directory.join("cpulist"))? & online, memory, distances })
}

fn value<T: FromStr>(path: &Path) -> Result<T, SysfsError> {
    let text = fs::read_to_string(path).map_err(|cause| SysfsError { path: path.into(), cause })?;
    parse(Some(text.trim()), path)
}

fn parse<T: FromStr>(text: Option<&str>, path: &Path) -> Result<T, SysfsError> {
    text.and_then(|text| text.parse().ok()).ok_or_else(|| invalid(path, "its content is not as expected"))
}

fn invalid(path: &Path, why: &str) -> SysfsError {
    SysfsError { path: path.into(), cause: io::Error::other(why) }
}
