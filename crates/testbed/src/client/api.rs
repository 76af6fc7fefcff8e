//! The API server's verbs, on paths and plain JSON.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Client, Response, Watch};
use crate::object::items;
use crate::wait::{eventually, until};

/// A client of the API server. Paths are whole, such as `/api/v1/namespaces/default/pods/web`.
pub struct Api(Client);

impl Api {
    pub(crate) fn new(client: Client) -> Self {
        Self(client)
    }

    /// An object that must exist.
    pub fn get(&self, path: &str) -> Result<Value> {
        self.find(path)?.with_context(|| format!("{path} does not exist"))
    }

    /// An object, if it exists.
    pub fn find(&self, path: &str) -> Result<Option<Value>> {
        found(self.0.get(path)?).with_context(|| format!("GET {path}"))
    }

    /// The objects of a collection.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(items(&self.get(path)?["items"]).to_vec())
    }

    /// An answer that is not JSON, such as a log.
    pub fn text(&self, path: &str) -> Result<String> {
        self.0.get(path)?.success().with_context(|| format!("GET {path}"))
    }

    /// Adds an object to a collection.
    pub fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.send("POST", path, "application/json", object)
    }

    /// Applies a strategic merge patch.
    pub fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.send("PATCH", path, "application/strategic-merge-patch+json", patch)
    }

    /// Asks for the deletion of an object or a whole collection, if it exists.
    pub fn delete(&self, path: &str) -> Result<()> {
        found(self.0.request("DELETE", path, &[], &[])?).map(drop).with_context(|| format!("DELETE {path}"))
    }

    /// Records a collection as it is now, and every change to it from now on.
    pub fn watch(&self, path: &str) -> Result<Watch> {
        let list = self.get(path)?;
        let version = list["metadata"]["resourceVersion"].as_str().context("the list has no version")?;
        Watch::start(self.0.twin(), path, version, items(&list["items"]))
    }

    /// The object, once `test` holds for it. A failure shows its last status.
    pub fn wait_for(&self, path: &str, what: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(&format!("{path}: {what}"), || {
            let object = self.get(path)?;
            ensure!(test(&object), "its status is {}", object["status"]);
            Ok(object)
        })
    }

    /// Waits until the object does not exist.
    pub fn wait_gone(&self, path: &str) -> Result<()> {
        until(&format!("{path} to be gone"), || Ok(self.find(path)?.is_none()))
    }

    /// Creates a namespace, and waits until it can take pods.
    pub fn create_namespace(&self, name: &str) -> Result<()> {
        self.create("/api/v1/namespaces", &json!({"metadata": {"name": name}}))?;
        until("the namespace's service account", || self.namespace_is_usable(name))
    }

    pub(crate) fn namespace_is_usable(&self, name: &str) -> Result<bool> {
        let has = |object| anyhow::Ok(self.find(&format!("/api/v1/namespaces/{name}/{object}"))?.is_some());
        Ok(has("serviceaccounts/default")? && has("configmaps/kube-root-ca.crt")?)
    }

    fn send(&self, method: &str, path: &str, kind: &str, body: &Value) -> Result<Value> {
        let response = self.0.request(method, path, &[("Content-Type", kind)], body.to_string().as_bytes())?;
        response.json().with_context(|| format!("{method} {path}"))
    }
}

fn found(response: Response) -> Result<Option<Value>> {
    (response.status != 404).then(|| response.json()).transpose()
}
