//! YAML and JSON files as people save them, read as Kubernetes reads them.
//!
//! Kubernetes turns YAML 1.1 into JSON without looking at the target type, so `yes` is a boolean, `0644` is 420 and
//! `1e6` is a whole number. [`Document`] does the same, and [`decode`] takes the JSON on to a type.

mod scalar;
mod tree;

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

/// The most bytes that a document may have.
pub const MAX_BYTES: usize = 10 << 20;

/// One document of a file; unless all are asked for, the first that has any content.
#[derive(Clone, Debug, Default)]
pub struct Document {
    /// The content; `Null` if the file holds nothing but comments.
    pub value: Value,
    /// What was passed over, each with its line: a repeated key, a second document.
    pub warnings: Vec<String>,
    places: Vec<tree::Place>,
}

/// Why a file could not be read. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum DocumentError {
    /// The file could not be opened or read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is longer than [`MAX_BYTES`].
    #[error("larger than the limit of {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    /// It is not YAML or JSON, or it nests or expands past the limits.
    #[error("line {line}: {cause}")]
    Malformed {
        /// Counted from 1.
        line: usize,
        /// What is wrong there.
        cause: String,
    },
}

impl Document {
    /// Reads a file, blocking, and never more than [`MAX_BYTES`] of it.
    pub fn read(path: &Path) -> Result<Self, DocumentError> {
        Self::parse(&bytes_of(path)?)
    }

    /// As [`read`](Self::read), for every document that has content.
    pub fn read_all(path: &Path) -> Result<Vec<Self>, DocumentError> {
        Self::parse_all(&bytes_of(path)?)
    }

    /// Reads YAML or JSON in UTF-8, or in UTF-16 with a byte-order mark.
    pub fn parse(bytes: &[u8]) -> Result<Self, DocumentError> {
        tree::build(&text_of(bytes)?)
    }

    /// As [`parse`](Self::parse), for every document that has content.
    pub fn parse_all(bytes: &[u8]) -> Result<Vec<Self>, DocumentError> {
        tree::build_all(&text_of(bytes)?)
    }

    /// The line of a field such as `spec.containers[0].name`, or of its nearest ancestor that was written.
    pub fn line_of(&self, path: &str) -> Option<usize> {
        tree::line_of(&self.places, path)
    }
}

fn bytes_of(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The encodings that YAML itself names. Windows PowerShell's `>` writes the second.
fn text_of(bytes: &[u8]) -> Result<Cow<'_, str>, DocumentError> {
    if bytes.len() > MAX_BYTES {
        return Err(DocumentError::TooLarge);
    }
    let malformed = |line, cause: &str| DocumentError::Malformed { line, cause: cause.to_owned() };
    let unit_of = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return str::from_utf8(bytes).map(Cow::Borrowed).map_err(|error| {
                let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
                malformed(line, "not UTF-8 text; save the file as UTF-8")
            });
        }
    };
    let (pairs, odd_byte) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit_of)).collect::<Result<String, _>>();
    text.ok().filter(|_| odd_byte.is_empty()).map(Cow::Owned).ok_or_else(|| malformed(1, "damaged UTF-16 text"))
}

/// A value read from JSON, with what the type had no place for.
#[derive(Clone, Debug, PartialEq)]
pub struct Decoded<T> {
    /// The typed value.
    pub value: T,
    /// The paths of the fields that the type does not know.
    pub unknown_fields: Vec<String>,
}

/// A field with a value that it cannot have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {cause}")]
pub struct FieldError {
    /// Such as `spec.containers[0].name`.
    pub path: String,
    /// What is wrong with it.
    pub cause: String,
}

/// Reads `value` as a `T`.
pub fn decode<T: DeserializeOwned>(value: &Value) -> Result<Decoded<T>, FieldError> {
    let mut unknown_fields = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| unknown_fields.push(field_path(&path));
    match serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note)) {
        Ok(value) => Ok(Decoded { value, unknown_fields }),
        Err(error) => Err(FieldError { path: error.path().to_string(), cause: error.inner().to_string() }),
    }
}

fn field_path(path: &serde_ignored::Path<'_>) -> String {
    use serde_ignored::Path::{Map, NewtypeStruct, NewtypeVariant, Root, Seq, Some};
    match path {
        Root => String::new(),
        Seq { parent, index } => format!("{}[{index}]", field_path(parent)),
        Map { parent: Root, key } => key.clone(),
        Map { parent, key } => format!("{}.{key}", field_path(parent)),
        Some { parent } | NewtypeStruct { parent } | NewtypeVariant { parent } => field_path(parent),
    }
}
