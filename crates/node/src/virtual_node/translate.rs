//! From a virtual node's flags to the settings of its parts.

use std::{collections::BTreeMap, net::IpAddr, path::Path};

use ferrolet_backend::api::Taint;
use ferrolet_certificates::{ClientSettings, serving_file};

use super::{VirtualNode, identity};
use crate::{NodeSettings, ServerSettings, ServingCertificate};

const PROVIDER_TAINT: &str = "virtual-kubelet.io/provider";
/// Workloads that were written for virtual-kubelet select on these.
const USUAL_LABELS: [(&str, &str); 3] = [
    ("type", "virtual-kubelet"),
    ("kubernetes.io/role", "agent"),
    ("node.kubernetes.io/exclude-from-external-load-balancers", "true"),
];

impl VirtualNode {
    pub(super) fn requests_client_certificate(&self) -> bool {
        self.rotate_certificates || self.bootstrap_kubeconfig.is_some()
    }

    pub(super) fn requested_credentials(&self) -> Option<ClientSettings> {
        Some(ClientSettings {
            node_name: self.nodename.clone(),
            kubeconfig: self.kubeconfig.clone().filter(|_| self.requests_client_certificate())?,
            bootstrap_kubeconfig: self.bootstrap_kubeconfig.clone(),
            rotate: self.rotate_certificates,
            directory: self.cert_dir.clone()?,
        })
    }

    pub(super) fn serving_store(&self) -> Option<&Path> {
        self.cert_dir.as_deref().filter(|_| self.rotate_server_certificates)
    }

    pub(super) fn ips(&self) -> Vec<IpAddr> {
        let served = (self.node_ip.is_empty() && !self.address.is_unspecified()).then_some(self.address);
        self.node_ip.iter().copied().chain(served).collect()
    }

    pub(super) fn labels(&self) -> BTreeMap<String, String> {
        let usual = USUAL_LABELS.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
        usual.chain(self.node_labels.iter().cloned()).collect()
    }

    pub(super) fn node_settings(&self, provider: &str) -> NodeSettings {
        let mut settings = NodeSettings::new(&self.nodename);
        let own_taint = (!self.disable_taint).then(|| Taint {
            key: PROVIDER_TAINT.to_owned(),
            value: Some(provider.to_owned()),
            effect: "NoSchedule".to_owned(),
            time_added: None,
        });
        let heartbeat = &mut settings.heartbeat;
        heartbeat.labels = self.labels().into_iter().filter(|(key, _)| !identity::may_be_forbidden(key)).collect();
        heartbeat.taints = own_taint.into_iter().chain(self.register_with_taints.iter().cloned()).collect();
        heartbeat.ips = self.ips();
        heartbeat.ping_interval = self.ping_interval;
        heartbeat.report_interval = self.status_interval;
        heartbeat.lease_duration.take_if(|_| self.disable_lease);
        settings.poll_period = self.poll_interval;
        settings.resolver.token_lifetime = self.token_lifetime;
        settings
    }

    pub(super) fn server_settings(&self) -> ServerSettings {
        ServerSettings {
            address: (self.address, self.port).into(),
            certificate: match self.tls_cert_file.clone().zip(self.tls_private_key_file.clone()) {
                Some((certificate, key)) => ServingCertificate::Files { certificate, key },
                None => match self.serving_store() {
                    Some(directory) => ServingCertificate::Awaited(serving_file(directory)),
                    None => ServingCertificate::SelfSigned { host_name: self.nodename.clone(), directory: None },
                },
            },
            client_ca_file: self.client_ca_file.clone(),
            ..ServerSettings::default()
        }
    }
}
