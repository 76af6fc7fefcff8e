//! `ferrolet images`, against the cluster's real registries. Each case has a store of its own.

use ferrolet_testbed::Output;
use ferrolet_testbed::images::{BUSYBOX, BUSYBOX_2, PASSWORD, PRIVATE_BUSYBOX, USER};

use crate::harness::*;

const NO_STORE: &str = "has no image store";

pub const CASES: &[Case] = &[
    case!(images_are_pulled_listed_and_removed).stock_fails(NO_STORE),
    case!(password_opens_a_private_registry).stock_fails(NO_STORE),
    case!(archive_is_imported_from_a_pipe).stock_fails(NO_STORE),
];

fn root_dir(t: &Test) -> String {
    format!("/var/lib/image-stores/{}", t.namespace)
}

fn images(t: &Test, arguments: &[&str], input: &str) -> Result<Output> {
    let mut command = t.cluster.command(t.agent.program());
    t.cluster.output(command.args(["images", "--root-dir", &root_dir(t)]).args(arguments), input)
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

#[track_caller]
fn assert_refused(output: &Output, part: &str) {
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert_contains(&output.stderr, part);
}

fn images_are_pulled_listed_and_removed(t: &Test) -> Result<()> {
    assert_refused(&images(t, &[], "")?, "there is no image store");
    assert_refused(&images(t, &["pull", "localhost:5000/absent:1"], "")?, "404 Not Found: manifest unknown");
    for image in [BUSYBOX, BUSYBOX_2] {
        assert_contains(&printed(images(t, &["pull", image], "")?), image);
    }
    let image: Value = printed(images(t, &["inspect", BUSYBOX_2], "")?).parse()?;
    assert_eq!(image["config"]["env"], json!(["PATH=/bin", "IMAGE_VERSION=2"]));
    let tree = format!("{}/{}", text(&image["lower"]["base"]), text(&image["lower"]["dirs"][0]));
    assert_eq!(t.cluster.run(t.cluster.command("chroot").args([&tree, "/bin/id", "-u", "nobody"]))?.trim(), "65534");

    let short_id = &text(&image["id"])[7..19];
    assert_contains(&printed(images(t, &[], "")?), &format!("{BUSYBOX_2}   {short_id}"));
    assert_refused(&images(t, &["remove", BUSYBOX, "absent"], "")?, "image \"absent\" is not present");
    printed(images(t, &["remove", short_id], "")?);
    let left: Value = printed(images(t, &["list", "--json"], "")?).parse()?;
    assert_eq!((&left[0]["tags"], &left[0]["lower"], &left[1]), (&json!([BUSYBOX]), &image["lower"], &Value::Null));
    Ok(())
}

fn password_opens_a_private_registry(t: &Test) -> Result<()> {
    let pull = ["pull", PRIVATE_BUSYBOX, "--username", USER];
    assert_refused(&images(t, &pull[..2], "")?, "401 Unauthorized");
    assert_refused(&images(t, &pull, "wrong\n")?, "401 Unauthorized");
    assert_contains(&printed(images(t, &pull, &format!("{PASSWORD}\n"))?), PRIVATE_BUSYBOX);
    Ok(())
}

fn archive_is_imported_from_a_pipe(t: &Test) -> Result<()> {
    let script = r#"set -e; mkdir -p "$1/saved/files"; cd "$1/saved"
        echo hello > files/greeting; tar -cf layer.tar -C files .
        echo "{\"rootfs\": {\"diff_ids\": [\"sha256:$(sha256sum layer.tar | cut -c-64)\"]}}" > config.json
        echo '[{"Config": "config.json", "RepoTags": ["saved:1"], "Layers": ["layer.tar"]}]' > manifest.json
        tar -cz . | "$0" images --root-dir "$1" import - --name other
        cat "$1"/builtin/images/layers/*/fs/greeting"#;
    let output = t.cluster.run(t.cluster.command("sh").args(["-c", script]).arg(t.agent.program()).arg(root_dir(t)))?;
    ["docker.io/library/saved:1", "docker.io/library/other:latest", "hello"]
        .iter()
        .for_each(|it| assert_contains(&output, it));
    Ok(())
}
