//! The kernel's small text files.

use std::{fs, io, path::Path, str::FromStr};

use ferrolet_storage::{During, FileError, Result};

/// Whether the system refused for this reason.
pub fn failed_with<T>(result: &Result<T>, kind: io::ErrorKind) -> bool {
    matches!(result, Err(FileError::Io { source, .. }) if source.kind() == kind)
}

/// Takes a missing file for no value.
pub fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    if failed_with(&result, io::ErrorKind::NotFound) { Ok(None) } else { result.map(Some) }
}

pub fn read(path: impl AsRef<Path>) -> Result<String> {
    let bytes = fs::read(&path).during("read", path.as_ref())?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn write(path: &Path, value: &str) -> Result<()> {
    let with_value = |error: io::Error| io::Error::new(error.kind(), format!("{value}: {error}"));
    fs::write(path, value).map_err(with_value).during("set", path)
}

pub fn read_number(path: impl AsRef<Path>) -> Result<i64> {
    number(Some(read(&path)?.trim()), path.as_ref())
}

/// Parses a word that was expected in the file at `path`.
pub fn number<T: FromStr>(word: Option<&str>, path: &Path) -> Result<T> {
    word.and_then(|word| word.parse().ok()).ok_or(io::ErrorKind::InvalidData).during("find a number in", path)
}

/// The word after `key` in a file of one pair a line, such as `memory.stat`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().map(str::split_whitespace).find_map(|mut words| (words.next()? == key).then(|| words.next())?)
}
