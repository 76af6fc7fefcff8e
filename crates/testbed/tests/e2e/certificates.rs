//! Joining with a token, and renewing certificates while the node is in use.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::Context;
use ferrolet_testbed::{AGENT, AGENT_PORT, API_SERVER, Agent, CA_FILE};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(a_token_is_enough_to_join_and_either_agent_can_go_on).alone(),
    case!(rotation_leaves_no_gap).alone().stock_fails("renews a short-lived certificate in a tight loop"),
    case!(a_virtual_node_joins_too).alone().stock_fails("has no virtual nodes"),
    case!(a_damaged_certificate_is_replaced).alone().stock_fails("refuses to start"),
];

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const CLIENT: &str = "kubelet-client-current.pem";
const SERVING: &str = "kubelet-server-current.pem";

/// The agent with nothing but a bootstrap token, in a cluster that approves what kubeadm's would.
fn joining(t: &Test, token_id: &str, agent: &Agent) -> Result<Agent> {
    let secret = "0123456789abcdef";
    let token = json!({
        "metadata": {"name": format!("bootstrap-token-{token_id}")},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": {"token-id": token_id, "token-secret": secret, "usage-bootstrap-authentication": "true"},
    });
    t.api.create("/api/v1/namespaces/kube-system/secrets", &token)?;
    let approval = "system:certificates.k8s.io:certificatesigningrequests";
    for (index, (role, group)) in [
        ("system:node-bootstrapper".to_owned(), "system:bootstrappers"),
        (format!("{approval}:nodeclient"), "system:bootstrappers"),
        (format!("{approval}:selfnodeclient"), "system:nodes"),
    ]
    .into_iter()
    .enumerate()
    {
        let (role, group) = (format!("--clusterrole={role}"), format!("--group={group}"));
        t.cluster.kubectl(&["create", "clusterrolebinding", &format!("{token_id}-{index}"), &role, &group])?;
    }
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "c", "cluster": {"server": format!("https://{NODE_IP}:6443"), "certificate-authority": CA_FILE}}],
        "users": [{"name": "u", "user": {"token": format!("{token_id}.{secret}")}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    });
    t.cluster.write(&t.shared("bootstrap.conf"), kubeconfig.to_string())?;
    Ok(with_own_files(t, agent))
}

fn with_own_files(t: &Test, agent: &Agent) -> Agent {
    agent
        .with_config(json!({"rotateCertificates": true}))
        .with_flag(&format!("--bootstrap-kubeconfig={}", t.shared("bootstrap.conf")))
        .with_flag(&format!("--kubeconfig={}", t.shared("kubelet.conf")))
        .with_flag(&format!("--cert-dir={}", t.shared("pki")))
}

/// The dated file that one of the store's links leads to.
fn stored(t: &Test, link: &str) -> Result<String> {
    let target = fs::read_link(t.cluster.path(&t.shared(&format!("pki/{link}")))).with_context(|| link.to_owned())?;
    Ok(target.display().to_string())
}

fn approve_serving_requests(t: &Test) -> Result<()> {
    for request in t.api.list(&format!("{REQUESTS}?fieldSelector=spec.signerName=kubernetes.io/kubelet-serving"))? {
        if items(&request["status"]["conditions"]).is_empty() {
            let approval = json!({"status": {"conditions": [{"type": "Approved", "status": "True"}]}});
            t.api.patch(&format!("{REQUESTS}/{}/approval", text(&request["metadata"]["name"])), &approval)?;
        }
    }
    Ok(())
}

fn a_token_is_enough_to_join_and_either_agent_can_go_on(t: &Test) -> Result<()> {
    t.cluster.sign_certificates_for(Duration::from_hours(24))?;
    let joining_agent = joining(t, "joins1", t.agent)?;
    // As on a first control-plane node, static pods come before the API server and the certificate.
    t.cluster.service(AGENT).stop()?;
    t.cluster.service(API_SERVER).kill()?;
    let mirror =
        t.write_manifest("pod.json", "static", t.sharing(running(&format!("echo >>/out/runs; {SLEEP}"), json!({}))))?;
    t.cluster.launch_agent(&joining_agent)?;
    t.wait_lines("runs", 1)?;
    t.cluster.service(API_SERVER).start()?;
    t.cluster.wait_for_api_server()?;
    t.wait_ready(&mirror)?;
    let first = stored(t, CLIENT)?;
    assert_contains(&t.cluster.read(&t.shared("kubelet.conf"))?, CLIENT);

    // kubeadm deletes the token's file, and the stock kubelet takes over what was written.
    t.take("bootstrap.conf")?;
    t.cluster.start_agent(&with_own_files(t, &Agent::stock()))?;
    t.let_the_agent_work()?;
    assert_eq!(stored(t, CLIENT)?, first);

    // The other way round, the key is in the form that Go writes.
    t.cluster.service(AGENT).stop()?;
    t.take("kubelet.conf")?;
    fs::remove_dir_all(t.cluster.path(&t.shared("pki")))?;
    t.cluster.start_agent(&joining(t, "joins2", &Agent::stock())?)?;
    let second = eventually("the stock kubelet's certificate", || stored(t, CLIENT))?;
    assert_contains(&t.cluster.read(&second)?, "BEGIN EC PRIVATE KEY");
    t.take("bootstrap.conf")?;
    t.cluster.start_agent(&joining_agent)?;
    t.let_the_agent_work()?;
    assert_eq!(stored(t, CLIENT)?, second);
    Ok(())
}

