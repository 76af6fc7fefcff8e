//! The kubelet's certificate store: one dated file for each certificate, and a link to the one in use. Calls block.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use ferrolet_backend::Timestamp;
use ferrolet_storage::{During, if_present, make_dirs, replace_file};

use crate::{Error, identity::Identity, request::Purpose};

#[derive(Clone)]
pub(crate) struct Store {
    directory: PathBuf,
    pub purpose: Purpose,
}

impl Store {
    pub fn new(directory: &Path, purpose: Purpose) -> Self {
        Self { directory: directory.to_owned(), purpose }
    }

    /// The link, which may not exist yet.
    pub fn current_path(&self) -> PathBuf {
        self.path("current")
    }

    /// The certificate in use. A damaged one counts as none, and stays until the next takes its place.
    pub fn current(&self) -> Result<Option<Identity>, Error> {
        let path = self.current_path();
        let Some(pem) = if_present(fs::read(&path)).during("read", &path)? else { return Ok(None) };
        let parsed = Identity::parse(pem, path.display());
        Ok(parsed.inspect_err(|error| tracing::warn!(%error, "not using a damaged certificate")).ok())
    }

    /// Makes `identity` the one in use. After a crash at any point the link leads to a whole file.
    pub fn update(&self, identity: &Identity, now: Timestamp) -> Result<(), Error> {
        let dated = self.path(&now.strftime("%Y-%m-%d-%H-%M-%S").to_string());
        let (draft, current) = (self.path("updated"), self.current_path());
        make_dirs(&self.directory)?;
        replace_file(&dated, &identity.pem, 0o600)?;
        if_present(fs::remove_file(&draft)).during("remove", &draft)?;
        symlink(std::path::absolute(&dated).during("find", &dated)?, &draft).during("create", &draft)?;
        Ok(fs::rename(&draft, &current).during("replace", &current)?)
    }

    fn path(&self, suffix: &str) -> PathBuf {
        let prefix = match self.purpose {
            Purpose::Client => "kubelet-client",
            Purpose::Serving => "kubelet-server",
        };
        self.directory.join(format!("{prefix}-{suffix}.pem"))
    }
}
