//! Random stacks of layers, against a model of the OCI's rules and against the walls of the store.

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt};

use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::{builder::*, fixture::*};

crate::cases![overlay_shows_what_the_layers_describe, nothing_outside_the_layer_changes];

fn check<S: Strategy>(cases: u32, strategy: &S, test: impl Fn(S::Value)) {
    let config = Config { cases, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Config::default() };
    let test = |value| {
        test(value);
        Ok(())
    };
    TestRunner::new(config).run(strategy, test).unwrap_or_else(|error| panic!("{error}"));
}

#[derive(Debug, Clone)]
enum Change {
    File(u8),
    Symlink,
    Dir(u32),
    Whiteout,
    Opaque,
}

/// The directories that an archive's entry for the change is in, the outermost first.
fn parents(path: &str, change: &Change) -> Vec<String> {
    let ends =
        path.match_indices('/').map(|(end, _)| end).chain(matches!(change, Change::Opaque).then_some(path.len()));
    ends.filter(|end| *end > 0).map(|end| path[..end].to_owned()).collect()
}

fn is_below(path: &str, dir: &str) -> bool {
    dir.is_empty() || path.strip_prefix(dir).is_some_and(|rest| rest.starts_with('/'))
}

/// Changes the tree, and gives the layer that should do the same.
fn apply(tree: &mut Listing, mut changes: Vec<(String, Change)>) -> Vec<u8> {
    // Nothing can be in what the same layer has made a file.
    let mut files = BTreeSet::new();
    changes.retain(|(path, change)| {
        let possible = !parents(path, change).iter().any(|parent| files.contains(parent));
        match change {
            Change::File(_) | Change::Symlink if possible => drop(files.insert(path.clone())),
            Change::Dir(_) if possible => drop(files.remove(path)),
            _ => {}
        }
        possible
    });
    // Whiteouts apply to the lower layers alone, wherever they come.
    for (gone, change) in &changes {
        match change {
            Change::Whiteout => tree.retain(|path, _| path != gone && !is_below(path, gone)),
            Change::Opaque => tree.retain(|path, _| !is_below(path, gone)),
            _ => {}
        }
    }
    let mut tar = Tar::new();
    for (path, change) in changes {
        for parent in parents(&path, &change) {
            if !tree.get(&parent).is_some_and(|brief| brief.starts_with("dir ")) {
                tree.insert(parent, "dir 755".into());
            }
        }
        let (dir, name) = path.rsplit_once('/').unwrap_or(("", &path));
        let brief;
        (tar, brief) = match change {
            Change::File(text) => (tar.file(&path, text.to_string()), Some(text.to_string())),
            Change::Symlink => (tar.symlink(&path, "/a"), Some("-> /a".into())),
            Change::Dir(mode) => (tar.dir(&path, mode), Some(format!("dir {mode:o}"))),
            Change::Whiteout => (tar.file(&format!("{dir}/.wh.{name}"), ""), None),
            Change::Opaque => (tar.file(&format!("{path}/.wh..wh..opq"), ""), None),
        };
        if let Some(brief) = brief {
            tree.retain(|other, _| brief.starts_with("dir ") || !is_below(other, &path));
            tree.insert(path, brief);
        }
    }
    tar.done()
}

fn overlay_shows_what_the_layers_describe() {
    let path = vec(select(&["a", "b"][..]), 1..4).prop_map(|names| names.join("/"));
    let change = prop_oneof![
        3 => any::<u8>().prop_map(Change::File),
        1 => Just(Change::Symlink),
        3 => select(&[0o700, 0o750, 0o1777][..]).prop_map(Change::Dir),
        2 => Just(Change::Whiteout),
        1 => Just(Change::Opaque),
    ];
    let entry = prop_oneof![60 => (path, change), 1 => Just((String::new(), Change::Opaque))];
    check(250, &vec(vec(entry, 0..8), 1..5), |layers| {
        let (t, mut expected) = (Fixture::new(), Listing::new());
        let layers = Vec::from_iter(layers.into_iter().map(|changes| apply(&mut expected, changes)));
        assert_eq!(t.files(&t.unpack(&layers).unwrap()), expected);
    });
}

fn nothing_outside_the_layer_changes() {
    // From a layer that is being built, `outside` is four levels up.
    let places = &[
        "a",
        "b",
        "a/b",
        "a/kept",
        "a/.wh.kept",
        "a/.wh..wh..opq",
        "UP",
        "UP/kept",
        "UP/new",
        "ROOT",
        "ROOT/kept",
    ][..];
    check(150, &vec((0..4, select(places), select(places)), 1..7), |entries| {
        let t = Fixture::new();
        let outside = t.path("outside");
        fs::create_dir(&outside).and_then(|()| fs::write(outside.join("kept"), "kept")).unwrap();
        let state = || {
            let changed = |path| t.path(path).metadata().map(|it| (it.ctime(), it.ctime_nsec(), it.mode(), it.nlink()));
            (list(&outside), ["outside", "outside/kept"].map(|path| changed(path).unwrap()))
        };
        let spell = |place: &str| place.replace("UP", "../../../../outside").replace("ROOT", outside.to_str().unwrap());
        let layer = entries.into_iter().fold(Tar::new(), |tar, (kind, path, target)| match kind {
            0 => tar.file(&spell(path), "new"),
            1 => tar.dir(&spell(path), 0o777),
            2 => tar.hard_link(&spell(path), &spell(target)),
            _ => tar.symlink(path.split('/').next().unwrap(), &spell(target)),
        });
        let before = state();
        if let Err(error) = t.unpack(&[layer.done()]) {
            assert!(error.to_string().contains("cannot unpack"), "{error}");
        }
        assert_eq!(state(), before);
    });
}
