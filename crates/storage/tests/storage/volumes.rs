use std::{collections::BTreeMap, fs, os::unix::fs::symlink, sync::Arc};

use ferrolet_backend::{Error, PodExt, PodStorage, VolumeContent, VolumeFile, api::Pod};
use ferrolet_storage::*;
use proptest::{collection, prelude::*};
use serde_json::json;
use tempfile::tempdir;

use crate::{mode, seeded};

fn file(path: &str, data: &str) -> VolumeFile {
    VolumeFile { path: path.into(), data: data.to_owned().into(), mode: 0o666, owner: None }
}

fn pod(spec: serde_json::Value) -> Arc<Pod> {
    Arc::new(serde_json::from_value(json!({"metadata": {"uid": "u"}, "spec": spec})).unwrap())
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn a_volume_shows_exactly_its_last_version(
        versions in collection::vec(collection::btree_map("[ab]|[cd]/[ab]|e/f/[ab]", "[xy]?", 0..4), 1..5),
    ) {
        let root = tempdir().unwrap();
        let mut last: Option<BTreeMap<_, _>> = None;
        for version in versions {
            let files: Vec<_> = version.iter().map(|(path, data)| file(path, data)).collect();
            let write = || write_files(root.path(), &files, None, &["nested/in".into()]).unwrap();
            prop_assert_eq!(write(), last.as_ref() != Some(&version));
            let names = list_dir(root.path()).unwrap();
            prop_assert!(!write());
            prop_assert_eq!(&list_dir(root.path()).unwrap(), &names);

            let mut expected: Vec<_> = version.keys().map(|path| &path[..1]).collect();
            expected.dedup();
            prop_assert_eq!(&names[1..], [&["..data"], &expected[..], &["nested"]].concat());
            for (path, data) in &version {
                prop_assert_eq!(&fs::read_to_string(root.path().join(path)).unwrap(), data);
                prop_assert_eq!(mode(root.path().join(path)), 0o666);
            }
            last = Some(version);
        }
    }
}

#[test]
fn bad_paths_are_refused_before_anything_is_written() {
    let root = tempdir().unwrap();
    for path in ["", ".", "/a", "../a", "a/../b", "..data", "./..x", "good/below", &"x".repeat(256)] {
        let refused = write_files(root.path(), &[file("good", ""), file(path, "")], None, &[]);
        assert!(matches!(refused, Err(FileError::Invalid(_))), "{path:?}");
    }
    assert!(list_dir(root.path()).unwrap().is_empty());
}

#[test]
fn a_damaged_volume_is_repaired_without_following_its_links() {
    let (root, outside) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(outside.path().join("a"), "1").unwrap();
    for name in ["..data", "..data_tmp", "..old", "nested"] {
        symlink(outside.path(), root.path().join(name)).unwrap();
    }
    assert!(write_files(root.path(), &[file("a", "1")], None, &["nested/in".into()]).unwrap());
    assert_eq!(list_dir(outside.path()).unwrap(), ["a"]);
    fs::remove_file(root.path().join("a")).unwrap();
    assert!(!write_files(root.path(), &[file("a", "1")], None, &[]).unwrap());
    assert_eq!(list_dir(root.path()).unwrap()[1..], ["..data", "a"]);
}

#[test]
fn fs_group_adds_access_and_follows_no_link() {
    let group = rustix::process::getgid().as_raw();
    let group = FsGroup::of(&pod(json!({"containers": [], "securityContext": {"fsGroup": group}}))).unwrap().unwrap();
    let (root, outside) = (tempdir().unwrap(), tempdir().unwrap());
    write_files(root.path(), &[VolumeFile { mode: 0o600, ..file("d/token", "") }], Some(group), &[]).unwrap();
    assert_eq!([mode(root.path().join("d")), mode(root.path().join("d/token"))], [0o2755, 0o640]);

    let before = mode(outside.path());
    symlink(outside.path(), root.path().join("link")).unwrap();
    assert!(!group.owns_root(outside.path()).unwrap());
    group.apply(root.path()).unwrap();
    assert!(group.owns_root(root.path()).unwrap());
    assert_eq!([mode(root.path().join("d")), mode(root.path().join("d/token"))], [0o2775, 0o660]);
    assert_eq!(mode(outside.path()), before);
}

#[test]
fn a_tree_of_thousands_of_files_gets_its_group_and_is_removed() {
    let group = json!({"fsGroup": rustix::process::getgid().as_raw()});
    let group = FsGroup::of(&pod(json!({"containers": [], "securityContext": group}))).unwrap().unwrap();
    let scratch = tempdir().unwrap();
    let root = scratch.path().join("volume");
    let paths = Vec::from_iter((0..2000).map(|n| root.join(format!("{}/{}/{n}", n % 3, n % 7))));
    for path in &paths {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let created = std::fs::File::create(path).unwrap();
        rustix::fs::fchmod(created, rustix::fs::Mode::from_raw_mode(0o4500)).unwrap();
    }
    group.apply(&root).unwrap();
    assert!(paths.into_iter().all(|path| mode(path) == 0o4760));
    ferrolet_storage::remove_tree(&root).unwrap();
    assert!(!root.exists());
}

#[test]
fn only_mounts_directly_inside_a_volume_are_nested() {
    let mounts = [("v", "/etc/app/"), ("a", "/etc/app/x/y"), ("b", "/etc/app/x/y/z"), ("c", "/etc/app/../apple")];
    let mounts = mounts.map(|(name, path)| json!({"name": name, "mountPath": path}));
    let other = json!({"name": "d", "volumeMounts": [{"name": "a", "mountPath": "/etc/app/other"}]});
    let pod = pod(json!({"containers": [{"name": "c", "volumeMounts": mounts}, other]}));
    assert_eq!(nested_mount_points(&pod, "v"), ["x/y"]);
}

#[tokio::test]
async fn directories_serve_a_pod_from_start_to_end() {
    let root = tempdir().unwrap();
    let storage = Directories::new(root.path(), Owners::Agent);
    let pod = pod(json!({
        "volumes": [{"name": "s", "secret": {}}, {"name": "e", "emptyDir": {}}, {"name": "n", "hostPath": {"path": "/"}}],
        "containers": [{"name": "c", "volumeMounts": [{"name": "s", "mountPath": "/s"}, {"name": "e", "mountPath": "/e"}]}],
    }));
    let (volumes, container) = (pod.volumes(), &pod.containers()[0]);
    storage.set_up(&pod, &volumes[0], VolumeContent::Files(vec![file("key", "value")])).await.unwrap();
    storage.set_up(&pod, &volumes[1], VolumeContent::Declared).await.unwrap();
    assert!(storage.set_up(&pod, &volumes[2], VolumeContent::Declared).await.is_err());

    let mounts = storage.mounts(&pod, container, &["key".into(), String::new()]).await.unwrap();
    assert_eq!(fs::read(&mounts[0].host_path).unwrap(), b"value");
    assert_eq!((mounts[0].read_only, mounts[1].read_only, mode(&mounts[1].host_path)), (true, false, 0o777));
    symlink("..", mounts[1].host_path.join("out")).unwrap();
    let refused = storage.mounts(&pod, container, &[String::new(), "out".into()]).await;
    assert!(matches!(refused, Err(Error::Failed { reason: Some("CreateContainerConfigError"), .. })));

    storage.tear_down(&"u".into()).await.unwrap();
    assert!(!mounts[1].host_path.exists());
    assert_eq!(storage.pods().await.unwrap(), ["u".into()]);
    storage.remove(&"u".into()).await.unwrap();
    assert_eq!(storage.pods().await.unwrap(), []);
}
