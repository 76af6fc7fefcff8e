//! Running pods: their sources, the runtime, images, logs and what is left behind.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ferrolet_formats::Quantity;

use super::Rate;
use super::node::parse_ips;
use crate::ConfigError;
use crate::values::Values;

/// Where static pods come from.
#[derive(Clone, Debug, PartialEq)]
pub struct StaticPods {
    /// A manifest, or a directory of them.
    pub path: Option<PathBuf>,
    /// How often the path is read again with no sign of a change.
    pub path_period: Duration,
    /// An http or https URL that serves manifests.
    pub url: Option<String>,
    /// Headers to send to the URL.
    pub url_headers: Headers,
    /// How often the URL is fetched.
    pub url_period: Duration,
}

/// HTTP headers as names and values. The values may be credentials, so `Debug` leaves them out.
#[derive(Clone, PartialEq, Eq)]
pub struct Headers(pub Vec<(String, String)>);

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

/// The endpoint of the built-in runtime.
const BUILTIN: &str = "builtin";

/// The container runtime.
#[derive(Clone, Debug, PartialEq)]
pub struct Runtime {
    /// Where it is.
    pub endpoint: Endpoint,
    /// The limit on each call, other than pulls and streams.
    pub request_timeout: Duration,
}

/// Where the container runtime is.
#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    /// In the agent itself.
    Builtin,
    /// Behind Unix sockets.
    Sockets {
        /// The runtime service's.
        runtime: PathBuf,
        /// The image service's, which is usually the same.
        images: PathBuf,
    },
}

/// What every pod is given.
#[derive(Clone, Debug, PartialEq)]
pub struct Pods {
    /// How often each pod is checked with no cause.
    pub sync_period: Duration,
    /// The cluster's name servers.
    pub cluster_dns: Vec<IpAddr>,
    /// The cluster's DNS domain.
    pub cluster_domain: Option<String>,
    /// The host's resolver file, on which pods' are based.
    pub resolv_conf: Option<PathBuf>,
    /// The pods' address ranges, with commas between, until the Node object gives them.
    pub cidr: Option<String>,
    /// Give the runtime's default seccomp profile to pods that name none.
    pub seccomp_default: bool,
    /// Further sysctls that pods may set; a name may end in `*`.
    pub allowed_unsafe_sysctls: Vec<String>,
    /// The IDs in each pod's user namespace.
    pub user_namespace_ids: u32,
}

/// Pulling images.
#[derive(Clone, Debug, PartialEq)]
pub struct Pulls {
    /// The most pulls at once; `None` for no limit.
    pub max_parallel: Option<u32>,
    /// The limit on starting pulls, if any.
    pub rate: Option<Rate>,
    /// The `CredentialProviderConfig` and the directory of its programs.
    pub credential_providers: Option<(PathBuf, PathBuf)>,
}

/// When images are removed.
#[derive(Clone, Debug, PartialEq)]
pub struct Garbage {
    /// The disk usage at which unused images are removed; 100 for never.
    pub image_high_percent: u32,
    /// The disk usage at which that stops.
    pub image_low_percent: u32,
    /// How long a new image is spared.
    pub image_min_age: Duration,
    /// How long an unused image is kept; `None` for no limit.
    pub image_max_age: Option<Duration>,
}

/// Containers' log files.
#[derive(Clone, Debug, PartialEq)]
pub struct ContainerLogs {
    /// Where they are written.
    pub directory: PathBuf,
    /// The size at which one is rotated; `None` for never.
    pub max_bytes: Option<u64>,
    /// How many are kept for each container; at least 2.
    pub max_files: u32,
    /// The longest time between checks of a log's size.
    pub monitor_period: Duration,
}

impl StaticPods {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let url: Option<String> = values.take("staticPodURL")?;
        url.as_deref().map(check_url).transpose().map_err(|cause| values.invalid("staticPodURL", cause))?;
        let mut headers = Vec::new();
        for (name, list) in values.take::<BTreeMap<String, Vec<String>>>("staticPodURLHeader")? {
            headers.extend(list.into_iter().map(|value| (name.clone(), value)));
        }
        Ok(Self {
            path: values.path("staticPodPath")?,
            path_period: values.duration("fileCheckFrequency")?,
            url,
            url_headers: Headers(headers),
            url_period: values.duration("httpCheckFrequency")?,
        })
    }
}

fn check_url(url: &str) -> Result<(), &'static str> {
    match url.split_once("://") {
        Some(("http" | "https", rest)) if rest.split('/').take(1).any(|authority| authority.contains('@')) => {
            Err("a URL is not kept secret, so give the credential in an Authorization header (staticPodURLHeader)")
        }
        Some(("http" | "https", _)) => Ok(()),
        _ => Err("must start with http:// or https://"),
    }
}

