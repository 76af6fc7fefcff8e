//! The fleet's figures: as it runs, and when it has ended. They are what the API server shows, not what nodes believe.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    time::Duration,
};

use ferrolet_formats::GoDuration;
use tokio::time::Instant;

use crate::{
    roster::Roster,
    sighting::{Sighting, Stage},
    traffic::Calls,
};

/// How many nodes and pods there are now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Standing {
    pub nodes: usize,
    pub adopted: usize,
    pub ready_nodes: usize,
    /// Nodes that have one of the fleet's names and are not its own.
    pub left_alone: usize,
    /// By their [`Stage`].
    pub pods: [usize; 4],
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [unready, ready, succeeded, failed] = self.pods;
        write!(f, "nodes: {}/{} Ready; pods: {ready}/{} Ready", self.ready_nodes, self.nodes, ready + unready)?;
        write!(f, ", {succeeded} Succeeded, {failed} Failed")
    }
}

pub struct Census {
    began: Instant,
    shown: Option<(Standing, String)>,
    all_ready_after: Option<Duration>,
    /// When each pod that has not been Ready yet was first seen bound.
    starting: HashMap<String, Instant>,
    /// How many pods took so many milliseconds, to two digits.
    starts: BTreeMap<u64, u64>,
    pods_seen: u64,
}

impl Default for Census {
    fn default() -> Self {
        let (starting, starts) = Default::default();
        Self { began: Instant::now(), shown: None, all_ready_after: None, starting, starts, pods_seen: 0 }
    }
}

impl Census {
    pub fn note_nodes(&mut self, roster: &Roster) {
        if self.all_ready_after.is_none() && roster.is_ready() {
            self.all_ready_after = Some(self.began.elapsed());
        }
    }

    /// `earlier` is the stage at which the pod was last seen.
    pub fn note_pod(&mut self, earlier: Option<Stage>, pod: &Sighting) {
        self.pods_seen += u64::from(earlier.is_none());
        match pod.stage {
            Stage::Unready if earlier.is_none() => drop(self.starting.insert(pod.uid.clone(), Instant::now())),
            Stage::Unready => {}
            Stage::Succeeded | Stage::Failed => self.forget_pod(&pod.uid),
            Stage::Ready => {
                let Some(bound) = self.starting.remove(&pod.uid) else { return };
                let millis = u64::try_from(bound.elapsed().as_millis()).unwrap_or(u64::MAX);
                let unit = 10_u64.pow(millis.max(10).ilog10() - 1);
                *self.starts.entry(millis / unit * unit).or_default() += 1;
            }
        }
    }

    pub fn forget_pod(&mut self, uid: &str) {
        self.starting.remove(uid);
    }

    /// A line to show, if it differs from the last.
    pub fn progress(&mut self, roster: &Roster) -> Option<&str> {
        let standing = roster.standing();
        let shown = self.shown.as_ref().map(|(shown, _)| *shown).unwrap_or_default();
        (standing != shown).then(|| self.shown.insert((standing, standing.to_string())).1.as_str())
    }

    pub fn summary(self, standing: Standing, removed: usize, calls: Calls) -> Summary {
        let Self { began, all_ready_after, starts, pods_seen, .. } = self;
        Summary { took: began.elapsed(), standing, removed, all_ready_after, starts, pods_seen, calls }
    }
}

/// What a fleet did. It prints as a short report.
#[derive(Debug)]
pub struct Summary {
    took: Duration,
    standing: Standing,
    removed: usize,
    all_ready_after: Option<Duration>,
    starts: BTreeMap<u64, u64>,
    pods_seen: u64,
    calls: Calls,
}

impl Summary {
    fn start_time(&self, percentile: u64) -> Option<GoDuration> {
        let (rank, mut below) = ((self.starts.values().sum::<u64>() * percentile).div_ceil(100), 0);
        let (millis, _) = self.starts.iter().find(|(_, count)| {
            below += **count;
            below >= rank
        })?;
        Some(GoDuration(Duration::from_millis(*millis)))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Standing { nodes, adopted, ready_nodes, left_alone, pods: [unready, ready, succeeded, failed] } =
            self.standing;
        writeln!(f, "The fleet ran for {}.", GoDuration(Duration::from_secs(self.took.as_secs())))?;
        write!(f, "Nodes:     {nodes} run, {adopted} of them adopted; {ready_nodes} Ready; {} removed", self.removed)?;
        if left_alone > 0 {
            write!(f, "; {left_alone} left alone")?;
        }
        writeln!(
            f,
            "\nPods:      {} arrived; at the end {ready} Ready, {unready} not, {succeeded} Succeeded, {failed} Failed",
            self.pods_seen
        )?;
        if let Some(took) = self.all_ready_after {
            writeln!(f, "Latency:   all nodes Ready after {:.1}s", took.as_secs_f64())?;
        }
        if let [Some(median), Some(slow), Some(slowest)] = [50, 99, 100].map(|percentile| self.start_time(percentile)) {
            writeln!(
                f,
                "Latency:   a pod from bound to Ready: median {median}, 99th percentile {slow}, most {slowest}"
            )?;
        }
        writeln!(f, "API calls: {}", self.calls.values().map(|tally| tally.made).sum::<u64>())?;
        for ((resource, verb), tally) in &self.calls {
            let failed = if tally.failed == 0 { String::new() } else { format!(" ({} failed)", tally.failed) };
            writeln!(f, "{:>10} {verb} {resource}{failed}", tally.made)?;
        }
        Ok(())
    }
}
