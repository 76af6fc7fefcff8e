//! What runs use of the machine, and the stats that show it.

use std::{sync::Arc, time::Duration};

use ferrolet_backend::{
    PodExt, Timestamp,
    api::Pod,
    stats::{ContainerStats, CpuStats, MemoryStats, NodeStats, PodStats, Summary},
};
use ferrolet_formats::Quantity;

use crate::{SimRuntime, world::World};

/// What the machine uses with no pods. metrics-server takes a zero for a missing reading.
const IDLE: Usage = Usage { millicores: 10, memory: 32 << 20 };

/// What something uses while it runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// Thousandths of a core.
    pub millicores: u32,
    /// Bytes of memory.
    pub memory: u64,
}

/// A usage, and the processor time that it has added up to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Meter {
    usage: Usage,
    spent: Duration,
    since: Duration,
}

impl Meter {
    pub(crate) fn idle() -> Self {
        Self { usage: IDLE, ..Self::default() }
    }

    fn spent(&self, now: Duration) -> Duration {
        self.spent.saturating_add(now.saturating_sub(self.since).saturating_mul(self.usage.millicores) / 1000)
    }

    /// Gives a run's meter a new usage, and passes the difference on to the machine's.
    pub(crate) fn set(&mut self, usage: Usage, machine: &mut Self, now: Duration) {
        let total = Usage {
            millicores: machine.usage.millicores.wrapping_sub(self.usage.millicores).wrapping_add(usage.millicores),
            memory: machine.usage.memory.wrapping_sub(self.usage.memory).wrapping_add(usage.memory),
        };
        *machine = Self { usage: total, spent: machine.spent(now), since: now };
        *self = Self { usage, spent: self.spent(now), since: now };
    }
}

impl World {
    fn read<'a>(&self, meters: impl Iterator<Item = &'a Meter>) -> (Option<CpuStats>, Option<MemoryStats>) {
        let (mut spent, mut nanocores, mut memory) = (Duration::ZERO, 0_u64, 0_u64);
        for meter in meters {
            spent = spent.saturating_add(meter.spent(self.now));
            nanocores = nanocores.saturating_add(u64::from(meter.usage.millicores) * 1_000_000);
            memory = memory.saturating_add(meter.usage.memory);
        }
        let time = self.epoch + self.now;
        let cpu = CpuStats { usage_nano_cores: Some(nanocores), ..CpuStats::used(time, spent) };
        (Some(cpu), Some(MemoryStats::used(time, memory)))
    }

    fn pod_stats(&self, pod: &Pod) -> Option<PodStats> {
        let runs = &self.pods.get(pod.uid())?.runs;
        let running = runs.iter().filter(|run| run.facts.is_running()).map(|run| {
            let ((cpu, memory), name) = (self.read([&run.meter].into_iter()), run.facts.name.clone());
            let start_time: Timestamp = self.epoch + run.started.unwrap_or_default();
            ContainerStats { name, start_time, cpu, memory, ..ContainerStats::default() }
        });
        let containers: Vec<_> = running.collect();
        let start_time = containers.iter().map(|container| container.start_time).min()?;
        let (cpu, memory) = self.read(runs.iter().map(|run| &run.meter));
        Some(PodStats { pod_ref: pod.to_ref(), start_time, containers, cpu, memory, ..PodStats::default() })
    }
}

impl SimRuntime {
    /// The machine's memory, in bytes.
    pub fn memory_capacity(&self) -> i64 {
        let declared = self.0.settings.node.capacity.get("memory");
        declared.and_then(|amount| Quantity::parse(&amount.0).ok()).map_or(i64::MAX, Quantity::value)
    }

    /// How much of it is free.
    pub fn memory_available(&self) -> i64 {
        self.memory_capacity().saturating_sub_unsigned(self.with(|world| world.meter.usage.memory)).max(0)
    }

    /// Waits until less than `floor` bytes are free.
    pub async fn memory_below(&self, floor: i64) {
        loop {
            let grown = self.0.grown.notified();
            if self.memory_available() < floor {
                return;
            }
            grown.await;
        }
    }

    pub(crate) fn summary(&self, pods: &[Arc<Pod>]) -> Summary {
        let available_bytes = self.memory_available().try_into().ok();
        self.with(|world| {
            let (cpu, memory) = world.read([&world.meter].into_iter());
            let memory = memory.map(|memory| MemoryStats { available_bytes, ..memory });
            Summary {
                node: NodeStats { start_time: world.epoch, cpu, memory, ..NodeStats::default() },
                pods: pods.iter().filter_map(|pod| world.pod_stats(pod)).collect(),
            }
        })
    }
}
