//! The provider as the node sees it.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions, TryLockError},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use ferrolet_backend::{
    ByteStream, Capabilities, ContainerId, ContainerRuntime, ContainerSpec, ContainerTarget, Duplex, Error, Feature,
    Health, HeldPod, LogOptions, NodeBackend, NodeDescription, Notifier, PodExt, PodFacts, PodRef, PodStorage, Result,
    RunOutcome, Stdio,
    api::Pod,
    async_trait,
    stats::{Detail, Summary},
};
use ferrolet_storage::{During, Owners, blocking, list_dir, logs, make_dirs};
use ferrolet_supervisor::{helper, streams, unreachable};
use parking_lot::Mutex;
use tokio::{net::TcpStream, task::JoinSet};

use crate::{
    Isolation, OpenError, ProcessSettings, admission, host,
    isolation::Users,
    prepare::{prepare, runs_dir},
    run::{Run, START_ERROR, State},
    runs::Runs,
    volumes,
};

/// Runs each container as a process of this host. Dropping it leaves the containers running.
pub struct ProcessRuntime {
    settings: Arc<ProcessSettings>,
    isolation: Isolation,
    users: Option<Arc<Users>>,
    storage: Arc<dyn PodStorage>,
    runs: Arc<Runs>,
    followers: Mutex<JoinSet<()>>,
    _locks: Vec<File>,
}

impl ProcessRuntime {
    /// Opens the state directory, and takes over the containers that an earlier agent left in it. The program must
    /// call [`helper_main`](crate::helper_main).
    pub async fn open(settings: ProcessSettings) -> Result<Self, OpenError> {
        let (settings, locks, found) = blocking(move || open_state(settings)).await?;
        let isolation = Isolation::detect(&settings).await?;
        let users = isolation.own_users.then(|| Arc::new(Users::new(&settings)));
        let owners =
            users.clone().map_or(Owners::Agent, |users| Owners::PerPod(Arc::new(move |pod| Ok(users.of(pod.uid())?))));
        let runtime = Self {
            storage: volumes::storage(&settings, owners),
            runs: Arc::new(Runs::new(&settings.state_dir)),
            settings: Arc::new(settings),
            followers: Mutex::default(),
            _locks: locks,
            isolation,
            users,
        };
        let found: Vec<_> = found.into_iter().map(|run| runtime.follow(run)).collect();
        for run in found {
            runtime.runs.settled(&run).await.map_err(OpenError::Adoption)?;
        }
        Ok(runtime)
    }

    /// What keeps pods apart on this host.
    pub fn isolation(&self) -> Isolation {
        self.isolation
    }

    fn follow(&self, run: Run) -> Arc<Run> {
        let (run, mut followers) = (Arc::new(run), self.followers.lock());
        while followers.try_join_next().is_some() {}
        followers.spawn(self.runs.add(run.clone()));
        run
    }

    fn running(&self, id: &ContainerId) -> Result<Arc<Run>> {
        let run = self.runs.get(id)?;
        if run.state.borrow().is_over() {
            return Err(Error::failed(format!("container {} is not running", run.record.container)));
        }
        Ok(run)
    }

    fn warn_of_fields_without_effect(&self, spec: &ContainerSpec) {
        let fields = admission::without_effect(&spec.sandbox.pod, &spec.container).join(", ");
        if let Some(notifier) = self.runs.notifier.get().filter(|_| !fields.is_empty()) {
            let message =
                format!("container {:?} is a host process, so these have no effect: {fields}", spec.container.name);
            notifier.warn(spec.sandbox.pod.uid(), "FieldsWithoutEffect", message);
        }
    }
}

/// Makes a directory this agent's alone, and its path absolute.
fn claim(dir: &mut PathBuf) -> Result<File, OpenError> {
    make_dirs(dir)?;
    *dir = dir.canonicalize().during("resolve", &*dir)?;
    fs::set_permissions(&*dir, Permissions::from_mode(0o700)).during("set the mode of", &*dir)?;
    let lock = File::open(&*dir).during("open", &*dir)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(OpenError::InUse(dir.clone())),
        Err(TryLockError::Error(error)) => Ok(Err(error).during("lock", &*dir)?),
    }
}

fn open_state(mut settings: ProcessSettings) -> Result<(ProcessSettings, Vec<File>, Vec<Run>), OpenError> {
    let dirs = [&mut settings.state_dir].into_iter().chain(&mut settings.secrets_dir);
    let locks = dirs.map(claim).collect::<Result<_, _>>()?;
    make_dirs(&runs_dir(&settings))?;
    let runs = runs_dir(&settings);
    let found = list_dir(&runs)?.iter().map(|id| Run::load(&runs, id)).collect::<Result<_, _>>()?;
    Ok((settings, locks, found))
}

#[async_trait]
impl NodeBackend for ProcessRuntime {
    async fn describe(&self) -> Result<NodeDescription> {
        let settings = self.settings.clone();
        Ok(blocking(move || host::describe(&settings)).await?)
    }

