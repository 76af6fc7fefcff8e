//! Indexes, manifests and configurations. The OCI's formats and Docker's have the same fields.

use std::collections::BTreeMap;

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use crate::{
    ImageConfig,
    digest::Digest,
    error::{Fault, refuse},
    platform::{Machine, Platform},
};

/// Of an index, a manifest or a configuration.
pub(crate) const MAX_DOCUMENT: usize = 8 << 20;
/// Indexes within indexes.
pub(crate) const MAX_NESTING: usize = 4;
/// As many as fit the options of one mount.
const MAX_LAYERS: usize = 128;

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

pub(crate) struct Manifest {
    pub config: Descriptor,
    /// The lowest first.
    pub layers: Vec<Descriptor>,
}

pub(crate) enum Document {
    Index(Vec<Descriptor>),
    Manifest(Manifest),
}

impl Document {
    pub fn parse(json: &[u8]) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields {
            schema_version: u32,
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        match parse("the manifest", json)? {
            Fields { schema_version: version, .. } if version != 2 => {
                refuse!("the manifest has schema version {version}, and only 2 is supported: push the image again")
            }
            Fields { manifests: Some(images), config: None, layers: None, .. } => Ok(Self::Index(images)),
            Fields { manifests: None, config: Some(config), layers, .. } => {
                Manifest::new(config, layers.unwrap_or_default()).map(Self::Manifest)
            }
            _ => refuse!("the manifest must be either an index or an image"),
        }
    }
}

impl Manifest {
    pub fn new(config: Descriptor, layers: Vec<Descriptor>) -> Result<Self, Fault> {
        const CONFIGS: [&str; 4] = [
            "",
            "application/octet-stream",
            "application/vnd.docker.container.image.v1+json",
            "application/vnd.oci.image.config.v1+json",
        ];
        if !CONFIGS.contains(&config.media_type.as_str()) {
            refuse!("it is not a container image, but of the type {:?}", config.media_type);
        }
        if !(1..=MAX_LAYERS).contains(&layers.len()) {
            refuse!("the image has {} layers, and must have from 1 to {MAX_LAYERS}", layers.len());
        }
        let is_tar = |kind: &str| ["tar", "gzip", "zstd"].iter().any(|ending| kind.ends_with(ending));
        match layers.iter().find(|layer| !layer.media_type.is_empty() && !is_tar(&layer.media_type)) {
            Some(layer) => refuse!("layers of the type {:?} are not supported", layer.media_type),
            None => Ok(Self { config, layers }),
        }
    }
}

/// The first of the best. An entry that names no platform is the last resort.
pub(crate) fn choose<'a>(index: &'a [Descriptor], machine: &Machine) -> Result<&'a Descriptor, Fault> {
    let rank = |entry: &Descriptor| entry.platform.as_ref().map_or(Some(usize::MAX), |platform| machine.rank(platform));
    match index.iter().filter_map(|entry| Some((rank(entry)?, entry))).min_by_key(|(rank, _)| *rank) {
        Some((_, entry)) => Ok(entry),
        None => {
            let offered: Vec<_> = index.iter().flat_map(|it| &it.platform).take(20).map(Platform::to_string).collect();
            refuse!("no match for platform {machine} in the index, which has {offered:?}")
        }
    }
}

pub(crate) struct Configuration {
    pub platform: Platform,
    /// The digest of each layer without its compression, the lowest first.
    pub diff_ids: Vec<Digest>,
    pub run: ImageConfig,
}

impl Configuration {
    /// Go writes `null` for what is empty.
    pub fn parse(json: &[u8]) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        struct Fields {
            os: Option<String>,
            architecture: Option<String>,
            variant: Option<String>,
            config: Option<Run>,
            rootfs: Layers,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Run {
            entrypoint: Option<Vec<String>>,
            cmd: Option<Vec<String>>,
            env: Option<Vec<String>>,
            user: Option<String>,
            working_dir: Option<String>,
            stop_signal: Option<String>,
            volumes: Option<BTreeMap<String, IgnoredAny>>,
        }
        #[derive(Deserialize)]
        struct Layers {
            diff_ids: Vec<Digest>,
        }
        let Fields { os, architecture, variant, config, rootfs } = parse("the image's configuration", json)?;
        let [os, architecture, variant] = [os, architecture, variant].map(Option::unwrap_or_default);
        let run = config.unwrap_or_default();
        Ok(Self {
            platform: Platform { os, architecture, variant },
            diff_ids: rootfs.diff_ids,
            run: ImageConfig {
                entrypoint: run.entrypoint.unwrap_or_default(),
                cmd: run.cmd.unwrap_or_default(),
                env: run.env.unwrap_or_default(),
                user: run.user.unwrap_or_default(),
                working_dir: run.working_dir.unwrap_or_default(),
                stop_signal: run.stop_signal.unwrap_or_default(),
                volumes: run.volumes.unwrap_or_default().into_keys().collect(),
            },
        })
    }

    /// The layers' names in the store, the lowest first. Each stands for a layer with all below it (the OCI's chain
    /// id), since a layer's tree depends on those.
    pub fn layer_names(&self) -> Vec<String> {
        let chain = self.diff_ids.iter().scan(None, |below: &mut Option<Digest>, own| {
            *below = Some(below.map_or(*own, |below| Digest::of(format!("{below} {own}").as_bytes())));
            *below
        });
        chain.map(|id| id.short()).collect()
    }
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(json).or_else(|error| refuse!("{what} is not valid: {error}"))
}
