//! The parts of a kubeconfig that concern a node's certificate. Calls block.

use std::{fs, path::Path};

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrolet_api::read_kubeconfig;
use ferrolet_storage::{During, make_dirs, replace_file};
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use serde_json::{Value, json};

use crate::{Error, identity::Identity};

/// A kubeconfig's current context.
pub(crate) struct Context {
    cluster: Cluster,
    user: AuthInfo,
    origin: String,
}

impl Context {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let Kubeconfig { clusters, auth_infos, contexts, current_context, .. } = read_kubeconfig(path)?;
        let origin = format!("kubeconfig {}", path.display());
        let context = contexts.into_iter().find(|named| Some(&named.name) == current_context.as_ref());
        let found = context.and_then(|named| named.context).and_then(|context| {
            let cluster = clusters.into_iter().find(|named| named.name == context.cluster)?.cluster?;
            let user = auth_infos.into_iter().find(|named| Some(&named.name) == context.user.as_ref());
            Some((cluster, user.and_then(|named| named.auth_info).unwrap_or_default()))
        });
        match found {
            Some((cluster, user)) => Ok(Self { cluster, user, origin }),
            None => Err(Error::Unusable { origin, problem: "has no current context with a cluster" }),
        }
    }

    /// The user's certificate and key, if the user has those rather than, say, a token.
    pub fn identity(&self) -> Result<Option<Identity>, Error> {
        // Serializing is the one way to the key that needs no further crate.
        let user = serde_json::to_value(&self.user).unwrap_or_default();
        match (self.load(&user, "client-certificate")?, self.load(&user, "client-key")?) {
            (Some(chain), Some(key)) => Identity::from_parts(&chain, &key, &self.origin).map(Some),
            _ => Ok(None),
        }
    }

    fn load(&self, user: &Value, field: &str) -> Result<Option<Vec<u8>>, Error> {
        let text = |field: &str| user[field].as_str().filter(|text| !text.is_empty());
        if let Some(data) = text(&format!("{field}-data")) {
            let not_base64 =
                |_| Error::Unusable { origin: self.origin.clone(), problem: "has data that is not base64" };
            return BASE64_STANDARD.decode(data.split_whitespace().collect::<String>()).map(Some).map_err(not_base64);
        }
        Ok(text(field).map(Path::new).map(|path| fs::read(path).during("read", path)).transpose()?)
    }

    /// The same cluster, for a user whose certificate and key are in `pem`. The names are those that the kubelet writes.
    pub fn with_certificate(&self, pem: &Path) -> String {
        let pem = std::path::absolute(pem).unwrap_or_else(|_| pem.to_owned()).display().to_string();
        let context = json!({"cluster": "default-cluster", "namespace": "default", "user": "default-auth"});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "default-cluster", "cluster": self.cluster}],
            "users": [{"name": "default-auth", "user": {"client-certificate": pem, "client-key": pem}}],
            "contexts": [{"name": "default-context", "context": context}],
            "current-context": "default-context",
        });
        format!("{config:#}\n")
    }
}

pub(crate) fn write(path: &Path, text: &str) -> Result<(), Error> {
    path.parent().map(make_dirs).transpose()?;
    Ok(replace_file(path, text.as_bytes(), 0o600)?)
}