impl Runtime {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let runtime = values.socket("containerRuntimeEndpoint")?;
        let runtime = runtime.ok_or_else(|| values.invalid("containerRuntimeEndpoint", "must not be empty"))?;
        let images = values.socket("imageServiceEndpoint")?.unwrap_or_else(|| runtime.clone());
        let endpoint = match [&runtime, &images].map(|socket| socket.as_os_str() == BUILTIN) {
            [true, true] => Endpoint::Builtin,
            [false, false] => Endpoint::Sockets { runtime, images },
            _ => return Err(values.invalid("imageServiceEndpoint", "the built-in runtime uses only its own images")),
        };
        Ok(Self { endpoint, request_timeout: values.duration("runtimeRequestTimeout")? })
    }
}

impl Values {
    /// An endpoint, which like the kubelet's may leave out `unix://`.
    fn socket(&mut self, name: &'static str) -> Result<Option<PathBuf>, ConfigError> {
        let Some(endpoint) = self.take::<Option<String>>(name)? else { return Ok(None) };
        let path = PathBuf::from(endpoint.strip_prefix("unix://").unwrap_or(&endpoint));
        if path.is_relative() && endpoint != BUILTIN {
            return Err(self.invalid(name, format!("expected unix:///path/to/socket or {BUILTIN}, not {endpoint:?}")));
        }
        Ok(Some(path))
    }
}

impl Pods {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let dns: Vec<String> = values.take("clusterDNS")?;
        let pods = Self {
            sync_period: values.duration("syncFrequency")?,
            cluster_dns: parse_ips(dns.iter().map(String::as_str)).map_err(|e| values.invalid("clusterDNS", e))?,
            cluster_domain: values.take("clusterDomain")?,
            resolv_conf: values.path("resolvConf")?,
            cidr: values.take("podCIDR")?,
            seccomp_default: values.take("seccompDefault")?,
            allowed_unsafe_sysctls: values.take("allowedUnsafeSysctls")?,
            user_namespace_ids: values.take("userNamespaces.idsPerPod")?,
        };
        if !pods.user_namespace_ids.is_multiple_of(65536) {
            return Err(values.invalid("userNamespaces.idsPerPod", "must be a multiple of 65536"));
        }
        if let Some(range) = pods.cidr.iter().flat_map(|ranges| ranges.split(',')).find(|range| !is_cidr(range)) {
            return Err(values.invalid("podCIDR", format!("{range:?} is not a range such as 10.244.0.0/24")));
        }
        Ok(pods)
    }
}

fn is_cidr(range: &str) -> bool {
    let Some((ip, bits)) = range.split_once('/') else { return false };
    matches!((ip.parse(), bits.parse::<u8>()), (Ok(IpAddr::V4(_)), Ok(..=32)) | (Ok(IpAddr::V6(_)), Ok(..=128)))
}

impl Pulls {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let max_parallel = match (values.take("serializeImagePulls")?, values.take("maxParallelImagePulls")?) {
            (true, Some(2..)) => {
                return Err(values.invalid("maxParallelImagePulls", "needs serializeImagePulls to be false"));
            }
            (true, _) => Some(1),
            (false, limit) => limit,
        };
        let rate = match (values.take("registryPullQPS")?, values.take("registryBurst")?) {
            (0, _) => None,
            (_, 0) => return Err(values.invalid("registryBurst", "0 would allow no pull at all")),
            (per_second, burst) => Some(Rate { per_second, burst }),
        };
        let providers = values.path_pair(["image-credential-provider-config", "image-credential-provider-bin-dir"])?;
        Ok(Self { max_parallel, rate, credential_providers: providers })
    }
}

impl Garbage {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        let garbage = Self {
            image_high_percent: values.take("imageGCHighThresholdPercent")?,
            image_low_percent: values.take("imageGCLowThresholdPercent")?,
            image_min_age: values.duration("imageMinimumGCAge")?,
            image_max_age: Some(values.duration("imageMaximumGCAge")?).filter(|age| !age.is_zero()),
        };
        let (low, high) = (garbage.image_low_percent, garbage.image_high_percent);
        if low >= high {
            let cause = format!("the low threshold ({low}) must be below the high one ({high})");
            return Err(values.conflict(["imageGCLowThresholdPercent", "imageGCHighThresholdPercent"], &cause));
        }
        if garbage.image_max_age.is_some_and(|age| age <= garbage.image_min_age) {
            return Err(values.invalid("imageMaximumGCAge", "must be longer than imageMinimumGCAge"));
        }
        Ok(garbage)
    }
}

impl ContainerLogs {
    pub(super) fn take(values: &mut Values) -> Result<Self, ConfigError> {
        Ok(Self {
            directory: values.required_path("podLogsDir")?,
            max_bytes: u64::try_from(values.take::<Quantity>("containerLogMaxSize")?.value()).ok(),
            max_files: values.take("containerLogMaxFiles")?,
            monitor_period: values.duration("containerLogMonitorInterval")?,
        })
    }
}
