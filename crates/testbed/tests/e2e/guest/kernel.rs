//! Features of the kernel and of containerd 2 that a node sharing the host's kernel cannot safely try.

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(user_namespace_hides_the_hosts_root),
    case!(recursive_read_only_reaches_submounts),
    case!(apparmor_profile_confines),
    case!(default_apparmor_profile_outweighs_capabilities),
    case!(nfs_volume_outlives_its_pod),
    case!(oom_scores_protect_the_agent_and_guaranteed_pods),
    case!(oom_kill_takes_the_whole_container),
    case!(limited_swap_is_shared_by_request).alone(),
    case!(huge_pages_are_offered_and_limited).alone(),
];

fn mounting(volume: Value, fields: Value) -> Value {
    let main = sleeping(merge(json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}), fields));
    merge(main, json!({"volumes": [merge(volume, json!({"name": "data"}))]}))
}

fn user_namespace_hides_the_hosts_root(t: &Test) -> Result<()> {
    t.add("secrets", "secret", json!({"stringData": {"key": "hidden"}}))?;
    let volume = json!({"secret": {"secretName": "secret", "defaultMode": 0o400}});
    let mut firsts = Vec::new();
    for name in ["one", "other"] {
        let namespaces = json!({"hostUsers": false, "shareProcessNamespace": name == "other"});
        t.start(name, merge(mounting(volume.clone(), json!({})), namespaces))?;
        let seen = t.exec(name, "cat /proc/self/uid_map; stat -Lc %u /data/key; cat /data/key")?;
        let ["0", first, "65536", "0", "hidden"] = words(&seen)[..] else { panic!("{name} saw {seen:?}") };
        firsts.push(first.parse::<u32>()?);
    }
    assert!(firsts[0].min(firsts[1]) >= 65536 && firsts[0].abs_diff(firsts[1]) >= 65536, "{firsts:?}");
    Ok(())
}

fn recursive_read_only_reaches_submounts(t: &Test) -> Result<()> {
    let inner = t.shared("inner");
    t.cluster.in_guest(&format!("mkdir {inner}; mount -t tmpfs inner {inner}"))?;
    let mounts = ["Enabled", "Disabled"].map(
        |mode| json!({"name": "data", "mountPath": format!("/{mode}"), "readOnly": true, "recursiveReadOnly": mode}),
    );
    let pod = t.start("pod", mounting(json!({"hostPath": {"path": t.shared("")}}), json!({"volumeMounts": mounts})))?;
    assert_contains(&t.exec("pod", "touch /Disabled/inner/file && ! touch /Enabled/inner/file 2>&1")?, "Read-only");
    assert_eq!(entry(&main_of(&pod)["volumeMounts"], "mountPath", "/Enabled")["recursiveReadOnly"], "Enabled");
    Ok(())
}

fn apparmor_profile_confines(t: &Test) -> Result<()> {
    let profile = "profile no-tmp flags=(attach_disconnected) { file, signal, deny /tmp/** w, }";
    t.cluster.in_guest(&format!("echo '{profile}' | apparmor_parser --replace"))?;
    let confined = json!({"securityContext": {"appArmorProfile": {"type": "Localhost", "localhostProfile": "no-tmp"}}});
    let seen = t.output("pod", running("cat /proc/self/attr/current; ! touch /tmp/file", confined))?;
    assert_contains(&seen, "no-tmp (enforce)");
    assert_contains(&seen, "Permission denied");
    Ok(())
}

fn default_apparmor_profile_outweighs_capabilities(t: &Test) -> Result<()> {
    let context = json!({"capabilities": {"add": ["SYS_ADMIN"]}, "seccompProfile": {"type": "RuntimeDefault"}});
    t.start("pod", sleeping(json!({"securityContext": context})))?;
    let script = "cat /proc/self/attr/current; sleep 60 & kill $!; echo 1000 >/proc/self/oom_score_adj && echo usual
        ! mount -t tmpfs none /tmp 2>&1";
    let seen = t.exec("pod", script)?;
    ["(enforce)", "usual", "denied"].into_iter().for_each(|part| assert_contains(&seen, part));
    Ok(())
}

