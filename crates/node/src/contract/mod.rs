//! The tests that every backend must pass, for you to run on yours. They need the feature `contract`.
//!
//! A real node drives the backend against an API server in memory. No cluster is needed, and no port is opened.
//!
//! ```no_run
//! # async fn test(connect: fn() -> ferrolet_node::Backend) {
//! ferrolet_node::contract::Contract::new(async || connect()).check().await;
//! # }
//! ```
//!
//! **The node deletes every pod that the backend lists and the tests did not make.** Point the backend at a place that
//! holds nothing of value.

mod cases;
mod rig;

use std::time::Duration;

use ferrolet_backend::api::Container;
use futures_util::future::LocalBoxFuture;

use self::rig::Rig;
use crate::Backend;

/// What a [`Workload::Waits`] prints.
pub const GREETING: &str = "hello from the contract";

/// What a container of the tests is to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// Print [`GREETING`], and run until it is stopped.
    Waits,
    /// Run for about a second, and exit with this code.
    Exits(i32),
}

impl Workload {
    /// The workload as a `sh` command in the image `busybox`.
    pub fn in_shell(self) -> Container {
        let script = match self {
            Self::Waits => format!("echo {GREETING}; trap 'exit 0' TERM; while sleep 1; do :; done"),
            Self::Exits(code) => format!("sleep 1; exit {code}"),
        };
        let command = Some(vec!["sh".into(), "-c".into(), script]);
        Container { image: Some("busybox".into()), command, ..Container::default() }
    }
}

/// One run of the tests.
pub struct Contract<'a> {
    connect: Box<dyn Fn() -> LocalBoxFuture<'a, Backend> + 'a>,
    container: Box<dyn Fn(Workload) -> Container + 'a>,
    patience: Duration,
}

impl<'a> Contract<'a> {
    /// `connect` makes the backend as a starting agent would. It is called again for each restart, after the last
    /// backend has been dropped, and the new one must find the same pods.
    pub fn new<F: Future<Output = Backend> + 'a>(connect: impl Fn() -> F + 'a) -> Self {
        Self {
            connect: Box::new(move || Box::pin(connect())),
            container: Box::new(Workload::in_shell),
            patience: Duration::from_mins(1),
        }
    }

    /// Says how the backend is asked for each workload, in place of [`Workload::in_shell`].
    #[must_use]
    pub fn containers(self, container: impl Fn(Workload) -> Container + 'a) -> Self {
        Self { container: Box::new(container), ..self }
    }

    /// How long any one step may take, such as a pod's start. The default is a minute.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Runs the tests in turn, and stops at the first promise that the backend breaks.
    pub async fn run(self) -> Result<(), Breach> {
        let mut rig = Rig::new(self).await;
        for (promise, case) in cases::ALL {
            let outcome = case(&mut rig).await;
            // Also after a breach, so as to leave nothing behind.
            outcome.and(rig.delete_all().await).map_err(|detail| Breach { promise, detail })?;
        }
        Ok(())
    }

    /// [`run`](Self::run), for the body of a test.
    ///
    /// # Panics
    /// At the first breach.
    pub async fn check(self) {
        if let Err(breach) = self.run().await {
            panic!("{breach}");
        }
    }
}

/// A promise that a backend does not keep.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the backend breaks the promise that {promise}: {detail}")]
pub struct Breach {
    /// What every backend does.
    pub promise: &'static str,
    /// What happened instead.
    pub detail: String,
}
