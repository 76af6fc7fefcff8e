//! `/containerLogs`.

use bytes::Bytes;
use ferrolet_backend::{
    ByteStream, ContainerId, ContainerTarget, Error, LogOptions, OrEmpty, PodExt, Timestamp, api::Pod,
};
use ferrolet_formats::go_quote;
use futures_util::{TryStreamExt, stream};
use http::StatusCode;
use jiff::SignedDuration;

use super::{
    Request, Routes,
    request::Query,
    target::{bare_id, statuses},
};
use crate::reply::{Answer, Reply};

impl Routes {
    pub(super) async fn container_logs(&self, namespace: &str, pod: &str, name: &str, request: Request) -> Answer {
        let options = options(&request.query, Timestamp::now())?;
        let missing = |message| Reply::error(StatusCode::NOT_FOUND, message);
        let found = self.directory.find(namespace, pod, None);
        let pod = found.ok_or_else(|| missing(format!("pod {} does not exist", go_quote(pod))))?;
        if !pod.declared_containers().any(|container| container.name == name)
            && !pod.spec().ephemeral_containers.or_empty().iter().any(|container| container.name == name)
        {
            return Err(missing(format!("container {} not found in pod {}", go_quote(name), go_quote(pod.name()))));
        }
        let id = run_to_read(&pod, name, options.previous).map_err(Reply::bad_request)?;
        let content = match self.backend.logs(&ContainerTarget { pod, name: name.into(), id }, &options).await {
            // The API server passes on the text of a 400, and hides that of a 404.
            Err(Error::NotFound(message)) => return Err(Reply::bad_request(message)),
            content => content?,
        };
        Ok(Reply::stream("text/plain", cut(content, options.limit_bytes.unwrap_or(u64::MAX))))
    }
}

