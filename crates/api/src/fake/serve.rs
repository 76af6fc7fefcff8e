//! The fake's side of HTTP.

use std::{collections::HashMap, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Method, Request, Response, StatusCode};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    Call, FakeApi, Fault, Revision,
    store::{Store, refusal},
    target::{Selection, Target},
};
use crate::{Body, Error, Lane, Transport};

type Query = HashMap<String, String>;

#[async_trait]
impl Transport for FakeApi {
    async fn send(&self, lane: Lane, request: Request<Bytes>) -> Result<Response<Body>, Error> {
        let query: Query =
            form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()).into_owned().collect();
        let call = Call {
            at: Instant::now(),
            method: request.method().clone(),
            path: request.uri().path().to_owned(),
            is_watch: lane == Lane::Watch,
            body: serde_json::from_slice(request.body()).unwrap_or_default(),
        };
        self.0.calls.lock().push(call.clone());
        let fault = (self.0.hook.lock())(&call);
        // A real call always lets other tasks run.
        tokio::task::yield_now().await;
        let lost = Err(Error::Unreachable("connection reset".to_owned()));
        let served = match fault {
            Fault::Serve => self.serve(&call, &query),
            Fault::Refuse(code) => Err(refusal(code, format!("refused with {code}"))),
            Fault::DropRequest => return lost,
            Fault::LoseReply => {
                drop(self.serve(&call, &query));
                return lost;
            }
            Fault::Delay(delay) => {
                sleep(delay).await;
                self.serve(&call, &query)
            }
            Fault::Hang => std::future::pending().await,
        };
        Ok(served.map_or_else(|error| error_reply(&error), Response::new))
    }
}

impl FakeApi {
    fn serve(&self, call: &Call, query: &Query) -> Result<Body, Error> {
        let target = Target::parse(&call.path);
        let field_selector = query.get("fieldSelector").cloned().unwrap_or_default();
        let selection = Selection { collection: target.clone(), field_selector };
        let number = |name: &str| query.get(name).and_then(|value| value.parse::<usize>().ok());
        if call.is_watch {
            let lasts = Duration::from_secs(number("timeoutSeconds").unwrap_or(3600) as u64);
            return Ok(self.watch(selection, number("resourceVersion").unwrap_or_default(), lasts));
        }
        let (body, serial) = (call.body.clone(), self.0.calls.lock().len());
        let reply = self.change(|store| match (&call.method, &target.name, target.subresource.as_deref()) {
            (&Method::GET, None, _) => list(store, &selection, number("limit"), query.get("continue")),
            (&Method::GET, Some(_), _) => store.get(&target),
            (&Method::POST, None, _) => store.create(&target, body),
            (&Method::POST, Some(_), Some("token")) => store.issue_token(&target, body, serial),
            (&Method::PUT, Some(_), _) => store.replace(&target, body),
            (&Method::PATCH, Some(_), _) => store.patch(&target, &body),
            (&Method::DELETE, Some(_), None) => store.delete(&target, &body),
            _ => Err(refusal(405, format!("{} {} is not supported", call.method, call.path))),
        })?;
        Ok(whole(&reply))
    }

    fn watch(&self, selection: Selection, from: usize, lasts: Duration) -> Body {
        if from < self.0.store.borrow().oldest_version {
            return whole(&json!({"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}));
        }
        let events =
            stream::unfold((self.0.store.subscribe(), selection, from), async |(mut store, selection, mut next)| {
                loop {
                    let mut text = String::new();
                    for (key, revision) in
                        store.wait_for(|store| store.log.len() > next).await.ok()?.log.iter().skip(next)
                    {
                        next += 1;
                        if let Some(kind) = event_type(&selection, key, revision) {
                            text += &format!("{}\n", json!({"type": kind, "object": revision.object}));
                        }
                    }
                    if !text.is_empty() {
                        return Some((text, (store, selection, next)));
                    }
                }
            });
        // The network splits a stream anywhere.
        let pieces = events.flat_map(|text| {
            let mut head = Bytes::from(text);
            let tail = head.split_off(head.len() / 2);
            stream::iter([Ok(head), Ok(tail)])
        });
        let (mut cut, timeout) = (self.0.cuts.subscribe(), sleep(lasts));
        let end = async move {
            tokio::select! {
                _ = cut.changed() => {}
                () = timeout => {}
            }
        };
        pieces.take_until(end).boxed()
    }
}

fn event_type(selection: &Selection, key: &Target, revision: &Revision) -> Option<&'static str> {
    let was = revision.before.as_ref().is_some_and(|before| selection.contains(key, before));
    match (was, !revision.deleted && selection.contains(key, &revision.object)) {
        (false, true) => Some("ADDED"),
        (true, true) => Some("MODIFIED"),
        (true, false) => Some("DELETED"),
        (false, false) => None,
    }
}

/// One page. A list whose store changes between pages has to start again, as after a compaction.
fn list(store: &Store, selection: &Selection, limit: Option<usize>, token: Option<&String>) -> Result<Value, Error> {
    let version = store.log.len().to_string();
    let offset = match token.and_then(|token| token.split_once(':')) {
        None => 0,
        Some((listed, offset)) if listed == version => offset.parse().unwrap_or_default(),
        Some(_) => return Err(refusal(410, "the continue token has expired".to_owned())),
    };
    let mut matching = store.objects.iter().filter(|(key, object)| selection.contains(key, object)).skip(offset);
    let items: Vec<_> = matching.by_ref().take(limit.unwrap_or(usize::MAX)).map(|(_, object)| object).collect();
    let next = matching.next().map_or_else(String::new, |_| format!("{version}:{}", offset + items.len()));
    Ok(json!({"metadata": {"resourceVersion": version, "continue": next}, "items": items}))
}

fn whole(value: &Value) -> Body {
    stream::iter([Ok(Bytes::from(format!("{value}\n")))]).boxed()
}

fn error_reply(error: &Error) -> Response<Body> {
    let mut reply =
        Response::new(whole(&json!({"kind": "Status", "code": error.code(), "message": error.to_string()})));
    let status = error.code().and_then(|code| StatusCode::from_u16(code).ok());
    *reply.status_mut() = status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    reply
}
