//! Which flags of a virtual node are refused, and which only earn a warning.

use std::{net::IpAddr, time::Duration};

use ferrolet_backend::Feature;
use ferrolet_formats::names;

use super::VirtualNode;
use crate::Backend;

/// What the API server grants.
const TOKEN_LIFETIMES: std::ops::RangeInclusive<Duration> = Duration::from_mins(10)..=Duration::from_secs(1 << 32);
/// The control plane gives up on a silent node after 50 s by default.
const SLOWEST_HEARTBEAT: Duration = Duration::from_secs(30);

impl VirtualNode {
    pub(super) fn check(&self, provider: &str) -> Result<(), String> {
        // The name is also the value of the label `kubernetes.io/hostname`.
        names::dns_subdomain(&self.nodename)
            .and_then(|()| names::label_value(&self.nodename))
            .map_err(|error| format!("--nodename: {error}"))?;
        names::label_value(provider).map_err(|error| format!("the provider's name: {error}"))?;
        let intervals = [Some(self.ping_interval), Some(self.status_interval), self.poll_interval];
        let one_of_each_family = match self.node_ip[..] {
            [one, other] => one.is_ipv4() != other.is_ipv4(),
            _ => self.node_ip.len() < 2,
        };
        let faults = [
            (
                self.requests_client_certificate() && self.requested_credentials().is_none(),
                "--bootstrap-kubeconfig and --rotate-certificates need --kubeconfig and --cert-dir",
            ),
            (
                self.rotate_server_certificates && (self.cert_dir.is_none() || self.tls_cert_file.is_some()),
                "--rotate-server-certificates needs --cert-dir, and does not go with --tls-cert-file",
            ),
            (
                self.tls_cert_file.is_some() != self.tls_private_key_file.is_some(),
                "--tls-cert-file and --tls-private-key-file go together",
            ),
            (
                !one_of_each_family || self.node_ip.iter().any(IpAddr::is_unspecified),
                "--node-ip must be one specific address, or an IPv4 and an IPv6 one",
            ),
            (
                intervals.iter().flatten().any(|interval| interval.is_zero() || *interval > Duration::from_hours(24)),
                "--ping-interval, --status-interval and --poll-interval must be above 0 and at most 24h",
            ),
            (
                self.token_lifetime.is_some_and(|lifetime| !TOKEN_LIFETIMES.contains(&lifetime)),
                "--token-lifetime must be between 10m and 136 years",
            ),
        ];
        faults.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, fault)| Err(fault.to_owned()))
    }

    pub(super) fn warnings(&self, backend: &Backend) -> impl Iterator<Item = &'static str> + use<> {
        let features = backend.capabilities().features;
        let files_go_once = matches!(backend, Backend::Pods(_))
            && features.contains(&Feature::FileVolumes)
            && !features.contains(&Feature::Updates);
        let warnings = [
            (
                self.client_ca_file.is_none(),
                "without --client-ca-file the API server's certificate is refused, so kubectl logs, exec and \
                 port-forward will not work; only bearer tokens are accepted",
            ),
            (
                self.ips().is_empty(),
                "without --node-ip the API server cannot reach this node for logs and exec, unless the backend or DNS \
                 gives its address",
            ),
            (
                files_go_once && self.token_lifetime.is_none(),
                "the provider gets files only once, so service account tokens will expire in running pods; see \
                 --token-lifetime",
            ),
            (
                self.disable_lease && self.ping_interval > SLOWEST_HEARTBEAT,
                "without a Lease, a --ping-interval this long can make the control plane take the node for dead",
            ),
        ];
        warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
    }
}
