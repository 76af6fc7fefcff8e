//! SHA-256, as registries and checksum files spell it.

use ring::digest::{SHA256, digest};

pub(crate) fn sha256_hex(data: &[u8]) -> String {
    digest(&SHA256, data).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
