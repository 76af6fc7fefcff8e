//! Single attempts at a container's probes and lifecycle hooks, with the kubelet's verdicts and wording.
//!
//! Nothing here schedules, counts or retries, and every future may be dropped.

mod exchange;
mod exec;
mod grpc;
mod http_get;
mod socket;
mod tls;
mod url;

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ferrolet_backend::{
    ContainerId, ContainerRuntime, Error, OrEmpty, ProbeKind,
    api::{Container, LifecycleHandler, Probe},
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use self::socket::Endpoint;
pub use self::socket::accepts;

const PROBE_AGENT: &str = "kube-probe/1.34";
const HOOK_AGENT: &str = "kube-lifecycle/1.34";
/// The most that is kept of a command's output or a reply's body.
const MAX_OUTPUT: usize = 10 << 10;

/// The run of a container that a probe or hook is aimed at.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// Runs commands in it.
    pub runtime: &'a dyn ContainerRuntime,
    /// The run.
    pub id: &'a ContainerId,
    /// The container as the pod declares it.
    pub container: &'a Container,
    /// The pod's primary address.
    pub pod_ip: Option<IpAddr>,
    /// The runtime answers probes itself ([`Capabilities::probes`](ferrolet_backend::Capabilities::probes)).
    pub delegated: bool,
}

/// How one attempt at a probe went.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    /// It passed.
    Passed,
    /// It passed, with something that the pod's owner should know.
    Warning(String),
    /// The container failed it.
    Failed(String),
    /// It could not be made, which says nothing about the container.
    Error(String),
}

/// Why an attempt ended early, and whose fault that is.
#[derive(Debug)]
enum Fault {
    Container(String),
    Node(String),
}

impl Fault {
    fn reworded(self, reword: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Container(message) => Self::Container(reword(message)),
            Self::Node(message) => Self::Node(reword(message)),
        }
    }
}

impl Target<'_> {
    fn endpoint(&self, host: Option<&str>, port: &IntOrString) -> Result<Endpoint, Fault> {
        let number = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => {
                let named = self.container.ports.or_empty().iter().find(|port| port.name.as_ref() == Some(name));
                let number = named.map(|port| port.container_port).or(name.parse().ok());
                number.ok_or_else(|| Fault::Node(format!("port {name:?} not found")))?
            }
        };
        let port = u16::try_from(number).ok().filter(|port| *port > 0);
        let host = host.filter(|host| !host.is_empty()).map(str::to_owned).or(self.pod_ip.map(|ip| ip.to_string()));
        Ok(Endpoint {
            port: port.ok_or_else(|| Fault::Node(format!("invalid port number: {number}")))?,
            host: host.ok_or_else(|| Fault::Node("the pod has no IP address".into()))?,
        })
    }

    fn probed_endpoint(&self, probe: &Probe) -> Result<Endpoint, Fault> {
        match probe {
            Probe { http_get: Some(action), .. } => self.endpoint(action.host.as_deref(), &action.port),
            Probe { tcp_socket: Some(action), .. } => self.endpoint(action.host.as_deref(), &action.port),
            Probe { grpc: Some(action), .. } => self.endpoint(None, &IntOrString::Int(action.port)),
            _ => Err(Fault::Node(format!("missing probe handler for container {}", self.container.name))),
        }
    }
}

/// Makes one attempt, within the probe's own time limit.
pub async fn probe(target: &Target<'_>, kind: ProbeKind, probe: &Probe) -> Outcome {
    // Boxed, so that a caller that waits for its next attempt does not hold the room for a TLS session.
    match Box::pin(attempt(target, kind, probe)).await {
        Ok(None) => Outcome::Passed,
        Ok(Some(warning)) => Outcome::Warning(warning),
        Err(Fault::Container(message)) => Outcome::Failed(message),
        Err(Fault::Node(message)) => Outcome::Error(message),
    }
}

/// Gives a warning, if the probe passes with one.
async fn attempt(target: &Target<'_>, kind: ProbeKind, probe: &Probe) -> Result<Option<String>, Fault> {
    let limit = Duration::from_secs(probe.timeout_seconds.unwrap_or(1).max(1).unsigned_abs().into());
    if target.delegated {
        exec::delegate(target, kind, probe, limit).await?;
    } else if let Some(action) = &probe.exec {
        exec::probe(target, action.command.or_empty(), limit).await?;
    } else {
        let endpoint = target.probed_endpoint(probe)?;
        match (&probe.http_get, &probe.grpc) {
            (Some(action), _) => return http_get::probe(endpoint, action, limit).await,
            (_, Some(action)) => grpc::probe(&endpoint, action.service.as_deref().unwrap_or_default(), limit).await?,
            (None, None) => drop(endpoint.connect_within(limit).await?),
        }
    }
    Ok(None)
}

/// Where [`probe`] would connect. Nothing for a command, a delegated probe, or a host that is not an IP address.
pub fn address(target: &Target<'_>, probe: &Probe) -> Option<SocketAddr> {
    let endpoint = target.probed_endpoint(probe).ok().filter(|_| !target.delegated)?;
    Some(SocketAddr::new(endpoint.host.parse().ok()?, endpoint.port))
}

/// Runs a `postStart` or `preStop` hook, with no time limit. The error may quote the hook's output, and is
/// [`Error::Unavailable`] if the runtime gave no answer, which is no failure of the hook.
pub async fn hook(target: &Target<'_>, handler: &LifecycleHandler) -> Result<(), Error> {
    match handler {
        LifecycleHandler { exec: Some(action), .. } => exec::hook(target, action.command.or_empty()).await,
        LifecycleHandler { http_get: Some(action), .. } => {
            let get = async { http_get::hook(target.endpoint(action.host.as_deref(), &action.port)?, action).await };
            Box::pin(get).await.map_err(|(Fault::Container(message) | Fault::Node(message))| Error::failed(message))
        }
        LifecycleHandler { sleep: Some(action), .. } => {
            tokio::time::sleep(Duration::from_secs(action.seconds.max(0).unsigned_abs())).await;
            Ok(())
        }
        _ => Err(Error::failed("invalid handler: a hook must be exec, httpGet or sleep")),
    }
}
