//! Flags, the configuration file and drop-ins.

use ferrolet_testbed::{AGENT, AGENT_CONFIG, AGENT_PORT, Agent};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(version_is_what_kubeadm_parses),
    case!(bad_settings_stop_the_agent_by_name).alone(),
    case!(unknown_field_is_named).alone(),
    case!(flags_beat_drop_ins_which_beat_the_file).alone(),
];

fn version_is_what_kubeadm_parses(t: &Test) -> Result<()> {
    let version = t.cluster.run(t.cluster.command(t.agent.program()).arg("--version"))?;
    assert!(version.starts_with("Kubernetes v1.34.") && version.lines().count() == 1, "{version:?}");
    Ok(())
}

fn bad_settings_stop_the_agent_by_name(t: &Test) -> Result<()> {
    let broken = t.shared("broken.yaml");
    t.cluster.write(&broken, "kind: [unclosed\n")?;
    let refusals: [(Agent, &[&str]); 6] = [
        (t.agent.with_config(json!({"maxPods": "many"})), &[AGENT_CONFIG, "maxPods"]),
        (t.agent.with_config(json!({"imageGCHighThresholdPercent": 200})), &["imageGCHighThresholdPercent"]),
        (t.agent.with_config(json!({"kind": "Teapot"})), &[AGENT_CONFIG, "Teapot"]),
        (t.agent.with_flag(&format!("--config={broken}")), &[&broken]),
        (t.agent.with_flag("--config=/absent.yaml"), &["/absent.yaml"]),
        (t.agent.with_flag("--no-such-flag"), &["--no-such-flag"]),
    ];
    for (agent, named) in refusals {
        t.cluster.launch_agent(&agent)?;
        let service = t.cluster.service(AGENT);
        assert!(service.wait()?.and_then(|status| status.code()).is_some_and(|code| code != 0), "{named:?}");
        let log = service.log();
        named.iter().for_each(|name| assert_contains(&log, name));
        assert!(!log.contains("panicked"), "{log}");
    }
    Ok(())
}

fn unknown_field_is_named(t: &Test) -> Result<()> {
    t.cluster.start_agent(&t.agent.with_config(json!({"maxPodz": 5})))?;
    assert_contains(&t.cluster.service(AGENT).log(), "maxPodz");
    Ok(())
}

fn flags_beat_drop_ins_which_beat_the_file(t: &Test) -> Result<()> {
    let header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";
    for (file, fields) in [
        ("10-first.conf", "maxPods: 2\npodPidsLimit: 2000\nclusterDomain: first.test"),
        ("20-second.conf", "clusterDomain: second.test"),
        ("30-third.conf.disabled", "clusterDomain: third.test"),
    ] {
        t.cluster.write(&t.shared(file), format!("{header}{fields}\n"))?;
    }
    let agent = t.agent.with_config(json!({"maxPods": 1, "podPidsLimit": 1000, "nodeStatusMaxImages": 7}));
    t.cluster.start_agent(&agent.with_flag(&format!("--config-dir={}", t.shared(""))).with_flag("--max-pods=3"))?;
    t.wait_node("the flag's capacity", |node| node["status"]["capacity"]["pods"] == "3")?;
    let used = t.cluster.https(AGENT_PORT)?.get("/configz")?.json()?;
    let values =
        ["maxPods", "podPidsLimit", "clusterDomain", "nodeStatusMaxImages"].map(|field| &used["kubeletconfig"][field]);
    assert_eq!(json!(values), json!([3, 2000, "second.test", 7]));
    Ok(())
}
