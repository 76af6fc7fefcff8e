use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use ferrolet_storage::*;
use futures_util::FutureExt;
use rustix::fs::{Mode, OFlags};
use tempfile::tempdir;

use crate::mode;

#[test]
fn names_from_outside_form_no_other_path() {
    let dirs = PodDirs::new("/root");
    let pod = dirs.pod("u").unwrap();
    for name in ["", ".", "..", "../x", "a/b", "/a", "a\0", &"x".repeat(256)] {
        assert!(dirs.pod(name).is_err() && pod.container(name).is_err(), "{name:?}");
        assert!(pod.volume(Plugin::Secret, name).is_err() && pod.sub_path("v", name, 0).is_err(), "{name:?}");
    }
    let volume = pod.volume(Plugin::DownwardApi, "v").unwrap();
    assert_eq!(volume.path(), "/root/pods/u/volumes/kubernetes.io~downward-api/v");
}

#[test]
fn removal_follows_no_link_and_copes_with_depth_and_closed_directories() {
    let root = tempdir().unwrap();
    let (tree, kept) = (root.path().join("tree"), root.path().join("kept"));
    fs::create_dir_all(tree.join("closed/inner")).unwrap();
    fs::create_dir(&kept).unwrap();
    fs::write(kept.join("file"), "x").unwrap();
    symlink(&kept, tree.join("link")).unwrap();
    fs::set_permissions(tree.join("closed"), fs::Permissions::from_mode(0o000)).unwrap();
    let mut dir = rustix::fs::open(&tree, OFlags::DIRECTORY, Mode::empty()).unwrap();
    for _ in 0..3000 {
        rustix::fs::mkdirat(&dir, "deep", Mode::RWXU).unwrap();
        dir = rustix::fs::openat(&dir, "deep", OFlags::DIRECTORY, Mode::empty()).unwrap();
    }
    drop(dir);

    remove_tree(&tree).unwrap();
    remove_tree(&tree).unwrap();
    remove_tree(&tree.join("no/parent")).unwrap();
    symlink(&kept, &tree).unwrap();
    remove_tree(&tree).unwrap();
    assert_eq!(list_dir(root.path()).unwrap(), ["kept"]);
    assert!(kept.join("file").exists());
}

#[test]
fn a_replaced_file_has_its_mode_and_leaves_no_draft() {
    let root = tempdir().unwrap();
    let path = root.path().join("state");
    replace_file(&path, b"one", 0o600).unwrap();
    replace_file(&path, b"two", 0o666).unwrap();
    assert_eq!((fs::read(&path).unwrap(), mode(&path)), (b"two".into(), 0o666));
    fs::create_dir(root.path().join("dir")).unwrap();
    assert!(replace_file(&root.path().join("dir"), b"", 0o600).is_err());
    assert_eq!(list_dir(root.path()).unwrap(), ["dir", "state"]);
}

#[test]
fn a_sub_path_stays_in_its_volume() {
    let root = tempdir().unwrap();
    let volume = root.path().canonicalize().unwrap().join("volume");
    fs::create_dir_all(volume.join("real")).unwrap();
    fs::set_permissions(&volume, fs::Permissions::from_mode(0o2777)).unwrap();
    let inside = volume.join("real");
    let links = [("in", "real"), ("absolute", inside.to_str().unwrap()), ("up", ".."), ("dangling", "../new")];
    for (name, target) in links {
        symlink(target, volume.join(name)).unwrap();
    }
    for (sub_path, found) in [("in", "real"), ("absolute", "real"), ("./in//a/b/", "real/a/b"), ("", "")] {
        assert_eq!(SubPath::open(&volume, sub_path).unwrap().path, volume.join(found));
    }
    assert_eq!(mode(volume.join("real/a/b")), 0o2777);
    for sub_path in ["up", "up/new", "dangling", "dangling/x", "..", "real/../real", "/real"] {
        assert!(SubPath::open(&volume, sub_path).is_err(), "{sub_path}");
    }
    assert_eq!(list_dir(root.path()).unwrap(), ["volume"]);
}

#[tokio::test]
async fn a_whole_pod_waits_for_its_own_volumes_only() {
    let turns = Turns::default();
    let first = turns.volume("a", "one").await;
    assert!(turns.volume("a", "one").now_or_never().is_none());
    assert!(turns.volume("a", "two").now_or_never().is_some());
    assert!(turns.pod("b").now_or_never().is_some());
    let mut whole = Box::pin(turns.pod("a"));
    assert!((&mut whole).now_or_never().is_none());
    drop(first);
    let _whole = whole.await;
    assert!(turns.volume("a", "two").now_or_never().is_none());
}
