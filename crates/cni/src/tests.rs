//! The plugins here are scripts that note how they were called.

use std::{
    fs,
    net::TcpListener,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::PathBuf,
    time::Duration,
};

use ferrolet_cri::api::*;
use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_change},
    thread::UnshareFlags,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use crate::{
    Namespaces, Network, Settings, attachment, connect,
    namespaces::{enter, on_throwaway_thread},
    sys,
};

const RESULT: &str =
    r#"{"interfaces":[{"name":"cni0"},{"name":"eth0"}],"ips":[{"interface":1,"address":"10.0.0.2/24"}]}"#;

struct Node {
    directory: TempDir,
    network: Network,
}

impl Node {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let settings =
            Settings { config_dir: directory.path().join("cni/net.d"), plugin_dirs: vec![directory.path().into()] };
        Self { directory, network: Network::new(settings) }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn plugin(&self, name: &str, ending: &str) {
        // Written by a child, since a file that this process has open for writing cannot be run.
        let script = format!("#!/bin/sh\necho \"$CNI_COMMAND $(cat)\" >>{}\n{ending}", self.path("calls").display());
        let mut write = std::process::Command::new("sh");
        assert!(
            write.args(["-c", r#"printf %s "$0" >"$1""#, &script]).arg(self.path(name)).status().unwrap().success()
        );
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn configure(&self, plugins: Value) {
        let list =
            json!({"name": "pods", "cniVersion": "0.3.1", "cniVersions": ["1.0.0", "9.0.0"], "plugins": plugins});
        fs::create_dir_all(self.path("cni/net.d")).unwrap();
        fs::write(self.path("draft"), list.to_string()).unwrap();
        fs::rename(self.path("draft"), self.path("cni/net.d/10.conflist")).unwrap();
    }

    async fn add(&self, sandbox: &PodSandboxConfig) -> Result<String, String> {
        let added = self.network.add("id", &self.path("net"), sandbox, &self.path("record")).await;
        added.map(|addresses| addresses[0].to_string()).map_err(|error| error.to_string())
    }

    /// The calls since the last look, as `ADD bridge`, and each one's input.
    fn calls(&self) -> (Vec<String>, Vec<Value>) {
        let text = fs::read_to_string(self.path("calls")).unwrap_or_default();
        fs::remove_file(self.path("calls")).ok();
        let parse = |line: &str| {
            let input: Value = serde_json::from_str(&line[4..]).unwrap();
            (format!("{}{}", &line[..4], input["type"].as_str().unwrap()), input)
        };
        text.lines().map(parse).unzip()
    }
}

fn chained() -> Node {
    let node = Node::new();
    ["bridge", "portmap", "bandwidth"].into_iter().for_each(|name| node.plugin(name, &format!("echo '{RESULT}'")));
    node.configure(json!([
        {"type": "bridge", "capabilities": {"ipRanges": true}},
        {"type": "portmap", "capabilities": {"portMappings": true}},
        {"type": "bandwidth", "capabilities": {"bandwidth": true}},
    ]));
    node
}

#[tokio::test]
async fn a_chain_is_undone_in_reverse_from_its_record() {
    let node = chained();
    node.network.set_pod_cidr("10.0.0.0/24,fd00::/64");
    let port = |host_port| PortMapping { host_port, container_port: 80, ..PortMapping::default() };
    let annotations = [("kubernetes.io/egress-bandwidth".into(), "1M".into())].into();
    let sandbox = PodSandboxConfig { port_mappings: vec![port(0), port(8080)], annotations, ..Default::default() };
    assert_eq!(node.add(&sandbox).await.unwrap(), "10.0.0.2");
    let (calls, inputs) = node.calls();
    assert_eq!(calls, ["ADD bridge", "ADD portmap", "ADD bandwidth"]);
    assert_eq!(
        inputs[0]["runtimeConfig"],
        json!({"ipRanges": [[{"subnet": "10.0.0.0/24"}], [{"subnet": "fd00::/64"}]]})
    );
    let mapping = json!({"hostPort": 8080, "containerPort": 80, "protocol": "tcp", "hostIP": ""});
    assert_eq!(inputs[1]["runtimeConfig"], json!({"portMappings": [mapping]}));
    assert_eq!(inputs[2]["runtimeConfig"]["bandwidth"]["egressRate"], 1_000_000);
    assert_eq!((&inputs[2]["name"], &inputs[2]["cniVersion"]), (&json!("pods"), &json!("1.0.0")));
    assert!(inputs[0]["prevResult"].is_null() && inputs[1]["prevResult"]["ips"].is_array());

    node.configure(json!([{"type": "another"}]));
    for _ in 0..2 {
        node.network.del(&node.path("record")).await.unwrap();
    }
    let (calls, inputs) = node.calls();
    assert_eq!(calls, ["DEL bandwidth", "DEL portmap", "DEL bridge"]);
    assert!(inputs[2]["prevResult"]["ips"].is_array() && !node.path("record").exists());
}

#[tokio::test]
async fn only_plugins_with_nothing_to_do_are_skipped() {
    let node = chained();
    node.add(&PodSandboxConfig::default()).await.unwrap();
    assert_eq!(node.calls().0, ["ADD bridge"]);
    node.configure(json!([{"type": "bridge"}, {"type": "bandwidth", "ingressRate": 1000}, {"type": "bridge"}]));
    node.add(&PodSandboxConfig::default()).await.unwrap();
    assert_eq!(node.calls().0, ["ADD bridge", "ADD bandwidth", "ADD bridge"]);
}

#[tokio::test]
async fn a_failed_delete_is_tried_again_unless_the_add_failed_too() {
    let (node, refusal) = (chained(), r#"echo '{"msg":"no room","details":"at all"}'; exit 1"#);
    node.add(&PodSandboxConfig::default()).await.unwrap();
    node.plugin("bridge", refusal);
    assert!(node.network.del(&node.path("record")).await.is_err() && node.path("record").exists());

    let error = node.add(&PodSandboxConfig::default()).await.unwrap_err();
    assert_eq!(error, r#"CNI plugin "bridge" failed (ADD): no room; at all"#);
    node.network.del(&node.path("record")).await.unwrap();
    assert_eq!(node.calls().0, ["ADD bridge", "DEL bridge", "ADD bridge", "DEL bridge"]);
}

#[tokio::test]
async fn a_plugin_that_hangs_ends_with_its_delegate_and_is_undone_until_it_answers() {
    let node = chained();
    let delegate = node.path("delegate");
    node.plugin("bridge", &format!("sleep 1000 & echo $! >{0}.new; mv {0}.new {0}; wait", delegate.display()));
    let read = |path: &PathBuf| fs::read_to_string(path).unwrap_or_default();
    let time_out = async || {
        while !delegate.exists() {
            sleep(Duration::from_millis(2)).await;
        }
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(120)).await;
        tokio::time::resume();
        // A process that has ended has no command line.
        let command = PathBuf::from(format!("/proc/{}/cmdline", read(&delegate).trim()));
        let deadline = Instant::now() + Duration::from_secs(20);
        while !read(&command).is_empty() {
            assert!(Instant::now() < deadline, "the delegate lives on");
            sleep(Duration::from_millis(2)).await;
        }
        fs::remove_file(&delegate).unwrap();
    };
    let (sandbox, record) = (PodSandboxConfig::default(), node.path("record"));
    assert!(tokio::join!(node.add(&sandbox), time_out()).0.unwrap_err().ends_with("no answer in 120 s"));
    assert!(tokio::join!(node.network.del(&record), time_out()).0.is_err() && record.exists());
    node.plugin("bridge", r#"echo '{"code":11,"msg":"later"}'; exit 1"#);
    assert!(node.network.del(&record).await.is_err() && record.exists());
    node.plugin("bridge", "");
    assert!(node.network.del(&record).await.is_ok() && !record.exists());
}

#[tokio::test]
async fn readiness_follows_the_configuration_the_plugins_and_the_pod_cidr() {
    let node = Node::new();
    let problem = async || node.network.check().await.err().map(|error| error.to_string()).unwrap_or_default();
    let after = async |change: &dyn Fn()| {
        tokio::join!(node.network.changed(), async { change() });
        problem().await
    };
    assert!(problem().await.starts_with("no network configuration in"));
    let plugins = json!([{"type": "bridge", "capabilities": {"ipRanges": true}, "ipam": {"type": "host-local"}}]);
    assert!(after(&|| node.configure(plugins.clone())).await.starts_with(r#"the CNI plugin "bridge" is not in"#));
    assert!(after(&|| node.plugin("bridge", "")).await.contains("pod CIDR"));
    assert_eq!(after(&|| node.network.set_pod_cidr("10.0.0.0/24")).await, "");
    assert!(after(&|| node.configure(json!([]))).await.contains("at least one plugin"));
    assert!(after(&|| node.configure(json!([{"type": "../bin/sh"}]))).await.contains("is not in"));
}

#[test]
fn addresses_are_read_from_results_of_every_version() {
    let ips = json!([{"address": "fd00::2/64"}, {"interface": 0, "address": "10.0.0.1/8"}, {"address": "10.0.0.2/8"}]);
    for result in [
        json!({"interfaces": [{"name": "cni0"}], "ips": ips}),
        json!({"ip4": {"ip": "10.0.0.2/8"}, "ip6": {"ip": "fd00::2/64"}}),
    ] {
        assert_eq!(format!("{:?}", attachment::addresses(&result)), "[10.0.0.2, fd00::2]");
    }
}

#[test]
fn only_sysctls_of_the_pods_own_namespaces_are_set() {
    let own_network = Namespaces { net: Some("net".into()), ..Namespaces::default() };
    for (name, expected) in
        [("net.core.somaxconn", true), ("kernel.sem", false), ("vm.swappiness", false), ("net.//.vm.swappiness", false)]
    {
        assert_eq!(own_network.confines(name), expected, "{name}");
    }
}

#[test]
fn namespaces_are_pinned_set_up_and_removed() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: this needs root");
    }
    let try_with = |user: NamespaceMode| {
        sys::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWNET).unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), c"").unwrap();
        let runs = vec![IdMapping { host_id: 1 << 20, container_id: 0, length: 1 << 16 }];
        let userns_options = Some(UserNamespace { mode: user.into(), uids: runs.clone(), gids: runs });
        let namespace_options = Some(NamespaceOption { userns_options, ..Default::default() });
        let security_context = Some(LinuxSandboxSecurityContext { namespace_options, ..Default::default() });
        let sysctls = [("kernel.msgmax".into(), "4321".into()), ("net.core.somaxconn".into(), "77".into())].into();
        let linux = Some(LinuxPodSandboxConfig { security_context, sysctls, ..Default::default() });
        let sandbox = PodSandboxConfig { hostname: "web".into(), linux, ..Default::default() };
        let namespaces = Namespaces::of("/run/pod".as_ref(), "id", &sandbox);
        namespaces.create(&sandbox).unwrap();
        assert!(namespaces.are_pinned());
        if let Some(path) = &namespaces.user {
            assert_ne!(fs::metadata(path).unwrap().ino(), fs::metadata("/proc/self/ns/user").unwrap().ino());
        }

        let look = || {
            [&namespaces.net, &namespaces.ipc, &namespaces.uts]
                .into_iter()
                .flatten()
                .for_each(|path| enter(path).unwrap());
            let read = |name| fs::read_to_string(format!("/proc/sys/{name}")).unwrap();
            assert_eq!(
                ["kernel/hostname", "kernel/msgmax", "net/core/somaxconn"].map(read).concat(),
                "web\n4321\n77\n"
            );
            TcpListener::bind("127.0.0.1:80").unwrap()
        };
        let _listener = on_throwaway_thread(look).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(connect(namespaces.net.as_deref(), 80)).unwrap();
        let refused = runtime.block_on(connect(namespaces.net.as_deref(), 81)).unwrap_err();
        assert_eq!(refused.kind(), std::io::ErrorKind::ConnectionRefused);

        (0..2).for_each(|_| namespaces.remove().unwrap());
        assert!(!namespaces.are_pinned() && fs::read_dir("/run/pod").unwrap().next().is_none());
    };
    for user in [NamespaceMode::Node, NamespaceMode::Pod] {
        on_throwaway_thread(|| try_with(user)).unwrap();
    }
}
