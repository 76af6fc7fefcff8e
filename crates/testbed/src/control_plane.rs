//! etcd, the API server, the controller manager and the scheduler, set up as kubeadm would where it matters to a node.

use std::time::Duration;

use anyhow::Result;
use rcgen::KeyPair;

use crate::sandbox::ADMIN_KUBECONFIG;
use crate::{API_SERVER, Cluster, NODE_IP};

/// The API server's port.
pub const API_PORT: u16 = 6443;
const PKI: &str = "/etc/kubernetes/pki";

/// Starts etcd and the API server, without waiting for them.
pub(crate) fn start_api_server(cluster: &Cluster) -> Result<()> {
    let authority = &cluster.authority;
    for (name, identity) in [
        ("ca", authority.identity()),
        ("apiserver", authority.server(&[NODE_IP, "10.96.0.1", "kubernetes.default.svc"])?),
        ("kubelet-client", authority.administrator("kube-apiserver-kubelet-client")?),
    ] {
        cluster.write(&format!("{PKI}/{name}.crt"), identity.certificate)?;
        cluster.write(&format!("{PKI}/{name}.key"), identity.key)?;
    }
    let token_key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    cluster.write(&format!("{PKI}/sa.key"), token_key.serialize_pem())?;
    cluster.write(&format!("{PKI}/sa.pub"), token_key.public_key_pem())?;

    // The data is in memory, so that the disk's latency stays out of measurements. Progress notices keep the API
    // server's caches current on etcd 3.4, where it cannot ask for them.
    let etcd = "etcd --data-dir=/run/etcd --experimental-watch-progress-notify-interval=1s
        --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379";
    cluster.service("etcd").launch(etcd.split_whitespace())?;

    let api_server = format!(
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={NODE_IP} --secure-port={API_PORT}
        --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --enable-bootstrap-token-auth
        --allow-privileged --service-cluster-ip-range=10.96.0.0/12 --client-ca-file={PKI}/ca.crt
        --tls-cert-file={PKI}/apiserver.crt --tls-private-key-file={PKI}/apiserver.key
        --kubelet-client-certificate={PKI}/kubelet-client.crt --kubelet-client-key={PKI}/kubelet-client.key
        --kubelet-preferred-address-types=InternalIP
        --service-account-issuer=https://kubernetes.default.svc.cluster.local
        --service-account-key-file={PKI}/sa.pub --service-account-signing-key-file={PKI}/sa.key"
    );
    cluster.service(API_SERVER).launch(api_server.split_whitespace())
}

/// Starts the controller manager and the scheduler, and waits until the default namespace can take pods.
pub(crate) fn start_controllers(cluster: &Cluster) -> Result<()> {
    cluster.wait_for_api_server()?;
    let common = format!("--kubeconfig={ADMIN_KUBECONFIG} --leader-elect=false --secure-port=0");
    cluster.service("scheduler").launch(format!("kube-scheduler {common}").split_whitespace())?;

    // With the usual 50 s of grace, a test that holds the agent down on a busy machine would have its pods marked
    // unready by the node controller, and blame the agent.
    let command = format!(
        "kube-controller-manager {common} --controllers=*,bootstrapsigner,tokencleaner --node-monitor-grace-period=10m
        --root-ca-file={PKI}/ca.crt --service-account-private-key-file={PKI}/sa.key
        --cluster-signing-cert-file={PKI}/ca.crt --cluster-signing-key-file={PKI}/ca.key
        --kube-api-qps=200 --kube-api-burst=400"
    );
    let controllers = cluster.service("controller-manager");
    controllers.launch(command.split_whitespace())?;
    controllers.wait_until("the default namespace", || cluster.api().namespace_is_usable("default"))
}

impl Cluster {
    /// Restarts the controller manager so that the certificates it signs last for `life`.
    pub fn sign_certificates_for(&self, life: Duration) -> Result<()> {
        self.service("controller-manager").relaunch_with(&format!("--cluster-signing-duration={}s", life.as_secs()))
    }

    /// Waits until the API server says that it is ready.
    pub fn wait_for_api_server(&self) -> Result<()> {
        let client = self.https(API_PORT)?;
        self.service(API_SERVER).wait_until("the API server", || Ok(client.get("/readyz")?.status == 200))
    }
}
