//! `ferrolet doctor`, on a node that the stock kubelet runs.

use ferrolet_testbed::{AGENT, AGENT_CONFIG, Agent, Output};

use crate::harness::*;

const NO_DOCTOR: &str = "has no doctor";

pub const CASES: &[Case] = &[
    case!(says_what_a_swap_would_do).alone().stock_fails(NO_DOCTOR),
    case!(changes_nothing).alone().stock_fails(NO_DOCTOR),
];

#[track_caller]
fn assert_verdict(output: &Output, code: i32, parts: &[&str]) {
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    parts.iter().for_each(|part| assert_contains(&output.stdout, part));
}

fn doctor(t: &Test, flags: &[&str]) -> Result<Output> {
    t.cluster.output(t.cluster.command(t.agent.program()).arg("doctor").args(flags), "")
}

/// The doctor with the node's usual flags, and these after them.
fn doctor_with(t: &Test, flags: &[&str]) -> Result<Output> {
    let usual = [format!("--config={AGENT_CONFIG}"), format!("--kubeconfig=/etc/kubernetes/{NODE}.conf")];
    doctor(t, &[&usual.each_ref().map(String::as_str), flags].concat())
}

fn says_what_a_swap_would_do(t: &Test) -> Result<()> {
    t.cluster.service(AGENT).stop()?;
    let mirror = t.write_manifest("pod.json", "static", json!({}))?;
    t.cluster.start_agent(&Agent::stock())?;
    t.start("plain", json!({}))?;
    t.wait_ready(&mirror)?;
    assert_verdict(&doctor(t, &[])?, 0, &["containerd", "is safe", "would restart none"]);

    assert_verdict(&doctor_with(t, &["--runonce"])?, 3, &["--runonce", "not safe"]);
    assert_verdict(&doctor_with(t, &["--container-runtime-endpoint=unix:///run/absent"])?, 3, &["/run/absent"]);
    let too_much = ["--memory-manager-policy=Static", "--reserved-memory=0:memory=1Gi"];
    assert_verdict(&doctor_with(t, &too_much)?, 3, &["must add up to 100Mi"]);
    assert_verdict(&doctor_with(t, &["--client-ca-file=/run/absent.crt"])?, 3, &["/run/absent.crt"]);
    assert_verdict(&doctor_with(t, &["--pod-manifest-path=/run/absent"])?, 2, &[&format!("{mirror} would be stopped")]);

    t.cluster.service(AGENT).stop()?;
    t.write_manifest("pod.json", "static", running("sleep 1d", json!({})))?;
    t.create("choosy", json!({"nodeSelector": {"pool": "absent"}}))?;
    let expected = [&format!("{mirror} would be restarted"), &format!("{mirror} restarts once"), "choosy fails"];
    assert_verdict(&doctor_with(t, &[])?, 2, &expected);

    let mount = sleeping(json!({"volumeMounts": [{"name": "old", "mountPath": "/old"}]}));
    t.create("exotic", merge(mount, json!({"volumes": [{"name": "old", "flexVolume": {"driver": "a/b"}}]})))?;
    assert_verdict(&doctor_with(t, &[])?, 3, &["exotic", "spec.volumes{old}.flexVolume", "Move the pod"]);
    Ok(())
}

fn changes_nothing(t: &Test) -> Result<()> {
    let mirror = t.write_manifest("pod.json", "static", json!({}))?;
    t.start("pod", json!({}))?;
    t.wait_ready(&mirror)?;
    t.cluster.service(AGENT).stop()?;
    // An agent would set these aside.
    let damaged = ["actuated_pods_state", "static-pods/file.json"].map(|file| format!("/var/lib/kubelet/{file}"));
    damaged.iter().try_for_each(|file| t.cluster.write(file, "{damaged"))?;

    let snapshot = || {
        let script =
            "find /var/lib/kubelet /etc/kubernetes /var/log /run/shared /run/tunables -printf '%p %m %s %C@\\n'
            find /sys/fs/cgroup -type d; cat /proc/self/mountinfo; iptables -S; iptables -t mangle -S
            ctr -n k8s.io containers list; ctr -n k8s.io tasks list; ctr -n k8s.io images list";
        let mut lines: Vec<_> =
            t.cluster.run(t.cluster.command("sh").args(["-ec", script]))?.lines().map(String::from).collect();
        for objects in ["/api/v1/nodes", &t.path("pods"), "/apis/certificates.k8s.io/v1/certificatesigningrequests"] {
            lines.extend(t.api.list(objects)?.iter().map(|object| object["metadata"].to_string()));
        }
        anyhow::Ok(std::collections::BTreeSet::from_iter(lines))
    };
    let before = snapshot()?;
    assert_verdict(&doctor_with(t, &[])?, 0, &[&format!("{mirror} restarts once")]);
    // With these an agent would make directories, a lock, a certificate store and a kubeconfig.
    let fresh = ["root-dir", "cert-dir", "lock-file"].map(|flag| format!("--{flag}={}", t.shared(flag)));
    let fresh = [&fresh.each_ref().map(String::as_str)[..], &["--rotate-certificates"]].concat();
    assert_verdict(&doctor_with(t, &fresh)?, 0, &[]);
    let joining =
        [format!("--bootstrap-kubeconfig=/etc/kubernetes/{NODE}.conf"), format!("--kubeconfig={}", t.shared("new"))];
    assert_verdict(
        &doctor_with(t, &[&fresh[..], &[&joining[0], &joining[1]]].concat())?,
        2,
        &["no client certificate"],
    );
    assert_eq!(Vec::from_iter(snapshot()?.symmetric_difference(&before)), [""; 0]);
    Ok(())
}
