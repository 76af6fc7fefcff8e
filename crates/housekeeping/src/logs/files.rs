//! A log's files under the kubelet's names: `0.log`, then `0.log.20270104-124300`, then the same with `.gz`. Every
//! function blocks.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use ferrolet_backend::Timestamp;
use ferrolet_storage::{During, Result, if_present, list_dir};
use flate2::{Compression, write::GzEncoder};
use rustix::fs::{CWD, RenameFlags, renameat_with};

/// One earlier file of a log.
struct Rotation {
    path: PathBuf,
    time: Timestamp,
    compressed: bool,
}

/// Renames the live file. Its stamp is later than all before it, even several times a second or with the clock set back,
/// because readers go by the order of the names.
pub fn set_aside(log: &Path, now: Timestamp) -> Result<PathBuf> {
    let after_last = rotations(log)?.last().and_then(|last| last.time.checked_add(Duration::from_secs(1)).ok());
    let time = format!("{:.0}", after_last.map_or(now, |next| next.max(now)));
    let aside = log.with_added_extension(time.replace(['-', ':', 'Z'], "").replace('T', "-"));
    fs::rename(log, &aside).during("rotate", log)?;
    Ok(aside)
}

/// Undoes [`set_aside`], unless the runtime has made a new file after all.
pub fn put_back(aside: &Path, log: &Path) -> Result<()> {
    match renameat_with(CWD, aside, CWD, log, RenameFlags::NOREPLACE) {
        Err(rustix::io::Errno::EXIST | rustix::io::Errno::NOENT) => Ok(()),
        outcome => outcome.during("put back", aside),
    }
}

/// Removes the oldest files until `max_files` are left, the live one included.
pub fn prune(log: &Path, max_files: usize) -> Result<()> {
    rotations(log)?.iter().rev().skip(max_files.saturating_sub(1)).try_for_each(|old| remove(&old.path))
}

/// Compresses every earlier file but the latest, the oldest first.
pub fn compress(log: &Path) -> Result<()> {
    let rotations = rotations(log)?;
    for Rotation { path, .. } in rotations.iter().rev().skip(1).rev().filter(|rotation| !rotation.compressed) {
        let draft = path.with_added_extension("tmp");
        let write = || -> io::Result<()> {
            let (mut plain, packed) = (File::open(path)?, File::create(&draft)?);
            packed.set_permissions(plain.metadata()?.permissions())?;
            let mut encoder = GzEncoder::new(packed, Compression::fast());
            io::copy(&mut plain, &mut encoder)?;
            encoder.finish()?;
            fs::rename(&draft, path.with_added_extension("gz"))
        };
        // A file that has gone was pruned, or went with its container.
        if_present(write().inspect_err(|_| drop(fs::remove_file(&draft)))).during("compress", path)?;
        remove(path)?;
    }
    Ok(())
}

/// Removes what a killed agent left of a compression: the draft, or the original beside the result.
pub fn remove_drafts(log: &Path) -> Result<()> {
    for Rotation { path, .. } in rotations(log)?.iter().filter(|rotation| !rotation.compressed) {
        remove(&path.with_added_extension("tmp"))?;
        if path.with_added_extension("gz").exists() {
            remove(path)?;
        }
    }
    Ok(())
}

/// The earlier files, oldest first.
fn rotations(log: &Path) -> Result<Vec<Rotation>> {
    let prefix = format!("{}.", log.file_name().unwrap_or_default().display());
    let parse = |name: &String| {
        let suffix = name.strip_prefix(&prefix)?;
        let (date, time) = suffix.trim_end_matches(".gz").split_once('-')?;
        let time = format!("{date}T{time}Z").parse().ok()?;
        Some(Rotation { path: log.with_file_name(name), time, compressed: suffix.ends_with(".gz") })
    };
    Ok(list_dir(log.parent().unwrap_or(log))?.iter().filter_map(parse).collect())
}

fn remove(path: &Path) -> Result<()> {
    if_present(fs::remove_file(path)).map(drop).during("remove", path)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn names(log: &Path) -> String {
        list_dir(log.parent().unwrap()).unwrap().join(" ")
    }

    #[test]
    fn files_keep_their_order_their_number_and_their_content() {
        let directory = tempfile::tempdir().unwrap();
        let log = directory.path().join("1.log");
        fs::write(directory.path().join("10.log"), "another run").unwrap();
        for (time, content) in [("23:59:58.7", "a"), ("23:59:58.8", "b"), ("23:59:58.9", "c"), ("10:00:00", "d")] {
            fs::write(&log, content).unwrap();
            set_aside(&log, format!("2027-01-04T{time}Z").parse().unwrap()).unwrap();
            prune(&log, 4).unwrap();
            compress(&log).unwrap();
        }
        assert_eq!(names(&log), "1.log.20270104-235959.gz 1.log.20270105-000000.gz 1.log.20270105-000001 10.log");
        let (packed, mut content) = (directory.path().join("1.log.20270105-000000.gz"), String::new());
        flate2::read::GzDecoder::new(File::open(packed).unwrap()).read_to_string(&mut content).unwrap();
        assert_eq!(content, "c");
    }

    #[test]
    fn a_file_is_put_back_only_into_an_empty_place() {
        let directory = tempfile::tempdir().unwrap();
        let log = directory.path().join("0.log");
        fs::write(&log, "old").unwrap();
        put_back(&set_aside(&log, Timestamp::UNIX_EPOCH).unwrap(), &log).unwrap();
        assert_eq!(names(&log), "0.log");

        let aside = set_aside(&log, Timestamp::UNIX_EPOCH).unwrap();
        fs::write(&log, "new").unwrap();
        put_back(&aside, &log).unwrap();
        assert_eq!([&aside, &log].map(|path| fs::read_to_string(path).unwrap()), ["old", "new"]);
    }

    #[test]
    fn a_cut_compression_leaves_one_whole_copy() {
        let directory = tempfile::tempdir().unwrap();
        for suffix in ["000001", "000001.gz", "000002", "000002.tmp"] {
            fs::write(directory.path().join(format!("0.log.20270104-{suffix}")), "").unwrap();
        }
        let log = directory.path().join("0.log");
        remove_drafts(&log).unwrap();
        assert_eq!(names(&log), "0.log.20270104-000001.gz 0.log.20270104-000002");
    }
}
