//! Removal, holders, power cuts and damage.

use std::{fs, os::unix::fs::MetadataExt};

use ferrolet_images::{Error, Store, Usage};

use crate::{builder::*, fixture::*, registry::*};

crate::cases![
    layers_go_with_their_last_user,
    power_cut_spoils_only_what_had_not_reached_the_disk,
    damage_is_mended_by_a_pull,
    damaged_hold_keeps_every_layer,
    later_format_is_left_alone,
];

fn layers_go_with_their_last_user() {
    let t = Fixture::new();
    assert_eq!(t.store.dir().metadata().unwrap().mode() & 0o777, 0o700);
    let [a, b] = ["a", "b"].map(|own| t.unpack(&[layer("base", "0"), layer("own", own)]).unwrap());
    t.run(t.store.hold("one", &b.id));
    for holder in ["one", "two"] {
        assert_eq!(t.run(t.store.hold(holder, &a.id)).lower, a.lower);
    }
    assert_fails(t.runtime.block_on(t.store.hold("../three", &a.id)), "cannot be the name of a file");

    for image in [&a, &b, &b] {
        t.run(t.store.remove(&image.id));
    }
    assert!(matches!(t.runtime.block_on(t.store.hold("three", &a.id)), Err(Error::NotFound(_))));
    let restarted = t.run(Store::open(t.store.dir()));
    assert_eq!((t.run(restarted.list()), t.names_in("holds")), (vec![], vec!["one".into(), "two".into()]));
    t.run(restarted.release("one"));
    t.run(restarted.collect());
    assert_eq!((t.names_in("layers").len(), t.files(&a)), (2, listing(&[("base", "0"), ("own", "a")])));

    t.run(restarted.release("two"));
    t.run(restarted.release("two"));
    t.assert_empty();
    assert_eq!(t.run(t.store.usage()), Usage::default());
}

fn power_cut_spoils_only_what_had_not_reached_the_disk() {
    let (t, registry) = (Fixture::new(), Registry::start());
    let built = ["old", "new"].map(|own| Built::new(&[layer("base", "0"), layer("own", own)]));
    let [old, new] =
        [0, 1].map(|n| t.import(&oci_archive(&[built[n].descriptor()], &built[n].parts()), None).unwrap().remove(0));
    let tree = new.lower.base.join(&new.lower.dirs[0]);
    fs::remove_file(tree.with_file_name("synced")).unwrap();
    t.run(Store::open(t.store.dir()));
    assert!(t.find(&new.id).is_some(), "within one boot the page cache has it all");

    fs::write(tree.join("own"), "").unwrap();
    fs::write(t.path("store/boot"), "an earlier one").unwrap();
    t.run(Store::open(t.store.dir()));
    assert_eq!(t.run(t.store.list()), [old]);
    assert_eq!(t.files(&t.pull(&registry.push("1", &built[1])).unwrap())["own"], "new");
    assert_eq!(registry.fetches_of(&built[1].blobs[0]), 0);
    t.settle();
}

fn damage_is_mended_by_a_pull() {
    let (registry, built) = (Registry::start(), Built::version("1"));
    let name = registry.push("1", &built);
    for part in
        ["format", "boot", "lock", "names", "images/ID", "layers/LAYER/usage", "layers/LAYER/fs", "layers/LAYER"]
    {
        for scramble in [false, true] {
            let t = Fixture::new();
            t.import(&oci_archive(&[built.descriptor()], &built.parts()), Some(&name)).unwrap();
            let path =
                t.store.dir().join(part.replace("ID", &built.id()[7..]).replace("LAYER", &t.names_in("layers")[0]));
            ferrolet_storage::remove_tree(&path).unwrap();
            if scramble {
                fs::write(&path, b"{\"\xff").unwrap();
            }
            t.run(Store::open(t.store.dir()));
            for image in t.run(t.store.list()).into_iter().chain([t.pull(&name).expect(part)]) {
                assert_eq!(t.files(&image)["version"], "1", "{part}");
            }
            t.settle();
        }
    }
}

fn damaged_hold_keeps_every_layer() {
    let t = Fixture::new();
    let image = t.unpack(&[layer("a", "1")]).unwrap();
    t.run(t.store.hold("running", &image.id));
    fs::write(t.path("store/holds/running"), "").unwrap();
    t.run(t.store.collect());
    assert_eq!(t.files(&image)["a"], "1");
    t.run(t.store.release("running"));
    t.assert_empty();
}

fn later_format_is_left_alone() {
    let t = Fixture::new();
    assert_eq!(fs::read_to_string(t.path("store/format")).unwrap(), "1\n");
    fs::write(t.path("store/format"), "2\n").unwrap();
    assert_fails(t.runtime.block_on(Store::open(t.store.dir())), "has format 2");
}
