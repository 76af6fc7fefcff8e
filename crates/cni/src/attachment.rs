//! The record of one pod's place in a network, from which it is taken out again whatever the configuration is by then.
//!
//! The file has one line of JSON from before the first plugin ran, and a second with the result of the last. It is
//! not synced, which would be a third of a pod's start: a power cut can at worst leave an address reserved.

use std::{
    fs::{self, File},
    io::Write,
    net::IpAddr,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use ferrolet_storage::{During, FileError, if_present};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::Plugin;

/// The pod's end of the link.
pub const INTERFACE: &str = "eth0";
pub const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Attachment {
    pub format: u32,
    pub id: String,
    pub network: PathBuf,
    pub arguments: String,
    pub chain: Vec<Plugin>,
}

impl Attachment {
    /// Starts the record. A configuration can hold credentials.
    pub fn begin(&self, path: &Path) -> Result<File, FileError> {
        let open = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        let (mut file, mut line) = (open.during("create", path)?, serde_json::to_vec(self).during("write", path)?);
        line.push(b'\n');
        file.write_all(&line).during("write", path)?;
        Ok(file)
    }

    /// The record, and the result if the chain came to its end.
    pub fn read(path: &Path) -> Result<Option<(Self, Option<Value>)>, FileError> {
        let Some(content) = if_present(fs::read(path)).during("read", path)? else { return Ok(None) };
        let mut lines = content.split(|byte| *byte == b'\n');
        match serde_json::from_slice::<Self>(lines.next().unwrap_or_default()) {
            Ok(record) if record.format > FORMAT => {
                Err(FileError::Invalid(format!("{} was written by a newer ferrolet", path.display())))
            }
            Ok(record) => Ok(Some((record, lines.next().and_then(|line| serde_json::from_slice(line).ok())))),
            Err(error) => {
                tracing::warn!(path = %path.display(), %error, "A damaged network record cannot be undone");
                Ok(None)
            }
        }
    }
}

/// The addresses of the pod's interface in a result of any version, IPv4 first.
pub fn addresses(result: &Value) -> Vec<IpAddr> {
    let is_the_pods = |entry: &&Value| match entry["interface"].as_u64().and_then(|index| usize::try_from(index).ok()) {
        Some(index) => result["interfaces"][index]["name"] == INTERFACE,
        None => true,
    };
    let current = result["ips"].as_array().into_iter().flatten().filter(is_the_pods).map(|entry| &entry["address"]);
    let all = current.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]);
    let (v4, v6): (Vec<_>, _) =
        all.filter_map(|cidr| cidr.as_str()?.split('/').next()?.parse().ok()).partition(IpAddr::is_ipv4);
    [v4, v6].concat()
}
