//! A value that follows the files it is made from. They are looked at when the value is used, so nothing ticks.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ferrolet_backend::error_chain;
use ferrolet_storage::{During, blocking};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::ServerError;

/// How long a look at the files is good for.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// How long a client waits for a look before it is served with the old value.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(PartialEq, Eq)]
pub(super) struct File {
    pub path: PathBuf,
    pub content: Vec<u8>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self, ServerError> {
        Ok(Self { path: path.into(), content: std::fs::read(path).during("read", path)? })
    }

    pub fn problem(&self, problem: impl Display) -> ServerError {
        ServerError::Content { path: self.path.clone(), problem: problem.to_string() }
    }
}

/// Makes the value from the files, which come in the order of their paths.
type Parse<T> = Box<dyn Fn(&[File]) -> Result<T, ServerError> + Send>;

pub(crate) struct Reloaded<T> {
    value: Arc<Mutex<Arc<T>>>,
    /// Locked for the length of a look, so a disk that hangs holds one thread at most.
    source: Option<Arc<tokio::sync::Mutex<Source<T>>>>,
}

impl<T> Clone for Reloaded<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), source: self.source.clone() }
    }
}

struct Source<T> {
    files: Vec<File>,
    parse: Parse<T>,
    /// None until the files have been good once.
    looked: Option<Instant>,
    /// The last problem that was logged.
    problem: Option<String>,
}

impl<T: Send + Sync + 'static> Reloaded<T> {
    pub(super) fn fixed(value: T) -> Self {
        Self { value: Arc::new(Mutex::new(Arc::new(value))), source: None }
    }

    pub(super) async fn load(paths: Vec<PathBuf>, parse: Parse<T>) -> Result<Self, ServerError> {
        let files = blocking(move || paths.iter().map(|path| File::read(path)).collect::<Result<Vec<_>, _>>()).await?;
        let loaded = Self::fixed(parse(&files)?);
        let source = Source { files, parse, looked: Some(Instant::now()), problem: None };
        Ok(Self { source: Some(Arc::new(source.into())), ..loaded })
    }

    /// Stands for `meanwhile` until there is a good file at `path`.
    pub(super) fn awaited(meanwhile: T, path: &Path, parse: Parse<T>) -> Self {
        let files = vec![File { path: path.into(), content: Vec::new() }];
        let source = Source { files, parse, looked: None, problem: None };
        Self { source: Some(Arc::new(source.into())), ..Self::fixed(meanwhile) }
    }

    /// The value of the last files that were good.
    pub async fn current(&self) -> Arc<T> {
        // Whoever comes during a look waits for it too, since there may be no old value to be served with.
        if let Some(source) = self.source.clone()
            && let Ok(mut source) = timeout(PATIENCE, source.lock_owned()).await
            && source.looked.is_none_or(|looked| looked.elapsed() >= FRESH_FOR)
        {
            let value = self.value.clone();
            // A look that is late still takes effect.
            let _ = timeout(PATIENCE, tokio::task::spawn_blocking(move || source.refresh(&value))).await;
        }
        self.value.lock().clone()
    }
}

impl<T> Source<T> {
    fn refresh(&mut self, value: &Mutex<Arc<T>>) {
        let problem = self.reload(value).err().map(|error| error_chain(&error));
        if let Some(error) = problem.as_ref().filter(|_| problem != self.problem) {
            match self.looked {
                Some(_) => tracing::warn!(error, "keeping the certificates that were loaded before"),
                None => tracing::warn!(error, "refusing connections until there is a serving certificate"),
            }
        }
        if problem.is_none() || self.looked.is_some() {
            self.looked = Some(Instant::now());
        }
        self.problem = problem;
    }

    fn reload(&mut self, value: &Mutex<Arc<T>>) -> Result<(), ServerError> {
        let files = self.files.iter().map(|file| File::read(&file.path)).collect::<Result<Vec<_>, _>>()?;
        if files != self.files {
            let parsed = Arc::new((self.parse)(&files)?);
            *value.lock() = parsed;
            tracing::info!(path = %files[0].path.display(), "loaded changed certificates");
            self.files = files;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn follows_good_changes_and_outlives_bad_ones() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("number");
        std::fs::write(&path, "1").unwrap();
        let parse = |files: &[File]| {
            String::from_utf8_lossy(&files[0].content).parse::<u8>().map_err(|error| files[0].problem(error))
        };
        let number = Reloaded::load(vec![path.clone()], Box::new(parse)).await.unwrap();
        for (content, expected) in [(Some("2"), 2), (Some("half"), 2), (None, 2), (Some("3"), 3)] {
            content.map_or_else(|| std::fs::remove_file(&path), |content| std::fs::write(&path, content)).unwrap();
            tokio::time::advance(FRESH_FOR).await;
            assert_eq!(*number.current().await, expected);
        }
    }
}
