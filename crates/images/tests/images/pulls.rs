//! Pulls that go well, and images that are refused.

use ferrolet_images::{ImageConfig, Progress};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{builder::*, fixture::*, registry::*};

crate::cases![
    image_is_found_by_each_of_its_names,
    every_compression_is_read,
    index_gives_this_machines_image,
    layers_are_fetched_once,
    unchanged_tag_costs_no_download,
    tag_moves_to_the_new_image,
    most_layers_fit_one_mount,
    what_is_not_a_usable_image_is_refused,
    mirrors_come_first,
    bad_settings_name_their_file,
];

fn image_is_found_by_each_of_its_names() {
    let (t, registry, mut built) = (Fixture::new(), Registry::start(), Built::new(&[layer("a", "1"), layer("b", "2")]));
    built.config["config"] = json!({
        "Entrypoint": ["run"], "Cmd": null, "Env": ["A=1"], "User": "7:8", "WorkingDir": "/w", "StopSignal": "SIGQUIT",
        "Volumes": {"/data": {}}, "Labels": {"any": "thing"},
    });
    let (name, seen) = (registry.push("latest", &built), Mutex::new(Vec::new()));
    let repository = name.trim_end_matches(":latest");
    let image = t.run(t.store.pull(repository, None, &|progress| seen.lock().push(progress)));

    let by_digest = format!("{repository}@{}", digest(&built.manifest_json()));
    assert_eq!(
        (&image.id, &image.tags[..], &image.digests[..]),
        (&built.id(), &[name.clone()][..], &[by_digest.clone()][..])
    );
    let config = ImageConfig {
        entrypoint: vec!["run".into()],
        cmd: vec![],
        env: vec!["A=1".into()],
        user: "7:8".into(),
        working_dir: "/w".into(),
        stop_signal: "SIGQUIT".into(),
        volumes: vec!["/data".into()],
    };
    assert_eq!(image.config, config);
    assert_eq!(t.files(&image), listing(&[("a", "1"), ("b", "2")]));
    let bytes = built.blobs.concat().len() as u64;
    assert_eq!(seen.lock().last(), Some(&Progress { bytes, total_bytes: bytes, layers: 2, total_layers: 2 }));

    let other_tag = by_digest.replace('@', ":other@");
    for wanted in [&name, repository, &by_digest, &other_tag, &image.id, &image.id[7..], &image.id[7..19]] {
        assert_eq!(t.find(wanted).as_ref(), Some(&image), "{wanted}");
    }
    for unknown in [&format!("{repository}:other"), &image.id[7..18], &digest(b"")] {
        assert_eq!(t.find(unknown), None, "{unknown}");
    }
    assert_eq!(t.run(t.store.list()), [image]);
}

fn every_compression_is_read() {
    let layers = ["plain", "gzip", "members", "zstd", "frames"].map(|name| layer(name, name));
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let skippable = vec![0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 9];
    let blobs = vec![
        layers[0].clone(),
        gzip(&layers[1]),
        [gzip(&layers[2][..700]), gzip(&layers[2][700..])].concat(),
        zstd(&layers[3]),
        [skippable, zstd(&layers[4][..700]), zstd(&layers[4][700..])].concat(),
    ];
    let built = Built { blobs, ..Built::new(&layers) };
    let docker = built.manifest().to_string().replace("oci.image.config.v1", "docker.container.image.v1");
    let docker = docker.replace("oci.image.layer.v1.tar+gzip", "docker.image.rootfs.diff.tar.gzip");
    let (t, registry) = (Fixture::new(), Registry::start());
    registry.add(&built.parts());
    let files = t.files(&t.pull(&registry.tag("1", docker.as_bytes())).unwrap());
    assert!(files.len() == 5 && files.iter().all(|(name, text)| name == text), "{files:?}");
}

pub fn for_platform(mut entry: Value, os: &str) -> Value {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        same => same,
    };
    entry["platform"] = json!({"os": os, "architecture": architecture});
    entry
}

