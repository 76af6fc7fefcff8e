//! When the last graceful shutdown began and ended. The times outlast the reboot in the kubelet's own file, for `/metrics`.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use ferrolet_backend::Timestamp;
use ferrolet_formats::prometheus::{Kind, Page};
use ferrolet_node::storage::{blocking, if_present, replace_file};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// An absent time is Go's zero time in the file.
const NEVER: Timestamp = Timestamp::constant(-62_135_596_800, 0);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Times {
    start_time: Timestamp,
    end_time: Timestamp,
}

#[derive(Clone)]
pub struct Record {
    path: PathBuf,
    times: Arc<Mutex<Times>>,
}

impl Record {
    /// It blocks.
    pub fn read(root_dir: &Path) -> Self {
        let path = root_dir.join("graceful_node_shutdown_state");
        let read = || anyhow::Ok(if_present(fs::read(&path))?.map(|text| serde_json::from_slice(&text)).transpose()?);
        let times = read().unwrap_or_else(|error| {
            tracing::warn!(%error, path = %path.display(), "the times of the last shutdown are lost");
            None
        });
        Self { path, times: Arc::new(Mutex::new(times.unwrap_or(Times { start_time: NEVER, end_time: NEVER }))) }
    }

    /// Notes the times around `work`, which does not wait for the disk.
    pub async fn around(&self, work: impl Future<Output = ()>) {
        let start_time = Timestamp::now();
        tokio::join!(self.store(Times { start_time, end_time: NEVER }), work);
        self.store(Times { start_time, end_time: Timestamp::now() }).await;
    }

    async fn store(&self, times: Times) {
        *self.times.lock() = times;
        let path = self.path.clone();
        let stored = blocking(move || anyhow::Ok(replace_file(&path, &serde_json::to_vec(&times)?, 0o644)?)).await;
        if let Err(error) = stored {
            tracing::warn!(%error, "cannot store the times of the shutdown");
        }
    }

    pub fn write_metrics(&self, page: &mut Page) {
        let Times { start_time, end_time } = *self.times.lock();
        for (name, help, time) in [
            ("kubelet_graceful_shutdown_start_time_seconds", "When the last shutdown began, in Unix time.", start_time),
            ("kubelet_graceful_shutdown_end_time_seconds", "When its pods had stopped, in Unix time.", end_time),
        ] {
            page.family(name, Kind::Gauge, help).sample(&[], time.as_second().max(0).unsigned_abs());
        }
    }
}
