//! One reading of one cgroup, and all that differs in it between versions 1 and 2.

use std::os::fd::{AsFd, OwnedFd};

use ferrolet_backend::{
    Timestamp,
    stats::{PsiData, PsiStats},
};
use ferrolet_linux::cgroups::CgroupMount;
use ferrolet_storage::{During, FileError, if_present};
use rustix::fs::{AtFlags, Mode, OFlags, open, statat};

use crate::kernel::{Reader, Trail, assigned, fields};

/// Version 1 has no word for "no limit", and gives a number above this.
const UNLIMITED: u64 = 1 << 62;

/// How much is read. Each depth includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Depth {
    /// CPU, memory and swap.
    Usage,
    /// All that the Summary API has.
    Summary,
    /// All that `/metrics/cadvisor` has.
    Series,
}

#[derive(Debug, Default)]
pub(crate) struct Sample {
    pub time: Timestamp,
    pub cpu_nanoseconds: u64,
    pub nano_cores: Option<u64>,
    pub memory: Memory,
    pub processes: Option<u64>,
    pub pressure: Option<Box<Pressure>>,
    pub counters: Option<Box<Counters>>,
}

#[derive(Debug, Default)]
pub(crate) struct Memory {
    pub usage: u64,
    pub working_set: u64,
    pub limit: Option<u64>,
    pub rss: Option<u64>,
    pub cache: Option<u64>,
    pub page_faults: Option<u64>,
    pub major_page_faults: Option<u64>,
    pub swap: u64,
    pub swap_limit: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Pressure {
    pub cpu: PsiStats,
    pub memory: PsiStats,
    pub io: PsiStats,
}

/// What only `/metrics/cadvisor` shows.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub user_seconds: Option<f64>,
    pub system_seconds: Option<f64>,
    pub shares: Option<u64>,
    pub period: Option<u64>,
    pub quota: Option<Quota>,
    pub limit_hits: Option<u64>,
    pub oom_kills: Option<u64>,
    pub threads: Option<u64>,
    pub devices: Vec<Device>,
}

#[derive(Debug)]
pub(crate) struct Quota {
    pub microseconds: u64,
    pub periods: u64,
    pub throttled_periods: u64,
    pub throttled_seconds: f64,
}

/// The traffic to one block device.
#[derive(Debug, Default)]
pub(crate) struct Device {
    /// As `major:minor`.
    pub number: String,
    pub reads: u64,
    pub writes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

#[derive(Clone, Copy)]
enum Controller {
    Cpu,
    CpuAccounting,
    Memory,
    Pids,
    BlockIo,
}

/// One for each [`Controller`].
pub(crate) type Trails = [Trail; 5];

/// The root of each controller's hierarchy, held open so that a read walks only the cgroup's own path.
pub(crate) struct Hierarchies {
    unified: bool,
    roots: Vec<Option<OwnedFd>>,
}

impl Hierarchies {
    pub fn open(mount: &CgroupMount) -> Result<Self, FileError> {
        let root = |controller| {
            let path = mount.directory(controller, "");
            if_present(open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())).during("open", &path)
        };
        let roots = ["cpu", "cpuacct", "memory", "pids", "blkio"].into_iter().map(root).collect::<Result<_, _>>()?;
        Ok(Self { unified: mount.is_unified(), roots })
    }

    pub fn cgroup<'a>(&'a self, reader: &'a mut Reader, trails: &'a mut Trails, path: &'a str) -> Cgroup<'a> {
        Cgroup { hierarchies: self, reader, trails, path: path.trim_start_matches('/') }
    }
}

pub(crate) struct Cgroup<'a> {
    hierarchies: &'a Hierarchies,
    reader: &'a mut Reader,
    trails: &'a mut Trails,
    path: &'a str,
}