fn index_gives_this_machines_image() {
    let (t, registry, ours) = (Fixture::new(), Registry::start(), Built::version("ours"));
    let theirs = for_platform(Built::version("theirs").descriptor(), "windows");
    let mut nested = index(&[theirs.clone(), for_platform(ours.descriptor(), "linux")]);
    registry.add(&ours.parts());
    for depth in 1..=4 {
        let name = registry.tag("1", &nested);
        let image = t.pull(&name).unwrap();
        assert_eq!((&image.id, image.digests.len()), (&ours.id(), depth));
        assert_eq!(t.pull(&format!("{name}@{}", digest(&nested))).unwrap(), image);
        nested = index(&[descriptor("index.v1+json", &nested)]);
    }
    assert_fails(t.pull(&registry.tag("deep", &nested)), "nested deeper than the limit of 4");
    let message = assert_fails(t.pull(&registry.tag("other", &index(&[theirs]))), "no match for platform linux/");
    assert!(message.contains("windows/"), "{message}");
}

fn layers_are_fetched_once() {
    let (t, registry, base) = (Fixture::new(), Registry::start(), large_layer(1 << 20));
    let images = ["a", "b", "c", "a"].map(|own| (own, Built::new(&[base.clone(), layer("own", own)])));
    let names = images.each_ref().map(|(tag, built)| registry.push(tag, built));
    let pulled = t.run(futures_util::future::try_join_all(names.iter().map(|name| t.store.pull(name, None, &|_| {}))));
    for ((own, built), image) in images.iter().zip(&pulled) {
        assert_eq!(t.files(image)["own"], *own);
        assert_eq!(Vec::from_iter(built.blobs.iter().map(|blob| registry.fetches_of(blob))), [1, 1]);
    }
    let usage = t.run(t.store.usage());
    assert_eq!((pulled[0].size, usage.bytes, usage.inodes), ((1 << 20) + 4096, (1 << 20) + 3 * 4096, 4));
}

fn unchanged_tag_costs_no_download() {
    let (t, registry) = (Fixture::new(), Registry::start());
    let name = registry.push("1", &Built::version("1"));
    let (image, before) = (t.pull(&name).unwrap(), registry.requests().len());
    assert_eq!(t.pull(&name).unwrap(), image);
    let asked = registry.requests().into_iter().skip(before).filter(|request| request.path != "/v2/");
    assert_eq!(Vec::from_iter(asked.map(|request| request.method)), ["HEAD"]);

    registry.rule(|request, answer| if request.method == "HEAD" { Answer::new(405, "") } else { answer });
    assert_eq!(t.pull(&name).unwrap(), image);
    registry.rule(|_, _| Answer::new(403, ""));
    assert_fails(t.pull(&image.digests[0]), "403 Forbidden");
}

fn tag_moves_to_the_new_image() {
    let (t, registry) = (Fixture::new(), Registry::start());
    let old = t.pull(&registry.push("1", &Built::version("old"))).unwrap();
    let new = t.pull(&registry.push("1", &Built::version("new"))).unwrap();
    assert_eq!(t.find(&old.tags[0]), Some(new));
    let old = t.find(&old.digests[0]).unwrap();
    assert_eq!((old.tags.len(), t.files(&old)), (0, listing(&[("version", "old")])));
}

fn most_layers_fit_one_mount() {
    let (t, registry) = (Fixture::new(), Registry::start());
    // Each comes twice, which overlayfs would refuse of one directory.
    let mut layers = Vec::from_iter((0..128).map(|n| layer(&format!("{}", n % 64), "x")));
    assert_eq!(t.files(&t.pull(&registry.push("most", &Built::new(&layers))).unwrap()).len(), 64);
    layers.push(layer("one more", "x"));
    assert_fails(t.pull(&registry.push("more", &Built::new(&layers))), "129 layers");
}

