//! Imports.

use serde_json::{Value, json};

use crate::{builder::*, fixture::*, pulls::for_platform};

crate::cases![docker_archive_gives_each_image_its_tags, oci_archive_is_named_by_annotations, bad_archives_say_why];

fn docker_archive_gives_each_image_its_tags() {
    let (t, base, top) = (Fixture::new(), layer("a", "1"), layer("b", "2"));
    let [one, two] = [Built::new(std::slice::from_ref(&base)), Built::new(&[base.clone(), top.clone()])];
    let list = json!([
        {"Config": "one.json", "RepoTags": ["one:1", "example.test/one:2"], "Layers": ["1/layer.tar"]},
        {"Config": "two.json", "RepoTags": null, "Layers": ["2/layer.tar", "3/layer.tar"]},
    ]);
    let archive = Tar::new().dir("1", 0o755).file("1/layer.tar", base).symlink("2/layer.tar", "../1/layer.tar");
    let archive =
        archive.file("3/layer.tar", top).file("one.json", one.config_json()).file("two.json", two.config_json());
    let archive = archive.file("manifest.json", list.to_string()).done();

    assert_fails(t.import(&archive, Some("both")), "holds 2 images");
    let images = t.import(&gzip(&archive), None).unwrap();
    assert_eq!(images[0].tags, ["docker.io/library/one:1", "example.test/one:2"]);
    assert_eq!((&images[1].id, t.files(&images[1])), (&two.id(), listing(&[("a", "1"), ("b", "2")])));
    assert_eq!((t.names_in("layers").len(), t.names_in("scratch").len()), (2, 0));
}

fn oci_archive_is_named_by_annotations() {
    let (built, standard) = (Built::version("1"), "org.opencontainers.image.ref.name");
    let annotated = |mut entry: Value, annotations: &Value| {
        entry["annotations"] = annotations.clone();
        entry
    };
    for (annotations, name, expected) in [
        (json!({"io.containerd.image.name": "a.test/b:1", standard: "1"}), None, &["a.test/b:1"][..]),
        (json!({standard: "b:2"}), Some("c"), &["docker.io/library/b:2", "docker.io/library/c:latest"]),
        (json!({standard: "latest"}), None, &[]),
    ] {
        // The other platform's parts are left out, as `ctr export` does.
        let entries =
            [for_platform(Built::version("2").descriptor(), "windows"), for_platform(built.descriptor(), "linux")];
        let archive = oci_archive(&entries.map(|entry| annotated(entry, &annotations)), &built.parts());
        let images = Fixture::new().import(&archive, name).unwrap();
        assert_eq!((images.len(), &images[0].id), (1, &built.id()));
        assert_eq!(images[0].tags, expected);
    }
}

fn bad_archives_say_why() {
    let (t, built) = (Fixture::new(), Built::version("1"));
    let whole = oci_archive(&[built.descriptor()], &built.parts());
    for (archive, expected) in [
        (vec![], "not an archive of images"),
        (b"some text".to_vec(), "not a tar archive"),
        (layer("etc/passwd", ""), "not an archive of images"),
        (whole[..600].to_vec(), "ends within a file"),
        (oci_archive(&[], &[]), "holds no image"),
        (oci_archive(&[built.descriptor()], &built.parts()[..2]), "the archive lacks sha256:"),
        (layer("manifest.json", r#"[{"Config": "../../format", "Layers": []}]"#), "the archive lacks \"../../format\""),
    ] {
        assert_fails(t.import(&archive, None), expected);
        t.assert_empty();
    }
}
