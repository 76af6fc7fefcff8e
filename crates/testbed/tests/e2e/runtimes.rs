//! The same pods under containerd, through the cluster, and under the built-in runtime, through `ferrolet run`.

use std::collections::BTreeSet;

use crate::harness::*;
use crate::run::{NO_RUN, run};

pub const CASES: &[Case] = &[case!(containers_see_the_same).stock_fails(NO_RUN)];

/// Prints what a container is and may do, one fact a line. It leaves out where crun and runc differ to no effect: how
/// they mask a file, who owns `/dev/null`, and the link `/dev/core`.
const LOOK: &str = r#"
    grep -E '^(Uid|Gid|Groups|Umask|Cap...|NoNewPrivs|Seccomp|SigBlk):' /proc/self/status
    awk '$5 !~ "^/sys/fs/cgroup/" || $6 ~ /rw/ {
        gsub(/,(no|rel)atime/, "", $6); for (i = 7; $i != "-"; i++); kind = $(i + 1)
        if ($5 ~ "^/proc/") $6 = $4 == "/null" ? "masked" : substr($6, 1, 2)
        print "mount", $5, $6, $5 ~ "^/(etc|proc)/" ? "" : kind
    }' /proc/self/mountinfo
    stat -c 'file %n %F %a %t:%T' /dev /dev/* | grep -v /dev/core
    stat -c 'file %n %a %u:%g' /dev/shm /etc/hostname /etc/resolv.conf /etc/hosts
    df -k /dev /dev/shm | awk '{print "size", $6, $2}'
    grep -v 'open files' /proc/self/limits
    env | grep -v ^KUBERNETES_ | sed 's/^/env /'
    echo "place $(pwd) $(hostname) $(cat /etc/hostname) oom $(cat /proc/self/oom_score_adj)"
    ls /proc/self/fd | sed "s/^/descriptor /"
    for file in memory/memory.limit_in_bytes cpu/cpu.shares cpu/cpu.cfs_quota_us memory.max cpu.max; do
        echo "limit $file $(cat /sys/fs/cgroup/$file 2>/dev/null)"
    done
    try() { if sh -c "$1" >/dev/null 2>&1; then echo "may $1"; fi; }
    try 'mknod /dev/shm/null c 1 3 || mknod /dev/null2 c 1 3'
    try 'mknod /dev/log2 c 1 11 && : >/dev/log2'
    try 'unshare -U true'
    try 'linux32 true'
    try 'chroot / true'
    try 'touch /new'
    try 'hostname other'
    try 'ping -c 1 127.0.0.1'
"#;

fn containers_see_the_same(t: &Test) -> Result<()> {
    let restricted = json!({
        "runAsUser": 1000,
        "runAsGroup": 2000,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let limited = json!({"requests": {"cpu": "20m", "memory": "32Mi"}, "limits": {"cpu": "500m", "memory": "64Mi"}});
    let mounts = json!([{"name": "v", "mountPath": "/v", "readOnly": true}]);
    for (name, fields) in [
        ("plain", json!({})),
        ("filtered", json!({"securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}})),
        ("restricted", json!({"securityContext": restricted, "resources": limited, "volumeMounts": mounts})),
        ("privileged", json!({"securityContext": {"privileged": true}, "workingDir": "/new/place"})),
    ] {
        let spec = json!({
            "automountServiceAccountToken": false,
            "securityContext": {"supplementalGroups": [7]},
            "volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}],
        });
        let spec = once(merge(running(&format!("{} true", LOOK.replace('$', "$$")), fields), spec));
        let builtin = run(t, &[pod(name, spec.clone())])?;
        ensure!(builtin.status.success(), "{name}: {builtin:?}");
        let containerd = t.output(name, spec)?;
        let [builtin, containerd] =
            [&builtin.stdout, &containerd].map(|view| BTreeSet::from_iter(view.lines().map(str::trim)));
        ensure!(containerd.len() > 50, "{name} saw only {containerd:#?}");
        let (only_builtin, only_containerd) = (&builtin - &containerd, &containerd - &builtin);
        let is_same = only_builtin.is_empty() && only_containerd.is_empty();
        ensure!(
            is_same,
            "{name}: only the built-in runtime gives {only_builtin:#?}, and only containerd {only_containerd:#?}"
        );
    }
    Ok(())
}