fn what_is_not_a_usable_image_is_refused() {
    let (t, registry, built) = (Fixture::new(), Registry::start(), Built::version("1"));
    registry.add(&built.parts());
    let own = built.manifest()["layers"][0].clone();
    for (field, value, expected) in [
        ("/schemaVersion", json!(1), "schema version 1"),
        ("/config", Value::Null, "either an index or an image"),
        ("/config/mediaType", json!("application/vnd.cncf.helm.config.v1+json"), "not a container image"),
        ("/config/size", json!(9 << 20), "over the limit of 8 MiB"),
        ("/layers", json!([]), "0 layers"),
        ("/layers", json!([own, own]), "2 layers and the configuration 1"),
        ("/layers/0/mediaType", json!("application/vnd.oci.image.layer.v1.tar+gzip+encrypted"), "not supported"),
        ("/layers/0/digest", json!("sha256:../../x"), "not a SHA-256 digest"),
        ("/layers/0/digest", json!(digest(b"absent")), "404 Not Found"),
        ("/layers/0/size", json!(10), "longer than the 10 bytes"),
        ("/layers/0/size", json!(u64::MAX), "the content ends after"),
    ] {
        let mut manifest = built.manifest();
        *manifest.pointer_mut(field).unwrap() = value;
        assert_fails(t.pull(&registry.tag("1", manifest.to_string().as_bytes())), expected);
        t.assert_empty();
    }
    assert_fails(t.pull(&registry.tag("1", b"<html>")), "the manifest is not valid");
    assert_fails(t.pull(&registry.tag("1", &vec![b' '; (8 << 20) + 1])), "over the limit of 8 MiB");
    assert_fails(t.pull(&format!("{}-absent", registry.tag("1", b""))), "404 Not Found: manifest unknown");
    assert_fails(t.pull("Not Valid"), "couldn't parse image name");
}

fn mirrors_come_first() {
    let (t, [empty, mirror, registry]) = (Fixture::new(), [(); 3].map(|()| Registry::start()));
    let mirrors = format!("{{mirrors: [{{url: '{}'}}, {{url: '{}/v2/cache/'}}]}}", empty.url(), mirror.url());
    let settings = format!("docker.io: {mirrors}\n127.0.0.1:{}: {mirrors}", registry.port);
    std::fs::write(t.path("registries.yaml"), settings).unwrap();

    let built = Built::version("mirrored");
    mirror.push("1", &built);
    assert_eq!(t.pull("web:1").unwrap().tags, ["docker.io/library/web:1"]);
    let (first, second) = (&empty.requests()[0], &mirror.requests()[0]);
    assert_eq!((&*first.path, &*first.fields["ns"]), ("/v2/library/web/manifests/1", "docker.io"));
    assert_eq!(second.path, "/v2/cache/library/web/manifests/1");

    // A mirror with the manifest and a bad layer is passed over too.
    let built = Built::version("direct");
    mirror.push("2", &built);
    let name = registry.push("2", &built);
    mirror.rule(move |request, answer| if request.is_for(&built.blobs[0]) { Answer::new(200, "bad") } else { answer });
    assert_eq!(t.files(&t.pull(&name).unwrap())["version"], "direct");
}

fn bad_settings_name_their_file() {
    let (t, registry) = (Fixture::new(), Registry::start());
    let (name, host) = (registry.push("1", &Built::version("1")), format!("127.0.0.1:{}", registry.port));
    for (settings, expected) in [
        ("a: [".to_owned(), "registries.yaml: line 1"),
        ("a: {mirror: []}".to_owned(), "registries.yaml: a.mirror: unknown field"),
        (
            format!("{host}: {{mirrors: [{{url: 'http://registry.test'}}]}}"),
            "a mirror: http://registry.test/: only https",
        ),
    ] {
        std::fs::write(t.path("registries.yaml"), settings).unwrap();
        assert_fails(t.pull(&name), expected);
    }
    std::fs::write(t.path("registries.yaml"), "# Nothing yet.\n").unwrap();
    t.pull(&name).unwrap();
}
