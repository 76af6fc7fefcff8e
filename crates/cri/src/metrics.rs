//! The `kubelet_runtime_operations_*` series.

use std::{collections::BTreeMap, time::Duration};

use ferrolet_formats::prometheus::{Histogram, Kind, Page};
use parking_lot::Mutex;

const BOUNDS: &[f64] = &[0.005, 0.0125, 0.03125, 0.078125, 0.1953125, 0.5, 1.25, 3.0, 7.5, 20.0, 50.0, 120.0, 300.0];

/// The calls that have ended, by method.
#[derive(Default)]
pub struct Operations(Mutex<BTreeMap<&'static str, Tally>>);

struct Tally {
    calls: u64,
    errors: u64,
    durations: Histogram,
}

impl Operations {
    pub fn count(&self, method: &'static str, took: Duration, failed: bool) {
        let mut all = self.0.lock();
        let tally =
            all.entry(method).or_insert_with(|| Tally { calls: 0, errors: 0, durations: Histogram::new(BOUNDS) });
        tally.calls += 1;
        tally.errors += u64::from(failed);
        tally.durations.observe(took.as_secs_f64());
    }

    pub fn write(&self, page: &mut Page) {
        let all = self.0.lock();
        let named: Vec<_> = all.iter().map(|(method, tally)| (operation_type(method), tally)).collect();
        let mut calls = page.family("kubelet_runtime_operations_total", Kind::Counter, "Calls to the runtime.");
        for (name, tally) in &named {
            calls.sample(&[("operation_type", name)], tally.calls);
        }
        let mut errors =
            page.family("kubelet_runtime_operations_errors_total", Kind::Counter, "Calls to the runtime that failed.");
        for (name, tally) in &named {
            errors.sample(&[("operation_type", name)], tally.errors);
        }
        let mut durations =
            page.family("kubelet_runtime_operations_duration_seconds", Kind::Histogram, "How long the runtime took.");
        for (name, tally) in &named {
            durations.histogram(&[("operation_type", name)], &tally.durations);
        }
    }
}

/// The kubelet's name for a method (`instrumentedRuntimeService`).
fn operation_type(method: &str) -> String {
    let mut name = String::new();
    for letter in method.replace("PodSandbox", "Podsandbox").replace("ContainerResources", "Container").chars() {
        if letter.is_ascii_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn methods_have_the_kubelets_names() {
        for (method, name) in [
            ("Version", "version"),
            ("RunPodSandbox", "run_podsandbox"),
            ("PodSandboxStatus", "podsandbox_status"),
            ("UpdateContainerResources", "update_container"),
            ("ImageFsInfo", "image_fs_info"),
        ] {
            assert_eq!(operation_type(method), name);
        }
    }
}
