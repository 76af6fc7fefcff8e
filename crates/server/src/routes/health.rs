//! `/healthz`, and the same checks as metrics.

use std::fmt::Write;

use ferrolet_formats::prometheus::{Kind, Page};

use super::{Request, Routes};
use crate::reply::{Answer, Reply, TEXT};

impl Routes {
    /// An answer is itself the proof of `ping`, and of `log`, since logging does not buffer.
    fn checks(&self) -> [(&'static str, Result<(), String>); 3] {
        [("ping", Ok(())), ("log", Ok(())), ("syncloop", self.directory.health())]
    }

    pub(super) fn health(&self, check: &[&str], request: Request) -> Answer {
        if !check.is_empty() {
            let (_, result) =
                self.checks().into_iter().find(|(name, _)| check == [*name]).ok_or_else(Reply::not_found)?;
            result.map_err(|reason| Reply::internal(format!("internal server error: {reason}\n")))?;
            return Ok(Reply::whole(TEXT, "ok"));
        }
        let (mut report, mut failed) = (String::new(), false);
        for (name, result) in self.checks() {
            let _ = match result {
                _ if request.query.all("exclude").any(|other| other == name) => {
                    writeln!(report, "[+]{name} excluded: ok")
                }
                Ok(()) => writeln!(report, "[+]{name} ok"),
                Err(reason) => {
                    tracing::warn!(check = name, reason, "a health check failed");
                    failed = true;
                    writeln!(report, "[-]{name} failed: reason withheld")
                }
            };
        }
        if failed {
            return Err(Reply::internal(report + "healthz check failed\n"));
        }
        let verbose = request.query.get("verbose").is_some();
        Ok(Reply::whole(TEXT, if verbose { report + "healthz check passed\n" } else { "ok".into() }))
    }

    pub(super) fn health_metrics(&self) -> String {
        let mut page = Page::default();
        let mut family = page.family("kubernetes_healthcheck", Kind::Gauge, "Whether a health check passes.");
        for (name, result) in self.checks() {
            family.sample(&[("name", name), ("type", "healthz")], u64::from(result.is_ok()));
        }
        page.finish()
    }
}
