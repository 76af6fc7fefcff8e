//! `/logs/`: the files under one directory, and nothing outside it.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    ops::Range,
    os::fd::OwnedFd,
    path::Path,
};

use ferrolet_backend::Error;
use http::{
    StatusCode,
    header::{ACCEPT_RANGES, CONTENT_RANGE, LOCATION, RANGE},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use rustix::fs::{Dir, FileType, Mode, OFlags, open, openat};
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::Request;
use crate::reply::{Answer, Reply, TEXT};

const READ_SIZE: usize = 64 * 1024;
const ESCAPED_IN_LINKS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'/');

pub(super) async fn serve(root: &Path, path: &[&str], request: Request) -> Answer {
    if request.query.get("query").is_some() {
        return Err(Error::Unsupported.into());
    }
    let (root, path) = (root.to_owned(), path.join("/"));
    let head = request.head;
    let range = head.headers.get(RANGE).and_then(|range| range.to_str().ok()).map(String::from);
    let answer = tokio::task::spawn_blocking(move || {
        let file = File::from(open_beneath(&root, &path)?);
        let metadata = file.metadata()?;
        if metadata.is_file() {
            content(file, metadata.len(), range.as_deref())
        } else if !metadata.is_dir() {
            Err(io::ErrorKind::PermissionDenied.into())
        } else if let Some((_, name)) = head.uri.path().rsplit_once('/').filter(|(_, name)| !name.is_empty()) {
            // The listing's links are relative, so they need the slash.
            Ok(Reply::error(StatusCode::MOVED_PERMANENTLY, "").header(LOCATION, format!("./{name}/")))
        } else {
            listing(file)
        }
    });
    answer.await.unwrap_or_else(|error| Err(error.into())).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::InvalidInput => Reply::not_found(),
        io::ErrorKind::PermissionDenied => Reply::error(StatusCode::FORBIDDEN, "403 Forbidden\n"),
        _ => Reply::internal(error.to_string()),
    })
}

/// Links are followed if they end inside `root`, as those in `/var/log/containers` do. Whatever is outside counts as
/// missing. The resolved path is then walked without following any link, so one that is swapped in leads nowhere.
fn open_beneath(root: &Path, path: &str) -> io::Result<OwnedFd> {
    if path.split('/').any(|name| name == "..") {
        return Err(io::ErrorKind::NotFound.into());
    }
    let root = root.canonicalize()?;
    let resolved = root.join(path).canonicalize()?;
    let inside = resolved.strip_prefix(&root).map_err(|_| io::ErrorKind::NotFound)?;
    // Opening a FIFO would otherwise wait for a writer.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    let top = open(&root, flags, Mode::empty())?;
    Ok(inside.iter().try_fold(top, |parent, name| openat(parent, name, flags, Mode::empty()))?)
}

fn content(mut file: File, size: u64, range: Option<&str>) -> io::Result<Reply> {
    let part = range.and_then(|range| byte_range(range, size));
    let Range { start, end } = part.clone().unwrap_or(0..size);
    if part.is_some() && start >= end {
        return Ok(Reply::error(StatusCode::RANGE_NOT_SATISFIABLE, "").header(CONTENT_RANGE, format!("bytes */{size}")));
    }
    file.seek(SeekFrom::Start(start))?;
    let content = ReaderStream::with_capacity(tokio::fs::File::from_std(file).take(end - start), READ_SIZE);
    let reply = Reply::stream(TEXT, Box::pin(content)).header(ACCEPT_RANGES, "bytes".into());
    Ok(match part {
        Some(_) => {
            reply.status(StatusCode::PARTIAL_CONTENT).header(CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1))
        }
        None => reply,
    })
}

/// Reads one range of bytes. HTTP lets a server answer any other kind of request with the whole file.
fn byte_range(header: &str, size: u64) -> Option<Range<u64>> {
    Some(match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", length) => size.saturating_sub(length.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..size.min(last.parse::<u64>().ok()?.saturating_add(1)),
    })
}

fn listing(directory: File) -> io::Result<Reply> {
    let mut names = Vec::new();
    for entry in Dir::new(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            names.push([name, if entry.file_type() == FileType::Directory { b"/" } else { b"" }].concat());
        }
    }
    names.sort_unstable();
    let mut page = String::from("<!doctype html>\n<pre>\n");
    for name in names {
        let text = String::from_utf8_lossy(&name).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        page += &format!("<a href=\"{}\">{text}</a>\n", percent_encode(&name, ESCAPED_IN_LINKS));
    }
    Ok(Reply::whole("text/html; charset=utf-8", page + "</pre>\n"))
}
