//! Evidence for tests.

use ferrolet_backend::Timestamp;
use ferrolet_rules::timeline::{Account, Remark, Span, Stage, Timeline, VERSION};
use serde_json::{Value, json};

use crate::{Evidence, Source};

/// So many seconds after the pod's creation.
pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

/// The pod `shop/web` with one container, `app`, and these fields in its metadata, spec and status.
pub fn evidence(fields: Value, remarks: Vec<Remark>, timeline: Option<Timeline>) -> Evidence {
    let mut pod = json!({
        "metadata": {"namespace": "shop", "name": "web", "uid": "uid", "creationTimestamp": at(0)},
        "spec": {"nodeName": "n1", "containers": [{"name": "app", "image": "app:1"}]},
        "status": {"phase": "Pending"},
    });
    for (part, fields) in fields.as_object().unwrap() {
        pod[part].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    }
    let pod = ferrolet_api::decode_pod(pod.to_string().as_bytes()).unwrap().pod;
    Evidence { source: Source::Api, pod, account: Account { timeline, remarks, removed: false }, gaps: Vec::new() }
}

pub fn remark(reason: &str, container: Option<&str>, message: &str) -> Remark {
    Remark { time: at(1), container: container.map(String::from), reason: reason.into(), message: message.into() }
}

/// A start that is under way. An empty name stands for none.
pub fn timeline(stages: &[(Stage, &str, u64, Option<u64>)]) -> Timeline {
    let span = |&(stage, name, begin_ms, end_ms): &(Stage, &str, u64, Option<u64>)| Span {
        stage,
        name: (!name.is_empty()).then(|| name.into()),
        begin_ms,
        end_ms,
    };
    let stages = stages.iter().map(span).collect();
    Timeline { version: VERSION, began: at(0), elapsed_ms: 0, outcome: None, resumed: false, truncated: false, stages }
}

/// A container's status.
pub fn container(name: &str, state: Value, ready: bool) -> Value {
    let started = state.get("running").is_some();
    json!({"name": name, "image": "", "imageID": "", "restartCount": 0, "state": state, "ready": ready, "started": started})
}
