//! From a layer's bytes to a directory for overlayfs. Everything here blocks.

mod attributes;
mod lower;
mod sparse;
pub(crate) mod tar;
mod tree;

use std::{
    io::{self, BufRead, Read},
    path::Path,
    sync::mpsc,
    thread,
};

use bytes::Bytes;

pub(crate) use self::{attributes::is_opaque, tree::Tree};
use crate::digest::{Digest, Hasher};

/// Under the size from which the allocator maps and unmaps each buffer.
pub(crate) const CHUNK: usize = 120 << 10;
const CHUNKS_AHEAD: usize = 16;

/// Unpacks a layer into the empty directory `root` as its bytes arrive, with one thread to decompress and hash and one
/// to write. Returns the digest of the tar stream, until which nothing in the tree is to be trusted.
pub(crate) fn unpack(blob: impl Iterator<Item = Bytes> + Send, root: &Path) -> io::Result<(Tree, Digest)> {
    let (sender, receiver) = mpsc::sync_channel(CHUNKS_AHEAD);
    thread::scope(|scope| {
        let decoder = thread::Builder::new().spawn_scoped(scope, move || decode(&mut Chunks::new(blob), &sender))?;
        let tree = extract(&mut Chunks::new(receiver.into_iter()), root);
        // A stream that cannot be decompressed also ends early, which says less.
        let digest = decoder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok((tree?, digest))
    })
}

fn decode(blob: &mut dyn BufRead, sender: &mpsc::SyncSender<Bytes>) -> io::Result<Digest> {
    let (mut stream, mut hasher) = (decompressed(blob)?, Hasher::new());
    loop {
        let mut chunk = vec![0; CHUNK];
        let length = stream.read(&mut chunk).map_err(|error| about("cannot decompress", &error))?;
        chunk.truncate(length);
        hasher.update(&chunk);
        if length == 0 || sender.send(chunk.into()).is_err() {
            return Ok(hasher.finish());
        }
    }
}

fn extract(stream: &mut dyn BufRead, root: &Path) -> io::Result<Tree> {
    let (mut tree, mut archive) = (Tree::open(root)?, tar::Reader::new(stream));
    while let Some(entry) = archive.next_entry()? {
        tree.add(&entry, &mut archive).map_err(|error| about(&format!("cannot unpack {:?}", entry.path), &error))?;
    }
    // What follows the last entry counts towards the digest.
    io::copy(stream, &mut io::sink())?;
    Ok(tree)
}

/// Goes by the first bytes, as other runtimes do: archives have no media types, and registries have wrong ones.
pub(crate) fn decompressed<'a>(stream: &'a mut dyn BufRead) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    stream.take(4).read_to_end(&mut magic)?;
    let whole = io::Cursor::new(magic.clone()).chain(stream);
    Ok(match magic[..] {
        [0x1f, 0x8b, 0x08, _] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // A frame of data, or one to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::with_buffer(whole)?),
        _ => Box::new(whole),
    })
}

fn about(what: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}

/// Reads a series of buffers without copying them.
struct Chunks<I> {
    current: Bytes,
    rest: I,
}

impl<I> Chunks<I> {
    fn new(rest: I) -> Self {
        Self { current: Bytes::new(), rest }
    }
}

impl<I: Iterator<Item = Bytes>> BufRead for Chunks<I> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current.is_empty() {
            self.current = self.rest.find(|chunk| !chunk.is_empty()).unwrap_or_default();
        }
        Ok(&self.current)
    }

    fn consume(&mut self, amount: usize) {
        bytes::Buf::advance(&mut self.current, amount);
    }
}

impl<I: Iterator<Item = Bytes>> Read for Chunks<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}
