//! The plugin's four calls.

use std::{collections::BTreeMap, time::Instant};

use serde_json::{Value, json};

use crate::{
    Quirks,
    http::Reply,
    job::{Job, containers, items, text},
};

/// A reply, a dropped connection, or what is wrong with the request.
pub(crate) type Answer = Result<Option<Reply>, String>;

#[derive(Default)]
pub(crate) struct Plugin {
    pub quirks: Quirks,
    pub jobs: BTreeMap<String, Job>,
    pub submissions: Vec<Value>,
    pub deletes: Vec<String>,
    last_status: Option<(Instant, String)>,
}

pub(crate) fn uid(pod: &Value) -> &str {
    text(&pod["metadata"]["uid"])
}

/// Real servers pass over a misspelt key, and the job then runs without its files.
pub(crate) fn only_keys(object: &Value, known: &[&str]) -> Result<(), String> {
    let unknown = object.as_object().ok_or("expected an object")?.keys().find(|key| !known.contains(&key.as_str()));
    unknown.map_or(Ok(()), |key| Err(format!("unknown key {key}")))
}

fn check_pod(pod: &Value) -> Result<(), String> {
    let is_whole = |container: &Value| container["name"].is_string() && container["image"].is_string();
    let is_pod = !uid(pod).is_empty() && pod["spec"]["containers"].is_array() && containers(pod).all(is_whole);
    is_pod.then_some(()).ok_or_else(|| "a pod needs a UID, and containers with names and images".into())
}

impl Plugin {
    pub(crate) fn new(quirks: Quirks) -> Self {
        Self { quirks, ..Self::default() }
    }

    pub(crate) fn answer(&mut self, route: &str, body: &Value) -> Answer {
        match route {
            _ if self.quirks.outage => Ok(None),
            "POST /create" => self.create(body),
            "POST /delete" => self.delete(body),
            "GET /status" => self.status(body.as_array().ok_or("expected a list of pods")?).map(Some),
            "GET /getLogs" => self.logs(body).map(Some),
            _ => Err("no such call".into()),
        }
    }

    fn create(&mut self, request: &Value) -> Answer {
        only_keys(request, &["pod", "container"])?;
        let (pod, entries) = (&request["pod"], items(&request["container"]));
        check_pod(pod)?;
        for entry in entries {
            only_keys(entry, &["name", "configMaps", "projectedvolumemaps", "secrets", "emptyDirs"])?;
        }
        if !entries.iter().map(|entry| &entry["name"]).eq(containers(pod).map(|container| &container["name"])) {
            return Err("expected one entry for each container, the init containers first".into());
        }
        if let Some(code) = self.quirks.refuse_create {
            return Ok(Some(Reply::text(code, "")));
        }
        let mut job = Job::new(pod, entries).map_err(|error| error.to_string())?;
        job.advance(self.quirks.hold_queue);
        self.jobs.insert(uid(pod).to_owned(), job);
        self.submissions.push(request.clone());
        let created = json!({"PodUID": uid(pod), "PodJID": self.submissions.len().to_string()});
        Ok((!self.quirks.lose_create_reply)
            .then(|| Reply::text(if self.quirks.created_201 { 201 } else { 200 }, created)))
    }

    fn delete(&mut self, pod: &Value) -> Answer {
        check_pod(pod)?;
        self.deletes.push(uid(pod).to_owned());
        Ok(match self.jobs.remove(uid(pod)) {
            Some(_) => Some(Reply::text(200, "deleted")),
            None => self.quirks.unknown_pod.map(|code| Reply::text(code, "no such pod")),
        })
    }

    fn status(&mut self, pods: &[Value]) -> Result<Reply, String> {
        pods.iter().try_for_each(check_pod)?;
        let quirks = &self.quirks;
        if pods.is_empty() && quirks.ping_raises {
            return Ok(Reply::text(500, "Internal Server Error"));
        } else if pods.is_empty() {
            return Ok(Reply::text(
                200,
                quirks.ping_answer.as_ref().map_or("all partitions up".into(), Value::to_string),
            ));
        } else if let Some((_, last)) = self.last_status.as_ref().filter(|(at, _)| at.elapsed() < quirks.replay) {
            return Ok(Reply::text(200, last));
        }
        let mut statuses = Vec::new();
        for pod in pods.iter().take(if quirks.first_pod_only { 1 } else { usize::MAX }) {
            let mut job = self.jobs.get_mut(uid(pod));
            match (&mut job, quirks.unknown_pod) {
                (Some(job), _) => job.advance(quirks.hold_queue),
                (None, Some(code)) => return Ok(Reply::text(code, "no such pod")),
                (None, None) => {}
            }
            let report = |container: &Value| {
                let state = job.as_ref().map_or(json!({}), |job| job.state(&container["name"], !quirks.sparse_status));
                let ready = (!quirks.sparse_status).then_some(state["running"].is_object());
                json!({"name": container["name"], "ready": ready, "state": state})
            };
            let list = |key| items(&pod["spec"][key]).iter().map(report).collect::<Value>();
            statuses.push(json!({
                "name": pod["metadata"]["name"],
                "namespace": pod["metadata"]["namespace"],
                "UID": uid(pod),
                "containers": list("containers"),
                "initContainers": (!quirks.sparse_status).then(|| list("initContainers")),
            }));
        }
        Ok(Reply::text(200, &self.last_status.insert((Instant::now(), json!(statuses).to_string())).1))
    }

    fn logs(&mut self, request: &Value) -> Result<Reply, String> {
        only_keys(request, &["Namespace", "PodUID", "PodName", "ContainerName", "Opts"])?;
        let options = &request["Opts"];
        only_keys(options, &["Tail", "Bytes", "Timestamps", "Follow", "Previous", "SinceSeconds", "SinceTime"])?;
        let since: jiff::Timestamp = text(&options["SinceTime"]).parse().map_err(|_| "SinceTime must be a time")?;
        let both_ends = options["Tail"] != 0 && options["Bytes"] != 0;
        if !options["Previous"].is_boolean() || both_ends || (options["SinceSeconds"] != 0 && since.as_second() > 0) {
            return Err("the options are incomplete or contradict each other".into());
        }
        let tail = options["Tail"].as_u64().and_then(|lines| lines.try_into().ok()).filter(|lines| *lines > 0);
        let job = self.jobs.get(text(&request["PodUID"]));
        let log = job.and_then(|job| job.log(&request["ContainerName"], tail, options["Follow"] == true));
        Ok(log.unwrap_or_else(|| Reply::text(404, "no such container")))
    }
}
