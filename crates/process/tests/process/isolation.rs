use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    time::Duration,
};

use ferrolet_backend::{ContainerRuntime, Feature, NodeBackend, PodExt, VolumeContent, VolumeFile};
use ferrolet_process::{OpenError, ProcessRuntime, ProcessSettings};
use serde_json::json;

use crate::node::*;

fn files(data: &'static str) -> VolumeContent {
    VolumeContent::Files(vec![VolumeFile { path: "key".into(), data: data.into(), mode: 0o400, owner: Some(1) }])
}

pub async fn volumes_appear_at_their_paths_and_the_host_is_unchanged() {
    let scratch = Scratch::new();
    let shared = scratch.path("shared");
    fs::create_dir_all(shared.join("open")).unwrap();
    fs::set_permissions(shared.join("open"), fs::Permissions::from_mode(0o777)).unwrap();
    let node = Node::open(ProcessSettings { shared: vec![shared.clone()], ..scratch.settings() }).await;
    let in_shared = shared.join("new/volume");
    let places = [
        ("work", "/ferrolet-test/work/inner/deep", ""),
        ("work", "/ferrolet-test/work", "part"),
        ("secret", "/var/run/secrets/kubernetes.io/serviceaccount", ""),
        ("secret", "/etc/ferrolet-test.key", "key"),
        ("secret", "/root/.ferrolet-test", ""),
        ("secret", "/usr/src", ""),
        ("work", "/usr/ferrolet-test", ""),
        ("work", in_shared.to_str().unwrap(), ""),
    ];
    let mounts: Vec<_> = places.iter().map(|(name, path, _)| json!({"name": name, "mountPath": path})).collect();
    let volumes = json!([{"name": "secret", "secret": {}}, {"name": "work", "emptyDir": {}}]);
    let mut spec = Node::spec("a", "sleep 60", json!({"volumeMounts": mounts}), volumes);
    let (storage, pod) = (node.runtime.storage().unwrap(), spec.sandbox.pod.clone());
    storage.set_up(&pod, &pod.volumes()[0], files("one")).await.unwrap();
    storage.set_up(&pod, &pod.volumes()[1], VolumeContent::Declared).await.unwrap();
    let sub_paths: Vec<_> = places.iter().map(|(.., sub_path)| sub_path.to_string()).collect();
    spec.mounts = storage.mounts(&pod, &spec.container, &sub_paths).await.unwrap();
    let target = node.start_spec(&spec).await;

    let read = "cat /var/run/secrets/kubernetes.io/serviceaccount/key /etc/ferrolet-test.key /root/.ferrolet-test/key";
    assert_eq!(node.run(&target, read).await, "oneoneone");
    storage.set_up(&pod, &pod.volumes()[0], files("two")).await.unwrap();
    assert_eq!(node.run(&target, read).await, "twoonetwo");
    let write = "cd /ferrolet-test/work; echo x > file; cat inner/deep/part/file /usr/ferrolet-test/part/file";
    assert_eq!(node.run(&target, write).await, "x\nx\n");
    assert_eq!(node.run(&target, "cat /etc/passwd").await, fs::read_to_string("/etc/passwd").unwrap());
    let writable = "for dir in / /etc /usr /usr/src /var /run /dev /tmp /var/tmp; do [ -w $dir ] && echo $dir; done; :";
    assert_eq!(node.run(&target, writable).await, "/tmp\n/var/tmp\n");
    node.run(&target, &format!(": > {}/open/result", shared.display())).await;
    assert!(shared.join("open/result").exists() && !shared.join("new").exists());
    assert!(!Path::new("/ferrolet-test").exists() && !Path::new("/etc/ferrolet-test.key").exists());

    node.runtime.stop(&target.id, Duration::ZERO).await.unwrap();
    storage.remove(&"a".into()).await.unwrap();
    assert_eq!(storage.pods().await.unwrap(), []);
}

pub async fn credentials_stay_hidden_when_they_are_replaced() {
    let scratch = Scratch::new();
    let path = |name| scratch.path(name);
    ["keys", "pki"].iter().for_each(|name| fs::create_dir(path(name)).unwrap());
    for name in ["kubeconfig", "keys/1.pem", "pki/key"] {
        fs::write(path(name), "secret").unwrap();
    }
    fs::write(path("notes"), "public").unwrap();
    symlink("keys/1.pem", path("current.pem")).unwrap();
    let hidden = ["kubeconfig", "current.pem", "pki", "later/token"].map(path).into();
    let node = Node::open(ProcessSettings { hidden, shared: vec![path("")], ..scratch.settings() }).await;
    let target = node.start("a", "sleep 60", json!({})).await;

    fs::create_dir(path("later")).unwrap();
    for name in ["kubeconfig", "keys/2.pem", "pki/key", "later/token"] {
        fs::write(path("draft"), "secret").unwrap();
        fs::rename(path("draft"), path(name)).unwrap();
    }
    let seen = node.run(&target, &format!("cd {}; find . | sort; cat notes", path("").display())).await;
    assert_eq!(seen, ".\n./keys\n./notes\n./pki\n./state\npublic");
    let variables = node.run(&target, "env | cut -d= -f1 | grep -v -e SHLVL -e _ | sort").await;
    assert_eq!(variables, "HOME\nHOSTNAME\nPATH\nPWD\n");
}

pub async fn pods_see_nothing_of_each_other() {
    let scratch = Scratch::new();
    let node = Node::open(scratch.settings()).await;
    let script = ": > /tmp/mine; : > /var/tmp/mine; : > /dev/shm/mine; echo done; exec sleep 60";
    let first = node.start("a", script, json!({})).await;
    node.until_logged(&first, "done").await;
    let second = node.start("b", "echo done; exec sleep 60", json!({})).await;
    node.until_logged(&second, "done").await;
    assert_eq!(
        node.run(&second, "echo /proc/[0-9]*; find /tmp /var/tmp /dev/shm -type f").await,
        "/proc/1 /proc/2 /proc/3\n"
    );
    let status = node.run(&second, "grep -h -e CapPrm -e NoNewPrivs /proc/self/status /proc/1/status | sort -u").await;
    assert_eq!(status, "CapPrm:\t0000000000000000\nNoNewPrivs:\t1\n");
    assert_eq!(node.run(&second, "ls /proc/2/fd").await, "0\n1\n2\n");

    let (one, other) = (node.run(&first, "id -u").await, node.run(&second, "id -u").await);
    assert_eq!(one != other, rustix::process::geteuid().is_root());
    assert_eq!(one, format!("{}\n", node.facts(&first).await.user.unwrap().uid));
    assert!(one != "0\n" && other != "0\n");
}

pub async fn a_host_without_namespaces_needs_consent() {
    let scratch = Scratch::new();
    assert!(matches!(ProcessRuntime::open(scratch.settings()).await, Err(OpenError::NoIsolation(_))));
    let node = Node::open(ProcessSettings { allow_unisolated: true, ..scratch.settings() }).await;
    assert!(!node.runtime.isolation().namespaces);
    assert!(!node.runtime.capabilities().features.contains(&Feature::FileVolumes));
    crate::lifecycle::stops(&node).await;
}
