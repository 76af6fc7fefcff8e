//! The certificate with which a node answers on its HTTPS port.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use ferrolet_api::{Change, Client, Watch, path};
use ferrolet_backend::Timestamp;
use ferrolet_storage::blocking;
use futures_util::{FutureExt, StreamExt};
use serde_json::Value;

use crate::{
    Renewal, RenewalMetrics,
    identity::Subject,
    keeper::{Keeper, WallClock},
    request::{Purpose, request},
    store::Store,
};

/// The file in `directory` that holds the serving certificate and its key, once one has been issued.
pub fn serving_file(directory: &Path) -> PathBuf {
    Store::new(directory, Purpose::Serving).current_path()
}

/// Keeps [`serving_file`] valid for the addresses in the Node's status. Somebody must approve each request.
pub fn renew_serving(client: Client, node_name: String, directory: &Path) -> Renewal {
    let (store, metrics) = (Store::new(directory, Purpose::Serving), RenewalMetrics::new(Purpose::Serving));
    Renewal { work: renew(client, node_name, store, Arc::new(Timestamp::now), metrics.clone()).boxed(), metrics }
}

pub(crate) async fn renew(client: Client, node_name: String, store: Store, clock: WallClock, metrics: RenewalMetrics) {
    let read = store.clone();
    let held = blocking(move || read.current()).await;
    let held = held.inspect_err(|error| tracing::warn!(%error, "cannot read the serving certificate")).ok().flatten();
    let mut keeper = Keeper::new(store, clock, held, metrics);
    let mut node = client.watch(&path::core_collection("nodes", None), &path::field_is("metadata.name", &node_name));
    let mut subject = Subject::node(&node_name, other_hosts(&mut node, &BTreeSet::new()).await);
    loop {
        let attempt = async {
            keeper.due(&subject).await;
            request(&client, Purpose::Serving, &subject).await
        };
        let outcome = tokio::select! {
            outcome = attempt => Ok(outcome),
            hosts = other_hosts(&mut node, &subject.hosts) => Err(hosts),
        };
        match outcome {
            Ok(Ok(identity)) => keeper.keep(identity, &subject).await,
            Ok(Err(error)) => keeper.failed(&error).await,
            Err(hosts) => subject.hosts = hosts,
        }
    }
}

/// Waits until the Node has an IP address, and its addresses are not `known`.
async fn other_hosts(node: &mut Watch<Value>, known: &BTreeSet<String>) -> BTreeSet<String> {
    loop {
        let node = match node.next().await {
            Some(Change::Applied(node)) => node,
            Some(Change::Listed(mut nodes)) => nodes.pop().unwrap_or_default(),
            Some(_) => continue,
            None => std::future::pending().await,
        };
        let addresses = node["status"]["addresses"].as_array().into_iter().flatten();
        let addresses = addresses.filter_map(|entry| entry["address"].as_str()).filter(|text| !text.is_empty());
        // A certificate holds an IP address as bytes, so it is compared in the one spelling that those give.
        let spelled = |text: &str| text.parse::<IpAddr>().map_or_else(|_| text.to_owned(), |ip| ip.to_string());
        let hosts: BTreeSet<_> = addresses.map(spelled).collect();
        if hosts != *known && hosts.iter().any(|host| host.parse::<IpAddr>().is_ok()) {
            return hosts;
        }
    }
}
