//! The series of device plugins. A resource appears once its plugin has registered.

use std::time::Duration;

use ferrolet_formats::prometheus::{Histogram, Kind, Page};

use super::DevicePlugins;

/// What the plugins of one resource have done since the agent started.
#[derive(Default)]
pub(super) struct Tally {
    registrations: u64,
    allocations: Option<Histogram>,
}

impl Tally {
    pub fn registered(&mut self) {
        self.registrations += 1;
    }

    pub fn allocated(&mut self, took: Duration) {
        self.allocations.get_or_insert_default().observe(took.as_secs_f64());
    }
}

impl DevicePlugins {
    pub fn write_metrics(&self, page: &mut Page) {
        let links = self.links.lock();
        let mut family = page.family("kubelet_device_plugin_registration_total", Kind::Counter, "Plugins taken.");
        for (resource, link) in links.iter().filter(|(_, link)| link.tally.registrations > 0) {
            family.sample(&[("resource_name", resource)], link.tally.registrations);
        }
        let mut family =
            page.family("kubelet_device_plugin_alloc_duration_seconds", Kind::Histogram, "Calls of Allocate.");
        for (resource, link) in links.iter() {
            if let Some(allocations) = &link.tally.allocations {
                family.histogram(&[("resource_name", resource)], allocations);
            }
        }
    }
}
