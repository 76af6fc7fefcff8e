//! The connection to the system bus, and calls and signals on it.

use std::{io, time::Duration};

use futures_util::StreamExt;
use serde::Serialize;
use tokio::sync::Mutex;
use zbus::{Connection, DynamicType, MatchRule, Message, MessageStream, message};

/// What D-Bus's own tools allow a call. A reload of a busy systemd takes seconds.
const PATIENCE: Duration = Duration::from_secs(25);

/// A request that systemd refused or did not answer.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} over the system D-Bus")]
pub struct Error {
    action: String,
    source: Box<zbus::Error>,
}

/// Gives `work` a deadline, and its failure a name.
pub async fn attempt<T>(action: String, work: impl Future<Output = zbus::Result<T>>) -> Result<T, Error> {
    let outcome = tokio::time::timeout(PATIENCE, Box::pin(work)).await;
    outcome.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into())).map_err(failure(action))
}

pub fn failure(action: String) -> impl FnOnce(zbus::Error) -> Error {
    |source| Error { action, source: Box::new(source) }
}

/// One interface of an object on the bus.
#[derive(Clone, Copy)]
pub struct Object {
    pub service: &'static str,
    pub path: &'static str,
    pub interface: &'static str,
}

pub const MANAGER: Object = Object {
    service: "org.freedesktop.systemd1",
    path: "/org/freedesktop/systemd1",
    interface: "org.freedesktop.systemd1.Manager",
};

#[derive(Debug, Default)]
pub struct Bus(Mutex<Option<Connection>>);

impl Bus {
    pub async fn call(
        &self,
        object: Object,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> zbus::Result<Message> {
        let Object { service, path, interface } = object;
        self.connection().await?.call_method(Some(service), path, Some(interface), method, arguments).await
    }

    /// Starts to collect a signal: every one, or those with this text as the argument at this index.
    pub async fn listen(&self, object: Object, signal: &str, argument: Option<(u8, &str)>) -> zbus::Result<Signals> {
        let rule = MatchRule::builder().msg_type(message::Type::Signal).sender(object.service).path(object.path);
        let mut rule = rule.interface(object.interface).member(signal);
        if let Some((index, text)) = argument {
            rule = rule.arg(index, text);
        }
        MessageStream::for_match_rule(rule.build()?, &self.connection().await?, None).await.map(Signals)
    }

    async fn connection(&self) -> zbus::Result<Connection> {
        let mut slot = self.0.lock().await;
        match slot.as_ref().filter(|connection| !connection.is_closed()) {
            Some(connection) => Ok(connection.clone()),
            None => Ok(slot.insert(Connection::system().await?).clone()),
        }
    }
}

#[derive(Debug)]
pub struct Signals(MessageStream);

impl Signals {
    pub async fn next(&mut self) -> zbus::Result<Message> {
        loop {
            let signal = self.0.next().await.ok_or(io::Error::from(io::ErrorKind::ConnectionAborted))??;
            // The bus checks a rule's sender only for broadcasts. Any user can address a signal to us.
            if signal.header().destination().is_none() {
                return Ok(signal);
            }
        }
    }
}
