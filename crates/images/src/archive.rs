//! Archives of images: the OCI's layout, and that of `docker save`.
//!
//! Their members come in any order, so each is first copied to a file that is named by its digest.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use ferrolet_formats::ImageRef;
use ferrolet_storage::{During, clean_relative};
use serde::Deserialize;

use crate::{
    digest::{Digest, Hasher},
    error::{Fault, refuse},
    layer::{
        CHUNK, decompressed,
        tar::{Kind, Reader},
    },
    manifest::{Descriptor, Document, MAX_DOCUMENT, Manifest, choose, parse},
    platform::Machine,
    source::{Feed, Shelf, Source},
    store::{Scratch, full_name, name_by_digest},
};

const MAX_MEMBERS: usize = 100_000;

pub(crate) struct Archive {
    copies: Scratch,
    files: BTreeMap<PathBuf, Descriptor>,
    /// `docker save` links to a layer that it has written already.
    links: BTreeMap<PathBuf, PathBuf>,
}

pub(crate) struct Listed {
    pub manifest: Manifest,
    pub names: Vec<String>,
}

impl Archive {
    pub fn read(input: &mut dyn Read, copies: Scratch) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(CHUNK, input);
        let mut stream = BufReader::with_capacity(CHUNK, decompressed(&mut input)?);
        let (mut members, draft) = (Reader::new(&mut stream), copies.path.join("draft"));
        let (mut files, mut links) = (BTreeMap::new(), BTreeMap::new());
        while let Some(entry) = members.next_entry()? {
            match entry.kind {
                _ if files.len() + links.len() >= MAX_MEMBERS => {
                    return Err(io::Error::other(format!("it has more than {MAX_MEMBERS} files")));
                }
                Kind::File { sparse: Some(_), .. } => {
                    return Err(io::Error::other(format!("{:?} is sparse: pack it without holes", entry.path)));
                }
                Kind::File { size, sparse: None } => {
                    let mut copy =
                        Hashed { file: File::create(&draft).during("create", &draft)?, hasher: Hasher::new() };
                    members.copy_to(&mut copy)?;
                    let digest = copy.hasher.finish();
                    fs::rename(&draft, copies.path.join(digest.hex()))?;
                    let part =
                        Descriptor { media_type: String::new(), digest, size, platform: None, annotations: None };
                    files.insert(entry.path, part);
                }
                Kind::Symlink(target) => {
                    drop(links.insert(entry.path.clone(), clean_relative(&entry.path.join("..").join(target))))
                }
                Kind::HardLink(target) => drop(links.insert(entry.path, target)),
                Kind::Directory | Kind::Special { .. } => {}
            }
        }
        Ok(Self { copies, files, links })
    }

    /// The images for this machine. An archive with both lists is read as the OCI's, which has the manifests' digests.
    pub async fn images(&self) -> Result<Vec<Listed>, Fault> {
        match (self.member("index.json"), self.member("manifest.json")) {
            (Ok(index), _) => self.oci_images(&self.document(index.digest)?).await,
            (_, Ok(list)) => self.docker_images(&self.document(list.digest)?),
            _ => refuse!("it has neither index.json nor manifest.json, so it is not an archive of images"),
        }
    }

    async fn oci_images(&self, json: &[u8]) -> Result<Vec<Listed>, Fault> {
        let Document::Index(index) = Document::parse(json)? else { refuse!("index.json is not an index") };
        let mut named: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for entry in index {
            let annotation = |key: &str| entry.annotations.as_ref()?.get(key).cloned();
            // The OCI's annotation may be a bare tag, which names no image.
            let standard = annotation("org.opencontainers.image.ref.name").filter(|name| name.contains([':', '/']));
            let name = annotation("io.containerd.image.name").or(standard);
            // Entries of one name are one image's platforms. So are those with no name that give a platform.
            let alone = (name.is_none() && entry.platform.is_none()).then_some(entry.digest);
            named.entry((name, alone)).or_default().push(entry);
        }
        let (source, mut images) = (Source::Archive(self), Vec::new());
        for ((name, _), platforms) in named {
            let entry = choose(&platforms, &Machine::this())?;
            let manifest = source.manifest(source.document(Shelf::Manifests, entry).await?).await?;
            let name = name.as_deref().map(ImageRef::parse).transpose()?;
            let names = name.iter().flat_map(|name| [full_name(name), name_by_digest(name, &entry.digest.to_string())]);
            images.push(Listed { manifest, names: names.collect() });
        }
        Ok(images)
    }

    fn docker_images(&self, json: &[u8]) -> Result<Vec<Listed>, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved {
            config: String,
            repo_tags: Option<Vec<String>>,
            layers: Vec<String>,
        }
        let mut images = Vec::new();
        for Saved { config, repo_tags, layers } in parse::<Vec<_>>("manifest.json", json)? {
            let layers = layers.iter().map(|layer| self.member(layer)).collect::<Result<_, _>>()?;
            let names = repo_tags.iter().flatten().map(|tag| ImageRef::parse(tag).map(|name| full_name(&name)));
            let names = names.collect::<Result<_, _>>()?;
            images.push(Listed { manifest: Manifest::new(self.member(&config)?, layers)?, names });
        }
        Ok(images)
    }

    fn member(&self, name: &str) -> Result<Descriptor, Fault> {
        let path = clean_relative(Path::new(name));
        match self.files.get(self.links.get(&path).unwrap_or(&path)) {
            Some(part) => Ok(part.clone()),
            None => refuse!("the archive lacks {name:?}"),
        }
    }

    pub fn document(&self, digest: Digest) -> Result<Bytes, Fault> {
        let json = self.read_from(&mut self.open(digest)?, MAX_DOCUMENT + 1)?;
        if json.len() > MAX_DOCUMENT {
            refuse!("{digest} is over the limit of {} MiB", MAX_DOCUMENT >> 20);
        }
        Ok(json)
    }

    pub async fn stream(&self, digest: Digest, feed: &mut Feed<'_>) -> Result<(), Fault> {
        let mut file = self.open(digest)?;
        loop {
            match self.read_from(&mut file, CHUNK)? {
                chunk if chunk.is_empty() => return Ok(()),
                chunk => feed.push(chunk).await?,
            }
        }
    }

    fn open(&self, digest: Digest) -> Result<File, Fault> {
        let path = self.copies.path.join(digest.hex());
        if !path.exists() {
            refuse!("the archive lacks {digest}, or has it damaged");
        }
        Ok(File::open(&path).during("open", &path)?)
    }

    fn read_from(&self, file: &mut File, limit: usize) -> Result<Bytes, Fault> {
        let mut bytes = Vec::with_capacity(CHUNK);
        file.take(limit as u64).read_to_end(&mut bytes).during("read in", &self.copies.path)?;
        Ok(bytes.into())
    }
}

struct Hashed {
    file: File,
    hasher: Hasher,
}

impl Write for Hashed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).inspect(|written| self.hasher.update(&bytes[..*written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
