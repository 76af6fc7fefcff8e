//! The API server: it sorts a pod's objects by container, caches statuses, and rewrites errors.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    http::{Reply, Request},
    job::{carried, containers, items},
    plugin::{Answer, Plugin, only_keys, uid},
};

pub(crate) fn answer(
    plugin: &mut Plugin,
    cache: &mut BTreeMap<String, Value>,
    request: &Request,
    body: &Value,
) -> Answer {
    let mut relay = |route: &str, body: &Value| -> Result<Reply, String> {
        Ok(match plugin.answer(route, body)? {
            Some(reply) if reply.code == 200 => reply,
            Some(Reply { code, text, .. }) => {
                Reply::text(code, format!("call exit status: {code}. Body: {}", text.replace('"', "&#34;")))
            }
            None => Reply::text(500, ""),
        })
    };
    Ok(Some(match &*request.route {
        "POST /create" => relay("POST /create", &by_container(body)?)?,
        "DELETE /delete" => {
            cache.remove(uid(body));
            relay("POST /delete", body)?
        }
        "GET /status" => {
            let pods = body.as_array().ok_or("expected a list of pods")?;
            let is_stale = |pod: &&Value| {
                matches!(pod["status"]["phase"].as_str(), Some("Pending" | "Running")) || !cache.contains_key(uid(pod))
            };
            let stale: Vec<_> = pods.iter().filter(is_stale).collect();
            if !stale.is_empty() {
                let reply = relay("GET /status", &json!(stale))?;
                if reply.code != 200 {
                    return Ok(Some(reply));
                }
                let fresh: Vec<Value> = serde_json::from_str(&reply.text).map_err(|error| error.to_string())?;
                cache.extend(fresh.into_iter().filter_map(|status| Some((status["UID"].as_str()?.to_owned(), status))));
            }
            let known: Vec<_> = pods.iter().filter_map(|pod| cache.get(uid(pod))).collect();
            Reply::text(200, json!(Some(known).filter(|known| !known.is_empty())))
        }
        "GET /getLogs" => relay("GET /getLogs", body)?,
        "POST /pinglink" => relay("GET /status", &json!([]))?,
        "POST /updateCache" => {
            cache.remove(&*String::from_utf8_lossy(&request.body));
            Reply::text(200, "Updated cache")
        }
        _ => return Err("no such call".into()),
    }))
}

fn by_container(request: &Value) -> Result<Value, String> {
    only_keys(request, &["pod", "configmaps", "secrets", "projectedvolumesmaps", "jobscriptURL"])?;
    let pod = &request["pod"];
    let entry = |container: &Value| {
        let mut entry = json!({"name": container["name"], "emptyDirs": null});
        let lists =
            [("configmaps", "configMaps"), ("secrets", "secrets"), ("projectedvolumesmaps", "projectedvolumemaps")];
        for (from, to) in lists {
            let mounted: Vec<_> =
                items(&container["volumeMounts"]).iter().filter_map(|mount| carried(pod, mount)).collect();
            let is_mounted = |object: &&Value| mounted.contains(&(to, &object["metadata"]["name"]));
            entry[to] = items(&request[from]).iter().filter(is_mounted).cloned().collect();
        }
        entry
    };
    Ok(json!({"pod": pod, "container": containers(pod).map(entry).collect::<Value>()}))
}
