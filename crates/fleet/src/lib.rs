//! Thousands of simulated nodes in one process, each the real core over the simulation backend.
//!
//! A [`Scenario`] and pods' annotations give only causes, such as a delay or an exit code. Every effect is the core's.
//!
//! One loop follows all Nodes and all bound pods, on one watch each, and keeps their JSON on two *boards*. The *roster*
//! decides from the Nodes which are the fleet's to run, and gives each a task. A node listens to its own line of each
//! board, where a real one would open watches.

mod blueprint;
mod board;
mod causes;
mod census;
mod commons;
mod dice;
mod eviction;
mod member;
mod outage;
mod roster;
mod scenario;
mod script;
mod selector;
mod sighting;
mod traffic;

use std::{net::IpAddr, pin::pin, sync::Arc, time::Duration};

use ferrolet_api::{Change, Client, ClientOptions, Json, path};
use ferrolet_node::Server;
use futures_util::StreamExt;
use serde::de::IgnoredAny;
use tokio::time::{MissedTickBehavior, interval};

use self::{
    board::{Arrivals, News},
    census::Census,
    commons::Commons,
    roster::Roster,
    sighting::Sighting,
    traffic::Traffic,
};
pub use self::{
    census::Summary,
    scenario::{MAX_NODES, Scenario, ScenarioError},
    selector::Selector,
};

/// What the names of the fleet's labels and annotations begin with.
const PREFIX: &str = "fleet.ferrolet/";
const PROGRESS_PERIOD: Duration = Duration::from_secs(2);

/// Which nodes to run, and how.
pub struct Fleet {
    /// Begins its nodes' names, and marks them as its own.
    pub name: String,
    /// Its pools, and what happens to them and their pods.
    pub scenario: Scenario,
    /// Which of the fake Nodes that others create it runs too.
    pub adopt: Option<Selector>,
    /// Whether its own nodes have kwok's taint.
    pub tainted: bool,
    /// Whether its own nodes stay when it leaves.
    pub keep: bool,
    /// The address of every node.
    pub ip: IpAddr,
    /// The model of each node's server. Without one, nobody can reach logs or stats.
    pub server: Option<Server>,
}

/// Why a fleet could not start, or could not tidy up.
#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    /// The API server is away, or the credentials are too weak.
    #[error("cannot list {0} across the cluster")]
    Access(&'static str, #[source] ferrolet_api::Error),
    /// Some of its nodes are left.
    #[error("cannot remove the fleet's nodes; to do so, run: kubectl delete nodes -l {selector}")]
    Removal {
        /// Selects them.
        selector: String,
        /// The first failure.
        source: ferrolet_api::Error,
    },
}

impl Fleet {
    /// Runs the nodes until `leave` resolves, and then removes its own. `progress` is told each time that the numbers
    /// of nodes and pods have changed.
    pub async fn run(
        self,
        client: &Client,
        progress: &(dyn Fn(&str) + Sync),
        leave: impl Future<Output = ()>,
    ) -> Result<Summary, FleetError> {
        // The number of calls under way is limited instead of their rate, so that the server sets the pace.
        let traffic = Arc::new(Traffic::new(client.transport()));
        let client = Client::new(traffic.clone(), ClientOptions { qps: 0, ..ClientOptions::default() });
        for resource in ["nodes", "pods"] {
            let some = client.get::<IgnoredAny>(&(path::core_collection(resource, None) + "?limit=1")).await;
            some.map_err(|error| FleetError::Access(resource, error))?;
        }
        let mut nodes = client.watch_with(&path::core_collection("nodes", None), "", Sighting::of_node);
        let mut pods = client.watch_with(&path::core_collection("pods", None), "spec.nodeName!=", Sighting::of_pod);

        let commons = Arc::new(Commons::new(self, &client, traffic.clone()));
        let (mut roster, mut census) = (Roster::new(commons.clone()), Census::default());
        let (mut leave, mut ticks, mut pods_listed) = (pin!(leave), interval(PROGRESS_PERIOD), false);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // A starting pod takes six times the memory of a running one, so a burst is let in as fast as it is served.
        let arrivals = Arrivals::default();
        let mut letting_in = pin!(async {
            loop {
                commons.boards.pods.announce(&arrivals.take().await);
                traffic.room().await;
            }
        });
        loop {
            tokio::select! {
                biased;
                () = &mut leave => break,
                _ = ticks.tick() => census.progress(&roster).into_iter().for_each(progress),
                // A node that started before the pods were listed would take its own for gone.
                Some(change) = nodes.next(), if pods_listed => {
                    roster.hear(change);
                    census.note_nodes(&roster);
                }
                Some(change) = pods.next() => {
                    hear_of_pods(&commons, &arrivals, &roster, &mut census, change);
                    pods_listed = true;
                }
                () = &mut letting_in => {}
            }
        }
        drop((nodes, pods));
        let standing = roster.standing();
        let removed = roster.disband(progress).await?;
        Ok(census.summary(standing, removed, traffic.calls()))
    }
}

fn hear_of_pods(
    commons: &Commons,
    arrivals: &Arrivals,
    roster: &Roster,
    census: &mut Census,
    change: Change<Sighting>,
) {
    for news in commons.boards.pods.news(change) {
        let earlier = commons.boards.pods.post(&news, Some(arrivals));
        match news {
            News::Gone(pod) => {
                commons.dice.forget(&pod.uid);
                census.forget_pod(&pod.uid);
            }
            News::Here(pod) => {
                let Some(machine) = roster.machine(&pod.node) else { continue };
                census.note_pod(earlier.as_ref().map(|earlier| earlier.stage), &pod);
                let annotated = |json: &Json| str::from_utf8(json).is_ok_and(script::may_be_annotated);
                if earlier.is_some_and(|earlier| annotated(&earlier.json) || annotated(&pod.json))
                    && let Ok(decoded) = ferrolet_api::decode_pod(&pod.json)
                {
                    machine.rescript(&decoded.pod);
                }
            }
        }
    }
}