impl Cgroup<'_> {
    /// Nothing if the cgroup has gone.
    pub fn sample(&mut self, depth: Depth) -> Option<Sample> {
        let unified = self.hierarchies.unified;
        let cpu_nanoseconds = match unified {
            true => self.fields(Controller::Cpu, "cpu.stat", ["usage_usec"])[0]?.saturating_mul(1000),
            false => self.number(Controller::CpuAccounting, "cpuacct.usage")?,
        };
        let counters = if unified { Self::counters_v2 } else { Self::counters_v1 };
        Some(Sample {
            time: Timestamp::now(),
            cpu_nanoseconds,
            memory: if unified { self.memory_v2() } else { self.memory_v1() }?,
            pressure: if unified && depth >= Depth::Summary { self.pressure().map(Box::new) } else { None },
            counters: (depth == Depth::Series).then(|| Box::new(counters(self))),
            ..Sample::default()
        })
    }

    /// The processes in this very cgroup.
    pub fn processes(&mut self) -> Option<u64> {
        Some(self.text(Controller::Cpu, "cgroup.procs")?.lines().count() as u64)
    }

    /// About when it was made. The kernel stamps a cgroup's files when they are first looked at.
    pub fn created(&self) -> Option<Timestamp> {
        let root = self.hierarchies.roots[Controller::Memory as usize].as_ref()?;
        Timestamp::from_second(statat(root, self.path, AtFlags::EMPTY_PATH).ok()?.st_mtime).ok()
    }

    fn memory_v1(&mut self) -> Option<Memory> {
        let usage = self.number(Controller::Memory, "memory.usage_in_bytes")?;
        let keys = [
            "total_inactive_file",
            "total_rss",
            "total_cache",
            "total_swap",
            "pgfault",
            "pgmajfault",
            "hierarchical_memory_limit",
            "hierarchical_memsw_limit",
        ];
        let [inactive, rss, cache, swap, page_faults, major_page_faults, bound, swap_bound] =
            self.fields(Controller::Memory, "memory.stat", keys);
        // A cgroup that nothing bounds has no limit of its own either, which saves a read.
        let mut limit = |bound: Option<u64>, file| {
            bound.filter(|bound| *bound < UNLIMITED).and_then(|_| self.number(Controller::Memory, file))
        };
        let (limit, with_swap) =
            (limit(bound, "memory.limit_in_bytes"), limit(swap_bound, "memory.memsw.limit_in_bytes"));
        Some(Memory {
            usage,
            working_set: usage.saturating_sub(inactive?),
            limit,
            rss,
            cache,
            page_faults,
            major_page_faults,
            swap: swap.unwrap_or(0),
            swap_limit: with_swap.zip(limit).map(|(with_swap, limit)| with_swap.saturating_sub(limit)),
        })
    }

    fn memory_v2(&mut self) -> Option<Memory> {
        let keys = ["inactive_file", "anon", "file", "pgfault", "pgmajfault"];
        let [inactive, rss, cache, page_faults, major_page_faults] =
            self.fields(Controller::Memory, "memory.stat", keys);
        // The machine's root has no counter.
        let usage = self.number(Controller::Memory, "memory.current").or_else(|| rss?.checked_add(cache?))?;
        Some(Memory {
            usage,
            working_set: usage.saturating_sub(inactive?),
            limit: self.number(Controller::Memory, "memory.max"),
            rss,
            cache,
            page_faults,
            major_page_faults,
            swap: self.number(Controller::Memory, "memory.swap.current").unwrap_or(0),
            swap_limit: self.number(Controller::Memory, "memory.swap.max"),
        })
    }

    fn pressure(&mut self) -> Option<Pressure> {
        let mut read = |file| {
            let text = self.text(Controller::Cpu, file)?;
            let data = |kind| {
                let line = text.lines().find(|line| line.starts_with(kind))?;
                let [avg10, avg60, avg300] = ["avg10", "avg60", "avg300"].map(|key| assigned(line, key));
                Some(PsiData { total: assigned(line, "total")?, avg10: avg10?, avg60: avg60?, avg300: avg300? })
            };
            // Before Linux 5.13 the CPU has no such line.
            Some(PsiStats { some: data("some")?, full: data("full").unwrap_or_default() })
        };
        Some(Pressure { cpu: read("cpu.pressure")?, memory: read("memory.pressure")?, io: read("io.pressure")? })
    }

    fn counters_v1(&mut self) -> Counters {
        let ticks = rustix::param::clock_ticks_per_second() as f64;
        let times = self.fields(Controller::CpuAccounting, "cpuacct.stat", ["user", "system"]);
        let [user_seconds, system_seconds] = times.map(|time| Some(time? as f64 / ticks));
        let quota = self.number(Controller::Cpu, "cpu.cfs_quota_us").and_then(|microseconds| {
            let keys = ["nr_periods", "nr_throttled", "throttled_time"];
            let [periods, throttled, time] = self.fields(Controller::Cpu, "cpu.stat", keys);
            let throttled_seconds = time? as f64 / 1e9;
            Some(Quota { microseconds, periods: periods?, throttled_periods: throttled?, throttled_seconds })
        });
        Counters {
            user_seconds,
            system_seconds,
            shares: self.number(Controller::Cpu, "cpu.shares"),
            period: self.number(Controller::Cpu, "cpu.cfs_period_us"),
            quota,
            limit_hits: self.number(Controller::Memory, "memory.failcnt"),
            oom_kills: self.fields(Controller::Memory, "memory.oom_control", ["oom_kill"])[0],
            threads: self.number(Controller::Pids, "pids.current"),
            devices: self.devices_v1(),
        }
    }

    fn devices_v1(&mut self) -> Vec<Device> {
        let mut devices = Vec::<Device>::new();
        for (file, bytes) in
            [("blkio.throttle.io_serviced_recursive", false), ("blkio.throttle.io_service_bytes_recursive", true)]
        {
            for line in self.text(Controller::BlockIo, file).unwrap_or_default().lines() {
                let mut words = line.split_ascii_whitespace();
                let (Some(number), Some(kind @ ("Read" | "Write")), Some(Ok(count))) =
                    (words.next(), words.next(), words.next().map(str::parse))
                else {
                    continue;
                };
                let index = devices.iter().position(|device| device.number == number).unwrap_or_else(|| {
                    devices.push(Device { number: number.into(), ..Device::default() });
                    devices.len() - 1
                });
                let device = &mut devices[index];
                match (kind, bytes) {
                    ("Read", false) => device.reads = count,
                    ("Read", true) => device.read_bytes = count,
                    (_, false) => device.writes = count,
                    (_, true) => device.written_bytes = count,
                }
            }
            if devices.is_empty() {
                break;
            }
        }
        devices
    }

    fn counters_v2(&mut self) -> Counters {
        let keys = ["user_usec", "system_usec", "nr_periods", "nr_throttled", "throttled_usec"];
        let [user, system, periods, throttled, time] = self.fields(Controller::Cpu, "cpu.stat", keys);
        let seconds = |microseconds: Option<u64>| Some(microseconds? as f64 / 1e6);
        let bandwidth = self.text(Controller::Cpu, "cpu.max").and_then(|text| text.trim_end().split_once(' '));
        let (quota, period) =
            bandwidth.map_or((None, None), |(quota, period)| (quota.parse().ok(), period.parse().ok()));
        let quota = quota.and_then(|microseconds| {
            let throttled_seconds = seconds(time)?;
            Some(Quota { microseconds, periods: periods?, throttled_periods: throttled?, throttled_seconds })
        });
        let [limit_hits, oom_kills] = self.fields(Controller::Memory, "memory.events", ["max", "oom_kill"]);
        let device = |line: &str| {
            Some(Device {
                number: line.split_once(' ')?.0.into(),
                reads: assigned(line, "rios")?,
                writes: assigned(line, "wios")?,
                read_bytes: assigned(line, "rbytes")?,
                written_bytes: assigned(line, "wbytes")?,
            })
        };
        let weight = self.number(Controller::Cpu, "cpu.weight");
        Counters {
            user_seconds: seconds(user),
            system_seconds: seconds(system),
            shares: weight.map(|weight| 2 + weight.saturating_sub(1) * 262_142 / 9999),
            period,
            quota,
            limit_hits,
            oom_kills,
            threads: self.number(Controller::Pids, "pids.current"),
            devices: self.text(Controller::BlockIo, "io.stat").unwrap_or_default().lines().filter_map(device).collect(),
        }
    }

    fn text(&mut self, controller: Controller, file: &str) -> Option<&str> {
        let at = if self.hierarchies.unified { 0 } else { controller as usize };
        self.reader.text_along(&mut self.trails[at], self.hierarchies.roots[at].as_ref()?.as_fd(), self.path, file)
    }

    /// Nothing for a limit that is not set, however the file says so.
    fn number(&mut self, controller: Controller, file: &str) -> Option<u64> {
        self.text(controller, file)?.trim_end().parse().ok().filter(|number| *number < UNLIMITED)
    }

    fn fields<const N: usize>(&mut self, controller: Controller, file: &str, keys: [&str; N]) -> [Option<u64>; N] {
        fields(self.text(controller, file).unwrap_or_default(), keys)
    }
}