fn nfs_volume_outlives_its_pod(t: &Test) -> Result<()> {
    t.cluster.write("/srv/nfs/given", "from the server")?;
    t.cluster.write("/etc/exports", "/srv/nfs 127.0.0.1(rw,no_root_squash,no_subtree_check)\n")?;
    // A new server otherwise waits 90 s for old clients.
    t.cluster.write("/etc/nfs.conf.d/quick.conf", "[nfsd]\ngrace-time=10\nlease-time=10\n")?;
    t.cluster.in_guest("systemctl restart nfs-server")?;
    let pod = t.start("pod", mounting(json!({"nfs": {"server": "127.0.0.1", "path": "/srv/nfs"}}), json!({})))?;
    assert_eq!(t.exec("pod", "echo written >/data/taken; cat /data/given")?, "from the server");
    t.delete("pod")?;
    t.wait_directory_gone(&pod)?;
    assert_eq!(t.cluster.in_guest("cat /srv/nfs/taken; systemctl stop nfs-server")?, "written");
    Ok(())
}

fn oom_scores_protect_the_agent_and_guaranteed_pods(t: &Test) -> Result<()> {
    let guaranteed = json!({"resources": {"limits": {"cpu": "200m", "memory": "64Mi"}}});
    assert_eq!(t.output("pod", running("cat /proc/1/oom_score_adj", guaranteed))?, "-997");
    assert_eq!(t.cluster.in_guest("cat /proc/$(systemctl show --value -p MainPID kubelet)/oom_score_adj")?, "-999");
    Ok(())
}

fn oom_kill_takes_the_whole_container(t: &Test) -> Result<()> {
    // Were only `dd` killed, the shell would sleep on.
    let script = format!("{}; dd if=/dev/zero of=/dev/null bs=200M; {SLEEP}", await_file("go"));
    t.start("pod", t.sharing(once(running(&script, json!({"resources": {"limits": {"memory": "32Mi"}}})))))?;
    t.give("go")?;
    assert_eq!(main_of(&t.wait_phase("pod", "Failed")?)["state"]["terminated"]["exitCode"], 137);
    Ok(())
}

fn limited_swap_is_shared_by_request(t: &Test) -> Result<()> {
    t.cluster.in_guest("fallocate -l 256M /swap; chmod 600 /swap; mkswap /swap; swapon /swap")?;
    let sizes = t.cluster.in_guest("sed -n 's/^\\(Mem\\|Swap\\)Total: *\\([0-9]*\\).*/\\2/p' /proc/meminfo")?;
    let [memory, swap] = words(&sizes).iter().flat_map(|size| size.parse()).collect::<Vec<u64>>()[..] else {
        panic!("the guest has {sizes:?}")
    };
    t.cluster.start_agent(&t.agent.with_config(json!({"memorySwap": {"swapBehavior": "LimitedSwap"}})))?;
    t.wait_node("told of its swap", |node| node["status"]["nodeInfo"]["swap"]["capacity"] == swap << 10)?;
    for (name, bound, bytes) in [("burstable", "requests", (512 << 20) * swap / memory), ("fixed", "limits", 0)] {
        let spec = running("cat /sys/fs/cgroup/memory.swap.max", json!({"resources": {bound: {"memory": "512Mi"}}}));
        // The kernel counts whole pages.
        assert_eq!(t.output(name, spec)?, (bytes & !4095).to_string(), "{name}");
    }
    t.cluster.in_guest("swapoff /swap; rm /swap").map(drop)
}

fn huge_pages_are_offered_and_limited(t: &Test) -> Result<()> {
    t.cluster.in_guest("echo 8 >/proc/sys/vm/nr_hugepages")?;
    t.cluster.start_agent(t.agent)?;
    t.wait_node("offering huge pages", |node| node["status"]["allocatable"]["hugepages-2Mi"] == "16Mi")?;
    let resources = json!({"resources": {"limits": {"hugepages-2Mi": "4Mi", "memory": "64Mi"}}});
    let pod = t.start("pod", mounting(json!({"emptyDir": {"medium": "HugePages"}}), resources))?;
    let seen = t.exec("pod", "grep ' /data ' /proc/mounts && fallocate -l 2M /data/a")?;
    assert!(seen.contains("hugetlbfs"), "{seen}");
    // By default containerd sets no such limit on the container itself (`disable_hugetlb_controller`).
    assert_eq!(t.cluster.read(&format!("{}/hugetlb.2MB.max", t.pod_cgroup(&pod, "hugetlb")))?, "4194304\n");
    t.cluster.in_guest("echo 0 >/proc/sys/vm/nr_hugepages").map(drop)
}
