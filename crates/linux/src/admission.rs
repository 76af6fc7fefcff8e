//! Pods that this host may not or cannot run.

use ferrolet_backend::{Error, PodExt, api::Pod};
use ferrolet_formats::go_quote;

use crate::spec::{Namespaces, Profile, Scope, dotted, sysctls};

/// Each with the first kernel in which it reaches no further than the pod.
const SAFE_SYSCTLS: [(&str, (u32, u32)); 12] = [
    ("kernel.shm_rmid_forced", (0, 0)),
    ("net.ipv4.ip_local_port_range", (0, 0)),
    ("net.ipv4.tcp_syncookies", (0, 0)),
    ("net.ipv4.ping_group_range", (0, 0)),
    ("net.ipv4.ip_unprivileged_port_start", (0, 0)),
    ("net.ipv4.ip_local_reserved_ports", (3, 16)),
    ("net.ipv4.tcp_keepalive_time", (4, 5)),
    ("net.ipv4.tcp_keepalive_intvl", (4, 5)),
    ("net.ipv4.tcp_keepalive_probes", (4, 5)),
    ("net.ipv4.tcp_fin_timeout", (4, 6)),
    ("net.ipv4.tcp_rmem", (4, 15)),
    ("net.ipv4.tcp_wmem", (4, 15)),
];

/// The host's part of admission.
#[derive(Debug, Clone)]
pub struct HostAdmission {
    /// Names, or beginnings of names followed by `*`.
    allowed_sysctls: Vec<String>,
    apparmor: bool,
}

impl HostAdmission {
    /// Fails if one of `allowedUnsafeSysctls` would let a pod change the whole node.
    pub fn new(unsafe_sysctls: &[String], kernel_version: &str, apparmor: bool) -> Result<Self, String> {
        let kernel = crate::machine::kernel_release(kernel_version);
        let safe = SAFE_SYSCTLS.into_iter().filter(|(_, since)| kernel >= *since).map(|(name, _)| name);
        let allowed_sysctls: Vec<_> = safe.chain(unsafe_sysctls.iter().map(String::as_str)).map(dotted).collect();
        match allowed_sysctls.iter().find(|pattern| namespace_of(pattern).is_none()) {
            Some(pattern) => Err(format!("allowedUnsafeSysctls: {} is not known to be namespaced", go_quote(pattern))),
            None => Ok(Self { allowed_sysctls, apparmor }),
        }
    }

    /// Rejects a pod whose sysctls are not allowed, or whose AppArmor profile cannot be enforced.
    pub fn admit(&self, pod: &Pod) -> Result<(), Error> {
        let namespaces = Namespaces::of(pod);
        for name in sysctls(pod).keys() {
            let matches =
                |pattern: &String| pattern.strip_suffix('*').map_or(pattern == name, |stem| name.starts_with(stem));
            let problem = match namespace_of(name).filter(|_| self.allowed_sysctls.iter().any(matches)) {
                None => "not allowlisted",
                Some(Namespace::Network) if namespaces.network == Scope::Node => "not allowed with host net enabled",
                Some(Namespace::Ipc) if namespaces.ipc == Scope::Node => "not allowed with host ipc enabled",
                Some(_) => continue,
            };
            return Err(Error::rejected("SysctlForbidden", format!("forbidden sysctl: {} {problem}", go_quote(name))));
        }
        for container in pod.declared_containers() {
            let problem = match Profile::apparmor(pod, container) {
                Err(problem) => problem,
                Ok(Some(Profile::RuntimeDefault | Profile::Local(_))) if !self.apparmor => {
                    "AppArmor is not enabled on the host".into()
                }
                Ok(_) => continue,
            };
            return Err(Error::rejected("AppArmor", format!("Cannot enforce AppArmor: {problem}")));
        }
        Ok(())
    }
}

enum Namespace {
    Network,
    Ipc,
}

fn namespace_of(sysctl: &str) -> Option<Namespace> {
    let ipc = sysctl == "kernel.sem"
        || ["kernel.shm", "kernel.msg", "fs.mqueue."].iter().any(|stem| sysctl.starts_with(stem));
    if ipc { Some(Namespace::Ipc) } else { sysctl.starts_with("net.").then_some(Namespace::Network) }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::pod;

    fn verdict(admission: &HostAdmission, spec: Value) -> String {
        admission.admit(&pod(spec)).map_or_else(|error| error.to_string(), |()| "admitted".into())
    }

    #[test]
    fn sysctls_must_be_allowed_and_stay_in_the_pod() {
        let allowed = ["kernel.msg*", "net.ipv4.conf.eth0/1.rp_filter"].map(String::from);
        let admission = HostAdmission::new(&allowed, "4.9.0-13-amd64", false).unwrap();
        for (name, shared, expected) in [
            ("net.ipv4.tcp_fin_timeout", "hostIPC", "admitted"),
            ("net/ipv4/conf/eth0.1/rp_filter", "hostIPC", "admitted"),
            ("kernel.msgmax", "hostNetwork", "admitted"),
            ("net.ipv4.tcp_rmem", "hostIPC", "forbidden sysctl: \"net.ipv4.tcp_rmem\" not allowlisted"),
            ("vm.swappiness", "hostIPC", "not allowlisted"),
            ("kernel.msgmax", "hostIPC", "not allowed with host ipc enabled"),
            ("net.ipv4.tcp_syncookies", "hostNetwork", "not allowed with host net enabled"),
        ] {
            let spec = json!({shared: true, "securityContext": {"sysctls": [{"name": name, "value": "1"}]}});
            assert!(verdict(&admission, spec).ends_with(expected), "{name}");
        }
        for pattern in ["*", "kernel.*", "vm.swappiness"] {
            assert!(HostAdmission::new(&[pattern.into()], "6.1", false).is_err(), "{pattern}");
        }
    }

    #[test]
    fn a_profile_needs_apparmor() {
        for (kind, apparmor, expected) in [
            ("RuntimeDefault", true, "admitted"),
            ("Unconfined", false, "admitted"),
            ("RuntimeDefault", false, "Cannot enforce AppArmor: AppArmor is not enabled on the host"),
        ] {
            let spec = json!({"securityContext": {"appArmorProfile": {"type": kind}}});
            assert_eq!(verdict(&HostAdmission::new(&[], "6.1", apparmor).unwrap(), spec), expected);
        }
    }
}