fn options(query: &Query, now: Timestamp) -> Answer<LogOptions> {
    let undecodable = || Reply::bad_request(r#"{"message": "Unable to decode query."}"#);
    let invalid = || Reply::error(StatusCode::UNPROCESSABLE_ENTITY, r#"{"message": "Invalid request."}"#);
    // As in `Convert_Slice_string_To_bool`, a flag is set by any value but these two.
    let flag = |name| query.get(name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"));
    let number = |text: Option<&str>, least: u64| -> Answer<Option<u64>> {
        let Some(text) = text else { return Ok(None) };
        let number: i64 = text.parse().map_err(|_| undecodable())?;
        u64::try_from(number).ok().filter(|number| *number >= least).map(Some).ok_or_else(invalid)
    };

    if let Some(stream) = query.get("stream").filter(|stream| *stream != "All") {
        return Err(Reply::bad_request(format!("unable to return the given log stream: {}", go_quote(stream))));
    }
    let tail = match query.get("tail") {
        Some("all") => None,
        Some("") | None => query.get("tailLines"),
        lines => lines,
    };
    let since_time = query.get("sinceTime").filter(|time| !time.is_empty()).map(str::parse).transpose();
    let since = match (since_time.map_err(|_| undecodable())?, number(query.get("sinceSeconds"), 1)?) {
        (Some(_), Some(_)) => return Err(invalid()),
        (None, Some(seconds)) => now.checked_sub(SignedDuration::from_secs(seconds.cast_signed())).ok(),
        (time, None) => time,
    };
    Ok(LogOptions {
        follow: flag("follow"),
        previous: flag("previous"),
        timestamps: flag("timestamps"),
        since,
        tail_lines: number(tail, 0)?,
        limit_bytes: number(query.get("limitBytes"), 1)?,
    })
}

/// Follows `validateContainerLogStatus`, but leaves a run without an id to the backend, which may name no runs.
fn run_to_read(pod: &Pod, name: &str, previous: bool) -> Result<ContainerId, String> {
    let subject = format!("container {} in pod {}", go_quote(name), go_quote(pod.name()));
    let status =
        statuses(pod).find(|status| status.name == name).ok_or_else(|| format!("{subject} is not available"))?;
    let state = status.state.as_ref();
    let last = status.last_state.as_ref().and_then(|state| state.terminated.as_ref());
    let last = last.map(|run| bare_id(run.container_id.as_deref()));
    if previous {
        return last.ok_or_else(|| format!("previous terminated {subject} not found"));
    }
    if state.is_some_and(|state| state.running.is_some()) {
        return Ok(bare_id(status.container_id.as_deref()));
    }
    if let Some(run) = state.and_then(|state| state.terminated.as_ref()) {
        let id = bare_id(run.container_id.as_deref());
        return Ok(last.filter(|_| id.is_empty()).unwrap_or(id));
    }
    last.ok_or_else(|| match state.and_then(|state| state.waiting.as_ref()?.reason.as_deref()) {
        Some("ErrImagePull") => format!("{subject} is waiting to start: image can't be pulled"),
        Some("ImagePullBackOff") => format!("{subject} is waiting to start: trying and failing to pull image"),
        Some(reason) => format!("{subject} is waiting to start: {reason}"),
        None => format!("{subject} is waiting to start - no logs yet"),
    })
}

/// Ends with the last byte that is wanted, and does not wait for one more.
fn cut(content: ByteStream, limit: u64) -> ByteStream {
    Box::pin(stream::try_unfold((content, limit), |(mut content, left)| async move {
        let piece: Option<Bytes> = if left == 0 { None } else { content.try_next().await? };
        Ok(piece.map(|mut piece| {
            piece.truncate(usize::try_from(left).unwrap_or(usize::MAX));
            let left = left - piece.len() as u64;
            (piece, (content, left))
        }))
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn options_are_read_as_the_kubelet_reads_them() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let none = LogOptions::default;
        let cases = [
            ("", Ok(none())),
            (
                "follow=true&previous=&timestamps=1",
                Ok(LogOptions { follow: true, previous: true, timestamps: true, ..none() }),
            ),
            ("follow=False&previous=0&stream=All", Ok(none())),
            ("tailLines=0&limitBytes=1", Ok(LogOptions { tail_lines: Some(0), limit_bytes: Some(1), ..none() })),
            ("tail=3&tailLines=5", Ok(LogOptions { tail_lines: Some(3), ..none() })),
            ("tail=all&tailLines=5", Ok(none())),
            ("sinceSeconds=40", Ok(LogOptions { since: Some(at(60)), ..none() })),
            ("sinceSeconds=9223372036854775807", Ok(none())),
            ("sinceTime=1970-01-01T01:00:07%2B01:00", Ok(LogOptions { since: Some(at(7)), ..none() })),
            ("sinceTime=yesterday", Err(400)),
            ("tailLines=many", Err(400)),
            ("stream=Stderr", Err(400)),
            ("tailLines=-1", Err(422)),
            ("limitBytes=0", Err(422)),
            ("sinceSeconds=0", Err(422)),
            ("sinceSeconds=1&sinceTime=1970-01-01T00:00:07Z", Err(422)),
        ];
        for (query, expected) in cases {
            let options = options(&Query::parse(query.as_bytes()), at(100));
            assert_eq!(options.map_err(|reply| reply.response.status().as_u16()), expected, "{query}");
        }
    }

    #[test]
    fn the_run_follows_from_the_status() {
        let ended = |id: &str| json!({ "terminated": { "exitCode": 1, "containerID": id } });
        let waiting = |reason: &str| json!({ "waiting": { "reason": reason } });
        let (running, never) = (json!({ "running": {} }), json!({}));
        let cases = [
            (running.clone(), ended("r://old"), false, "new"),
            (running.clone(), ended("r://old"), true, "old"),
            (ended("r://new"), ended("r://old"), false, "new"),
            (ended(""), ended("r://old"), false, "old"),
            (waiting("CrashLoopBackOff"), ended("r://old"), false, "old"),
            (running, never.clone(), true, r#"previous terminated container "c" in pod "p" not found"#),
            (
                waiting("PodInitializing"),
                never.clone(),
                false,
                r#"container "c" in pod "p" is waiting to start: PodInitializing"#,
            ),
            (
                waiting("ErrImagePull"),
                never.clone(),
                false,
                r#"container "c" in pod "p" is waiting to start: image can't be pulled"#,
            ),
            (never.clone(), never, false, r#"container "c" in pod "p" is waiting to start - no logs yet"#),
        ];
        for (state, last, previous, expected) in cases {
            let status = json!({ "name": "c", "containerID": "r://new", "state": state, "lastState": last });
            let pod = json!({ "metadata": { "name": "p" }, "status": { "initContainerStatuses": [status] } });
            let run = run_to_read(&serde_json::from_value(pod).unwrap(), "c", previous);
            assert_eq!(run.map_or_else(|message| message, |id| id.to_string()), expected);
        }
    }
}
