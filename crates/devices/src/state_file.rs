//! A file that follows state in memory.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    path::PathBuf,
    sync::Arc,
};

use ferrolet_storage::{During, Result, blocking, replace_file};
use tokio::sync::Mutex;

pub(crate) struct StateFile {
    path: PathBuf,
    /// A hash of what was last written. The lock keeps writes in order.
    written: Arc<Mutex<Option<u64>>>,
}

impl StateFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, written: Arc::default() }
    }

    /// Returns once the file holds the present state. One write serves all who waited for the one before.
    pub async fn save(&self, encode: &(dyn Fn() -> serde_json::Result<Vec<u8>> + Sync)) -> Result<()> {
        let (mut written, path) = (self.written.clone().lock_owned().await, self.path.clone());
        let content = encode().map_err(io::Error::from).during("write", &path)?;
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&content);
        if *written == Some(hash) {
            return Ok(());
        }
        blocking(move || {
            let outcome = replace_file(&path, &content, 0o600);
            *written = outcome.is_ok().then_some(hash);
            outcome
        })
        .await
    }
}
