//! Evidence from the API server: one `get` of the pod, and one `list` of its events.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use ferrolet_api::{Client, ClientOptions, path, read_kubeconfig, transport_for};
use ferrolet_backend::{MIRROR_ANNOTATION, PodExt, Timestamp, api::Pod};
use ferrolet_rules::timeline::{ANNOTATION, Account, Remark, Timeline, VERSION};
use serde::Deserialize;

use crate::{Error, Evidence, Source};

const CALL_TIME: Duration = Duration::from_secs(15);
const OWN_NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";
/// How long before its status gets a start time a pod may cause events.
const START_TIME_LAG: Duration = Duration::from_secs(2);

/// Where a user's kubeconfig points.
pub struct Cluster {
    /// The namespace of the context, or of the pod that this program runs in.
    pub namespace: Option<String>,
    connect: Connect,
}

/// Put off until it is needed, since a credential plugin may prompt.
type Connect = std::pin::Pin<Box<dyn Future<Output = Result<Client, ferrolet_api::Error>>>>;

impl Cluster {
    /// Looks as kubectl does: at `file`, or else those of `$KUBECONFIG`, `~/.kube/config` or the pod's service account.
    pub fn find(file: Option<&Path>, context: Option<String>) -> Result<Self, Error> {
        let options = ClientOptions { timeout: CALL_TIME, ..ClientOptions::default() };
        let mut merged = None;
        for file in file.map_or_else(usual_files, |file| vec![file.into()]).iter().rev() {
            let earlier = read_kubeconfig(file)?;
            let unfit = |error| ferrolet_api::Error::Config(format!("kubeconfig {}: {error}", file.display()));
            merged = Some(match merged {
                Some(later) => earlier.merge(later).map_err(unfit)?,
                None => earlier,
            });
        }
        let Some(mut config) = merged else {
            env::var_os("KUBERNETES_SERVICE_HOST").filter(|_| context.is_none()).ok_or(Error::NoKubeconfig)?;
            let namespace = std::fs::read_to_string(OWN_NAMESPACE).ok().map(|name| name.trim().to_owned());
            return Ok(Self { namespace, connect: Box::pin(Client::infer(options)) });
        };
        config.current_context = context.or(config.current_context);
        let current = config.contexts.iter().find(|named| Some(&named.name) == config.current_context.as_ref());
        let namespace = current.and_then(|named| named.context.as_ref()?.namespace.clone());
        let connect = Box::pin(async { Ok(Client::new(transport_for(config).await?, options)) });
        Ok(Self { namespace: namespace.filter(|name| !name.is_empty()), connect })
    }

    /// Reads a pod and its events. It does without the events if it must.
    pub async fn ask(self, namespace: &str, name: &str) -> Result<Evidence, Error> {
        let client = self.connect.await?;
        let pod = client.get_pod(namespace, name).await?.pod;
        let selector = format!("involvedObject.kind=Pod,{}", path::field_is("involvedObject.name", name));
        let selector: String = form_urlencoded::byte_serialize(selector.as_bytes()).collect();
        let events = format!("{}?fieldSelector={selector}", path::core_collection("events", Some(namespace)));
        Ok(match client.get::<EventList>(&events).await {
            Ok(list) => sift(pod, list.items),
            Err(error) => {
                let gap = format!("The pod's events cannot be read, so causes and the timeline are missing: {error}");
                Evidence { gaps: vec![gap], ..sift(pod, Vec::new()) }
            }
        })
    }
}

fn usual_files() -> Vec<PathBuf> {
    let mut files = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    };
    files.retain(|file| file.exists());
    files
}

#[derive(Deserialize)]
struct EventList {
    items: Vec<Event>,
}

/// The little that is read of an event. The API's own type would bring a large deserializer.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Event {
    metadata: Metadata,
    involved_object: Involved,
    reason: String,
    message: String,
    first_timestamp: Option<Timestamp>,
    last_timestamp: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    creation_timestamp: Timestamp,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Involved {
    uid: String,
    field_path: String,
}

impl Event {
    fn time(&self) -> Timestamp {
        self.last_timestamp.unwrap_or(self.metadata.creation_timestamp)
    }
}

/// Keeps the events of this pod, and not those of an earlier one of its name.
fn sift(pod: Pod, mut events: Vec<Event>) -> Evidence {
    // A static pod's UID is its manifest's hash, which is the same each time that the manifest comes back.
    let started = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
    let since = started.and_then(|started| started.0.checked_sub(START_TIME_LAG).ok());
    events.retain(|event| {
        let uid = event.involved_object.uid.as_str();
        uid == pod.uid() || (Some(uid) == pod.annotation(MIRROR_ANNOTATION) && Some(event.time()) >= since)
    });

    let (mut account, mut gaps) = (Account::default(), Vec::new());
    for event in events {
        match event.metadata.annotations.get(ANNOTATION).map(|json| serde_json::from_slice::<Timeline>(json.as_bytes()))
        {
            Some(Ok(timeline)) if timeline.version == VERSION => {
                if account.timeline.as_ref().is_none_or(|other| other.began <= timeline.began) {
                    account.timeline = Some(timeline);
                }
            }
            Some(_) => gaps = vec!["An event holds a timeline that this version of ferrolet cannot read.".into()],
            None => {
                let path = &event.involved_object.field_path;
                let container = path.split_once('{').and_then(|(_, rest)| rest.strip_suffix('}')).map(String::from);
                let time = event.time();
                let remark = Remark { time, container, reason: event.reason, message: event.message };
                // One that was repeated counts at its first time too, which is when its stage began.
                let first = event.first_timestamp.filter(|first| *first < time && Some(*first) >= since);
                account.remarks.extend(first.map(|time| Remark { time, ..remark.clone() }));
                account.remarks.push(remark);
            }
        }
    }
    account.remarks.sort_by_key(|remark| remark.time);
    Evidence { source: Source::Api, pod, account, gaps }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, evidence, timeline};

    #[test]
    fn a_mirror_has_the_events_of_its_static_pods_present_life() {
        let mirror = json!({"metadata": {"annotations": {MIRROR_ANNOTATION: "hash"}}, "status": {"startTime": at(0)}});
        let event = |uid: &str, second, reason: &str, annotations| {
            json!({
                "metadata": {"annotations": annotations},
                "involvedObject": {"uid": uid, "fieldPath": "spec.containers{app}"},
                "reason": reason,
                "firstTimestamp": at(0),
                "lastTimestamp": at(second),
            })
        };
        let told = |timeline: &Timeline| json!({ANNOTATION: serde_json::to_string(timeline).unwrap()});
        let (first, resumed) = (timeline(&[]), Timeline { began: at(5), ..timeline(&[]) });
        let events = json!([
            event("hash", 9, "Repeated", json!({})),
            event("uid", 0, "Once", json!({})),
            event("other", 2, "OfANamesake", json!({})),
            event("hash", -60, "OfAnEarlierLife", json!({})),
            event("hash", 6, "", told(&resumed)),
            event("hash", 6, "", told(&first)),
            event("hash", 7, "", told(&Timeline { version: 2, began: at(7), ..timeline(&[]) })),
        ]);
        let sifted = sift(evidence(mirror, Vec::new(), None).pod, serde_json::from_value(events).unwrap());
        let remarks = sifted.account.remarks.iter().map(|it| (it.reason.as_str(), it.container.as_deref()));
        assert_eq!(Vec::from_iter(remarks), ["Repeated", "Once", "Repeated"].map(|reason| (reason, Some("app"))));
        assert_eq!((sifted.account.timeline, sifted.gaps.len()), (Some(resumed), 1));
    }
}
