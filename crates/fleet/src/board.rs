//! The latest JSON of every Node and every bound pod, by node, and the watches that nodes are given of it.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, Weak},
};

use ferrolet_api::{Change, Feeds, Json, Watch};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::sighting::{Sighting, Stage};

#[derive(Default)]
pub struct Boards {
    pub nodes: Board,
    pub pods: Board,
}

impl Feeds for Boards {
    fn node(&self, name: &str) -> Watch<Json> {
        self.nodes.listen(name)
    }

    fn pods(&self, node_name: &str) -> Watch<Json> {
        self.pods.listen(node_name)
    }
}

/// New objects that their nodes have yet to be told of, each by its node and its UID.
pub type Arrivals = Mailbox<(String, String)>;

pub enum News {
    Here(Sighting),
    Gone(Sighting),
}

/// The objects of one kind.
#[derive(Default)]
pub struct Board(Mutex<HashMap<String, Line>>);

/// Those of one node.
#[derive(Default)]
struct Line {
    entries: Vec<Entry>,
    listener: Weak<Mailbox<Change<Json>>>,
}

pub struct Entry {
    uid: Box<str>,
    pub stage: Stage,
    pub json: Json,
}

/// A channel of tokio's would hold three kilobytes while it is empty.
pub struct Mailbox<T> {
    queue: Mutex<VecDeque<T>>,
    rung: Notify,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { queue: Mutex::default(), rung: Notify::new() }
    }
}

impl<T> Mailbox<T> {
    fn put(&self, item: T) {
        self.queue.lock().push_back(item);
        self.rung.notify_one();
    }

    pub async fn take(&self) -> T {
        loop {
            if let Some(item) = self.pop() {
                return item;
            }
            self.rung.notified().await;
        }
    }

    fn pop(&self) -> Option<T> {
        let mut queue = self.queue.lock();
        let item = queue.pop_front();
        if queue.is_empty() {
            queue.shrink_to_fit();
        }
        item
    }
}

impl Board {
    /// What is new in `change`. Of a list, what has gone comes first, since its name may have been taken over.
    pub fn news(&self, change: Change<Sighting>) -> Vec<News> {
        let (listed, unreadable) = match change {
            Change::Applied(object) => return vec![News::Here(object)],
            Change::Deleted(object) => return vec![News::Gone(object)],
            Change::Unreadable(_) => return Vec::new(),
            Change::Listed(listed) => (listed, Vec::new()),
            Change::PartlyListed { readable, unreadable } => (readable, unreadable),
        };
        let lines = self.0.lock();
        let exists: HashSet<&str> =
            listed.iter().map(|it| &*it.uid).chain(unreadable.iter().map(|it| &*it.uid)).collect();
        let mut news = Vec::new();
        for (node, line) in &*lines {
            for Entry { uid, stage, json } in line.entries.iter().filter(|entry| !exists.contains(&*entry.uid)) {
                news.push(News::Gone(Sighting {
                    node: node.clone(),
                    uid: uid.to_string(),
                    stage: *stage,
                    json: json.clone(),
                }));
            }
        }
        let known =
            |it: &Sighting| lines.get(&it.node).is_some_and(|line| line.entries.iter().any(|own| own.json == it.json));
        news.extend(listed.into_iter().filter(|it| !known(it)).map(News::Here));
        news
    }

    /// Notes the news, and gives the version that it replaces. Its node is told at once, unless the object is new and
    /// there are `arrivals` to put it among.
    pub fn post(&self, news: &News, arrivals: Option<&Arrivals>) -> Option<Entry> {
        let (News::Here(object) | News::Gone(object)) = news;
        let mut lines = self.0.lock();
        let line = lines.entry(object.node.clone()).or_default();
        let earlier = line.entries.iter().position(|entry| *entry.uid == object.uid);
        let earlier = earlier.map(|place| line.entries.swap_remove(place));
        let change = match news {
            News::Gone(_) => Change::Deleted(object.json.clone()),
            News::Here(_) => {
                line.entries.push(Entry {
                    uid: object.uid.as_str().into(),
                    stage: object.stage,
                    json: object.json.clone(),
                });
                Change::Applied(object.json.clone())
            }
        };
        match line.listener.upgrade() {
            Some(mailbox) => match arrivals.filter(|_| earlier.is_none()) {
                Some(arrivals) => arrivals.put((object.node.clone(), object.uid.clone())),
                None => mailbox.put(change),
            },
            None if line.entries.is_empty() => drop(lines.remove(&object.node)),
            None => {}
        }
        earlier
    }

    /// Tells a node of an object that was among the arrivals, as it is by now.
    pub fn announce(&self, (node, uid): &(String, String)) {
        if let Some(line) = self.0.lock().get(node)
            && let Some(entry) = line.entries.iter().find(|entry| *entry.uid == *uid)
            && let Some(mailbox) = line.listener.upgrade()
        {
            mailbox.put(Change::Applied(entry.json.clone()));
        }
    }

    /// Shows `see` the stage of each of a node's objects.
    pub fn stages(&self, node: &str, see: impl FnMut(Stage)) {
        self.0.lock().get(node).iter().flat_map(|line| &line.entries).map(|entry| entry.stage).for_each(see);
    }

    /// Forgets a node that is no longer run, unless it has objects.
    pub fn vacate(&self, node: &str) {
        let mut lines = self.0.lock();
        if lines.get_mut(node).is_some_and(|line| {
            line.listener = Weak::new();
            line.entries.is_empty()
        }) {
            lines.remove(node);
        }
    }

    fn listen(&self, node: &str) -> Watch<Json> {
        let (mut lines, mailbox) = (self.0.lock(), Arc::new(Mailbox::default()));
        let line = lines.entry(node.to_owned()).or_default();
        line.listener = Arc::downgrade(&mailbox);
        mailbox.put(Change::Listed(line.entries.iter().map(|entry| entry.json.clone()).collect()));
        stream::unfold(mailbox, async |mailbox| Some((mailbox.take().await, mailbox))).boxed()
    }
}
