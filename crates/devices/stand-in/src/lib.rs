//! A device plugin and a DRA driver for tests, on real sockets. Each has a thread of its own. Dropping one is a crash:
//! its connections close, and its socket stays.

mod device_plugin;
mod dra_driver;

use std::{
    fs,
    future::{pending, ready},
    io,
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

pub use device_plugin::DevicePlugin;
pub use dra_driver::DraDriver;
pub use ferrolet_devices::api::pod_resources;
use ferrolet_grpc::{Call, Router, Socket, Status};
use ferrolet_plugins::api::{Empty, InfoRequest, PluginInfo, RegistrationStatus};
use parking_lot::Mutex;
use tokio::{
    net::UnixListener,
    runtime::{Builder, Runtime},
    sync::{oneshot, watch},
};

/// How a stand-in answers the calls that allocate, prepare or unprepare.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Conduct {
    /// As it should.
    #[default]
    Proper,
    /// Not until its conduct changes.
    Hangs,
    /// With an error that says `out of order`.
    Refuses,
    /// With an empty message.
    SaysNothing,
}

/// Steers a stand-in, and shows what it was asked. The stand-in ends with this.
pub struct Controls {
    desk: Arc<Desk>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

#[derive(Default)]
struct Desk {
    conduct: watch::Sender<Conduct>,
    calls: Mutex<Vec<String>>,
}

impl Controls {
    fn run(desk: Arc<Desk>, work: impl Future<Output = io::Result<()>> + Send + 'static) -> io::Result<Self> {
        let (runtime, (stop, stopped), notes) = (runtime()?, oneshot::channel(), desk.clone());
        let thread = thread::spawn(move || {
            runtime.spawn(async move { work.await.inspect_err(|error| notes.note(format!("failed: {error}"))) });
            runtime.block_on(stopped).ok();
        });
        Ok(Self { desk, running: Some((stop, thread)) })
    }

    /// Changes how it answers, also the calls that hang.
    pub fn set_conduct(&self, conduct: Conduct) {
        self.desk.conduct.send_replace(conduct);
    }

    /// The calls so far, each as a word and its arguments: `registered`, `allocate 0,1`, `unprepare claim`.
    pub fn calls(&self) -> Vec<String> {
        self.desk.calls.lock().clone()
    }

    /// How often it has had this call.
    pub fn count(&self, call: &str) -> usize {
        self.desk.calls.lock().iter().filter(|other| *other == call).count()
    }
}

impl Drop for Controls {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

impl Desk {
    fn note(&self, call: String) {
        self.calls.lock().push(call);
    }

    async fn answer<T: Default>(self: Arc<Self>, call: String, proper: T) -> Result<T, Status> {
        self.note(call);
        let conduct = self.conduct.subscribe().wait_for(|conduct| *conduct != Conduct::Hangs).await.map(|it| *it);
        match conduct {
            Ok(Conduct::Proper) => Ok(proper),
            Ok(Conduct::SaysNothing) => Ok(T::default()),
            Ok(Conduct::Refuses) => Err(Status::internal("out of order")),
            Ok(Conduct::Hangs) | Err(_) => pending().await,
        }
    }

    /// Adds the service by which a socket in `plugins_registry` says what it is.
    fn introduce(self: &Arc<Self>, router: Router, kind: &str, name: &str, version: &str) -> Router {
        let (desk, supported_versions) = (self.clone(), vec![version.into()]);
        let info = PluginInfo { r#type: kind.into(), name: name.into(), endpoint: String::new(), supported_versions };
        router.unary(move |_: InfoRequest| ready(Ok(info.clone()))).unary(move |status: RegistrationStatus| {
            desk.note(if status.plugin_registered { "registered".into() } else { format!("refused {}", status.error) });
            ready(Ok(Empty {}))
        })
    }
}

/// Makes one call, as a monitoring agent does on the pod-resources socket. It blocks.
pub fn call<C: Call>(socket: &Path, request: C) -> io::Result<C::Answer> {
    let socket = Socket::new(&socket.to_string_lossy());
    runtime()?.block_on(async { socket.call(request, Duration::from_secs(60)).await }).map_err(io::Error::other)
}

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

fn bind(socket: &Path) -> io::Result<UnixListener> {
    fs::remove_file(socket).ok();
    socket.parent().map_or(Ok(()), fs::create_dir_all)?;
    UnixListener::bind(socket)
}
