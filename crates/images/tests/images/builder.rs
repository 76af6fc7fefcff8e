//! Layers and images, as their builders write them.

use std::io::Write;

use serde_json::{Value, json};
use tar::{EntryType, Header};

pub const TIME: u64 = 1_000_000_000;

/// A tar archive. Names go in as they are given, also those that a careful builder would refuse.
pub struct Tar(tar::Builder<Vec<u8>>);

impl Tar {
    pub fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    pub fn entry(mut self, kind: EntryType, path: &str, content: &[u8], adjust: impl FnOnce(&mut Header)) -> Self {
        let mut header = Header::new_gnu();
        if path.len() > 100 {
            let mut long = Header::new_gnu();
            long.set_entry_type(EntryType::GNULongName);
            long.set_size(path.len() as u64);
            self.0.append_data(&mut long, "long", path.as_bytes()).unwrap();
        } else {
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        }
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(TIME);
        adjust(&mut header);
        header.set_cksum();
        self.0.append(&header, content).unwrap();
        self
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref(), |_| {})
    }

    pub fn dir(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, b"", |header| header.set_mode(mode))
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.pax(&[("linkpath", target.as_bytes())]).entry(EntryType::Symlink, path, b"", |_| {})
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.pax(&[("linkpath", target.as_bytes())]).entry(EntryType::Link, path, b"", |_| {})
    }

    /// Records for the next entry.
    pub fn pax(mut self, records: &[(&str, &[u8])]) -> Self {
        self.0.append_pax_extensions(records.iter().copied()).unwrap();
        self
    }

    pub fn done(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

/// A layer with one file.
pub fn layer(path: &str, content: &str) -> Vec<u8> {
    Tar::new().file(path, content).done()
}

/// A layer with one file that does not compress.
pub fn large_layer(size: usize) -> Vec<u8> {
    let mut content = vec![0; size];
    fastrand::Rng::with_seed(1).fill(&mut content);
    Tar::new().file("large", content).done()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn digest(bytes: &[u8]) -> String {
    let sum = ring::digest::digest(&ring::digest::SHA256, bytes);
    sum.as_ref().iter().fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}"))
}

pub fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(bytes), "size": bytes.len()})
}

pub fn index(manifests: &[Value]) -> Vec<u8> {
    json!({"schemaVersion": 2, "manifests": manifests}).to_string().into()
}

#[derive(Clone)]
pub struct Built {
    pub config: Value,
    /// As they are stored, the lowest first.
    pub blobs: Vec<Vec<u8>>,
}

impl Built {
    pub fn new(layers: &[Vec<u8>]) -> Self {
        let diff_ids = Vec::from_iter(layers.iter().map(|layer| digest(layer)));
        let config = json!({"config": null, "rootfs": {"type": "layers", "diff_ids": diff_ids}});
        Self { config, blobs: layers.iter().map(|layer| gzip(layer)).collect() }
    }

    /// An image whose file `version` holds the text.
    pub fn version(text: &str) -> Self {
        Self::new(&[layer("version", text)])
    }

    pub fn config_json(&self) -> Vec<u8> {
        self.config.to_string().into()
    }

    pub fn id(&self) -> String {
        digest(&self.config_json())
    }

    pub fn manifest(&self) -> Value {
        let layers = Vec::from_iter(self.blobs.iter().map(|blob| descriptor("layer.v1.tar+gzip", blob)));
        json!({"schemaVersion": 2, "config": descriptor("config.v1+json", &self.config_json()), "layers": layers})
    }

    pub fn manifest_json(&self) -> Vec<u8> {
        self.manifest().to_string().into()
    }

    pub fn descriptor(&self) -> Value {
        descriptor("manifest.v1+json", &self.manifest_json())
    }

    pub fn parts(&self) -> Vec<Vec<u8>> {
        [self.manifest_json(), self.config_json()].into_iter().chain(self.blobs.clone()).collect()
    }
}

pub fn oci_archive(entries: &[Value], parts: &[Vec<u8>]) -> Vec<u8> {
    let blob = |tar: Tar, part: &Vec<u8>| tar.file(&format!("blobs/{}", digest(part).replace(':', "/")), part);
    parts.iter().fold(Tar::new(), blob).file("./index.json", index(entries)).done()
}
