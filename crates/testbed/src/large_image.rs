//! An image of the size and shape of a small distribution's, to time pulls with.

use std::fs;
use std::io::{Read, Write};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use tar::Header;

use crate::Cluster;
use crate::images::{Layer, digest};

const LAYER_MIB: [usize; 3] = [60, 10, 30];
/// Most files are small, and most bytes are in a few.
const FILE_SIZES: [usize; 10] = [200, 900, 1_500, 400, 3_000, 6_000, 700, 12_000, 35_000, 240_000];
const TAR_END: usize = 1024;

/// 100 MiB in three gzip layers over busybox: some 3,500 files, cut from a real program so that they compress like one.
pub struct LargeImage {
    /// Each as it is, and compressed.
    layers: Vec<(Vec<u8>, Vec<u8>)>,
}

impl LargeImage {
    /// Builds the layers.
    pub fn build(cluster: &Cluster) -> Result<Self> {
        let program = || fs::File::open(cluster.tool("kubelet"));
        let (mut bytes, mut layers) = (program()?.chain(program()?).chain(program()?), Vec::new());
        for (layer, mib) in LAYER_MIB.into_iter().enumerate() {
            let mut archive = tar::Builder::new(Vec::new());
            for (file, size) in FILE_SIZES.into_iter().cycle().enumerate() {
                if archive.get_ref().len() >= mib << 20 {
                    break;
                }
                let mut content = vec![0; size];
                bytes.read_exact(&mut content)?;
                append(&mut archive, &format!("data/{layer}/{}/{file}", file / 12), &content)?;
            }
            let plain = archive.into_inner()?;
            let compressed = gzip(&plain)?;
            layers.push((plain, compressed));
        }
        Ok(Self { layers })
    }

    /// Pushes it with large layers that no other `reference` has.
    pub fn push(&self, cluster: &Cluster, reference: &str) -> Result<()> {
        let mut archive = tar::Builder::new(Vec::new());
        append(&mut archive, "name", reference.as_bytes())?;
        let mut own = archive.into_inner()?;
        own.truncate(own.len() - TAR_END);
        // gzip streams can be joined, so the rest is compressed only once.
        let start = gzip(&own)?;
        let layer = |(plain, compressed): &(Vec<u8>, Vec<u8>)| Layer {
            kind: "tar+gzip",
            blob: [&start[..], compressed].concat(),
            diff_id: digest(&[&own[..], plain].concat()),
        };
        cluster.push_layers(reference, json!({}), self.layers.iter().map(layer).collect())
    }
}

fn append(archive: &mut tar::Builder<Vec<u8>>, path: &str, content: &[u8]) -> Result<()> {
    let mut header = Header::new_gnu();
    header.set_mode(0o644);
    header.set_size(content.len() as u64);
    Ok(archive.append_data(&mut header, path, content)?)
}

fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(2));
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}