    fn capabilities(&self) -> Capabilities {
        let mut features = vec![Feature::ExecActions];
        if self.isolation.namespaces {
            features.extend([Feature::FileVolumes, Feature::EmptyDirVolumes]);
        }
        Capabilities { runtime_name: host::PROVIDER.into(), notifies: true, features, ..Capabilities::default() }
    }

    fn connect(&self, notifier: Notifier) {
        self.runs.notifier.get_or_init(|| notifier);
    }

    async fn ping(&self) -> Result<Health> {
        self.runs.supervisor.health().map(|()| Health::default())
    }

    async fn logs(&self, target: &ContainerTarget, options: &LogOptions) -> Result<ByteStream> {
        let run = self.runs.get(&target.id)?;
        Ok(logs::read(run.log(), options, async move { drop(run.until(State::is_over).await) }))
    }

    async fn exec(&self, target: &ContainerTarget, command: &[String], stdio: Stdio) -> Result<i32> {
        streams::exec(&*self.running(&target.id)?, command, stdio).await
    }

    async fn attach(&self, target: &ContainerTarget, stdio: Stdio) -> Result<()> {
        let run = self.running(&target.id)?;
        streams::attach(&self.runs.supervisor, &run.dir, run.record.input(), run.record.terminal, stdio).await
    }

    async fn port_forward(&self, pod: &Pod, port: u16) -> Result<Box<dyn Duplex>> {
        if !self.runs.all().iter().any(|run| *run.record.pod.uid == *pod.uid() && !run.state.borrow().is_over()) {
            return Err(Error::failed(format!("no container of pod {} is running", pod.to_ref())));
        }
        let loopback = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
        let connection = TcpStream::connect(&loopback.map(|address| SocketAddr::new(address, port))[..]).await;
        let connection =
            connection.map_err(|error| Error::failed(format!("cannot connect to port {port}: {error}")))?;
        connection.set_nodelay(true)?;
        Ok(Box::new(connection))
    }

    async fn stats(&self, pods: &[Arc<Pod>], detail: Detail) -> Result<Summary> {
        let mut runs = self.runs.all();
        runs.retain(|run| pods.iter().any(|pod| *pod.uid() == *run.record.pod.uid));
        Ok(blocking(move || host::summary(&runs, detail)).await?)
    }
}

#[async_trait]
impl ContainerRuntime for ProcessRuntime {
    async fn start(&self, spec: &ContainerSpec) -> Result<()> {
        if spec.attempt == 0 {
            self.warn_of_fields_without_effect(spec);
        }
        let program = helper::own_program()?;
        let (spec, settings, users, isolation) =
            (spec.clone(), self.settings.clone(), self.users.clone(), self.isolation);
        let (run, start) = blocking(move || {
            let user = users.map(|users| users.of(spec.sandbox.pod.uid())).transpose()?;
            prepare(&spec, &settings, user, isolation.namespaces)
        })
        .await?;
        // Whether or not an answer comes, only a look at the run tells what happened.
        let answer = self.runs.supervisor.start(start, program.as_fd()).await;
        match self.runs.settled(&self.follow(run)).await? {
            State::Ended(exit) if exit.reason == START_ERROR => Err(Error::failed(exit.message)),
            State::Absent => {
                Err(answer.map_or_else(unreachable, |()| Error::failed("the start could not be recorded")))
            }
            _ => Ok(()),
        }
    }

    async fn stop(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        self.runs.stop(&*self.runs.get(id)?, grace).await
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        let run = self.runs.get(id)?;
        if !self.runs.settled(&run).await?.is_over() {
            return Err(Error::failed(format!("container {id} is still running")));
        }
        self.runs.erase(run).await
    }

    async fn resume(&self, id: &ContainerId) -> Result<()> {
        self.runs.settled(&*self.runs.get(id)?).await.map(drop)
    }

    async fn observe(&self, pod: &PodRef) -> Result<PodFacts> {
        let runs = self.runs.all().into_iter().filter(|run| run.record.pod.uid == pod.uid);
        Ok(runs.map(|run| run.facts()).collect::<Vec<_>>().into())
    }

    async fn pods(&self) -> Result<Vec<HeldPod>> {
        let mut pods = BTreeMap::new();
        for run in self.runs.all() {
            let pod = &run.record.pod;
            let held =
                pods.entry(pod.uid.clone()).or_insert_with(|| HeldPod { pod: pod.clone(), ..HeldPod::default() });
            held.running |= !run.state.borrow().is_over();
        }
        Ok(pods.into_values().collect())
    }

    fn storage(&self) -> Option<Arc<dyn PodStorage>> {
        Some(self.storage.clone())
    }

    fn admit(&self, pod: &Pod) -> Result<()> {
        admission::admit(pod, &self.settings)
    }

    async fn run(&self, id: &ContainerId, command: &[String], timeout: Option<Duration>) -> Result<RunOutcome> {
        streams::capture(&*self.running(id)?, command, timeout).await
    }
}
