//! A pod's addresses, host name, hosts file and resolver.

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(host_name_and_aliases),
    case!(dns_policy_shapes_the_resolver),
    case!(host_network_is_the_nodes),
    case!(host_port_leads_to_the_pod),
    case!(containers_share_localhost),
    case!(iptables_has_the_kubelets_chains_once).alone(),
];

fn host_name_and_aliases(t: &Test) -> Result<()> {
    let names = json!({"hostname": "web", "subdomain": "shop", "hostAliases": [{"ip": "10.99.0.9", "hostnames": ["one", "two"]}]});
    let seen = t.output("pod", merge(running("hostname; cat /etc/hosts", json!({})), names))?;
    let pod = t.get("pod")?;
    assert!(seen.starts_with("web\n# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n"), "{seen}");
    assert_contains(
        &seen,
        &format!("{}\tweb.shop.{}.svc.cluster.local\tweb\n", text(&pod["status"]["podIP"]), t.namespace),
    );
    assert!(seen.ends_with("# Entries added by HostAliases.\n10.99.0.9\tone\ttwo"), "{seen}");
    Ok(())
}

fn dns_policy_shapes_the_resolver(t: &Test) -> Result<()> {
    let search = format!("search {}.svc.cluster.local svc.cluster.local cluster.local node.test", t.namespace);
    let of_cluster = format!("{search}\nnameserver 10.96.0.10\noptions ndots:5");
    let of_node = "search node.test\nnameserver 10.99.0.53".to_owned();
    let extra = json!({"nameservers": ["10.99.0.54"], "searches": ["extra.test"], "options": [{"name": "ndots", "value": "2"}]});
    for (name, spec, expected) in [
        ("cluster-first", json!({}), &of_cluster),
        ("default", json!({"dnsPolicy": "Default"}), &of_node),
        ("host-network", json!({"hostNetwork": true}), &of_node),
        ("with-host-net", json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}), &of_cluster),
        (
            "none",
            json!({"dnsPolicy": "None", "dnsConfig": extra}),
            &"search extra.test\nnameserver 10.99.0.54\noptions ndots:2".to_owned(),
        ),
        (
            "merged",
            json!({"dnsConfig": extra}),
            &format!("{search} extra.test\nnameserver 10.96.0.10\nnameserver 10.99.0.54\noptions ndots:2"),
        ),
    ] {
        assert_eq!(&t.output(name, merge(running("cat /etc/resolv.conf", json!({})), spec))?, expected, "{name}");
    }
    Ok(())
}

fn host_network_is_the_nodes(t: &Test) -> Result<()> {
    let pod = t.start("pod", json!({"hostNetwork": true}))?;
    assert_eq!(pod["status"]["podIP"], NODE_IP);
    assert_eq!(t.exec("pod", "hostname")?, NODE);
    assert_contains(&t.exec("pod", "cat /etc/hosts")?, &format!("{NODE_IP} {NODE}"));
    assert_contains(&t.exec("pod", "ip address show eth0")?, NODE_IP);
    Ok(())
}

fn serving_a_page() -> String {
    format!("echo page >/tmp/index.html; httpd -h /tmp; {SLEEP}")
}

fn host_port_leads_to_the_pod(t: &Test) -> Result<()> {
    let pod =
        t.start("pod", running(&serving_a_page(), json!({"ports": [{"containerPort": 80, "hostPort": 18002}]})))?;
    for (ip, port) in [(text(&pod["status"]["podIP"]), 80), (NODE_IP, 18002)] {
        assert_eq!(eventually("the page", || t.cluster.http(ip, port)?.get("/")?.success())?, "page\n");
    }
    Ok(())
}

fn containers_share_localhost(t: &Test) -> Result<()> {
    let server = container("server", &serving_a_page(), json!({"restartPolicy": "Always"}));
    let client = running("until wget -qO- http://127.0.0.1 2>/dev/null; do sleep 0.2; done", json!({}));
    assert_eq!(
        t.output("pod", merge(client, json!({"initContainers": [server], "terminationGracePeriodSeconds": 1})))?,
        "page"
    );
    Ok(())
}

fn iptables_has_the_kubelets_chains_once(t: &Test) -> Result<()> {
    let shell = |script| t.cluster.run(t.cluster.command("sh").args(["-ec", script]));
    let rules = || shell("iptables -w -S; iptables -w -t mangle -S");
    let own = |rules: &str| {
        rules.lines().filter(|rule| rule.contains("KUBE-FIREWALL") || rule.contains("KUBE-IPTABLES-HINT")).count()
    };
    let wait_for_all = || until("two chains and three rules", || Ok(own(&rules()?) == 5));
    wait_for_all()?;
    t.cluster.service(ferrolet_testbed::AGENT).stop()?;
    shell(
        "iptables -w -F KUBE-FIREWALL; iptables -w -D INPUT -j KUBE-FIREWALL; iptables -w -t mangle -X KUBE-IPTABLES-HINT",
    )?;
    t.cluster.start_agent(t.agent)?;
    wait_for_all()?;
    // The stock kubelet makes its canary after its rules, and would add any that it did not recognise.
    t.cluster.start_agent(&ferrolet_testbed::Agent::stock())?;
    until("the stock kubelet's canary", || Ok(rules()?.contains("KUBE-KUBELET-CANARY")))?;
    t.let_the_agent_work()?;
    assert_eq!(own(&rules()?), 5);
    Ok(())
}
