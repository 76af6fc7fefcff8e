use super::*;

fn parse(flags: &str) -> Result<VirtualNode, String> {
    let words = ["node", "--nodename=n"].into_iter().chain(flags.split_whitespace());
    let node = VirtualNode::try_parse_from(words).map_err(|error| error.to_string())?;
    node.check("test").map(|()| node)
}

#[test]
fn code_and_the_command_line_have_the_same_defaults() {
    assert_eq!(parse(""), Ok(VirtualNode::new("n")));
}

#[test]
fn bad_flags_are_named() {
    for (flags, part) in [
        ("--tls-cert-file=a", "go together"),
        ("--rotate-certificates --kubeconfig=a", "--cert-dir"),
        ("--rotate-server-certificates", "--cert-dir"),
        ("--node-ip=10.0.0.1,10.0.0.2", "--node-ip"),
        ("--node-ip=0.0.0.0", "--node-ip"),
        ("--ping-interval=0s", "above 0"),
        ("--poll-interval=soon", "--poll-interval"),
        ("--token-lifetime=9m", "--token-lifetime"),
        ("--node-labels=a", "KEY=VALUE"),
        ("--node-labels=a=b/c", "--node-labels"),
        ("--register-with-taints=a=b:Never", "NoExecute"),
    ] {
        let error = parse(flags).unwrap_err();
        assert!(error.contains(part), "{flags}: {error}");
    }
    assert!(VirtualNode::new("Big_Node").check("test").unwrap_err().starts_with("--nodename"));
}

#[test]
fn the_node_registers_with_its_taint_and_only_labels_that_a_node_may_set() {
    let flags = "--node-labels=team=a,node-role.kubernetes.io/batch= --register-with-taints=gpu:NoExecute";
    let heartbeat = parse(flags).unwrap().node_settings("test").heartbeat;
    let keys: Vec<_> = heartbeat.labels.keys().collect();
    assert_eq!(keys, ["node.kubernetes.io/exclude-from-external-load-balancers", "team", "type"]);
    let taints: Vec<_> = heartbeat.taints.iter().map(|taint| (&*taint.key, taint.value.as_deref())).collect();
    assert_eq!(taints, [("virtual-kubelet.io/provider", Some("test")), ("gpu", None)]);

    let bare = parse("--disable-taint --disable-lease --address=10.0.0.1").unwrap().node_settings("test").heartbeat;
    assert_eq!((bare.taints, bare.lease_duration, bare.ips), (vec![], None, vec![[10, 0, 0, 1].into()]));
}
