//! Getting images: pull policies, failures and pull secrets.

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrolet_testbed::images::{PASSWORD, PRIVATE_BUSYBOX, PRIVATE_REGISTRY, REGISTRY, USER};

use crate::harness::*;

pub const CASES: &[Case] = &[
    case!(failed_pull_is_retried),
    case!(policy_decides_whether_to_pull),
    case!(bad_images_say_why),
    case!(digest_names_an_image),
    case!(secrets_open_a_private_registry),
    case!(private_image_is_refused_without_a_good_secret),
    case!(missing_secret_only_warns),
    case!(entrypoint_and_arguments_combine),
];

const PULL_FAILED: &[&str] = &["ErrImagePull", "ImagePullBackOff"];

fn printing_version(image: &str, policy: &str) -> Value {
    running("echo $IMAGE_VERSION", json!({"image": image, "imagePullPolicy": policy}))
}

fn failed_pull_is_retried(t: &Test) -> Result<()> {
    let image = format!("{REGISTRY}/late:1");
    t.create("pod", sleeping(json!({"image": image})))?;
    assert_contains(&t.wait_stuck("pod", PULL_FAILED)?, &image);
    t.wait_event("pod", "Failed", &format!("Failed to pull image \"{image}\""))?;
    t.cluster.push_busybox(&image, "late")?;
    assert_eq!(restarts(&t.wait_ready("pod")?), 0);
    Ok(())
}

fn policy_decides_whether_to_pull(t: &Test) -> Result<()> {
    let image = format!("{REGISTRY}/moving:1");
    t.cluster.push_busybox(&image, "old")?;
    assert_eq!(t.output("absent", printing_version(&image, "IfNotPresent"))?, "old");
    t.wait_event("absent", "Pulling", &image)?;
    t.wait_event("absent", "Pulled", "Successfully pulled image")?;

    t.cluster.push_busybox(&image, "new")?;
    assert_eq!(t.output("present", printing_version(&image, "IfNotPresent"))?, "old");
    t.wait_event("present", "Pulled", "already present on machine")?;
    assert_eq!(t.output("never", printing_version(&image, "Never"))?, "old");
    assert_eq!(t.output("always", printing_version(&image, "Always"))?, "new");
    Ok(())
}

fn bad_images_say_why(t: &Test) -> Result<()> {
    for (name, image, policy, reasons) in [
        ("absent", "localhost:5000/absent:1", "Always", PULL_FAILED),
        ("never", "localhost:5000/absent:1", "Never", &["ErrImageNeverPull"]),
        ("invalid", "Not/Valid", "Always", &["InvalidImageName"]),
    ] {
        t.create(name, printing_version(image, policy))?;
        assert_contains(&t.wait_stuck(name, reasons)?, image);
        assert_eq!(t.get(name)?["status"]["phase"], "Pending");
    }
    Ok(())
}

fn digest_names_an_image(t: &Test) -> Result<()> {
    let image = format!("{REGISTRY}/pinned:1");
    t.cluster.push_busybox(&image, "pinned")?;
    t.output("by-tag", printing_version(&image, "Always"))?;
    t.cluster.push_busybox(&image, "moved")?;
    let pod = t.get("by-tag")?;
    assert_eq!(t.output("by-digest", printing_version(text(&main_of(&pod)["imageID"]), "Always"))?, "pinned");
    Ok(())
}

fn add_pull_secret(t: &Test, name: &str, password: &str) -> Result<Value> {
    let config = json!({"auths": {PRIVATE_REGISTRY: {"username": USER, "password": password}}});
    let secret =
        json!({"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": config.to_string()}});
    t.add("secrets", name, secret)
}

fn pulling_with(secrets: &[&str]) -> Value {
    let secrets: Vec<_> = secrets.iter().map(|name| json!({"name": name})).collect();
    merge(printing_version(PRIVATE_BUSYBOX, "Always"), json!({"imagePullSecrets": secrets}))
}

fn secrets_open_a_private_registry(t: &Test) -> Result<()> {
    add_pull_secret(t, "wrong", "not-the-password")?;
    add_pull_secret(t, "right", PASSWORD)?;
    assert_eq!(t.output("each-in-turn", pulling_with(&["wrong", "right"]))?, "private");

    let config =
        json!({format!("http://{PRIVATE_REGISTRY}"): {"auth": BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))}});
    t.add(
        "secrets",
        "old",
        json!({"type": "kubernetes.io/dockercfg", "stringData": {".dockercfg": config.to_string()}}),
    )?;
    assert_eq!(t.output("old-format", pulling_with(&["old"]))?, "private");
    assert!(!t.cluster.service(ferrolet_testbed::AGENT).log().contains(PASSWORD), "the password is in the log");
    Ok(())
}

fn private_image_is_refused_without_a_good_secret(t: &Test) -> Result<()> {
    add_pull_secret(t, "wrong", "not-the-password")?;
    t.create("none", pulling_with(&[]))?;
    t.create("wrong", pulling_with(&["wrong"]))?;
    t.wait_stuck("none", PULL_FAILED)?;
    let message = t.wait_stuck("wrong", PULL_FAILED)?;
    assert!(!message.contains("not-the-password"), "{message}");
    Ok(())
}

fn missing_secret_only_warns(t: &Test) -> Result<()> {
    t.start(
        "pod",
        merge(sleeping(json!({"imagePullPolicy": "Always"})), json!({"imagePullSecrets": [{"name": "absent"}]})),
    )?;
    t.wait_event("pod", "FailedToRetrieveImagePullSecret", "absent").map(drop)
}

fn entrypoint_and_arguments_combine(t: &Test) -> Result<()> {
    let image = format!("{REGISTRY}/echo:1");
    t.cluster.push_image(&image, json!({"Entrypoint": ["echo", "entrypoint"], "Cmd": ["cmd"]}))?;
    for (name, fields, expected) in [
        ("neither", json!({}), "entrypoint cmd"),
        ("args", json!({"args": ["args"]}), "entrypoint args"),
        ("command", json!({"command": ["pwd"], "workingDir": "/tmp"}), "/tmp"),
    ] {
        let main = merge(json!({"name": "main", "image": image}), fields);
        assert_eq!(t.output(name, json!({"containers": [main]}))?, expected);
    }
    Ok(())
}
