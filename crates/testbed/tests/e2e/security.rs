//! Security contexts and the service account token.

use ferrolet_testbed::images::PAUSE;

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(container_is_confined),
    case!(container_settings_override_the_pods),
    case!(run_as_non_root_is_enforced),
    case!(capabilities_can_be_added),
    case!(processes_are_shared_on_request),
    case!(safe_sysctl_is_set),
    case!(token_is_bound_to_the_pod),
];

fn container_is_confined(t: &Test) -> Result<()> {
    let context = json!({
        "runAsUser": 1000,
        "runAsGroup": 2000,
        "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false,
        "seccompProfile": {"type": "RuntimeDefault"},
        "capabilities": {"drop": ["ALL"]},
    });
    let script = "id -u; id -g; touch /tmp/x 2>/dev/null || echo read-only; wc -c </proc/keys
        awk '/^(CapBnd|NoNewPrivs|Seccomp):/ {print $2}' /proc/1/status
        awk '$2 == \"/proc/sys\" {print substr($4, 1, 2)}' /proc/mounts";
    let seen = t.output("pod", running(script, json!({"securityContext": context})))?;
    assert_eq!(words(&seen), ["1000", "2000", "read-only", "0", "0000000000000000", "1", "2", "ro"]);
    Ok(())
}

fn container_settings_override_the_pods(t: &Test) -> Result<()> {
    let of_pod = json!({"securityContext": {"runAsUser": 1000, "runAsGroup": 2000, "supplementalGroups": [3000], "fsGroup": 4000}});
    let spec = running("id -u; id -g; id -G | tr ' ' '\n' | sort -u", json!({"securityContext": {"runAsUser": 1001}}));
    assert_eq!(words(&t.output("pod", merge(spec, of_pod))?), ["1001", "2000", "2000", "3000", "4000"]);
    Ok(())
}

fn run_as_non_root_is_enforced(t: &Test) -> Result<()> {
    let non_root = json!({"securityContext": {"runAsNonRoot": true}});
    t.create("root", sleeping(non_root.clone()))?;
    assert_contains(&t.wait_stuck("root", &["CreateContainerConfigError"])?, "image will run as root");
    assert_eq!(t.output("image-user", running("id -u", merge(non_root, json!({"image": PAUSE}))))?, "65535");
    Ok(())
}

fn capabilities_can_be_added(t: &Test) -> Result<()> {
    let script = "ip link set lo mtu 1280 2>/dev/null && echo allowed || echo denied";
    assert_eq!(t.output("plain", running(script, json!({})))?, "denied");
    assert_eq!(
        t.output("admin", running(script, json!({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}})))?,
        "allowed"
    );
    Ok(())
}

fn processes_are_shared_on_request(t: &Test) -> Result<()> {
    let listing = |sharing| merge(running("ps -o args", json!({})), sharing);
    let pause = if t.is_builtin() { "__pause" } else { "sleep 2147483647" };
    assert!(!t.output("own", listing(json!({})))?.contains(pause), "it sees its sandbox");
    assert_contains(&t.output("pods", listing(json!({"shareProcessNamespace": true})))?, pause);
    assert_contains(&t.output("nodes", listing(json!({"hostPID": true})))?, "kube-apiserver");
    Ok(())
}

fn safe_sysctl_is_set(t: &Test) -> Result<()> {
    let sysctls =
        json!({"securityContext": {"sysctls": [{"name": "net.ipv4.ip_local_port_range", "value": "20000 30000"}]}});
    let seen = t.output("pod", merge(running("cat /proc/sys/net/ipv4/ip_local_port_range", json!({})), sysctls))?;
    assert_eq!(words(&seen), ["20000", "30000"]);
    Ok(())
}

fn token_is_bound_to_the_pod(t: &Test) -> Result<()> {
    let pod = t.start("pod", json!({}))?;
    let read = |file| t.exec("pod", &format!("cat /var/run/secrets/kubernetes.io/serviceaccount/{file}"));
    assert_eq!(read("namespace")?, t.namespace);
    assert_eq!(read("ca.crt")?, t.cluster.read(ferrolet_testbed::CA_FILE)?.trim());
    let review =
        t.api.create("/apis/authentication.k8s.io/v1/tokenreviews", &json!({"spec": {"token": read("token")?}}))?;
    assert_eq!(review["status"]["user"]["extra"]["authentication.kubernetes.io/pod-uid"], json!([uid(&pod)]));
    Ok(())
}
