//! The list-then-watch protocol, on undecoded JSON so that it is compiled once.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout_at};

use super::object::RawObject;
use crate::{Backoff, Body, Client, Error};

/// Quick at first, for the Node authorizer's lag; never so slow that a server that is back goes unnoticed for long.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(4));
const PAGE_SIZE: &str = "500";
/// The server ends each watch after a time in this range. Chosen at random, it spreads the reconnections.
const WATCH_SECONDS: std::ops::Range<u64> = 300..600;
/// How long past that time a watch may last before it is taken for dead.
const WATCH_OVERRUN: Duration = Duration::from_secs(30);
/// A watch that ends sooner, with nothing said, has failed. Opening the next at once would spin.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// Far above the largest object that the server stores.
const MAX_EVENT_BYTES: usize = 32 << 20;

/// Receives the objects of a watch.
pub(super) trait Sink: Send {
    /// A list begins. Whatever an unfinished one delivered is void.
    fn begin_list(&mut self);
    fn listed(&mut self, object: &RawObject);
    fn end_list(&mut self);
    fn applied(&mut self, object: &RawObject);
    fn deleted(&mut self, object: &RawObject);
}

pub(super) struct Watcher {
    client: Client,
    collection: String,
    field_selector: String,
    /// Where the next watch resumes. None until there is a list to resume from.
    resource_version: Option<String>,
    open: Option<OpenWatch>,
    backoff: Backoff,
    pause: Option<Duration>,
}

impl Watcher {
    pub fn new(client: Client, collection: String, field_selector: String) -> Self {
        Self { client, collection, field_selector, resource_version: None, open: None, backoff: BACKOFF, pause: None }
    }

    /// Delivers at most one list or one change. After an error, the next call waits and then carries on.
    pub async fn step(&mut self, sink: &mut dyn Sink) -> Result<(), Error> {
        if let Some(pause) = self.pause.take() {
            sleep(pause).await;
        }
        let result = self.advance(sink).await;
        if let Err(error) = &result {
            // The version is too old for the server, or (as after a restore of etcd) too new.
            if matches!(error.code(), Some(410 | 504)) {
                self.resource_version = None;
            }
            if self.open.take().is_some_and(|watch| watch.opened.elapsed() >= SHORTEST_WATCH) {
                self.backoff.reset();
            }
            self.pause = Some(self.backoff.after(error));
        }
        result
    }

    async fn advance(&mut self, sink: &mut dyn Sink) -> Result<(), Error> {
        match (&mut self.open, &self.resource_version) {
            (_, None) => self.resource_version = Some(Box::pin(self.list(sink)).await?),
            (None, Some(version)) => {
                let seconds = fastrand::u64(WATCH_SECONDS);
                let url = self.url(&[
                    ("watch", "true"),
                    ("allowWatchBookmarks", "true"),
                    ("resourceVersion", version),
                    ("timeoutSeconds", &seconds.to_string()),
                ]);
                self.open = Some(OpenWatch::new(self.client.open_watch(&url).await?, Duration::from_secs(seconds)));
            }
            (Some(watch), Some(_)) => match watch.next_line().await? {
                Some(line) => {
                    self.resource_version = Some(deliver(&line, sink)?);
                    watch.heard = true;
                    self.backoff.reset();
                }
                None if watch.heard || watch.opened.elapsed() >= SHORTEST_WATCH => {
                    self.open = None;
                    self.backoff.reset();
                }
                None => return Err(Error::Unreachable("the watch ended as soon as it began".to_owned())),
            },
        }
        Ok(())
    }

    /// Asks for no particular version, which makes the read consistent. With version 0 a lagging server could answer from
    /// the past, and bring back a pod that has since moved to another node.
    async fn list(&mut self, sink: &mut dyn Sink) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Page<'a> {
            metadata: PageMetadata,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct PageMetadata {
            resource_version: String,
            #[serde(default, rename = "continue")]
            next: String,
        }
        sink.begin_list();
        let mut next = String::new();
        loop {
            let url = self.url(&[("limit", PAGE_SIZE), ("continue", &next)]);
            let reply = self.client.get_bytes(&url).await?;
            let page: Page = serde_json::from_slice(&reply).map_err(Error::bad_reply)?;
            for item in page.items.unwrap_or_default() {
                sink.listed(&RawObject::parse(item.get().as_bytes())?);
            }
            if page.metadata.next.is_empty() {
                sink.end_list();
                return Ok(page.metadata.resource_version);
            }
            next = page.metadata.next;
        }
    }

    fn url(&self, parameters: &[(&str, &str)]) -> String {
        let selector = [("fieldSelector", self.field_selector.as_str())];
        let given = selector.iter().chain(parameters).filter(|(_, value)| !value.is_empty());
        format!("{}?{}", self.collection, form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish())
    }
}

/// Hands one event to `sink`, and returns the version to resume from.
fn deliver(line: &[u8], sink: &mut dyn Sink) -> Result<String, Error> {
    #[derive(Deserialize)]
    struct Event<'a> {
        r#type: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    let event: Event = serde_json::from_slice(line).map_err(Error::bad_reply)?;
    let json = event.object.get().as_bytes();
    if event.r#type == "ERROR" {
        return Err(Error::refused(500, json, None));
    }
    let object = RawObject::parse(json)?;
    match event.r#type {
        "ADDED" | "MODIFIED" => sink.applied(&object),
        "DELETED" => sink.deleted(&object),
        "BOOKMARK" => {}
        other => return Err(Error::BadReply(format!("a watch event has the unknown type {other:?}"))),
    }
    Ok(object.resource_version().to_owned())
}

/// A watch's reply, cut into lines.
struct OpenWatch {
    body: Body,
    unread: BytesMut,
    opened: Instant,
    limit: Duration,
    heard: bool,
}

impl OpenWatch {
    fn new(body: Body, lasts: Duration) -> Self {
        Self { body, unread: BytesMut::new(), opened: Instant::now(), limit: lasts + WATCH_OVERRUN, heard: false }
    }

    /// The next whole line, or None at the end. A line that is cut short is dropped: the next watch sends it again.
    async fn next_line(&mut self) -> Result<Option<Bytes>, Error> {
        let mut searched = 0;
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread[searched..]) {
                let line = self.unread.split_to(searched + end + 1).freeze();
                if self.unread.is_empty() {
                    // An idle watch holds no buffer.
                    self.unread = BytesMut::new();
                }
                return Ok(Some(line));
            }
            searched = self.unread.len();
            if searched > MAX_EVENT_BYTES {
                return Err(Error::BadReply(format!("a watch event is longer than {MAX_EVENT_BYTES} bytes")));
            }
            let chunk = timeout_at(self.opened + self.limit, self.body.try_next()).await;
            match chunk.map_err(|_| Error::TimedOut(self.limit))?? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None => return Ok(None),
            }
        }
    }
}
