//! The honoured settings as plain types, with the checks that span more than one value.

mod cgroups;
mod eviction;
mod managers;
mod node;
mod pods;
mod server;
mod shutdown;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use ferrolet_formats::GoDuration;

pub use self::cgroups::*;
pub use self::eviction::*;
pub use self::managers::*;
pub use self::node::*;
pub use self::pods::*;
pub use self::server::*;
use crate::ConfigError;
use crate::values::Values;

/// Everything that a kubelet's flags and files say about a node. Paths are absolute.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Where volumes and state are kept.
    pub root_dir: PathBuf,
    /// The agent's own process.
    pub process: Process,
    /// The connection to the API server.
    pub api: Api,
    /// The Node object.
    pub node: Node,
    /// The HTTPS, read-only and health ports.
    pub server: Server,
    /// Where static pods come from.
    pub static_pods: StaticPods,
    /// The container runtime.
    pub runtime: Runtime,
    /// What every pod is given.
    pub pods: Pods,
    /// Pulling images.
    pub pulls: Pulls,
    /// Cgroups, reservations and swap.
    pub cgroups: Cgroups,
    /// Exclusive CPUs, pinned memory and NUMA alignment.
    pub managers: Managers,
    /// When pods are evicted.
    pub eviction: Eviction,
    /// How long pods get to stop when the machine shuts down, by the priority at which each group begins. Empty for no
    /// graceful shutdown.
    pub shutdown_periods: BTreeMap<i32, Duration>,
    /// When images are removed.
    pub garbage: Garbage,
    /// Containers' log files.
    pub container_logs: ContainerLogs,
    /// The defaulted `KubeletConfiguration` as JSON, for `/configz`.
    pub configz: String,
}

/// The agent's own process.
#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    /// A file to lock before starting.
    pub lock_file: Option<PathBuf>,
    /// Exit when another process opens the lock file.
    pub exit_on_lock_contention: bool,
    /// The value for `/proc/self/oom_score_adj`.
    pub oom_score_adj: i32,
    /// The limit on open files to ask for.
    pub max_open_files: u64,
    /// Refuse to start if kernel settings differ from what a node needs, instead of changing them.
    pub protect_kernel_defaults: bool,
    /// Keep the kubelet's chains in iptables.
    pub iptables_chains: bool,
    /// How log lines are written.
    pub log_format: LogFormat,
    /// As klog's `-v`: 0 is the least.
    pub verbosity: u32,
}

/// How the agent's own log lines are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    /// For people.
    Text,
    /// One object a line.
    Json,
}

/// The connection to the API server.
#[derive(Clone, Debug, PartialEq)]
pub struct Api {
    /// Without one the node is standalone, and runs only static pods.
    pub kubeconfig: Option<PathBuf>,
    /// Credentials for requesting a client certificate.
    pub bootstrap_kubeconfig: Option<PathBuf>,
    /// Request a new client certificate as each nears its end.
    pub rotate_certificates: bool,
    /// The limit on calls other than events.
    pub calls: Rate,
    /// The limit on events.
    pub events: Rate,
}

/// A token bucket. Neither figure is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// The sustained rate.
    pub per_second: u32,
    /// The bucket's size.
    pub burst: u32,
}

impl Settings {
    pub(crate) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let configz = values.configz();
        let mut cgroups = Cgroups::take(values)?;
        let settings = Self {
            configz,
            root_dir: values.required_path("root-dir")?,
            process: Process::take(values)?,
            api: Api {
                kubeconfig: values.path("kubeconfig")?,
                bootstrap_kubeconfig: values.path("bootstrap-kubeconfig")?,
                rotate_certificates: values.take("rotateCertificates")?,
                calls: Rate::of_client(values.take("kubeAPIQPS")?, values.take("kubeAPIBurst")?),
                events: Rate::of_client(values.take("eventRecordQPS")?, values.take("eventBurst")?),
            },
            node: Node::take(values)?,
            server: Server::take(values)?,
            static_pods: StaticPods::take(values)?,
            runtime: Runtime::take(values)?,
            pods: Pods::take(values)?,
            pulls: Pulls::take(values)?,
            managers: Managers::take(values, &mut cgroups)?,
            cgroups,
            eviction: Eviction::take(values)?,
            shutdown_periods: shutdown::take(values)?,
            garbage: Garbage::take(values)?,
            container_logs: ContainerLogs::take(values)?,
        };
        if settings.api.kubeconfig.is_none() && settings.api.bootstrap_kubeconfig.is_some() {
            return Err(values.invalid("bootstrap-kubeconfig", "needs --kubeconfig, the file to write"));
        }
        if settings.api.kubeconfig.is_none() && settings.server.tls.request_certificate {
            return Err(values.invalid("serverTLSBootstrap", "needs --kubeconfig"));
        }
        Ok(settings)
    }
}

impl Process {
    fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let process = Self {
            lock_file: values.path("lock-file")?,
            exit_on_lock_contention: values.take("exit-on-lock-contention")?,
            oom_score_adj: values.take("oomScoreAdj")?,
            max_open_files: values.take("maxOpenFiles")?,
            protect_kernel_defaults: values.take("protectKernelDefaults")?,
            iptables_chains: values.take("makeIPTablesUtilChains")?,
            log_format: values.take("logging.format")?,
            verbosity: values.take("logging.verbosity")?,
        };
        if process.exit_on_lock_contention && process.lock_file.is_none() {
            return Err(values.invalid("exit-on-lock-contention", "needs --lock-file"));
        }
        Ok(process)
    }
}

impl Rate {
    /// client-go takes a zero for its own default.
    fn of_client(per_second: u32, burst: u32) -> Self {
        Self { per_second: if per_second == 0 { 5 } else { per_second }, burst: if burst == 0 { 10 } else { burst } }
    }
}

/// Readers for the types that several parts share.
impl Values {
    fn duration(&mut self, name: &'static str) -> Result<Duration, ConfigError> {
        self.take::<GoDuration>(name).map(|duration| duration.0)
    }

    fn path(&mut self, name: &'static str) -> Result<Option<PathBuf>, ConfigError> {
        let path = self.take::<Option<String>>(name)?;
        path.map(std::path::absolute).transpose().map_err(|error| self.invalid(name, error))
    }

    fn required_path(&mut self, name: &'static str) -> Result<PathBuf, ConfigError> {
        self.path(name)?.ok_or_else(|| self.invalid(name, "must not be empty"))
    }

    /// Two paths that are given together or not at all.
    fn path_pair(&mut self, names: [&'static str; 2]) -> Result<Option<(PathBuf, PathBuf)>, ConfigError> {
        match (self.path(names[0])?, self.path(names[1])?) {
            (Some(_), None) => Err(self.invalid(names[0], format!("needs {} too", names[1]))),
            (None, Some(_)) => Err(self.invalid(names[1], format!("needs {} too", names[0]))),
            (first, second) => Ok(first.zip(second)),
        }
    }

    /// A number whose negative values mean "no limit".
    fn limit(&mut self, name: &'static str) -> Result<Option<u32>, ConfigError> {
        Ok(u32::try_from(self.take::<i64>(name)?).ok())
    }

    /// A map of text, with each entry read by `read`.
    fn entries<K: Ord, V>(
        &mut self,
        name: &'static str,
        read: impl Fn(&str, &str) -> Result<(K, V), String>,
    ) -> Result<BTreeMap<K, V>, ConfigError> {
        let entries = self.take::<BTreeMap<String, String>>(name)?;
        entries.iter().map(|(key, text)| read(key, text).map_err(|cause| self.invalid_key(name, key, cause))).collect()
    }
}
