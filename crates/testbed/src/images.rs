//! The test images, built from the host's static busybox, and the two registries that serve them.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::digest::sha256_hex;
use crate::object::merge;
use crate::process::on_host;
use crate::tools::go_arch;
use crate::{Client, Cluster};

/// busybox, with `IMAGE_VERSION=1` in its environment.
pub const BUSYBOX: &str = "localhost:5000/busybox:1";
/// The same files, with `IMAGE_VERSION=2`.
pub const BUSYBOX_2: &str = "localhost:5000/busybox:2";
/// The image of pod sandboxes. It sleeps as user 65535.
pub const PAUSE: &str = "localhost:5000/pause:1";
/// The registry that anyone may pull from.
pub const REGISTRY: &str = "localhost:5000";
/// The registry that asks for [`USER`] and [`PASSWORD`].
pub const PRIVATE_REGISTRY: &str = "localhost:5001";
/// busybox in the private registry, with `IMAGE_VERSION=private`.
pub const PRIVATE_BUSYBOX: &str = "localhost:5001/busybox:1";
/// The private registry's one user.
pub const USER: &str = "tester";
/// That user's password.
pub const PASSWORD: &str = "correct-horse";
const PASSWORD_BCRYPT: &str = "$2b$04$SZ0PwUHuiAyMnzVhmKCjnOp7NhfUKMSUVoDp7F1bELGOHkIcbGRzm";

const LAYER: &str = "/run/registry/layer.tar.gz";
const LAYER_DIFF_ID: &str = "/run/registry/layer.diff-id";

pub(crate) struct Layer {
    /// The end of its media type.
    pub kind: &'static str,
    pub blob: Vec<u8>,
    pub diff_id: String,
}

/// Starts the registries and pushes the standard images.
pub(crate) fn publish(cluster: &Cluster) -> Result<()> {
    cluster.write("/run/registry/htpasswd", format!("{USER}:{PASSWORD_BCRYPT}\n"))?;
    let login = json!({"auth": {"htpasswd": {"realm": "testbed", "path": "/run/registry/htpasswd"}}});
    start_registry(cluster, "registry", REGISTRY, json!({}))?;
    start_registry(cluster, "private-registry", PRIVATE_REGISTRY, login)?;

    let files = busybox_files(cluster)?;
    let mut layer = GzEncoder::new(Vec::new(), Compression::fast());
    layer.write_all(&files)?;
    cluster.write(LAYER, layer.finish()?)?;
    cluster.write(LAYER_DIFF_ID, digest(&files))?;

    cluster.push_busybox(BUSYBOX, "1")?;
    cluster.push_busybox(BUSYBOX_2, "2")?;
    cluster.push_busybox(PRIVATE_BUSYBOX, "private")?;
    cluster.push_image(PAUSE, json!({"Entrypoint": ["sleep", "2147483647"], "User": "65535:65535"}))
}

fn start_registry(cluster: &Cluster, name: &str, host: &str, settings: Value) -> Result<()> {
    let config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": format!("/run/registry/{name}")}},
        "http": {"addr": host.trim_start_matches("localhost")},
    });
    let path = format!("/run/registry/{name}.yaml");
    cluster.write(&path, merge(config, settings).to_string())?;
    let (service, client) = (cluster.service(name), registry_client(cluster, host)?);
    service.launch(["docker-registry", "serve", &path])?;
    service.wait_until(name, || Ok(client.get("/v2/")?.status == 200))
}

impl Cluster {
    /// Pushes busybox as `reference`, with `IMAGE_VERSION` set to `version`.
    pub fn push_busybox(&self, reference: &str, version: &str) -> Result<()> {
        self.push_image(reference, json!({"Cmd": ["sh"], "Env": ["PATH=/bin", format!("IMAGE_VERSION={version}")]}))
    }

    /// Pushes busybox's files as `reference`, with these fields of an OCI image's `config`.
    pub fn push_image(&self, reference: &str, config: Value) -> Result<()> {
        self.push_layers(reference, config, Vec::new())
    }

