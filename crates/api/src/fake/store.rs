//! The fake's objects, and the server's rules for changing them.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Revision, merge, target::Target};
use crate::Error;

/// Fields of the metadata that only the server sets.
const SERVER_FIELDS: [&str; 6] =
    ["uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"];

pub(super) struct Store {
    pub objects: BTreeMap<Target, Value>,
    /// Every change ever made. The one at index `i` has version `i + 1`.
    pub log: Vec<(Target, Revision)>,
    /// Watches from before this version are refused.
    pub oldest_version: usize,
    began: (Timestamp, Instant),
}

pub(super) fn refusal(code: u16, message: String) -> Error {
    Error::Refused { code, message, retry_after: None }
}

impl Store {
    pub fn new() -> Self {
        Self { objects: BTreeMap::new(), log: Vec::new(), oldest_version: 0, began: (Timestamp::now(), Instant::now()) }
    }

    /// The time `ahead` of now, on a wall clock that follows tokio's.
    pub fn time(&self, ahead: Duration) -> String {
        format!("{:.0}", self.began.0 + self.began.1.elapsed() + ahead)
    }

    pub fn get(&self, target: &Target) -> Result<Value, Error> {
        let object = self.objects.get(&target.object()).cloned();
        object.ok_or_else(|| refusal(404, format!("{} not found", target.described())))
    }

    /// A create through the API, where the server chooses the UID and a pod's first status.
    pub fn create(&mut self, collection: &Target, mut object: Value) -> Result<Value, Error> {
        let metadata = &mut object["metadata"];
        let generated = metadata["generateName"].as_str().map(|prefix| format!("{prefix}{}", self.log.len()));
        let Some(name) = metadata["name"].as_str().map(str::to_owned).or(generated) else {
            return Err(refusal(422, "metadata.name: Required value".to_owned()));
        };
        let key = Target { name: Some(name), ..collection.clone() };
        if self.objects.contains_key(&key) {
            return Err(refusal(409, format!("{} already exists", key.described())));
        }
        for field in SERVER_FIELDS {
            metadata[field] = Value::Null;
        }
        if key.resource == "pods" {
            object["status"] = json!({"phase": "Pending"});
        }
        Ok(self.put(&key, object))
    }

    /// Stores `object` as it is, adding only the server's fields that it lacks.
    pub fn put(&mut self, key: &Target, mut object: Value) -> Value {
        let existing = self.objects.get(key).cloned().unwrap_or_default();
        let spec_changed = object["spec"] != existing["spec"];
        let metadata = &mut object["metadata"];
        let uid = format!("00000000-0000-4000-8000-{:012}", self.log.len() + 1);
        for (field, new) in [("uid", uid), ("creationTimestamp", self.time(Duration::ZERO))] {
            if metadata[field].is_null() {
                metadata[field] = existing["metadata"].get(field).cloned().unwrap_or(new.into());
            }
        }
        metadata["name"] = key.name.clone().into();
        metadata["namespace"] = key.namespace.clone().into();
        metadata["resourceVersion"] = existing["metadata"]["resourceVersion"].clone();
        if key.resource == "pods" {
            let generation = existing["metadata"]["generation"].as_u64();
            metadata["generation"] = generation.map_or(1, |old| old + u64::from(spec_changed)).into();
        }
        merge::prune(&mut object);
        // The server stores nothing, and tells no watcher, when a write changes nothing.
        if object == existing { object } else { self.record(key, object, false) }
    }

    pub fn replace(&mut self, target: &Target, object: Value) -> Result<Value, Error> {
        let existing = self.get(target)?;
        check_uid(target, &existing, &object["metadata"]["uid"])?;
        self.update(target, existing, object)
    }

    pub fn patch(&mut self, target: &Target, patch: &Value) -> Result<Value, Error> {
        let existing = self.get(target)?;
        let mut object = existing.clone();
        merge::apply(&mut object, patch);
        if object["metadata"].get("uid").is_some_and(|uid| *uid != existing["metadata"]["uid"]) {
            return Err(refusal(422, format!("{} is invalid: metadata.uid: field is immutable", target.described())));
        }
        self.update(target, existing, object)
    }

    fn update(&mut self, target: &Target, existing: Value, mut object: Value) -> Result<Value, Error> {
        let version = &object["metadata"]["resourceVersion"];
        if !version.is_null() && *version != existing["metadata"]["resourceVersion"] {
            return Err(refusal(409, format!("{}: the object has been modified", target.described())));
        }
        let untouched = if target.subresource.as_deref() == Some("status") { "spec" } else { "status" };
        object[untouched] = existing[untouched].clone();
        for field in SERVER_FIELDS {
            object["metadata"][field] = existing["metadata"][field].clone();
        }
        let object = self.put(&target.object(), object);
        Ok(self.remove_if_done(&target.object(), object))
    }

    pub fn delete(&mut self, key: &Target, options: &Value) -> Result<Value, Error> {
        let mut object = self.get(key)?;
        check_uid(key, &object, &options["preconditions"]["uid"])?;
        let runs = key.resource == "pods"
            && object["spec"]["nodeName"].is_string()
            && !matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        let asked = options["gracePeriodSeconds"].as_u64().or(object["spec"]["terminationGracePeriodSeconds"].as_u64());
        let grace = if runs { asked.unwrap_or(30) } else { 0 };
        let metadata = &mut object["metadata"];
        // A grace period can only be shortened.
        if metadata["deletionGracePeriodSeconds"].as_u64().is_none_or(|earlier| grace < earlier) {
            metadata["deletionGracePeriodSeconds"] = grace.into();
            metadata["deletionTimestamp"] = self.time(Duration::from_secs(grace)).into();
            if key.resource == "pods" || !metadata["finalizers"].is_null() {
                object = self.put(key, object);
            }
        }
        Ok(self.remove_if_done(key, object))
    }

    fn remove_if_done(&mut self, key: &Target, object: Value) -> Value {
        let done = object["metadata"]["deletionGracePeriodSeconds"] == 0 && object["metadata"]["finalizers"].is_null();
        if done { self.record(key, object, true) } else { object }
    }

    fn record(&mut self, key: &Target, mut object: Value, deleted: bool) -> Value {
        object["metadata"]["resourceVersion"] = (self.log.len() + 1).to_string().into();
        let before = if deleted { self.objects.remove(key) } else { self.objects.insert(key.clone(), object.clone()) };
        self.log.push((key.clone(), Revision { at: Instant::now(), object: object.clone(), deleted, before }));
        object
    }

    /// Answers a TokenRequest. Every service account exists, but the pod that the token is bound to must too.
    pub fn issue_token(&mut self, account: &Target, mut request: Value, serial: usize) -> Result<Value, Error> {
        let bound = &request["spec"]["boundObjectRef"];
        if let Some(name) = bound["name"].as_str() {
            let pod = Target { resource: "pods".to_owned(), name: Some(name.to_owned()), ..account.object() };
            check_uid(&pod, &self.get(&pod)?, &bound["uid"])?;
        }
        let seconds = request["spec"]["expirationSeconds"].as_u64().unwrap_or(3600);
        request["spec"]["expirationSeconds"] = seconds.into();
        let expires = self.time(Duration::from_secs(seconds));
        request["status"] = json!({"token": format!("token-{serial}"), "expirationTimestamp": expires});
        Ok(request)
    }
}

fn check_uid(target: &Target, existing: &Value, expected: &Value) -> Result<(), Error> {
    if expected.is_null() || *expected == existing["metadata"]["uid"] {
        return Ok(());
    }
    Err(refusal(409, format!("{}: precondition failed: the UID is not {expected}", target.described())))
}