fn rotation_leaves_no_gap(t: &Test) -> Result<()> {
    let life = Duration::from_secs(40);
    t.cluster.sign_certificates_for(life)?;
    let agent = joining(t, "renews", t.agent)?.with_config(json!({"serverTLSBootstrap": true}));
    t.cluster.launch_agent(&agent)?;
    // This client trusts only the cluster's authority, and each call makes a new connection.
    let server = format!("--server=https://{NODE_IP}:{AGENT_PORT}");
    let ask_node = || t.cluster.kubectl(&[&server, "get", "--raw=/healthz"]);
    t.cluster.service(AGENT).wait_until("a signed serving certificate", || {
        approve_serving_requests(t)?;
        ask_node().map(|_| true)
    })?;
    t.take("bootstrap.conf")?;

    let (began, mut seen) = (Instant::now(), [BTreeSet::new(), BTreeSet::new()]);
    // By the end the first certificates have expired, so it is the later ones that are in use.
    while began.elapsed() < life || seen.iter().any(|files| files.len() < 2) {
        ensure!(began.elapsed() < ferrolet_testbed::PATIENCE, "they were not renewed: {seen:?}");
        approve_serving_requests(t)?;
        seen[0].insert(stored(t, CLIENT)?);
        seen[1].insert(stored(t, SERVING)?);
        ask_node()?;
        t.let_the_agent_work()?;
    }
    ask_node()?;
    t.let_the_agent_work()?;
    let log = t.cluster.service(AGENT).log();
    assert!(!log.contains("Unauthorized"), "{log}");
    assert!(t.cluster.service(AGENT).is_running()?);
    Ok(())
}

fn a_damaged_certificate_is_replaced(t: &Test) -> Result<()> {
    t.cluster.sign_certificates_for(Duration::from_hours(24))?;
    let agent = joining(t, "damage", t.agent)?;
    t.cluster.start_agent(&agent)?;
    let file = eventually("a certificate", || stored(t, CLIENT))?;
    t.cluster.service(AGENT).kill()?;
    t.cluster.write(&file, "-----BEGIN CERTIFICATE-----\ntorn")?;
    t.cluster.start_agent(&agent)?;
    t.let_the_agent_work()?;
    assert_contains(&t.cluster.read(&stored(t, CLIENT)?)?, "PRIVATE KEY");
    Ok(())
}

fn a_virtual_node_joins_too(t: &Test) -> Result<()> {
    t.cluster.sign_certificates_for(Duration::from_hours(24))?;
    joining(t, "hosted", t.agent)?;
    let (files, path) = (t.shared(""), format!("/api/v1/nodes/{}", t.namespace));
    let flags = format!(
        "virtual --provider=process --nodename={} --port=10260 --client-ca-file={CA_FILE} --rotate-certificates
         --rotate-server-certificates --cert-dir={files}pki --bootstrap-kubeconfig={files}bootstrap.conf
         --kubeconfig={files}kubelet.conf",
        t.namespace
    );
    let node = t.cluster.service("joining-virtual-node");
    node.launch([t.agent.program().as_os_str()].into_iter().chain(flags.split_whitespace().map(AsRef::as_ref)))?;
    let outcome = node.wait_until("the virtual node to be Ready, with a signed serving certificate", || {
        approve_serving_requests(t)?;
        t.cluster.kubectl(&[&format!("--server=https://{NODE_IP}:10260"), "get", "--raw=/healthz"])?;
        Ok(ready(&t.api.get(&path)?))
    });
    outcome.and(node.stop()).and(t.api.delete(&path))
}
