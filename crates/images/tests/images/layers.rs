//! What a layer's entries become.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use tar::{EntryType, Header};

use crate::{builder::*, fixture::*};

crate::cases![
    attributes_are_kept,
    unlisted_directory_keeps_its_attributes,
    image_cannot_steer_the_overlay,
    links_on_the_way_lead_within_the_layer,
    other_builders_habits_are_read,
    sparse_files_keep_their_holes,
    bad_entries_are_named,
];

/// `cap_dac_override,cap_fowner+p`, which has a line feed in it.
const CAPABILITY: [u8; 20] = [0, 0, 0, 2, b'\n', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

fn xattr(path: &Path, name: &str) -> Vec<u8> {
    let mut value = [0; 100];
    let length = rustix::fs::lgetxattr(path, name, &mut value[..]).unwrap();
    value[..length].into()
}

fn owned(mode: u32, uid: u64, gid: u64) -> impl FnOnce(&mut Header) {
    move |header| {
        header.set_mode(mode);
        header.set_uid(uid);
        header.set_gid(gid);
    }
}

fn attributes_are_kept() {
    let t = Fixture::new();
    let layer = Tar::new()
        .entry(EntryType::Directory, "dir/", b"", owned(0o2550, 5, 6))
        .file("dir/plain", "")
        .pax(&[("SCHILY.xattr.security.capability", &CAPABILITY), ("mtime", b"1234.5"), ("gid", b"4000000000")])
        .entry(EntryType::Regular, "dir/tool", b"text", owned(0o6777, 3_000_000, 0))
        .hard_link("second", "/dir/plain")
        .hard_link("second", "second")
        .pax(&[("linkpath", b"dir/plain")])
        .entry(EntryType::Symlink, "link", b"", owned(0o777, 7, 8))
        .entry(EntryType::Fifo, "pipe", b"", owned(0o620, 1, 2))
        .entry(EntryType::Char, "null", b"", |header| {
            header.set_device_major(1).and(header.set_device_minor(3)).unwrap();
        });
    t.mounted(&t.unpack(&[layer.done()]).unwrap().lower, |root| {
        let stat = |path| root.join(path).symlink_metadata().unwrap();
        let time = TIME.cast_signed();
        for (path, expected) in [
            ("dir", (0o2550, 5, 6, time, 0)),
            ("dir/plain", (0o644, 0, 0, time, 0)),
            ("dir/tool", (0o6777, 3_000_000, 4_000_000_000, 1234, 500_000_000)),
            ("link", (0o777, 7, 8, time, 0)),
            ("pipe", (0o620, 1, 2, time, 0)),
        ] {
            let it = stat(path);
            assert_eq!((it.mode() & 0o7777, it.uid(), it.gid(), it.mtime(), it.mtime_nsec()), expected, "{path}");
        }
        assert_eq!(xattr(&root.join("dir/tool"), "security.capability"), CAPABILITY);
        assert_eq!((stat("second").ino(), stat("second").nlink()), (stat("dir/plain").ino(), 2));
        assert!(stat("pipe").file_type().is_fifo() && stat("null").file_type().is_char_device());
        assert_eq!(stat("null").rdev(), rustix::fs::makedev(1, 3));
    });
}

fn unlisted_directory_keeps_its_attributes() {
    let t = Fixture::new();
    let lower = Tar::new().pax(&[("SCHILY.xattr.security.label", b"ours")]);
    let lower = lower.entry(EntryType::Directory, "tmp", b"", owned(0o1777, 5, 6)).done();
    t.mounted(&t.unpack(&[lower, layer("other", ""), layer("tmp/file", "")]).unwrap().lower, |root| {
        let it = root.join("tmp").metadata().unwrap();
        assert_eq!((it.mode() & 0o7777, it.uid(), it.gid(), it.mtime()), (0o1777, 5, 6, TIME.cast_signed()));
        assert_eq!(xattr(&root.join("tmp"), "security.label"), b"ours");
    });
}

fn image_cannot_steer_the_overlay() {
    let t = Fixture::new();
    let upper = Tar::new().pax(&[("SCHILY.xattr.trusted.overlay.opaque", b"y")]).dir("a", 0o755).done();
    assert_eq!(t.files(&t.unpack(&[layer("a/b", "kept"), upper]).unwrap())["a/b"], "kept");
}

fn links_on_the_way_lead_within_the_layer() {
    let t = Fixture::new();
    let layer = Tar::new()
        .symlink("lib", "usr/lib")
        .file("lib/a", "1")
        .symlink("usr/top", "/")
        .file("usr/top/b", "2")
        .symlink("usr/up", "../../..")
        .hard_link("usr/up/c", "usr/top/lib/a")
        .file("../../d", "3");
    let expected = listing(&[
        ("b", "2"),
        ("c", "1"),
        ("d", "3"),
        ("lib", "-> usr/lib"),
        ("usr", "dir 755"),
        ("usr/lib", "dir 755"),
        ("usr/lib/a", "1"),
        ("usr/top", "-> /"),
        ("usr/up", "-> ../../.."),
    ]);
    assert_eq!(t.files(&t.unpack(&[layer.done()]).unwrap()), expected);
}

fn other_builders_habits_are_read() {
    let (t, long) = (Fixture::new(), "n".repeat(120));
    let mut ustar = tar::Builder::new(Vec::new());
    let mut header = Header::new_ustar();
    header.set_size(1);
    ustar.append_data(&mut header, format!("{long}/prefixed"), &b"1"[..]).unwrap();
    let layers = [
        Vec::new(),
        ustar.into_inner().unwrap(),
        layer("unpadded", "2")[..513].to_vec(),
        layer(&format!("{long}/gnu"), "3"),
        Tar::new()
            .pax(&[("path", "pax é".as_bytes()), ("size", b"1")])
            .entry(EntryType::Regular, "x", b"4", |it| it.set_size(0))
            .done(),
        Tar::new().entry(EntryType::XGlobalHeader, "global", b"13 comment=x\n", |_| {}).dir("./", 0o700).done(),
    ];
    let image = t.unpack(&layers).unwrap();
    t.mounted(&image.lower, |root| {
        for (path, text) in
            [(&*format!("{long}/prefixed"), "1"), ("unpadded", "2"), (&format!("{long}/gnu"), "3"), ("pax é", "4")]
        {
            assert_eq!(fs::read_to_string(root.join(path)).unwrap(), text);
        }
        assert_eq!(list(root).len(), 5);
    });
}

/// A file of version 1.0, whose map comes before its data.
fn sparse(name: &str, size: &str, map: &str, data: &str) -> Tar {
    let records = [("major", "1"), ("minor", "0"), ("name", name), ("realsize", size)];
    sparse_records(Tar::new(), &records).file("GNUSparseFile.0/x", format!("{map:\0<512}{data}"))
}

fn sparse_records(tar: Tar, records: &[(&str, &str)]) -> Tar {
    let keys = Vec::from_iter(records.iter().map(|(key, _)| format!("GNU.sparse.{key}")));
    tar.pax(&Vec::from_iter(keys.iter().zip(records).map(|(key, (_, value))| (key.as_str(), value.as_bytes()))))
}

fn sparse_files_keep_their_holes() {
    let (t, size) = (Fixture::new(), "1048576");
    let layer = sparse("1.0", size, "2\n1\n2\n9000\n1\n", "abc");
    let layer = sparse_records(layer, &[("size", size), ("numblocks", "2"), ("name", "0.1"), ("map", "1,2,9000,1")]);
    let oldest = [("size", size), ("offset", "1"), ("numbytes", "2"), ("offset", "9000"), ("numbytes", "1")];
    let layer = sparse_records(layer.file("GNUSparseFile.0/x", "abc"), &oldest).file("0.0", "abc");
    let mut expected = vec![0; 1 << 20];
    [expected[1], expected[2], expected[9000]] = *b"abc";
    t.mounted(&t.unpack(&[layer.done()]).unwrap().lower, |root| {
        assert_eq!(Vec::from_iter(list(root).into_keys()), ["0.0", "0.1", "1.0"]);
        for path in ["0.0", "0.1", "1.0"].map(|name| root.join(name)) {
            assert!(fs::read(&path).unwrap() == expected, "{}", path.display());
            assert!(path.metadata().unwrap().blocks() < 1024, "{} has no holes", path.display());
        }
    });
}

fn bad_entries_are_named() {
    let t = Fixture::new();
    for (upper, expected) in [
        (Tar::new().hard_link("b", "lower"), r#""b": it is a hard link to "lower", which this layer does not have"#),
        (Tar::new().file("a", "").file("a/b", ""), r#""a/b": Not a directory"#),
        (Tar::new().symlink("a", "a").file("a/b", ""), "Too many levels of symbolic links"),
        (Tar::new().file(".wh...", ""), "the whiteout names no file"),
        (Tar::new().file(&"n".repeat(300), ""), "File name too long"),
        (Tar::new().file(&"n".repeat(2 << 20), ""), "over the limit of 1 MiB"),
        (Tar::new().entry(EntryType::GNUSparse, "a", b"", |_| {}), "unsupported type 'S'"),
        (sparse_records(Tar::new(), &[("major", "2")]).file("a", ""), "of an unknown version"),
        (sparse("a", "9", "1\n0\n2\n", "a"), "does not fit"),
        (sparse("a", "9", "1\n0\n2\n", "abc"), "does not fit"),
        (sparse("a", "9", "1\n8\n2\n", "ab"), "does not fit"),
        (sparse("a", "9", "2\n4\n1\n0\n1\n", "ab"), "does not fit"),
        (sparse("a", "9", "99\n0\n1\n", "a"), "does not fit"),
        (Tar::new().pax(&[("uid", b"4294967295")]).file("a", ""), "out of range"),
        (Tar::new().pax(&[("size", b"-1")]).file("a", ""), "out of range"),
        (Tar::new().pax(&[("size", b"99999")]).file("a", ""), "ends within a file"),
        (Tar::new().entry(EntryType::XHeader, "pax", b"0 a=b\n", |_| {}), "a PAX record is damaged"),
    ] {
        assert_fails(t.unpack(&[layer("lower", ""), upper.done()]), expected);
        t.assert_empty();
    }
}
