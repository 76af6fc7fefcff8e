//! A node's client for the Kubernetes API. It needs nothing beyond a node's own restricted credentials.
//!
//! - [`Client`] makes calls and watches over a [`Transport`]. Every call has a deadline. The heartbeat's calls skip the rate
//!   limit, and events wait behind everything else.
//! - [`Objects`] and [`Services`] follow what pods read: ConfigMaps, Secrets and Service addresses.
//! - [`Recorder`] counts, combines and sends events.
//! - `fake`, behind the feature of that name, is an API server for tests.
//!
//! Any number of nodes can share one client. They then share its [`Objects`] and [`Services`], and with [`Feeds`] their
//! watches of Nodes and pods too.

mod backoff;
mod client;
mod connect;
mod error;
mod events;
#[cfg(feature = "fake")]
pub mod fake;
mod feeds;
mod limit;
mod metrics;
mod objects;
pub mod path;
mod pods;
mod services;
mod token;
mod transport;
mod watch;

pub use self::{
    backoff::Backoff,
    client::{Client, ClientOptions},
    connect::{read_kubeconfig, transport_for},
    error::Error,
    events::{Recorder, RecorderOptions, Revisions, Subject},
    feeds::{Feeds, Json},
    limit::Limiter,
    objects::{Objects, Tracked},
    pods::{WatchedPod, decode_pod},
    services::{ServiceAddress, ServiceAddressPort, Services},
    token::Token,
    transport::{Body, Lane, Transport},
    watch::{Change, Decode, Unreadable, Watch},
};
