//! Real mounts. Each test runs itself again in a mount namespace of its own.
#![expect(clippy::unwrap_used, reason = "helpers of tests fail by panicking")]

use std::{
    env, fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use ferrolet_backend::{Error, Mount, PodExt, PodStorage, VolumeContent, VolumeFile, api::Pod};
use ferrolet_storage::list_dir;
use ferrolet_volumes::{HostVolumes, VolumeSettings};
use rustix::mount::mount_bind;
use serde_json::{Value, from_value, json};

const SCRATCH: &str = "FERROLET_TEST_SCRATCH";
const GROUP: &str = "FERROLET_TEST_GROUP";

/// Gives the node to the inner run of a test, and `None` to the outer once the inner has passed.
fn node() -> Option<Node> {
    if let Some(scratch) = env::var_os(SCRATCH) {
        return Some(Node::new(scratch.into()));
    }
    let scratch = tempfile::tempdir().unwrap();
    let is_root = rustix::process::geteuid().is_root();
    let output = Command::new("unshare")
        .args(if is_root { &["--mount"][..] } else { &["--mount", "--map-root-user"] })
        .arg(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env(SCRATCH, scratch.path().canonicalize().unwrap())
        .env(GROUP, if is_root { "4321" } else { "0" })
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(report.contains("ok. 1 passed"), "{report}");
    None
}

struct Node {
    scratch: PathBuf,
    volumes: HostVolumes,
}

impl Node {
    fn new(scratch: PathBuf) -> Self {
        let settings = VolumeSettings { root: scratch.join("root"), ..VolumeSettings::default() };
        Self { volumes: HostVolumes::new(settings).unwrap(), scratch }
    }

    /// Puts a shell script in the place of `mount`.
    fn with_mount_program(self, script: &str) -> Self {
        let mount_program = self.scratch.join("mount");
        fs::write(&mount_program, format!("#!/bin/sh\ncd {}\n{script}", self.scratch.display())).unwrap();
        fs::set_permissions(&mount_program, fs::Permissions::from_mode(0o755)).unwrap();
        let settings = VolumeSettings { root: self.scratch.join("root"), allocatable_memory: None, mount_program };
        Self { volumes: HostVolumes::new(settings).unwrap(), ..self }
    }

    async fn set_up(&self, pod: &Arc<Pod>, content: VolumeContent, sub_path: &str) -> Result<Mount, Error> {
        self.volumes.set_up(pod, &pod.volumes()[0], content).await?;
        Ok(self.volumes.mounts(pod, &pod.containers()[0], &[sub_path.into()]).await?.remove(0))
    }

    /// A directory outside the root that holds the file `precious`.
    fn data(&self) -> PathBuf {
        fs::create_dir(self.scratch.join("data")).unwrap();
        fs::write(self.scratch.join("data/precious"), "x").unwrap();
        self.scratch.join("data")
    }

    async fn assert_removes_all(&self) {
        for pod in self.volumes.pods().await.unwrap() {
            self.volumes.remove(&pod).await.unwrap();
        }
        assert_eq!(self.volumes.pods().await.unwrap(), []);
        assert_eq!(mounts_under(&self.scratch.join("root")).len(), 1);
    }
}

fn pod(uid: &str, mut volume: Value, security: Value) -> Arc<Pod> {
    volume["name"] = "v".into();
    let container = json!({"name": "c", "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let spec = json!({"volumes": [volume], "containers": [container], "securityContext": security});
    Arc::new(from_value(json!({"metadata": {"uid": uid}, "spec": spec})).unwrap())
}

fn files(data: &'static str) -> VolumeContent {
    VolumeContent::Files(vec![VolumeFile { path: "key".into(), data: data.into(), mode: 0o600, owner: None }])
}

fn claimed(spec: Value) -> VolumeContent {
    VolumeContent::Claimed(Arc::new(from_value(json!({"metadata": {"name": "pv"}, "spec": spec})).unwrap()))
}

fn group() -> u32 {
    env::var(GROUP).unwrap().parse().unwrap()
}

fn access(path: impl AsRef<Path>) -> (u32, u32) {
    fs::metadata(path).map(|found| (found.mode() & 0o7777, found.gid())).unwrap()
}

fn mounts_under(path: &Path) -> Vec<String> {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let is_under = |line: &&str| Path::new(line.split(' ').nth(4).unwrap()).starts_with(path);
    table.lines().filter(is_under).map(str::to_owned).collect()
}

#[tokio::test]
async fn file_volumes_lie_where_the_kubelet_keeps_them_and_survive_a_restart() {
    let Some(node) = node() else { return };
    let kinds =
        [("configMap", "configmap"), ("secret", "secret"), ("downwardAPI", "downward-api"), ("projected", "projected")];
    for (kind, plugin) in kinds {
        let pod = pod(kind, json!({kind: {}}), json!({"fsGroup": group()}));
        let mount = node.set_up(&pod, files("one"), "").await.unwrap();
        let home = node.scratch.join("root/pods").join(kind);
        assert_eq!(mount.host_path, home.join(format!("volumes/kubernetes.io~{plugin}/v")));
        assert!(mount.read_only && home.join("plugins/kubernetes.io~empty-dir/wrapped_v/ready").exists());
        let key = mount.host_path.join("key");
        let root_mode = if kind == "configMap" { 0o2777 } else { 0o3777 };
        assert_eq!([access(&mount.host_path), access(&key)], [(root_mode, group()), (0o640, group())]);
        let mounted = mounts_under(&home);
        assert_eq!(mounted.iter().filter(|line| line.contains(" - tmpfs ")).count(), usize::from(kind != "configMap"));

        Node::new(node.scratch.clone()).set_up(&pod, files("two"), "").await.unwrap();
        assert_eq!((fs::read(key).unwrap(), mounts_under(&home)), (b"two".into(), mounted));
    }
    assert!(mounts_under(&node.scratch.join("root"))[0].contains(" shared:"));
    node.assert_removes_all().await;
}

#[tokio::test]
async fn an_empty_dir_is_made_once() {
    let Some(node) = node() else { return };
    for (uid, source) in [("disk", json!({})), ("memory", json!({"medium": "Memory", "sizeLimit": "1Mi"}))] {
        let pod = pod(uid, json!({"emptyDir": source}), json!({"fsGroup": group()}));
        let path = node.set_up(&pod, VolumeContent::Declared, "").await.unwrap().host_path;
        assert_eq!(access(&path), (if uid == "disk" { 0o2777 } else { 0o3777 }, group()));
        assert_eq!(fs::write(path.join("big"), vec![0; 2 << 20]).is_ok(), uid == "disk");
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
        node.set_up(&pod, VolumeContent::Declared, "").await.unwrap();
        assert_eq!((access(&path).0, list_dir(&path).unwrap()), (0o700, vec!["big".into()]));
        node.volumes.tear_down(&uid.into()).await.unwrap();
        assert!(!path.exists());
    }
    node.assert_removes_all().await;
}

#[tokio::test]
async fn huge_pages_are_mounted() {
    // A user namespace cannot mount them.
    if !rustix::process::geteuid().is_root() || !Path::new("/sys/kernel/mm/hugepages/hugepages-2048kB").exists() {
        return eprintln!("skipped: this needs root and a kernel with huge pages of 2 MiB");
    }
    let Some(node) = node() else { return };
    let mut pod = pod("u", json!({"emptyDir": {"medium": "HugePages"}}), json!({}));
    let resources = from_value(json!({"requests": {"hugepages-2Mi": "2Mi"}})).unwrap();
    Arc::make_mut(&mut pod).spec.as_mut().unwrap().containers[0].resources = resources;
    let mounted = mounts_under(&node.set_up(&pod, VolumeContent::Declared, "").await.unwrap().host_path);
    assert!(mounted[0].contains(" - hugetlbfs ") && mounted[0].contains("pagesize=2M"), "{mounted:?}");
    node.assert_removes_all().await;
}

#[tokio::test]
async fn host_paths_are_checked() {
    let Some(node) = node() else { return };
    let cases = [
        ("missing", "", None),
        ("missing", "Directory", Some("is not a directory")),
        ("a/b", "DirectoryOrCreate", None),
        ("a/b", "Directory", None),
        ("a/b", "FileOrCreate", Some("is not a file")),
        ("a/f", "FileOrCreate", None),
        ("a/f", "File", None),
        ("a/f", "Socket", Some("is not a socket file")),
        ("missing/f", "FileOrCreate", Some("cannot create")),
        ("a/../a", "", Some("'..'")),
        ("/dev/null", "CharDevice", None),
        ("/dev/null", "BlockDevice", Some("hostPath type check failed: /dev/null is not a block device")),
    ];
    for (path, kind, complaint) in cases {
        let path = node.scratch.join(path);
        let pod = pod("u", json!({"hostPath": {"path": path, "type": kind}}), json!({}));
        match (node.set_up(&pod, VolumeContent::Declared, "").await, complaint) {
            (Ok(mount), None) => assert_eq!((mount.host_path, mount.relabel), (path, false)),
            (Err(error), Some(complaint)) => assert!(error.to_string().contains(complaint), "{error}"),
            (outcome, _) => panic!("{path:?} as {kind}: {outcome:?}"),
        }
    }
}

#[tokio::test]
async fn a_sub_path_is_pinned_until_its_container_starts_again() {
    let Some(node) = node() else { return };
    let secret = pod("secret", json!({"secret": {}}), json!({}));
    let bound = node.set_up(&secret, files("one"), "key").await.unwrap().host_path;
    assert_eq!(bound, node.scratch.join("root/pods/secret/volume-subpaths/v/c/0"));
    node.set_up(&secret, files("two"), "").await.unwrap();
    assert_eq!(fs::read(&bound).unwrap(), b"one");
    for _ in 0..2 {
        node.set_up(&secret, files("two"), "key").await.unwrap();
        assert_eq!((fs::read(&bound).unwrap(), mounts_under(&bound).len()), (b"two".into(), 1));
    }

    let data = node.data();
    let host = pod("host", json!({"hostPath": {"path": data}}), json!({}));
    let bound = node.set_up(&host, VolumeContent::Declared, "new").await.unwrap().host_path;
    fs::write(bound.join("kept"), "").unwrap();
    fs::rename(data.join("new"), data.join("moved")).unwrap();
    symlink(&node.scratch, data.join("new")).unwrap();
    assert_eq!(list_dir(&bound).unwrap(), ["kept"]);
    let refused = node.set_up(&host, VolumeContent::Declared, "new").await;
    assert!(matches!(refused, Err(Error::Failed { reason: Some("CreateContainerConfigError"), .. })), "{refused:?}");
    node.assert_removes_all().await;
    assert!(data.join("moved/kept").exists());
}

#[tokio::test]
async fn a_local_volume_gets_its_group_and_options_and_keeps_its_data() {
    let Some(node) = node() else { return };
    let (data, claim) = (node.data(), json!({"persistentVolumeClaim": {"claimName": "claim"}}));
    let local = || claimed(json!({"local": {"path": data}}));
    let close = || fs::set_permissions(data.join("precious"), fs::Permissions::from_mode(0o600)).unwrap();
    let with_policy = |uid, policy| pod(uid, claim.clone(), json!({"fsGroup": group(), "fsGroupChangePolicy": policy}));
    for (policy, mode) in [("OnRootMismatch", 0o660), ("OnRootMismatch", 0o600), ("Always", 0o660)] {
        node.assert_removes_all().await;
        close();
        let path = node.set_up(&with_policy("first", policy), local(), "").await.unwrap().host_path;
        assert!(path.ends_with("kubernetes.io~local-volume/pv"));
        assert_eq!(access(path.join("precious")), (mode, group()), "{policy}");
    }
    close();
    node.set_up(&with_policy("second", "Always"), local(), "").await.unwrap();
    assert_eq!(access(data.join("precious")).0, 0o600);

    let reader = pod("reader", json!({"persistentVolumeClaim": {"claimName": "claim", "readOnly": true}}), json!({}));
    let content = claimed(json!({"local": {"path": data}, "mountOptions": ["noexec"]}));
    let mount = node.set_up(&reader, content, "").await.unwrap();
    assert!(mount.read_only && fs::write(mount.host_path.join("new"), "").is_err());
    assert!(mounts_under(&mount.host_path)[0].contains("noexec"));
    let csi = claimed(json!({"csi": {"driver": "d", "volumeHandle": "h"}}));
    assert!(node.set_up(&reader, csi, "").await.unwrap_err().to_string().contains("needs an API server"));
    node.assert_removes_all().await;
    assert_eq!(list_dir(&data).unwrap(), ["precious"]);
}

#[tokio::test]
async fn tear_down_touches_nothing_that_others_mounted() {
    let Some(node) = node() else { return };
    let (data, home) = (node.data(), node.scratch.join("root/pods/u"));
    let secret = node.set_up(&pod("u", json!({"secret": {}}), json!({})), files("one"), "").await.unwrap();
    let empty = pod("u", json!({"emptyDir": {}}), json!({}));
    let inner = node.set_up(&empty, VolumeContent::Declared, "").await.unwrap().host_path.join("inner");
    let csi = home.join("volumes/kubernetes.io~csi/pv");
    for (target, complaint) in [(inner, "is a mount point"), (csi.join("mount"), "still mounted")] {
        fs::create_dir_all(&target).unwrap();
        mount_bind(&data, &target).unwrap();
        fs::write(target.with_file_name("vol_data.json"), "{}").unwrap();
        let error = node.volumes.remove(&"u".into()).await.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
        assert!(target.join("precious").exists() && !secret.host_path.exists());
        rustix::mount::unmount(&target, rustix::mount::UnmountFlags::empty()).unwrap();
    }
    assert!(csi.join("vol_data.json").exists());
    node.assert_removes_all().await;
}

#[tokio::test]
async fn tear_down_keeps_the_files_of_a_plugin_that_it_lacks() {
    let Some(node) = node() else { return };
    for place in ["kubernetes.io~csi/pv/mount", "kubernetes.io~iscsi/pv", "vendor~flex/pv"] {
        let volume = node.scratch.join("root/pods/u/volumes").join(place);
        fs::create_dir_all(&volume).unwrap();
        fs::write(volume.join("precious"), "").unwrap();
        let error = node.volumes.remove(&"u".into()).await.unwrap_err();
        assert!(error.to_string().contains(place), "{error}");
        fs::remove_file(volume.join("precious")).unwrap();
        node.assert_removes_all().await;
    }
}

#[tokio::test]
async fn mount_options_in_the_annotation_win() {
    let Some(node) = node() else { return };
    let persistent = json!({
        "metadata": {"name": "pv", "annotations": {"volume.beta.kubernetes.io/mount-options": "soft,vers=3"}},
        "spec": {"nfs": {"server": "server", "path": "/"}, "mountOptions": ["hard"]},
    });
    let node = node.with_mount_program(r#"echo "$@" > calls"#);
    let user = pod("u", json!({"persistentVolumeClaim": {"claimName": "claim"}}), json!({}));
    node.set_up(&user, VolumeContent::Claimed(serde_json::from_value(persistent).unwrap()), "").await.unwrap();
    let calls = fs::read_to_string(node.scratch.join("calls")).unwrap();
    assert!(calls.starts_with("-t nfs -o soft,vers=3 -- "), "{calls}");
}

#[tokio::test]
async fn nfs_goes_through_the_mount_program() {
    let Some(node) = node() else { return };
    node.data();
    let script = r#"echo "$@" >> calls
        case "$*" in *down:*) echo no route >&2; exit 32; esac
        for target; do :; done; mount --bind data "$target""#;
    let node = node.with_mount_program(script);
    let reader = pod("u", json!({"persistentVolumeClaim": {"claimName": "claim", "readOnly": true}}), json!({}));
    let export = || claimed(json!({"nfs": {"server": "fd00::1", "path": "/a b"}, "mountOptions": ["hard", "vers=4"]}));
    node.set_up(&reader, export(), "").await.unwrap();
    let path = node.set_up(&reader, export(), "").await.unwrap().host_path;
    let calls = fs::read_to_string(node.scratch.join("calls")).unwrap();
    assert_eq!(calls, format!("-t nfs -o hard,vers=4,ro -- [fd00::1]:/a b {}\n", path.display()));
    for (server, complaint) in [("down", "no route"), ("-o", "not the name")] {
        let inline = pod("inline", json!({"nfs": {"server": server, "path": "/"}}), json!({}));
        let error = node.set_up(&inline, VolumeContent::Declared, "").await.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    node.assert_removes_all().await;
    assert!(node.scratch.join("data/precious").exists());
}

#[test]
fn a_hung_mount_delays_only_its_own_pod() {
    let Some(node) = node() else { return };
    rustix::fs::mkfifoat(rustix::fs::CWD, node.scratch.join("gate"), rustix::fs::Mode::RWXU).unwrap();
    let node = node.with_mount_program("echo >> calls; read line < gate; exit 1");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let (moment, uid) = (Duration::from_millis(20), "hung".into());
        let hung = pod("hung", json!({"nfs": {"server": "server", "path": "/"}}), json!({}));
        for _ in 0..3 {
            assert!(tokio::time::timeout(moment, node.set_up(&hung, VolumeContent::Declared, "")).await.is_err());
        }
        assert!(tokio::time::timeout(moment, node.volumes.tear_down(&uid)).await.is_err());
        node.set_up(&pod("other", json!({"secret": {}}), json!({})), files("one"), "key").await.unwrap();
        node.volumes.remove(&"other".into()).await.unwrap();

        fs::write(node.scratch.join("gate"), "\n").unwrap();
        node.assert_removes_all().await;
        assert_eq!(fs::read(node.scratch.join("calls")).unwrap(), b"\n");
    });
}
