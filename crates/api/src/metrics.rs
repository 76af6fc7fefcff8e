//! The `rest_client_*` series.

use std::{collections::BTreeMap, time::Duration};

use ferrolet_formats::prometheus::{Histogram, Kind, Page};
use http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;

const BOUNDS: &[f64] = &[0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];

/// A client's attempts, by method.
#[derive(Default)]
pub(crate) struct Requests(Vec<Tally>);

struct Tally {
    method: Method,
    /// By the reply's code, if there was a reply.
    counts: BTreeMap<Option<StatusCode>, u64>,
    durations: Histogram,
}

impl Requests {
    fn count(&mut self, method: &Method, code: Option<StatusCode>, took: Duration) {
        let index = self.0.iter().position(|tally| tally.method == method).unwrap_or_else(|| {
            self.0.push(Tally { method: method.clone(), counts: BTreeMap::new(), durations: Histogram::new(BOUNDS) });
            self.0.len() - 1
        });
        *self.0[index].counts.entry(code).or_default() += 1;
        self.0[index].durations.observe(took.as_secs_f64());
    }

    pub fn write(&self, page: &mut Page) {
        let mut family = page.family("rest_client_requests_total", Kind::Counter, "Requests to the API server.");
        for Tally { method, counts, .. } in &self.0 {
            for (code, count) in counts {
                let code = code.as_ref().map_or("<error>", StatusCode::as_str);
                family.sample(&[("code", code), ("method", method.as_str())], *count);
            }
        }
        let help = "How long the API server took to begin its reply.";
        let mut family = page.family("rest_client_request_duration_seconds", Kind::Histogram, help);
        for Tally { method, durations, .. } in &self.0 {
            family.histogram(&[("verb", method.as_str())], durations);
        }
    }
}

/// One request. Dropped without a code, as at its deadline, it counts as an error.
pub(crate) struct Attempt<'a> {
    pub code: Option<StatusCode>,
    requests: &'a Mutex<Requests>,
    method: Method,
    begun: Instant,
}

impl<'a> Attempt<'a> {
    pub fn begin(requests: &'a Mutex<Requests>, method: Method) -> Self {
        Self { code: None, requests, method, begun: Instant::now() }
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.requests.lock().count(&self.method, self.code, self.begun.elapsed());
    }
}
