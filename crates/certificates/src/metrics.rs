//! The series behind the usual alerts on a node's certificates, under the kubelet's names.

use std::sync::Arc;

use ferrolet_backend::Timestamp;
use ferrolet_formats::prometheus::{Histogram, Kind, Page};
use parking_lot::Mutex;

use crate::{identity::Identity, request::Purpose};

/// From a minute to four years.
const AGE_BOUNDS: &[f64] =
    &[60.0, 3600.0, 14400.0, 86400.0, 604800.0, 2592000.0, 7776000.0, 15552000.0, 31104000.0, 124416000.0];

/// How the renewal of one certificate is going. The default is for one that is not renewed, and has no series.
#[derive(Clone, Default)]
pub struct RenewalMetrics(Option<Arc<Mutex<Record>>>);

struct Record {
    purpose: Purpose,
    /// The beginning and end of the stored certificate's life.
    life: Option<(Timestamp, Timestamp)>,
    failures: u64,
    ages: Histogram,
}

impl RenewalMetrics {
    pub(crate) fn new(purpose: Purpose) -> Self {
        Self(Some(Arc::new(Mutex::new(Record { purpose, life: None, failures: 0, ages: Histogram::new(AGE_BOUNDS) }))))
    }

    pub(crate) fn hold(&self, identity: &Identity, now: Timestamp) {
        let Some(mut record) = self.0.as_ref().map(|record| record.lock()) else { return };
        if let Some((begun, _)) = record.life.replace((identity.not_before, identity.not_after)) {
            record.ages.observe(now.duration_since(begun).as_secs_f64());
        }
    }

    pub(crate) fn count_failure(&self) {
        self.0.iter().for_each(|record| record.lock().failures += 1);
    }

    /// Writes the series as they stand now.
    pub fn write(&self, page: &mut Page) {
        let Some(record) = self.0.as_ref().map(|record| record.lock()) else { return };
        let [time_left, failures] = match record.purpose {
            Purpose::Client => [
                "kubelet_certificate_manager_client_ttl_seconds",
                "kubelet_certificate_manager_client_expiration_renew_errors",
            ],
            Purpose::Serving => {
                ["kubelet_certificate_manager_server_ttl_seconds", "kubelet_server_expiration_renew_errors"]
            }
        };
        let left = record.life.map_or(f64::INFINITY, |(_, end)| end.duration_since(Timestamp::now()).as_secs() as f64);
        page.family(time_left, Kind::Gauge, "Time until the certificate expires; infinite while there is none.")
            .sample(&[], left);
        page.family(failures, Kind::Counter, "Attempts at a new certificate that failed.").sample(&[], record.failures);
        if record.purpose == Purpose::Serving {
            let name = "kubelet_certificate_manager_server_rotation_seconds";
            page.family(name, Kind::Histogram, "The ages at which certificates were replaced.")
                .histogram(&[], &record.ages);
        }
    }
}
