//! Calls that go wrong on request.

use std::{future::pending, time::Duration};

use ferrolet_backend::{Error, PodUid, Result};

use crate::SimRuntime;

pub(crate) type FaultHook = Box<dyn FnMut(&Call) -> Fault + Send>;

/// A call that is about to be served.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Call {
    /// What is asked.
    pub op: Op,
    /// The pod; empty for a call about the node.
    pub pod: PodUid,
    /// The name of the container, volume or image; empty if there is none.
    pub name: String,
}

/// The kinds of call. Most bear the name of their method.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "the methods are documented where they are declared")]
pub enum Op {
    Describe,
    Ping,
    Pods,
    Observe,
    Prepare,
    Release,
    Forget,
    CreateSandbox,
    StopSandbox,
    RemoveSandbox,
    Image,
    Pull,
    /// The first half of `start`.
    CreateContainer,
    /// The second half of `start`, and `resume`.
    StartContainer,
    Stop,
    Remove,
    Run,
    Probe,
    Resize,
    Logs,
    SetUp,
    Mounts,
    TearDown,
    /// The storage's `remove`.
    RemoveStored,
    /// The storage's `pods`.
    StoredPods,
}

/// What becomes of a call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    /// Nothing goes wrong.
    Serve,
    /// It is served late.
    Delay(Duration),
    /// It fails with this error, and has no effect.
    Fail(Error),
    /// It has its effect, and then fails with [`Error::Unavailable`].
    LoseReply,
    /// It has no effect, and never returns.
    HangBefore,
    /// It has its effect, and never returns.
    HangAfter,
}

impl SimRuntime {
    /// Lets `hook` decide the fate of each call from now on. It may use every other control.
    pub fn set_faults(&self, hook: impl FnMut(&Call) -> Fault + Send + 'static) {
        *self.0.faults.lock() = Some(Box::new(hook));
    }

    /// Serves every call from now on.
    pub fn clear_faults(&self) {
        *self.0.faults.lock() = None;
    }

    pub(crate) async fn serve<T>(
        &self,
        (op, pod, name): (Op, &str, &str),
        effect: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let decide = |hook: &mut FaultHook| hook(&Call { op, pod: pod.into(), name: name.into() });
        let fault = self.0.faults.lock().as_mut().map_or(Fault::Serve, decide);
        match &fault {
            Fault::Delay(delay) => tokio::time::sleep(*delay).await,
            Fault::Fail(error) => return Err(error.clone()),
            Fault::HangBefore => return pending().await,
            Fault::Serve | Fault::LoseReply | Fault::HangAfter => {}
        }
        let reply = effect.await;
        match fault {
            Fault::LoseReply => Err(Error::Unavailable(format!("the reply to {op:?} was lost"))),
            Fault::HangAfter => pending().await,
            _ => reply,
        }
    }
}
