//! Manifests, directories and servers that are real, in temporary directories and on the loopback address.

mod catalog;
mod local;
mod manifest;
mod watching;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use ferrolet_backend::PodExt;
use k8s_openapi::api::core::v1::Pod;
use tempfile::TempDir;

use crate::Host;

/// A manifest for a pod of one container.
fn yaml(name: &str, image: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata:\n  name: {name}\nspec:\n  containers:\n  - name: main\n    image: {image}\n"
    )
}

/// Each pod as `name=image`.
fn summary(pods: &[Arc<Pod>]) -> String {
    let each = |pod: &Arc<Pod>| format!("{}={}", pod.name(), pod.containers()[0].image.as_deref().unwrap());
    pods.iter().map(each).collect::<Vec<_>>().join(" ")
}

/// A node named `n`, with a root directory and a manifest directory.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(TempDir::new().unwrap());
        fs::create_dir(machine.manifests()).unwrap();
        machine
    }

    fn host(&self) -> Host {
        Host { node_name: "n".into(), root_dir: self.0.path().join("root"), running: Vec::new() }
    }

    fn manifests(&self) -> PathBuf {
        self.0.path().join("manifests")
    }

    fn file(&self, name: &str) -> PathBuf {
        self.manifests().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.file(name), text).unwrap();
    }
}
