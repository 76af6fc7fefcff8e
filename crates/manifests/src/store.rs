//! One source's UIDs and last good manifests on disk, so that a reboot or a broken edit changes neither.
//!
//! It is only a cache: without it, UIDs come from running sandboxes or from the manifests' hashes.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use ferrolet_backend::error_chain;
use ferrolet_storage::{make_dirs, replace_file};
use serde::{Deserialize, Serialize};

use crate::manifest::Manifest;
use crate::{Host, Source};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct State {
    version: u32,
    node: String,
    pods: Vec<Record>,
}

/// What is kept of one pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The file or URL that declared it.
    pub origin: String,
    pub uid: String,
    /// The manifest's JSON.
    pub manifest: String,
}

pub(crate) struct Store {
    directory: PathBuf,
    source: Source,
    node_name: String,
}

impl Store {
    pub(crate) fn new(host: &Host, source: Source) -> Self {
        Self { directory: host.root_dir.join("static-pods"), source, node_name: host.node_name.clone() }
    }

    fn path(&self) -> PathBuf {
        self.directory.join(format!("{}.json", self.source.name()))
    }

    /// The stored pods. A file that cannot be used is set aside, and the error says so.
    pub(crate) fn load(&self) -> Result<Vec<(Record, Manifest)>, String> {
        let path = self.path();
        self.read().map_err(|cause| {
            let aside = path.with_extension("json.damaged");
            match fs::rename(&path, &aside) {
                Ok(()) => format!("{}: {cause}; set aside as {}", path.display(), aside.display()),
                Err(error) => format!("{}: {cause}; could not be set aside: {error}", path.display()),
            }
        })
    }

    pub(crate) fn read(&self) -> Result<Vec<(Record, Manifest)>, Box<dyn std::error::Error>> {
        let state: State = match fs::read(self.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        if state.version != VERSION {
            return Err(format!("written in the unknown format {}", state.version).into());
        }
        // A machine cloned from this one, or renamed, must not reuse its UIDs.
        let records = state.pods.into_iter().filter(|_| state.node == self.node_name);
        records
            .map(|record| {
                ferrolet_storage::element(&record.uid)?;
                let written = serde_json::from_slice(record.manifest.as_bytes())?;
                Ok((record, Manifest::new(written, self.source, &self.node_name)?))
            })
            .collect()
    }

    pub(crate) fn save(&self, pods: Vec<Record>) -> Result<(), String> {
        let state = State { version: VERSION, node: self.node_name.clone(), pods };
        let json = serde_json::to_vec(&state).map_err(|error| error.to_string())?;
        // A manifest's environment may hold credentials.
        let written = make_dirs(&self.directory).and_then(|()| replace_file(&self.path(), &json, 0o600));
        written.map_err(|error| error_chain(&error))
    }
}