    /// Pushes busybox's files as `reference`, with one of the cluster's programs in `/bin` and the libraries it needs.
    pub fn push_program(&self, reference: &str, program: &str) -> Result<()> {
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_path_with_name(self.tool(program), format!("bin/{program}"))?;
        // ldd does not name the loader of a program that needs nothing else, so a shell stands in for that.
        let listing = Command::new("ldd").arg(self.tool(program)).arg("/bin/sh").output()?.stdout;
        let listing = String::from_utf8_lossy(&listing);
        let libraries = listing.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
        for library in BTreeSet::from_iter(libraries) {
            archive.append_path_with_name(library, library.trim_start_matches('/'))?;
        }
        let blob = archive.into_inner()?;
        self.push_layers(reference, json!({}), vec![Layer { kind: "tar", diff_id: digest(&blob), blob }])
    }

    /// `upper` is laid over busybox's files.
    pub(crate) fn push_layers(&self, reference: &str, config: Value, upper: Vec<Layer>) -> Result<()> {
        let (host, rest) = reference.split_once('/').context("the reference names no registry")?;
        let (repository, tag) = rest.split_once(':').context("the reference has no tag")?;
        let client = registry_client(self, host)?;
        let mut layers = vec![push_blob(&client, repository, "layer.v1.tar+gzip", &fs::read(self.path(LAYER))?)?];
        let mut diff_ids = vec![self.read(LAYER_DIFF_ID)?];
        for Layer { kind, blob, diff_id } in upper {
            layers.push(push_blob(&client, repository, &format!("layer.v1.{kind}"), &blob)?);
            diff_ids.push(diff_id);
        }
        let image = json!({
            "architecture": go_arch(),
            "os": "linux",
            "config": merge(json!({"Env": ["PATH=/bin"]}), config),
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
        });
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": kind,
            "config": push_blob(&client, repository, "config.v1+json", image.to_string().as_bytes())?,
            "layers": layers,
        });
        let path = format!("/v2/{repository}/manifests/{tag}");
        let answer = client.request("PUT", &path, &[("Content-Type", kind)], manifest.to_string().as_bytes())?;
        answer.success().map(drop).with_context(|| format!("cannot push {reference}"))
    }
}

fn registry_client(cluster: &Cluster, host: &str) -> Result<Client> {
    let port = host.strip_prefix("localhost:").with_context(|| format!("{host} is not a registry of the cluster"))?;
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")));
    Ok(cluster.http("127.0.0.1", port.parse()?)?.with_header("Authorization", &login))
}

/// Uploads a blob, and gives its descriptor.
fn push_blob(client: &Client, repository: &str, kind: &str, content: &[u8]) -> Result<Value> {
    let begun = client.request("POST", &format!("/v2/{repository}/blobs/uploads/"), &[], &[])?;
    ensure!(begun.status == 202, "the registry refused an upload: {}", begun.body);
    let location = begun.header("location").context("the registry named no place to upload to")?;
    let path = location.find("/v2/").map_or(location, |start| &location[start..]);
    let digest = digest(content);
    client.request("PUT", &format!("{path}&digest={digest}"), &[], content)?.success()?;
    Ok(json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": content.len()}))
}

pub(crate) fn digest(content: &[u8]) -> String {
    format!("sha256:{}", sha256_hex(content))
}

/// A root file system, as a tar archive: busybox, its applets and the usual directories.
fn busybox_files(cluster: &Cluster) -> Result<Vec<u8>> {
    let header = |kind, mode, size: usize| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size as u64);
        header.set_uid(0);
        header.set_gid(0);
        header
    };
    let busybox = cluster.tool("busybox");
    let mut archive = tar::Builder::new(Vec::new());
    for (path, mode) in [("bin", 0o755), ("etc", 0o755), ("root", 0o700), ("tmp", 0o1777), ("var", 0o755)] {
        archive.append_data(&mut header(EntryType::Directory, mode, 0), path, std::io::empty())?;
    }
    for (path, mode, content) in [
        ("bin/busybox", 0o755, fs::read(&busybox)?.as_slice()),
        ("etc/passwd", 0o644, b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"),
        ("etc/group", 0o644, b"root:x:0:\nnobody:x:65534:\n"),
    ] {
        archive.append_data(&mut header(EntryType::Regular, mode, content.len()), path, content)?;
    }
    for applet in on_host(Command::new(&busybox).arg("--list"))?.lines().filter(|applet| *applet != "busybox") {
        archive.append_link(&mut header(EntryType::Symlink, 0o777, 0), format!("bin/{applet}"), "busybox")?;
    }
    Ok(archive.into_inner()?)
}
