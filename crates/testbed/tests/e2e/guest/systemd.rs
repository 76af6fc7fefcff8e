//! The agent under systemd: its slices, its unit, and the package's switch.

use ferrolet_testbed::GUEST_PACKAGE;

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(limits_outlast_a_reload).alone(),
    case!(readiness_is_announced_and_the_watchdog_fed).alone(),
    case!(removing_the_package_switches_back).alone(),
    case!(switch_check_gives_the_doctors_verdict).alone(),
    case!(switch_is_undone_if_the_agent_refuses_its_settings).alone(),
];

fn property(t: &Test, unit: &str, name: &str) -> Result<String> {
    t.cluster.in_guest(&format!("systemctl show --value --property={name} {unit}"))
}

fn running_program(t: &Test) -> Result<String> {
    t.cluster.in_guest(&format!("readlink /proc/{}/exe", property(t, "kubelet", "MainPID")?))
}

fn limits_outlast_a_reload(t: &Test) -> Result<()> {
    t.cluster.in_guest("systemctl start agents.slice")?;
    let reserved = json!({
        "podPidsLimit": 321,
        "enforceNodeAllocatable": ["pods", "kube-reserved"],
        "kubeReserved": {"memory": "100Mi"},
        "kubeReservedCgroup": "/agents.slice",
    });
    t.cluster.start_agent(&t.agent.with_config(reserved))?;
    let size =
        |cpu, memory| json!({"requests": {"cpu": "100m", "memory": "32Mi"}, "limits": {"cpu": cpu, "memory": memory}});
    let pod = t.start("pod", sleeping(json!({"resources": size("250m", "64Mi")})))?;
    t.patch("pod/resize", json!({"spec": {"containers": [{"name": "main", "resources": size("500m", "96Mi")}]}}))?;
    t.wait("pod", "resized", |pod| main_of(pod)["resources"]["limits"]["memory"] == "96Mi")?;

    let cgroup = t.pod_cgroup(&pod, "memory");
    let read = format!("cd {cgroup}; cat cpu.max cpu.weight memory.max pids.max ../cpu.weight ../../memory.max");
    let before = t.cluster.in_guest(&read)?;
    assert_eq!(words(&before)[..6], ["50000", "100000", "4", "100663296", "321", "4"]);
    assert_ne!(words(&before)[6], "max");
    // systemd has written the files again by the time that it has started another unit in the slice.
    let slice = cgroup.rsplit('/').next().unwrap_or_default();
    t.cluster.in_guest(&format!("systemctl daemon-reload; systemd-run --wait --slice={slice} true"))?;
    assert_eq!(t.cluster.in_guest(&read)?, before);
    assert_eq!(property(t, "agents.slice", "MemoryMax")?, "104857600");

    assert_eq!(property(t, slice, "Transient")?, "yes");
    t.delete("pod")?;
    until("the slice to go", || Ok(!t.cluster.path(&cgroup).exists() && property(t, slice, "Transient")? == "no"))
}

fn readiness_is_announced_and_the_watchdog_fed(t: &Test) -> Result<()> {
    let drop_in = "/run/systemd/system/kubelet.service.d/watchdog.conf";
    t.cluster.write(drop_in, "[Service]\nType=notify\nWatchdogSec=40\n")?;
    // With this type, the restart returns only when the agent has said that it is ready.
    t.cluster.in_guest("systemctl daemon-reload; systemctl restart kubelet")?;
    let (pid, fed) = (property(t, "kubelet", "MainPID")?, property(t, "kubelet", "WatchdogTimestampMonotonic")?);
    until("the next feeding", || Ok(property(t, "kubelet", "WatchdogTimestampMonotonic")? != fed))?;
    assert_eq!(property(t, "kubelet", "MainPID")?, pid);
    t.cluster.in_guest(&format!("systemctl stop kubelet; rm {drop_in}; systemctl daemon-reload")).map(drop)
}

fn removing_the_package_switches_back(t: &Test) -> Result<()> {
    let before = instances(&t.start("pod", json!({}))?);
    for (script, program) in [
        ("dpkg --remove ferrolet", "/usr/bin/kubelet"),
        (&format!("dpkg --install {GUEST_PACKAGE}"), "/usr/bin/kubelet"),
        ("ferrolet-switch on", "/usr/bin/ferrolet"),
    ] {
        t.cluster.in_guest(script)?;
        until(&format!("{program} to run after `{script}`"), || Ok(running_program(t)? == program))?;
        t.let_the_agent_work()?;
        assert_eq!(instances(&t.wait_ready("pod")?), before, "after `{script}`");
    }
    Ok(())
}

fn switch_check_gives_the_doctors_verdict(t: &Test) -> Result<()> {
    let check = |parts: &[&str]| {
        let output = t.cluster.in_guest("ferrolet-switch check 2>&1 && echo 'exit 0.' || echo \"exit $?.\"")?;
        parts.iter().for_each(|part| assert_contains(&output, part));
        anyhow::Ok(())
    };
    let stock = ferrolet_testbed::Agent::stock();
    t.cluster.start_agent(&stock)?;
    t.start("pod", json!({}))?;
    let pid = property(t, "kubelet", "MainPID")?;
    check(&["cgroup v2", "containerd", "is safe", "exit 0."])?;
    assert_eq!(property(t, "kubelet", "MainPID")?, pid);

    t.cluster.start_agent(&stock.with_config(json!({"featureGates": {"EventedPLEG": true}})))?;
    check(&["EventedPLEG", "not safe", "exit 3."])?;

    t.cluster.in_guest("systemctl stop kubelet")?;
    check(&["is not running", "exit 1."])
}

fn switch_is_undone_if_the_agent_refuses_its_settings(t: &Test) -> Result<()> {
    let only_for_stock = json!({"featureGates": {"EventedPLEG": true}});
    t.cluster.start_agent(&ferrolet_testbed::Agent::stock().with_config(only_for_stock))?;
    assert_contains(&t.cluster.in_guest("! ferrolet-switch on")?, "switched back");
    until("the kubelet to run again", || Ok(running_program(t)? == "/usr/bin/kubelet"))
}
